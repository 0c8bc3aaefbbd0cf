//! What the machine shows of itself to the dashboard.
//!
//! It only notes what happens, as [`Sighting`]s that the shell takes away and digests on another
//! thread. Each question that it answers takes a bounded time, however many tasks there are.

mod causes;
mod lookup;
mod sightings;
mod survey;

use std::{sync::Arc, time::Duration};

use whimbrel_protocol::{
    ClientNumber, ClusterId, HoldId, Key, KeySpec, RequestId, TaskId, WorkerId,
    message::{Failure, FailureKind, Outcome, Reply, ToClient},
};

pub use self::{causes::*, lookup::*, sightings::Sightings, survey::*};
use super::{
    Machine,
    load::{Run, WorkerIndex},
    task::{State, TaskIndex},
};

/// How exactly the time of a submission is known.
const SUBMISSION_GRAIN_US: u64 = 2000;
/// The machine's clock stands still while its host sleeps. Beyond this, the two are set alike again.
const CLOCK_SLACK_US: u64 = 50_000;

/// Names a task, also once it is forgotten.
#[derive(Clone, Debug)]
pub struct TaskLabel {
    pub id: TaskId,
    pub key: KeySpec,
    pub function: Arc<str>,
}

impl TaskLabel {
    pub fn key(&self, cluster: ClusterId) -> Key {
        self.key.key(&self.function, cluster, self.id)
    }
}

/// Names a worker, also once it has left.
#[derive(Debug)]
pub struct WorkerLabel {
    pub name: String,
    pub address: String,
    pub slots: u32,
}

#[derive(Debug)]
pub enum Ending {
    Finished { duration_us: u64, size_bytes: u64 },
    Failed(Arc<Failure>),
    Stopped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Incident {
    Lost,
    Cancelled,
    Retried,
}

/// `code` tells apart functions of one name.
#[derive(Debug)]
pub enum Sighting {
    /// That task was submitted, and so were the same client's next ones, up to its next sighting.
    Submitted(TaskId),
    Running {
        task: TaskLabel,
        code: u64,
        worker: Arc<WorkerLabel>,
        elapsed_us: u64,
    },
    /// `task` is `None` for an attempt that has outlived it.
    Ended {
        id: TaskId,
        task: Option<TaskLabel>,
        code: u64,
        worker: Arc<WorkerLabel>,
        ending: Ending,
    },
    Copied {
        task: TaskLabel,
        from: Option<Arc<WorkerLabel>>,
        to: Arc<WorkerLabel>,
        size_bytes: u64,
    },
    Incident(TaskLabel, Incident),
}

#[derive(Default)]
pub(super) struct Observer {
    /// The Unix time of the machine's start. `None` while nobody observes.
    origin_us: Option<u64>,
    sightings: Sightings,
    /// By [`WorkerIndex`].
    workers: Vec<Option<(WorkerId, Arc<WorkerLabel>)>>,
    last_submission: Option<(ClientNumber, u64)>,
    causes: Causes,
}

impl Machine {
    /// Gives the sightings since the last call. There are none before the first.
    pub fn take_sightings(&mut self, unix_time: Duration) -> Sightings {
        let origin_us = unix_time.saturating_sub(self.now).as_micros() as u64;
        if self.observer.origin_us.is_none_or(|known| known.abs_diff(origin_us) > CLOCK_SLACK_US) {
            self.observer.origin_us = Some(origin_us);
        }
        std::mem::take(&mut self.observer.sightings)
    }

    /// The machine's time, as Unix time in microseconds.
    pub fn unix_us(&self) -> u64 {
        self.observer.origin_us.unwrap_or(0) + self.now.as_micros() as u64
    }

    /// Lets the shell call the machine between two events.
    pub fn act<T>(&mut self, now: Duration, action: impl FnOnce(&mut Self) -> T) -> T {
        self.now = now;
        let outcome = action(self);
        self.settle();
        outcome
    }

    /// Sends the shell's answer to an [`super::Instruction::Inspect`].
    pub fn answer_inspection(&mut self, client: ClientNumber, id: RequestId, answer: Result<String, String>) {
        self.clients.send(client, ToClient::Reply { id, reply: answer.map(Reply::Text) });
    }

