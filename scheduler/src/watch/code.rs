//! What a task or a worker wrote, where a task is, and where the time of all tasks went.

use std::cmp::Reverse;

use indexmap::IndexMap;
use serde_json::{Value, json};
use whimbrel_protocol::message::{AttemptLog, Frame, LogLine, ProfileQuery, SAMPLE_INTERVAL, Stream};

use super::{Answer, Params, Refusal, Watch};

/// Deeper frames count as their caller's own time.
const PROFILE_DEPTH: usize = 100;
/// A frame with a smaller share of the samples is left out.
const PROFILE_SHARES: u64 = 2000;

#[derive(Default)]
struct Node<'a> {
    samples: u64,
    /// By function, file and first line.
    children: IndexMap<(&'a str, &'a str, u32), Node<'a>>,
}

impl Node<'_> {
    fn render(&self, (function, file, line): (&str, &str, u32), fewest: u64) -> Value {
        let mut children: Vec<_> =
            self.children.iter().filter(|(_, child)| child.samples >= fewest).collect();
        children.sort_by_key(|(name, child)| (Reverse(child.samples), **name));
        let mut node = json!({ "function": function, "file": file, "line": line, "samples": self.samples });
        node["children"] = children.into_iter().map(|(name, child)| child.render(*name, fewest)).collect();
        node
    }
}

impl Watch {
    pub(super) async fn logs(&self, key: &str) -> Answer {
        let task = self.find(key).await?;
        let survey = self.view().await?.survey;
        let attempt = |log: &AttemptLog| {
            let text = |streams: &[Stream]| {
                let parts = log.parts.iter().filter(|part| streams.contains(&part.stream));
                String::from_utf8_lossy(&parts.map(|part| &*part.bytes).collect::<Vec<_>>().concat())
                    .into_owned()
            };
            let present = survey.workers.iter().find(|worker| worker.address == log.worker);
            json!({
                "worker": present.map_or(&log.worker, |worker| &worker.name),
                "stdout": text(&[Stream::Stdout, Stream::Skipped]),
                "stderr": text(&[Stream::Stderr]),
            })
        };
        let logs = self.inspector.logs(task.key(survey.cluster)).await;
        Ok(json!({ "key": key, "attempts": logs.iter().map(attempt).collect::<Value>() }))
    }

    pub(super) async fn worker_log(&self, name: &str) -> Answer {
        self.worker(name).await?;
        let lines = self.inspector.worker_log(name).await.map_err(Refusal::unavailable)?;
        let line =
            |line: &LogLine| json!({ "at": line.time_s, "level": line.level, "message": line.message });
        Ok(json!({ "lines": lines.iter().map(line).collect::<Value>() }))
    }

    pub(super) async fn stack(&self, key: &str) -> Answer {
        let task = self.find(key).await?;
        let view = self.view().await?;
        let worker =
            view.history.running().find(|bar| bar.task.id == task.id).map(|bar| bar.worker.name.clone());
        let exact = task.key(view.survey.cluster);
        drop(view);
        let frames = self.inspector.stack(exact).await.map_err(Refusal::conflict)?;
        let frame =
            |frame: &Frame| json!({ "function": frame.function, "file": frame.file, "line": frame.line });
        Ok(json!({ "key": key, "worker": worker, "frames": frames.iter().map(frame).collect::<Value>() }))
    }

    pub(super) async fn profile(&self, params: &Params) -> Answer {
        let window = params.window()?;
        let [start_s, stop_s] =
            [window.since_us, window.until_us].map(|time| time.map(crate::history::seconds));
        let query = ProfileQuery { function: params.function.clone(), start_s, stop_s };
        let answers = self.inspector.profile(query, params.worker.as_slice()).await;
        let mut root = Node::default();
        for sampled in answers.iter().flat_map(|(_, samples)| samples) {
            let mut node = &mut root;
            node.samples = node.samples.saturating_add(sampled.count);
            for Frame { function, file, first_line, .. } in sampled.frames.iter().take(PROFILE_DEPTH) {
                node = node.children.entry((function, file, *first_line)).or_default();
                node.samples = node.samples.saturating_add(sampled.count);
            }
        }
        let mut profile = json!({ "interval_seconds": SAMPLE_INTERVAL.as_secs_f64() });
        profile["root"] = root.render(("all", "", 0), root.samples / PROFILE_SHARES);
        Ok(profile)
    }
}
