//! A scheduler and a changing number of workers, on the runtime of the calling process.

use std::{convert::Infallible, sync::Arc};

use futures::future::join_all;
use parking_lot::Mutex;
use whimbrel_client::Client;
use whimbrel_protocol::{Address, Secret};
use whimbrel_scheduler::Scheduler;
use whimbrel_worker::{Registry, Worker};

use crate::{
    Builder, Error,
    managed::{Advisor, Sizing},
};

/// A whole cluster in this process. It ends when it is closed or dropped.
///
/// Its own workers and clients reach the scheduler without a socket, except on `tls://` and `ucx://`.
/// Others can join at
/// [`LocalCluster::address`].
pub struct LocalCluster {
    scheduler: Arc<Scheduler>,
    secret: Secret,
    template: whimbrel_worker::Builder,
    /// In the order of their start, those that are leaving included. `None` once closed.
    workers: Mutex<Option<Vec<Worker>>>,
    /// How many workers were ever started. Holding it is the right to scale.
    started: tokio::sync::Mutex<usize>,
}

impl LocalCluster {
    /// Starts one worker that runs these tasks on every CPU that the process may use.
    pub async fn start(registry: Registry) -> Result<Self, Error> {
        Self::builder(registry).start().await
    }

    /// Describes a cluster whose workers run these tasks.
    pub fn builder(registry: Registry) -> Builder {
        Builder::new(registry)
    }

    /// A cluster of a running scheduler, with no workers yet.
    #[doc(hidden)]
    pub fn around(
        scheduler: Arc<Scheduler>,
        secret: Secret,
        adjust: impl FnOnce(whimbrel_worker::Builder) -> whimbrel_worker::Builder,
    ) -> Self {
        let template = Worker::builder(scheduler.local_address())
            .scheduler_public_address(scheduler.address().clone())
            .secret(secret.clone());
        let workers = Mutex::new(Some(Vec::new()));
        Self { scheduler, secret, template: adjust(template), workers, started: 0.into() }
    }

    /// Where the scheduler listens.
    pub fn address(&self) -> &Address {
        self.scheduler.address()
    }

    pub fn scheduler(&self) -> &Arc<Scheduler> {
        &self.scheduler
    }

    /// The workers that it started and that still run. They are named `0`, `1` and so on.
    pub fn workers(&self) -> Vec<Worker> {
        let mut workers = self.workers.lock();
        let Some(workers) = workers.as_mut() else { return Vec::new() };
        workers.retain(|worker| !worker.is_closed());
        workers.clone()
    }

    /// A new client of this cluster.
    pub async fn client(&self) -> Result<Client, whimbrel_client::Error> {
        Client::connect_with(self.scheduler.local_address(), self.secret.clone(), Default::default()).await
    }

    /// Starts or ends workers until it has `count`. The newest end first, after handing over their
    /// results. Calls take effect in turn.
    pub async fn scale(&self, count: usize) -> Result<(), Error> {
        let mut started = self.started.lock().await;
        if self.workers.lock().is_none() {
            return Err(Error::Closed);
        }
        let running = self.workers();
        let outcomes = if let Some(spare) = running.get(count..) {
            join_all(spare.iter().map(Worker::leave)).await.into_iter().collect()
        } else {
            let first = *started;
            *started += count - running.len();
            let joined = join_all((first..*started).map(|number| self.start_worker(number))).await;
            let mut workers = self.workers.lock();
            let workers = workers.as_mut().ok_or(Error::Closed)?;
            // Those that did start are kept, whatever became of the others.
            joined
                .into_iter()
                .map(|worker| worker.map(|worker| workers.push(worker)))
                .fold(Ok(()), Result::and)
        };
        Ok(outcomes?)
    }

    /// Lets the number of workers follow the work, until this is dropped or the cluster closes.
    #[doc(hidden)]
    pub async fn adapt(&self, sizing: &Sizing, slots: u32) -> Result<Infallible, whimbrel_client::Error> {
        let (client, mut advisor) = (self.client().await?, Advisor::new(slots));
        loop {
            let names: Vec<_> = self.workers().iter().map(|worker| worker.name().to_owned()).collect();
            let wanted = advisor.advise(client.raw(), sizing, &names).await?.wanted;
            if wanted > names.len()
                && let Err(error) = self.scale(wanted).await
            {
                tracing::warn!("a worker did not start: {error}");
            }
            tokio::time::sleep(sizing.interval).await;
        }
    }

    /// A worker can be reached from wherever its scheduler can.
    async fn start_worker(&self, number: usize) -> Result<Worker, whimbrel_worker::Error> {
        self.template.clone().name(number.to_string()).listen_address(self.address().sibling()).start().await
    }

    /// Ends the cluster, and waits until its executors are gone.
    pub async fn close(&self) {
        let workers = self.workers();
        // The scheduler goes first, or it would take the workers' end for a fault.
        self.scheduler.close().await;
        join_all(workers.iter().map(Worker::close)).await;
        self.workers.lock().take();
    }
}
