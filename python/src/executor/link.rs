//! An executor's link to its worker as Python sees it, and the orders that come over it.

use std::{
    collections::BTreeMap,
    io,
    os::fd::{FromRawFd, OwnedFd, RawFd},
    sync::{
        Arc,
        atomic::AtomicUsize,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::Duration,
};

use parking_lot::Mutex;
use pyo3::{
    exceptions::{PyEOFError, PyValueError},
    prelude::*,
    types::{PyBytes, PyDict},
};
use whimbrel_protocol::{
    Blob,
    message::{Failure, FailureKind},
};
use whimbrel_worker::process::{Endpoint, Order, Written, end_process_tree};

use super::{
    held::{Bin, Held},
    interrupt::Target,
    job, linux, slot,
};
use crate::{client::secret, codec, runtime::Origin};

const INTERRUPT_RETRY: Duration = Duration::from_millis(10);
/// An answer travels as one MessagePack blob.
const MAX_ANSWER_BYTES: u64 = 4_000_000_000;

#[pyclass(frozen, module = "whimbrel._core", name = "ExecutorLink")]
pub(super) struct Link {
    pub(super) endpoint: Arc<Endpoint<Held>>,
    pub(super) bin: Arc<Bin>,
    pub(super) origin: Origin,
    pub(super) targets: Mutex<Vec<Arc<Target>>>,
    /// Slot threads beyond those that the slots and the seceded tasks need.
    pub(super) spare_threads: AtomicUsize,
    orders: Mutex<Receiver<Order<Held>>>,
}

#[pymethods]
impl Link {
    /// Takes over the descriptor. Raises `EOFError` if the worker is gone already.
    #[new]
    fn new(py: Python<'_>, descriptor: RawFd, owns_process: bool) -> PyResult<Self> {
        if descriptor < 0 {
            return Err(PyValueError::new_err("a descriptor is never negative"));
        }
        // SAFETY: the caller gives up a descriptor that it has open.
        let control = unsafe { OwnedFd::from_raw_fd(descriptor) };
        let (endpoint, orders) = match py.detach(|| Endpoint::connect(control, owns_process)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(PyEOFError::new_err(()));
            }
            other => other?,
        };
        if owns_process {
            linux::buffer_c_output_by_line();
        }
        secret::remember(py, &endpoint.identity.scheduler, &endpoint.identity.secret);
        let (bin, targets, spare_threads) = Default::default();
        Ok(Self { endpoint, bin, origin: Origin::here(), targets, spare_threads, orders: Mutex::new(orders) })
    }

    fn identity<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (identity, fields) = (&self.endpoint.identity, PyDict::new(py));
        fields.set_item("id", identity.worker.to_string())?;
        fields.set_item("name", &identity.name)?;
        fields.set_item("address", identity.address.to_string())?;
        fields.set_item("scheduler", identity.scheduler.to_string())?;
        fields.set_item("slots", identity.slots)?;
        fields.set_item("memory_limit_bytes", identity.memory_limit_bytes)?;
        fields.set_item("resources", &identity.resources)?;
        fields.set_item("local_directory", identity.local_directory.as_os_str())?;
        Ok(fields)
    }

    fn ready(&self, versions: BTreeMap<String, String>) {
        self.endpoint.ready(versions);
    }

    /// Runs jobs on this thread until the link ends.
    fn run_slot<'py>(this: &Bound<'py, Self>, run_coroutine: Bound<'py, PyAny>) -> PyResult<()> {
        slot::run(this, run_coroutine)
    }

    /// Takes orders until the link ends or the worker closes, then interrupts what still runs and says
    /// whether there was any. The two functions get a request and its subject, and must not block.
    fn serve(&self, on_call: &Bound<'_, PyAny>, on_serialise: &Bound<'_, PyAny>) -> PyResult<bool> {
        let py = on_call.py();
        let mut interrupts = Vec::new();
        loop {
            let timeout = if interrupts.is_empty() { Duration::MAX } else { INTERRUPT_RETRY };
            match py.detach(|| self.orders.lock().recv_timeout(timeout)) {
                Ok(Order::Interrupt(ticket)) => interrupts.push(ticket),
                Ok(Order::Free(resident)) => drop(resident),
                Ok(Order::Call { request, payload }) => {
                    self.fail_on_error(py, request, on_call.call1((request, PyBytes::new(py, &payload))));
                }
                Ok(Order::Serialise { request, resident: Some(resident) }) => {
                    self.fail_on_error(py, request, on_serialise.call1((request, resident.get(py))));
                }
                Ok(Order::Serialise { request, resident: None }) => {
                    let failure = Failure::shared(FailureKind::DataLost, "the result has been freed");
                    self.endpoint.answer(request, Err(failure));
                }
                Ok(Order::Close) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {}
            }
            interrupts.retain(|&ticket| !self.interrupt(py, ticket));
            self.bin.empty(py);
        }
        let running: Vec<_> = self.targets.lock().iter().filter_map(|target| target.ticket()).collect();
        for &ticket in &running {
            self.interrupt(py, ticket);
        }
        self.bin.empty(py);
        Ok(!running.is_empty())
    }

    /// Answers a call with its value.
    fn answer(&self, request: u64, value: &Bound<'_, PyAny>) -> PyResult<()> {
        self.send(value.py(), request, Ok(Written::Bytes(encode_answer(value)?)));
        Ok(())
    }

    /// Answers a request for the bytes of a resident.
    fn serialise(&self, request: u64, resident: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = resident.py();
        self.send(py, request, job::write(py, self, codec::encode_value(resident)?));
        Ok(())
    }

    /// Answers either with an exception.
    fn fail(&self, request: u64, error: Bound<'_, PyAny>) {
        self.fail_on_error::<()>(error.py(), request, Err(PyErr::from_value(error)));
    }
}

impl Link {
    fn interrupt(&self, py: Python<'_>, ticket: u64) -> bool {
        let target = self.targets.lock().iter().find(|target| target.ticket() == Some(ticket)).cloned();
        target.is_none_or(|target| target.interrupt(py, ticket))
    }

    fn fail_on_error<T>(&self, py: Python<'_>, request: u64, result: PyResult<T>) {
        if let Err(error) = result {
            self.send(py, request, Err(Arc::new(codec::encode_exception(py, &error))));
        }
    }

    /// A child that a call forked answers nothing.
    fn send(&self, py: Python<'_>, request: u64, answer: Result<Written, Arc<Failure>>) {
        if self.origin.is_here() {
            py.detach(|| {
                self.endpoint.settle_output();
                self.endpoint.answer(request, answer);
            });
        }
    }
}

pub(super) fn encode_answer(value: &Bound<'_, PyAny>) -> PyResult<Blob> {
    let encoded = codec::encode_value(value)?;
    if encoded.size_bytes() > MAX_ANSWER_BYTES {
        let size = encoded.size_bytes();
        let message = format!("a call may return 4 GB, not {size} bytes\nhint: submit it as a task");
        return Err(PyValueError::new_err(message));
    }
    Ok(encoded.into_vec().into())
}

/// Ends this process and all that it started, without waiting for any thread. It keeps the interpreter
/// lock, so that no task sees its child die.
#[pyfunction]
pub(super) fn exit_executor(code: i32) {
    end_process_tree(code)
}
