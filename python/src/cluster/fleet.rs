//! The groups of workers under `SSHCluster` and `SLURMCluster`, and the size that a cluster is to have.

use std::{path::PathBuf, sync::Arc, time::Duration};

use pyo3::{IntoPyObjectExt, exceptions::PyRuntimeError, prelude::*};
use tokio_util::sync::{CancellationToken, DropGuard};
use whimbrel_client::raw::Core;
use whimbrel_cluster::managed::{self, Fleet, Login, Provider, Session, Slurm, Ssh};
use whimbrel_protocol::message::Request;

use super::{hosted::Hosted, scheduler::duration};
use crate::{
    client::{Connection, Operation},
    runtime,
};

/// How long closing waits for a scheduler that does not answer.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(3);

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct Sizing(pub(super) managed::Sizing);

#[pymethods]
impl Sizing {
    #[staticmethod]
    fn fixed(count: usize) -> Self {
        Self(managed::Sizing::fixed(count))
    }

    #[staticmethod]
    fn between(
        minimum: usize,
        maximum: usize,
        interval_s: f64,
        patience_s: f64,
        target_s: f64,
    ) -> PyResult<Self> {
        let time = |seconds| duration(Some(seconds)).map(Option::unwrap_or_default);
        let (interval, patience, target_duration) = (time(interval_s)?, time(patience_s)?, time(target_s)?);
        Ok(Self(managed::Sizing {
            interval,
            patience,
            target_duration,
            ..managed::Sizing::between(minimum, maximum)
        }))
    }
}

/// A host, the arguments for `ssh`, and the interpreter there.
type LoginFields = (String, Vec<String>, String);

fn login((host, options, python): LoginFields) -> Login {
    Login { host, options, python }
}

struct Head {
    address: String,
    stop: CancellationToken,
    ended: CancellationToken,
    _stop_on_drop: DropGuard,
}

/// A scheduler on another host. It ends with the last reference to it.
#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct RemoteScheduler(Hosted<Head>);

#[pymethods]
impl RemoteScheduler {
    #[staticmethod]
    fn start(at: LoginFields, arguments: Vec<String>, reached_from: Option<String>) -> Operation {
        let starting = async move {
            let (session, address) =
                Session::scheduler(&login(at), &arguments, reached_from.as_deref()).await?;
            let (stop, ended) = (CancellationToken::new(), CancellationToken::new());
            let (running, end) = (session.run(stop.clone()), ended.clone().drop_guard());
            tokio::spawn(async move { drop((running.await, end)) });
            Ok(Head { address, _stop_on_drop: stop.clone().drop_guard(), stop, ended })
        };
        Operation::new(starting, |py, head: Result<Head, String>| {
            Self(Hosted::new(head.map_err(PyRuntimeError::new_err)?)).into_py_any(py)
        })
    }

    #[getter]
    fn address(&self) -> String {
        self.0.peek().address.clone()
    }

    fn close(&self) -> Operation {
        self.0.closing(|head| async move { head.close().await })
    }
}

impl Head {
    async fn close(&self) {
        self.stop.cancel();
        self.ended.cancelled().await;
    }
}

struct Running {
    fleet: Fleet,
    scheduler: Core,
    head: Option<Arc<Head>>,
}

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct FleetHandle(Hosted<Running>);

impl FleetHandle {
    fn start(
        connection: &Connection,
        name: String,
        provider: impl Provider,
        head: Option<Arc<Head>>,
    ) -> Self {
        let (scheduler, runtime) = (connection.raw().clone(), runtime::handle());
        let _entered = runtime.enter();
        Self(Hosted::new(Running { fleet: Fleet::start(name, scheduler.clone(), provider), scheduler, head }))
    }

    fn when<T>(
        &self,
        condition: impl Fn(&managed::Status) -> bool + Send + Sync + 'static,
        value: impl FnOnce(managed::Status) -> T + Send + 'static,
    ) -> PyResult<Operation>
    where
        T: for<'py> IntoPyObject<'py>,
    {
        let running = Arc::clone(self.0.get()?);
        let status = async move { running.fleet.status_when(condition).await };
        Ok(Operation::new(status, |py, status| value(status).into_py_any(py)))
    }
}

#[pymethods]
impl FleetHandle {
    #[staticmethod]
    fn slurm(connection: &Connection, name: String, script: String, slots: u64, log: PathBuf) -> Self {
        Self::start(connection, name, Slurm::new(script, slots, log), None)
    }

    #[staticmethod]
    fn ssh(
        connection: &Connection,
        name: String,
        scheduler: &RemoteScheduler,
        logins: Vec<LoginFields>,
        arguments: Vec<String>,
    ) -> PyResult<Self> {
        let provider = Ssh::new(logins.into_iter().map(login).collect(), arguments);
        Ok(Self::start(connection, name, provider, Some(Arc::clone(scheduler.0.get()?))))
    }

    fn resize(&self, sizing: &Sizing) -> PyResult<()> {
        self.0.get()?.fleet.resize(sizing.0.clone());
        Ok(())
    }

    fn groups(&self) -> PyResult<Vec<(String, bool)>> {
        Ok(self.0.get()?.fleet.status().groups)
    }

    fn problems(&self) -> PyResult<Vec<String>> {
        Ok(self.0.get()?.fleet.status().problems.into())
    }

    /// The count of problems, and those after the first `seen`. There are none once the fleet has ended.
    fn problems_after(&self, seen: usize) -> PyResult<Operation> {
        self.when(
            move |status| status.problem_count > seen,
            move |status| {
                let old = status.problems.len().saturating_sub(status.problem_count.saturating_sub(seen));
                (status.problem_count, Vec::from_iter(status.problems.into_iter().skip(old)))
            },
        )
    }

    /// Ends when that many groups have joined, or with the first problem.
    fn joined(&self, count: usize) -> PyResult<Operation> {
        let enough =
            move |status: &managed::Status| status.groups.iter().filter(|group| group.1).count() >= count;
        self.when(
            move |status| status.problem_count > 0 || enough(status),
            |mut status| {
                status.problems.pop_front().or(status.has_ended.then(|| "the scheduler ended".into()))
            },
        )
    }

    /// Ends the scheduler first, or it would take the workers' end for a fault.
    fn close(&self) -> Operation {
        self.0.closing(|running| async move {
            let _ =
                tokio::time::timeout(SHUTDOWN_PATIENCE, running.scheduler.request(Request::Shutdown)).await;
            running.fleet.close().await;
            if let Some(head) = &running.head {
                head.close().await;
            }
            running.scheduler.close().await;
        })
    }

    fn closed(&self) -> PyResult<Operation> {
        self.when(|_| false, |_| None::<bool>)
    }
}

/// The IPv4 address of a network interface, or else its first.
#[pyfunction]
pub(super) fn interface_host(name: &str) -> PyResult<String> {
    whimbrel_worker::interface_host(name)
        .map_err(|error| pyo3::exceptions::PyValueError::new_err(error.to_string()))
}
