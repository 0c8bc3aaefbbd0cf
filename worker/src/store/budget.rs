//! How much memory and how many descriptors the store may use.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use bytesize::ByteSize;
use whimbrel_protocol::message::{Failure, FailureKind, INLINE_RESULT_BYTES};

use super::{State, Store, disk};

/// The share of the limit that results may fill, which leaves room for a task to grow in.
const RESULTS_PERCENT: u64 = 60;
/// The share that results and executors may fill together.
const TOTAL_PERCENT: u64 = 85;
/// How far results may run over their allowance before tasks wait for the disk.
const SLACK_PERCENT: u64 = 5;
const POOL_BYTES_WITH_NO_LIMIT: u64 = 2 << 30;

/// The soft limit on open files, raised as far as it goes.
static OPEN_FILES: LazyLock<u64> = LazyLock::new(whimbrel_protocol::raise_descriptor_limit);

/// Across all stores, since the workers of a local cluster share one process.
static DESCRIPTORS: AtomicU64 = AtomicU64::new(0);

/// How many leases may be opened for one batch of jobs. Inputs beyond that are copied.
pub(crate) fn most_leases_at_once() -> u64 {
    *OPEN_FILES / 8
}

/// Counts one open file against the process's limit, while it lives.
pub(crate) struct Descriptor(());

impl Descriptor {
    pub(super) fn count() -> Self {
        DESCRIPTORS.fetch_add(1, Relaxed);
        Self(())
    }

    /// Whether the stores should hold fewer. The other half is for sockets, leases and the user.
    pub(super) fn are_short() -> bool {
        DESCRIPTORS.load(Relaxed) >= *OPEN_FILES / 2
    }

    /// Whether a spilled value can be given a file to itself.
    pub(super) fn are_plenty() -> bool {
        DESCRIPTORS.load(Relaxed) < *OPEN_FILES / 4
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        DESCRIPTORS.fetch_sub(1, Relaxed);
    }
}

impl Store {
    fn share(&self, percent: u64) -> u64 {
        self.0.limit_bytes.map_or(u64::MAX, |limit| limit / 100 * percent)
    }

    /// What results may fill when the disk takes no more.
    pub(super) fn ceiling_bytes(&self, state: &State) -> u64 {
        self.share(TOTAL_PERCENT).saturating_sub(state.executor_bytes)
    }

    /// What results and the pool may fill before some are spilled.
    pub(super) fn allowance_bytes(&self, state: &State) -> u64 {
        self.share(RESULTS_PERCENT).min(self.ceiling_bytes(state))
    }

    pub(super) fn must_spill(&self, state: &State) -> bool {
        state.spillable_bytes > 0 && state.memory_bytes > self.allowance_bytes(state)
    }

    pub(super) fn pool_excess_bytes(&self, state: &State) -> u64 {
        let room_bytes = match self.0.limit_bytes {
            _ if Descriptor::are_short() => 0,
            Some(_) => self.allowance_bytes(state).saturating_sub(state.memory_bytes),
            None => POOL_BYTES_WITH_NO_LIMIT,
        };
        state.pool.size_bytes().saturating_sub(room_bytes)
    }

    /// Whether small results have come faster than they can be spilled.
    pub(crate) fn is_congested(&self) -> bool {
        let state = self.0.state.lock();
        let slack_bytes = self.share(SLACK_PERCENT);
        state.disk_error.is_none()
            && state.spillable_bytes > slack_bytes
            && state.memory_bytes > self.allowance_bytes(&state).saturating_add(slack_bytes)
    }

    /// Whether a value of this size may be kept on the heap. The smallest always may, so that a
    /// task can still reduce what fills the disk.
    pub(crate) fn admit(&self, size_bytes: u64) -> Result<(), Arc<Failure>> {
        if size_bytes <= INLINE_RESULT_BYTES as u64 {
            return Ok(());
        }
        let mut state = self.0.state.lock();
        let fits = state.memory_bytes.saturating_add(size_bytes) <= self.ceiling_bytes(&state);
        let Some(error) = state.disk_error.as_ref().filter(|_| !fits) else { return Ok(()) };
        // Room may have been made since the disk was last tried.
        if disk::free_bytes(&self.0.directory) < state.disk_free_bytes.saturating_add(size_bytes) {
            return Err(self.no_room(size_bytes, error));
        }
        state.disk_error = None;
        Ok(())
    }

    pub(super) fn no_room(&self, size_bytes: u64, error: &str) -> Arc<Failure> {
        let limit = self.0.limit_bytes.map(|limit| format!(" (the limit is {})", ByteSize(limit)));
        let message = format!(
            "a result of {} has no room in memory{}, and cannot be spilled to {}: {error}; \
             free disk space there, release results, or choose another local directory",
            ByteSize(size_bytes),
            limit.unwrap_or_default(),
            self.0.directory.display(),
        );
        Failure::shared(FailureKind::DiskFull, message)
    }
}
