//! Attempts that are with an executor: what it reports of them, and how they are taken back,
//! stopped and timed.

use std::time::Duration;

use whimbrel_protocol::{
    Attempt, TaskId,
    message::{Failure, FailureKind, FromWorker, Outcome, ResultInfo},
};

use super::{
    Held, Instruction, Lane, Machine, Out, Report, Ticket,
    attempts::{Record, Stage},
    dispatch::QUICK_US,
};

/// The age at which a running attempt is first reported.
const SLOW_AFTER: Duration = Duration::from_millis(20);
/// How long interrupted code has to stop before its executor is killed.
const KILL_AFTER: Duration = Duration::from_secs(2);

/// An attempt's stay with an executor.
pub(super) struct Flight {
    pub(super) ticket: Ticket,
    /// Its expected cost, while it counts as quick.
    pub(super) quick_us: Option<u32>,
    /// A follower that still waits for an input.
    pub(super) parked: bool,
    /// Its consumers may follow it into the executor.
    pub(super) leads: bool,
    pub(super) seceded: bool,
    pub(super) run: Option<Run>,
    withdrawing: bool,
    fate: Fate,
}

#[derive(Clone, Copy)]
pub(super) struct Run {
    since: Duration,
    next_report: Duration,
    interrupted: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Run,
    /// Returned unless it has started.
    TakeBack,
    /// Returned however it ends.
    Stop,
    /// Failed however it ends.
    TimeLimit,
}

impl Flight {
    pub(super) fn new(ticket: Ticket, quick_us: Option<u32>, parked: bool, leads: bool) -> Self {
        Self {
            ticket,
            quick_us,
            parked,
            leads,
            seceded: false,
            run: None,
            withdrawing: false,
            fate: Fate::Run,
        }
    }
}

impl Record {
    fn time_limit(&self) -> Option<Duration> {
        self.options.as_ref()?.time_limit
    }

    /// How it ends whatever its executor says, once it has been told to stop. Interrupted code may
    /// catch the interruption and return anything.
    pub(super) fn sealed_outcome(&self) -> Option<Outcome> {
        match self.flight()?.fate {
            Fate::Run | Fate::TakeBack => None,
            Fate::Stop => Some(Outcome::Returned),
            Fate::TimeLimit => {
                let limit = humantime::format_duration(self.time_limit().unwrap_or_default());
                let message = format!("{} ran past its time limit of {limit}", self.function.name);
                Some(Outcome::Failed(Failure::shared(FailureKind::TimeLimit, message)))
            }
        }
    }
}

impl Machine {
    pub(super) fn hear(&mut self, lane: Lane, report: Report, out: &mut Out) {
        let task = |ticket| self.tickets.get(&ticket).copied();
        match report {
            Report::Ready { .. } if matches!(lane, Lane::Dedicated(_)) => {}
            Report::Ready { versions } => self.executor_ready(lane, versions, out),
            Report::Died { cause, started } if matches!(lane, Lane::Dedicated(_)) => {
                self.dedicated_died(lane, &cause, &started, out)
            }
            Report::Died { cause, started } => self.executor_died(lane, &cause, &started, out),
            Report::Started(ticket) => {
                let Some(task) = task(ticket) else { return };
                self.note_progress(lane);
                self.started(task, out);
            }
            Report::Withdrawn(ticket) => {
                let Some(task) = task(ticket) else { return };
                self.requeue(task, out);
            }
            Report::Bounced(ticket) => {
                let Some(task) = task(ticket) else { return };
                self.forbid_following(task);
                self.requeue(task, out);
            }
            Report::Finished { ticket, result, duration_us } => {
                let Some(task) = task(ticket) else { return };
                self.note_progress(lane);
                self.finished(task, result, duration_us, out);
            }
            Report::Failed { ticket, failure } => {
                let Some(task) = task(ticket) else { return };
                self.note_progress(lane);
                let outcome = self.attempts[&task].sealed_outcome().unwrap_or(Outcome::Failed(failure));
                self.end(task, outcome, out);
            }
            Report::Seceded { ticket, seceded } => {
                let Some(task) = task(ticket) else { return };
                self.started(task, out);
                self.update(task, |flight| flight.seceded = seceded);
                let attempt = self.attempts[&task].attempt;
                self.tell_if_up(FromWorker::Seceded { task, attempt, seceded }, out);
            }
        }
    }

    /// Changes a flight, keeping the load in step.
    pub(super) fn update(&mut self, task: TaskId, change: impl FnOnce(&mut Flight)) {
        let Some(record) = self.attempts.get_mut(&task) else { return };
        self.load.count(record, -1);
        if let Stage::Sent(flight) = &mut record.stage {
            change(flight);
        }
        self.load.count(record, 1);
    }

