//! An executor's way back to its worker.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::sync::mpsc;
use whimbrel_protocol::message::Failure;

use super::{Event, Room};
use crate::store::Store;

/// Takes an executor's events, and gives it room for large values. It is cheap to clone, and works
/// from any thread.
#[derive(Clone)]
pub struct Host {
    // Unbounded in type only: each job causes a few events, and there are at most `MAX_JOBS`.
    events: mpsc::UnboundedSender<Vec<Event>>,
    store: Store,
    hushed: Arc<AtomicBool>,
}

impl Host {
    pub(crate) fn new(store: Store, hushed: Arc<AtomicBool>) -> (Self, mpsc::UnboundedReceiver<Vec<Event>>) {
        let (events, receiver) = mpsc::unbounded_channel();
        (Self { events, store, hushed }, receiver)
    }

    /// A host with no worker and no memory limit, for testing an executor on its own.
    pub fn detached() -> (Self, mpsc::UnboundedReceiver<Vec<Event>>) {
        Self::new(Store::new(None, std::env::temp_dir()), Arc::default())
    }

    /// Hands a batch of events to the worker, and wakes it.
    pub fn report(&self, events: Vec<Event>) {
        // A worker that has dropped its executor has no use for them.
        let _ = self.events.send(events);
    }

    /// Whether jobs should wait before they write more, because their output is not being taken.
    pub fn is_hushed(&self) -> bool {
        self.hushed.load(Relaxed)
    }

    /// Room for a value of exactly this size. It waits while the store spills, and fails with
    /// `DiskFull` if there is room nowhere. Poll it on the worker's tokio runtime.
    pub async fn room(&self, size_bytes: u64) -> Result<Room, Arc<Failure>> {
        self.store.room(size_bytes).await
    }

    /// [`Self::room`], for a thread that may block.
    pub fn room_blocking(&self, size_bytes: u64) -> Result<Room, Arc<Failure>> {
        self.store.room_blocking(size_bytes)
    }
}
