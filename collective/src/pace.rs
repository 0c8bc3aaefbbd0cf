//! How a call waits: it spins while bytes are moving, and sleeps once they have stopped.
//!
//! Waking a thread takes many times as long as a small call does. The calling thread polls the sockets
//! itself for the same reason.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::pin,
    task::Poll,
    time::{Duration, Instant},
};

use tokio::runtime::Runtime;

use crate::error::Fault;

/// From here on a spinning rank offers its core, which the rank that it waits for may need.
const YIELD_AFTER: Duration = Duration::from_micros(2);
const SLEEP_AFTER: Duration = Duration::from_micros(300);
/// The longest that a wish to stop goes unnoticed.
const STOP_INTERVAL: Duration = Duration::from_millis(50);

/// What the channels and the waiting loop of one call tell each other.
#[derive(Default)]
pub(crate) struct Pace {
    moved: Cell<bool>,
    sleepy: Cell<bool>,
}

impl Pace {
    pub(crate) fn note_progress(&self) {
        self.moved.set(true);
    }

    /// Whether whoever is pending must arrange to be woken. Otherwise it will be polled again anyway.
    pub(crate) fn is_sleepy(&self) -> bool {
        self.sleepy.get()
    }

    /// Runs `work` to its end, or until `stop` is true. `sockets` says whether it may wait for one.
    pub(crate) fn run<T>(
        &self,
        runtime: &Runtime,
        sockets: bool,
        stop: &dyn Fn() -> bool,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let mut work = pin!(work);
        runtime.block_on(async {
            let mut still_since = None;
            loop {
                if let Poll::Ready(done) = futures::poll!(work.as_mut()) {
                    return done;
                }
                if stop() {
                    return Err(Fault::Cancelled);
                }
                if self.moved.take() {
                    still_since = None;
                }
                let still = still_since.get_or_insert_with(Instant::now).elapsed();
                if still < SLEEP_AFTER {
                    if still > YIELD_AFTER {
                        std::thread::yield_now();
                    }
                    if sockets {
                        tokio::task::yield_now().await;
                    }
                    continue;
                }
                self.sleepy.set(true);
                let stirred = poll_fn(|context| match work.as_mut().poll(context) {
                    Poll::Pending if self.moved.get() => Poll::Ready(None),
                    polled => polled.map(Some),
                });
                if let Ok(Some(done)) = tokio::time::timeout(STOP_INTERVAL, stirred).await {
                    return done;
                }
                self.sleepy.set(false);
            }
        })
    }
}
