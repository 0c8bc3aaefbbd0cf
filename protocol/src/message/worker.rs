//! Between a worker and the scheduler.
//!
//! Nothing is retransmitted. A worker opens each link with an [`Inventory`] that covers all that it
//! would have reported before, and the scheduler mends the difference. Functions and peers are
//! defined anew on each link.
//!
//! Each [`Assignment`] gets exactly one [`FromWorker::Ended`]. Until the scheduler has that, it
//! gives the same worker no other attempt of the same task.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Booking, Contact, Failure, Function, GangToken, Options, Preparation, PreparationId, Rank, ResultInfo,
};
use crate::{Attempt, Blob, ClusterId, FunctionId, KeySpec, TaskId, WorkerId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerHello {
    pub spec: WorkerSpec,
    /// The cluster that the inventory belongs to. The scheduler ignores that of another cluster,
    /// and the worker drops it when [`ToWorker::Welcome`] names a different one.
    pub resumes: Option<ClusterId>,
    pub inventory: Inventory,
}

/// What a worker offers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerSpec {
    pub contact: Contact,
    /// Unique among a cluster's workers.
    pub name: String,
    pub hostname: String,
    pub pid: u32,
    pub slots: u32,
    pub memory_limit_bytes: Option<u64>,
    pub resources: Vec<(String, f64)>,
    pub runs_python: bool,
    pub native_functions: Vec<String>,
    pub local_directory: String,
    /// How long until it leaves, if it has a deadline. It gets no task that asks for longer.
    pub time_left: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    /// Without inline values.
    pub results: Vec<(TaskId, ResultInfo)>,
    /// Attempts that have not ended. `Running` and `Seceded` are reported anew after the welcome.
    pub attempts: Vec<(TaskId, Attempt, Booking)>,
    /// Attempts that ended as `Failed` or `Crashed`, and are not yet [`ToWorker::Settled`].
    pub unsettled: Vec<(TaskId, Attempt, Outcome)>,
    /// The pieces that no scheduler has said it has taken.
    pub output: Vec<super::Piece>,
    /// The attempts that are ranks and the results that ranks made here, each with its gang's attempt.
    #[serde(default)]
    pub ranks: Vec<(TaskId, GangToken)>,
}

