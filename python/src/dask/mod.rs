//! Turns a Dask graph into rows: `graph` reads it, `order` lines it up, `compile` makes each task a
//! `program` that many share and its own arguments, and `submit` streams them to the scheduler.

mod compile;
mod graph;
mod literals;
mod order;
mod program;
mod spec;
mod submit;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<program::Program>()?;
    module.add_function(wrap_pyfunction!(submit::submit_graph, module)?)?;
    module.add_function(wrap_pyfunction!(submit::order_graph, module)?)
}
