//! What only Linux's C libraries have: a say in `pthread_exit`, and a name for `stdout`.

use std::{
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
    thread,
};

use pyo3::prelude::*;

/// Room for a `_pthread_cleanup_buffer`, which is four words at most.
type CleanupBuffer = [usize; 8];

/// The C library's own `stdout`, which C++ keeps even once the variable names another.
static LINE_BUFFERED: AtomicPtr<libc::FILE> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    fn __fpending(stream: *mut libc::FILE) -> usize;
    fn _pthread_cleanup_push(buffer: *mut CleanupBuffer, routine: extern "C" fn(*mut c_void), _: *mut c_void);
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: libc::c_int);
}

/// Calls `function` on a daemon thread that may still be running when the interpreter exits.
///
/// Before 3.14, Python ends such a thread with `pthread_exit`, and unwinding through Rust frames aborts
/// the process. Here the thread waits for the process to end instead, as it does in later versions.
#[pyfunction]
pub(super) fn run_past_exit(function: &Bound<'_, PyAny>) -> PyResult<()> {
    extern "C" fn wait_for_ever(_: *mut c_void) {
        loop {
            thread::park();
        }
    }

    // A handler whose buffer is not on the stack runs before any frame is unwound.
    let mut buffer = Box::<CleanupBuffer>::default();
    // SAFETY: the buffer is large enough, and lives until the pop below, on this same thread.
    unsafe { _pthread_cleanup_push(&raw mut *buffer, wait_for_ever, ptr::null_mut()) };
    // Not through PyO3, which may resume a panic and so skip the pop.
    // SAFETY: we hold the interpreter lock, and `function` is a live object.
    let returned = unsafe { pyo3::ffi::PyObject_CallNoArgs(function.as_ptr()) };
    // SAFETY: it undoes the push above.
    unsafe { _pthread_cleanup_pop(&raw mut *buffer, 0) };
    // SAFETY: the call returned a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(function.py(), returned) }.map(drop)
}

/// Native code's prints then appear as Python's do, and no kill loses them.
pub(super) fn buffer_c_output_by_line() {
    // SAFETY: `stdout` is the C library's own stream, and with no buffer given it keeps its own.
    unsafe {
        libc::setvbuf(stdout, ptr::null_mut(), libc::_IOLBF, 0);
        LINE_BUFFERED.store(stdout, Relaxed);
    }
}

/// Writes a line that native code has not ended, which would pass as the next task's.
pub(super) fn flush_c_output(py: Python<'_>) {
    let stream = || LINE_BUFFERED.load(Relaxed);
    // SAFETY: the stream is a static of the C library's, which outlasts even `fclose`.
    if !stream().is_null() && unsafe { __fpending(stream()) } > 0 {
        // SAFETY: as above.
        py.detach(|| unsafe { libc::fflush(stream()) });
    }
}
