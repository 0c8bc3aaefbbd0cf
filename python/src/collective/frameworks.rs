//! What setting up a training framework needs, and Python's own library lacks.

use std::net::IpAddr;

use parking_lot::Mutex;
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::{gang::PyRankSpec, runtime};

/// Leads a port on each rank's loopback to `server_port` on that of rank 0, through the hub.
#[pyclass(frozen, module = "whimbrel._core")]
struct Forwarder {
    #[pyo3(get)]
    port: u16,
    running: Mutex<Option<whimbrel_collective::Forwarder>>,
}

#[pymethods]
impl Forwarder {
    #[new]
    fn new(spec: &PyRankSpec, server_port: u16) -> PyResult<Self> {
        let _runtime = runtime::handle().enter();
        let forwarder = match spec.0.place.rank {
            0 => whimbrel_collective::Forwarder::to_server(spec.0.clone(), server_port),
            _ => whimbrel_collective::Forwarder::from_client(spec.0.clone())?,
        };
        Ok(Self { port: forwarder.port(), running: Some(forwarder).into() })
    }

    fn close(&self) {
        self.running.lock().take();
    }
}

/// A new certificate for `host` that vouches for itself, and its key, as PEM.
#[pyfunction]
fn make_certificate(host: String) -> PyResult<(String, String)> {
    let made = rcgen::generate_simple_self_signed([host])
        .map_err(|error| PyRuntimeError::new_err(error.to_string()))?;
    Ok((made.cert.pem(), made.signing_key.serialize_pem()))
}

/// The name of the network interface that has this address.
#[pyfunction]
fn interface_of(ip: IpAddr) -> PyResult<Option<String>> {
    let mut interfaces = if_addrs::get_if_addrs()?.into_iter();
    let found =
        interfaces.find(|interface| interface.ip() == ip || interface.is_loopback() && ip.is_loopback());
    Ok(found.map(|interface| interface.name))
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Forwarder>()?;
    module.add_function(wrap_pyfunction!(make_certificate, module)?)?;
    module.add_function(wrap_pyfunction!(interface_of, module)?)
}
