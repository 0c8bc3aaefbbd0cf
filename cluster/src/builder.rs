//! The choices that are made before a local cluster starts, and their defaults.

use std::sync::Arc;

use whimbrel_protocol::{Address, Secret};
use whimbrel_scheduler::{Config, Scheduler};
use whimbrel_worker::{Registry, available_memory_bytes, available_slots};

use crate::{Error, LocalCluster};

type AdjustScheduler = Box<dyn FnOnce(&mut Config) + Send>;
type AdjustWorker = Box<dyn FnOnce(whimbrel_worker::Builder) -> whimbrel_worker::Builder + Send>;

/// Describes a [`LocalCluster`]. Made by [`LocalCluster::builder`].
#[must_use]
pub struct Builder {
    registry: Registry,
    workers: usize,
    slots: Option<u32>,
    secret: Option<Secret>,
    scheduler: AdjustScheduler,
    worker: AdjustWorker,
}

impl Builder {
    pub(crate) fn new(registry: Registry) -> Self {
        Self {
            registry,
            workers: 1,
            slots: None,
            secret: None,
            scheduler: Box::new(|_| ()),
            worker: Box::new(|worker| worker),
        }
    }

    /// How many workers it starts with. The default is one, since Rust tasks share no lock.
    pub fn workers(mut self, count: usize) -> Self {
        self.workers = count;
        self
    }

    /// How many tasks each worker runs at once. The default is its share of the CPUs, rounded up.
    pub fn slots(mut self, count: u32) -> Self {
        self.slots = Some(count);
        self
    }

    /// The default is [`Secret::load`], so that the user's other programs can connect.
    pub fn secret(mut self, secret: Secret) -> Self {
        self.secret = Some(secret);
        self
    }

    /// Changes the scheduler's settings. By default it takes a free port on loopback.
    pub fn scheduler(mut self, adjust: impl FnOnce(&mut Config) + Send + 'static) -> Self {
        self.scheduler = Box::new(adjust);
        self
    }

    /// Changes the settings of every worker, but for its name and address. By default each gets an
    /// equal share of the memory.
    pub fn worker(
        mut self,
        adjust: impl FnOnce(whimbrel_worker::Builder) -> whimbrel_worker::Builder + Send + 'static,
    ) -> Self {
        self.worker = Box::new(adjust);
        self
    }

    /// Returns once every worker has joined.
    pub async fn start(self) -> Result<LocalCluster, Error> {
        let secret = self.secret.map_or_else(Secret::load, Ok)?;
        let mut config = Config::new(Address::tcp("127.0.0.1", 0), secret);
        (self.scheduler)(&mut config);
        let secret = config.secret.clone();
        let scheduler = Arc::new(Scheduler::start(config).await?);

        let shares = u32::try_from(self.workers).unwrap_or(u32::MAX).max(1);
        let cluster = LocalCluster::around(scheduler, secret, |worker| {
            (self.worker)(
                worker
                    .registry(self.registry)
                    .gpu_sharers(shares)
                    .slots(self.slots.unwrap_or_else(|| available_slots().div_ceil(shares)))
                    .memory_limit(Some(available_memory_bytes() / u64::from(shares))),
            )
        });
        cluster.scale(self.workers).await?;
        Ok(cluster)
    }
}
