//! The task stream as JSON, and the single attempts that `get_task_stream` gives.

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

impl View<'_> {
    pub(super) fn stream(&self, window: &Window) -> Value {
        let Stream { since_us, until_us, first_us, cell_us, workers, more_workers, bars } =
            self.history.stream(&self.survey, window);
        let bar = |bar: &Bar| {
            json!({
                "worker": bar.worker.name,
                "lane": bar.lane,
                "start": seconds(bar.start_us),
                "end": seconds(bar.end_us),
                "function": bar.task.function,
                "state": bar.state,
                "key": (bar.count == 1).then(|| bar.task.key(self.survey.cluster).to_string()),
                "count": bar.count,
                "failed": bar.failed,
                "busy_seconds": seconds(bar.busy_us),
            })
        };
        let mut stream = json!({
            "now": seconds(self.survey.now_us),
            "since": seconds(since_us),
            "until": seconds(until_us),
            "first": first_us.map(seconds),
            "fold_seconds": seconds(cell_us),
            "more_workers": more_workers,
        });
        stream["workers"] =
            workers.iter().map(|(name, lanes)| json!({ "name": name, "lanes": lanes })).collect();
        stream["bars"] = bars.iter().map(bar).collect();
        stream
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
