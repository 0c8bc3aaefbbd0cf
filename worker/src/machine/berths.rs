//! Who has which GPUs, and the executors that are dedicated to a rank or to some GPUs.
//!
//! A berth is a set of devices with whatever runs on them. A Python rank gets a berth with a fresh
//! executor, which ends with it. Python tasks that book GPUs share berths whose executors stay, with
//! their residents, until the devices are needed in another way. A device is in one berth at most,
//! and a berth lasts until its executor has died.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use whimbrel_protocol::{
    TaskId,
    message::{Failure, FailureKind, GPU, Outcome, PreparationId, ResultInfo},
};

use super::{
    Grant, Instruction, Lane, Machine, Out, Ticket,
    attempts::{Record, Stage},
};

/// Sums of fractions of a GPU are not exact.
const SLACK: f64 = 1e-9;

pub(super) struct Berth {
    /// Its own executor, or [`Lane::Native`].
    pub(super) lane: Lane,
    pub(super) devices: Vec<u32>,
    for_rank: bool,
    /// How many jobs it has ever been sent.
    sent: usize,
    prepared: Vec<PreparationId>,
    pub(super) jobs: BTreeSet<TaskId>,
    pub(super) residents: BTreeSet<TaskId>,
    phase: Phase,
}

#[derive(PartialEq)]
enum Phase {
    Open,
    /// It takes no more jobs.
    Draining,
    /// Its residents are being turned into bytes.
    Evacuating,
    /// Closed or killed. With a failure, the jobs that had started are to blame.
    Ending(Option<Arc<Failure>>),
}

enum Choice {
    Join(u32),
    Open(Vec<u32>),
    /// Until these berths have ended, or some other has room.
    Wait(Vec<u32>),
}

impl Record {
    fn gpus(&self) -> f64 {
        let resources = self.options.iter().flat_map(|options| &options.booking.resources);
        resources.filter(|(name, _)| name == GPU).map(|(_, amount)| amount).sum()
    }
}

impl Machine {
    /// How many devices the attempt is given. Calls reach an actor only in the main executor, and
    /// threads of this process have no environment of their own, so those get none.
    pub(super) fn devices_for(&self, record: &Record) -> usize {
        let in_main = record.lane == Lane::Python && (record.is_actor() || !self.config.can_kill);
        if self.config.gpus == 0 || record.lane == Lane::Constant || (in_main && record.rank.is_none()) {
            return 0;
        }
        ((record.gpus() - SLACK).ceil() as usize).min(self.config.gpus as usize)
    }

    /// The open berth in which most of the attempt's inputs are resident.
    fn home_of(&self, record: &Record) -> Option<u32> {
        if self.berths.is_empty() || record.lane != Lane::Python || record.is_actor() {
            return None;
        }
        let open = self.berths.iter().filter(|(_, berth)| berth.phase == Phase::Open);
        let bytes_in = |berth: &Berth| {
            let inputs = record.needs().filter(|input| berth.residents.contains(input));
            inputs.map(|input| self.results[&input].size_bytes).reduce(u64::saturating_add)
        };
        open.filter_map(|(id, berth)| Some((bytes_in(berth)?, *id))).max().map(|(_, id)| id)
    }

    pub(super) fn needs_berth(&self, record: &Record) -> bool {
        record.rank.is_some() || self.devices_for(record) > 0 || self.home_of(record).is_some()
    }

    /// The slots of ranks that have yet to start. Their peers may have, so nothing else may take them.
    pub(super) fn withheld_slots(&self) -> u32 {
        let ranks = self.ranks.keys().filter_map(|task| self.attempts.get(task));
        ranks
            .filter(|record| record.flight().is_none())
            .map(|record| record.slots)
            .fold(0, u32::saturating_add)
    }

    fn booked_in(&self, berth: &Berth) -> f64 {
        berth.jobs.iter().map(|task| self.attempts[task].gpus()).sum()
    }

