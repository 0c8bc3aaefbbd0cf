//! `whimbrel._core`, the extension module of the Python package.

mod client;
mod cluster;
mod codec;
mod collective;
mod comm;
mod coordination;
mod credentials;
mod dask;
mod executor;
mod gang;
mod graph;
mod runtime;

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    runtime::watch_forks()?;
    whimbrel_protocol::logbook::open(None);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    client::register(module)?;
    cluster::register(module)?;
    codec::register(module)?;
    collective::register(module)?;
    comm::register(module)?;
    coordination::register(module)?;
    credentials::register(module)?;
    dask::register(module)?;
    executor::register(module)?;
    gang::register(module)?;
    graph::register(module)?;
    // PyO3 lists every name as public, and nothing in this module is.
    module.delattr("__all__")
}
