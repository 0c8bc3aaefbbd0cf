//! The scheduler's replies, as plain Python data.

use pyo3::{IntoPyObjectExt, prelude::*, types::PyDict};
use whimbrel_client::raw::Core;
use whimbrel_protocol::message::{Contact, Reply, Request, TaskInfo, WorkerInfo, WorkerStatus};

use super::{Operation, errors, key::from_key};

/// How to reach one worker.
#[pyclass(frozen, name = "Contact", module = "whimbrel._core")]
pub(super) struct WorkerContact(pub(super) Contact);

/// Sends `request` at once.
pub(super) fn ask(core: &Core, request: Request) -> Operation {
    Operation::new(core.request(request), |py, reply| {
        match reply.map_err(|error| errors::raise(py, error))? {
            Reply::Text(text) => text.into_py_any(py),
            Reply::Workers(workers) => workers
                .into_iter()
                .map(|info| worker(py, info))
                .collect::<PyResult<Vec<_>>>()?
                .into_py_any(py),
            Reply::Tasks(tasks) => {
                tasks.into_iter().map(|info| task(py, info)).collect::<PyResult<Vec<_>>>()?.into_py_any(py)
            }
            _ => Ok(py.None()),
        }
    })
}

fn worker(py: Python<'_>, info: WorkerInfo) -> PyResult<Bound<'_, PyDict>> {
    let WorkerInfo { spec, usage, .. } = info;
    let status = match info.status {
        WorkerStatus::Running => "running",
        WorkerStatus::Away => "away",
        WorkerStatus::Retiring => "closing_gracefully",
    };
    let fields = PyDict::new(py);
    fields.set_item("address", spec.contact.address.to_string())?;
    fields.set_item("contact", WorkerContact(spec.contact))?;
    fields.set_item("name", spec.name)?;
    fields.set_item("hostname", spec.hostname)?;
    fields.set_item("pid", spec.pid)?;
    fields.set_item("slots", spec.slots)?;
    fields.set_item("memory_limit_bytes", spec.memory_limit_bytes)?;
    fields.set_item("resources", spec.resources)?;
    fields.set_item("runs_python", spec.runs_python)?;
    fields.set_item("local_directory", spec.local_directory)?;
    fields.set_item("status", status)?;
    fields.set_item("versions", info.versions)?;
    fields.set_item("attempts", info.attempts)?;
    fields.set_item("replicas", info.replicas)?;
    fields.set_item("replica_bytes", info.replica_bytes)?;
    fields.set_item("finished", info.finished)?;
    fields.set_item("silent_for", info.silent_for.as_secs_f64())?;
    fields.set_item("stored_bytes", usage.stored_bytes)?;
    fields.set_item("spilled_bytes", usage.spilled_bytes)?;
    fields.set_item("total_spilled_bytes", usage.total_spilled_bytes)?;
    fields.set_item("executor_bytes", usage.executor_bytes)?;
    fields.set_item("executor_pid", usage.executor_pid)?;
    fields.set_item("cpu_percent", usage.cpu_percent)?;
    Ok(fields)
}

fn task(py: Python<'_>, info: TaskInfo) -> PyResult<Bound<'_, PyDict>> {
    let fields = PyDict::new(py);
    fields.set_item("key", from_key(py, &info.key)?)?;
    fields.set_item("function", info.function)?;
    fields.set_item("status", info.status.as_str())?;
    fields.set_item("workers", info.workers)?;
    fields.set_item("size_bytes", info.size_bytes)?;
    fields
        .set_item("inputs", info.inputs.iter().map(|key| from_key(py, key)).collect::<PyResult<Vec<_>>>()?)?;
    fields
        .set_item("inputs", info.inputs.iter().map(|key| from_key(py, key)).collect::<PyResult<Vec<_>>>()?)?;
    Ok(fields)
}
