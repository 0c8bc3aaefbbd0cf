//! Watching the Python executors' memory, the more often the nearer it is to the limit.

use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::Instant;
use whimbrel_protocol::message::{Failure, FailureKind, Usage};

use super::{Shell, jobs::Seat};
use crate::{linux::free_memory_bytes, machine::Event, process::tree_usage, store::Figures};

/// Above this share of the limit the executor gets no new tasks, and is replaced if it stays there.
const HEAVY_PERCENT: u64 = 70;
/// Above this share it is killed.
const KILL_PERCENT: u64 = 95;
/// Above this share it is also killed if the worker is at its limit and the host has almost none free.
const GROWN_PERCENT: u64 = 25;
const LAST_FREE_BYTES: u64 = 512 << 20;
/// About the most fresh memory that one slot fills in a millisecond.
const FILL_BYTES_PER_MS: u64 = 8 << 20;
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);
const BUSY_PERIOD: Duration = Duration::from_millis(200);
const IDLE_PERIOD: Duration = Duration::from_secs(1);
/// The least time over which the use of the processor is averaged.
const CPU_PERIOD: Duration = Duration::from_millis(500);

pub(super) struct Watch {
    looked_at: Instant,
    /// Whether the executor has been given anything since the last look, or still had work then.
    pub(super) busy: bool,
    /// A job that ran long enough to leak much has ended since the last look.
    pub(super) stale: bool,
    heavy: bool,
    congested: bool,
    /// The executor's memory and the store's, at the last look.
    total_bytes: u64,
    cpu: Option<(Instant, Duration)>,
    usage: Usage,
}

impl Watch {
    pub(super) fn new() -> Self {
        let (looked_at, usage) = (Instant::now(), Usage::default());
        Self {
            looked_at,
            busy: false,
            stale: false,
            heavy: false,
            congested: false,
            total_bytes: 0,
            cpu: None,
            usage,
        }
    }

    pub(super) fn usage(&self) -> Usage {
        self.usage.clone()
    }

    pub(super) fn executor_changed(&mut self, pid: Option<u32>) {
        *self = Self { congested: self.congested, ..Self::new() };
        self.usage.executor_pid = pid;
    }
}

impl Shell {
    pub(super) fn next_look(&self) -> Instant {
        let Watch { looked_at, busy, heavy, congested, total_bytes, ref usage, .. } = self.watch;
        looked_at
            + match self.setup.memory_limit_bytes {
                _ if heavy || congested => SHORTEST_PERIOD,
                Some(limit_bytes) if busy && usage.executor_pid.is_some() => {
                    let free_bytes = (limit_bytes / 100 * KILL_PERCENT).saturating_sub(total_bytes);
                    let fill_ms = free_bytes / FILL_BYTES_PER_MS / u64::from(self.setup.slots);
                    Duration::from_millis(fill_ms).clamp(SHORTEST_PERIOD, BUSY_PERIOD)
                }
                _ => IDLE_PERIOD,
            }
    }

    pub(super) fn watch_memory(&mut self) {
        let congested = self.setup.memory_limit_bytes.is_some() && self.access.store.is_congested();
        if congested != std::mem::replace(&mut self.watch.congested, congested) {
            self.feed(Event::Congested(congested));
        }
        // Far from the limit, what one job may have leaked is not worth a look of its own.
        let due = self.next_look();
        if due <= self.now || (self.watch.stale && due < self.watch.looked_at + BUSY_PERIOD) {
            self.look();
        }
    }

    fn look(&mut self) {
        let watch = &mut self.watch;
        (watch.looked_at, watch.stale, watch.busy) =
            (self.now, false, self.python.has_work() || self.dedicated.seats.values().any(Seat::has_work));
        watch.usage.executor_pid = self.python.pid();
        let Some(mut tree) = watch.usage.executor_pid.map(tree_usage) else { return };
        let (main_bytes, mut largest) = (tree.private_bytes, (tree.private_bytes, None));
        for (lane, pid) in self.dedicated.seats.iter().filter_map(|(lane, seat)| Some((*lane, seat.pid()?))) {
            let other = tree_usage(pid);
            tree.private_bytes += other.private_bytes;
            tree.cpu_time += other.cpu_time;
            largest = largest.max((other.private_bytes, Some(lane)));
        }
        watch.usage.executor_bytes = tree.private_bytes;
        match watch.cpu {
            Some((since, _)) if self.now < since + CPU_PERIOD => {}
            earlier => {
                let (since, used) = earlier.unwrap_or((self.now - CPU_PERIOD, tree.cpu_time));
                let share = tree.cpu_time.saturating_sub(used).div_duration_f32(self.now - since);
                (watch.usage.cpu_percent, watch.cpu) = (100.0 * share, Some((self.now, tree.cpu_time)));
            }
        }
        self.access.store.set_executor_bytes(tree.private_bytes);

        let Some(limit_bytes) = self.setup.memory_limit_bytes else { return };
        let Figures { stored_bytes, pooled_bytes, .. } = self.access.store.figures();
        let (private_bytes, limit) = (tree.private_bytes, ByteSize(limit_bytes));
        self.watch.total_bytes = private_bytes + stored_bytes + pooled_bytes;
        let over = |bytes, percent| bytes > limit_bytes / 100 * percent;
        let excess = if over(private_bytes, KILL_PERCENT) {
            format!("over {KILL_PERCENT}% of its worker's memory limit of {limit}")
        } else if over(self.watch.total_bytes, KILL_PERCENT)
            && over(private_bytes, GROWN_PERCENT)
            && free_memory_bytes() < (limit_bytes / 10).min(LAST_FREE_BYTES)
        {
            // Results are normally spilled out of a growing task's way, but the disk is slower.
            let stored = ByteSize(stored_bytes);
            format!(
                "which with {stored} of results not yet spilled filled its worker's memory limit of {limit}"
            )
        } else {
            let heavy = over(main_bytes, HEAVY_PERCENT);
            if heavy != std::mem::replace(&mut self.watch.heavy, heavy) {
                self.feed(Event::Heavy(heavy));
            }
            return;
        };
        let others = ByteSize(private_bytes - largest.0);
        let beside =
            if others.0 > 0 { format!(" beside {others} in other executors") } else { String::new() };
        let message = format!(
            "the executor was killed for using {} of memory{beside}, {excess}; raise the limit, or give each task less to do",
            ByteSize(largest.0),
        );
        let failure = Failure::shared(FailureKind::Memory, message);
        self.feed(match largest.1 {
            Some(lane) => Event::DedicatedOverLimit(lane, failure),
            None => Event::OverLimit(failure),
        });
    }
}
