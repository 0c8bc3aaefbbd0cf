//! Rates: how fast work gets done, and how long the rest will take.

use std::collections::VecDeque;

use serde::Serialize;

use super::{SECOND_US, seconds};

/// A rate is taken over this long, or over as long as it took to end `ENOUGH` tasks.
const WINDOW_US: u64 = 30 * SECOND_US;
const ENOUGH: u64 = 16;
const KEPT_SAMPLES: usize = 120;

/// The progress of a function or a job.
#[derive(Default)]
pub struct Pace {
    /// Times, and how many tasks had ended by then.
    marks: VecDeque<(u64, u64)>,
    pub seconds_left: Option<f64>,
}

impl Pace {
    /// `started` says whether any of the remaining tasks has reached a worker.
    pub(super) fn note(&mut self, now_us: u64, ended: u64, remaining: u64, started: bool) {
        let went_back = self.marks.back().is_some_and(|(_, last)| ended < *last);
        // Time spent waiting for inputs says nothing of the rate.
        if remaining == 0 || went_back || (!started && self.marks.len() == 1 && self.marks[0].1 == ended) {
            self.marks.clear();
        }
        if remaining > 0
            && self.marks.back().is_none_or(|&(at_us, last)| last < ended && at_us + SECOND_US / 2 <= now_us)
        {
            self.marks.push_back((now_us, ended));
        }
        while self
            .marks
            .get(1)
            .is_some_and(|&(at_us, then)| at_us + WINDOW_US < now_us && then + ENOUGH <= ended)
        {
            self.marks.pop_front();
        }
        let first = self.marks.front().filter(|(_, then)| *then < ended);
        self.seconds_left = first.map(|(at_us, then)| {
            remaining as f64 * seconds(now_us.saturating_sub(*at_us)) / (ended - then) as f64
        });
    }

    /// An attempt that is overdue at that age may well run as long again, so a shorter estimate is none.
    pub(super) fn doubt(&mut self, overdue_us: Option<u64>) {
        self.seconds_left.take_if(|left| overdue_us.is_some_and(|age_us| *left < seconds(age_us)));
    }
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Sample {
    pub at: f64,
    pub cpu_percent: f32,
    pub memory_bytes: u64,
    pub spilled_bytes: u64,
    pub tasks_per_second: f64,
    pub transfer_bytes_per_second: f64,
}

/// A sample a second, of the cluster or of one worker.
#[derive(Default)]
pub struct Samples {
    pub kept: VecDeque<Sample>,
    /// The tasks ended and the bytes received by the last.
    totals: (u64, u64),
}

impl Samples {
    pub(super) fn add(&mut self, mut sample: Sample, ended: u64, received_bytes: u64) {
        let (ended_before, bytes_before) = std::mem::replace(&mut self.totals, (ended, received_bytes));
        if let Some(last) = self.kept.back().filter(|last| last.at < sample.at) {
            sample.tasks_per_second = ended.saturating_sub(ended_before) as f64 / (sample.at - last.at);
            sample.transfer_bytes_per_second =
                received_bytes.saturating_sub(bytes_before) as f64 / (sample.at - last.at);
        }
        super::keep(&mut self.kept, sample, KEPT_SAMPLES);
    }
}
