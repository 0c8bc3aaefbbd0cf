//! Asks a scheduler for its state, as any client may, and gives the answers as plain Python data.

use std::sync::Arc;

use pyo3::{IntoPyObjectExt, exceptions::PyConnectionError, prelude::*, types::PyDict};
use tokio::sync::OnceCell;
use whimbrel_client::raw::{Core, Settings};
use whimbrel_protocol::{
    Address, Secret,
    message::{Reply, Request, Selection, TaskInfo, WorkerInfo, WorkerStatus},
};

use crate::client::{Operation, key::from_key};

/// A client that holds nothing, and connects when it is first asked.
pub(super) struct Observer {
    scheduler: Address,
    secret: Secret,
    core: OnceCell<Core>,
}

impl Observer {
    pub(super) fn new(scheduler: Address, secret: Secret) -> Arc<Self> {
        Arc::new(Self { scheduler, secret, core: OnceCell::new() })
    }

    pub(super) fn tasks(self: &Arc<Self>) -> Operation {
        self.ask(Request::Tasks(Selection::All), describe)
    }

    pub(super) fn workers(self: &Arc<Self>) -> Operation {
        self.ask(Request::Workers { at_least: 0 }, describe)
    }

    pub(super) fn wait_for_workers(self: &Arc<Self>, at_least: u32) -> Operation {
        self.ask(Request::Workers { at_least }, |py, _| Ok(py.None()))
    }

    fn ask(
        self: &Arc<Self>,
        request: Request,
        convert: fn(Python<'_>, Reply) -> PyResult<Py<PyAny>>,
    ) -> Operation {
        let this = Arc::clone(self);
        let reply = async move {
            let connect = || Core::connect(this.scheduler.clone(), this.secret.clone(), Settings::default());
            this.core.get_or_try_init(connect).await?.request(request).await
        };
        Operation::new(reply, move |py, reply| {
            convert(py, reply.map_err(|error| PyConnectionError::new_err(error.to_string()))?)
        })
    }
}

fn describe(py: Python<'_>, reply: Reply) -> PyResult<Py<PyAny>> {
    let records: PyResult<Vec<_>> = match reply {
        Reply::Tasks(tasks) => tasks.into_iter().map(|info| task(py, info)).collect(),
        Reply::Workers(workers) => workers.into_iter().map(|info| worker(py, info)).collect(),
        _ => Err(PyConnectionError::new_err("the scheduler answered a different question")),
    };
    records?.into_py_any(py)
}

/// The fields of a `TaskState`.
fn task(py: Python<'_>, info: TaskInfo) -> PyResult<Bound<'_, PyDict>> {
    let inputs = info.inputs.iter().map(|key| from_key(py, key)).collect::<PyResult<Vec<_>>>()?;
    let fields = PyDict::new(py);
    fields.set_item("key", from_key(py, &info.key)?)?;
    fields.set_item("state", info.status.as_str())?;
    fields.set_item("function", info.function)?;
    fields.set_item("dependencies", inputs)?;
    fields.set_item("workers", info.workers)?;
    fields.set_item("nbytes", info.size_bytes)?;
    fields.set_item("error", info.error)?;
    fields.set_item("_id", info.id.0)?;
    Ok(fields)
}

/// The fields of a `WorkerState`.
fn worker(py: Python<'_>, info: WorkerInfo) -> PyResult<Bound<'_, PyDict>> {
    let status = match info.status {
        WorkerStatus::Running => "running",
        WorkerStatus::Away => "away",
        WorkerStatus::Retiring => "closing_gracefully",
    };
    let fields = PyDict::new(py);
    fields.set_item("address", info.spec.contact.address.to_string())?;
    fields.set_item("name", info.spec.name)?;
    fields.set_item("status", status)?;
    fields.set_item("nthreads", info.spec.slots)?;
    fields.set_item("memory_limit", info.spec.memory_limit_bytes)?;
    fields.set_item("resources", pyo3::types::IntoPyDict::into_py_dict(info.spec.resources, py)?)?;
    fields.set_item("local_directory", info.spec.local_directory)?;
    fields.set_item("nbytes", info.replica_bytes)?;
    Ok(fields)
}
