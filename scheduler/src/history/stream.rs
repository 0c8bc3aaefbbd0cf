//! The task stream: the attempts in a window of time, as few enough bars to draw.

use std::{collections::BTreeMap, sync::Arc};

use super::{Bar, History, SECOND_US, fold::Fold};
use crate::machine::observe::{Survey, WorkerLabel};

/// What to draw. A bound that is not given fits the work.
#[derive(Clone, Default)]
pub struct Window {
    pub since_us: Option<u64>,
    pub until_us: Option<u64>,
    pub worker: Option<String>,
    pub most_bars: usize,
    pub most_lanes: usize,
}

pub struct Stream {
    pub since_us: u64,
    pub until_us: u64,
    pub first_us: Option<u64>,
    pub cell_us: u64,
    /// Names, each with its lanes.
    pub workers: Vec<(String, u32)>,
    pub more_workers: usize,
    pub bars: Vec<Bar>,
}

/// Sorts `2` before `10`.
pub fn natural(name: &str) -> (usize, &str) {
    (name.len(), name)
}

/// Remembers the answer for the last worker, since attempts come in runs from one.
fn by_worker<T: Copy>(mut answer: impl FnMut(&str) -> T) -> impl FnMut(&Arc<WorkerLabel>) -> T {
    let mut last = None;
    move |worker| match last {
        Some((known, value)) if known == Arc::as_ptr(worker) => value,
        _ => last.insert((Arc::as_ptr(worker), answer(&worker.name))).1,
    }
}

impl History {
    /// The start of the earliest attempt.
    pub fn first_us(&self) -> Option<u64> {
        self.first_us.into_iter().chain(self.running().map(|bar| bar.start_us)).min()
    }

    pub fn stream(&self, survey: &Survey, window: &Window) -> Stream {
        let now_us = survey.now_us;
        let running =
            |bar: &Bar| Bar { end_us: now_us, busy_us: now_us.saturating_sub(bar.start_us), ..bar.clone() };
        let running: Vec<_> = self.running().map(running).collect();
        let (first_us, last_us) = self.activity_us.unwrap_or((now_us.saturating_sub(10 * SECOND_US), now_us));
        let until_us = window.until_us.unwrap_or(if running.is_empty() { last_us } else { now_us });
        let since_us = window.since_us.unwrap_or(first_us).min(until_us);
        let mut wanted = by_worker(|name| window.worker.as_ref().is_none_or(|only| only == name));
        let mut within =
            |bar: &&Bar| bar.end_us >= since_us && bar.start_us <= until_us && wanted(&bar.worker);
        let ended: Vec<_> = self.folded.bars.iter().chain(&self.recent).filter(&mut within).collect();
        let running: Vec<_> = running.iter().filter(within).collect();

        let present = survey
            .workers
            .iter()
            .filter(|worker| window.worker.as_ref().is_none_or(|only| *only == worker.name));
        let mut lanes: BTreeMap<_, _> = present.map(|worker| (natural(&worker.name), worker.slots)).collect();
        for run in
            ended.chunk_by(|one, other| Arc::ptr_eq(&one.worker, &other.worker)).chain(running.chunks(1))
        {
            let count = lanes.entry(natural(&run[0].worker.name)).or_default();
            *count = run.iter().map(|bar| bar.lane + 1).fold(*count, u32::max);
        }
        let (all_workers, mut room) = (lanes.len(), window.most_lanes);
        lanes.retain(|_, count| {
            let fits = room > 0;
            room = room.saturating_sub(*count as usize);
            fits
        });

        let mut shown = by_worker(|name| lanes.contains_key(&natural(name)));
        // Each lane needs a bar or two, however wide the cell.
        let fewest = 2 * lanes.values().map(|count| *count as usize).sum::<usize>();
        let mut fold = Fold::new(window.most_bars.max(fewest).max(1), 1 << 52);
        ended.into_iter().filter(|bar| shown(&bar.worker)).for_each(|bar| fold.add(bar));
        fold.bars.extend(running.into_iter().filter(|bar| shown(&bar.worker)).cloned());
        Stream {
            since_us,
            until_us,
            first_us: self.first_us(),
            cell_us: fold.cell_us,
            more_workers: all_workers - lanes.len(),
            workers: lanes.iter().map(|((_, name), count)| (name.to_string(), *count)).collect(),
            bars: fold.bars,
        }
    }
}
