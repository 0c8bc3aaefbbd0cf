//! The bindings under `whimbrel.Client` and `whimbrel.Future`.
//!
//! What is done once for each task is done here. Whatever waits is an [`Operation`], so that the
//! blocking and the asynchronous API share one implementation.

mod command;
mod connection;
pub(crate) mod errors;
mod future;
mod gang;
mod gather;
mod job;
pub(crate) mod key;
mod operation;
mod options;
mod output;
mod query;
pub(crate) mod secret;
mod submit;
mod watcher;

use pyo3::prelude::*;

pub(crate) use self::{connection::Connection, future::Future, operation::Operation, options::Options};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Connection>()?;
    module.add_class::<Future>()?;
    module.add_class::<Operation>()?;
    module.add_class::<Options>()?;
    module.add_class::<job::JobHandle>()?;
    module.add_class::<command::Command>()?;
    module.add_class::<output::Inspector>()?;
    module.add_class::<output::OutputFeed>()?;
    module.add_class::<query::WorkerContact>()?;
    module.add_class::<submit::Native>()?;
    module.add_class::<watcher::Watcher>()?;
    module.add("MAX_GANG_SIZE", whimbrel_protocol::message::MAX_GANG_SIZE)?;
    module.add_function(wrap_pyfunction!(gang::submit_gang, module)?)?;
    module.add_function(wrap_pyfunction!(gather::ended, module)?)?;
    module.add_function(wrap_pyfunction!(job::find_causes, module)?)?;
    module.add_function(wrap_pyfunction!(operation::pause, module)?)?;
    module.add_function(wrap_pyfunction!(options::parse_duration, module)?)?;
    module.add_function(wrap_pyfunction!(options::parse_size, module)?)
}
