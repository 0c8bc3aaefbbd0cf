//! Raises an exception in the thread of one job, and never in the job after it.
//!
//! A thread is armed, disarmed and interrupted only under the interpreter lock, which orders them.

use std::{
    ffi::c_long,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pyo3::{create_exception, exceptions::PyBaseException, ffi, intern, prelude::*, sync::PyOnceLock};

use super::{frames::with_frames, slot};

create_exception!(
    whimbrel._core,
    Interrupted,
    PyBaseException,
    "Raised inside a task that is cancelled or past its time limit."
);

const UNARMED: u64 = u64::MAX;

/// One slot thread, as others see it.
pub(super) struct Target {
    pub(super) ident: u64,
    /// The name of its job's function.
    function: Mutex<String>,
    thread: Thread,
    ticket: AtomicU64,
    /// How often its present job has been interrupted.
    interrupts: AtomicU64,
}

impl Target {
    pub(super) fn here(py: Python<'_>) -> PyResult<Self> {
        let ident = py.import("_thread")?.call_method0("get_ident")?.extract()?;
        Ok(Self {
            ident,
            function: Mutex::default(),
            thread: thread::current(),
            ticket: UNARMED.into(),
            interrupts: 0.into(),
        })
    }

    pub(super) fn arm(&self, _: Python<'_>, ticket: u64, function: &str) {
        function.clone_into(&mut self.function.lock());
        self.interrupts.store(0, Relaxed);
        self.ticket.store(ticket, Relaxed);
    }

    /// Also discards an exception that came too late for the job.
    pub(super) fn disarm(&self, py: Python<'_>) {
        self.ticket.store(UNARMED, Relaxed);
        if self.interrupts() > 0 {
            let _ = raise_pending(py);
        }
    }

    /// The job that it runs.
    pub(super) fn ticket(&self) -> Option<u64> {
        Some(self.ticket.load(Relaxed)).filter(|&ticket| ticket != UNARMED)
    }

    pub(super) fn function(&self) -> String {
        self.function.lock().clone()
    }

    pub(super) fn interrupts(&self) -> u64 {
        self.interrupts.load(Relaxed)
    }

    /// Interrupts the job, unless it has ended. `false` asks for another try: the job is importing,
    /// and a module that is left half-loaded would fail the tasks after it.
    pub(super) fn interrupt(&self, py: Python<'_>, ticket: u64) -> bool {
        if self.is_importing(py).unwrap_or(false) {
            return false;
        }
        let exception = py.get_type::<Interrupted>();
        if self.ticket() == Some(ticket) {
            self.interrupts.fetch_add(1, Relaxed);
            // SAFETY: we hold the interpreter lock, and the call takes its own reference to the class.
            unsafe { ffi::PyThreadState_SetAsyncExc(self.ident as c_long, exception.as_ptr()) };
            self.thread.unpark();
        }
        true
    }

    fn is_importing(&self, py: Python<'_>) -> PyResult<bool> {
        with_frames(py, |current| {
            let mut frame = current.as_any().get_item(self.ident)?;
            while !frame.is_none() {
                let file = frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_filename"))?;
                if file.eq(intern!(py, "<frozen importlib._bootstrap>"))? {
                    return Ok(true);
                }
                frame = frame.getattr(intern!(py, "f_back"))?;
            }
            Ok(false)
        })
    }
}

/// Tells a wait on a task's thread that the task was interrupted, which also unparks that thread.
pub(crate) struct Interruption {
    target: Arc<Target>,
    before: u64,
}

impl Interruption {
    /// `None` outside a task.
    pub(crate) fn watch() -> Option<Self> {
        slot::current_target().map(|target| Self { before: target.interrupts(), target })
    }

    pub(crate) fn has_come(&self) -> bool {
        self.target.interrupts() != self.before
    }

    pub(crate) fn raise(&self, py: Python<'_>) -> PyResult<()> {
        if !self.has_come() {
            return Ok(());
        }
        raise_pending(py).and(Err(Interrupted::new_err(())))
    }
}

/// Takes this thread's pending exception, which only running some bytecode does. Cancelling it
/// instead would leave Python 3.11 checking for one at every step from then on.
pub(super) fn raise_pending(py: Python<'_>) -> PyResult<()> {
    py.eval(c"(lambda: None)()", Some(&pyo3::types::PyDict::new(py)), None).map(drop)
}

static PLAIN_SLEEP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// Replaces `time.sleep`, which off the main thread nothing can wake. Without this, cancelling a task
/// that sleeps would cost its executor.
#[pyfunction]
pub(super) fn make_sleep_interruptible(py: Python<'_>) -> PyResult<()> {
    PLAIN_SLEEP.import(py, "time", "sleep")?;
    let time = py.import("time")?;
    time.setattr("sleep", wrap_pyfunction!(sleep, &time)?)
}

/// Delays execution for the given number of seconds.
#[pyfunction]
#[pyo3(signature = (seconds, /))]
fn sleep(seconds: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = seconds.py();
    let duration = seconds.extract().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let deadline =
        duration.filter(|duration| !duration.is_zero()).and_then(|d| Instant::now().checked_add(d));
    let (Some(deadline), Some(target)) = (deadline, slot::current_target()) else {
        return PLAIN_SLEEP.import(py, "time", "sleep")?.call1((seconds,)).map(drop);
    };
    let before = target.interrupts();
    py.detach(|| {
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && target.interrupts() == before
        {
            thread::park_timeout(left);
        }
    });
    if target.interrupts() == before { Ok(()) } else { raise_pending(py) }
}
