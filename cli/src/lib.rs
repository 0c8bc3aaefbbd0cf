//! The `whimbrel` command: one entry for the native binary and for the Python package's.

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use clap::Parser;
use whimbrel_worker::Registry;

/// A fast task-scheduler cluster.
#[derive(Parser)]
#[command(name = "whimbrel", version, propagate_version = true)]
enum Command {
    /// Run a scheduler, which tracks a cluster's tasks and workers.
    Scheduler(Box<whimbrel_scheduler::Args>),
    /// Run workers, which run a scheduler's tasks and keep their results.
    Worker(Box<whimbrel_worker::Args>),
}

/// Runs the command to its end. The first argument is the program's name.
///
/// `python` is the interpreter that runs Python code, unless `--python` names another.
pub fn run(arguments: impl IntoIterator<Item = OsString>, python: Option<PathBuf>) -> ExitCode {
    match Command::try_parse_from(arguments) {
        Ok(Command::Scheduler(args)) => args.default_python(python).run(),
        Ok(Command::Worker(args)) => args.run(Registry::new(), python),
        Err(usage) => {
            // Help that nobody reads, as into a closed pipe, is no failure.
            let _ = usage.print();
            u8::try_from(usage.exit_code()).map_or(ExitCode::FAILURE, ExitCode::from)
        }
    }
}
