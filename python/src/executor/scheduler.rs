//! The link of the executor that a scheduler starts for calls of its own.

use std::{
    io,
    os::{
        fd::{FromRawFd, RawFd},
        unix::{net::UnixStream, process::parent_id},
    },
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*, types::PyBytes};
use whimbrel_protocol::{Blob, frame};
use whimbrel_scheduler::executor::{Greeting, Outcome, send};
use whimbrel_worker::process::{become_executor, end_process_tree};

use super::link::encode_answer;
use crate::{client::secret, codec, runtime::Origin};

/// Less than the scheduler waits, so that what this process started ends with it.
const CLOSE_GRACE: Duration = Duration::from_millis(1500);
const PARENT_POLL: Duration = Duration::from_millis(500);

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct SchedulerLink {
    /// The scheduler's address, as its users know it.
    #[pyo3(get)]
    address: String,
    /// Where this process can dial it.
    #[pyo3(get)]
    door: String,
    calls: Mutex<mpsc::Receiver<(u64, Blob)>>,
    socket: Mutex<UnixStream>,
    origin: Origin,
}

#[pymethods]
impl SchedulerLink {
    /// Takes over the descriptor. From then on this process ends with the scheduler, whatever Python does.
    #[new]
    fn new(py: Python<'_>, descriptor: RawFd) -> PyResult<Self> {
        if descriptor < 0 {
            return Err(PyValueError::new_err("a descriptor is never negative"));
        }
        // SAFETY: the caller gives up a descriptor that it has open.
        let mut socket = unsafe { UnixStream::from_raw_fd(descriptor) };
        let (address, door, secret): Greeting =
            frame::read_blocking(&mut socket).map_err(io::Error::other)?;
        become_executor();
        secret::remember(py, &address, &secret);
        secret::remember(py, &door, &secret);

        let (mut reader, (sender, calls)) = (socket.try_clone()?, mpsc::channel());
        thread::Builder::new().name("whimbrel-link".into()).spawn(move || {
            while frame::read_blocking(&mut reader).is_ok_and(|call| sender.send(call).is_ok()) {}
            drop(sender);
            thread::sleep(CLOSE_GRACE);
            end_process_tree(0)
        })?;
        // A child that the scheduler's process forked would keep the socket open.
        let parent = parent_id();
        thread::Builder::new().name("whimbrel-parent".into()).spawn(move || {
            while parent_id() == parent {
                thread::sleep(PARENT_POLL);
            }
            thread::sleep(CLOSE_GRACE);
            end_process_tree(0)
        })?;
        let (address, door) = (address.to_string(), door.to_string());
        Ok(Self { address, door, calls: calls.into(), socket: socket.into(), origin: Origin::here() })
    }

    /// Waits for a request and its payload. `None` means that the scheduler has ended.
    fn next_call<'py>(&self, py: Python<'py>) -> Option<(u64, Bound<'py, PyBytes>)> {
        let (request, payload) = py.detach(|| self.calls.lock().recv()).ok()?;
        Some((request, PyBytes::new(py, &payload)))
    }

    fn answer(&self, request: u64, value: &Bound<'_, PyAny>) -> PyResult<()> {
        self.send(value.py(), request, Ok(encode_answer(value)?));
        Ok(())
    }

    fn fail(&self, request: u64, error: Bound<'_, PyAny>) {
        let py = error.py();
        self.send(py, request, Err(Arc::new(codec::encode_exception(py, &PyErr::from_value(error)))));
    }
}

impl SchedulerLink {
    /// A child that a call forked answers nothing.
    fn send(&self, py: Python<'_>, request: u64, outcome: Outcome) {
        if self.origin.is_here() {
            py.detach(|| drop(send(&mut self.socket.lock(), &(request, outcome))));
        }
    }
}
