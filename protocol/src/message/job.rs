//! Jobs: named maps that the scheduler holds, and whose results it saves.
//!
//! A change travels as a [`JobOp`] in a batch, so it takes effect once. It has no answer: a
//! [`JobAsk`] that follows it tells what came of it. An answer says only what is durable.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Cause, Failure, Options};
use crate::{Blob, Digest, FunctionId, HoldId, Key, TaskId};

/// A saved row is its arguments followed by its value, and is read in blocks of this size.
pub const BLOCK_BYTES: u64 = 4 << 20;

/// No cluster gives one twice, so a job that takes a forgotten one's name shares no key with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u32);

impl JobId {
    /// The key of a row's task.
    pub fn key(self, name: &str, row: u32) -> Key {
        Key::Text(format!("{name}-{row}@{}", self.0).into())
    }

    /// The job and row that a key would belong to, going by its form alone.
    pub fn of(key: &Key) -> Option<(Self, u32)> {
        let Key::Text(text) = key else { return None };
        let (row, job) = text.rsplit_once('-')?.1.split_once('@')?;
        Some((Self(job.parse().ok()?), row.parse().ok()?))
    }
}

/// What a client calls a job: its name, and what the client's language takes its function to be.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobName {
    pub name: String,
    pub identity: Digest,
}

/// Each does nothing to a job that is unknown, or that has another identity.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobOp {
    /// Creates the job, or lets one that was halted take rows again.
    Open {
        job: JobName,
        function: FunctionId,
        max_fails: Option<u64>,
        created: SystemTime,
    },
    /// Runs those of the rows that are new, failed or cancelled.
    Add {
        job: JobName,
        function: FunctionId,
        options: Arc<Options>,
        rows: Vec<NewRow>,
    },
    /// Runs the failed and cancelled rows again. With a function and its identity, every row that
    /// has no result starts over with that.
    Retry(JobId, Option<(FunctionId, Digest)>),
    Cancel(JobId),
    /// Cancels the job, and deletes its rows.
    Forget(JobId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewRow {
    /// What the row is known again by. No other row of its job has it.
    pub identity: Digest,
    /// A fresh number of the client's, which becomes the id of the row's task, and no hold.
    pub task: HoldId,
    /// The arguments, for people.
    pub text: Box<str>,
    pub arguments: Blob,
    pub inputs: SmallVec<[HoldId; 2]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobAsk {
    /// `Jobs`: all, oldest first.
    List,
    /// `Jobs`: the one of that name, or none.
    Find(String),
    /// `Jobs`: that one.
    Describe(JobId),
    /// As `Describe`, once every row has ended or some seconds have passed.
    Wait(JobId),
    /// `Numbered`: the numbers of the rows with these identities.
    Number(JobName, Vec<Digest>),
    /// `Rows`: at least the first of these, and as many as make a reply of modest size.
    Rows { job: JobId, rows: Vec<u32>, payloads: bool },
    /// `Block`: one block of a finished row.
    Block { job: JobId, row: u32, block: u64 },
    /// `Causes`: of one job's failed rows, or of all failed tasks.
    Errors(Option<JobId>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobReply {
    Jobs(Vec<JobInfo>),
    Numbered(JobId, Vec<u32>),
    Rows(Vec<(RowInfo, Payload)>),
    Block(Blob),
    Causes(Vec<Cause>),
}

/// The first block of a row's arguments and value. Arguments that refer to inputs are left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Payload {
    pub argument_bytes: u64,
    pub head: Blob,
}

/// How a job stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobInfo {
    pub id: JobId,
    pub name: String,
    pub function: String,
    pub created: SystemTime,
    pub max_fails: Option<u64>,
    pub pending: u64,
    pub running: u64,
    pub finished: u64,
    pub failed: u64,
    pub cancelled: u64,
    /// The time that the finished rows took, in all.
    pub busy: Duration,
    /// Why its unfinished rows were cancelled, until it is retried or called again.
    pub halted: Option<String>,
}

impl JobInfo {
    pub fn rows(&self) -> u64 {
        self.pending + self.running + self.finished + self.failed + self.cancelled
    }

    /// Running while any row has yet to end, and then the worst that became of a row.
    pub fn state(&self) -> RowState {
        match (self.pending + self.running, self.failed, self.cancelled) {
            (1.., _, _) => RowState::Running,
            (_, 1.., _) => RowState::Failed,
            (_, _, 1..) => RowState::Cancelled,
            _ => RowState::Finished,
        }
    }
}

/// How one row of a job stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowInfo {
    /// Rows count from 0, in the order that the job first had them.
    pub number: u32,
    pub key: Key,
    pub task: TaskId,
    pub arguments: String,
    pub state: RowState,
    pub failure: Option<Arc<Failure>>,
    /// Of its last attempt, if that was measured.
    pub duration: Option<Duration>,
    /// The address of the worker that runs it, or that made its last attempt.
    pub worker: Option<String>,
    /// Of its result, once it has finished.
    pub size_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowState {
    Pending,
    /// It is with a worker, or its result is being saved.
    Running,
    /// Its result is saved.
    Finished,
    Failed,
    Cancelled,
}

impl RowState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Finished => "finished",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}
