//! A worker's results: small ones on the heap, large ones in shared memory, and the least recently
//! used on disk once memory runs short.
//!
//! Only `room_blocking` and [`Form::copy`] wait for a disk. Other slow work, such as spilling and
//! closing large files, is left to a thread that lives while there is some.

mod budget;
mod disk;
mod pool;
mod room;
mod spill;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, io, path::PathBuf, sync::Arc};

use parking_lot::{Condvar, Mutex};
use whimbrel_protocol::{Blob, Lease, SerialMap, TaskId};

pub(crate) use self::budget::most_leases_at_once;
pub use self::room::Room;
use self::{
    budget::Descriptor,
    disk::{Disk, Packed},
    pool::Pool,
};
use crate::executor::Ticket;

/// A value this small takes no more memory than a note of where it was spilled to.
const NEVER_SPILLED_BYTES: u64 = 64;

/// Runs work that may block, away from the runtime's thread.
pub(crate) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// A handle that threads share.
#[derive(Clone)]
pub(crate) struct Store(Arc<Shared>);

struct Shared {
    limit_bytes: Option<u64>,
    state: Mutex<State>,
    chores: Condvar,
    /// Held for the length of a spill, and taken before `state`.
    disk: Mutex<Disk>,
    directory: PathBuf,
}

/// Dropping a [`Room`] locks this, so no entry may be dropped while it is locked.
#[derive(Default)]
struct State {
    entries: SerialMap<TaskId, Entry>,
    /// Spillable entries, least recently used first. One whose stamp differs has been used since.
    by_use: VecDeque<(u64, TaskId)>,
    next_stamp: u64,
    pool: Pool,
    /// What is slow to drop.
    trash: Vec<Box<dyn Send>>,
    /// Heap values, borrowed leases, and every room in memory whether stored or not.
    memory_bytes: u64,
    spillable_bytes: u64,
    stored_bytes: u64,
    spilled_bytes: u64,
    total_spilled_bytes: u64,
    /// Measured at the start and after each spill, since asking a network disk may block.
    spill_capacity_bytes: u64,
    executor_bytes: u64,
    /// Why the last write to disk failed, unless one has worked since.
    disk_error: Option<String>,
    /// What the disk had free after that write.
    disk_free_bytes: u64,
    janitor_runs: bool,
}

struct Entry {
    form: Form,
    stamp: u64,
}

