//! The lives of the executors: starting, killing and replacing them, and who pays for a death.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use whimbrel_protocol::message::{Failure, FailureKind, FromWorker, Outcome};

use super::{Instruction, Lane, Machine, Out, Ticket};

/// An executor is given up on at this many strikes in a row: three failures to start, or twelve
/// early deaths with no job started.
const MOST_STRIKES: u32 = 12;
const STRIKES_FOR_NOT_STARTING: u32 = 4;
const EARLY: Duration = Duration::from_secs(5);
/// How long its tasks then fail before it is tried again.
const BROKEN_FOR: Duration = Duration::from_secs(2);
/// How long an idle executor has to let go of its last job's memory before that counts as a leak.
const SETTLE: Duration = Duration::from_millis(200);

/// One lane's executor.
pub(super) struct Life {
    phase: Phase,
    strikes: u32,
    /// A job has started in this life. If none has, its replacement would be just as heavy.
    used: bool,
    heavy: bool,
    heavy_and_idle_since: Option<Duration>,
}

enum Phase {
    /// The worker has no such executor.
    Never,
    /// It is launched at the next tick.
    Due,
    Starting,
    Up {
        since: Duration,
    },
    /// Killed. With a failure, the jobs that had started are to blame.
    Dying {
        blame: Option<Arc<Failure>>,
    },
    /// It will not start. It is launched again when a task needs it after `until`, or a call does.
    Broken {
        failure: Arc<Failure>,
        until: Duration,
    },
}

impl Life {
    pub(super) fn new(exists: bool) -> Self {
        let phase = if exists { Phase::Due } else { Phase::Never };
        Self { phase, strikes: 0, used: false, heavy: false, heavy_and_idle_since: None }
    }

    pub(super) fn is_dying(&self) -> bool {
        matches!(self.phase, Phase::Dying { .. })
    }

    fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Up { .. })
    }

    pub(super) fn may_have_jobs(&self) -> bool {
        self.is_live() || self.is_dying()
    }
}

impl Machine {
    fn life(&mut self, lane: Lane) -> &mut Life {
        if lane == Lane::Python { &mut self.python } else { &mut self.native }
    }

    pub(super) fn can_kill(&self, lane: Lane) -> bool {
        matches!(lane, Lane::Python | Lane::Dedicated(_)) && self.config.can_kill
    }

    fn launch(&mut self, lane: Lane, out: &mut Out) {
        self.life(lane).phase = Phase::Starting;
        out.push(Instruction::Launch(lane));
    }

    pub(super) fn kill(&mut self, lane: Lane, blame: Option<Arc<Failure>>, out: &mut Out) {
        if matches!(lane, Lane::Dedicated(_)) {
            self.kill_dedicated(lane, blame, out);
        } else if self.life(lane).is_live() {
            self.life(lane).phase = Phase::Dying { blame };
            out.push(Instruction::Kill(lane));
        }
    }

    pub(super) fn replace_executors(&mut self, out: &mut Out) {
        self.kill(Lane::Python, None, out);
        self.kill(Lane::Native, None, out);
    }

    pub(super) fn tend_lanes(&mut self, out: &mut Out) {
        if self.is_draining() && !self.attempts_in(Lane::Python) {
            let since = *self.python.heavy_and_idle_since.get_or_insert(self.now);
            if self.now >= since + SETTLE {
                self.python.heavy_and_idle_since = None;
                self.kill(Lane::Python, None, out);
            }
        } else {
            self.python.heavy_and_idle_since = None;
        }
        for lane in [Lane::Python, Lane::Native] {
            if matches!(self.life(lane).phase, Phase::Due) {
                self.launch(lane, out);
            }
        }
        if self.restarting && !self.python.is_dying() && !self.native.is_dying() && !self.any_berth_ending() {
            self.restarting = false;
            self.tell(FromWorker::Restarted, out);
        }
    }

    pub(super) fn lane_deadline(&self) -> Option<Duration> {
        self.python.heavy_and_idle_since.map(|since| since + SETTLE)
    }

    fn attempts_in(&self, lane: Lane) -> bool {
        self.tickets.values().any(|task| self.attempts[task].lane == lane)
    }

    /// Whether the Python executor is being emptied, to see if it has leaked. Residents would be lost
    /// with it, and a job that has seceded may wait for one that has yet to start.
    fn is_draining(&self) -> bool {
        self.python.heavy
            && self.python.used
            && matches!(self.python.phase, Phase::Up { .. })
            && self.main_residents() == 0
            && !self.any_seceded()
    }

    /// Whether the lane can be sent a job now. One that was given up on is tried again.
    pub(super) fn takes_jobs(&mut self, lane: Lane, out: &mut Out) -> bool {
        if matches!(self.life(lane).phase, Phase::Broken { .. }) {
            self.launch(lane, out);
        }
        self.life(lane).is_live() && !(lane == Lane::Python && (self.is_draining() || self.is_preparing()))
    }