    fn choose_berth(&self, record: &Record) -> Choice {
        let wanted = self.devices_for(record);
        let suits = |berth: &Berth| {
            berth.phase == Phase::Open
                && !berth.for_rank
                && record.rank.is_none()
                && berth.devices.len() == wanted
                && (berth.lane == Lane::Native) == (record.lane == Lane::Native)
        };
        let has_room = |berth: &Berth| {
            berth.jobs.is_empty() || self.booked_in(berth) + record.gpus() <= wanted as f64 + SLACK
        };
        if let Some(id) = self.home_of(record).filter(|_| record.rank.is_none()) {
            let home = &self.berths[&id];
            // A job that has seceded may be waiting for this one.
            let seceded = |task| self.attempts[task].flight().is_some_and(|flight| flight.seceded);
            if wanted == 0 || (suits(home) && has_room(home)) {
                return Choice::Join(id);
            } else if suits(home) && !home.jobs.iter().any(seceded) {
                return Choice::Wait(Vec::new());
            }
        }
        // The fullest, so that fractions leave whole devices free.
        let fitting = self.berths.iter().filter(|(_, berth)| suits(berth) && has_room(berth));
        if let Some((id, _)) = fitting.min_by_key(|(_, berth)| Reverse(berth.jobs.len())) {
            return Choice::Join(*id);
        }
        let is_free = |device: &u32| self.berths.values().all(|berth| !berth.devices.contains(device));
        let free: Vec<_> = (0..self.config.gpus).filter(is_free).take(wanted).collect();
        if free.len() == wanted {
            return Choice::Open(free);
        }

        // One that is in use is drained only if waiting for room would never help.
        let may_drain_busy = !self.berths.values().any(suits);
        let is_busy = |berth: &Berth| berth.phase == Phase::Open && self.booked_in(berth) > 0.0;
        let mut others: Vec<_> = (self.berths.iter())
            .filter(|(_, berth)| !berth.devices.is_empty() && (may_drain_busy || !is_busy(berth)))
            .collect();
        others.sort_by_key(|(_, berth)| {
            (self.booked_in(berth) > 0.0, berth.phase == Phase::Open, berth.jobs.len(), berth.residents.len())
        });
        let mut coming = free.len();
        let is_short = |(_, berth): &(_, &Berth)| {
            coming += berth.devices.len();
            coming - berth.devices.len() < wanted
        };
        Choice::Wait(others.into_iter().take_while(is_short).map(|(id, _)| *id).collect())
    }

    /// Sends a ready attempt that has its slots to a berth, or sets it aside until the next tick.
    pub(super) fn send_to_berth(&mut self, task: TaskId, out: &mut Out) {
        let record = &self.attempts[&task];
        let choice = if record.lane == Lane::Python && self.is_preparing() {
            self.want_python(out);
            Choice::Wait(Vec::new())
        } else {
            self.choose_berth(record)
        };
        let id = match choice {
            Choice::Join(id) => id,
            Choice::Open(devices) => self.open_berth(task, devices, out),
            Choice::Wait(drained) => {
                for (_, berth) in self.berths.iter_mut().filter(|(id, _)| drained.contains(id)) {
                    if berth.phase == Phase::Open {
                        berth.phase = Phase::Draining;
                    }
                }
                self.wind_down_berths(out);
                let Some(record) = self.attempts.get_mut(&task) else { return };
                self.ready.remove(&(record.precedence, task));
                record.stage = Stage::Berthless;
                return self.berthless.push(task);
            }
        };
        if let (Some(record), Some(berth)) = (self.attempts.get_mut(&task), self.berths.get_mut(&id)) {
            (record.lane, record.berth) = (berth.lane, Some(id));
            berth.jobs.insert(task);
            berth.sent += 1;
            self.send(task, None, out);
        }
    }

