//! How the tasks around the shell reach it and its store.

use std::{os::unix::fs::FileExt, sync::Arc};

use tokio::sync::{mpsc, oneshot};
use whimbrel_protocol::{
    Address, Blob, ClusterId, Lease, Link, TaskId,
    message::{Failure, FailureKind, Inspected, Inspection, Usage},
};

use crate::{
    Error,
    executor::{Job, Reply, Ticket, Value},
    machine::{Event, FetchId, Lane},
    store::{Form, Resident, Store, Stored, off_thread},
};

/// Something for the shell to do.
pub(crate) enum Command {
    Leave,
    Close,
    Dialled(Result<Box<(Address, Link)>, Error>),
    /// For the machine, as it is.
    Event(Event),
    /// The same, with the value that it may keep.
    WithValue(Event, Option<Form>),
    Fetched {
        fetch: FetchId,
        task: TaskId,
        form: Form,
    },
    Put(Put),
    Inspect(Inspection, oneshot::Sender<Inspected>),
    Constant {
        ticket: Ticket,
        form: Result<Form, Arc<Failure>>,
    },
    /// A job's inputs were read back or serialised, or could not be.
    Staged {
        lane: Lane,
        ticket: Ticket,
        job: Result<Box<Job>, Unread>,
    },
    Prepared {
        life: u64,
        failure: Option<Arc<Failure>>,
    },
    DedicatedPrepared(Lane),
    Call {
        payload: Blob,
        reply: Reply<Blob>,
    },
    Serialise {
        resident: Arc<Resident>,
        reply: Reply<Value>,
    },
    FreeResident {
        lane: Lane,
        life: u64,
        ticket: Ticket,
    },
}

/// Values that a client has scattered.
pub(crate) struct Put {
    pub(super) cluster: ClusterId,
    pub(super) values: Vec<(TaskId, Form)>,
    pub(super) done: oneshot::Sender<()>,
}

/// A result as bytes.
pub(crate) enum Readable {
    Bytes(Blob),
    Lease(Arc<Lease>),
}

/// Why a result cannot be had as bytes.
pub(crate) enum Unread {
    /// The worker does not hold it, or is about to report it lost.
    Gone,
    Failed(Arc<Failure>),
}

impl From<std::io::Error> for Unread {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(Failure::shared(
            FailureKind::Raised,
            format!("the worker cannot open a stored result: {error}"),
        ))
    }
}

#[derive(Clone)]
pub(crate) struct Access {
    pub(crate) store: Store,
    /// Whose results the store holds.
    pub(super) cluster: Arc<parking_lot::Mutex<ClusterId>>,
    // Unbounded in type only: each command comes from a job, a fetch or a request that waits for it.
    pub(super) commands: mpsc::UnboundedSender<Command>,
}

impl Access {
    /// Does nothing once the worker has ended.
    pub(crate) fn command(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    /// `executor` with the store's figures as they are now.
    pub(crate) fn usage(&self, executor: Usage) -> Usage {
        let figures = self.store.figures();
        Usage {
            stored_bytes: figures.stored_bytes,
            spilled_bytes: figures.spilled_bytes,
            total_spilled_bytes: figures.total_spilled_bytes,
            spill_capacity_bytes: self.store.spill_capacity_bytes(),
            ..executor
        }
    }

    pub(crate) async fn call(&self, payload: Blob) -> Result<Blob, Arc<Failure>> {
        let (reply, answer) = oneshot::channel();
        self.command(Command::Call { payload, reply });
        let ended =
            || Failure::shared(FailureKind::Disconnected, "the worker ended before the call returned");
        answer.await.unwrap_or_else(|_| Err(ended()))
    }

    pub(super) fn find(&self, task: TaskId) -> Result<Stored, Unread> {
        self.store.get(task, true).ok_or(Unread::Gone)
    }

    pub(super) fn find_for(&self, cluster: ClusterId, task: TaskId) -> Result<Stored, Unread> {
        let current = self.cluster.lock();
        if *current == cluster { self.find(task) } else { Err(Unread::Gone) }
    }

    /// Waits for the disk or the executor, where the result needs them.
    pub(super) async fn read(&self, task: TaskId, stored: Stored) -> Result<Readable, Unread> {
        match stored {
            Stored::Bytes(bytes) => Ok(Readable::Bytes(bytes)),
            Stored::Lease(lease) => Ok(Readable::Lease(lease)),
            Stored::InFile(form) => {
                off_thread(move || form.copy()).await.map(Readable::Bytes).map_err(|error| {
                    tracing::warn!(%error, "a spilled result cannot be read back");
                    self.command(Command::Event(Event::Unreadable(task)));
                    Unread::Gone
                })
            }
            Stored::Resident(resident) => {
                let (reply, answer) = oneshot::channel();
                self.command(Command::Serialise { resident: resident.clone(), reply });
                match answer.await.map_err(|_| Unread::Gone)?.map_err(Unread::Failed)? {
                    Value::Bytes(bytes) => Ok(Readable::Bytes(bytes)),
                    Value::Shared(room) => {
                        Ok(Readable::Lease(Arc::new(room.segment().lease(room.size_bytes())?)))
                    }
                }
            }
        }
    }

    pub(crate) async fn copy_of(&self, task: TaskId) -> Option<Result<Blob, Arc<Failure>>> {
        let copy = async {
            let lease = match self.read(task, self.find(task)?).await? {
                Readable::Bytes(bytes) => return Ok(bytes),
                Readable::Lease(lease) => lease,
            };
            let read = move || {
                let mut bytes = vec![0; lease.size_bytes() as usize];
                lease.file().read_exact_at(&mut bytes, 0).map(|()| bytes.into())
            };
            Ok(off_thread(read).await?)
        };
        match copy.await {
            Ok(bytes) => Some(Ok(bytes)),
            Err(Unread::Failed(failure)) => Some(Err(failure)),
            Err(Unread::Gone) => None,
        }
    }
}
