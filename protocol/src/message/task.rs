//! What a task is, and how it can end.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::GangShape;
use crate::{Address, Blob, Digest, Key, WorkerId};

/// A result of at most this size rides along with the message that announces it.
pub const INLINE_RESULT_BYTES: usize = 4096;

/// What runs a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Runtime {
    /// A Python executor, which alone understands the code and arguments.
    Python,
    /// The Rust function registered under the function's name.
    Native,
    /// Nothing: the worker stores the task's arguments as its result, and takes no slot. A large
    /// argument travels as an input of this kind, so that it crosses each link once.
    Constant,
    /// Nothing: a client puts the result on a worker, and it cannot be computed again.
    Scattered,
    /// A process, as the [`crate::Command`] in the code says.
    Command,
    /// Nothing: the worker stores the list of the task's inputs as its result, and takes no slot.
    List,
}

/// The part that many tasks share. It crosses each link once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    /// The hash of the runtime, the name and the code.
    pub digest: Digest,
    pub runtime: Runtime,
    pub name: String,
    pub code: Blob,
    /// What the runtime needs to load the code, and that is no part of its identity.
    pub context: Blob,
}

impl Function {
    pub fn new(runtime: Runtime, name: impl Into<String>, code: Blob, context: Blob) -> Self {
        let name = name.into();
        let digest = Digest(0, runtime as u64).then(Digest::of(name.as_bytes())).then(Digest::of(&code));
        Self { digest, runtime, name, code, context }
    }
}

/// The room that a task takes on its worker while it runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Booking {
    pub slots: u32,
    pub memory_bytes: u64,
    pub resources: Vec<(String, f64)>,
}

impl Default for Booking {
    fn default() -> Self {
        Self { slots: 1, memory_bytes: 0, resources: Vec::new() }
    }
}

/// How tasks are to be run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// Higher runs first.
    pub priority: i32,
    /// How many more times to run a task that raises or passes its time limit.
    pub retries: u32,
    /// Addresses, names or hosts of the workers that may run it. Empty means any.
    pub workers: Vec<String>,
    /// Whether any worker will do while none of `workers` is present.
    pub allow_other_workers: bool,
    pub booking: Booking,
    pub time_limit: Option<Duration>,
    /// How long the task is expected to take, until that has been measured.
    pub time_request: Option<Duration>,
    /// The result stays in its executor as an actor, and calls go to it.
    pub actor: bool,
    /// Present for a gang, and for each of its ranks.
    #[serde(default)]
    pub gang: Option<Arc<GangShape>>,
}

/// Why a task has no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FailureKind {
    /// The function raised, returned an error or panicked, or a value would not load or serialise.
    Raised,
    Cancelled,
    TimeLimit,
    /// It ended its executor or worker more often than is allowed.
    Crashed,
    Memory,
    /// Its result fitted neither in memory nor on the spill disk.
    DiskFull,
    /// It was scattered, and every replica is gone.
    DataLost,
    UnknownFunction,
    UnknownKey,
    /// The scheduler or the client would not take it.
    Refused,
    /// The client was closed, or lost its scheduler for good.
    Disconnected,
    /// The task asked to run again, on another worker if it can. No client hears of it.
    Rescheduled,
    /// A rank failed because another had ended. No client hears of it under this name.
    Echo,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    /// The cause in words, such as `ValueError: bad row`.
    pub message: String,
    /// The remote traceback as text, or empty.
    pub traceback: String,
    /// The exception as its runtime serialised it, or empty.
    pub exception: Blob,
    /// The task that failed first. The scheduler fills it in, and its consumers share it.
    pub origin: Option<Key>,
    /// The arguments of the task that failed first, as a short text, or empty if it never ran.
    #[serde(default)]
    pub arguments: String,
    /// How long the attempt ran, if its executor could say.
    #[serde(default)]
    pub duration_us: Option<u64>,
    /// The rank that failed first, if a gang failed.
    #[serde(default)]
    pub rank: Option<u32>,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        let (traceback, exception, arguments, duration_us) = Default::default();
        Self {
            kind,
            message: message.into(),
            traceback,
            exception,
            arguments,
            duration_us,
            origin: None,
            rank: None,
        }
    }

    pub fn shared(kind: FailureKind, message: impl Into<String>) -> Arc<Self> {
        Arc::new(Self::new(kind, message))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

/// What is known of a result without fetching it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResultInfo {
    pub size_bytes: u64,
    /// It lives in an executor as an object, and draws its consumers there.
    pub resident: bool,
    /// The value itself, if it is within [`INLINE_RESULT_BYTES`] and the sender has it at hand.
    pub inline: Option<Blob>,
}

/// How to reach a worker's own port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub id: WorkerId,
    pub address: Address,
    /// A Unix socket in the abstract namespace. Whoever reaches it is on the same host, and gets
    /// descriptors instead of streams.
    pub local: Option<Address>,
}