    fn open_berth(&mut self, task: TaskId, devices: Vec<u32>, out: &mut Out) -> u32 {
        let (record, id) = (&self.attempts[&task], self.next_berth);
        self.next_berth = id.wrapping_add(1);
        let lane = if record.lane == Lane::Native { Lane::Native } else { Lane::Dedicated(id) };
        if lane != Lane::Native {
            // Threads of this process have the main executor's modules already.
            let preparations = if self.config.can_kill { self.preparations.calls() } else { Vec::new() };
            let grant = Grant { rank: record.rank.clone(), devices: devices.clone() };
            out.push(Instruction::Dedicate { lane, grant, preparations });
        }
        let (for_rank, prepared) = (record.rank.is_some(), self.preparations.order().collect());
        let (jobs, residents, sent) = Default::default();
        self.berths.insert(
            id,
            Berth { lane, devices, for_rank, sent, prepared, jobs, residents, phase: Phase::Open },
        );
        id
    }

    /// What a Rust function is told, as it has no executor of its own to tell.
    pub(super) fn native_grant(&self, record: &Record) -> Option<Box<Grant>> {
        let berth = self.berths.get(&record.berth.filter(|_| record.lane == Lane::Native)?)?;
        Some(Box::new(Grant { rank: record.rank.clone(), devices: berth.devices.clone() }))
    }

    /// Moves berths towards their end, and lets those who waited for one try again.
    pub(super) fn tend_berths(&mut self, out: &mut Out) {
        for berth in self.berths.values_mut().filter(|berth| berth.phase == Phase::Open) {
            let is_stale = !self.preparations.order().eq(berth.prepared.iter().copied());
            if berth.for_rank || (is_stale && berth.lane != Lane::Native) {
                berth.phase = Phase::Draining;
            }
        }
        self.wind_down_berths(out);
        for task in std::mem::take(&mut self.berthless) {
            self.restage(task);
        }
    }

    fn wind_down_berths(&mut self, out: &mut Out) {
        self.berths.retain(|_, berth| berth.lane != Lane::Native || !berth.jobs.is_empty());
        for berth in self.berths.values_mut().filter(|berth| berth.jobs.is_empty()) {
            if berth.phase == Phase::Draining {
                berth.phase = Phase::Evacuating;
                out.extend(berth.residents.iter().map(|task| Instruction::Evacuate(berth.lane, *task)));
            }
            if berth.phase == Phase::Evacuating && berth.residents.is_empty() {
                berth.phase = Phase::Ending(None);
                out.push(Instruction::Close(berth.lane));
            }
        }
    }

    pub(super) fn evacuated(
        &mut self,
        lane: Lane,
        task: TaskId,
        outcome: Result<ResultInfo, Arc<Failure>>,
        out: &mut Out,
    ) {
        let Some(berth) = self.berth_of(lane).filter(|berth| berth.residents.contains(&task)) else { return };
        let devices = berth.devices.len();
        match outcome {
            Ok(result) => {
                berth.residents.remove(&task);
                self.residents -= 1;
                self.results
                    .entry(task)
                    .and_modify(|held| (held.size_bytes, held.resident) = (result.size_bytes, false));
                out.push(Instruction::Keep(task));
            }
            Err(failure) => {
                // Made again, it would be in a berth like this one, and these could never have it.
                for consumer in self.consumers(task).collect::<Vec<_>>() {
                    let is_barred = |record: &Record| {
                        let wanted = self.devices_for(record);
                        record.flight().is_none()
                            && (record.rank.is_some() || ![0, devices].contains(&wanted))
                    };
                    if self.attempts.get(&consumer).is_some_and(|record| is_barred(record)) {
                        self.end(consumer, Outcome::Failed(failure.clone()), out);
                    }
                }
                self.lose(vec![task], out);
            }
        }
    }

    fn berth_of(&mut self, lane: Lane) -> Option<&mut Berth> {
        let Lane::Dedicated(id) = lane else { return None };
        self.berths.get_mut(&id).filter(|berth| berth.lane == lane)
    }

    pub(super) fn is_ending(&self, lane: Lane) -> bool {
        self.berths.values().any(|berth| berth.lane == lane && matches!(berth.phase, Phase::Ending(_)))
    }

