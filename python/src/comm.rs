//! The bindings under `whimbrel.comm`.

use std::time::Duration;

use parking_lot::Mutex;
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyConnectionError, PyMemoryError, PyOSError},
    import_exception,
    prelude::*,
    types::PyBytes,
};
use tokio::{sync::mpsc, time::sleep};
use whimbrel_protocol::{
    Error,
    comm::{self, Comm, Message, Server},
};

use crate::{
    client::Operation,
    cluster::Hosted,
    codec::{self, Encoded},
    credentials::{Credentials, explain, refuse},
    runtime,
};

import_exception!(whimbrel.comm, CommClosedError);

const REDIAL: Duration = Duration::from_millis(50);

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CommHandle>()?;
    module.add_class::<ListenerHandle>()
}

#[pyclass(frozen, module = "whimbrel._core")]
struct CommHandle(Hosted<Comm>);

/// Letting go of Python's buffers takes the interpreter lock, which no thread of the runtime may do.
struct Outgoing(Option<Encoded>);

impl Drop for Outgoing {
    fn drop(&mut self) {
        if let Some(encoded) = self.0.take() {
            runtime::handle().spawn_blocking(move || drop(encoded));
        }
    }
}

fn broken(comm: &Comm, error: Error) -> PyErr {
    match error {
        Error::Io(error) if error.kind() == std::io::ErrorKind::OutOfMemory => {
            PyMemoryError::new_err(format!("no room for a message from {}", comm.peer_address()))
        }
        Error::Closed => CommClosedError::new_err(format!("the comm to {} is closed", comm.peer_address())),
        error => CommClosedError::new_err(format!("the comm to {} broke: {error}", comm.peer_address())),
    }
}

#[pymethods]
impl CommHandle {
    /// Dials again until the timeout, while nothing answers.
    #[staticmethod]
    fn connect(address: &str, credentials: &Credentials, timeout_s: f64) -> PyResult<Operation> {
        let (address, credentials) = (comm::parse_address(address).map_err(refuse)?, credentials.clone());
        let timeout = Duration::try_from_secs_f64(timeout_s).unwrap_or(Duration::MAX);
        let dialling = async move {
            let (secret, mut last) = (credentials.load_secret()?, Error::Silent(timeout));
            let trying = async {
                loop {
                    match comm::connect(&address, &secret).await {
                        Err(error) if error.is_transient() => last = error,
                        outcome => return outcome,
                    }
                    sleep(REDIAL).await;
                }
            };
            let outcome = tokio::time::timeout(timeout, trying).await;
            outcome.unwrap_or(Err(last))
        };
        Ok(Operation::new(dialling, |py, comm| {
            let comm = comm.map_err(|error| match error {
                // The usual hint is about schedulers.
                Error::NothingAnswers { .. } => PyConnectionError::new_err(error.to_string()),
                error => PyConnectionError::new_err(explain(&error)),
            })?;
            Self(Hosted::new(comm)).into_py_any(py)
        }))
    }

    fn read(&self) -> PyResult<Operation> {
        let comm = self.0.get()?.clone();
        Ok(Operation::new(async move { (comm.read_bytes().await, comm) }, |py, (message, comm)| {
            match message.map_err(|error| broken(&comm, error))? {
                Message::Small(bytes) => codec::decode_value(py, &bytes),
                Message::Large(memory) => {
                    let size_bytes = memory.len() as u64;
                    codec::decode_mapping(py, memory, size_bytes)
                }
            }
            .map(Bound::unbind)
        }))
    }

    fn write(&self, message: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let (comm, outgoing) = (self.0.get()?.clone(), Outgoing(Some(codec::encode_value(message)?)));
        let writing = async move {
            let parts: Vec<_> = outgoing.0.iter().flat_map(Encoded::parts).map(|(_, part)| part).collect();
            (comm.write_bytes(&parts).await, comm, outgoing)
        };
        Ok(Operation::new(writing, |py, (written, comm, mut outgoing)| {
            outgoing.0 = None;
            written.map_err(|error| broken(&comm, error))?.into_py_any(py)
        }))
    }

    fn close(&self) -> PyResult<Operation> {
        let comm = self.0.get()?.clone();
        Ok(Operation::new(async move { comm.close().await }, |py, ()| Ok(py.None())))
    }

    fn abort(&self) -> PyResult<()> {
        self.0.get().map(|comm| comm.abort())
    }

    fn closed(&self) -> PyResult<bool> {
        self.0.get().map(|comm| comm.closed())
    }

    #[getter]
    fn peer_address(&self) -> String {
        self.0.peek().peer_address().to_string()
    }

    #[getter]
    fn local_address(&self) -> String {
        self.0.peek().local_address().to_string()
    }

    #[getter]
    fn cipher(&self) -> Option<&'static str> {
        self.0.peek().extra_info().cipher
    }

    #[getter]
    fn peer_certificate<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyBytes>> {
        self.0.peek().extra_info().peer_certificate.as_ref().map(|der| PyBytes::new(py, der))
    }

    #[getter]
    fn ucx_version(&self) -> Option<&str> {
        self.0.peek().extra_info().ucx_version.as_deref()
    }
}

struct Listening {
    server: Mutex<Option<Server>>,
    comms: tokio::sync::Mutex<mpsc::Receiver<Comm>>,
}

#[pyclass(frozen, module = "whimbrel._core")]
struct ListenerHandle {
    listening: Hosted<Listening>,
    #[pyo3(get)]
    listen_address: String,
    #[pyo3(get)]
    contact_address: String,
}

#[pymethods]
impl ListenerHandle {
    #[staticmethod]
    fn start(address: &str, credentials: &Credentials) -> PyResult<Operation> {
        let (address, credentials) = (crate::cluster::parse_listen_address(address)?, credentials.clone());
        let (sender, comms) = mpsc::channel(1);
        let pass_on = move |comm| {
            let sender = sender.clone();
            async move { drop(sender.send(comm).await) }
        };
        let starting = async move { comm::listen(&address, &credentials.load_secret()?, pass_on).await };
        Ok(Operation::new(starting, |py, server| {
            let server = server.map_err(|error| PyOSError::new_err(explain(&error)))?;
            Self {
                listen_address: server.listen_address().to_string(),
                contact_address: server.contact_address().to_string(),
                listening: Hosted::new(Listening { server: Some(server).into(), comms: comms.into() }),
            }
            .into_py_any(py)
        }))
    }

    /// The next comm, or `None` once it has stopped and every connection has been passed on.
    fn accept(&self) -> PyResult<Operation> {
        let listening = self.listening.get()?.clone();
        Ok(Operation::new(async move { listening.comms.lock().await.recv().await }, |py, comm| {
            comm.map(|comm| CommHandle(Hosted::new(comm))).into_py_any(py)
        }))
    }

    /// Returns once the address is free.
    fn stop(&self, py: Python<'_>) -> PyResult<()> {
        let server = self.listening.get()?.server.lock().take();
        server.map_or(Ok(()), |server| runtime::block_on(py, server.stop()))
    }
}
