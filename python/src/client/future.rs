//! The base of `whimbrel.Future`: a hold, and the client that it belongs to.

use parking_lot::Mutex;
use pyo3::{
    exceptions::PyRuntimeError,
    ffi, intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyDict, PyTuple},
};
use whimbrel_client::raw::{Hold, Status};
use whimbrel_protocol::message::FailureKind;

use super::{
    Connection, Operation, errors, gather,
    key::{from_key, to_key},
};
use crate::codec;

#[pyclass(frozen, subclass, module = "whimbrel._core")]
pub(crate) struct Future(Mutex<State>);

/// No Python code runs while this is locked, so no Python object is dropped then either.
#[derive(Default)]
struct State {
    claim: Claim,
    client: Option<Py<PyAny>>,
    /// Spelled on demand.
    key: Option<Py<PyAny>>,
}

#[derive(Clone, Default)]
enum Claim {
    /// It has only a key, as after unpickling, and attaches on first use.
    #[default]
    Unbound,
    Held(Hold),
    /// With the status that it had last.
    Released(&'static str),
}

impl Future {
    /// Makes a `whimbrel.Future`. With no `key`, the hold's is spelled when it is asked for.
    pub(super) fn create<'py>(
        client: &Bound<'py, PyAny>,
        hold: Hold,
        key: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, Self>> {
        static CONSTRUCTOR: PyOnceLock<(Py<PyAny>, Py<PyTuple>)> = PyOnceLock::new();
        let py = client.py();
        let (new, class) = CONSTRUCTOR.get_or_try_init(py, || {
            let class = py.import("whimbrel._future")?.getattr("Future")?;
            PyResult::Ok((class.getattr("__new__")?.unbind(), PyTuple::new(py, [class])?.unbind()))
        })?;
        let future = new.bind(py).call1(class.bind(py))?.cast_into::<Self>()?;
        // Until it is given an attribute, a future is in no cycle that matters, and collections skip it.
        // SAFETY: the object is alive, the thread is attached, and the type supports the collector.
        unsafe {
            if ffi::PyObject_GC_IsTracked(future.as_ptr()) == 1 {
                ffi::PyObject_GC_UnTrack(future.as_ptr().cast());
            }
        }
        let (client, key) = (Some(client.clone().unbind()), key.map(Bound::unbind));
        *future.get().0.lock() = State { claim: Claim::Held(hold), client, key };
        Ok(future)
    }

    /// One that has no client yet takes the current one.
    pub(crate) fn hold(future: &Bound<'_, Self>) -> PyResult<Hold> {
        Self::hold_through(future, None)
    }

    /// One that has no client yet takes that of `connection`.
    pub(crate) fn hold_through(future: &Bound<'_, Self>, connection: Option<&Connection>) -> PyResult<Hold> {
        let py = future.py();
        let claim = future.get().claim();
        if let Claim::Held(hold) = claim {
            return Ok(hold);
        }
        let client = match (future.get()._client(py), connection) {
            (Some(client), _) => client.into_bound(py),
            (None, Some(connection)) => connection.client(py)?,
            (None, None) => py.import("whimbrel._current")?.call_method0("get_client")?,
        };
        let connection = client.getattr(intern!(py, "_connection"))?.cast_into::<Connection>()?;
        let hold = connection.get().raw().attach(to_key(&Self::key(future)?)?);
        // A released future still reaches a task that something else holds, but never holds it again.
        if matches!(claim, Claim::Unbound) {
            let mut state = future.get().0.lock();
            state.claim = Claim::Held(hold.clone());
            let _previous = state.client.replace(client.unbind());
            drop(state);
        }
        Ok(hold)
    }

    fn claim(&self) -> Claim {
        self.0.lock().claim.clone()
    }
}

/// In Dask's words, where a task that the cluster could not keep counts as cancelled.
pub(super) fn status(hold: &Hold) -> &'static str {
    match hold.status() {
        Status::Pending => "pending",
        Status::Finished => "finished",
        Status::Cancelled => "cancelled",
        Status::Failed => match hold.failure().map(|failure| failure.kind) {
            Some(FailureKind::Cancelled | FailureKind::DataLost | FailureKind::Disconnected) => "cancelled",
            _ => "error",
        },
    }
}

