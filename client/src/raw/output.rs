//! The output of this client's tasks, from its arrival until it is read.

use std::{
    collections::VecDeque,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use whimbrel_protocol::{
    WorkerId,
    message::{OutputRequest, Piece, PieceId, Request},
};

use super::{Core, shared::Shared};

/// The scheduler hears each time that this much more has been read, and of less at its next heartbeat.
const CONFIRM_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Mailbox {
    // Bounded by the scheduler, which sends only so much beyond what was confirmed.
    state: Mutex<State>,
    has_unread: AtomicBool,
    arrived: Notify,
}

#[derive(Default)]
struct State {
    readers: usize,
    unread: VecDeque<Piece>,
    /// The last piece that was read of each worker.
    read: FxHashMap<WorkerId, u64>,
    /// The last piece that was read, unless the scheduler has been told.
    unconfirmed: Option<PieceId>,
    unconfirmed_bytes: usize,
}

impl Shared {
    pub(super) fn deliver(self: &Arc<Self>, piece: Piece) {
        let mut state = self.output.state.lock();
        state.unread.push_back(piece);
        self.output.has_unread.store(true, Relaxed);
        let is_wanted = state.readers > 0;
        drop(state);
        if is_wanted { self.output.arrived.notify_waiters() } else { self.discard_output() }
    }

    pub(super) fn confirm_output(self: &Arc<Self>) {
        let mut state = self.output.state.lock();
        let Some(last) = state.unconfirmed.take() else { return };
        state.unconfirmed_bytes = 0;
        drop(state);
        // It is sent though nobody waits for the answer.
        drop(self.request(Request::Output(OutputRequest::Read(last))));
    }

    fn discard_output(self: &Arc<Self>) {
        while self.read_output().is_some() {}
    }

    fn read_output(self: &Arc<Self>) -> Option<Piece> {
        while self.output.has_unread.load(Relaxed) && self.forked().is_none() {
            let mut state = self.output.state.lock();
            let piece = state.unread.pop_front()?;
            self.output.has_unread.store(!state.unread.is_empty(), Relaxed);
            let is_new = state.note_read(piece.id);
            state.unconfirmed_bytes += piece.cost_bytes();
            state.unconfirmed = Some(piece.id);
            if state.unconfirmed_bytes >= CONFIRM_BYTES {
                drop(state);
                self.confirm_output();
            }
            if is_new {
                return Some(piece);
            }
        }
        None
    }
}

impl State {
    fn note_read(&mut self, id: PieceId) -> bool {
        let last = self.read.entry(id.worker).or_default();
        std::mem::replace(last, id.number.max(*last)) < id.number
    }
}

/// What the tasks that a client submitted or holds write, in order and once each.
///
/// All that a task wrote has arrived by the time that its future resolves. Tasks wait while much is
/// unread, for 10 s at most: then a piece of [`Stream::Skipped`](crate::Stream::Skipped) stands for
/// what is left out. Several of these on one client share the pieces out.
pub struct Output(Arc<Shared>);

impl Output {
    /// The next piece, if one has arrived.
    pub fn try_next(&self) -> Option<Piece> {
        self.0.read_output()
    }

    /// The next piece, or `None` once the client has ended. Dropping the future loses nothing.
    pub async fn next(&self) -> Option<Piece> {
        loop {
            let is_open = self.arrival().await;
            match self.try_next() {
                None if is_open => {}
                next => return next,
            }
        }
    }

    /// Waits until there may be a piece to take. `false` says that no more will arrive.
    #[doc(hidden)]
    pub async fn arrival(&self) -> bool {
        if self.0.forked().is_some() {
            return false;
        }
        let arrived = pin!(self.0.output.arrived.notified());
        self.has_unread() || self.0.ended.run_until_cancelled(arrived).await.is_some()
    }

    #[doc(hidden)]
    pub fn has_unread(&self) -> bool {
        self.0.output.has_unread.load(Relaxed)
    }

    /// Passes over the pieces up to these, which a log has covered.
    #[doc(hidden)]
    pub fn skip(&self, covered: &[PieceId]) {
        let mut state = self.0.output.state.lock();
        covered.iter().for_each(|id| _ = state.note_read(*id));
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.0.forked().is_some() {
            return;
        }
        let mut state = self.0.output.state.lock();
        state.readers -= 1;
        if state.readers == 0 {
            drop(state);
            self.0.discard_output();
        }
    }
}

impl Core {
    /// What arrives while there is no such reader is dropped.
    pub fn output(&self) -> Output {
        if self.shared().forked().is_none() {
            self.shared().output.state.lock().readers += 1;
        }
        Output(self.shared().clone())
    }
}
