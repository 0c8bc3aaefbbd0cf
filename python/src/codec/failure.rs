//! Exceptions as failures, and back. Neither way can fail: at worst the message is all that arrives.

use pyo3::{exceptions::PyRuntimeError, prelude::*, types::PyBytes};
use whimbrel_protocol::message::{Failure, FailureKind};

const EXCEPTIONS: &str = "whimbrel._codec.exceptions";

pub(crate) fn encode_exception(py: Python<'_>, error: &PyErr) -> Failure {
    let dumped = || -> PyResult<(String, String, Vec<u8>)> {
        py.import(EXCEPTIONS)?.call_method1("dump", (error.clone_ref(py).into_value(py),))?.extract()
    };
    match dumped() {
        Ok((message, traceback, exception)) => {
            Failure { traceback, exception: exception.into(), ..Failure::new(FailureKind::Raised, message) }
        }
        Err(_) => Failure::new(FailureKind::Raised, error.to_string()),
    }
}

/// A new exception each time, with the remote traceback as its own.
pub(crate) fn decode_exception<'py>(py: Python<'py>, failure: &Failure) -> Bound<'py, PyAny> {
    let exception = load_exception(py, &failure.message, &failure.traceback, &failure.exception);
    if let Some(rank) = failure.rank {
        // An exception of the user's own class may refuse it.
        let _ = exception
            .call_method1("add_note", (format!("raised by rank {rank}, the first of its gang to fail"),));
    }
    exception
}

/// An exception's message, traceback and bytes.
#[pyfunction]
pub(super) fn dump_exception(error: Bound<'_, PyAny>) -> (String, String, Vec<u8>) {
    let failure = encode_exception(error.py(), &PyErr::from_value(error));
    (failure.message, failure.traceback, failure.exception.to_vec())
}

#[pyfunction]
pub(super) fn load_exception<'py>(
    py: Python<'py>,
    message: &str,
    traceback: &str,
    data: &[u8],
) -> Bound<'py, PyAny> {
    py.import(EXCEPTIONS)
        .and_then(|module| module.call_method1("load", (message, traceback, PyBytes::new(py, data))))
        .unwrap_or_else(|_| {
            PyRuntimeError::new_err(message.to_owned()).into_value(py).into_bound(py).into_any()
        })
}
