//! What a client's handles, holds and link have in common, and the one lock around its tables.

use std::{
    mem,
    pin::pin,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use tokio::{runtime::Handle, sync::Notify};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use whimbrel_protocol::{
    Address, ClientId, ClientNumber, ClusterId, Dialer, Digest, HoldId, Secret, SerialMap, WorkerId,
    message::{Contact, Failure, FailureKind, Op},
};

use super::{
    Hold, Status, constants::RecentConstants, events::Events, fork::Birthplace, functions::Functions,
    hold::Held, link::Welcome, outbox::Outbox, requests::Requests, wait::Wakers,
};
use crate::Settings;

pub(super) struct Shared {
    pub(super) id: ClientId,
    pub(super) cluster: ClusterId,
    pub(super) number: ClientNumber,
    pub(super) address: Address,
    pub(super) secret: Secret,
    pub(super) settings: Settings,
    pub(super) dialer: Dialer,
    pub(super) dashboard_link: Mutex<Option<String>>,
    pub(super) state: Mutex<State>,
    pub(super) peers: Mutex<FxHashMap<WorkerId, Peer>>,
    pub(super) constants: Mutex<RecentConstants>,
    pub(super) events: Events,
    pub(super) output: super::output::Mailbox,
    pub(super) inline_bytes: AtomicUsize,
    pub(super) wake_writer: Notify,
    /// Told when batches have become durable, and when the client ends.
    pub(super) confirmed: Notify,
    pub(super) closing: CancellationToken,
    pub(super) ended: CancellationToken,
    /// Why nothing more is taken. It is set under the lock.
    refusal: OnceLock<Arc<Failure>>,
    backlog_full: AtomicBool,
    next_serial: AtomicU64,
    runtime: Handle,
    birthplace: Birthplace,
}

#[derive(Clone)]
pub(super) struct Peer {
    pub(super) contact: Contact,
    pub(super) gone: CancellationToken,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) outbox: Outbox,
    pub(super) writer: Writer,
    pub(super) watched: SerialMap<HoldId, Weak<Held>>,
    pub(super) keyed: FxHashMap<Digest, Keyed>,
    /// How often this client has cancelled something.
    pub(super) cancels: u64,
    /// The last batch with work in it that is to outlive this client.
    last_keep: u64,
    /// Why the scheduler takes no new tasks for now.
    pub(super) refusing: Option<Arc<Failure>>,
    pub(super) functions: Functions,
    pub(super) requests: Requests,
}

pub(super) struct Keyed {
    pub(super) id: HoldId,
    pub(super) hold: Weak<Held>,
    /// For a given key, the hash of what it was given to.
    pub(super) content: Option<Digest>,
    /// [`State::cancels`] when the hold was made.
    pub(super) cancels: u64,
}

/// What it takes to make the link's writer look at the outbox.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Writer {
    #[default]
    Busy,
    /// It will look by itself in a moment, which is soon enough for a release.
    Dozing,
    Asleep,
}

impl State {
    pub(super) fn kept_work_is_safe(&self) -> bool {
        self.outbox.durable() >= self.last_keep
    }

    pub(super) fn watch(&mut self, hold: &Hold) {
        hold.0.watched.store(true, Relaxed);
        self.watched.insert(hold.id(), Arc::downgrade(&hold.0));
    }

    pub(super) fn forget_key(&mut self, held: &Held, key: Option<Digest>) {
        if let Some(key) = key
            && self.keyed.get(&key).is_some_and(|keyed| keyed.id == held.id)
        {
            self.keyed.remove(&key);
        }
    }
}

impl Shared {
    pub(super) fn new(
        id: ClientId,
        address: Address,
        secret: Secret,
        settings: Settings,
        welcome: &Welcome,
    ) -> Self {
        Self {
            id,
            cluster: welcome.cluster,
            number: welcome.number,
            dialer: Dialer::new(address.clone(), welcome.cluster, secret.clone()),
            address,
            secret,
            settings,
            dashboard_link: Mutex::new(welcome.dashboard_link.clone()),
            state: Mutex::default(),
            peers: Mutex::default(),
            constants: Mutex::default(),
            events: Events::default(),
            output: Default::default(),
            inline_bytes: AtomicUsize::new(0),
            wake_writer: Notify::new(),
            confirmed: Notify::new(),
            closing: CancellationToken::new(),
            ended: CancellationToken::new(),
            refusal: OnceLock::new(),
            backlog_full: AtomicBool::new(false),
            next_serial: AtomicU64::new(1),
            runtime: Handle::current(),
            birthplace: Birthplace::here(),
        }
    }

    pub(super) fn next_hold(&self) -> HoldId {
        HoldId::new(self.number, self.next_serial.fetch_add(1, Relaxed))
    }

    /// In a forked child no lock may be taken, and this says why nothing can be done.
    pub(super) fn forked(&self) -> Option<Arc<Failure>> {
        (!self.birthplace.is_here()).then(|| {
            let message = "this client belongs to the process that this one was forked from\n\
                           hint: connect a new client in the child";
            Failure::shared(FailureKind::Disconnected, message)
        })
    }

    pub(super) fn refusal(&self) -> Option<Arc<Failure>> {
        self.forked().or_else(|| self.refusal.get().cloned())
    }

    /// Why something that was under way has stopped.
    pub(super) fn disconnection(&self) -> Arc<Failure> {
        self.refusal().unwrap_or_else(|| Failure::shared(FailureKind::Disconnected, RUNTIME_GONE))
    }

