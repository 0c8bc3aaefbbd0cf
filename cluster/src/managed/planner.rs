//! How many groups of workers a cluster should have, and which it can spare. It does no I/O.

use std::{
    cmp::Reverse,
    collections::HashMap,
    time::{Duration, Instant},
};

use whimbrel_protocol::message::{Demand, WorkerInfo, WorkerStatus};

/// The share of the memory that results may fill before more workers are wanted.
const MEMORY_SHARE: f64 = 0.6;
/// A successor is asked for when a quarter of a group's time is left, or this much.
const LONGEST_OVERLAP: Duration = Duration::from_secs(600);

/// The size that a cluster is to have, in groups.
#[derive(Clone, Debug, PartialEq)]
pub struct Sizing {
    pub minimum: usize,
    pub maximum: usize,
    /// Whether groups that end or expire are replaced.
    pub adapts: bool,
    /// How often the size is looked at.
    pub interval: Duration,
    /// How long a group must be spare before it is given back.
    pub patience: Duration,
    /// It grows until the work at hand would be done in this time.
    pub target_duration: Duration,
}

impl Sizing {
    pub fn fixed(count: usize) -> Self {
        Self { adapts: false, ..Self::between(count, count) }
    }

    /// With Dask's default times.
    pub fn between(minimum: usize, maximum: usize) -> Self {
        let [interval, patience, target_duration] = [1, 3, 5].map(Duration::from_secs);
        Self { minimum, maximum, adapts: true, interval, patience, target_duration }
    }
}

/// Workers that start and end together. One with none has been asked for, and has yet to join.
pub(crate) struct Group<'a> {
    pub(crate) name: String,
    pub(crate) workers: Vec<&'a WorkerInfo>,
}

impl<'a> Group<'a> {
    /// The workers that `--name` gives this name, with a number after it if there are several.
    pub(crate) fn named(name: &str, workers: &'a [WorkerInfo]) -> Self {
        let belongs = |worker: &&WorkerInfo| {
            worker.spec.name.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        };
        Self { name: name.into(), workers: workers.iter().filter(belongs).collect() }
    }

    fn sum(&self, part: impl Fn(&WorkerInfo) -> u64) -> u64 {
        self.workers.iter().map(|worker| part(worker)).sum()
    }

    fn is_busy(&self) -> bool {
        self.workers.iter().any(|worker| worker.attempts > 0)
    }

    fn time_left(&self) -> Option<Duration> {
        self.workers.iter().filter_map(|worker| worker.spec.time_left).min()
    }
}

pub(crate) struct Plan<'a> {
    pub(crate) start: usize,
    pub(crate) stop: Vec<&'a Group<'a>>,
}

struct Record {
    /// When it last had a task, or was last among those that are wanted.
    needed_at: Instant,
    finished: u64,
    first_time_left: Option<Duration>,
    has_joined: bool,
    /// It was idle and had too little time for a task, so another may have taken its place.
    is_superseded: bool,
}

impl Record {
    /// Whether the group's time is nearly up, or its workers are leaving or gone.
    fn is_ending(&self, group: &Group<'_>) -> bool {
        let times = group.time_left().zip(self.first_time_left);
        times.is_some_and(|(left, first)| left <= LONGEST_OVERLAP.min(first / 4))
            || (times.is_some() && group.workers.iter().all(|worker| worker.status == WorkerStatus::Retiring))
            || (self.has_joined && group.workers.is_empty())
    }

    /// Whether the group has too little time left for a task that a fresh one could run.
    fn is_too_short(&self, group: &Group<'_>, demand: &Demand) -> bool {
        let times = group.time_left().zip(self.first_time_left).zip(demand.unmet_time_request);
        self.is_superseded || times.is_some_and(|((left, first), request)| left < request && request <= first)
    }
}

#[derive(Default)]
pub(crate) struct Planner {
    /// The slots and memory of the largest group so far. Until one has joined, they are 0.
    slots: u64,
    memory_bytes: u64,
    records: HashMap<String, Record>,
}

impl Planner {
    /// For groups whose size is known before any has joined.
    pub(crate) fn with_slots(slots: u64) -> Self {
        Self { slots, ..Self::default() }
    }