    /// Ends the attempt's flight, if it has one, and leaves it in no queue.
    pub(super) fn land(&mut self, task: TaskId) {
        let Some(record) = self.attempts.get_mut(&task) else { return };
        let Some(&Flight { ticket, leads, run, .. }) = record.flight() else { return };
        self.load.count(record, -1);
        record.stage = Stage::Waiting;
        if let Some(berth) = record.berth.take().and_then(|id| self.berths.get_mut(&id)) {
            berth.jobs.remove(&task);
            record.lane = if berth.lane == Lane::Native { Lane::Native } else { Lane::Python };
        }
        self.tickets.remove(&ticket);
        if run.is_some() {
            self.running.remove(&task);
        }
        if leads {
            self.recount(task, 0, 1);
        }
    }

    /// The job ended and none of its code ran.
    pub(super) fn requeue(&mut self, task: TaskId, out: &mut Out) {
        let Some(record) = self.attempts.get(&task) else { return };
        let wanted = record.flight().is_some_and(|flight| flight.fate == Fate::Run);
        if wanted && record.needs().all(|input| self.has_source(input)) {
            self.land(task);
            self.restage(task);
        } else {
            self.end(task, Outcome::Returned, out);
        }
    }

    fn started(&mut self, task: TaskId, out: &mut Out) {
        let record = &self.attempts[&task];
        let Some(flight) = record.flight().filter(|flight| flight.run.is_none()) else { return };
        let (fate, now) = (flight.fate, self.now);
        if record.alone && self.can_kill(record.lane) {
            self.tell_if_up(
                FromWorker::Running { task, attempt: record.attempt, elapsed: Duration::ZERO },
                out,
            );
        }
        self.running.insert(task);
        self.update(task, |flight| {
            flight.parked = false;
            flight.run = Some(Run { since: now, next_report: now + SLOW_AFTER, interrupted: None });
        });
        if fate == Fate::Stop {
            self.interrupt(task, fate, out);
        }
    }

    fn finished(&mut self, task: TaskId, result: ResultInfo, duration_us: u64, out: &mut Out) {
        let record = &self.attempts[&task];
        if let Some(outcome) = record.sealed_outcome() {
            return self.end(task, outcome, out);
        }
        if result.resident && record.rank.is_some() {
            let failure = Failure::shared(
                FailureKind::Raised,
                "its result cannot stay in an executor that ends with it",
            );
            return self.end(task, Outcome::Failed(failure), out);
        }
        if let Some(berth) = record.berth.filter(|_| result.resident).and_then(|id| self.berths.get_mut(&id))
        {
            berth.residents.insert(task);
        }
        let was_quick = record.flight().is_some_and(|flight| flight.quick_us.is_some());
        let cost_us = self.functions.measure(&record.function, duration_us, result.size_bytes);
        let ResultInfo { size_bytes, resident, .. } = result;
        let held = Held { size_bytes, resident, actor: resident && record.is_actor() };
        self.close(task, Outcome::Finished { result, duration_us }, out);
        self.keep(task, held, out);
        // The queue behind it was sized by an estimate that has proved wrong.
        if was_quick && cost_us > 2 * QUICK_US {
            self.withdraw_unstarted(out);
        }
    }

    pub(super) fn take_back(&mut self, task: TaskId, attempt: Attempt, stop: bool, out: &mut Out) {
        let Some(record) = self.attempts.get(&task).filter(|record| record.attempt == attempt) else {
            return;
        };
        let Some(flight) = record.flight() else { return self.end(task, Outcome::Returned, out) };
        match (flight.run.is_some(), stop) {
            (true, true) => self.interrupt(task, Fate::Stop, out),
            (true, false) => {}
            (false, _) => {
                let fate = if stop || flight.fate == Fate::Stop { Fate::Stop } else { Fate::TakeBack };
                self.update(task, |flight| flight.fate = fate);
                self.withdraw(task, out);
            }
        }
    }

    pub(super) fn withdraw(&mut self, task: TaskId, out: &mut Out) {
        let Some(record) = self.attempts.get_mut(&task) else { return };
        if let Stage::Sent(flight @ Flight { run: None, withdrawing: false, .. }) = &mut record.stage
            && record.lane != Lane::Constant
        {
            flight.withdrawing = true;
            out.push(Instruction::Withdraw(record.lane, flight.ticket));
        }
    }

