//! Which seeds make up each batch of each epoch, and the key that it is drawn with.

use fastrand::Rng;

use super::derive;
use crate::Error;

const MAX_WORKERS: usize = 1024;

#[derive(Clone, Debug)]
#[must_use]
pub struct LoaderOptions {
    batch_size: usize,
    pub(super) replace: bool,
    shuffle: bool,
    drop_last: bool,
    pub(super) workers: usize,
    seed: Option<u64>,
    rank: usize,
    size: usize,
}

impl Default for LoaderOptions {
    fn default() -> Self {
        Self {
            batch_size: 32,
            replace: true,
            shuffle: true,
            drop_last: false,
            workers: 4,
            seed: None,
            rank: 0,
            size: 1,
        }
    }
}

impl LoaderOptions {
    /// The default is 32.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Whether an edge may be drawn more than once for a node. The default is true.
    pub fn replace(self, replace: bool) -> Self {
        Self { replace, ..self }
    }

    /// Whether each epoch takes the seeds in a new order. The default is true.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Whether a last batch that is not full is left out. The default is false.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// How many threads sample ahead, each by at most two batches. The default is 4, and with 0 a
    /// batch is sampled when it is asked for.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Settles every batch of every epoch. The default is a random one.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Takes one rank's share of the seeds. The shares of `size` ranks have each seed once, differ
    /// by at most one seed, and make the same number of batches. The default is all of the seeds.
    pub fn share(self, rank: usize, size: usize) -> Self {
        Self { rank, size, ..self }
    }
}

/// The batches of one epoch.
#[derive(Clone)]
pub struct Schedule {
    seeds: Vec<i64>,
    batches: usize,
    batch_size: usize,
    shuffle: bool,
    key: u64,
}

impl Schedule {
    pub fn new(seeds: &[i64], options: &LoaderOptions) -> Result<Self, Error> {
        let &LoaderOptions { batch_size, shuffle, rank, size, workers, .. } = options;
        if batch_size == 0 {
            return Err(Error::input("batch_size is 0", "a batch has at least one seed"));
        }
        if rank >= size {
            return Err(Error::input(format!("there is no rank {rank} of {size}"), "ranks count from 0"));
        }
        if workers > MAX_WORKERS {
            let cause = format!("a loader has at most {MAX_WORKERS} workers, not {workers}");
            return Err(Error::input(cause, "each is a thread, so about one for each CPU is enough"));
        }
        // Ranks that step together would wait for ever for one that has a batch fewer.
        let batches = match options.drop_last {
            true => seeds.len() / size / batch_size,
            false => seeds.len().div_ceil(size).div_ceil(batch_size),
        };
        let key = derive(options.seed.unwrap_or_else(|| uuid::Uuid::new_v4().as_u64_pair().1), rank as u64);
        Ok(Self {
            seeds: seeds.iter().copied().skip(rank).step_by(size).collect(),
            batches,
            batch_size,
            shuffle,
            key,
        })
    }

    pub fn batches(&self) -> usize {
        self.batches
    }

    #[must_use]
    pub fn for_epoch(&self, epoch: u64) -> Self {
        let mut next = Self { key: derive(self.key, epoch), ..self.clone() };
        if self.shuffle {
            Rng::with_seed(derive(next.key, u64::MAX)).shuffle(&mut next.seeds);
        }
        next
    }

    /// A batch's seeds and key.
    pub fn batch(&self, index: usize) -> (&[i64], u64) {
        let (count, last) = (self.seeds.len(), self.batches.saturating_sub(1));
        // A rank that would have nothing left for the last batch holds one seed back for it.
        let held_back = usize::from(last > 0 && count == last * self.batch_size && self.batch_size > 1);
        let start = |index: usize| {
            index.saturating_mul(self.batch_size).min(count) - if index == last { held_back } else { 0 }
        };
        (&self.seeds[start(index)..start(index + 1)], derive(self.key, index as u64))
    }
}
