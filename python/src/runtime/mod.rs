//! The process's tokio runtime, and the two ways in which Python waits for it.
//!
//! No thread of the runtime ever takes the interpreter lock, so a cluster's links are served whatever
//! Python does, and the interpreter can end at any moment. The runtime installs no signal handler:
//! signals stay with Python's main thread.

mod asyncio;
mod blocking;

use std::{
    num::NonZero,
    ptr,
    sync::atomic::{AtomicPtr, AtomicU32, Ordering},
    thread,
};

use pyo3::{exceptions::PyOSError, prelude::*};
use tokio::runtime::{Builder, Handle, Runtime};

pub(crate) use self::{
    asyncio::awaitable,
    blocking::{block_on, block_on_for},
};

const CPUS_PER_THREAD: usize = 4;
const MAX_THREADS: usize = 8;

/// Null, or a leaked runtime whose threads run in this process.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(ptr::null_mut());
/// How many forks lie between the process that loaded the module and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The runtime, started on first use, and afresh in a forked child.
pub(crate) fn handle() -> &'static Handle {
    let mut runtime = RUNTIME.load(Ordering::Acquire);
    if runtime.is_null() {
        runtime = start();
    }
    // SAFETY: a pointer that was published in `RUNTIME` comes from a box that is never freed.
    unsafe { &*runtime }.handle()
}

/// Takes no lock, since a fork may copy one that is held.
#[cold]
fn start() -> *mut Runtime {
    let cpus = thread::available_parallelism().map_or(1, NonZero::get);
    let runtime = Builder::new_multi_thread()
        .worker_threads((cpus / CPUS_PER_THREAD).clamp(1, MAX_THREADS))
        .thread_name("whimbrel")
        .enable_all()
        .build()
        .expect("the process has no thread or descriptor left for Whimbrel's runtime");
    let ours = Box::into_raw(Box::new(runtime));
    match RUNTIME.compare_exchange(ptr::null_mut(), ours, Ordering::AcqRel, Ordering::Acquire) {
        Ok(_) => ours,
        Err(theirs) => {
            // SAFETY: `ours` came from `Box::into_raw` above, and was never published.
            unsafe { Box::from_raw(ours) }.shutdown_background();
            theirs
        }
    }
}

/// The process in which something was made.
///
/// What lives on the runtime has no threads behind it in a forked child, and its locks may be held
/// for ever. There it must be neither used nor dropped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Costs no system call.
    pub(crate) fn is_here(self) -> bool {
        self.0 == Self::here().0
    }
}

/// Makes forked children forget their parent's runtime. Called once, on import.
pub(crate) fn watch_forks() -> PyResult<()> {
    extern "C" fn in_child() {
        RUNTIME.store(ptr::null_mut(), Ordering::Release);
        FORKS.fetch_add(1, Ordering::Relaxed);
    }

    // SAFETY: the handler only writes atomics, and Python never unloads an extension.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        code => Err(PyOSError::new_err((code, "cannot register a fork handler"))),
    }
}
