//! Waits for a Rust future on a Python thread, without the interpreter lock.
//!
//! The future is polled on the waiting thread itself, so its result costs one wake-up.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pyo3::prelude::*;

use crate::executor::Interruption;

/// The longest that Ctrl-C goes unnoticed.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// A task is woken when it is interrupted. Thousands may wait, and must not all want the interpreter lock.
const TASK_INTERVAL: Duration = Duration::from_secs(3600);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static WAKER: Waker = Arc::new(Unpark(thread::current())).into();
}

/// Waits for `future`, which may use tokio. Fails only with what a signal handler or the
/// interrupt of a task raises.
pub(crate) fn block_on<F>(py: Python<'_>, future: F) -> PyResult<F::Output>
where
    F: Future<Output: Send> + Send,
{
    Ok(block_on_for(py, None, future)?.expect("a wait with no timeout ends with a value"))
}

/// Like [`block_on`], but gives `None` once `timeout` has passed. It polls at least once.
pub(crate) fn block_on_for<F>(
    py: Python<'_>,
    timeout: Option<Duration>,
    future: F,
) -> PyResult<Option<F::Output>>
where
    F: Future<Output: Send> + Send,
{
    let mut future = pin!(future);
    let mut now = Instant::now();
    let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
    let task = Interruption::watch();
    loop {
        let check = now + if task.is_some() { TASK_INTERVAL } else { SIGNAL_INTERVAL };
        let until = deadline.map_or(check, |deadline| deadline.min(check));
        if let Poll::Ready(output) = py.detach(|| poll_until(future.as_mut(), until, task.as_ref())) {
            return Ok(Some(output));
        }
        py.check_signals()?;
        task.as_ref().map_or(Ok(()), |task| task.raise(py))?;
        if deadline == Some(until) {
            return Ok(None);
        }
        now = Instant::now();
    }
}

fn poll_until<F: Future>(
    mut future: Pin<&mut F>,
    until: Instant,
    task: Option<&Interruption>,
) -> Poll<F::Output> {
    let _runtime = super::handle().enter();
    WAKER.with(|waker| {
        loop {
            let poll = future.as_mut().poll(&mut Context::from_waker(waker));
            if poll.is_ready() || task.is_some_and(Interruption::has_come) {
                return poll;
            }
            match until.checked_duration_since(Instant::now()) {
                Some(left) => thread::park_timeout(left),
                None => return poll,
            }
        }
    })
}
