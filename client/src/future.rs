//! The future of one task's result.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    slice,
    task::{Context, Poll, ready},
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use whimbrel_protocol::Key;

use crate::{
    Error, Status,
    raw::{self, Core, Hold, Until, Value},
    value,
};

/// A task's result, which may not exist yet.
///
/// Await it for the value, or pass it to another task. The task runs whether or not it is awaited.
/// When the last clone is dropped, its result is freed as soon as no other task needs it, and a
/// task that has not started is not run. A future keeps its client connected.
#[must_use = "a task is released when its future is dropped; `detach` lets it run on"]
pub struct TaskFuture<T> {
    hold: Hold,
    core: Core,
    /// The lock is never taken. It lets threads share the future by reference.
    fetching: Option<Mutex<BoxFuture<'static, Result<Value, Error>>>>,
    result: PhantomData<fn() -> T>,
}

impl<T> TaskFuture<T> {
    pub(crate) fn new(core: &Core, hold: Hold) -> Self {
        Self { hold, core: core.clone(), fetching: None, result: PhantomData }
    }

    #[doc(hidden)]
    pub fn raw(&self) -> &Hold {
        &self.hold
    }

    /// The task's name, as the dashboard and other clients know it.
    pub fn key(&self) -> Key {
        self.hold.key()
    }

    /// How the task stands, without waiting.
    pub fn status(&self) -> Status {
        self.hold.status()
    }

    /// Waits for the task to end, and leaves its value on its worker.
    pub async fn wait(&self) -> Result<(), Error> {
        raw::wait([&self.hold], Until::All).await;
        self.hold.failure().map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// Ends this future, its clones and its unfinished consumers as cancelled.
    ///
    /// The task goes on if another client needs it. Otherwise a Rust function that is running is
    /// asked to stop, which it learns from `whimbrel_worker::stop_requested`.
    pub fn cancel(&self) {
        self.core.cancel(slice::from_ref(&self.hold), false);
    }

    /// Lets the task run to its end with no future, even after the client has closed.
    pub fn detach(self) {
        self.core.keep(slice::from_ref(&self.hold));
    }
}

impl<T: DeserializeOwned> TaskFuture<T> {
    /// Like awaiting the future, but leaves it to be used again.
    pub async fn result(&self) -> Result<T, Error> {
        self.clone().await
    }

    pub(crate) fn decode(&self, bytes: &[u8]) -> Result<T, Error> {
        value::decode(bytes, || self.key())
    }
}

async fn fetch_one(hold: Hold) -> Result<Value, Error> {
    Ok(raw::fetch(vec![hold]).await.remove(0)?)
}

impl<T: DeserializeOwned> Future for TaskFuture<T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let value = match this.hold.peek() {
            Some(at_hand) => at_hand.map(Value::Bytes).map_err(Error::from),
            None => {
                let fetching =
                    this.fetching.get_or_insert_with(|| Mutex::new(Box::pin(fetch_one(this.hold.clone()))));
                ready!(fetching.get_mut().as_mut().poll(context))
            }
        };
        this.fetching = None;
        Poll::Ready(this.decode(&value?))
    }
}

impl<T> Clone for TaskFuture<T> {
    fn clone(&self) -> Self {
        Self::new(&self.core, self.hold.clone())
    }
}

impl<T> fmt::Debug for TaskFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TaskFuture").field(&self.hold).finish()
    }
}

pub(crate) fn holds<'a, T: 'a>(futures: impl IntoIterator<Item = &'a TaskFuture<T>>) -> Vec<Hold> {
    futures.into_iter().map(|future| future.hold.clone()).collect()
}
