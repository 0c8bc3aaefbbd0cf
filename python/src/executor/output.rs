//! Tells whose output is whose, where the writing thread can be asked.
//!
//! `sys.stdout`, `os.write` and the C library's streams come here, on the thread that writes. What
//! goes straight to a descriptor does not, and the worker gives that to the tasks that are running.

use std::{
    cell::Cell,
    fs::File,
    io::{self, Write},
    mem::ManuallyDrop,
    os::fd::{FromRawFd, RawFd},
    sync::OnceLock,
};

use pyo3::{
    buffer::PyBuffer,
    prelude::*,
    sync::PyOnceLock,
    types::{PyBytes, PyMemoryView, PyString},
};
use whimbrel_protocol::message::Stream;

use super::{c_streams, child_pipes, link::Link, slot};

/// The link of an executor that is a process of its own.
static LINK: OnceLock<Py<Link>> = OnceLock::new();
static PLAIN_WRITE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

thread_local! {
    static SERVES_WORKER: Cell<bool> = const { Cell::new(false) };
}

fn stream(descriptor: RawFd) -> Option<Stream> {
    match descriptor {
        1 => Some(Stream::Stdout),
        2 => Some(Stream::Stderr),
        _ => None,
    }
}

/// This process's link, while the descriptor leads to its worker.
fn capturing(descriptor: RawFd) -> Option<(&'static Link, Stream)> {
    let (link, stream) = (LINK.get()?.get(), stream(descriptor)?);
    (link.origin.is_here() && link.endpoint.captures(stream)).then_some((link, stream))
}

fn own_ticket() -> Option<u64> {
    slot::current_target()?.ticket()
}

/// Writes all of `bytes` to standard output or error. It needs no interpreter lock.
pub(super) fn emit(descriptor: RawFd, bytes: &[u8]) -> io::Result<()> {
    if let Some((link, stream)) = capturing(descriptor) {
        if let Some(ticket) = own_ticket() {
            child_pipes::catch_up();
            link.endpoint.write(Some(ticket), stream, bytes, false);
            return Ok(());
        }
        let is_idle = || link.targets.lock().iter().all(|target| target.ticket().is_none());
        if SERVES_WORKER.try_with(Cell::get).unwrap_or(true) || is_idle() {
            return link.endpoint.write_as_worker(stream, bytes);
        }
    }
    write_plainly(descriptor, bytes)
}

pub(super) fn write_plainly(descriptor: RawFd, bytes: &[u8]) -> io::Result<()> {
    // SAFETY: the file is never dropped, and a write to a closed descriptor only fails.
    ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) }).write_all(bytes)
}

/// Routes `os.write` and the C library's streams through here, in an executor process whose tasks
/// share its descriptors. Says whether they do.
#[pyfunction]
pub(super) fn attribute_output(link: Bound<'_, Link>) -> PyResult<bool> {
    let (py, slots) = (link.py(), link.get().endpoint.identity.slots);
    // With one slot, all that reaches a descriptor is known to be the running task's.
    if LINK.set(link.unbind()).is_ok() && slots > 1 {
        PLAIN_WRITE.import(py, "os", "write")?;
        let os = py.import("os")?;
        os.setattr("write", wrap_pyfunction!(write, &os)?)?;
        c_streams::replace();
    }
    Ok(slots > 1)
}

/// Writes a bytes object to a file descriptor.
#[pyfunction]
#[pyo3(signature = (fd, data, /))]
fn write(fd: &Bound<'_, PyAny>, data: &Bound<'_, PyAny>) -> PyResult<usize> {
    match fd.extract().ok().filter(|descriptor| capturing(*descriptor).is_some()) {
        Some(descriptor) => write_output(descriptor, data),
        None => PLAIN_WRITE.import(fd.py(), "os", "write")?.call1((fd, data))?.extract(),
    }
}

#[pyfunction]
pub(super) fn write_output(descriptor: RawFd, data: &Bound<'_, PyAny>) -> PyResult<usize> {
    let py = data.py();
    let bytes = match data.cast::<PyBytes>() {
        Ok(bytes) => bytes.as_bytes().to_vec(),
        Err(_) => {
            let view = PyMemoryView::from(data)?.call_method1("cast", ("B",))?;
            PyBuffer::<u8>::get(&view)?.to_vec(py)?
        }
    };
    py.detach(|| emit(descriptor, &bytes))?;
    Ok(bytes.len())
}

/// What a process that this thread's task starts is to have in place of that standard descriptor.
#[pyfunction]
pub(super) fn descriptor_for_child(descriptor: RawFd) -> PyResult<Option<RawFd>> {
    let writer = |((link, stream), ticket)| child_pipes::writer(link, ticket, stream);
    Ok(capturing(descriptor).zip(own_ticket()).map(writer).transpose()?)
}

/// Reports the text as the output of this thread's task, and says whether there is one.
#[pyfunction]
pub(super) fn write_as_task(descriptor: RawFd, text: &Bound<'_, PyString>) -> bool {
    let (Some(link), Some(stream)) = (slot::current_link(text.py()), stream(descriptor)) else {
        return false;
    };
    let (py, text, ticket) = (text.py(), text.to_string_lossy(), own_ticket());
    py.detach(|| link.get().endpoint.write(ticket, stream, text.as_bytes(), false));
    true
}

/// Says that what this thread writes outside a task is the worker's own, whatever tasks are running.
#[pyfunction]
pub(super) fn write_as_worker() {
    SERVES_WORKER.set(true);
}

/// Whether this is an executor process, and the descriptor leads to its worker.
#[pyfunction]
pub(super) fn captures_output(descriptor: RawFd) -> bool {
    capturing(descriptor).is_some()
}

/// Sends output to every client, or with no descriptor an event. A forked child sends nothing.
#[pyfunction]
pub(super) fn tell_clients(link: &Bound<'_, Link>, descriptor: Option<RawFd>, data: &[u8]) {
    let (py, link) = (link.py(), link.get());
    let (ticket, stream) = (own_ticket(), descriptor.and_then(stream).unwrap_or(Stream::Event));
    if link.origin.is_here() {
        py.detach(|| {
            child_pipes::catch_up();
            link.endpoint.write(ticket, stream, data, true);
        });
    }
}
