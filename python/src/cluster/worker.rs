//! A worker daemon on this process's runtime.

use std::{path::PathBuf, sync::Arc, time::Duration};

use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
};
use whimbrel_cluster::Error;
use whimbrel_protocol::{Blob, SchedulerFile, Secret, TaskId};
use whimbrel_worker::{Builder, Worker, parse_memory_limit};

use super::{
    explain,
    hosted::{Hosted, raise, starting, to_its_end},
    observer::Observer,
    parse_address, parse_listen_address,
    scheduler::duration,
    tracked::Tracked,
};
use crate::{client::Operation, codec, credentials::Credentials, executor};

/// What the workers of one cluster have in common.
#[pyclass(frozen, module = "whimbrel._core")]
#[derive(Clone)]
pub(super) struct WorkerPlan {
    launcher: Arc<Tracked>,
    pub(super) credentials: Credentials,
    #[pyo3(get)]
    slots: u32,
    #[pyo3(get)]
    memory_limit_bytes: Option<u64>,
    resources: Vec<(String, f64)>,
    local_directory: Option<PathBuf>,
    death_timeout: Option<Duration>,
    environment: Vec<(String, String)>,
}

impl WorkerPlan {
    pub(super) fn apply(self, builder: Builder, secret: Secret) -> Builder {
        let builder = builder.secret(secret);
        let builder = builder.registry(whimbrel_cli::builtins());
        let mut builder =
            builder.python(self.launcher).slots(self.slots).memory_limit(self.memory_limit_bytes);
        for (name, amount) in self.resources {
            builder = builder.resource(name, amount);
        }
        for (name, value) in self.environment {
            builder = builder.environment(name, value);
        }
        if let Some(folder) = self.local_directory {
            builder = builder.local_directory(folder);
        }
        if self.death_timeout.is_some() {
            builder = builder.death_timeout(self.death_timeout);
        }
        builder
    }
}

#[pymethods]
impl WorkerPlan {
    #[new]
    #[pyo3(signature = (
        *, processes, credentials, slots, memory_limit, resources, local_directory, death_timeout_s, environment
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    fn new(
        py: Python<'_>,
        processes: bool,
        credentials: &Credentials,
        slots: u32,
        memory_limit: &str,
        resources: Vec<(String, f64)>,
        local_directory: Option<PathBuf>,
        death_timeout_s: Option<f64>,
        environment: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let memory_limit_bytes = parse_memory_limit(memory_limit, slots)
            .map_err(|error| PyValueError::new_err(explain(&error, error.hint())))?;
        let (launcher, death_timeout) = (executor::launcher(py, processes)?, duration(death_timeout_s)?);
        Ok(Self {
            launcher: Arc::new(Tracked::new(launcher)),
            credentials: credentials.clone(),
            slots,
            memory_limit_bytes,
            resources,
            local_directory,
            death_timeout,
            environment,
        })
    }

    /// Whether the worker of this id was started from this plan.
    fn serves(&self, worker: &str) -> bool {
        self.launcher.serves(worker)
    }

