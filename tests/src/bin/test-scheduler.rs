//! The scheduler daemon, built here because Cargo gives a test only its own package's binaries.

use clap::Parser;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: whimbrel_scheduler::Args,
}

fn main() -> std::process::ExitCode {
    Command::parse().args.run()
}
