//! Reads the frames of other threads, with no garbage collection meanwhile.
//!
//! Python 3.11 can deadlock if it collects while it lists threads. And finalisers could let a job end
//! while its frames are read.

use pyo3::{ffi, intern, prelude::*, types::PyDict};

/// Calls `read` with the innermost frame of each thread, by its ident.
pub(super) fn with_frames<'py, T>(
    py: Python<'py>,
    read: impl FnOnce(Bound<'py, PyDict>) -> PyResult<T>,
) -> PyResult<T> {
    let sys = py.import(intern!(py, "sys"))?;
    // SAFETY: we hold the interpreter lock.
    let was_enabled = unsafe { ffi::PyGC_Disable() } != 0;
    let outcome = sys.call_method0(intern!(py, "_current_frames")).and_then(|all| read(all.cast_into()?));
    if was_enabled {
        // SAFETY: we hold the interpreter lock.
        unsafe { ffi::PyGC_Enable() };
    }
    outcome
}
