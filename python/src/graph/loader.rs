//! The loader, whose threads never take the interpreter lock.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use whimbrel_graph::{Array, Block, Epoch, Loader, LoaderOptions, Schedule};

use super::{
    Described, Unforked, View, copy_ids, described, fanout, raise, served::GraphSampler, view, wait,
};

#[pyclass(module = "whimbrel._core")]
pub(super) struct GraphLoader(Unforked<Loader>);

#[pymethods]
impl GraphLoader {
    #[new]
    #[expect(clippy::too_many_arguments)]
    fn new(
        sampler: &GraphSampler,
        seeds: &Bound<'_, PyAny>,
        fanouts: Vec<Option<u32>>,
        batch_size: usize,
        replace: bool,
        shuffle: bool,
        drop_last: bool,
        workers: usize,
        seed: u64,
        share: (usize, usize),
    ) -> PyResult<Self> {
        let options = LoaderOptions::default().batch_size(batch_size).replace(replace).shuffle(shuffle);
        let options = options.drop_last(drop_last).workers(workers).seed(seed).share(share.0, share.1);
        let (py, seeds, fanouts) =
            (seeds.py(), copy_ids(seeds)?, Vec::from_iter(fanouts.into_iter().map(fanout)));
        Ok(Self(Unforked::new(wait(py, Loader::new(sampler.sampler.get()?, &seeds, &fanouts, &options))?)))
    }

    fn batches(&self) -> PyResult<usize> {
        Ok(self.0.get()?.batches())
    }

    fn epoch(&mut self, py: Python<'_>) -> PyResult<GraphEpoch> {
        Ok(GraphEpoch(Unforked::new(self.0.get_mut()?.epoch().map_err(|error| raise(py, error))?)))
    }

    /// In place of `epoch`, for a caller that samples by itself.
    fn schedule(&mut self) -> PyResult<GraphSchedule> {
        Ok(GraphSchedule(self.0.get_mut()?.next_schedule()))
    }
}

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct GraphSchedule(Schedule);

#[pymethods]
impl GraphSchedule {
    /// Its seeds and its key.
    fn batch<'py>(&self, py: Python<'py>, index: usize) -> PyResult<(View<'py>, u64)> {
        let (seeds, key) = self.0.batch(index);
        Ok((view(py, seeds.to_vec())?, key))
    }
}

#[pyclass(module = "whimbrel._core")]
pub(super) struct GraphEpoch(Unforked<Epoch>);

type Data<'py> = BTreeMap<String, Described<'py>>;
/// The counts of source and destination nodes, the edge index, the edge ids and the edge data.
type RawBlock<'py> = (usize, usize, View<'py>, View<'py>, Data<'py>);

#[pymethods]
impl GraphEpoch {
    /// A batch's nodes, blocks and node data, or `None` after the last.
    fn next<'py>(&mut self, py: Python<'py>) -> PyResult<Option<(View<'py>, Vec<RawBlock<'py>>, Data<'py>)>> {
        let Some(batch) = wait(py, self.0.get_mut()?.next())? else { return Ok(None) };
        let block = |block: Block| {
            let (edge_index, edge_ids) = (view(py, block.edge_index)?, view(py, block.edge_ids)?);
            Ok((block.src_count, block.dst_count, edge_index, edge_ids, data(py, block.edge_data)?))
        };
        let blocks = batch.blocks.into_iter().map(block).collect::<PyResult<_>>()?;
        Ok(Some((view(py, batch.nodes)?, blocks, data(py, batch.node_data)?)))
    }
}

fn data(py: Python<'_>, arrays: BTreeMap<String, Array>) -> PyResult<Data<'_>> {
    arrays.into_iter().map(|(name, array)| Ok((name, described(py, array)?))).collect()
}
