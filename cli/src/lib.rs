//! The `whimbrel` command: one entry for the native binary and for the Python package's.

mod autoscale;
mod error;
mod format;
mod graph;
mod jobs;
mod launch;
mod logs;
mod report;
mod run;
mod status;
mod target;
mod tether;
mod why;

mod builtins;

use std::{
    ffi::OsString,
    io::{self, Write},
    path::PathBuf,
    process::{ExitCode, Termination},
};

use clap::{CommandFactory, Parser};

pub use self::builtins::builtins;

use self::error::Error;

/// A fast task-scheduler cluster.
#[derive(Parser)]
#[command(name = "whimbrel", version, propagate_version = true)]
enum Command {
    /// Run a scheduler, which tracks a cluster's tasks and workers.
    Scheduler(Box<whimbrel_scheduler::Args>),
    /// Run workers, which run a scheduler's tasks and keep their results.
    Worker(Box<whimbrel_worker::Args>),
    /// Run a command as the ranks of a gang, set up for a training framework.
    Launch(Box<launch::Args>),
    /// Show how a cluster stands: its workers, progress, errors and findings.
    Status(status::Args),
    /// Run a command, once for each number or line.
    Run(Box<run::Args>),
    /// Say what a task waits for, or how it ended.
    Why(why::Args),
    /// List the jobs, or the rows of one.
    Jobs(jobs::Any),
    /// Print what a job or a task has written.
    Logs(logs::Args),
    /// Show why tasks failed, by cause.
    Errors(jobs::Any),
    /// Run a job's failed and cancelled rows again.
    Retry(jobs::One),
    /// Cancel a job's unfinished rows.
    Cancel(jobs::One),
    /// Cancel a job, and delete its results.
    Forget(jobs::One),
    /// Prepare graphs for training.
    #[command(subcommand)]
    Graph(graph::Command),
    /// Write a page and a Perfetto trace from a state directory.
    Report(report::Args),
    /// Size a Kubernetes Deployment of workers to the backlog.
    Autoscale(autoscale::Args),
    /// Run a daemon until standard input closes.
    #[command(hide = true)]
    Tethered {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Print the completions for a shell.
    Completions { shell: clap_complete::Shell },
}

/// Runs the command to its end. The first argument is the program's name.
///
/// `python` is the interpreter that runs Python code, unless `--python` names another.
#[doc(hidden)]
pub fn run(arguments: impl IntoIterator<Item = OsString>, python: Option<PathBuf>) -> ExitCode {
    match Command::try_parse_from(arguments) {
        Ok(Command::Scheduler(args)) => args.default_python(python).run(),
        Ok(Command::Worker(args)) => args.run(builtins(), python),
        Ok(Command::Launch(args)) => finish(args.run()),
        Ok(Command::Status(args)) => finish(args.run()),
        Ok(Command::Report(args)) => finish(args.run()),
        Ok(Command::Run(args)) => finish(args.run()),
        Ok(Command::Logs(args)) => finish(args.run()),
        Ok(Command::Why(args)) => finish(args.run()),
        Ok(Command::Jobs(args)) => finish(args.jobs()),
        Ok(Command::Errors(args)) => finish(args.errors()),
        Ok(Command::Retry(args)) => finish(args.retry()),
        Ok(Command::Cancel(args)) => finish(args.cancel()),
        Ok(Command::Forget(args)) => finish(args.forget()),
        Ok(Command::Graph(command)) => finish(async { command.run() }),
        Ok(Command::Autoscale(args)) => finish(args.run()),
        Ok(Command::Tethered { arguments }) => {
            tether::tether();
            run([vec!["whimbrel".into()], arguments].concat(), python)
        }
        Ok(Command::Completions { shell }) => finish(async { complete(shell) }),
        Err(usage) => {
            // Help that nobody reads, as into a closed pipe, is no failure.
            let _ = usage.print();
            u8::try_from(usage.exit_code()).map_or(ExitCode::FAILURE, ExitCode::from)
        }
    }
}

/// Runs a subcommand, which ends with `()` or with an exit status of its own.
fn finish(subcommand: impl Future<Output = Result<impl Termination, Error>>) -> ExitCode {
    let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build().map(|runtime| {
        let outcome = runtime.block_on(subcommand);
        // A read of standard input may never end.
        runtime.shutdown_background();
        outcome
    });
    outcome.map_err(Error::from).flatten().map_or_else(Error::report, Termination::report)
}

fn complete(shell: clap_complete::Shell) -> Result<(), Error> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "whimbrel", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
