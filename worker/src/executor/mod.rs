//! What a worker asks of whatever runs user code, and what it hears back.
//!
//! One [`Executor`] is one life: after [`Event::Died`] the worker drops it and asks the [`Launcher`]
//! for another. The worker calls every method from its own task on the tokio runtime, so none may
//! block. Answers travel through the [`Host`], from any thread.
//!
//! Each [`Job`] ends in exactly one way: a successful [`Executor::withdraw`], `Finished`, `Failed`,
//! `Bounced`, or the executor's death.

mod host;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use smallvec::SmallVec;
use tokio::sync::oneshot;
use whimbrel_protocol::{
    Address, Blob, ClusterId, Digest, KeySpec, Lease, Secret, TaskId, WorkerId,
    message::{Failure, Frame, Function, RankSpec, Sampled, Stream},
};

pub use self::host::Host;
pub use crate::store::Room;

/// The most jobs that an executor is given before any of them has ended, seceded ones included.
pub const MAX_JOBS: usize = 4096;

/// A value of at least this size belongs in a [`Room`], and a smaller one in a [`Blob`].
pub const SHARED_VALUE_BYTES: u64 = 256 << 10;

/// Names one job. A worker counts them up, and never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// Starts a worker's Python executors.
pub trait Launcher: Send + Sync + 'static {
    /// Starts an executor without waiting for it. It takes jobs and calls at once, and reports
    /// `Ready`, or `Died` if it cannot start. Called on the tokio runtime.
    fn launch(&self, setup: &Setup, host: Host) -> Box<dyn Executor>;

    /// Whether [`Executor::kill`] really stops running code. If not, a task is only ever interrupted.
    fn can_kill(&self) -> bool;
}

impl<L: Launcher + ?Sized> Launcher for Arc<L> {
    fn launch(&self, setup: &Setup, host: Host) -> Box<dyn Executor> {
        (**self).launch(setup, host)
    }

    fn can_kill(&self) -> bool {
        (**self).can_kill()
    }
}

/// What an executor knows of its worker.
#[derive(Clone)]
pub struct Setup {
    pub worker: WorkerId,
    pub name: String,
    pub address: Address,
    pub scheduler: Address,
    pub secret: Secret,
    /// How many jobs run at once, not counting those that have seceded.
    pub slots: u32,
    pub memory_limit_bytes: Option<u64>,
    pub resources: Vec<(String, f64)>,
    pub local_directory: PathBuf,
    /// Variables to add to the environment of an executor process, such as BLAS thread counts.
    pub environment: Vec<(String, String)>,
    /// Present if the executor is for one rank, which is its only job.
    pub rank: Option<Arc<RankSpec>>,
}

/// Runs jobs in the order that they were sent, as many at once as it has slots. Dropping it ends its
/// process tree.
pub trait Executor: Send {
    /// Appends the jobs to the queue. `cluster` is what their keys are spelled with.
    fn send(&mut self, cluster: ClusterId, jobs: Vec<Job>);

    /// Takes back a job. `true` means that it has not started, never will, and gets no event.
    /// `false` means that it has started or ended, and that the events say so or will.
    fn withdraw(&mut self, ticket: Ticket) -> bool;

    /// Asks a started job to stop. It ends as any job does. A job that has ended is left alone.
    fn interrupt(&mut self, ticket: Ticket);

    /// Ends the executor and its process tree at once. `Died` follows, also where running code can
    /// only be abandoned.
    fn kill(&mut self);

    /// Ends the executor because the worker ends, letting it flush its output. `Died` follows
    /// promptly, whatever runs.
    fn close(&mut self) {
        self.kill();
    }

    /// Drops the loaded function, once the jobs sent so far no longer need it. A later job may
    /// bring it again. The executor may never have seen it.
    fn forget(&mut self, function: Digest);

    /// Drops the resident that this job made. No job that has yet to end names it.
    fn free(&mut self, resident: Ticket);

