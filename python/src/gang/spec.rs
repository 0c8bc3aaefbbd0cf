//! What a Python rank is told. The secret stays on the Rust side.

use std::sync::Arc;

use pyo3::prelude::*;
use whimbrel_protocol::message::RankSpec;

#[pyclass(frozen, name = "RankSpec", module = "whimbrel._core")]
pub(crate) struct PyRankSpec(pub Arc<RankSpec>);

#[pymethods]
impl PyRankSpec {
    #[getter]
    fn token(&self) -> String {
        self.0.place.token.to_string()
    }

    #[getter]
    fn rank(&self) -> u32 {
        self.0.place.rank
    }

    #[getter]
    fn size(&self) -> u32 {
        self.0.place.size
    }

    #[getter]
    fn local_rank(&self) -> u32 {
        self.0.place.local_rank
    }

    #[getter]
    fn local_size(&self) -> u32 {
        self.0.place.local_size
    }

    #[getter]
    fn hosts(&self) -> Vec<&str> {
        self.0.place.hosts.iter().map(|host| host.host.as_str()).collect()
    }

    #[getter]
    fn hostnames(&self) -> Vec<&str> {
        self.0.place.hosts.iter().map(|host| host.hostname.as_str()).collect()
    }

    #[getter]
    fn topology(&self) -> &'static str {
        self.0.place.topology.as_str()
    }

    #[getter]
    fn framework(&self) -> Option<&str> {
        self.0.place.framework.as_deref()
    }

    #[getter]
    fn devices(&self) -> Vec<String> {
        self.0.devices.clone()
    }

    #[getter]
    fn scheduler(&self) -> String {
        self.0.scheduler.to_string()
    }
}
