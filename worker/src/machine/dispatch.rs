//! Which attempts go to an executor, and when.
//!
//! Ready attempts go strictly in order of precedence. Beyond the free slots, quick ones are sent
//! ahead into an executor's queue, but only while every job in flight takes one slot of that same
//! executor: then its own threads keep the count, and the machine need not.

use whimbrel_protocol::{
    TaskId,
    message::{FromWorker, Outcome, Source},
};

use super::{
    Dispatch, Instruction, Lane, Machine, Out, Supply, Ticket,
    attempts::{Record, Stage},
    flights::Flight,
};
use crate::executor::{MAX_JOBS, SHARED_VALUE_BYTES};

/// The most that a task may be expected to take, and still be sent ahead.
pub(super) const QUICK_US: u64 = 2_000;
/// How much work is sent ahead for each slot.
const AHEAD_US_PER_SLOT: u64 = 6_000;
/// What a job costs an executor when its function takes no time.
const LEAST_COST_US: u64 = 3;

/// The sum of the jobs in flight. Those that have seceded, and constants, add nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Load {
    jobs: i64,
    /// Slots, if every job ran at once.
    claimed: i64,
    /// The same, less followers that still wait for an input.
    booked: i64,
    /// Jobs that take one slot and tolerate others, in the Python and the native executor.
    plain: [i64; 2],
    alone: i64,
    slow: i64,
    quick_us: i64,
}

impl Load {
    /// Adds (`sign` 1) or removes (-1) the attempt's job, if it has one.
    pub(super) fn count(&mut self, record: &Record, sign: i64) {
        let Some(flight) = record.flight().filter(|flight| !flight.seceded && record.lane != Lane::Constant)
        else {
            return;
        };
        let slots = sign * i64::from(record.slots);
        self.jobs += sign;
        self.claimed += slots;
        self.booked += if flight.parked { 0 } else { slots };
        self.plain[usize::from(record.lane == Lane::Native)] += sign * i64::from(is_plain(record));
        self.alone += sign * i64::from(record.alone);
        match flight.quick_us {
            Some(cost_us) => self.quick_us += sign * i64::from(cost_us),
            None => self.slow += sign,
        }
    }

    fn is_uniform_with(&self, record: &Record) -> bool {
        is_plain(record) && self.plain[usize::from(record.lane == Lane::Native)] == self.jobs
    }

    fn has_slots_for(&self, record: &Record, slots: u32) -> bool {
        if self.is_uniform_with(record) {
            self.booked < i64::from(slots)
        } else {
            self.has_unclaimed_slots_for(record, slots)
        }
    }

    fn has_unclaimed_slots_for(&self, record: &Record, slots: u32) -> bool {
        if record.alone || self.alone > 0 {
            self.jobs == 0
        } else {
            self.claimed + i64::from(record.slots) <= i64::from(slots)
        }
    }

    /// How much quick work the slots that no slow job holds may have in flight.
    pub(super) fn budget_us(&self, slots: u32) -> i64 {
        (i64::from(slots) - self.slow).max(0) * AHEAD_US_PER_SLOT as i64
    }
}

fn is_plain(record: &Record) -> bool {
    record.slots == 1 && !record.alone && record.berth.is_none()
}

