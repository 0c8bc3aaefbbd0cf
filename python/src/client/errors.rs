//! The core's errors and a task's failures, as Python exceptions.

use pyo3::{
    exceptions::{PyConnectionError, PyRuntimeError},
    prelude::*,
};
use whimbrel_client::Error;
use whimbrel_protocol::message::{Failure, FailureKind};

use super::{Future, key::from_key};
use crate::codec;

/// What waiting for `future` raises.
pub(crate) fn raise_failure<'py>(
    py: Python<'py>,
    failure: &Failure,
    future: Option<&Bound<'py, Future>>,
) -> PyErr {
    exception(py, failure, future).map_or_else(|error| error, PyErr::from_value)
}

pub(crate) fn exception<'py>(
    py: Python<'py>,
    failure: &Failure,
    future: Option<&Bound<'py, Future>>,
) -> PyResult<Bound<'py, PyAny>> {
    if failure.kind == FailureKind::Raised {
        return Ok(codec::decode_exception(py, failure));
    }
    let origin = failure.origin.as_ref().map(|key| from_key(py, key)).transpose()?;
    let details = (format!("{:?}", failure.kind), &failure.message, &failure.traceback, origin, future);
    py.import("whimbrel._errors")?.call_method1("from_failure", details)
}

pub(crate) fn raise(py: Python<'_>, error: Error) -> PyErr {
    match error {
        Error::Task(failure) => raise_failure(py, &failure, None),
        Error::Disconnected(_) => closed(py, &error.to_string()),
        Error::Unreachable { .. } | Error::Link(_) => PyConnectionError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

pub(crate) fn closed(py: Python<'_>, message: &str) -> PyErr {
    let error =
        py.import("whimbrel._errors").and_then(|errors| errors.call_method1("ClosedClientError", (message,)));
    error.map_or_else(|error| error, PyErr::from_value)
}
