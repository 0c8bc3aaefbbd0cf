//! All that is remembered of single tasks.

use rustc_hash::FxHashMap;
use serde::Serialize;
use whimbrel_protocol::{HoldId, Key, KeySpec, TaskId};

use super::{Bar, BarState, History, seconds};
use crate::machine::observe::{Incident, TaskLabel};

/// A task that is retried or copied without end keeps only its latest events.
const EVENTS: usize = 1000;

#[derive(Serialize)]
pub struct Happening {
    pub at: f64,
    pub event: &'static str,
    pub worker: Option<String>,
    pub detail: Option<String>,
}

#[derive(Default)]
pub struct Story {
    pub attempts: Vec<Bar>,
    pub events: Vec<Happening>,
}

impl Story {
    fn tell(&mut self, at_us: u64, event: &'static str, worker: Option<&String>, detail: Option<String>) {
        self.events.push(Happening { at: seconds(at_us), event, worker: worker.cloned(), detail });
    }
}

impl History {
    pub fn single_attempts(&self) -> impl DoubleEndedIterator<Item = &Bar> {
        self.notable.iter().chain(&self.recent).chain(Vec::from_iter(self.running()))
    }

    /// The latest task whose key was shown as this text.
    pub fn task_shown_as(&self, text: &str, cluster: whimbrel_protocol::ClusterId) -> Option<TaskLabel> {
        // Most keys can be told apart without being spelled out.
        let low = Key::from(text).digest().1;
        let is_it = |task: &&TaskLabel| match &task.key {
            KeySpec::Given(Key::Text(given) | Key::Literal(given)) => **given == *text,
            KeySpec::Token(token) => token.1 == low && task.key(cluster).to_string() == text,
            KeySpec::Unique => task.id.0 == low && task.key(cluster).to_string() == text,
        };
        let attempted = self.single_attempts().rev().map(|bar| &bar.task);
        attempted.chain(self.incidents.iter().rev().map(|(_, task, _)| task)).find(is_it).cloned()
    }

    /// One pass over the logs serves all the tasks.
    pub fn stories(&self, tasks: impl IntoIterator<Item = TaskId>) -> FxHashMap<TaskId, Story> {
        let mut stories: FxHashMap<_, _> = tasks.into_iter().map(|id| (id, Story::default())).collect();
        for bar in self.single_attempts() {
            let Some(story) = stories.get_mut(&bar.task.id) else { continue };
            let (worker, error) = (Some(&bar.worker.name), bar.error.as_deref().cloned());
            story.tell(bar.start_us, "started", worker, None);
            match bar.state {
                BarState::Running => {}
                BarState::Finished => story.tell(bar.end_us, "finished", worker, None),
                BarState::Failed => story.tell(bar.end_us, "failed", worker, error),
                BarState::Stopped => story.tell(bar.end_us, "stopped", worker, None),
            }
            story.attempts.push(bar.clone());
        }
        for transfer in &self.transfers {
            let Some(story) = stories.get_mut(&transfer.task.id) else { continue };
            let from = transfer.from.as_ref().map(|from| format!("from worker {}", from.name));
            story.tell(transfer.at_us, "copied", Some(&transfer.to.name), from);
        }
        for (at_us, task, incident) in &self.incidents {
            let Some(story) = stories.get_mut(&task.id) else { continue };
            let event = match incident {
                Incident::Lost => "lost",
                Incident::Cancelled => "cancelled",
                Incident::Retried => "retried",
            };
            story.tell(*at_us, event, None, None);
        }
        for (id, story) in &mut stories {
            story.events.sort_by(|one, other| one.at.total_cmp(&other.at));
            let same_client = |other: &TaskId| HoldId(other.0).client() == HoldId(id.0).client();
            if let Some((at_us, _)) =
                self.submissions.iter().rev().find(|(_, first)| first <= id && same_client(first))
            {
                // The start of a quick attempt is worked out from its end, and may fall too early.
                let at = story.events.first().map_or(f64::MAX, |first| first.at).min(seconds(*at_us));
                story.events.insert(0, Happening { at, event: "submitted", worker: None, detail: None });
            }
            story.events.drain(..story.events.len().saturating_sub(EVENTS));
            story.attempts.drain(..story.attempts.len().saturating_sub(EVENTS));
        }
        stories
    }
}