/// How a result is held.
#[derive(Clone)]
pub(crate) enum Form {
    Heap(Blob),
    Room(Arc<Room>),
    /// A peer's segment on this host.
    Borrowed(Arc<Lease>, #[expect(dead_code, reason = "it counts while it lives")] Arc<Descriptor>),
    Packed(Packed),
    Resident(Arc<Resident>),
}

/// A result as a reader gets it. It stays readable whatever happens to the store.
pub(crate) enum Stored {
    Bytes(Blob),
    Lease(Arc<Lease>),
    /// It must be read, by [`Form::copy`].
    InFile(Form),
    Resident(Arc<Resident>),
}

/// An object in the Python executor, which is freed once the store and all readers have let go.
pub(crate) struct Resident {
    pub(crate) ticket: Ticket,
    /// Which of the worker's executors holds it.
    pub(crate) lane: crate::machine::Lane,
    pub(crate) life: u64,
    pub(crate) on_drop: Box<dyn Fn() + Send + Sync>,
}

impl Drop for Resident {
    fn drop(&mut self) {
        (self.on_drop)();
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Figures {
    pub(crate) stored_bytes: u64,
    pub(crate) spilled_bytes: u64,
    pub(crate) total_spilled_bytes: u64,
    pub(crate) pooled_bytes: u64,
}

impl Form {
    pub(crate) fn borrowed(lease: Lease) -> Self {
        Self::Borrowed(Arc::new(lease), Arc::new(Descriptor::count()))
    }

    /// Nothing for a resident, which its executor's memory accounts for.
    pub(crate) fn size_bytes(&self) -> u64 {
        match self {
            Self::Heap(blob) => blob.len() as u64,
            Self::Room(room) => room.size_bytes(),
            Self::Borrowed(lease, _) => lease.size_bytes(),
            Self::Packed(packed) => packed.size_bytes(),
            Self::Resident(_) => 0,
        }
    }

    fn is_on_disk(&self) -> bool {
        matches!(self, Self::Packed(_)) || matches!(self, Self::Room(room) if room.is_on_disk())
    }

    fn is_spillable(&self) -> bool {
        !self.is_on_disk() && self.size_bytes() > NEVER_SPILLED_BYTES
    }

    fn lend(self, may_open: bool) -> Stored {
        match self {
            Self::Heap(blob) => Stored::Bytes(blob),
            Self::Room(room) => room.lease(may_open).map_or(Stored::InFile(Self::Room(room)), Stored::Lease),
            Self::Borrowed(lease, _) => Stored::Lease(lease),
            Self::Packed(_) => Stored::InFile(self),
            Self::Resident(resident) => Stored::Resident(resident),
        }
    }

    /// The value on the heap. It waits for the disk.
    pub(crate) fn copy(&self) -> io::Result<Blob> {
        match self {
            Self::Heap(blob) => Ok(blob.clone()),
            Self::Room(room) => disk::read(room.segment().file(), 0, room.size_bytes()),
            Self::Borrowed(lease, _) => disk::read(lease.file(), 0, lease.size_bytes()),
            Self::Packed(packed) => packed.read(),
            Self::Resident(_) => Err(io::Error::other("a resident has no bytes")),
        }
    }
}

impl State {
    fn count(&mut self, form: &Form, apply: fn(u64, u64) -> u64) {
        let size_bytes = form.size_bytes();
        let total = if form.is_on_disk() { &mut self.spilled_bytes } else { &mut self.stored_bytes };
        *total = apply(*total, size_bytes);
        // Allocators round a size up by as much as a quarter.
        let size_bytes = size_bytes + if matches!(form, Form::Heap(_)) { size_bytes / 4 } else { 0 };
        if matches!(form, Form::Heap(_) | Form::Borrowed(..)) {
            self.memory_bytes = apply(self.memory_bytes, size_bytes);
        }
        if form.is_spillable() {
            self.spillable_bytes = apply(self.spillable_bytes, size_bytes);
        }
    }

    #[must_use]
    fn insert(&mut self, task: TaskId, form: Form) -> Option<Form> {
        self.count(&form, u64::saturating_add);
        let spillable = form.is_spillable();
        let old = self.entries.insert(task, Entry { form, stamp: u64::MAX }).map(|entry| entry.form);
        if spillable {
            self.touch(task);
        }
        old.inspect(|old| self.count(old, u64::saturating_sub))
    }

    fn touch(&mut self, task: TaskId) {
        let Some(entry) = self.entries.get_mut(&task) else { return };
        entry.stamp = self.next_stamp;
        self.next_stamp += 1;
        self.by_use.push_back((entry.stamp, task));
        if self.by_use.len() > 2 * self.entries.len() + 1024 {
            self.by_use
                .retain(|(stamp, task)| self.entries.get(task).is_some_and(|entry| entry.stamp == *stamp));
        }
    }
}

impl Store {
    pub(crate) fn new(limit_bytes: Option<u64>, directory: PathBuf) -> Self {
        let state = State { spill_capacity_bytes: disk::free_bytes_above(&directory), ..State::default() };
        let (state, (chores, disk)) = (Mutex::new(state), Default::default());
        Self(Arc::new(Shared { limit_bytes, state, chores, disk, directory }))
    }

    pub(crate) fn keep(&self, task: TaskId, form: Form) {
        let mut state = self.0.state.lock();
        let old = state.insert(task, form);
        self.discard(&mut state, old);
        if self.must_spill(&state) {
            self.wake_janitor(&mut state);
        }
    }

    pub(crate) fn remove(&self, task: TaskId) {
        let mut state = self.0.state.lock();
        let Some(Entry { form, .. }) = state.entries.remove(&task) else { return };
        state.count(&form, u64::saturating_sub);
        if matches!(form, Form::Borrowed(..) | Form::Packed(_)) {
            self.discard(&mut state, Some(form));
        } else {
            drop(state);
            drop(form);
        }
    }

    /// The result, which now counts as just used. Without `may_open` it costs no new descriptor.
    pub(crate) fn get(&self, task: TaskId, may_open: bool) -> Option<Stored> {
        let mut state = self.0.state.lock();
        let form = state.entries.get(&task)?.form.clone();
        if form.is_spillable() {
            state.touch(task);
        }
        drop(state);
        Some(form.lend(may_open))
    }

    pub(crate) fn tasks(&self) -> Vec<TaskId> {
        self.0.state.lock().entries.keys().copied().collect()
    }

    /// Drops all that it holds. It may block.
    pub(crate) fn clear(&self) {
        self.tasks().into_iter().for_each(|task| self.remove(task));
        let mut state = self.0.state.lock();
        let dropped = (std::mem::take(&mut state.pool), std::mem::take(&mut state.trash));
        self.0.chores.notify_one();
        drop(state);
        drop(dropped);
    }

    pub(crate) fn figures(&self) -> Figures {
        let state = self.0.state.lock();
        let State { stored_bytes, spilled_bytes, total_spilled_bytes, .. } = *state;
        Figures { stored_bytes, spilled_bytes, total_spilled_bytes, pooled_bytes: state.pool.size_bytes() }
    }

    pub(crate) fn spill_capacity_bytes(&self) -> u64 {
        let state = self.0.state.lock();
        state.spill_capacity_bytes.max(state.spilled_bytes)
    }

    /// The executors' private memory, which leaves that much less for results.
    pub(crate) fn set_executor_bytes(&self, executor_bytes: u64) {
        let mut state = self.0.state.lock();
        state.executor_bytes = executor_bytes;
        if self.must_spill(&state) || self.pool_excess_bytes(&state) > 0 {
            self.wake_janitor(&mut state);
        }
    }

    fn discard(&self, state: &mut State, thing: Option<impl Send + 'static>) {
        if let Some(thing) = thing {
            state.trash.push(Box::new(thing));
            self.wake_janitor(state);
        }
    }
}