#[pymethods]
impl Future {
    #[new]
    #[pyo3(signature = (*_args, **_kwargs))]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self(Mutex::default())
    }

    /// The name of the task.
    #[getter]
    fn key<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let py = slf.py();
        if let Some(key) = &slf.get().0.lock().key {
            return Ok(key.bind(py).clone());
        }
        let Claim::Held(hold) = slf.get().claim() else {
            return Err(PyRuntimeError::new_err("this future has no key, as Future.__init__ was not called"));
        };
        let key = from_key(py, &hold.key())?;
        let _raced = slf.get().0.lock().key.replace(key.clone().unbind());
        Ok(key)
    }

    /// "pending", "finished", "error" or "cancelled". It is None while the future has no client.
    #[getter]
    fn status(&self) -> Option<&'static str> {
        match self.claim() {
            Claim::Unbound => None,
            Claim::Held(hold) => Some(status(&hold)),
            Claim::Released(last) => Some(last),
        }
    }

    /// Lets go of the task, as deleting the future would.
    fn release(slf: &Bound<'_, Self>) -> PyResult<()> {
        Self::key(slf)?;
        if let Claim::Held(hold) = slf.get().claim() {
            let last = if hold.status() == Status::Pending { "cancelled" } else { status(&hold) };
            slf.get().0.lock().claim = Claim::Released(last);
        }
        Ok(())
    }

    #[getter]
    fn _client(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.0.lock().client.as_ref().map(|client| client.clone_ref(py))
    }

    /// Makes this the future of `key`, attached at once if there is a client.
    fn _bind(slf: &Bound<'_, Self>, key: Bound<'_, PyAny>, client: Option<Py<PyAny>>) -> PyResult<()> {
        to_key(&key)?;
        let attaches = client.is_some();
        let state = State { claim: Claim::Unbound, client, key: Some(key.unbind()) };
        let _previous = std::mem::replace(&mut *slf.get().0.lock(), state);
        if attaches {
            Self::hold(slf)?;
        }
        Ok(())
    }

    /// Shows the future to the garbage collector.
    fn _track(slf: &Bound<'_, Self>) {
        // SAFETY: the object is alive, the thread is attached, and only an untracked object of a
        // type that supports the collector is tracked.
        unsafe {
            if ffi::PyType_IS_GC(ffi::Py_TYPE(slf.as_ptr())) != 0
                && ffi::PyObject_GC_IsTracked(slf.as_ptr()) == 0
            {
                ffi::PyObject_GC_Track(slf.as_ptr().cast());
            }
        }
    }

    /// Blocks for the result. One that is at hand costs no release of the interpreter lock.
    fn _wait_result<'py>(slf: &Bound<'py, Self>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        let py = slf.py();
        match Self::hold(slf)?.peek() {
            Some(Ok(value)) => codec::decode_value(py, &value),
            Some(Err(failure)) => Err(errors::raise_failure(py, &failure, Some(slf))),
            None => Ok(Self::_fetch(slf)?.wait(py, timeout)?.into_bound(py)),
        }
    }

    fn _fetch(slf: &Bound<'_, Self>) -> PyResult<Operation> {
        Ok(gather::value(slf.clone().unbind(), Self::hold(slf)?))
    }

    /// Whether the result can be had with no trip to a worker.
    fn _is_at_hand(&self) -> bool {
        matches!(self.claim(), Claim::Held(hold) if matches!(hold.peek(), Some(Ok(_))))
    }

    /// What `result` would raise, if the task has failed.
    fn _exception<'py>(slf: &Bound<'py, Self>) -> PyResult<Option<Bound<'py, PyAny>>> {
        Self::hold(slf)?.failure().map(|failure| errors::exception(slf.py(), &failure, Some(slf))).transpose()
    }
}
