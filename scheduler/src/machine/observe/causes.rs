//! Failures counted by cause as they happen, so that nobody has to walk the tasks for them.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use whimbrel_protocol::{
    Digest, Key, TaskId,
    message::{self, Failure, FailureKind},
};

use crate::machine::{
    Machine,
    task::{State, TaskIndex},
};

/// With one more, the rarer half is forgotten.
const CAUSES: usize = 512;
/// With this many in the sorter, it starts again with those that are still counted.
const SORTED: usize = CAUSES * 3 / 2;
const EXAMPLES: usize = 5;
const TEXT_BYTES: usize = 2000;
const TRACEBACK_BYTES: usize = 16_000;

/// A failure without its exception, and with its texts cut to a bound.
#[derive(Clone, Debug, serde::Serialize)]
pub struct FailureText {
    pub kind: &'static str,
    pub message: String,
    pub traceback: String,
    pub arguments: Option<String>,
    pub origin: Option<String>,
}

impl FailureText {
    /// `row` is what a job calls the arguments.
    pub(super) fn of(failure: &Failure, row: Option<String>) -> Self {
        // The end of a traceback is where it went wrong.
        let start =
            failure.traceback.ceil_char_boundary(failure.traceback.len().saturating_sub(TRACEBACK_BYTES));
        Self {
            kind: kind_name(failure.kind),
            message: shorten(&failure.message, TEXT_BYTES),
            traceback: failure.traceback[start..].into(),
            arguments: row
                .or((!failure.arguments.is_empty()).then(|| shorten(&failure.arguments, TEXT_BYTES))),
            origin: failure.origin.as_ref().map(Key::to_string),
        }
    }
}

pub fn shorten(text: &str, most_bytes: usize) -> String {
    if text.len() <= most_bytes {
        text.into()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(most_bytes)])
    }
}

fn kind_name(kind: FailureKind) -> &'static str {
    match kind {
        FailureKind::Raised | FailureKind::Rescheduled | FailureKind::Echo => "raised",
        FailureKind::Cancelled => "cancelled",
        FailureKind::TimeLimit => "time_limit",
        FailureKind::Crashed => "crashed",
        FailureKind::Memory => "memory",
        FailureKind::DiskFull => "disk_full",
        FailureKind::DataLost => "data_lost",
        FailureKind::UnknownFunction => "unknown_function",
        FailureKind::UnknownKey => "unknown_key",
        FailureKind::Refused => "refused",
        FailureKind::Disconnected => "disconnected",
    }
}

#[derive(Debug)]
pub struct Example {
    pub id: TaskId,
    pub key: String,
    pub worker: Option<String>,
    pub failure: FailureText,
}

#[derive(Clone, Debug)]
pub struct CauseCount {
    pub function: Arc<str>,
    pub job: Option<Arc<str>>,
    pub count: u64,
    /// Those of `count` that are still failed.
    pub erred: u64,
    pub first_us: u64,
    pub last_us: u64,
    /// Never empty. Each with whether its task is still failed.
    pub examples: Vec<(Arc<Example>, bool)>,
    sort: u64,
}

#[derive(Default)]
pub(super) struct Causes {
    by_digest: FxHashMap<Digest, CauseCount>,
    /// Tells which failures are alike.
    sorter: message::Causes,
    /// For each of the sorter's causes, a number that outlasts the sorter, and its first failure.
    sorts: Vec<(u64, Arc<Failure>)>,
    last_sort: u64,
    /// The cause of each task that is failed for a reason of its own.
    of_task: FxHashMap<TaskIndex, Digest>,
    /// All tasks that have failed for a reason of their own.
    pub failed: u64,
}

impl Causes {
    fn sort_of(&mut self, failure: &Arc<Failure>) -> u64 {
        if self.sorts.len() >= SORTED {
            let counted: FxHashSet<_> = self.by_digest.values().map(|cause| cause.sort).collect();
            self.sorter = Default::default();
            for (sort, first) in std::mem::take(&mut self.sorts) {
                if counted.contains(&sort) && self.sorter.cause_of(&first) == self.sorts.len() {
                    self.sorts.push((sort, first));
                }
            }
        }
        let number = self.sorter.cause_of(failure);
        if number == self.sorts.len() {
            self.last_sort += 1;
            self.sorts.push((self.last_sort, failure.clone()));
        }
        self.sorts[number].0
    }
}

impl Machine {
    /// The most frequent first.
    pub fn counted_causes(&self) -> Vec<CauseCount> {
        let mut causes: Vec<_> = self.observer.causes.by_digest.values().cloned().collect();
        causes.sort_unstable_by_key(|cause| std::cmp::Reverse((cause.erred, cause.count, cause.first_us)));
        causes
    }

    /// Counts the failure, if it is the task's own.
    pub(super) fn count_cause(&mut self, task: TaskIndex, failure: &Arc<Failure>, old: &State) {
        if failure.kind == FailureKind::Cancelled || failure.origin != Some(self.key_of(task)) {
            return;
        }
        let sort = self.observer.causes.sort_of(failure);
        let parts =
            [&self.functions.group(self.tasks[task].function).name, self.job_of(task).unwrap_or_default()];
        let digest =
            parts.into_iter().fold(Digest(0, sort), |digest, part| digest.then(Digest::of(part.as_bytes())));
        let (label, job, now_us) = (self.label(task), self.job_of(task).map(Arc::from), self.unix_us());
        let arguments = self.row_text(task).map(String::from);
        self.functions.group_mut(self.tasks[task].function).failed += 1;
        let Causes { by_digest, of_task, failed, .. } = &mut self.observer.causes;
        of_task.insert(task, digest);
        *failed += 1;
        if by_digest.len() >= CAUSES && !by_digest.contains_key(&digest) {
            let mut ranked: Vec<_> = by_digest
                .iter()
                .map(|(digest, cause)| (cause.erred, cause.count, cause.last_us, *digest))
                .collect();
            ranked.sort_unstable();
            ranked[..CAUSES / 2].iter().for_each(|(.., digest)| drop(by_digest.remove(digest)));
        }
        let cause = by_digest.entry(digest).or_insert_with(|| CauseCount {
            function: label.function.clone(),
            job,
            count: 0,
            erred: 0,
            first_us: now_us,
            last_us: now_us,
            examples: Vec::new(),
            sort,
        });
        (cause.count, cause.erred, cause.last_us) = (cause.count + 1, cause.erred + 1, now_us);
        cause.examples.retain(|(example, _)| example.id != label.id);
        if cause.examples.len() == EXAMPLES {
            // One that can still be looked at and retried is the better example.
            let Some(stale) = cause.examples.iter().position(|(_, erred)| !erred) else { return };
            cause.examples.remove(stale);
        }
        let worker = match old {
            State::Assigned { worker } => Some(self.workers[*worker].spec.name.clone()),
            _ => None,
        };
        let key = label.key(self.cluster).to_string();
        let failure = FailureText::of(failure, arguments);
        cause.examples.push((Example { id: label.id, key, worker, failure }.into(), true));
    }

    pub(super) fn clear_cause(&mut self, task: TaskIndex) {
        let digest = self.observer.causes.of_task.remove(&task);
        if let Some(cause) = digest.and_then(|digest| self.observer.causes.by_digest.get_mut(&digest)) {
            cause.erred = cause.erred.saturating_sub(1);
            let id = self.tasks[task].id;
            cause.examples.iter_mut().for_each(|(example, erred)| *erred &= example.id != id);
        }
    }
}
