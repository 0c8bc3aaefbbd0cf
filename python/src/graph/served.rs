//! Serves a graph, and reads one that is served.

use std::path::PathBuf;

use pyo3::{exceptions::PyValueError, prelude::*};
use whimbrel_graph::{Sampler, Served, serve_raw};
use whimbrel_protocol::frame;

use super::{Described, Unforked, View, copy_ids, described, fanout, folder::GraphBook, view, wait};
use crate::{client::Connection, runtime};

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct GraphSampler {
    pub(super) sampler: Unforked<Sampler>,
    /// Only for the client that serves the graph.
    served: Option<Unforked<Served>>,
}

#[pymethods]
impl GraphSampler {
    #[staticmethod]
    fn serve(
        py: Python<'_>,
        connection: &Connection,
        folder: PathBuf,
        shared_memory: bool,
    ) -> PyResult<Self> {
        let served = wait(py, serve_raw(connection.raw(), &folder, shared_memory))?;
        Ok(Self { sampler: Unforked::new(served.sampler().clone()), served: Some(Unforked::new(served)) })
    }

    #[staticmethod]
    fn attach(connection: &Connection, mut ticket: &[u8]) -> PyResult<Self> {
        let ticket =
            frame::read_blocking(&mut ticket).map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Self { sampler: Unforked::new(Sampler::attach_raw(connection.raw(), ticket)), served: None })
    }

    fn ticket(&self) -> PyResult<Vec<u8>> {
        let mut bytes = Vec::new();
        frame::encode(self.sampler.get()?.ticket(), &mut bytes)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(bytes)
    }

    fn workers(&self) -> PyResult<Vec<String>> {
        let workers = self.served.as_ref().map(|served| served.get().map(Served::workers)).transpose()?;
        Ok(workers.iter().flatten().map(ToString::to_string).collect())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.served.as_ref().map_or(Ok(()), |served| runtime::block_on(py, served.get()?.close()))
    }

    fn book(&self, py: Python<'_>) -> PyResult<GraphBook> {
        wait(py, self.sampler.get()?.book()).map(GraphBook)
    }

    fn sample_neighbors<'py>(
        &self,
        nodes: &Bound<'py, PyAny>,
        count: Option<u32>,
        replace: bool,
        seed: u64,
    ) -> PyResult<(View<'py>, View<'py>)> {
        let (py, nodes) = (nodes.py(), copy_ids(nodes)?);
        let (src, dst) =
            wait(py, self.sampler.get()?.sample_neighbors(&nodes, fanout(count), replace, seed))?;
        Ok((view(py, src)?, view(py, dst)?))
    }

    fn node_data<'py>(&self, name: &str, nodes: &Bound<'py, PyAny>) -> PyResult<Described<'py>> {
        let (py, nodes) = (nodes.py(), copy_ids(nodes)?);
        described(py, wait(py, self.sampler.get()?.node_data(name, &nodes))?)
    }
}
