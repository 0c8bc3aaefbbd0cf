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
        self.observe(now, groups);
        let (expiring, mut lasting): (Vec<_>, Vec<_>) =
            groups.iter().partition(|group| sizing.adapts && self.expires(group, demand));
        let wanted = self.wanted(sizing, demand, groups);
        if lasting.len() <= wanted {
            for group in &lasting {
                self.records.entry(group.name.clone()).and_modify(|record| record.needed_at = now);
            }
        }
        let is_spare = |group: &Group<'_>| {
            group.sum(|worker| worker.attempts) == 0
                && now.duration_since(self.records[&group.name].needed_at) >= sizing.patience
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
        Plan { start: wanted.saturating_sub(lasting.len()), stop }
    }

    fn observe(&mut self, now: Instant, groups: &[Group<'_>]) {
        let mut before = std::mem::take(&mut self.records);
        for group in groups {
            self.slots = self.slots.max(group.sum(|worker| worker.spec.slots.into()));
            let memory_bytes = group.sum(|worker| worker.spec.memory_limit_bytes.unwrap_or(0));
            self.memory_bytes = self.memory_bytes.max(memory_bytes);
            let finished = group.sum(|worker| worker.finished);
            let fresh = Record { needed_at: now, finished, first_time_left: None };
            let mut record = before.remove(&group.name).unwrap_or(fresh);
            if std::mem::replace(&mut record.finished, finished) != finished
                || group.sum(|worker| worker.attempts) > 0
            {
                record.needed_at = now;
            }
            record.first_time_left = record.first_time_left.or(group.time_left());
            self.records.insert(group.name.clone(), record);
        }
    }

    /// Whether it is near its end, or too near for a task that a fresh one could run.
    fn expires(&self, group: &Group<'_>, demand: &Demand) -> bool {
        let Some((left, first)) = group.time_left().zip(self.records[&group.name].first_time_left) else {
            return false;
        };
        left <= LONGEST_OVERLAP.min(first / 4)
            || demand.unmet_time_request.is_some_and(|request| request <= first)
            || group.workers.iter().all(|worker| worker.status == WorkerStatus::Retiring)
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