    /// Turns a resident into bytes, and keeps it. Dropping `reply` says that the executor died.
    fn serialise(&mut self, resident: Ticket, reply: Reply<Value>);

    /// Runs a call that is no task, outside any slot. Dropping `reply` says that the executor died.
    fn call(&mut self, payload: Blob, reply: Reply<Blob>);

    /// Answers with [`Stacks`] as MessagePack. One that cannot see its jobs' stacks drops `reply`.
    fn stacks(&mut self, _reply: Reply<Blob>) {}

    /// The root of its process tree, if it has a process of its own.
    fn pid(&self) -> Option<u32>;
}

/// The frames of running jobs by ticket, outermost first.
pub type Stacks = BTreeMap<u64, Vec<Frame>>;

/// Where the answer to a request goes.
pub type Reply<T> = oneshot::Sender<Result<T, Arc<Failure>>>;

/// One attempt, with its inputs at hand.
pub struct Job {
    pub ticket: Ticket,
    pub task: TaskId,
    pub key: KeySpec,
    pub function: Arc<Function>,
    pub arguments: Blob,
    /// In the order that the arguments refer to them. A task may appear more than once.
    pub inputs: SmallVec<[Input; 2]>,
    /// The result stays resident, as an actor.
    pub actor: bool,
    /// For a Rust function that is a rank, or has booked GPUs.
    pub grant: Option<Box<Grant>>,
}

/// What a job is given beside its slots.
pub struct Grant {
    pub rank: Option<Arc<RankSpec>>,
    /// As `CUDA_VISIBLE_DEVICES` names them.
    pub devices: Vec<String>,
}

/// The result of another task, as a job gets it.
pub struct Input {
    pub task: TaskId,
    pub value: InputValue,
}

#[derive(Clone)]
pub enum InputValue {
    Bytes(Blob),
    /// The value is the first `size_bytes` of the leased file.
    Lease {
        lease: Arc<Lease>,
        size_bytes: u64,
    },
    /// The object that this job left in this executor.
    Resident(Ticket),
    /// The output of this earlier job, whose end the worker had not heard of. The consumer waits
    /// for it without holding a slot or the jobs behind it. If that job is unknown, or ends with no
    /// output that the executor still has at hand, the consumer is `Bounced`.
    Prior(Ticket),
}

/// A value as bytes.
pub enum Value {
    Bytes(Blob),
    /// Filled to its size. The executor keeps no writable descriptor or mapping of it in use.
    Shared(Room),
}

/// What a job made.
pub enum Output {
    Value(Value),
    /// It stays in the executor under the job's ticket, until freed. The size is an estimate.
    Resident {
        size_bytes: u64,
    },
}

/// Output, reported before the end of the job that wrote it.
pub struct Wrote {
    /// Several where it is not known which of them wrote it.
    pub tickets: SmallVec<[Ticket; 1]>,
    pub stream: Stream,
    pub bytes: Vec<u8>,
    pub to_everyone: bool,
}

/// What an executor reports, in the order that it happened.
pub enum Event {
    /// It has started up, with these packages installed. A death before this is a failure to start.
    Ready {
        versions: BTreeMap<String, String>,
    },
    /// Reported within a few milliseconds. It may be left out when the job's end is in the same batch.
    Started(Ticket),
    Finished {
        ticket: Ticket,
        output: Output,
        duration: Duration,
    },
    Failed {
        ticket: Ticket,
        failure: Arc<Failure>,
    },
    Wrote(Box<Wrote>),
    Sampled(Vec<Sampled>),
    /// A `Prior` input was not at hand. No user code ran, and the worker sends the task again.
    Bounced(Ticket),
    /// A running job gave up its slot (`true`), or took it again.
    Seceded {
        ticket: Ticket,
        seceded: bool,
    },
    /// The last event, after all that the executor reported before it died. `cause` completes the
    /// sentence "the executor …", as in `was killed by SIGSEGV`. `started` lists the jobs that had
    /// started and not ended.
    Died {
        cause: String,
        started: Vec<Ticket>,
    },
}
