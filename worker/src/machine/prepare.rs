//! The calls that a Python executor runs before its next job, such as the set-up of plugins.
//!
//! They run one at a time, in the scheduler's order, and anew in each executor.

use std::{collections::VecDeque, sync::Arc};

use whimbrel_protocol::{
    Blob,
    message::{Failure, FailureKind, FromWorker, Preparation, PreparationId},
};

use super::{Lane, Machine, Out};

/// A call is left out once so many executors in a row have died while running it.
const MOST_DEATHS: u32 = 3;

#[derive(Default)]
pub(super) struct Preparations {
    list: Vec<Entry>,
    undos: VecDeque<Blob>,
    running: Option<Running>,
    /// Whether any call may be left to run. It saves looking through the list for each job.
    behind: bool,
    unreported: bool,
}

struct Entry {
    preparation: Preparation,
    /// How it went in this executor.
    outcome: Option<Option<Arc<Failure>>>,
    deaths: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Running {
    Call(PreparationId),
    Undo,
}

impl Preparations {
    pub(super) fn update(&mut self, order: &[PreparationId], mut new: Vec<Preparation>) {
        let mut old = std::mem::take(&mut self.list);
        for id in order {
            let known = old.extract_if(.., |entry| entry.preparation.id == *id).next();
            let given = new.extract_if(.., |preparation| preparation.id == *id).next();
            self.list.extend(known.or(given.map(|preparation| Entry {
                preparation,
                outcome: None,
                deaths: 0,
            })));
        }
        let has_run = |entry: &Entry| {
            (entry.outcome.is_some() && entry.deaths < MOST_DEATHS)
                || self.running == Some(Running::Call(entry.preparation.id))
        };
        self.undos.extend(old.into_iter().rev().filter(has_run).filter_map(|entry| entry.preparation.undo));
        (self.behind, self.unreported) = (true, true);
    }

    /// A scheduler hears how the list stands on each link. That of another cluster has its own list.
    pub(super) fn welcomed(&mut self, same_cluster: bool) {
        if !same_cluster {
            self.list.clear();
        }
        self.unreported |= same_cluster && !self.list.is_empty();
    }

    pub(super) fn order(&self) -> impl Iterator<Item = PreparationId> {
        self.list.iter().map(|entry| entry.preparation.id)
    }

    /// What a fresh executor runs.
    pub(super) fn calls(&self) -> Vec<Blob> {
        let harmless = self.list.iter().filter(|entry| entry.deaths < MOST_DEATHS);
        harmless.map(|entry| entry.preparation.call.clone()).collect()
    }

    fn take_running(&mut self) -> Option<&mut Entry> {
        let running = self.running.take();
        self.list.iter_mut().find(|entry| running == Some(Running::Call(entry.preparation.id)))
    }

    pub(super) fn ended(&mut self, failure: Option<Arc<Failure>>) {
        if let Some(entry) = self.take_running() {
            (entry.outcome, entry.deaths) = (Some(failure), 0);
        }
    }

    pub(super) fn executor_died(&mut self, cause: &str) {
        if let Some(entry) = self.take_running() {
            entry.deaths += 1;
            entry.outcome =
                Some(Some(Failure::shared(FailureKind::Crashed, format!("the executor {cause}"))));
        }
        for entry in self.list.iter_mut().filter(|entry| entry.deaths < MOST_DEATHS) {
            entry.outcome = None;
        }
        self.undos.clear();
        self.behind = !self.list.is_empty();
    }
}

impl Machine {
    /// Whether the Python executor must be given nothing but [`Self::next_preparation`].
    pub fn is_preparing(&self) -> bool {
        self.preparations.behind
    }

    /// The call to give the Python executor, after a tick. Unless that dies first, the answer is
    /// [`super::Event::Prepared`].
    pub fn next_preparation(&mut self) -> Option<Blob> {
        let Preparations { list, undos, running, behind, .. } = &mut self.preparations;
        if !*behind || running.is_some() || !self.python.may_have_jobs() || self.python.is_dying() {
            return None;
        }
        let (next, payload) = undos.pop_front().map(|undo| (Running::Undo, undo)).or_else(|| {
            let Preparation { id, call, .. } =
                &list.iter().find(|entry| entry.outcome.is_none())?.preparation;
            Some((Running::Call(*id), call.clone()))
        })?;
        *running = Some(next);
        Some(payload)
    }

    pub(super) fn tend_preparations(&mut self, out: &mut Out) {
        let broken = self.broken(Lane::Python);
        let Preparations { list, undos, running, behind, unreported } = &mut self.preparations;
        *behind = *behind
            && (running.is_some() || !undos.is_empty() || list.iter().any(|entry| entry.outcome.is_none()));
        if *unreported && (!*behind || broken.is_some()) {
            *unreported = false;
            let outcome =
                |entry: &Entry| (entry.preparation.id, entry.outcome.clone().unwrap_or(broken.clone()));
            let outcomes = list.iter().map(outcome).collect();
            self.tell(FromWorker::Prepared(outcomes), out);
        } else if *unreported {
            self.want_python(out);
        }
    }
}