/// The order in which tasks start: the least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Precedence(pub u32, pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub task: TaskId,
    pub attempt: Attempt,
    pub key: KeySpec,
    pub function: FunctionId,
    pub arguments: Blob,
    /// In the order that the arguments refer to them. A task may appear more than once.
    pub inputs: Vec<Input>,
    pub precedence: Precedence,
    /// `None` for the defaults. The worker enforces slots, `time_limit` and `actor`; memory and
    /// resources are already booked by the scheduler.
    pub options: Option<Arc<Options>>,
    /// Suspected of a crash: nothing else may run on the worker while it does.
    pub alone: bool,
    /// The measured duration of its function, or `None` while that is unknown.
    pub expected_us: Option<u32>,
    /// A rank has its room already, and starts as soon as its inputs are here. It runs even if the
    /// worker holds a result of it.
    #[serde(default)]
    pub rank: Option<Arc<Rank>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub task: TaskId,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// The worker has it, or has an attempt that makes it. If neither is so, or that attempt ends
    /// with no result, the consumer is returned.
    Local,
    /// The value itself, for this attempt only: it makes no replica.
    Inline(Blob),
    /// Fetch it, unless it is here already. If no holder gives it, the consumer is returned.
    Remote { size_bytes: u64, holders: Vec<WorkerId> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    /// The first message on a link, unless it is `Close`.
    Welcome {
        cluster: ClusterId,
    },
    Define {
        id: FunctionId,
        function: Arc<Function>,
    },
    /// Attempts that use the function are not affected.
    Undefine(FunctionId),
    /// Comes before the first mention of that worker on this link.
    Peer(Contact),
    /// Transfers from that worker will not finish.
    PeerGone(WorkerId),
    /// If the worker holds the result already, the attempt finishes at once.
    Assign(Assignment),
    /// Return the attempt if it has not started. If it has, there is no answer.
    TakeBack {
        task: TaskId,
        attempt: Attempt,
    },
    /// Return the attempt, stopping its code if it has started.
    Stop {
        task: TaskId,
        attempt: Attempt,
    },
    /// The scheduler has recorded how the attempt failed, and the worker can forget it.
    Settled {
        task: TaskId,
        attempt: Attempt,
    },
    /// Drop these results. An attempt that needs one and is not yet with an executor is returned.
    Free(Vec<TaskId>),
    /// Make a replica. Unless it is here already or an attempt here makes it, the answer is
    /// `Copied` or `CopyFailed`.
    Copy {
        task: TaskId,
        size_bytes: u64,
        holders: Vec<WorkerId>,
    },
    /// The whole list of what the Python executor runs before its next job, with the bodies that this
    /// link has not carried. It follows each welcome unless the list is empty, and each change.
    Preparations {
        order: Vec<PreparationId>,
        new: Vec<Preparation>,
    },
    /// The pieces up to and including this number need not be kept.
    OutputTaken(u64),
    /// Return all attempts, replace the executors, then say `Restarted`.
    Restart,
    /// Sent every second, so that silence means a broken link.
    Heartbeat,
    /// The last message: the worker ends. A refusal is an error, any other close a success.
    Close {
        reason: String,
        refused: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// The worker holds the result until it is freed.
    Finished {
        result: ResultInfo,
        duration_us: u64,
    },
    Failed(Arc<Failure>),
    /// Its executor died, or was killed for memory, while it ran. The failure names the cause.
    /// `alone` says that nothing else ran there, so that it can be charged.
    Crashed {
        failure: Arc<Failure>,
        alone: bool,
    },
    /// It did not run to its end, through no fault of its own.
    Returned,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromWorker {
    Ended {
        task: TaskId,
        attempt: Attempt,
        outcome: Outcome,
    },
    /// Sent once an attempt has run for 20 ms, then each time its age doubles. Quick tasks send
    /// none. An attempt that runs alone sends one as it starts.
    Running {
        task: TaskId,
        attempt: Attempt,
        elapsed: Duration,
    },
    /// A running attempt gave up its slots (`true`), or took them again.
    Seceded {
        task: TaskId,
        attempt: Attempt,
        seceded: bool,
    },
    /// A result arrived from a peer or a client. One that arrives while the worker holds it, or has
    /// an attempt that makes it, is dropped with no report.
    Copied {
        task: TaskId,
        result: ResultInfo,
    },
    /// `lasting` says that trying again is useless, as when the value will not serialise.
    CopyFailed {
        task: TaskId,
        lasting: bool,
    },
    /// These results are gone, though nobody freed them.
    Lost(Vec<TaskId>),
    /// Sent every second, and once right after each welcome.
    Heartbeat(Usage),
    /// What the worker's runtime has installed. Sent on each link once it is known.
    Versions(BTreeMap<String, String>),
    /// The worker wants to end: the scheduler stops its attempts, moves its results, and closes it.
    /// Sent again on each link.
    Leaving,
    Restarted,
    Output(Vec<super::Piece>),
    /// The Python executor has run these preparations, the whole list, with these failures. Sent
    /// once it has caught up with a change, and again on each link unless the list is empty.
    Prepared(Vec<(PreparationId, Option<Arc<Failure>>)>),
    /// The worker ends now, with no handing over and no grace period.
    Goodbye,
}

/// What a worker uses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub stored_bytes: u64,
    pub spilled_bytes: u64,
    /// All that was ever written to the spill disk.
    pub total_spilled_bytes: u64,
    /// What it had spilled, and what the disk had free, when it started or last spilled. 0 if unknown.
    pub spill_capacity_bytes: u64,
    pub executor_bytes: u64,
    pub cpu_percent: f32,
    pub executor_pid: Option<u32>,
}
