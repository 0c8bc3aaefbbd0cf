//! Writes and opens partition folders.

use std::{
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use pyo3::prelude::*;
use whimbrel_graph::{Book, Graph, Part, PartitionOptions, Rows, partition_with_progress};

use super::{View, as_ids, raise, view};
use crate::codec::Lent;

/// Its name, bytes, type and shape.
type Table<Bytes> = (String, Bytes, String, Vec<u64>);

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct GraphInput {
    src: Lent,
    dst: Lent,
    nodes: Option<Lent>,
    node_count: Option<usize>,
    node_data: Vec<Table<Lent>>,
    edge_data: Vec<Table<Lent>>,
}

impl GraphInput {
    fn graph(&self, py: Python<'_>) -> PyResult<Graph<'_>> {
        let mut graph = Graph::new(as_ids(&self.src)?, as_ids(&self.dst)?);
        if let Some(nodes) = &self.nodes {
            graph = graph.nodes(as_ids(nodes)?);
        }
        if let Some(count) = self.node_count {
            graph = graph.node_count(count);
        }
        for (name, bytes, dtype, shape) in &self.node_data {
            graph =
                graph.node_data(name, Rows::from_bytes(&**bytes, dtype, shape).map_err(|e| raise(py, e))?);
        }
        for (name, bytes, dtype, shape) in &self.edge_data {
            graph =
                graph.edge_data(name, Rows::from_bytes(&**bytes, dtype, shape).map_err(|e| raise(py, e))?);
        }
        Ok(graph)
    }
}

#[pymethods]
impl GraphInput {
    #[new]
    fn new(
        src: &Bound<'_, PyAny>,
        dst: &Bound<'_, PyAny>,
        nodes: Option<&Bound<'_, PyAny>>,
        node_count: Option<usize>,
        node_data: Vec<Table<Bound<'_, PyAny>>>,
        edge_data: Vec<Table<Bound<'_, PyAny>>>,
    ) -> PyResult<Self> {
        let lend = |(name, bytes, dtype, shape)| PyResult::Ok((name, Lent::of(&bytes)?, dtype, shape));
        Ok(Self {
            src: Lent::of(src)?,
            dst: Lent::of(dst)?,
            nodes: nodes.map(Lent::of).transpose()?,
            node_count,
            node_data: node_data.into_iter().map(lend).collect::<PyResult<_>>()?,
            edge_data: edge_data.into_iter().map(lend).collect::<PyResult<_>>()?,
        })
    }

    /// The number of nodes.
    fn check(&self, py: Python<'_>) -> PyResult<usize> {
        let graph = self.graph(py)?;
        py.detach(|| graph.check()).map_err(|error| raise(py, error))
    }

    #[expect(clippy::too_many_arguments)]
    fn partition(
        &self,
        py: Python<'_>,
        folder: PathBuf,
        parts: usize,
        halo: u32,
        method: &str,
        seed: u64,
        overwrite: bool,
    ) -> PyResult<GraphBook> {
        let (graph, method) = (self.graph(py)?, method.parse().map_err(|error| raise(py, error))?);
        let options = PartitionOptions::new(parts).halo(halo).method(method).seed(seed).overwrite(overwrite);
        let mut interrupt = None;
        let heed_signals = |_| {
            interrupt = Python::attach(|py| py.check_signals().err());
            if interrupt.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let book = py.detach(|| partition_with_progress(&graph, folder, &options, heed_signals));
        book.map(GraphBook).map_err(|error| interrupt.unwrap_or_else(|| raise(py, error)))
    }
}

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct GraphBook(pub(super) Book);

#[pymethods]
impl GraphBook {
    /// The ids in ascending order, the part of each as `int32`, the number of parts, and the edge cut.
    fn contents<'py>(&self, py: Python<'py>) -> PyResult<(View<'py>, View<'py>, usize, u64)> {
        let (ids, owners): (Vec<_>, Vec<_>) =
            py.detach(|| self.0.owners().map(|(id, part)| (id, part as i32)).unzip());
        Ok((view(py, ids)?, view(py, owners)?, self.0.parts(), self.0.edge_cut()))
    }
}

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct GraphPart(Part);

#[pymethods]
impl GraphPart {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf, part: usize) -> PyResult<Self> {
        py.detach(|| whimbrel_graph::load(folder, part)).map(Self).map_err(|error| raise(py, error))
    }

    fn book(&self) -> GraphBook {
        GraphBook(self.0.book().clone())
    }

    fn nodes<'py>(&self, py: Python<'py>) -> PyResult<View<'py>> {
        view(py, self.0.nodes().to_vec())
    }

    fn halo_nodes<'py>(&self, py: Python<'py>) -> PyResult<View<'py>> {
        view(py, self.0.halo_nodes().map_err(|error| raise(py, error))?)
    }

    fn edges<'py>(&self, py: Python<'py>) -> PyResult<(View<'py>, View<'py>)> {
        let (src, dst) = py.detach(|| self.0.edges()).map_err(|error| raise(py, error))?;
        Ok((view(py, src)?, view(py, dst)?))
    }

    fn edge_ids<'py>(&self, py: Python<'py>) -> PyResult<View<'py>> {
        view(py, self.0.edge_ids().to_vec())
    }

    fn own_edges(&self) -> usize {
        self.0.own_edges()
    }

    fn node_files(&self) -> Vec<(&str, &Path)> {
        self.0.node_files().collect()
    }

    fn edge_files(&self) -> Vec<(&str, &Path)> {
        self.0.edge_files().collect()
    }
}
