//! Runs the simulator over a range of seeds.

use std::{collections::BTreeMap, process::ExitCode};

use clap::Parser;
use whimbrel_tests::simulator::simulate;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 0)]
    first: u64,
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    /// Print every step
    #[arg(long)]
    trace: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let (mut failed, mut steps, mut futures, mut gangs, mut faults) = (0, 0, 0, 0, BTreeMap::new());
    for seed in args.first..args.first + args.seeds {
        match simulate(seed, args.trace) {
            Ok(summary) => {
                steps += summary.steps;
                futures += summary.futures_checked;
                gangs += summary.gangs_started;
                summary
                    .faults
                    .into_iter()
                    .for_each(|(kind, count)| *faults.entry(kind).or_insert(0) += count);
            }
            Err(fault) => {
                failed += 1;
                println!("{fault}");
            }
        }
    }
    println!(
        "{} seeds, {failed} failed: {steps} steps, {futures} futures checked, {gangs} gangs started, faults {faults:?}",
        args.seeds
    );
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
