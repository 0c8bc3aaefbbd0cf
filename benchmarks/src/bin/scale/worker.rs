//! A model of a worker with one slot, which fetches inputs ahead and runs tasks in order of precedence.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use whimbrel_protocol::{
    Attempt, TaskId, WorkerId,
    message::{Assignment, FromWorker, Outcome, Precedence, ResultInfo, Source, ToWorker},
};

use crate::world::{LATENCY_US, transfer_us};

/// While quick tasks keep ending, their reports leave together this often.
const REPORT_EVERY_US: u64 = 1000;

struct Waiting {
    attempt: Attempt,
    /// When its remote inputs have arrived.
    fetched_at: u64,
    /// Inputs that must be here first.
    local: Vec<TaskId>,
    fetching: Vec<TaskId>,
    /// An input was only on the worker that is lost.
    is_hopeless: bool,
}

/// What all workers have in common.
pub(crate) struct Model {
    pub task_us: u64,
    pub result: ResultInfo,
    pub lost: Option<WorkerId>,
}

#[derive(Default)]
pub(crate) struct Worker {
    results: FxHashSet<TaskId>,
    waiting: BTreeMap<(Precedence, TaskId), Waiting>,
    running: Option<(u64, TaskId, Attempt)>,
    reports: Vec<FromWorker>,
    reported_at: u64,
}

impl Worker {
    pub(crate) fn hear(&mut self, now: u64, model: &Model, message: ToWorker) {
        match message {
            ToWorker::Assign(assignment) => self.assign(now, model, assignment),
            ToWorker::TakeBack { task, .. } | ToWorker::Stop { task, .. } => {
                self.give_back(|other, _| other == task)
            }
            ToWorker::Free(tasks) => {
                let freed = tasks.iter().filter(|task| self.results.remove(task)).count();
                if freed > 0 {
                    self.give_back(|_, waiting| waiting.local.iter().any(|input| tasks.contains(input)));
                }
            }
            _ => {}
        }
    }

    fn assign(&mut self, now: u64, model: &Model, assignment: Assignment) {
        let Assignment { task, attempt, precedence, inputs, .. } = assignment;
        let (local, fetching, is_hopeless) = Default::default();
        let mut waiting = Waiting { attempt, fetched_at: now, local, fetching, is_hopeless };
        for input in inputs {
            match input.source {
                Source::Inline(_) => {}
                Source::Remote { size_bytes, holders } if !self.results.contains(&input.task) => {
                    waiting.fetched_at =
                        waiting.fetched_at.max(now + 2 * LATENCY_US) + transfer_us(size_bytes);
                    waiting.is_hopeless |= holders.iter().all(|holder| Some(*holder) == model.lost);
                    waiting.fetching.push(input.task);
                }
                Source::Local | Source::Remote { .. } => waiting.local.push(input.task),
            }
        }
        let is_coming = |input: &TaskId| {
            self.results.contains(input)
                || self.running.is_some_and(|(_, task, _)| task == *input)
                || self.waiting.keys().any(|(_, task)| task == input)
        };
        if waiting.local.iter().all(is_coming) {
            self.waiting.insert((precedence, task), waiting);
        } else {
            self.reports.push(FromWorker::Ended { task, attempt, outcome: Outcome::Returned });
        }
    }

    /// Returns those tasks, and all that wait here for them.
    fn give_back(&mut self, goes: impl Fn(TaskId, &Waiting) -> bool) {
        let mut gone: Vec<_> =
            self.waiting.extract_if(.., |(_, task), waiting| goes(*task, waiting)).collect();
        while let Some(((_, task), Waiting { attempt, .. })) = gone.pop() {
            self.reports.push(FromWorker::Ended { task, attempt, outcome: Outcome::Returned });
            gone.extend(self.waiting.extract_if(.., |_, waiting| waiting.local.contains(&task)));
        }
    }

    /// Does what is due, and gives the time at which there is more to do.
    pub(crate) fn work(&mut self, now: u64, model: &Model) -> Option<u64> {
        if let Some((_, task, attempt)) = self.running.take_if(|(end, ..)| *end <= now) {
            self.results.insert(task);
            let outcome = Outcome::Finished { result: model.result.clone(), duration_us: model.task_us };
            self.reports.push(FromWorker::Ended { task, attempt, outcome });
        }
        if model.lost.is_some() {
            self.give_back(|_, waiting| waiting.is_hopeless && waiting.fetched_at <= now);
        }
        let is_ready = |waiting: &Waiting| {
            waiting.fetched_at <= now && waiting.local.iter().all(|input| self.results.contains(input))
        };
        let first = self.waiting.iter().find(|(_, waiting)| is_ready(waiting)).map(|(key, _)| *key);
        if let Some(((_, task), waiting)) =
            first.filter(|_| self.running.is_none()).and_then(|key| self.waiting.remove_entry(&key))
        {
            for task in waiting.fetching.into_iter().filter(|task| self.results.insert(*task)) {
                let result = ResultInfo { inline: None, ..model.result };
                self.reports.push(FromWorker::Copied { task, result });
            }
            self.running = Some((now + model.task_us, task, waiting.attempt));
        }
        let arrival = || self.waiting.values().map(|waiting| waiting.fetched_at).filter(|at| *at > now).min();
        self.running.map(|(end, ..)| end).or_else(arrival)
    }

    /// The reports that leave now.
    pub(crate) fn reports(&mut self, now: u64) -> Option<Vec<FromWorker>> {
        let can_wait = self.running.is_some_and(|(end, ..)| end < self.reported_at + REPORT_EVERY_US);
        (!can_wait && !self.reports.is_empty()).then(|| {
            self.reported_at = now;
            std::mem::take(&mut self.reports)
        })
    }
}