    /// Locks the tables, if the client still takes work.
    pub(super) fn open(&self) -> Result<MutexGuard<'_, State>, Arc<Failure>> {
        if let Some(forked) = self.forked() {
            return Err(forked);
        }
        let state = self.state.lock();
        self.refusal.get().map_or(Ok(state), |refusal| Err(refusal.clone()))
    }

    /// Unlocks the tables, and has what was added sent at once.
    pub(super) fn send(&self, mut state: MutexGuard<'_, State>) {
        self.measure_backlog(&state);
        let writer = mem::take(&mut state.writer);
        drop(state);
        if writer != Writer::Busy {
            self.wake_writer.notify_one();
        }
    }

    pub(super) fn measure_backlog(&self, state: &State) {
        let full = state.outbox.backlog_bytes() > self.settings.backlog_bytes;
        self.backlog_full.store(full && state.refusing.is_none(), Relaxed);
    }

    pub(super) fn has_room(&self) -> bool {
        !self.backlog_full.load(Relaxed) || self.refusal().is_some()
    }

    /// Waits for a condition that only a confirmed batch or the client's end can bring about.
    pub(super) async fn until(&self, condition: impl Fn(&Self) -> bool) {
        while self.forked().is_none() && !condition(self) {
            let confirmed = pin!(self.confirmed.notified());
            if self.ended.is_cancelled() || condition(self) {
                return;
            }
            confirmed.await;
        }
    }

    pub(super) fn release(&self, held: &Held) {
        let key = held.shared_key();
        let Ok(mut state) = self.open() else { return };
        if held.watched.load(Relaxed) {
            state.watched.remove(&held.id);
        }
        state.forget_key(held, key);
        state.outbox.push_release(held.id, key);
        if state.writer == Writer::Asleep {
            self.send(state);
        }
    }

    pub(super) fn watch(&self, holds: &[Hold]) {
        let unwatched = holds.iter().filter(|hold| hold.is_live() && !hold.0.watched.load(Relaxed));
        match self.open() {
            Ok(mut state) => {
                for hold in unwatched {
                    state.watch(hold);
                    state.outbox.push_watch(hold.id());
                }
                self.send(state);
            }
            Err(_) if self.forked().is_some() => {}
            Err(refusal) => unwatched.for_each(|hold| hold.seal(refusal.clone(), &mut Wakers::default())),
        }
    }

    pub(super) fn keep(&self, holds: &[Hold]) {
        let Ok(mut state) = self.open() else { return };
        let ids = live_ids(holds);
        if !ids.is_empty() {
            state.outbox.push_for_each(&ids, Op::Keep);
            state.last_keep = state.outbox.newest();
        }
        self.send(state);
    }

    pub(super) fn retry(&self, holds: &[Hold]) {
        let Ok(mut state) = self.open() else { return };
        state.outbox.push_for_each(&live_ids(holds), Op::Retry);
        self.send(state);
    }

    pub(super) fn cancel(&self, holds: &[Hold], force: bool) {
        let Ok(mut state) = self.open() else { return };
        let ended: Vec<_> = holds.iter().filter(|hold| hold.0.live.swap(false, Relaxed)).collect();
        for hold in &ended {
            state.watched.remove(&hold.id());
            state.forget_key(&hold.0, hold.0.shared_key());
        }
        let ids: Vec<_> = ended.iter().map(|hold| hold.id()).collect();
        state.outbox.push_for_each(&ids, |holds| Op::Cancel { holds, force });
        state.cancels += 1;
        self.send(state);
        let mut wakers = Wakers::default();
        for hold in ended {
            hold.seal(cancellation(hold), &mut wakers);
        }
    }

    /// Takes no more work, and has the link send what is left and say goodbye.
    pub(super) fn close(&self) {
        let Ok(state) = self.open() else { return };
        self.refusal.get_or_init(|| Failure::shared(FailureKind::Disconnected, "the client was closed"));
        self.closing.cancel();
        self.send(state);
    }

    /// Ends all that is pending. Values that are at hand can still be read.
    pub(super) fn end(&self, reason: &str) {
        let mut state = self.state.lock();
        let refusal = self.refusal.get_or_init(|| Failure::shared(FailureKind::Disconnected, reason));
        let tables = mem::take(&mut *state);
        drop(state);
        let mut wakers = Wakers::default();
        for hold in tables.watched.values().filter_map(Weak::upgrade).map(Hold) {
            if hold.status() == Status::Pending {
                hold.seal(refusal.clone(), &mut wakers);
            }
        }
        tables.requests.end();
        let constants = mem::take(&mut *self.constants.lock());
        drop(constants);
        self.ended.cancel();
        self.confirmed.notify_waiters();
    }

    /// Runs work that needs sockets or timers on the link's runtime, until the client ends.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Arc<Failure>> {
        if let Some(refusal) = self.refusal() {
            return Err(refusal);
        }
        let work = self.runtime.spawn(self.ended.clone().run_until_cancelled_owned(work));
        match AbortOnDropHandle::new(work).await {
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            outcome => outcome.ok().flatten().ok_or_else(|| self.disconnection()),
        }
    }
}

pub(super) const RUNTIME_GONE: &str = "the tokio runtime that the client was connected on has shut down";

pub(super) fn cancellation(hold: &Hold) -> Arc<Failure> {
    let key = hold.key();
    let failure = Failure::new(FailureKind::Cancelled, format!("{key} was cancelled"));
    Arc::new(Failure { origin: Some(key), ..failure })
}

fn live_ids(holds: &[Hold]) -> Vec<HoldId> {
    holds.iter().filter(|hold| hold.is_live()).map(Hold::id).collect()
}
