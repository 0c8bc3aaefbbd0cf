//! A hold: this client's claim on one task, and what it has heard of that task.
//!
//! Dropping the last handle takes the client's lock, so no handle may be dropped under that lock.

use std::{
    fmt,
    hash::{Hash, Hasher},
    mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use smallvec::SmallVec;
use whimbrel_protocol::{
    Blob, Digest, HoldId, Key, KeySpec, TaskId, WorkerId,
    message::{Failure, FailureKind, ResultInfo},
};

use super::{
    Core,
    shared::Shared,
    wait::{Listener, Wakers},
};

/// How a task stands, as far as this client has heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It waits or runs, or its result was lost and is being made again.
    Pending,
    /// Its result is on a worker.
    Finished,
    /// It or one of its inputs failed.
    Failed,
    /// It or one of its inputs was cancelled.
    Cancelled,
}

/// A cheap handle on a task. The task is released when the last clone is dropped.
#[derive(Clone)]
pub struct Hold(pub(super) Arc<Held>);

/// What all holds on one function's tasks have in common.
pub(super) struct Origin {
    pub(super) shared: Arc<Shared>,
    pub(super) name: Box<str>,
}

pub(super) struct Held {
    pub(super) id: HoldId,
    pub(super) key: KeySpec,
    pub(super) origin: Arc<Origin>,
    /// Whether the scheduler counts this hold. It changes only under the client's lock.
    pub(super) live: AtomicBool,
    /// Whether notices were asked for. It changes only under the client's lock.
    pub(super) watched: AtomicBool,
    progress: Mutex<Progress>,
}

struct Progress {
    phase: Phase,
    /// It has ended on this side, so that a notice still under way means nothing.
    sealed: bool,
    listeners: SmallVec<[(Weak<dyn Listener>, u64); 1]>,
}

#[derive(Clone)]
pub(super) enum Phase {
    Pending,
    Finished { task: TaskId, worker: WorkerId, size_bytes: u64, inline: Option<Blob> },
    Failed(Arc<Failure>),
}

impl Phase {
    fn inline_bytes(&self) -> usize {
        match self {
            Self::Finished { inline: Some(value), .. } => value.len(),
            _ => 0,
        }
    }
}

impl Hold {
    pub(super) fn new(id: HoldId, key: KeySpec, origin: &Arc<Origin>) -> Self {
        Self(Arc::new(Held {
            id,
            key,
            origin: origin.clone(),
            live: AtomicBool::new(true),
            watched: AtomicBool::new(false),
            progress: Mutex::new(Progress {
                phase: Phase::Pending,
                sealed: false,
                listeners: SmallVec::new(),
            }),
        }))
    }

    /// A hold that the scheduler never hears of.
    pub(super) fn refused(key: KeySpec, origin: &Arc<Origin>, failure: Arc<Failure>) -> Self {
        let hold = Self::new(origin.shared.next_hold(), key, origin);
        hold.0.live.store(false, Relaxed);
        hold.seal(failure, &mut Wakers::default());
        hold
    }

    pub fn id(&self) -> HoldId {
        self.0.id
    }

    pub fn key(&self) -> Key {
        self.0.key.key(&self.0.origin.name, self.shared().cluster, self.0.id.into())
    }

    pub fn key_digest(&self) -> Digest {
        self.0.key_digest()
    }

    pub fn belongs_to(&self, core: &Core) -> bool {
        Arc::ptr_eq(self.shared(), core.shared())
    }

    pub fn status(&self) -> Status {
        self.read(|phase| match phase {
            Phase::Pending => Status::Pending,
            Phase::Finished { .. } => Status::Finished,
            Phase::Failed(failure) if failure.kind == FailureKind::Cancelled => Status::Cancelled,
            Phase::Failed(_) => Status::Failed,
        })
    }

    pub fn failure(&self) -> Option<Arc<Failure>> {
        self.read(|phase| match phase {
            Phase::Failed(failure) => Some(failure.clone()),
            _ => None,
        })
    }

    /// The failure, if the hold ended on this side, so that the scheduler may know nothing of it.
    pub fn local_failure(&self) -> Option<Arc<Failure>> {
        self.failure().filter(|failure| !self.is_live() || failure.kind == FailureKind::Disconnected)
    }

