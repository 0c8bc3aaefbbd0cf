//! Something that takes time, which Python may block on or await.

use std::{pin::Pin, time::Duration};

use parking_lot::Mutex;
use pyo3::{
    exceptions::{PyRuntimeError, PyStopIteration, PyTimeoutError},
    intern,
    prelude::*,
};

use crate::runtime;

type Convert = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Work = Pin<Box<dyn Future<Output = Convert> + Send>>;

/// Is waited for once. Giving up the wait gives up the work.
#[pyclass(frozen, generic, module = "whimbrel._core")]
pub(crate) struct Operation(Mutex<Option<Work>>);

impl Operation {
    /// `work` runs without the interpreter lock, and `convert` on the thread that waited for it.
    pub(crate) fn new<W, C>(work: W, convert: C) -> Self
    where
        W: Future<Output: Send> + Send + 'static,
        C: FnOnce(Python<'_>, W::Output) -> PyResult<Py<PyAny>> + Send + 'static,
    {
        Self(Mutex::new(Some(Box::pin(async move {
            let output = work.await;
            Box::new(move |py: Python<'_>| convert(py, output)) as Convert
        }))))
    }

    /// An operation whose value is `None`.
    pub(crate) fn done(
        work: impl Future<Output = Result<(), whimbrel_client::Error>> + Send + 'static,
    ) -> Self {
        Self::new(work, |py, outcome| {
            outcome.map(|()| py.None()).map_err(|error| super::errors::raise(py, error))
        })
    }

    fn take(&self) -> PyResult<Work> {
        self.0.lock().take().ok_or_else(|| PyRuntimeError::new_err("this operation was already waited for"))
    }
}

#[pymethods]
impl Operation {
    #[pyo3(signature = (timeout=None))]
    pub(super) fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let limit = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        match runtime::block_on_for(py, limit, self.take()?)? {
            Some(convert) => convert(py),
            None => {
                Err(PyTimeoutError::new_err(format!("timed out after {:.3?}", limit.unwrap_or_default())))
            }
        }
    }

    fn __await__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let waiter = runtime::awaitable(py, self.take()?, |py, convert| {
            convert(py).map_err(|e| awaitable_error(py, e))
        })?;
        waiter.call_method0(intern!(py, "__await__"))
    }
}

/// Ends after that many seconds.
#[pyfunction]
pub(super) fn pause(seconds: f64) -> PyResult<Operation> {
    let duration = super::options::duration(seconds)?;
    Ok(Operation::done(async move {
        tokio::time::sleep(duration).await;
        Ok(())
    }))
}

/// A coroutine cannot raise `StopIteration`, though a task can.
fn awaitable_error(py: Python<'_>, error: PyErr) -> PyErr {
    if !error.is_instance_of::<PyStopIteration>(py) {
        return error;
    }
    let wrapper = PyRuntimeError::new_err("the task raised StopIteration");
    wrapper.set_cause(py, Some(error));
    wrapper
}
