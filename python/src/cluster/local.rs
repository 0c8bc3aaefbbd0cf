//! A local cluster on this process's runtime.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::{sync::oneshot, task::AbortHandle};
use whimbrel_cluster::LocalCluster;

use super::{
    fleet::Sizing,
    hosted::{Hosted, to_its_end},
    scheduler::{Running, SchedulerHandle},
    worker::WorkerHandle,
};
use crate::{client::Operation, runtime};

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct ClusterHandle {
    cluster: Hosted<LocalCluster>,
    scheduler: SchedulerHandle,
    /// Ends when the latest call of `scale` has.
    last_scale: Mutex<Option<oneshot::Receiver<()>>>,
    adapting: Mutex<Option<AbortHandle>>,
}

impl ClusterHandle {
    pub(super) fn new(cluster: LocalCluster, scheduler: Running) -> Self {
        let scheduler = SchedulerHandle(Hosted::new(scheduler));
        Self {
            cluster: Hosted::new(cluster),
            scheduler,
            last_scale: Mutex::default(),
            adapting: Mutex::default(),
        }
    }
}

#[pymethods]
impl ClusterHandle {
    #[getter]
    fn scheduler(&self) -> SchedulerHandle {
        SchedulerHandle(self.scheduler.0.clone())
    }

    fn workers(&self) -> PyResult<Vec<WorkerHandle>> {
        let observer = &self.scheduler.0.get()?.observer;
        let workers = self.cluster.get()?.workers();
        Ok(workers.into_iter().map(|worker| WorkerHandle::new(worker, Arc::clone(observer))).collect())
    }

    /// Calls take effect in their order, though the runtime may start them in another.
    fn scale(&self, count: usize) -> PyResult<Operation> {
        let cluster = Arc::clone(self.cluster.get()?);
        let (turn, ended) = oneshot::channel();
        let previous = self.last_scale.lock().replace(ended);
        Ok(to_its_end(async move {
            let _turn = turn;
            if let Some(previous) = previous {
                let _ = previous.await;
            }
            cluster.scale(count).await
        }))
    }

    /// Replaces the rule by which the size follows the work. With `None` it no longer does.
    fn adapt(&self, sizing: Option<&Sizing>, slots: u32) -> PyResult<()> {
        let cluster = Arc::clone(self.cluster.get()?);
        let next = sizing.map(|sizing| sizing.0.clone()).map(|sizing| {
            runtime::handle().spawn(async move { cluster.adapt(&sizing, slots).await }).abort_handle()
        });
        std::mem::replace(&mut *self.adapting.lock(), next).iter().for_each(AbortHandle::abort);
        Ok(())
    }

    fn close(&self) -> Operation {
        let _ = self.adapt(None, 0);
        self.cluster.closing(|cluster| async move { cluster.close().await })
    }

    fn closed(&self) -> PyResult<Operation> {
        self.scheduler.closed()
    }
}