    /// Starts one worker by itself, for the scheduler at that address or else in that file. `place` is the
    /// scheme, host and port to listen at, as far as they are chosen.
    #[pyo3(signature = (*, scheduler, scheduler_file, name, listen_address, place, contact_address))]
    fn start(
        &self,
        scheduler: Option<&str>,
        scheduler_file: Option<PathBuf>,
        name: Option<String>,
        listen_address: Option<&str>,
        place: (Option<String>, Option<String>, Option<u16>),
        contact_address: Option<&str>,
    ) -> PyResult<Operation> {
        let scheduler = scheduler.map(parse_address).transpose()?;
        let listen_address = listen_address.map(parse_listen_address).transpose()?;
        let contact_address = contact_address.map(parse_address).transpose()?;
        let plan = self.clone();
        Ok(starting(async move {
            let (secret, file) = (plan.credentials.load_secret()?, scheduler_file.unwrap_or_default());
            let builder =
                scheduler.as_ref().map_or_else(|| Worker::builder_from_file(&file), Worker::builder);
            let mut builder = plan.apply(builder, secret.clone());
            builder = place.0.into_iter().fold(builder, Builder::protocol);
            builder = place.1.into_iter().fold(builder, Builder::host);
            builder = place.2.into_iter().fold(builder, Builder::port);
            if let Some(name) = name {
                builder = builder.name(name);
            }
            if let Some(address) = listen_address {
                builder = builder.listen_address(address);
            }
            if let Some(address) = contact_address {
                builder = builder.contact_address(address);
            }
            let worker = builder.start().await?;
            let scheduler = match scheduler {
                Some(address) => address,
                // A scheduler removes its file as it ends.
                None => SchedulerFile::read(&file)?.ok_or(Error::Closed)?,
            };
            Ok(WorkerHandle::new(worker, Observer::new(scheduler, secret)))
        }))
    }
}

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct WorkerHandle {
    worker: Hosted<Worker>,
    observer: Hosted<Observer>,
}

impl WorkerHandle {
    pub(super) fn new(worker: Worker, observer: Arc<Observer>) -> Self {
        Self { worker: Hosted::new(worker), observer: Hosted::new(observer) }
    }
}

#[pymethods]
impl WorkerHandle {
    #[getter]
    fn address(&self) -> String {
        self.worker.peek().address().to_string()
    }

    #[getter]
    fn name(&self) -> &str {
        self.worker.peek().name()
    }

    #[getter]
    fn slots(&self) -> u32 {
        self.worker.peek().spec().slots
    }

    #[getter]
    fn memory_limit_bytes(&self) -> Option<u64> {
        self.worker.peek().spec().memory_limit_bytes
    }

    #[getter]
    fn local_directory(&self) -> &str {
        &self.worker.peek().spec().local_directory
    }

    /// Every task that its scheduler knows.
    fn tasks(&self) -> PyResult<Operation> {
        Ok(self.observer.get()?.tasks())
    }

    /// The ids of the tasks whose results it holds.
    fn stored(&self) -> PyResult<Vec<u64>> {
        Ok(self.worker.get()?.stored().into_iter().map(|task| task.0).collect())
    }

    /// A copy of the result in a tuple of one, or `None` if it is not here.
    fn get(&self, task: u64) -> PyResult<Operation> {
        let worker = Arc::clone(self.worker.get()?);
        Ok(Operation::new(async move { worker.get(TaskId(task)).await }, |py, found| match found {
            Some(Ok(bytes)) => (codec::decode_value(py, &bytes)?,).into_py_any(py),
            Some(Err(failure)) => Err(PyRuntimeError::new_err(failure.message.clone())),
            None => Ok(py.None()),
        }))
    }

    /// The value of a call in its executor, which is not to raise.
    fn call(&self, payload: &[u8]) -> PyResult<Operation> {
        let (worker, payload) = (Arc::clone(self.worker.get()?), Blob::from(payload));
        Ok(Operation::new(async move { worker.call(payload).await }, |py, outcome| {
            let bytes = outcome.map_err(|failure| PyRuntimeError::new_err(failure.message.clone()))?;
            codec::decode_value(py, &bytes)?.into_py_any(py)
        }))
    }

    fn leave(&self) -> PyResult<Operation> {
        let worker = Arc::clone(self.worker.get()?);
        Ok(to_its_end(async move { Ok(worker.leave().await?) }))
    }

    fn close(&self) -> Operation {
        self.worker.closing(|worker| async move { worker.close().await })
    }

    fn closed(&self) -> PyResult<Operation> {
        let worker = Arc::clone(self.worker.get()?);
        Ok(Operation::new(async move { worker.closed().await }, |py, outcome| {
            outcome.map(|()| py.None()).map_err(|error| raise(Error::Worker(error)))
        }))
    }
}
