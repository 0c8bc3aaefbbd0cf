//! Lets asyncio await a Rust future.
//!
//! The future runs on the runtime, and leaves its outcome in the inbox of the event loop that asked.
//! A socket wakes that loop, whose own thread turns the outcome into a Python object.

use std::{
    collections::HashMap,
    io::{self, Read, Write},
    mem,
    os::{fd::AsRawFd, unix::net::UnixStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use pyo3::{exceptions::PyRuntimeError, intern, prelude::*, sync::PyOnceLock};
use tokio::task::AbortHandle;

use super::Origin;

type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

/// Starts `future` on the runtime, and returns an `asyncio.Future` of the running event loop.
///
/// `convert` runs on the loop's thread. Cancelling the `asyncio.Future`, or closing its loop, drops
/// `future`.
pub(crate) fn awaitable<'py, F, C>(py: Python<'py>, future: F, convert: C) -> PyResult<Bound<'py, PyAny>>
where
    F: Future<Output: Send> + Send + 'static,
    C: FnOnce(Python<'_>, F::Output) -> PyResult<Py<PyAny>> + Send + 'static,
{
    static GET_RUNNING_LOOP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let event_loop = GET_RUNNING_LOOP.import(py, "asyncio", "get_running_loop")?.call0()?;
    let inbox = Inbox::of(&event_loop)?;
    let inbox = inbox.get();
    let waiter = event_loop.call_method0(intern!(py, "create_future"))?;

    let id = inbox.next_id.fetch_add(1, Ordering::Relaxed);
    let letter = Letter { id, outcome: None, post: Arc::clone(&inbox.post) };
    let task = super::handle().spawn(async move {
        let output = future.await;
        letter.send(Box::new(move |py| convert(py, output)));
    });
    inbox.waiters.lock().insert(id, (waiter.clone().unbind(), task.abort_handle()));
    waiter.call_method1(intern!(py, "add_done_callback"), (Abort(task.abort_handle()),))?;
    Ok(waiter)
}

/// The part of an inbox that the runtime's threads touch.
struct Post {
    /// At most one entry for each waiter.
    arrived: Mutex<Vec<(u64, Option<Outcome>)>>,
    bell: UnixStream,
    /// Kept open as long as `bell`, so that ringing never raises SIGPIPE.
    ear: UnixStream,
}

/// Is posted when dropped, so that a future that panics or is aborted is reported too.
struct Letter {
    id: u64,
    outcome: Option<Outcome>,
    post: Arc<Post>,
}

impl Letter {
    fn send(mut self, outcome: Outcome) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Letter {
    fn drop(&mut self) {
        let mut arrived = self.post.arrived.lock();
        arrived.push((self.id, self.outcome.take()));
        let is_first = arrived.len() == 1;
        drop(arrived);
        if is_first {
            // A write fails only when the socket is full, and then the loop wakes anyway.
            let _ = (&self.post.bell).write(&[0]);
        }
    }
}

/// The waiters of one event loop. Only that loop's reader keeps it alive.
#[pyclass(frozen, weakref, module = "whimbrel._core")]
struct Inbox {
    origin: Origin,
    post: Arc<Post>,
    next_id: AtomicU64,
    waiters: Mutex<HashMap<u64, (Py<PyAny>, AbortHandle)>>,
}

impl Inbox {
    fn new() -> io::Result<Self> {
        let (bell, ear) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        ear.set_nonblocking(true)?;
        Ok(Self {
            origin: Origin::here(),
            post: Arc::new(Post { arrived: Mutex::default(), bell, ear }),
            next_id: AtomicU64::new(0),
            waiters: Mutex::default(),
        })
    }

    fn of<'py>(event_loop: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        static BY_LOOP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = event_loop.py();
        let by_loop = BY_LOOP
            .get_or_try_init(py, || {
                py.import("weakref")?.call_method0("WeakValueDictionary").map(Bound::unbind)
            })?
            .bind(py);
        let key = event_loop.as_ptr().addr();
        if let Ok(inbox) = by_loop.call_method1(intern!(py, "get"), (key,))?.cast_into() {
            return Ok(inbox);
        }
        let inbox = Bound::new(py, Self::new()?)?;
        event_loop.call_method1("add_reader", (inbox.get().post.ear.as_raw_fd(), &inbox))?;
        by_loop.set_item(key, &inbox)?;
        Ok(inbox)
    }
}

#[pymethods]
impl Inbox {
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        // Read before taking the letters: one that is posted later rings again.
        let _ = (&self.post.ear).read(&mut [0; 64]);
        let arrived = mem::take(&mut *self.post.arrived.lock());
        let mut first_error = Ok(());
        for (id, outcome) in arrived {
            let waiter = self.waiters.lock().remove(&id);
            if let Some((waiter, _)) = waiter {
                first_error = first_error.and(settle(waiter.bind(py), outcome));
            }
        }
        first_error
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let waiters = mem::take(self.waiters.get_mut());
        if self.origin.is_here() {
            waiters.values().for_each(|(_, task)| task.abort());
        } else {
            mem::forget(waiters);
        }
    }
}

fn settle(waiter: &Bound<'_, PyAny>, outcome: Option<Outcome>) -> PyResult<()> {
    let py = waiter.py();
    if waiter.call_method0(intern!(py, "done"))?.is_truthy()? {
        return Ok(());
    }
    let fail = |error: PyErr| waiter.call_method1(intern!(py, "set_exception"), (error.into_value(py),));
    match outcome.map(|outcome| outcome(py)) {
        Some(Ok(value)) => waiter.call_method1(intern!(py, "set_result"), (value,)),
        // asyncio refuses to carry a StopIteration, and the waiter then gets that refusal.
        Some(Err(error)) => fail(error).or_else(fail),
        None => fail(PyRuntimeError::new_err("Whimbrel's runtime panicked; standard error has the cause")),
    }
    .map(drop)
}

/// The callback that stops a future whose waiter was cancelled.
#[pyclass(frozen, module = "whimbrel._core")]
struct Abort(AbortHandle);

#[pymethods]
impl Abort {
    fn __call__(&self, _waiter: &Bound<'_, PyAny>) {
        self.0.abort();
    }
}