    /// Takes back what was sent ahead, last first, so that it starts in order of precedence again.
    pub(super) fn withdraw_unstarted(&mut self, out: &mut Out) {
        for (_, task) in self.flights().into_iter().rev() {
            self.withdraw(task, out);
        }
    }

    /// In the order that they were sent.
    pub(super) fn flights(&self) -> Vec<(Ticket, TaskId)> {
        let mut flights: Vec<_> = self.tickets.iter().map(|(ticket, task)| (*ticket, *task)).collect();
        flights.sort_unstable();
        flights
    }

    fn interrupt(&mut self, task: TaskId, fate: Fate, out: &mut Out) {
        let record = &self.attempts[&task];
        let Some(&Flight { ticket, leads, run: Some(run), .. }) = record.flight() else { return };
        let (lane, now) = (record.lane, self.now);
        self.update(task, |flight| {
            flight.fate = fate;
            flight.leads = false;
            flight.run = Some(Run { interrupted: run.interrupted.or(Some(now)), ..run });
        });
        if leads {
            self.recount(task, 0, 1);
        }
        if run.interrupted.is_none() {
            // Followers leave first, so that none sees what interrupted code returns.
            for consumer in self.consumers(task).collect::<Vec<_>>() {
                self.withdraw(consumer, out);
            }
            out.push(Instruction::Interrupt(lane, ticket));
        }
    }

    fn runs(&self) -> impl Iterator<Item = (TaskId, &Record, &Flight, Run)> {
        self.running.iter().filter_map(|task| {
            let record = self.attempts.get(task)?;
            let flight = record.flight()?;
            Some((*task, &**record, flight, flight.run?))
        })
    }

    fn time_limit_at(record: &Record, run: Run) -> Option<Duration> {
        run.since.checked_add(record.time_limit().filter(|_| run.interrupted.is_none())?)
    }

    fn kill_at(&self, record: &Record, flight: &Flight, run: Run) -> Option<Duration> {
        if !self.can_kill(record.lane) || self.python.is_dying() || self.is_ending(record.lane) {
            return None;
        }
        let interrupted = run.interrupted?;
        if self.actors == 0 || record.lane != Lane::Python || flight.fate == Fate::TimeLimit {
            return Some(interrupted + KILL_AFTER);
        }
        // Actors outweigh a cancel, but not the time limit of what was cancelled.
        run.since.checked_add(record.time_limit()?)?.max(interrupted).checked_add(KILL_AFTER)
    }

    pub(super) fn running_deadline(&self) -> Option<Duration> {
        let deadlines = self.runs().flat_map(|(_, record, flight, run)| {
            [Some(run.next_report), Self::time_limit_at(record, run), self.kill_at(record, flight, run)]
        });
        deadlines.flatten().min()
    }

    pub(super) fn watch_running(&mut self, out: &mut Out) {
        let now = self.now;
        let due = |deadline: Option<Duration>| deadline.is_some_and(|deadline| deadline <= now);
        if !due(self.running_deadline()) {
            return;
        }
        let mut turned_slow = false;
        for task in self.running.clone() {
            let record = &self.attempts[&task];
            let Some(flight @ &Flight { run: Some(run), .. }) = record.flight() else { continue };
            let (attempt, lane, elapsed) = (record.attempt, record.lane, now - run.since);
            let (overdue, stuck) =
                (due(Self::time_limit_at(record, run)), due(self.kill_at(record, flight, run)));
            if due(Some(run.next_report)) {
                turned_slow |= flight.quick_us.is_some();
                self.tell_if_up(FromWorker::Running { task, attempt, elapsed }, out);
                self.update(task, |flight| {
                    flight.quick_us = None;
                    flight.run = Some(Run { next_report: now + elapsed, ..run });
                });
            }
            if overdue {
                self.interrupt(task, Fate::TimeLimit, out);
            } else if stuck {
                self.kill(lane, None, out);
            }
        }
        if turned_slow && self.load.budget_us(self.config.slots) == 0 {
            self.withdraw_unstarted(out);
        }
    }

    pub(super) fn report_running_anew(&self, out: &mut Out) {
        for (task, record, flight, run) in self.runs() {
            let (attempt, elapsed) = (record.attempt, self.now - run.since);
            if elapsed >= SLOW_AFTER || record.alone {
                self.tell_if_up(FromWorker::Running { task, attempt, elapsed }, out);
            }
            if flight.seceded {
                self.tell_if_up(FromWorker::Seceded { task, attempt, seceded: true }, out);
            }
        }
    }

    pub(super) fn any_seceded(&self) -> bool {
        self.runs().any(|(_, _, flight, _)| flight.seceded)
    }
}
