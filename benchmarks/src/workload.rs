//! What is timed: tasks that do next to nothing, from the first submit to the checked answer.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use whimbrel_client::{Client, Task, TaskFuture};
use whimbrel_worker::Registry;

use crate::Outcome;

const INC: Task<(i64,), i64> = Task::new("inc");
const ADD: Task<(i64, i64), i64> = Task::new("add");

pub(crate) fn registry() -> Registry {
    Registry::new().register(INC, |(x,)| Ok(x + 1)).register(ADD, |(a, b)| Ok(a + b))
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Workload {
    /// Independent tasks in one call, all gathered
    Map,
    /// The same, one call each
    Submit,
    /// Each task takes the one before
    Chain,
    /// A sum by pairs
    Tree,
    /// One task at a time, each awaited
    RoundTrip,
}

impl Workload {
    pub(crate) fn size(self) -> i64 {
        match self {
            Self::Map | Self::Submit => 500_000,
            Self::Chain | Self::Tree => 100_000,
            Self::RoundTrip => 10_000,
        }
    }

    pub(crate) fn tasks(self, size: i64) -> i64 {
        if matches!(self, Self::Tree) { 2 * size - 1 } else { size }
    }

    pub(crate) async fn time(self, client: &Client, size: i64) -> Outcome<Duration> {
        let started = Instant::now();
        let right = match self {
            Self::Map => client.gather(client.map(INC, 0..size)).await?.into_iter().eq(1..=size),
            Self::Submit => {
                client.gather((0..size).map(|x| client.submit(INC, (x,)))).await?.into_iter().eq(1..=size)
            }
            Self::Chain => {
                (1..size).fold(client.submit(INC, (0,)), |last, _| client.submit(INC, (last,))).await? == size
            }
            Self::Tree => sum_by_pairs(client, client.map(INC, 0..size)).await? == size * (size + 1) / 2,
            Self::RoundTrip => {
                let mut x = 0;
                for _ in 0..size {
                    x = client.submit(INC, (x,)).await?;
                }
                x == size
            }
        };
        if right { Ok(started.elapsed()) } else { Err("the answer is wrong".into()) }
    }
}

fn sum_by_pairs(client: &Client, mut level: Vec<TaskFuture<i64>>) -> TaskFuture<i64> {
    while level.len() > 1 {
        let (pairs, odd) = level.as_chunks();
        let mut sums = client.starmap(ADD, pairs.iter().map(|[a, b]| (a, b)));
        sums.extend_from_slice(odd);
        level = sums;
    }
    level.remove(0)
}
