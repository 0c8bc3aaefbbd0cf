//! Times the scheduler's state machine alone, with simulated workers in virtual time, and prints a
//! line of JSON for each graph.
//!
//!     cargo run --release -p whimbrel-benchmarks --bin scale -- --workers 10000 --tasks 10000000

mod graph;
mod worker;
mod world;

use clap::{Parser, ValueEnum};
use serde_json::json;

use self::{
    graph::{Graph, Shape},
    world::{Figures, World},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Times the scheduler's state machine.
#[derive(Parser)]
struct Options {
    /// The graphs to run [default: each in turn]
    #[arg(long, value_delimiter = ',')]
    graphs: Vec<Shape>,
    /// Workers of one slot each
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(2..))]
    workers: u32,
    /// About how many tasks a graph has
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(100..))]
    tasks: u64,
    /// How long a task takes, in microseconds
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(1..))]
    task_us: u64,
    /// The size of a task's result
    #[arg(long, default_value_t = 1000)]
    result_bytes: usize,
    /// Halfway through, query the dashboard and lose a worker; then let the client leave with all it holds
    #[arg(long)]
    upset: bool,
    /// How many runs each figure is the median of
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    repeat: u32,
}

fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

fn main() {
    let options = Options::parse();
    let shapes = if options.graphs.is_empty() { Shape::value_variants() } else { &options.graphs };
    for shape in shapes {
        let graph = Graph::new(*shape, options.tasks);
        let run =
            |_| World::new(&graph, options.workers, options.task_us, options.result_bytes).run(options.upset);
        let mut runs: Vec<_> = (0..options.repeat).map(run).collect();
        runs.sort_by_key(|figures| figures.busy);
        let Figures { busy, makespan_us, longest_turns } = &runs[runs.len() / 2];
        let bound_us = options.task_us * graph.len().div_ceil(options.workers.into()).max(graph.depth());
        let longest = longest_turns
            .iter()
            .map(|(phase, time)| (phase.to_string(), json!(rounded(time.as_secs_f64() * 1e3))));
        let figure = json!({
            "graph": shape.to_possible_value().map(|value| value.get_name().to_owned()),
            "workers": options.workers,
            "tasks": graph.len(),
            "microseconds_per_task": rounded(busy.as_secs_f64() * 1e6 / graph.len() as f64),
            "makespan_over_bound": makespan_us.map(|makespan_us| rounded(makespan_us as f64 / bound_us as f64)),
            "longest_turn_ms": serde_json::Map::from_iter(longest),
        });
        println!("{figure}");
    }
}
