//! Batches for epoch after epoch, sampled ahead on threads and given in order.

use std::{sync::Arc, thread};

use tokio::{runtime::Handle, sync::mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Batch, Fanout, LoaderOptions, Sampler, Schedule};
use crate::Error;

const BATCHES_AHEAD_PER_WORKER: usize = 2;

pub struct Loader {
    /// Its schedule is the one that those of the epochs are made from.
    plan: Plan,
    workers: usize,
    runtime: Handle,
    epochs: u64,
}

struct Plan {
    sampler: Sampler,
    schedule: Schedule,
    fanouts: Arc<[Fanout]>,
    replace: bool,
}

impl Plan {
    async fn sample(&self, index: usize) -> Result<Batch, Error> {
        let (seeds, key) = self.schedule.batch(index);
        self.sampler.sample(seeds, &self.fanouts, self.replace, key).await
    }
}

impl Loader {
    /// `fanouts` list the input layer first, so the seeds draw with the last.
    pub async fn new(
        sampler: &Sampler,
        seeds: &[i64],
        fanouts: &[Fanout],
        options: &LoaderOptions,
    ) -> Result<Self, Error> {
        let schedule = Schedule::new(seeds, options)?;
        sampler.book().await?.positions_of(seeds)?;
        let plan =
            Plan { sampler: sampler.clone(), schedule, fanouts: fanouts.into(), replace: options.replace };
        Ok(Self { plan, workers: options.workers, runtime: Handle::current(), epochs: 0 })
    }

    /// How many batches an epoch has.
    pub fn batches(&self) -> usize {
        self.plan.schedule.batches()
    }

    /// The seeds and keys of the next epoch, for a caller that samples them itself.
    #[doc(hidden)]
    pub fn next_schedule(&mut self) -> Schedule {
        self.epochs += 1;
        self.plan.schedule.for_epoch(self.epochs - 1)
    }

    /// Starts the next epoch. It fails only if a thread cannot be started.
    pub fn epoch(&mut self) -> Result<Epoch, Error> {
        let schedule = self.next_schedule();
        let Plan { sampler, fanouts, replace, .. } = &self.plan;
        let plan = Arc::new(Plan {
            sampler: sampler.clone(),
            schedule,
            fanouts: fanouts.clone(),
            replace: *replace,
        });

        let (stop, workers) = (CancellationToken::new(), self.workers.min(self.batches()));
        let mut epoch =
            Epoch { plan: plan.clone(), next: 0, queues: Vec::new(), _stop: stop.clone().drop_guard() };
        for first in 0..workers {
            let (plan, stop, runtime) = (plan.clone(), stop.clone(), self.runtime.clone());
            let (sampled, queue) = mpsc::channel(BATCHES_AHEAD_PER_WORKER);
            let work = async move {
                for index in (first..plan.schedule.batches()).step_by(workers) {
                    let Ok(room) = sampled.reserve().await else { return };
                    room.send(plan.sample(index).await);
                }
            };
            thread::Builder::new()
                .name("whimbrel-loader".into())
                .spawn(move || runtime.block_on(stop.run_until_cancelled(work)))
                .map_err(|error| Error::Serving(format!("cannot start a loader's thread: {error}")))?;
            epoch.queues.push(queue);
        }
        Ok(epoch)
    }
}

/// One pass over the seeds. Dropping it ends its threads.
pub struct Epoch {
    plan: Arc<Plan>,
    next: usize,
    /// The threads take the batches in turn.
    queues: Vec<mpsc::Receiver<Result<Batch, Error>>>,
    _stop: DropGuard,
}

impl Epoch {
    /// The next batch, or `None` after the last. Giving up the wait loses no batch.
    pub async fn next(&mut self) -> Result<Option<Batch>, Error> {
        if self.next == self.plan.schedule.batches() {
            return Ok(None);
        }
        let batch = match self.next.checked_rem(self.queues.len()) {
            Some(turn) => self.queues[turn].recv().await.expect("a loader's thread has panicked"),
            None => self.plan.sample(self.next).await,
        };
        self.next += 1;
        batch.map(Some)
    }
}
