//! Keeps what runs on the runtime out of reach of a forked child, and turns its work into operations.

use std::{mem, sync::Arc};

use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyOSError, PyRuntimeError},
    prelude::*,
};
use whimbrel_cluster::Error;

use super::explain;
use crate::{
    client::Operation,
    runtime::{self, Origin},
};

/// A value whose threads exist only in the process that made it.
pub(crate) struct Hosted<T> {
    value: Arc<T>,
    origin: Origin,
}

impl<T: Send + Sync + 'static> Hosted<T> {
    pub(crate) fn new(value: impl Into<Arc<T>>) -> Self {
        Self { value: value.into(), origin: Origin::here() }
    }

    pub(crate) fn get(&self) -> PyResult<&Arc<T>> {
        if self.origin.is_here() {
            Ok(&self.value)
        } else {
            Err(PyRuntimeError::new_err(
                "a cluster's parts cannot be used after a fork; connect to its address",
            ))
        }
    }

    /// For reading what never changes, which is safe after a fork too.
    pub(crate) fn peek(&self) -> &T {
        &self.value
    }

    /// Starts `close` at once. In a forked child nothing runs, so there is nothing to close.
    pub(super) fn closing<F>(&self, close: impl FnOnce(Arc<T>) -> F) -> Operation
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let closing = self.get().ok().cloned().map(close);
        to_its_end(async move {
            if let Some(closing) = closing {
                closing.await;
            }
            Ok(())
        })
    }
}

impl<T> Clone for Hosted<T> {
    fn clone(&self) -> Self {
        Self { value: Arc::clone(&self.value), origin: self.origin }
    }
}

impl<T> Drop for Hosted<T> {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            mem::forget(Arc::clone(&self.value));
        }
    }
}

/// Starts `work` at once, and lets it finish even if nobody waits. Its value is `None`.
pub(super) fn to_its_end(work: impl Future<Output = Result<(), Error>> + Send + 'static) -> Operation {
    Operation::new(runtime::handle().spawn(work), |py, outcome| {
        outcome.map_err(|panic| PyRuntimeError::new_err(panic.to_string()))?.map_err(raise)?;
        Ok(py.None())
    })
}

/// Does `work` while it is waited for. What it has started ends if the wait is given up.
pub(super) fn starting<H>(work: impl Future<Output = Result<H, Error>> + Send + 'static) -> Operation
where
    H: for<'py> IntoPyObject<'py> + Send + 'static,
{
    Operation::new(work, |py, handle| handle.map_err(raise)?.into_py_any(py))
}

pub(super) fn raise(error: Error) -> PyErr {
    let message = explain(&error, error.hint());
    match error {
        Error::Closed => PyRuntimeError::new_err(message),
        // The scheduler's own hint names flags of the command.
        Error::Scheduler(whimbrel_scheduler::Error::Dashboard { .. }) => PyOSError::new_err(explain(
            error,
            Some("give another dashboard_address: \":0\" takes a free port"),
        )),
        _ => PyOSError::new_err(message),
    }
}
