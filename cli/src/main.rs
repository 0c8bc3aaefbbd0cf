//! The native `whimbrel` binary. Its workers run Python tasks only if given `--python`.

use std::{env, process::ExitCode};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    whimbrel_cli::run(env::args_os(), None)
}