    fn sight(&mut self, sighting: impl FnOnce(&mut Self) -> Sighting) {
        if self.observer.origin_us.is_some() {
            let (at_us, sighting) = (self.unix_us(), sighting(self));
            self.observer.sightings.push(at_us, sighting);
        }
    }

    fn label(&self, task: TaskIndex) -> TaskLabel {
        let task = &self.tasks[task];
        TaskLabel {
            id: task.id,
            key: task.key.clone(),
            function: self.functions.group(task.function).name.clone(),
        }
    }

    fn code(&self, task: TaskIndex) -> u64 {
        self.functions[self.tasks[task].function].function.digest.1
    }

    fn worker_label(&mut self, index: WorkerIndex) -> Arc<WorkerLabel> {
        let (worker, labels) = (&self.workers[index], &mut self.observer.workers);
        labels.resize(labels.len().max(index.0 as usize + 1), None);
        let slot = &mut labels[index.0 as usize];
        slot.take_if(|(id, _)| *id != worker.id());
        let fresh = || WorkerLabel {
            name: worker.spec.name.clone(),
            address: worker.address(),
            slots: worker.spec.slots,
        };
        slot.get_or_insert_with(|| (worker.id(), fresh().into())).1.clone()
    }

    pub(super) fn observe_submission(&mut self, hold: HoldId) {
        let now = (hold.client(), self.now.as_micros() as u64 / SUBMISSION_GRAIN_US);
        if self.observer.last_submission.replace(now) != Some(now) {
            self.sight(|_| Sighting::Submitted(hold.into()));
        }
    }

    pub(super) fn observe_running(&mut self, worker: WorkerIndex, id: TaskId, elapsed_us: u64) {
        let Some(task) = self.workers[worker].runs.get(&id).and_then(|run| run.task) else { return };
        self.sight(|this| Sighting::Running {
            task: this.label(task),
            code: this.code(task),
            worker: this.worker_label(worker),
            elapsed_us,
        });
    }

    /// `outcome` is `None` if the worker never said how the attempt ended.
    pub(super) fn observe_end(
        &mut self,
        worker: WorkerIndex,
        id: TaskId,
        run: &Run,
        outcome: Option<&Outcome>,
    ) {
        let ending = match outcome {
            Some(Outcome::Finished { result, duration_us }) => Ending::Finished {
                duration_us: (*duration_us).min(1 << 40),
                size_bytes: result.size_bytes.min(1 << 44),
            },
            Some(Outcome::Failed(failure) | Outcome::Crashed { failure, .. })
                if !matches!(
                    failure.kind,
                    FailureKind::Cancelled | FailureKind::Rescheduled | FailureKind::Echo
                ) =>
            {
                Ending::Failed(failure.clone())
            }
            // It was taken back, and never ran.
            _ if run.started_at.is_none() => return,
            _ => Ending::Stopped,
        };
        self.sight(|this| Sighting::Ended {
            id,
            task: run.task.map(|task| this.label(task)),
            code: run.task.map_or(0, |task| this.code(task)),
            worker: this.worker_label(worker),
            ending,
        });
    }

    /// Called before the new replica is added.
    pub(super) fn observe_copy(&mut self, task: TaskIndex, to: WorkerIndex) {
        let Some(stored) = self.tasks[task].stored() else { return };
        let (size_bytes, from) =
            (stored.size_bytes, (stored.replicas.len() == 1).then(|| stored.replicas[0]));
        self.sight(|this| Sighting::Copied {
            task: this.label(task),
            from: from.map(|from| this.worker_label(from)),
            to: this.worker_label(to),
            size_bytes,
        });
    }

    pub(super) fn observe_incident(&mut self, task: TaskIndex, incident: Incident) {
        self.sight(|this| Sighting::Incident(this.label(task), incident));
    }

    /// Called once a task has become failed, or has ceased to be.
    pub(super) fn observe_failure(&mut self, task: TaskIndex, old: &State) {
        if self.observer.origin_us.is_none() {
            return;
        }
        if let State::Failed(_) = old {
            self.clear_cause(task);
        }
        let State::Failed(failure) = &self.tasks[task].state else { return };
        match failure.kind {
            FailureKind::Cancelled => self.observe_incident(task, Incident::Cancelled),
            _ => self.count_cause(task, &failure.clone(), old),
        }
    }
}
