//! Jobs: named maps that outlive their clients.
//!
//! Each row runs as an ordinary task that its job holds. Its result is then copied to the archive,
//! which the shell keeps on disk, and the task is let go. Nobody hears that a row has finished until
//! both that copy and the journal's record of it are durable. A finished row is never run again:
//! whoever asks for its key gets a task that is filled from the archive, as a scattered one is by a
//! client.

mod answers;
mod control;
mod restoring;
mod saving;
mod table;

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use whimbrel_protocol::{
    Blob, ClientNumber, HoldId, RequestId, TaskId, WorkerId,
    message::{Contact, Failure, JobId, JobReply, Outcome, Payload, Reply, RowInfo, ToClient},
};

pub use self::table::JobChange;
use self::table::{Job, row_state};
use super::{
    Instruction, Machine,
    load::{Run, WorkerIndex},
    task::{State, TaskIndex},
};

/// A job's hold on the task of a row. It is that task's first, and is of no client.
pub(super) const PIN: HoldId = HoldId(u64::MAX);

/// Where a row's arguments and value lie in its job's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub offset: u64,
    pub argument_bytes: u64,
    pub value_bytes: u64,
}

/// A row in the archive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Saved {
    pub job: JobId,
    pub row: u32,
    pub place: Place,
}

/// Tells one result of a row from another that was made after it was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(TaskIndex, u64);

#[derive(Debug)]
pub struct Unsaved {
    pub ticket: Ticket,
    pub row: u32,
    pub task: TaskId,
    pub arguments: Blob,
    /// `None` if it must be fetched.
    pub value: Option<Blob>,
}

#[derive(Debug)]
pub enum Saving {
    Durable(Place),
    /// The worker did not give the value, and may yet.
    Missed,
    Failed(Arc<Failure>),
}

/// What the machine wants of the archive.
#[derive(Debug)]
pub enum Order {
    /// Answered with [`Report::Saved`].
    Save {
        job: JobId,
        source: Option<Contact>,
        rows: Vec<Unsaved>,
    },
    /// Puts the values on the worker. Answered with [`Report::Restored`].
    Restore(Contact, Vec<(TaskId, Saved)>),
    /// Answered with [`Report::Read`].
    Read(ClientNumber, RequestId, Reading),
    Delete(JobId),
}

/// A reply that lacks some bytes from the archive.
#[derive(Debug)]
pub enum Reading {
    Rows(Vec<(RowInfo, Payload, Option<Saved>)>),
    Block(Saved, u64),
}

#[derive(Debug)]
pub enum Report {
    Saved {
        job: JobId,
        source: Option<WorkerId>,
        rows: Vec<(Ticket, Saving)>,
    },
    /// With the values that can never be put there, and why.
    Restored(Vec<(TaskId, Arc<Failure>)>),
    Read(ClientNumber, RequestId, Result<JobReply, String>),
}

/// What must wait for the journal.
pub(super) enum Deferred {
    Reply(ClientNumber, RequestId, Box<Result<JobReply, String>>),
    Read(ClientNumber, RequestId, Box<Reading>),
    Delete(JobId),
}

#[derive(Clone, Copy)]
struct Pinned {
    job: JobId,
    row: u32,
    /// Numbers its task's latest result among all.
    result: u64,
}

#[derive(Default)]
pub(super) struct Jobs {
    all: BTreeMap<JobId, Job>,
    by_name: FxHashMap<String, JobId>,
    next_id: u32,
    pinned: FxHashMap<TaskIndex, Pinned>,
    last_result: u64,
    /// So that rows share the addresses of their workers.
    addresses: FxHashSet<Arc<str>>,
    /// The jobs with a row that failed since the last flush.
    failing: Vec<JobId>,
    saves: saving::Saves,
    restores: restoring::Restores,
    asked: Vec<answers::Asked>,
    /// About what the rows take in a snapshot.
    pub snapshot_bytes: u64,
}

impl Jobs {
    fn share_address(&mut self, address: &str) -> Arc<str> {
        self.addresses.get(address).cloned().unwrap_or_else(|| {
            let shared = Arc::<str>::from(address);
            self.addresses.insert(shared.clone());
            shared
        })
    }
}

impl Machine {
    /// Whether the task is that of a row which is not saved yet.
    pub(super) fn is_row(&self, task: TaskIndex) -> bool {
        self.tasks[task].holds.first().is_some_and(|hold| hold.id == PIN)
    }

    /// Follows each change of state of a row's task.
    pub(super) fn row_changed(&mut self, task: TaskIndex) {
        let Jobs { all, pinned, last_result, failing, saves, .. } = &mut self.jobs;
        let Some(pin) = pinned.get_mut(&task) else { return };
        let state = &self.tasks[task].state;
        all.entry(pin.job).and_modify(|job| job.set_state(pin.row, row_state(state)));
        match state {
            State::Done(_) => {
                *last_result += 1;
                pin.result = *last_result;
                saves.fresh.push(Ticket(task, pin.result));
            }
            State::Failed(_) if failing.last() != Some(&pin.job) => failing.push(pin.job),
            _ => {}
        }
    }

    /// Notes where a row's attempt ran and for how long, and gives the outcome that counts.
    pub(super) fn row_attempt_ended(
        &mut self,
        task: TaskIndex,
        worker: WorkerIndex,
        run: &Run,
        outcome: Outcome,
    ) -> Outcome {
        let Some(&Pinned { job, row, .. }) = self.jobs.pinned.get(&task) else { return outcome };
        let duration_us = match &outcome {
            Outcome::Finished { duration_us, .. } => Some(*duration_us),
            // It was stopped before the row was retried, perhaps with another function.
            _ if run.stopped => return Outcome::Returned,
            Outcome::Returned => return outcome,
            Outcome::Failed(failure) | Outcome::Crashed { failure, .. } => failure
                .duration_us
                .or(run.started_at.map(|start| self.now.saturating_sub(start).as_micros() as u64)),
        };
        let worker = Some(self.jobs.share_address(&self.workers[worker].address()));
        let note = |row: &mut table::Row| (row.worker, row.duration_us) = (worker, duration_us);
        match (&outcome, self.jobs.all.get_mut(&job)) {
            // The journal hears of it when the row is saved.
            (Outcome::Finished { .. }, Some(job)) => note(&mut job.rows[row as usize].0),
            _ => self.change_row(job, row, note),
        }
        outcome
    }

    pub(super) fn on_archive(&mut self, report: Report) {
        match report {
            Report::Saved { job, source, rows } => self.on_saved(job, source, rows),
            Report::Restored(failed) => self.on_restored(failed),
            Report::Read(client, id, reply) => self.run_deferred(Deferred::Reply(client, id, reply.into())),
        }
    }

    pub(super) fn run_deferred(&mut self, deferred: Deferred) {
        match deferred {
            Deferred::Reply(client, id, reply) => {
                self.clients.send(client, ToClient::Reply { id, reply: reply.map(Reply::Job) })
            }
            Deferred::Read(client, id, reading) => self.order(Order::Read(client, id, *reading)),
            Deferred::Delete(job) => self.order(Order::Delete(job)),
        }
    }

    fn order(&mut self, order: Order) {
        self.instructions.push(Instruction::Archive(order));
    }

    pub(super) fn flush_jobs(&mut self) {
        if self.jobs.next_id > 0 {
            self.halt_failing_jobs();
            self.order_saves();
            self.order_restores();
        }
        self.answer_job_requests();
    }
}