impl Machine {
    pub(super) fn dispatch(&mut self, out: &mut Out) {
        if self.congested || self.python.is_dying() || self.native.is_dying() {
            return;
        }
        let slots = self.config.slots;
        // Waiting until half is used up makes batches, and each batch costs one write.
        let refill =
            2 * self.load.quick_us <= self.load.budget_us(slots) && self.tickets.len() <= MAX_JOBS / 2;
        let mut may_follow = refill;
        while self.tickets.len() < MAX_JOBS {
            let ready = self.ready.first().copied();
            let follower = self.followers.first().copied().filter(|_| may_follow);
            let following = follower.is_some_and(|follower| ready.is_none_or(|ready| follower < ready));
            let Some((_, task)) = (if following { follower } else { ready }) else { return };
            let record = &self.attempts[&task];
            let lane = record.lane;
            let quick_us = self.quick_us(record);
            let withheld = if record.rank.is_some() { 0 } else { self.withheld_slots() };
            let open_slots = slots.saturating_sub(withheld);
            let fits_ahead = refill
                && withheld == 0
                && self.load.is_uniform_with(record)
                && quick_us
                    .is_some_and(|cost| self.load.quick_us + i64::from(cost) <= self.load.budget_us(slots));

            if following {
                if quick_us.is_none() {
                    self.forbid_following(task);
                } else if fits_ahead && self.takes_jobs(lane, out) {
                    self.send(task, quick_us, out);
                } else {
                    may_follow = false;
                }
            } else if lane == Lane::Constant {
                self.send(task, None, out);
            } else if let Some(failure) = self.broken(lane) {
                self.end(task, Outcome::Failed(failure), out);
            } else if record.alone && withheld > 0 {
                return;
            } else if self.needs_berth(record) {
                if !self.load.has_unclaimed_slots_for(record, open_slots) {
                    return;
                }
                self.send_to_berth(task, out);
            } else if (fits_ahead || self.load.has_slots_for(record, open_slots))
                && self.takes_jobs(lane, out)
            {
                self.send(task, quick_us, out);
            } else {
                return;
            }
        }
    }

    /// What the attempt is expected to cost, if that is little. Inputs that are copied count as a
    /// result does, since those that were spilled are back in memory while their job waits.
    fn quick_us(&self, record: &Record) -> Option<u32> {
        let cost_us = self.functions.cost_us(&record.function).or(record.expected_us.map(u64::from))?;
        let cost_us = record.needs().try_fold(cost_us, |cost_us, input| {
            let size_bytes = self.results.get(&input).map_or(0, |held| held.size_bytes);
            (cost_us <= QUICK_US).then(|| cost_us + 1 + size_bytes.min(SHARED_VALUE_BYTES) / 1000)
        })?;
        (cost_us <= QUICK_US && !record.is_actor() && !self.needs_berth(record))
            .then(|| cost_us.max(LEAST_COST_US) as u32)
    }

    pub(super) fn forbid_following(&mut self, task: TaskId) {
        if let Some(record) = self.attempts.get_mut(&task) {
            record.may_follow = false;
            self.restage(task);
        }
    }

    pub(super) fn send(&mut self, task: TaskId, quick_us: Option<u32>, out: &mut Out) {
        let ticket = Ticket(self.next_ticket);
        self.next_ticket += 1;
        let Some(record) = self.attempts.get(&task) else { return };
        let maker =
            |input| self.attempts.get(&input).and_then(|record| record.flight()).map(|flight| flight.ticket);
        let inputs = record.inputs.iter().map(|input| match &input.source {
            Source::Inline(value) => (input.task, Supply::Inline(value.clone())),
            _ if record.missing == 0 => (input.task, Supply::Stored),
            _ => (input.task, maker(input.task).map_or(Supply::Stored, Supply::Prior)),
        });
        let lane = record.lane;
        let announced = record.alone && lane != Lane::Constant && !self.can_kill(lane);
        if announced {
            let (attempt, elapsed) = (record.attempt, Default::default());
            self.tell_if_up(FromWorker::Running { task, attempt, elapsed }, out);
        }
        out.push(Instruction::Send(Dispatch {
            lane,
            ticket,
            task,
            key: record.key.clone(),
            function: record.function.clone(),
            arguments: record.arguments.clone(),
            inputs: inputs.collect(),
            actor: record.is_actor(),
            grant: self.native_grant(record),
            announced,
        }));

        let Some(record) = self.attempts.get_mut(&task) else { return };
        let parked = record.missing > 0;
        let leads = lane == Lane::Python && quick_us.is_some() && is_plain(record);
        let queue = if parked { &mut self.followers } else { &mut self.ready };
        queue.remove(&(record.precedence, task));
        record.stage = Stage::Sent(Flight::new(ticket, quick_us, parked, leads));
        self.load.count(record, 1);
        self.tickets.insert(ticket, task);
        if leads {
            self.recount(task, 0, -1);
        }
    }
}
