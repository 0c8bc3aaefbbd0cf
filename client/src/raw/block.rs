//! Waits for a future on a thread that has no runtime.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn unparker() -> Waker {
    Arc::new(Unpark(thread::current())).into()
}

/// Parks this thread until the future is ready. After a timeout, the same future can be passed again.
pub fn block_on<F: Future + ?Sized>(mut future: Pin<&mut F>, timeout: Option<Duration>) -> Option<F::Output> {
    thread_local!(static WAKER: Waker = unparker());
    let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| unparker());
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        match deadline {
            Some(deadline) => thread::park_timeout(deadline.checked_duration_since(Instant::now())?),
            None => thread::park(),
        }
    }
}
