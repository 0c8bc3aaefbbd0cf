//! The bindings under `whimbrel.LocalCluster`, `Scheduler` and `Worker`, and the `whimbrel` command.
//!
//! A plan holds checked arguments. Starting it gives a handle to what then runs on the runtime.

mod advisor;
mod fleet;
mod hosted;
mod local;
mod observer;
mod scheduler;
mod tracked;
mod worker;

use std::{ffi::OsString, fmt::Display, path::PathBuf};

use pyo3::{exceptions::PyValueError, prelude::*};
use whimbrel_protocol::Address;

pub(crate) use self::hosted::Hosted;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<advisor::Advisor>()?;
    module.add_class::<fleet::FleetHandle>()?;
    module.add_class::<fleet::RemoteScheduler>()?;
    module.add_class::<fleet::Sizing>()?;
    module.add_function(wrap_pyfunction!(fleet::interface_host, module)?)?;
    module.add_class::<local::ClusterHandle>()?;
    module.add_class::<scheduler::SchedulerHandle>()?;
    module.add_class::<scheduler::SchedulerPlan>()?;
    module.add_class::<worker::WorkerHandle>()?;
    module.add_class::<worker::WorkerPlan>()?;
    module.add_function(wrap_pyfunction!(available_memory_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(available_slots, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_function(wrap_pyfunction!(show_logs, module)?)
}

#[pyfunction]
fn available_slots() -> u32 {
    whimbrel_worker::available_slots()
}

#[pyfunction]
fn available_memory_bytes() -> u64 {
    whimbrel_worker::available_memory_bytes()
}

/// Runs the `whimbrel` command to its end, and gives its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>, python: PathBuf) -> u8 {
    let status = py.detach(|| whimbrel_cli::run(arguments, Some(python)));
    // An `ExitCode` can be compared, but not read.
    (0..=u8::MAX).find(|&number| status == number.into()).unwrap_or(1)
}

/// Sends the logs of this process's schedulers and workers to standard error, from now on.
#[pyfunction]
fn show_logs(verbose: bool) {
    whimbrel_protocol::logbook::open(Some(if verbose { "debug" } else { "info" }));
}

/// The cause, then the hint if there is one.
fn explain(cause: impl Display, hint: Option<impl Display>) -> String {
    hint.map_or_else(|| cause.to_string(), |hint| format!("{cause}\nhint: {hint}"))
}

fn parse_address(text: &str) -> PyResult<Address> {
    text.parse()
        .map_err(|error: whimbrel_protocol::Error| PyValueError::new_err(explain(&error, error.hint())))
}

/// Like [`parse_address`], but chooses a name where the scheme needs one and has none.
pub(crate) fn parse_listen_address(text: &str) -> PyResult<Address> {
    match text {
        "inproc://" => Ok(Address::fresh_inproc()),
        "unix://" => Ok(Address::fresh_unix()),
        _ => parse_address(text),
    }
}
