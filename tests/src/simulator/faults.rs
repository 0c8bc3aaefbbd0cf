//! The faults. Each run allows only some kinds, since one kind often hides the bugs of another, and
//! runs that lose nothing are held to stricter promises.

use std::time::Duration;

use fastrand::Rng;
use whimbrel_protocol::message::{Failure, FailureKind};
use whimbrel_worker::machine::{Event, Lane};

use super::{Action, Check, FAULT_PHASE, WorkerAction, World, scheduler::WORKER_TIMEOUT};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    BreakLink,
    Pause,
    KillScheduler,
    FillDisk,
    Terminate,
    KillExecutor,
    KillWorker,
    LoseHost,
    Freeze,
    CutOff,
    Leak,
    Outgrow,
    Congest,
    FillSpillDisk,
    DamageSpill,
}

const KINDS: [(Kind, &str); 15] = [
    (Kind::BreakLink, "broken link"),
    (Kind::Pause, "short pause"),
    (Kind::KillScheduler, "scheduler killed"),
    (Kind::FillDisk, "journal disk full"),
    (Kind::Terminate, "worker terminated"),
    (Kind::KillExecutor, "executor killed"),
    (Kind::KillWorker, "worker killed"),
    (Kind::LoseHost, "host lost"),
    (Kind::Freeze, "worker frozen"),
    (Kind::CutOff, "worker cut off"),
    (Kind::Leak, "executor leaked"),
    (Kind::Outgrow, "executor over its limit"),
    (Kind::Congest, "store congested"),
    (Kind::FillSpillDisk, "spill disk full"),
    (Kind::DamageSpill, "spilled result unreadable"),
];

pub(super) struct Faults {
    kinds: Vec<(Kind, &'static str)>,
    pub longest_delay: Duration,
    /// Whether tasks may crash or overrun.
    pub unruly_tasks: bool,
    /// Whether the scheduler may have dropped a worker.
    pub workers_dropped: bool,
}

impl Faults {
    pub(super) fn choose(rng: &mut Rng) -> Self {
        let lossless = rng.u8(..3) == 0;
        let allowed = &KINDS[..if lossless { 4 } else { KINDS.len() }];
        let kinds = allowed
            .iter()
            .copied()
            .filter(|(kind, _)| rng.u8(..if *kind == Kind::FillDisk { 8 } else { 2 }) == 0)
            .collect();
        let longest_delay = Duration::from_millis([1, 20, 200][rng.usize(..3)]);
        Self { kinds, longest_delay, unruly_tasks: !lossless && rng.bool(), workers_dropped: false }
    }

    pub(super) fn need_journal(&self) -> bool {
        self.kinds.iter().any(|(kind, _)| matches!(kind, Kind::KillScheduler | Kind::FillDisk))
    }
}

impl World {
    pub(super) fn inject_fault(&mut self) -> Check {
        let Some((kind, name)) =
            self.rng.choice(self.faults.kinds.iter().copied()).filter(|_| self.now < FAULT_PHASE)
        else {
            return Ok(());
        };
        let pause = Duration::from_millis(self.rng.u64(..1500));
        self.plan(pause, Action::Fault);
        let alive: Vec<_> =
            (0..self.workers.len()).filter(|&worker| self.workers[worker].machine.is_some()).collect();
        let Some(index) = self.rng.choice(alive) else { return Ok(()) };
        *self.summary.faults.entry(name).or_default() += 1;
        let long_after = self.now + WORKER_TIMEOUT.mul_f64(2.0 * self.rng.f64());
        if matches!(kind, Kind::KillWorker | Kind::LoseHost | Kind::Freeze | Kind::CutOff) {
            (self.oracle.lossy, self.faults.workers_dropped) = (true, true);
        }
        let worker = &mut self.workers[index];
        let is_frozen = self.now < worker.frozen_until;
        match kind {
            Kind::BreakLink => {
                if let Some(link) = self.rng.choice(self.network.open_links()) {
                    self.cut(link, Duration::from_millis(500));
                }
            }
            Kind::Pause if !is_frozen => {
                worker.frozen_until = self.now + Duration::from_millis(self.rng.u64(..300))
            }
            Kind::Freeze if !is_frozen => worker.frozen_until = long_after,
            Kind::KillScheduler => self.kill_scheduler(),
            Kind::FillDisk => {
                self.scheduler.disk_full ^= true;
                self.oracle.refusing = true;
            }
            Kind::Terminate if !is_frozen => {
                (worker.leaving, self.oracle.retired) = (true, true);
                self.feed(index, Event::Leave, None)?;
                self.tick_worker(index)?;
            }
            Kind::KillExecutor => {
                let lane = self.rng.choice(worker.executors.processes()).unwrap_or(Lane::Python);
                self.kill_executor(index, lane, true);
            }
            Kind::KillWorker | Kind::LoseHost => {
                worker.vanished = kind == Kind::LoseHost;
                self.end_worker(index);
            }
            Kind::CutOff => {
                worker.cut_off_until = long_after;
                if let Some(link) = worker.link {
                    self.cut(link, 2 * WORKER_TIMEOUT);
                }
            }
            Kind::Pause | Kind::Freeze | Kind::Terminate => {}
            _ if is_frozen => {}
            Kind::FillSpillDisk => {
                (worker.full_until, self.oracle.out_of_room, self.oracle.lossy) = (long_after, true, true)
            }
            Kind::Leak | Kind::Congest => {
                let event = if kind == Kind::Leak { Event::Heavy } else { Event::Congested };
                self.oracle.lossy |= kind == Kind::Leak;
                let lasting = self.up_to(WORKER_TIMEOUT);
                self.plan(lasting, Action::Worker(index, WorkerAction::Feed(event(false))));
                self.worker_acts(index, WorkerAction::Feed(event(true)))?;
            }
            Kind::Outgrow => {
                self.oracle.outgrown += 1;
                self.oracle.executor_lost(worker.executors.tasks());
                let failure = Failure::shared(FailureKind::Memory, "too large");
                let event = match self.rng.choice(worker.executors.processes()) {
                    Some(lane @ Lane::Dedicated(_)) => Event::DedicatedOverLimit(lane, failure),
                    _ => Event::OverLimit(failure),
                };
                self.worker_acts(index, WorkerAction::Feed(event))?;
            }
            Kind::DamageSpill => {
                if let Some(task) = self.rng.choice(worker.store.keys().copied()) {
                    (self.oracle.lossy, self.oracle.out_of_room) = (true, true);
                    self.worker_acts(index, WorkerAction::Feed(Event::Unreadable(task)))?;
                }
            }
        }
        Ok(())
    }

    /// Ends the faults that would not end by themselves.
    pub(super) fn heal(&mut self) {
        self.scheduler.disk_full = false;
    }
}
