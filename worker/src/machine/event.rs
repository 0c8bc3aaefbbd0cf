//! What goes into the machine, and what comes out.

use std::{collections::BTreeMap, sync::Arc};

use smallvec::SmallVec;
use whimbrel_protocol::{
    Blob, Digest, KeySpec, TaskId,
    message::{Contact, Failure, FromWorker, Function, Rank, ResultInfo, ToWorker},
};

use super::Ticket;

/// Where a job goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    Python,
    Native,
    /// No executor and no slot: the job's arguments are its result, or else the list of its inputs is.
    /// It is only ever sent, and answered with `Finished`, `Failed` or `Bounced`.
    Constant,
    /// A Python executor for one rank, or for the tasks on some GPUs. It has one life.
    Dedicated(u32),
}

/// What a job is given beside its slots.
#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub rank: Option<Arc<Rank>>,
    /// Positions among the worker's GPUs.
    pub devices: Vec<u32>,
}

/// One request to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FetchId(pub u64);

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Fires the timers, then starts executors, jobs and fetches. It is due at first, after each
    /// batch of other events, and at [`super::Machine::next_deadline`].
    Tick,
    /// A hello with the current inventory has just been sent on a new link.
    Dialled,
    Scheduler(ToWorker),
    LinkLost,
    /// The worker is to hand over its results and end.
    Leave,
    /// From the executor last launched in that lane.
    Executor(Lane, Report),
    /// A value came from a peer, or with no `fetch` from a client. A client's value must wait while
    /// the link is dialled and not yet welcomed. It is dropped unless `Keep` follows.
    Arrived {
        fetch: Option<FetchId>,
        task: TaskId,
        result: ResultInfo,
    },
    /// The peer has the value, but it will not serialise or there is no room for it here.
    Unfetchable {
        fetch: FetchId,
        task: TaskId,
        failure: Arc<Failure>,
    },
    /// Ends each fetch that was not aborted. The peer did not give what has not arrived by now.
    FetchEnded(FetchId),
    /// The store cannot read this result back.
    Unreadable(TaskId),
    /// While the store is spilling to catch up, no job starts.
    Congested(bool),
    /// While the Python executor holds most of the memory limit it gets no jobs, and if it still
    /// does once idle it is replaced.
    Heavy(bool),
    /// The Python executor has passed the memory limit.
    OverLimit(Arc<Failure>),
    /// The executors together have passed it, and this one is the largest.
    DedicatedOverLimit(Lane, Arc<Failure>),
    /// The answer to `Evacuate`, unless the executor dies. The value is dropped unless `Keep` follows.
    Evacuated {
        lane: Lane,
        task: TaskId,
        outcome: Result<ResultInfo, Arc<Failure>>,
    },
    /// A call needs the Python executor, and none is running.
    PythonWanted,
    /// The call from [`super::Machine::next_preparation`] has returned, or failed.
    Prepared(Option<Arc<Failure>>),
}

/// What an executor says. Values are left out.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Ready {
        versions: BTreeMap<String, String>,
    },
    Started(Ticket),
    /// The answer to a `Withdraw` that succeeded. One that fails has none.
    Withdrawn(Ticket),
    /// The value is dropped unless `Keep` follows.
    Finished {
        ticket: Ticket,
        result: ResultInfo,
        duration_us: u64,
    },
    Failed {
        ticket: Ticket,
        failure: Arc<Failure>,
    },
    Bounced(Ticket),
    Seceded {
        ticket: Ticket,
        seceded: bool,
    },
    Died {
        cause: String,
        started: Vec<Ticket>,
    },
}

impl Report {
    /// The job that this report is the end of.
    pub fn ends(&self) -> Option<Ticket> {
        match *self {
            Self::Withdrawn(ticket) | Self::Bounced(ticket) => Some(ticket),
            Self::Finished { ticket, .. } | Self::Failed { ticket, .. } => Some(ticket),
            _ => None,
        }
    }
}

/// To be carried out in order.
#[derive(Clone, Debug, PartialEq)]
pub enum Instruction {
    /// Only ever given on a welcomed link. The shell fills in the usage of the heartbeat that
    /// follows a welcome, and sends the later ones itself.
    Tell(FromWorker),
    /// Store the value that came with this event.
    Keep(TaskId),
    Drop(TaskId),
    Launch(Lane),
    /// Start a dedicated executor. It makes these calls, in order, before its first job.
    Dedicate {
        lane: Lane,
        grant: Grant,
        preparations: Vec<Blob>,
    },
    /// Turn a resident of a dedicated executor into bytes.
    Evacuate(Lane, TaskId),
    /// End a dedicated executor that is idle. `Died` must follow.
    Close(Lane),
    Send(Dispatch),
    /// Try to take the job back before carrying out the next instruction.
    Withdraw(Lane, Ticket),
    Interrupt(Lane, Ticket),
    /// `Died` must follow.
    Kill(Lane),
    /// The Python executor may unload this function.
    Forget(Digest),
    Fetch {
        id: FetchId,
        peer: Contact,
        tasks: Vec<TaskId>,
    },
    AbortFetch(FetchId),
    /// The scheduler has closed the worker.
    End {
        reason: String,
        refused: bool,
    },
}

/// A job, less the values of its stored inputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Dispatch {
    pub lane: Lane,
    pub ticket: Ticket,
    pub task: TaskId,
    pub key: KeySpec,
    pub function: Arc<Function>,
    pub arguments: Blob,
    pub inputs: SmallVec<[(TaskId, Supply); 2]>,
    pub actor: bool,
    /// For a Rust function. A Python one has it from its executor.
    pub grant: Option<Box<Grant>>,
    /// It is suspected of ending the whole worker, so the `Running` report that precedes this
    /// instruction should leave before it starts.
    pub announced: bool,
}

/// Where a job's input comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum Supply {
    /// It is in the store as this instruction is given.
    Stored,
    Inline(Blob),
    /// See [`crate::executor::InputValue::Prior`].
    Prior(Ticket),
}
