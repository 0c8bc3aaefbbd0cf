//! The simulator, over the seeds that every change is held to.

use whimbrel_tests::simulator::{Summary, simulate};

#[test]
fn every_future_ends_rightly_and_every_table_empties() {
    let mut total = Summary::default();
    for seed in 0..400 {
        let summary = simulate(seed, false).unwrap_or_else(|fault| panic!("{fault}"));
        total.futures_checked += summary.futures_checked;
        total.gangs_started += summary.gangs_started;
        total.faults.extend(summary.faults);
    }
    assert!(total.futures_checked > 4000 && total.gangs_started > 400, "{total:?}");
    assert_eq!(total.faults.len(), 15, "a kind of fault was never injected: {total:?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        assert_eq!(simulate(seed, false), simulate(seed, false));
    }
}
