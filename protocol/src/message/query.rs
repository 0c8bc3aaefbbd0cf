//! A client's requests, and their replies.
//!
//! A request is sent again on a new link until it is answered, so each is safe to repeat. It sees
//! the effect of every batch that was sent before it.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Answer, Contact, Coordinate, Usage, WorkerSpec};
use crate::{HoldId, Key, TaskId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Answered with `Workers` once there are that many.
    Workers {
        at_least: u32,
    },
    /// Answered with `Demand`.
    Demand,
    /// Answered with `Tasks`.
    Tasks(Selection),
    /// Answered with `Text`: a sentence on what the task waits for, or how it ended.
    Why(Key),
    /// A path of the HTTP API with its query, such as `errors?limit=5`. Answered with `Text`: its JSON.
    Inspect(String),
    /// Answered with `Targets`, one for each hold on a scattered task, once a fitting worker is
    /// present. Each hold is `Finished` when a worker has reported its replica.
    Place {
        holds: Vec<HoldId>,
        workers: Vec<String>,
        broadcast: bool,
    },
    /// Answered with `Done` once each result has exactly that many replicas among `workers` (all,
    /// if empty), or one on each of them. Without `trim`, more than that is left as it is.
    Replicate {
        holds: Vec<HoldId>,
        replicas: Option<u32>,
        workers: Vec<String>,
        trim: bool,
    },
    /// Answered with `Done` once these results (all, for `None`) are spread evenly over `workers`.
    Rebalance {
        holds: Option<Vec<HoldId>>,
        workers: Vec<String>,
    },
    /// Answered with `Workers`: those that handed over their results and were closed. One whose
    /// results have nowhere to go stays.
    Retire {
        workers: Vec<String>,
    },
    /// Cancels every task and replaces every executor. Answered with `Done`.
    Restart,
    /// Ends the workers and the scheduler. The answer is the closing of the link.
    Shutdown,
    Coordinate(Coordinate),
    Output(super::OutputRequest),
    /// Answered with `Job`.
    Job(super::JobAsk),
}

/// Which tasks to describe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Selection {
    All,
    /// Those that exist, in this order.
    Keys(Vec<Key>),
    /// Those with a replica on the worker of this address or name.
    StoredOn(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Text(String),
    Workers(Vec<WorkerInfo>),
    Demand(Demand),
    Tasks(Vec<TaskInfo>),
    Targets(Vec<Target>),
    Logs(super::Logs),
    LogLines(Vec<super::LogLine>),
    Job(super::JobReply),
    /// With `receipt`, the client must send [`Coordinate::Settle`].
    Answer {
        answer: Answer,
        receipt: bool,
    },
}

/// The work that could run now, from which a cluster chooses its size.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    /// The slots that it would fill if it all ran at once.
    pub slots: u64,
    /// How long it is expected to take on one slot.
    pub work: Duration,
    /// With fewer slots than this, some of it never starts.
    pub least_slots: u64,
    /// The least `time_request` that waits only because no worker has that long left.
    pub unmet_time_request: Option<Duration>,
}

/// Where to put a scattered value. There are no workers when it is in place already.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub task: TaskId,
    pub workers: Vec<Contact>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerInfo {
    pub spec: WorkerSpec,
    pub status: WorkerStatus,
    pub usage: Usage,
    pub versions: BTreeMap<String, String>,
    pub attempts: u64,
    pub replicas: u64,
    pub replica_bytes: u64,
    pub finished: u64,
    pub silent_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkerStatus {
    Running,
    /// Its link is down, and its grace period has not ended.
    Away,
    Retiring,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskInfo {
    pub key: Key,
    pub id: TaskId,
    pub function: String,
    pub status: TaskStatus,
    /// The address of the worker that runs it, or those of the workers that hold its result.
    pub workers: Vec<String>,
    pub size_bytes: Option<u64>,
    pub inputs: Vec<Key>,
    pub error: Option<String>,
}

/// A task's state, in the words that Dask uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskStatus {
    /// Nothing needs its result. It is kept so that what was made from it can be made again.
    Released,
    Waiting,
    Queued,
    Processing,
    Memory,
    Erred,
}

impl TaskStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Released => "released",
            Self::Waiting => "waiting",
            Self::Queued => "queued",
            Self::Processing => "processing",
            Self::Memory => "memory",
            Self::Erred => "erred",
        }
    }
}