    pub(super) fn broken(&self, lane: Lane) -> Option<Arc<Failure>> {
        match &(if lane == Lane::Python { &self.python } else { &self.native }).phase {
            Phase::Broken { failure, until } if self.now < *until => Some(failure.clone()),
            _ => None,
        }
    }

    pub(super) fn want_python(&mut self, out: &mut Out) {
        if matches!(self.python.phase, Phase::Due | Phase::Broken { .. }) {
            self.launch(Lane::Python, out);
        }
    }

    pub(super) fn weigh(&mut self, heavy: bool, out: &mut Out) {
        let heavy = heavy && self.config.can_kill && self.python.is_live();
        let was_heavy = std::mem::replace(&mut self.python.heavy, heavy);
        if !was_heavy && self.is_draining() {
            self.withdraw_unstarted(out);
        }
    }

    pub(super) fn over_limit(&mut self, failure: Arc<Failure>, out: &mut Out) {
        if self.config.can_kill {
            self.kill(Lane::Python, Some(failure), out);
        }
    }

    pub(super) fn note_progress(&mut self, lane: Lane) {
        if matches!(lane, Lane::Python | Lane::Native) {
            let life = self.life(lane);
            (life.strikes, life.used) = (0, true);
        }
    }

    pub(super) fn executor_ready(&mut self, lane: Lane, versions: BTreeMap<String, String>, out: &mut Out) {
        if matches!(self.life(lane).phase, Phase::Starting) {
            self.life(lane).phase = Phase::Up { since: self.now };
        }
        if lane == Lane::Python && self.versions.as_ref() != Some(&versions) {
            self.versions = Some(versions.clone());
            self.tell_if_up(FromWorker::Versions(versions), out);
        }
    }

    pub(super) fn executor_died(&mut self, lane: Lane, cause: &str, started: &[Ticket], out: &mut Out) {
        if !self.life(lane).may_have_jobs() {
            return;
        }
        let mut jobs = self.flights();
        jobs.retain(|(_, task)| self.attempts[task].lane == lane);
        let flight = |task| self.attempts[task].flight();
        let ran: Vec<_> = (jobs.iter())
            .filter(|(ticket, task)| started.contains(ticket) || self.running.contains(task))
            .map(|(_, task)| (*task, flight(task).is_some_and(|flight| flight.seceded)))
            .collect();
        let in_slots = ran.iter().filter(|(_, seceded)| !seceded).count();
        let blame = self.bury(lane, cause, !ran.is_empty());

        if lane == Lane::Python {
            self.preparations.executor_died(cause);
            self.lose_residents(out);
        }
        for &(task, seceded) in &ran {
            // A job that has seceded may wait for the very task that must run alone, so it cannot
            // be required to be absent.
            let alone = ran.len() == 1 || (in_slots == 1 && !seceded);
            let crashed = blame.clone().map(|failure| Outcome::Crashed { failure, alone });
            let outcome = self.attempts[&task].sealed_outcome().or(crashed).unwrap_or(Outcome::Returned);
            self.close(task, outcome, out);
        }
        for (ticket, task) in jobs {
            if self.tickets.contains_key(&ticket) {
                self.update(task, |flight| flight.parked = false);
            }
        }
        for (task, _) in ran {
            self.return_consumers(task, out);
        }
        for (_, task) in self.flights() {
            if self.attempts.get(&task).is_some_and(|record| record.lane == lane) {
                self.requeue(task, out);
            }
        }
    }

    /// Decides what follows a death, and returns the failure of the jobs that had started, if they
    /// are to blame.
    fn bury(&mut self, lane: Lane, cause: &str, any_ran: bool) -> Option<Arc<Failure>> {
        let now = self.now;
        let life = self.life(lane);
        let crash = || Failure::shared(FailureKind::Crashed, format!("the executor {cause}"));
        let (blame, strikes) = match std::mem::replace(&mut life.phase, Phase::Due) {
            Phase::Dying { blame: None } => (None, 0),
            Phase::Dying { blame: Some(failure) } => (Some(failure), STRIKES_FOR_NOT_STARTING),
            Phase::Up { since } => (Some(crash()), u32::from(now < since + EARLY)),
            _ => (Some(crash()), STRIKES_FOR_NOT_STARTING),
        };
        life.strikes = if any_ran || strikes == 0 { 0 } else { life.strikes.saturating_add(strikes) };
        (life.used, life.heavy, life.heavy_and_idle_since) = (false, false, None);
        if let Some(blame) = blame.as_ref().filter(|_| life.strikes >= MOST_STRIKES) {
            let failure =
                Failure::shared(blame.kind, format!("this worker cannot start an executor: {blame}"));
            life.phase = Phase::Broken { failure, until: now + BROKEN_FOR };
        }
        blame
    }
}
