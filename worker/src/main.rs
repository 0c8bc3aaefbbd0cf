//! `whimbrel-worker`: a worker with no Rust functions of its own, for `--python PATH`.

use std::process::ExitCode;

use whimbrel_worker::Registry;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    whimbrel_worker::main(Registry::new())
}
