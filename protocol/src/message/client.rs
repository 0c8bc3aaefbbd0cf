//! Between a client and the scheduler.
//!
//! What changes the scheduler's tasks travels in numbered batches, which the client keeps until
//! they are durable. On a new link the client sends again the batches that the scheduler lacks,
//! then [`FromClient::CaughtUp`], then its unanswered requests; the scheduler tells again how each
//! watched hold stands. So notices may repeat, and a lost one does no harm.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Contact, Failure, Function, Options, Reply, Request, ResultInfo};
use crate::{
    Blob, ClientId, ClientNumber, ClusterId, FunctionId, HoldId, Key, KeySpec, RequestId, TaskId, WorkerId,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClientHello {
    pub id: ClientId,
    /// The cluster that this client was welcomed to before, if any.
    pub resumes: Option<ClusterId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromClient {
    /// Batches count from 1, with no gaps.
    Batch {
        number: u64,
        ops: Vec<Op>,
    },
    /// Sent on every link, once all batches made before it opened have been sent.
    CaughtUp,
    Request {
        id: RequestId,
        request: Request,
    },
    /// Releases all that the client holds, with no grace period.
    Goodbye,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Op {
    /// Lasts until [`Op::Undefine`], across links.
    Define {
        id: FunctionId,
        function: Arc<Function>,
    },
    /// Tasks that use the function are not affected.
    Undefine(FunctionId),
    Submit {
        options: Arc<Options>,
        rows: Vec<Row>,
    },
    /// Takes a watched hold on the task of that key. It fails if there is none.
    Attach {
        hold: HoldId,
        key: Key,
    },
    /// Starts notices for holds that were submitted unwatched.
    Watch(Vec<HoldId>),
    Release(Vec<HoldId>),
    /// Releases the holds, and ends their tasks and all unfinished consumers, stopping running
    /// code. Without `force`, a task goes on if another client holds it or a consumer of it.
    Cancel {
        holds: Vec<HoldId>,
        force: bool,
    },
    /// Keeps the tasks until they have ended, whoever holds them.
    Keep(Vec<HoldId>),
    /// Runs failed tasks again, with the failed inputs behind them.
    Retry(Vec<HoldId>),
    Job(Box<super::JobOp>),
}

/// A hold on a task, which is created unless one of that key exists.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub hold: HoldId,
    pub key: KeySpec,
    pub function: FunctionId,
    pub arguments: Blob,
    /// Live holds of the same client. The arguments refer to them by position.
    pub inputs: SmallVec<[HoldId; 2]>,
    /// Whether the client wants notices. The inner tasks of a graph need none.
    pub watched: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToClient {
    /// The first message on a link. The scheduler has batches up to and including `received`.
    Welcome {
        cluster: ClusterId,
        number: ClientNumber,
        received: u64,
        dashboard_link: Option<String>,
    },
    /// Batches up to and including this one need not be kept.
    Durable(u64),
    /// Comes before the first mention of that worker on this link.
    Peer(Contact),
    /// Transfers from that worker will not finish.
    PeerGone(WorkerId),
    /// The result is at `worker`, under `task`. It is sent again when the result moves.
    Finished {
        hold: HoldId,
        task: TaskId,
        worker: WorkerId,
        result: ResultInfo,
    },
    Failed {
        hold: HoldId,
        failure: Arc<Failure>,
    },
    /// The result was lost, or the task is retried: another notice will follow.
    Pending(HoldId),
    Reply {
        id: RequestId,
        reply: Result<Reply, String>,
    },
    /// What a worker's runtime has installed. Sent for all workers on each link, and as they join.
    Versions {
        worker: String,
        versions: BTreeMap<String, String>,
    },
    /// What a task wrote. It is sent again on each link until the client has read it.
    Output(Box<super::Piece>),
    /// Something for the user to know, such as a key that was reused for a different task.
    Warning(String),
    /// Why new tasks are refused, or `None` once they are taken again. Nothing becomes durable
    /// meanwhile, so the client refuses them itself. It starts as `None` on each link.
    Refusing(Option<String>),
    /// Sent every second, so that silence means a broken link.
    Heartbeat,
    /// The last message: the client is refused or the cluster has ended. Dialling again is useless.
    Close {
        reason: String,
    },
}