    /// `groups` come in the order of their start.
    pub(crate) fn plan<'a>(
        &mut self,
        now: Instant,
        sizing: &Sizing,
        demand: &Demand,
        groups: &'a [Group<'a>],
    ) -> Plan<'a> {
        self.observe(now, demand, groups);
        let is_ending = |group: &Group<'_>| self.records[&group.name].is_ending(group);
        let (expiring, mut lasting): (Vec<_>, Vec<_>) = groups.iter().partition(|group| {
            sizing.adapts && (is_ending(group) || self.records[&group.name].is_too_short(group, demand))
        });
        let wanted = self.wanted(sizing, demand, groups);
        // These may work on for most of their time, so their successors must fit under the maximum.
        let working_on = expiring.iter().filter(|group| group.is_busy() && !is_ending(group)).count();
        let start = wanted.min(sizing.maximum.saturating_sub(working_on)).saturating_sub(lasting.len());
        if lasting.len() <= wanted {
            for group in &lasting {
                self.records.entry(group.name.clone()).and_modify(|record| record.needed_at = now);
            }
        }
        let is_spare = |group: &Group<'_>| {
            !group.is_busy() && now.duration_since(self.records[&group.name].needed_at) >= sizing.patience
        };

        // Those that have not joined go first, then the least busy, the emptiest and the newest.
        lasting.reverse();
        lasting.sort_by_key(|group| {
            let bytes = group.sum(|worker| worker.replica_bytes);
            (!group.workers.is_empty(), group.sum(|worker| worker.attempts), bytes)
        });
        let (over, under) = lasting.split_at(lasting.len().saturating_sub(sizing.maximum));
        let spare = under.iter().filter(|group| is_spare(group)).take(under.len().saturating_sub(wanted));
        let expired = expiring.iter().filter(|group| is_spare(group));
        let mut stop: Vec<_> = over.iter().chain(spare).chain(expired).copied().collect();

        // Results need somewhere to go.
        let is_heir = |group: &&Group<'_>| {
            !group.workers.is_empty() && stop.iter().all(|leaving| leaving.name != group.name)
        };
        if !groups.iter().any(|group| is_heir(&group)) {
            stop.sort_by_key(|group| Reverse(group.sum(|worker| worker.replicas)));
            if stop.first().is_some_and(|group| group.sum(|worker| worker.replicas) > 0) {
                stop.remove(0);
            }
        }
        Plan { start, stop }
    }

    fn observe(&mut self, now: Instant, demand: &Demand, groups: &[Group<'_>]) {
        let mut before = std::mem::take(&mut self.records);
        for group in groups {
            self.slots = self.slots.max(group.sum(|worker| worker.spec.slots.into()));
            let memory_bytes = group.sum(|worker| worker.spec.memory_limit_bytes.unwrap_or(0));
            self.memory_bytes = self.memory_bytes.max(memory_bytes);
            let finished = group.sum(|worker| worker.finished);
            let fresh = Record {
                needed_at: now,
                finished,
                first_time_left: None,
                has_joined: false,
                is_superseded: false,
            };
            let mut record = before.remove(&group.name).unwrap_or(fresh);
            if std::mem::replace(&mut record.finished, finished) != finished || group.is_busy() {
                record.needed_at = now;
            }
            record.first_time_left = record.first_time_left.or(group.time_left());
            record.has_joined |= !group.workers.is_empty();
            record.is_superseded |= !group.is_busy() && record.is_too_short(group, demand);
            self.records.insert(group.name.clone(), record);
        }
    }

    fn wanted(&self, sizing: &Sizing, demand: &Demand, groups: &[Group<'_>]) -> usize {
        let in_time = demand.work.div_duration_f64(sizing.target_duration).ceil().max(1.0) as u64;
        let slots = demand.slots.min(in_time).max(demand.least_slots);
        let for_work = if self.slots == 0 { slots.min(1) } else { slots.div_ceil(self.slots) };

        let total = |part: fn(&WorkerInfo) -> u64| groups.iter().map(|group| group.sum(part)).sum::<u64>();
        let for_bytes = match self.memory_bytes {
            0 => 0.0,
            each => total(|worker| worker.replica_bytes) as f64 / (MEMORY_SHARE * each as f64),
        };
        let for_results = total(|worker| worker.replicas).min(1).max(for_bytes.ceil() as u64);
        (for_work.max(for_results) as usize).max(sizing.minimum).min(sizing.maximum)
    }
}

#[cfg(test)]
mod tests {
    use whimbrel_protocol::{
        Address, WorkerId,
        message::{Contact, WorkerSpec},
    };

    use super::*;

    /// A group's name, with the minutes that its worker has left and its attempts, unless it has no worker.
    type Seen<'a> = (&'a str, Option<(u64, u64)>);

    fn worker(name: &str, (minutes, attempts): (u64, u64)) -> WorkerInfo {
        let spec = WorkerSpec {
            contact: Contact { id: WorkerId::random(), address: Address::tcp("host", 1), local: None },
            name: name.into(),
            hostname: String::new(),
            pid: 0,
            slots: 1,
            memory_limit_bytes: None,
            resources: Vec::new(),
            runs_python: true,
            native_functions: Vec::new(),
            local_directory: String::new(),
            time_left: Some(Duration::from_secs(60 * minutes)),
        };
        let (usage, versions, replicas, replica_bytes, finished, silent_for) = Default::default();
        let status = WorkerStatus::Running;
        WorkerInfo { spec, status, usage, versions, attempts, replicas, replica_bytes, finished, silent_for }
    }

    /// How many groups start and which stop, while there is work for one slot.
    fn plan(
        planner: &mut Planner,
        maximum: usize,
        unmet: Option<u64>,
        seen: &[Seen<'_>],
    ) -> (usize, Vec<String>) {
        let workers: Vec<_> = seen.iter().filter_map(|(name, state)| Some(worker(name, (*state)?))).collect();
        let groups: Vec<_> = seen.iter().map(|(name, _)| Group::named(name, &workers)).collect();
        let unmet_time_request = unmet.map(|minutes| Duration::from_secs(60 * minutes));
        let demand = Demand { least_slots: 1, unmet_time_request, ..Demand::default() };
        let sizing = Sizing { patience: Duration::ZERO, ..Sizing::between(0, maximum) };
        let plan = planner.plan(Instant::now(), &sizing, &demand, &groups);
        (plan.start, plan.stop.iter().map(|group| group.name.clone()).collect())
    }

    #[test]
    fn a_successor_keeps_its_place_in_the_queue_when_the_old_group_ends() {
        let planner = &mut Planner::with_slots(1);
        assert_eq!(plan(planner, 1, None, &[("a", Some((60, 1)))]), (0, vec![]));
        assert_eq!(plan(planner, 1, None, &[("a", Some((9, 1)))]), (1, vec![]));
        assert_eq!(plan(planner, 1, None, &[("a", None), ("b", None)]), (0, vec!["a".into()]));
    }

    #[test]
    fn long_tasks_do_not_take_a_cluster_above_its_maximum() {
        let planner = &mut Planner::with_slots(1);
        plan(planner, 1, None, &[("a", Some((60, 1)))]);
        assert_eq!(plan(planner, 1, Some(50), &[("a", Some((45, 1)))]), (0, vec![]));
        assert_eq!(plan(planner, 2, Some(50), &[("a", Some((45, 1)))]), (1, vec![]));
    }

    #[test]
    fn a_long_task_is_not_stopped_for_the_group_that_had_no_time_for_it() {
        let planner = &mut Planner::with_slots(1);
        plan(planner, 1, None, &[("a", Some((60, 1)))]);
        assert_eq!(plan(planner, 1, Some(50), &[("a", Some((45, 0)))]).0, 1);
        assert_eq!(plan(planner, 1, None, &[("a", Some((44, 3))), ("b", Some((60, 1)))]), (0, vec![]));
    }

    #[test]
    fn only_the_groups_that_lack_the_time_are_replaced() {
        let planner = &mut Planner::with_slots(1);
        plan(planner, 2, None, &[("a", Some((60, 1))), ("b", Some((60, 1)))]);
        let seen = [("a", Some((45, 0))), ("b", Some((55, 0)))];
        assert_eq!(plan(planner, 2, Some(50), &seen), (0, vec!["a".into()]));
    }
}
