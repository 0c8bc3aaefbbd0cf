//! Waiting for holds to end: for many at the cost of one wake-up, or for each in turn.

use std::{
    future::poll_fn,
    mem,
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed},
        },
    },
    task::{Context, Poll, Waker},
};

use futures::task::AtomicWaker;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Hold;

/// What a hold tells of its end.
pub(super) trait Listener: Send + Sync {
    fn ended(&self, tag: u64, failed: bool) -> Option<Waker>;
}

/// Wakes on drop, so that a waiter sees a whole frame of notices at once.
#[derive(Default)]
pub(super) struct Wakers(SmallVec<[Waker; 2]>);

impl Wakers {
    pub(super) fn add(&mut self, waker: Option<Waker>) {
        if let Some(waker) = waker {
            self.0.push(waker);
        }
    }
}

impl Drop for Wakers {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}

/// When a [`wait`] is over. With no holds, it is over at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    All,
    Any,
    /// One has failed or was cancelled, or all have finished.
    FirstFailure,
}

struct Countdown {
    until: Until,
    remaining: AtomicUsize,
    over: AtomicBool,
    waker: AtomicWaker,
}

impl Countdown {
    fn finish(&self) -> Option<Waker> {
        if self.over.swap(true, AcqRel) { None } else { self.waker.take() }
    }
}

impl Until {
    fn stops_at(self, failed: bool) -> bool {
        self == Self::Any || (self == Self::FirstFailure && failed)
    }
}

impl Listener for Countdown {
    fn ended(&self, _: u64, failed: bool) -> Option<Waker> {
        let over = self.remaining.fetch_sub(1, AcqRel) == 1 || self.until.stops_at(failed);
        if over { self.finish() } else { None }
    }
}

/// The future that [`wait`] returns.
pub struct Wait(Arc<Countdown>);

/// Waits for holds to end. The caller keeps them alive meanwhile.
pub fn wait<'a>(holds: impl IntoIterator<Item = &'a Hold>, until: Until) -> Wait {
    // The count starts out of reach, and is corrected once the holds have been counted.
    const HEAD_START: usize = usize::MAX / 2;
    let countdown = Arc::new(Countdown {
        until,
        remaining: AtomicUsize::new(HEAD_START),
        over: AtomicBool::new(false),
        waker: AtomicWaker::new(),
    });
    let listener: Weak<dyn Listener> = Arc::<Countdown>::downgrade(&countdown);
    let mut pending = 0;
    for hold in holds {
        match hold.listen(&listener, 0) {
            None => pending += 1,
            Some(failed) if until.stops_at(failed) => {
                countdown.over.store(true, Relaxed);
                break;
            }
            Some(_) => {}
        }
    }
    let surplus = HEAD_START - pending;
    if countdown.remaining.fetch_sub(surplus, AcqRel) == surplus {
        countdown.over.store(true, Relaxed);
    }
    Wait(countdown)
}

impl Future for Wait {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if !self.0.over.load(Acquire) {
            self.0.waker.register(context.waker());
        }
        if self.0.over.load(Acquire) { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// The tags of holds, in the order in which the holds ended.
#[derive(Clone, Default)]
pub struct Completions(Arc<Queue>);

#[derive(Default)]
struct Queue(Mutex<Queued>);

#[derive(Default)]
struct Queued {
    tags: Vec<u64>,
    waiters: Vec<Waker>,
}

/// Stands for all the waiters of one queue.
struct WakeAll(Vec<Waker>);

impl std::task::Wake for WakeAll {
    fn wake(self: Arc<Self>) {
        self.0.iter().for_each(Waker::wake_by_ref);
    }
}

impl Listener for Queue {
    fn ended(&self, tag: u64, _: bool) -> Option<Waker> {
        let mut queued = self.0.lock();
        queued.tags.push(tag);
        match queued.waiters.len() {
            0 | 1 => queued.waiters.pop(),
            _ => Some(Arc::new(WakeAll(mem::take(&mut queued.waiters))).into()),
        }
    }
}

impl Completions {
    /// Queues the tag, once, when the hold has ended. The caller keeps the hold alive until then.
    pub fn add(&self, hold: &Hold, tag: u64) {
        let listener: Weak<dyn Listener> = Arc::<Queue>::downgrade(&self.0);
        if hold.listen(&listener, tag).is_some() {
            self.push(tag);
        }
    }

    /// Queues the tag now.
    pub fn push(&self, tag: u64) {
        if let Some(waker) = self.0.ended(tag, false) {
            waker.wake();
        }
    }

    /// Takes all that is queued, which may be nothing.
    pub fn take(&self) -> Vec<u64> {
        mem::take(&mut self.0.0.lock().tags)
    }

    /// Takes all that is queued, once that is something. Dropping the future loses no tag.
    pub fn next(&self) -> impl Future<Output = Vec<u64>> + Send + Unpin + use<> {
        let completions = self.clone();
        poll_fn(move |context| completions.poll_next(context))
    }

    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Vec<u64>> {
        const MAX_WAITERS: usize = 1024;
        let mut queued = self.0.0.lock();
        if !queued.tags.is_empty() {
            return Poll::Ready(mem::take(&mut queued.tags));
        }
        // Waiters that gave up must not pile up. Those that have not will come back.
        let crowd = (queued.waiters.len() >= MAX_WAITERS).then(|| mem::take(&mut queued.waiters));
        if !queued.waiters.iter().any(|waiter| waiter.will_wake(context.waker())) {
            queued.waiters.push(context.waker().clone());
        }
        drop(queued);
        crowd.into_iter().flatten().for_each(Waker::wake);
        Poll::Pending
    }
}
