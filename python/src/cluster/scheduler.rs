//! A scheduler on this process's runtime.

use std::{path::PathBuf, sync::Arc, time::Duration};

use pyo3::{exceptions::PyValueError, prelude::*};
use whimbrel_cluster::{Error, LocalCluster};
use whimbrel_protocol::{Address, Secret};
use whimbrel_scheduler::{Config, Scheduler};

use super::{
    hosted::{Hosted, starting},
    local::ClusterHandle,
    observer::Observer,
    parse_listen_address,
    worker::WorkerPlan,
};
use crate::{client::Operation, credentials::Credentials};

#[pyclass(frozen, module = "whimbrel._core")]
#[derive(Clone)]
pub(super) struct SchedulerPlan {
    address: Address,
    credentials: Credentials,
    /// Where the dashboard may listen, in order of preference. With none there is no dashboard.
    dashboard_places: Vec<String>,
    dashboard_prefix: String,
    state_dir: Option<PathBuf>,
    scheduler_file: Option<PathBuf>,
    allowed_failures: Option<u32>,
    worker_timeout: Option<Duration>,
    idle_timeout: Option<Duration>,
    /// The program, and its folder of packages.
    interpreter: (Option<PathBuf>, Option<PathBuf>),
}

impl SchedulerPlan {
    fn config(&self, secret: &Secret, dashboard_address: Option<&String>) -> Config {
        let mut config = Config::new(self.address.clone(), secret.clone());
        config.dashboard_address = dashboard_address.cloned();
        config.dashboard_prefix = self.dashboard_prefix.clone();
        config.state_dir = self.state_dir.clone();
        config.scheduler_file = self.scheduler_file.clone();
        config.allowed_failures = self.allowed_failures.unwrap_or(config.allowed_failures);
        config.worker_timeout = self.worker_timeout.unwrap_or(config.worker_timeout);
        config.idle_timeout = self.idle_timeout;
        (config.python, config.package_folder) = self.interpreter.clone();
        config
    }

    async fn launch(self) -> Result<Running, Error> {
        let secret = self.credentials.load_secret()?;
        let mut places = self.dashboard_places.iter();
        let scheduler = loop {
            match Scheduler::start(self.config(&secret, places.next())).await {
                Err(whimbrel_scheduler::Error::Dashboard { .. }) if places.len() > 0 => {}
                started => break Arc::new(started?),
            }
        };
        let observer = Observer::new(scheduler.inproc_address().clone(), secret.clone());
        Ok(Running { scheduler, secret, observer })
    }
}

pub(super) fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    seconds
        .map(Duration::try_from_secs_f64)
        .transpose()
        .map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pymethods]
impl SchedulerPlan {
    #[new]
    #[pyo3(signature = (
        *, address, credentials, dashboard_places, state_dir, scheduler_file, allowed_failures,
        worker_timeout_s, idle_timeout_s, dashboard_prefix = String::new()
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    fn new(
        address: &str,
        credentials: &Credentials,
        dashboard_places: Vec<String>,
        state_dir: Option<PathBuf>,
        scheduler_file: Option<PathBuf>,
        allowed_failures: Option<u32>,
        worker_timeout_s: Option<f64>,
        idle_timeout_s: Option<f64>,
        dashboard_prefix: String,
    ) -> PyResult<Self> {
        Ok(Self {
            address: parse_listen_address(address)?,
            credentials: credentials.clone(),
            dashboard_places,
            dashboard_prefix,
            state_dir,
            scheduler_file,
            allowed_failures,
            worker_timeout: duration(worker_timeout_s)?,
            idle_timeout: duration(idle_timeout_s)?,
            interpreter: Python::attach(crate::executor::interpreter)?,
        })
    }

    fn start(&self) -> Operation {
        let plan = self.clone();
        starting(async move { Ok(SchedulerHandle(Hosted::new(plan.launch().await?))) })
    }

    fn start_cluster(&self, worker: &WorkerPlan, workers: usize, gpu_sharers: u32) -> Operation {
        let (plan, worker) = (self.clone(), worker.clone());
        starting(async move {
            let running = plan.launch().await?;
            let (scheduler, secret) = (Arc::clone(&running.scheduler), running.secret.clone());
            let own_secret = worker.credentials.load_secret()?;
            let cluster = LocalCluster::around(scheduler, secret, |builder| {
                worker.apply(builder, own_secret).gpu_sharers(gpu_sharers)
            });
            if let Err(error) = cluster.scale(workers).await {
                cluster.close().await;
                return Err(error);
            }
            Ok(ClusterHandle::new(cluster, running))
        })
    }
}

pub(super) struct Running {
    scheduler: Arc<Scheduler>,
    secret: Secret,
    pub(super) observer: Arc<Observer>,
}

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct SchedulerHandle(pub(super) Hosted<Running>);

#[pymethods]
impl SchedulerHandle {
    #[getter]
    fn address(&self) -> String {
        self.0.peek().scheduler.address().to_string()
    }

    /// The best address for a client in this process.
    #[getter]
    fn local_address(&self) -> String {
        self.0.get().map_or_else(|_| self.address(), |running| running.scheduler.local_address().to_string())
    }

    #[getter]
    fn dashboard_link(&self) -> Option<String> {
        self.0.peek().scheduler.dashboard_link().map(Into::into)
    }

    fn tasks(&self) -> PyResult<Operation> {
        Ok(self.0.get()?.observer.tasks())
    }

    fn workers(&self) -> PyResult<Operation> {
        Ok(self.0.get()?.observer.workers())
    }

    fn wait_for_workers(&self, count: u32) -> PyResult<Operation> {
        Ok(self.0.get()?.observer.wait_for_workers(count))
    }

    fn close(&self) -> Operation {
        self.0.closing(|running| async move { running.scheduler.close().await })
    }

    pub(super) fn closed(&self) -> PyResult<Operation> {
        Ok(Operation::new(self.0.get()?.scheduler.closed(), |py, ()| Ok(py.None())))
    }
}
