//! The task stream as JSON, and the single attempts that `get_task_stream` gives.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use whimbrel_protocol::Key;

use super::{Answer, Params, View};
use crate::history::{Bar, BarState, Stream, Window, seconds};

impl Window {
    /// With every lane, and nothing folded that is still kept whole.
    pub(super) fn whole(self) -> Self {
        Self { since_us: self.since_us.or(Some(0)), most_bars: usize::MAX, most_lanes: usize::MAX, ..self }
    }
}

/// The answer of the path `stream`, which is also what a trace file holds.
#[derive(Serialize, Deserialize)]
pub(super) struct Drawing {
    now: f64,
    since: f64,
    until: f64,
    first: Option<f64>,
    fold_seconds: f64,
    more_workers: usize,
    pub workers: Vec<DrawnWorker>,
    pub bars: Vec<DrawnBar>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct DrawnWorker {
    pub name: String,
    lanes: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct DrawnBar {
    pub worker: String,
    pub lane: u16,
    pub start: f64,
    pub end: f64,
    pub function: Arc<str>,
    pub state: BarState,
    pub key: Option<String>,
    pub count: u32,
    pub failed: u32,
    pub busy_seconds: f64,
}

pub(super) fn microseconds(seconds: f64) -> u64 {
    ((seconds * 1e6).round() as u64).min(1 << 56)
}

impl View<'_> {
    pub(super) fn stream(&self, window: &Window) -> Drawing {
        let Stream { since_us, until_us, first_us, cell_us, workers, more_workers, bars } =
            self.history.stream(&self.survey, window);
        let bar = |bar: Bar| DrawnBar {
            worker: bar.worker.name.clone(),
            lane: bar.lane.try_into().unwrap_or(u16::MAX),
            start: seconds(bar.start_us),
            end: seconds(bar.end_us),
            state: bar.state,
            key: (bar.count == 1).then(|| bar.task.key(self.survey.cluster).to_string()),
            function: bar.task.function,
            count: bar.count,
            failed: bar.failed,
            busy_seconds: seconds(bar.busy_us),
        };
        Drawing {
            now: seconds(self.survey.now_us),
            since: seconds(since_us),
            until: seconds(until_us),
            first: first_us.map(seconds),
            fold_seconds: seconds(cell_us),
            more_workers,
            workers: workers.into_iter().map(|(name, lanes)| DrawnWorker { name, lanes }).collect(),
            bars: bars.into_iter().map(bar).collect(),
        }
    }

    /// The scheduler's time, and how many attempts have ended.
    pub(super) fn mark(&self) -> Value {
        json!({ "now": seconds(self.survey.now_us), "attempts": self.history.attempts })
    }

    /// Those after the first `offset` that finished or failed in the window, each as a short list.
    pub(super) fn attempts(&self, params: &Params) -> Answer {
        let (Window { since_us, until_us, .. }, recent) = (params.window()?, &self.history.recent);
        let gone = self.history.attempts as usize - recent.len();
        let ends = since_us.unwrap_or(0)..=until_us.unwrap_or(u64::MAX);
        let wanted = |bar: &&Bar| bar.state != BarState::Stopped && ends.contains(&bar.end_us);
        let row = |bar: &Bar| {
            let key = bar.task.key(self.survey.cluster);
            let (start, stop) = (seconds(bar.end_us.saturating_sub(bar.busy_us)), seconds(bar.end_us));
            let is_literal = matches!(key, Key::Literal(_));
            json!([
                key.to_string(),
                is_literal,
                bar.worker.address,
                bar.lane,
                start,
                stop,
                bar.size_bytes,
                bar.error
            ])
        };
        let mut answer = json!({ "missed": gone.saturating_sub(params.offset) });
        answer["attempts"] =
            recent.iter().skip(params.offset.saturating_sub(gone)).filter(wanted).map(row).collect();
        Ok(answer)
    }
}
