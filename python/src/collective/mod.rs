//! The Rust half of a rank's `comm`. `whimbrel._gang.communicator` turns objects and arrays into bytes.

mod buffer;
mod frameworks;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
};
use whimbrel_collective::{Communicator, Error, Number, Op};

use self::buffer::Buffer;
use crate::{codec, executor::Interruption, gang::PyRankSpec, runtime::Origin};

#[pyclass(frozen, module = "whimbrel._core")]
struct Collectives {
    communicator: Mutex<Option<Communicator>>,
    closing: Arc<AtomicBool>,
    /// Of the rank's own thread. It ends the wait of any thread.
    interruption: Arc<Option<Interruption>>,
    origin: Origin,
}

impl Collectives {
    /// Makes the call without the interpreter lock.
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        qualifier: &str,
        call: impl FnOnce(&mut Communicator) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        if !self.origin.is_here() {
            return Err(PyRuntimeError::new_err(
                "comm belongs to its rank, and a forked child cannot use it",
            ));
        }
        let Some(mut communicator) = self.communicator.try_lock() else {
            return Err(PyRuntimeError::new_err(
                "another thread of this rank is in a collective call\nhint: make them one at a time",
            ));
        };
        let communicator =
            communicator.as_mut().ok_or_else(|| PyRuntimeError::new_err("this comm's rank has ended"))?;
        communicator.qualify(qualifier);
        py.detach(|| call(communicator)).map_err(|error| self.raise(py, error))
    }

    fn raise(&self, py: Python<'_>, error: Error) -> PyErr {
        if let (Error::Cancelled, Some(task)) = (&error, &*self.interruption)
            && let Err(interrupted) = task.raise(py)
        {
            return interrupted;
        }
        let (class, message) = match &error {
            Error::Invalid(reason) => return PyValueError::new_err(reason.clone()),
            Error::Peer(cause) => ("PeerError", format!("{error}: {cause}")),
            _ => ("CollectiveError", error.to_string()),
        };
        let made = py.import("whimbrel._errors").and_then(|errors| errors.call_method1(class, (message,)));
        made.map_or_else(|error| error, PyErr::from_value)
    }
}

#[pymethods]
impl Collectives {
    #[new]
    fn new(spec: &PyRankSpec) -> Self {
        let (closing, interruption) = (Arc::new(AtomicBool::new(false)), Arc::new(Interruption::watch()));
        let mut communicator = Communicator::new(&spec.0);
        let (closed, task) = (closing.clone(), interruption.clone());
        communicator
            .stop_when(move || closed.load(Relaxed) || (*task).as_ref().is_some_and(Interruption::has_come));
        Self { communicator: Some(communicator).into(), closing, interruption, origin: Origin::here() }
    }

    /// NumPy's names for the types that `allreduce` takes, in the order of their numbers.
    #[staticmethod]
    fn numbers() -> Vec<&'static str> {
        Number::ALL.iter().map(|number| number.name()).collect()
    }

    /// The usual name of an op.
    #[staticmethod]
    fn op_name(op: &str) -> PyResult<&'static str> {
        op.parse().map(Op::name).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    fn barrier(&self, py: Python<'_>, qualifier: &str) -> PyResult<()> {
        self.call(py, qualifier, Communicator::barrier)
    }

    /// The root's value, on any other rank.
    fn broadcast<'py>(
        &self,
        py: Python<'py>,
        encoded: &[u8],
        root: u32,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let received = self.call(py, "", |comm| comm.broadcast_bytes(encoded, root))?;
        received.map(|bytes| codec::decode_value(py, &bytes)).transpose()
    }

    fn allgather<'py>(
        &self,
        py: Python<'py>,
        encoded: &[u8],
        qualifier: &str,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let all = self.call(py, qualifier, |comm| comm.allgather_bytes(encoded))?;
        all.into_iter().map(|bytes| codec::decode_value(py, &bytes)).collect()
    }

    /// Both arrays are in C order, and `output` is the caller's own.
    fn allreduce(
        &self,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        number: usize,
        op: &str,
        qualifier: &str,
    ) -> PyResult<()> {
        let number = *Number::ALL.get(number).ok_or_else(|| PyValueError::new_err("no such type"))?;
        Buffer::lend(input, output, |from, into| {
            self.call(input.py(), qualifier, |comm| match op.parse::<Op>() {
                Ok(op) => comm.allreduce_bytes(from, into, number, op),
                Err(error) => Err(comm.refuse("allreduce", error.to_string())),
            })
        })?
    }

    /// Makes the other ranks' call fail, for one that this rank cannot make.
    fn refuse(&self, py: Python<'_>, call: &str, reason: String) -> PyResult<()> {
        self.call(py, "", |comm| match comm.refuse(call, reason) {
            Error::Cancelled => Err(Error::Cancelled),
            _ => Ok(()),
        })
    }

    fn close(&self, py: Python<'_>) {
        if self.origin.is_here() {
            self.closing.store(true, Relaxed);
            py.detach(|| drop(self.communicator.lock().take()));
        }
    }
}

impl Drop for Collectives {
    /// A forked child must not say farewell for its parent.
    fn drop(&mut self) {
        if !self.origin.is_here() {
            std::mem::forget(self.communicator.get_mut().take());
        }
    }
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Collectives>()?;
    frameworks::register(module)
}
