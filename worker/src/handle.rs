//! The handle on a running worker.

use std::{fmt, path::PathBuf, sync::Arc};

use tokio::sync::watch;
use whimbrel_protocol::{
    Address, Blob, TaskId, WorkerId,
    message::{Failure, Usage, WorkerSpec},
};

use crate::{
    Builder, Error,
    shell::{Access, Command, Destination, Status},
};

/// A running worker. When its last handle is dropped it ends, as by [`Worker::close`].
///
/// ```no_run
/// use whimbrel_worker::{Task, Worker};
///
/// const ADD: Task<(i64, i64), i64> = Task::new("add");
///
/// # async fn example() -> Result<(), whimbrel_worker::Error> {
/// Worker::builder("tcp://127.0.0.1:8786").register(ADD, |(a, b)| Ok(a + b)).run().await
/// # }
/// ```
#[derive(Clone)]
pub struct Worker(Arc<Handle>);

struct Handle {
    spec: WorkerSpec,
    access: Access,
    status: watch::Receiver<Status>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.access.command(Command::Close);
    }
}

impl Worker {
    /// The settings for a worker of the scheduler at this address.
    pub fn builder(scheduler: impl ToString) -> Builder {
        Builder::new(Destination::Address(scheduler.to_string()))
    }

    /// The settings for a worker of the scheduler that writes this file. The worker waits for the
    /// file, and reads it again whenever it has lost its link.
    pub fn builder_from_file(scheduler_file: impl Into<PathBuf>) -> Builder {
        Builder::new(Destination::File(scheduler_file.into()))
    }

    pub(crate) fn new(spec: WorkerSpec, access: Access, status: watch::Receiver<Status>) -> Self {
        Self(Arc::new(Handle { spec, access, status }))
    }

    #[doc(hidden)]
    pub fn id(&self) -> WorkerId {
        self.0.spec.contact.id
    }

    /// Where others reach it.
    pub fn address(&self) -> &Address {
        &self.0.spec.contact.address
    }

    pub fn name(&self) -> &str {
        &self.0.spec.name
    }

    /// What it offers.
    pub fn spec(&self) -> &WorkerSpec {
        &self.0.spec
    }

    /// What it uses. The executor's figures are up to a second old.
    pub fn usage(&self) -> Usage {
        self.0.access.usage(self.0.status.borrow().usage.clone())
    }

    /// Has the scheduler move its results to other workers, and waits until it has ended.
    pub async fn leave(&self) -> Result<(), Error> {
        self.0.access.command(Command::Leave);
        self.closed().await
    }

    /// Ends it now, and waits for its executors to be gone. Its results are lost.
    pub async fn close(&self) {
        self.0.access.command(Command::Close);
        let _ = self.closed().await;
    }

    /// Waits until it has ended. Leaving, and being closed by either side, are no errors.
    pub async fn closed(&self) -> Result<(), Error> {
        let mut status = self.0.status.clone();
        let end =
            status.wait_for(|status| status.end.is_some()).await.ok().and_then(|status| status.end.clone());
        end.unwrap_or(Err(Error::Aborted))
    }

    pub fn is_closed(&self) -> bool {
        self.0.status.borrow().end.is_some() || self.0.status.has_changed().is_err()
    }

    /// Runs a call in the Python executor, outside any slot.
    #[doc(hidden)]
    pub async fn call(&self, payload: Blob) -> Result<Blob, Arc<Failure>> {
        self.0.access.call(payload).await
    }

    /// The tasks whose results it holds, in no order.
    #[doc(hidden)]
    pub fn stored(&self) -> Vec<TaskId> {
        self.0.access.store.tasks()
    }

    /// A copy of a result that it holds.
    #[doc(hidden)]
    pub async fn get(&self, task: TaskId) -> Option<Result<Blob, Arc<Failure>>> {
        self.0.access.copy_of(task).await
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("name", &self.name()).field("address", self.address()).finish()
    }
}