    pub(super) fn any_berth_ending(&self) -> bool {
        self.berths.values().any(|berth| matches!(berth.phase, Phase::Ending(_)))
    }

    /// How many residents the main executor has.
    pub(super) fn main_residents(&self) -> usize {
        self.residents as usize - self.berths.values().map(|berth| berth.residents.len()).sum::<usize>()
    }

    pub(super) fn kill_dedicated(&mut self, lane: Lane, blame: Option<Arc<Failure>>, out: &mut Out) {
        if let Some(berth) = self.berth_of(lane).filter(|berth| !matches!(berth.phase, Phase::Ending(_))) {
            berth.phase = Phase::Ending(blame);
            out.push(Instruction::Kill(lane));
        }
    }

    /// Kills every dedicated executor, and gives up their residents.
    pub(super) fn clear_berths(&mut self, out: &mut Out) {
        for lane in self.berths.values().map(|berth| berth.lane).collect::<Vec<_>>() {
            self.kill_dedicated(lane, None, out);
        }
        self.lose(self.berths.values().flat_map(|berth| &berth.residents).copied().collect(), out);
    }

    pub(super) fn dedicated_died(&mut self, lane: Lane, cause: &str, started: &[Ticket], out: &mut Out) {
        let Some(berth) = self.berth_of(lane) else { return };
        let blame = match std::mem::replace(&mut berth.phase, Phase::Ending(None)) {
            Phase::Ending(blame) => blame,
            _ => Some(Failure::shared(FailureKind::Crashed, format!("the executor {cause}"))),
        };
        let (jobs, residents) = (berth.jobs.clone(), Vec::from_iter(berth.residents.iter().copied()));
        let is_new = berth.sent == jobs.len();
        self.lose(residents, out);
        let has_started = |task: &&TaskId| {
            let flight = self.attempts[*task].flight();
            flight.is_some_and(|flight| flight.run.is_some() || started.contains(&flight.ticket))
        };
        let mut suspects: Vec<_> = jobs.iter().filter(has_started).copied().collect();
        // Were those that never started let off, an executor that cannot start would be tried for ever.
        if suspects.is_empty() && blame.is_some() && is_new {
            suspects.extend(&jobs);
        }
        for &task in &suspects {
            let crashed =
                blame.clone().map(|failure| Outcome::Crashed { failure, alone: suspects.len() == 1 });
            let outcome = self.attempts[&task].sealed_outcome().or(crashed).unwrap_or(Outcome::Returned);
            self.end(task, outcome, out);
        }
        for task in jobs.into_iter().filter(|task| !suspects.contains(task)) {
            self.requeue(task, out);
        }
        self.berths.retain(|_, berth| berth.lane != lane);
    }

    pub(super) fn validate_berths(&self) -> Result<(), String> {
        let mut devices = BTreeSet::new();
        for (&id, berth) in &self.berths {
            if !berth.devices.iter().all(|device| *device < self.config.gpus && devices.insert(*device)) {
                return Err("a device is in two berths, or is not this worker's".into());
            }
            let is_here = |task| self.attempts.get(task).is_some_and(|record| record.berth == Some(id));
            let is_resident = |task| self.results.get(task).is_some_and(|held| held.resident);
            if !berth.jobs.iter().all(is_here) || !berth.residents.iter().all(is_resident) {
                return Err(format!("berth {id} lists what it does not have"));
            }
        }
        for (task, record) in &self.attempts {
            let listed = |id| self.berths.get(&id).is_some_and(|berth| berth.jobs.contains(task));
            let is_lost = matches!(record.stage, Stage::Berthless) && !self.berthless.contains(task);
            if is_lost || !record.berth.is_none_or(listed) {
                return Err(format!("{task:?} is not listed with its berth, or as waiting for one"));
            }
        }
        let exists = |task| self.attempts.contains_key(task) || self.results.contains_key(task);
        if self.ranks.keys().all(exists) { Ok(()) } else { Err("a rank that has gone is listed".into()) }
    }
}
