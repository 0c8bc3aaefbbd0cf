//! What tasks write, on its way from a worker through the scheduler to clients.
//!
//! A worker numbers its pieces and both it and the scheduler keep each until its clients have
//! read it. Both send again after a broken link, and whoever has seen a number drops the piece.
//! An attempt's pieces go before the news of its end.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::JobId;
use crate::{Attempt, Blob, Key, TaskId, WorkerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
    /// A line of Whimbrel's own, which stands for output that was left out.
    Skipped,
    /// Something for a Python client to act on, such as a warning. It is in no log. With no bytes it
    /// says that a command's attempt has succeeded, and has written all.
    Event,
}

/// An attempt that wrote something.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Writer {
    pub task: TaskId,
    pub attempt: Attempt,
    pub key: Key,
}

/// A worker counts its pieces from 1 for all its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PieceId {
    pub worker: WorkerId,
    pub number: u64,
}

/// A run of output. It is whole lines, unless a line was long or slow to end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    pub id: PieceId,
    /// Several where attempts shared the descriptor that it was written to.
    pub writers: SmallVec<[Writer; 1]>,
    pub stream: Stream,
    pub bytes: Blob,
    /// It goes to all clients, and not only to those of its writers.
    pub to_everyone: bool,
}

impl Piece {
    pub fn writer(&self) -> Option<&Writer> {
        self.writers.first()
    }

    /// What it counts for in a queue.
    pub fn cost_bytes(&self) -> usize {
        self.bytes.len() + size_of::<Self>() * self.writers.len().max(1)
    }
}

/// What is kept of one attempt's output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptLog {
    pub key: Key,
    pub task: TaskId,
    pub attempt: Attempt,
    /// The worker's address.
    pub worker: String,
    pub parts: Vec<LogPart>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogPart {
    pub stream: Stream,
    pub bytes: Blob,
}

impl AttemptLog {
    /// All streams, in the order that they were written.
    pub fn text(&self) -> String {
        let bytes: Vec<u8> = self.parts.iter().flat_map(|part| part.bytes.iter().copied()).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Whose logs are wanted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LogSubject {
    Task(Key),
    Job(JobId),
}

impl LogSubject {
    pub fn covers(&self, key: &Key) -> bool {
        match self {
            Self::Task(own) => own == key,
            Self::Job(own) => JobId::of(key).is_some_and(|(job, _)| job == *own),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum OutputRequest {
    /// Answered with `Done`. The client has read its pieces up to and including this one.
    Read(PieceId),
    /// Answered with `Logs`. With `follow`, the client also gets the subject's later pieces.
    Logs { of: LogSubject, follow: bool },
    /// Answered with `LogLines`: what the scheduler itself has logged.
    SchedulerLog,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Logs {
    /// By task, and each task's oldest first. An attempt that wrote nothing has none.
    pub attempts: Vec<AttemptLog>,
    /// For a follower, the last piece of each worker that the logs cover.
    pub covered: Vec<PieceId>,
}