    pub fn size_bytes(&self) -> Option<u64> {
        self.read(|phase| match phase {
            Phase::Finished { size_bytes, .. } => Some(*size_bytes),
            _ => None,
        })
    }

    /// The value or the failure, if it is at hand.
    pub fn peek(&self) -> Option<Result<Blob, Arc<Failure>>> {
        self.read(|phase| match phase {
            Phase::Pending => None,
            Phase::Finished { inline, .. } => inline.clone().map(Ok),
            Phase::Failed(failure) => Some(Err(failure.clone())),
        })
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.origin.shared
    }

    pub(super) fn is_live(&self) -> bool {
        self.0.live.load(Relaxed)
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&Phase) -> T) -> T {
        let Some(forked) = self.shared().forked() else { return read(&self.0.progress.lock().phase) };
        // What had ended before the fork can still be read, unless its lock was taken just then.
        match self.0.progress.try_lock() {
            Some(progress) if !matches!(progress.phase, Phase::Pending) => read(&progress.phase),
            _ => read(&Phase::Failed(forked)),
        }
    }

    /// Tells the listener when the task ends. If it has ended, returns whether it failed instead.
    pub(super) fn listen(&self, listener: &Weak<dyn Listener>, tag: u64) -> Option<bool> {
        if self.shared().forked().is_some() {
            return Some(self.failure().is_some());
        }
        if !self.0.watched.load(Relaxed) {
            self.shared().watch(std::slice::from_ref(self));
        }
        let mut progress = self.0.progress.lock();
        if !matches!(progress.phase, Phase::Pending) {
            return Some(matches!(progress.phase, Phase::Failed(_)));
        }
        let listeners = &mut progress.listeners;
        if listeners.len() == listeners.capacity() {
            // Waits that timed out must not pile up.
            listeners.retain(|(listener, _)| listener.strong_count() > 0);
            listeners.reserve(listeners.len());
        }
        listeners.push((listener.clone(), tag));
        None
    }

    pub(super) fn finish(&self, task: TaskId, worker: WorkerId, result: ResultInfo, wakers: &mut Wakers) {
        let shared = self.shared();
        let fits = shared.inline_bytes.load(Relaxed) < shared.settings.inline_budget_bytes;
        // A result that has only moved is announced without its value.
        let inline = result.inline.filter(|_| fits).or_else(|| self.peek()?.ok());
        self.enter(Phase::Finished { task, worker, size_bytes: result.size_bytes, inline }, false, wakers);
    }

    /// Ends the hold on this side, whatever the scheduler says afterwards.
    pub(super) fn seal(&self, failure: Arc<Failure>, wakers: &mut Wakers) {
        self.enter(Phase::Failed(failure), true, wakers);
    }

    pub(super) fn enter(&self, phase: Phase, seal: bool, wakers: &mut Wakers) {
        let mut progress = self.0.progress.lock();
        if progress.sealed {
            return;
        }
        let (gained, lost) = (phase.inline_bytes(), progress.phase.inline_bytes());
        if gained != lost {
            self.shared().inline_bytes.fetch_add(gained.wrapping_sub(lost), Relaxed);
        }
        let (pending, failed) = (matches!(phase, Phase::Pending), matches!(phase, Phase::Failed(_)));
        (progress.phase, progress.sealed) = (phase, seal);
        if pending {
            return;
        }
        let listeners = mem::take(&mut progress.listeners);
        drop(progress);
        for (listener, tag) in listeners {
            wakers.add(listener.upgrade().and_then(|listener| listener.ended(tag, failed)));
        }
    }
}

impl Held {
    fn key_digest(&self) -> Digest {
        self.key.digest(&self.origin.name, self.origin.shared.cluster, self.id.into())
    }

    /// The digest of the key, if other rows may have it too.
    pub(super) fn shared_key(&self) -> Option<Digest> {
        (!matches!(self.key, KeySpec::Unique)).then(|| self.key_digest())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let shared = &self.origin.shared;
        if let bytes @ 1.. = self.progress.get_mut().phase.inline_bytes() {
            shared.inline_bytes.fetch_sub(bytes, Relaxed);
        }
        if *self.live.get_mut() {
            shared.release(self);
        }
    }
}

impl PartialEq for Hold {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Hold {}

impl Hash for Hold {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.id.hash(state);
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.key(), self.status())
    }
}
