//! `whimbrel-scheduler`: the same as `whimbrel scheduler`.

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs a Whimbrel scheduler
#[derive(Parser)]
#[command(name = "whimbrel-scheduler", version)]
struct Command {
    #[command(flatten)]
    args: whimbrel_scheduler::Args,
}

fn main() -> std::process::ExitCode {
    Command::parse().args.run()
}
