//! Times the Rust client on two workers of one slot each, and prints a line of JSON for each figure.
//!
//!     cargo run --release -p whimbrel-benchmarks -- --layouts daemons --workloads map,round_trip

mod layout;
mod workload;

use std::{process::ExitCode, time::Duration};

use clap::{Parser, Subcommand, ValueEnum};
use serde_json::json;

use self::{layout::Layout, workload::Workload};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Times the Rust client.
#[derive(Parser)]
struct Options {
    /// Where scheduler and workers run [default: each in turn]
    #[arg(long, value_delimiter = ',')]
    layouts: Vec<Layout>,
    /// What to time [default: each in turn]
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// Multiplies the number of tasks
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// How many runs each figure is the median of
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
    #[command(subcommand)]
    daemon: Option<Daemon>,
}

/// This program is its own daemons, so that they are built like it.
#[derive(Subcommand)]
enum Daemon {
    #[command(hide = true)]
    Scheduler(Box<whimbrel_scheduler::Args>),
    #[command(hide = true)]
    Worker(Box<whimbrel_worker::Args>),
}

fn or_all<T: ValueEnum>(chosen: &[T]) -> &[T] {
    if chosen.is_empty() { T::value_variants() } else { chosen }
}

fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

#[tokio::main]
async fn measure(options: Options) -> Outcome<()> {
    for layout in or_all(&options.layouts) {
        for workload in or_all(&options.workloads) {
            let size = ((workload.size() as f64 * options.scale) as i64).max(1);
            let mut runs = Vec::new();
            for _ in 0..options.repeat {
                let cluster = layout.start().await?;
                workload.time(cluster.client(), size.min(100)).await?;
                runs.push(workload.time(cluster.client(), size).await?);
                cluster.close().await;
            }
            runs.sort();
            let (tasks, median) = (workload.tasks(size), runs[runs.len() / 2].as_secs_f64());
            let figure = json!({
                "layout": name(layout),
                "workload": name(workload),
                "tasks": tasks,
                "tasks_per_second": (tasks as f64 / median).round(),
                "microseconds_per_task": (median * 1e8 / tasks as f64).round() / 100.0,
                "runs_seconds": Vec::from_iter(runs.iter().map(Duration::as_secs_f64)),
            });
            println!("{figure}");
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let mut options = Options::parse();
    match options.daemon.take() {
        Some(Daemon::Scheduler(args)) => args.run(),
        Some(Daemon::Worker(args)) => args.run(workload::registry(), None),
        None => match measure(options) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                eprintln!("error: {error}");
                ExitCode::FAILURE
            }
        },
    }
}
