//! Moving results on purpose: for a worker that retires, and to replicate or rebalance.
//!
//! Each of these states what should hold and is looked at again until it does, so a copy that is
//! lost with a link or a worker is simply ordered anew.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use whimbrel_protocol::{TaskId, WorkerId, message::ToWorker};

use super::{
    Machine,
    load::{Retiring, WorkerIndex},
    task::{State, TaskIndex},
};

/// After this many failed copies for one request, a result stays where it is.
const COPY_TRIES: u8 = 20;
/// The count of a result that can never be copied.
const HOPELESS: u8 = u8::MAX;

/// The copies on order, each with the worker that gives up its replica when it is made.
#[derive(Default)]
pub(super) struct Copies(FxHashMap<(TaskId, WorkerIndex), Option<WorkerId>>);

impl Copies {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn abandon(&mut self, target: WorkerIndex) {
        self.0.retain(|(_, other), _| *other != target);
    }
}

impl Machine {
    fn order_copy(&mut self, task: TaskIndex, target: WorkerIndex, moved_from: Option<WorkerId>) {
        let id = self.tasks[task].id;
        if let Some(stored) = self.tasks[task].stored()
            && !self.workers[target].runs.contains_key(&id)
            && self.copies.0.insert((id, target), moved_from).is_none()
        {
            let holders = self.workers.introduce(target, &stored.replicas[..stored.replicas.len().min(3)]);
            self.workers.send(target, ToWorker::Copy { task: id, size_bytes: stored.size_bytes, holders });
        }
    }

    /// `failed` says whether the failure will last.
    pub(super) fn copy_ended(&mut self, worker: WorkerIndex, id: TaskId, failed: Option<bool>) {
        let Some(moved_from) = self.copies.0.remove(&(id, worker)) else { return };
        let Some(task) = self.tasks.find(id) else { return };
        match (failed, &mut self.tasks[task].state) {
            (Some(lasting), State::Done(stored)) => {
                stored.copy_failures =
                    if lasting { HOPELESS } else { stored.copy_failures.saturating_add(1).min(HOPELESS - 1) };
                self.workers[worker].copy_failures += u64::from(!lasting);
            }
            (None, State::Done(stored)) if stored.replicas.contains(&worker) => {
                stored.copy_failures = 0;
                self.workers[worker].copy_failures = 0;
                if let Some(source) = moved_from.and_then(|source| self.workers.find(source)) {
                    self.drop_replica(task, source);
                }
            }
            _ => {}
        }
        self.goals_stale |= failed.is_none() && self.copies.is_empty();
    }

    /// Forgets orders that will get no answer, since the result has been made or freed meanwhile.
    pub(super) fn prune_copies(&mut self) {
        let Self { tasks, workers, .. } = self;
        self.copies.0.retain(|(id, target), _| {
            let stored = tasks.find(*id).and_then(|task| tasks[task].stored());
            stored.is_some_and(|stored| !stored.replicas.contains(target))
                && !workers[*target].runs.contains_key(id)
        });
    }

    /// Frees one replica, unless it is the last.
    fn drop_replica(&mut self, task: TaskIndex, worker: WorkerIndex) {
        if self.tasks[task]
            .stored()
            .is_some_and(|stored| stored.replicas.len() > 1 && stored.replicas.contains(&worker))
        {
            self.remove_replica(task, worker);
            self.workers.free(worker, self.tasks[task].id);
        }
    }

    /// The named workers that take work, each with the bytes that it holds.
    fn targets(&self, names: &[String]) -> Vec<(WorkerIndex, u64)> {
        let open = self.workers.named(names).filter(|(_, worker)| worker.takes_work());
        open.map(|(index, worker)| (index, worker.replica_bytes)).collect()
    }

    /// Lets a new request try again where an earlier one gave up.
    pub(super) fn forgive_copies(&mut self, tasks: &[TaskIndex]) {
        for &task in tasks {
            if let State::Done(stored) = &mut self.tasks[task].state
                && stored.copy_failures != HOPELESS
            {
                stored.copy_failures = 0;
            }
        }
    }

    pub(super) fn retire(&mut self, worker: WorkerIndex, how: Retiring) {
        self.forgive_copies(&Vec::from_iter(self.workers[worker].replicas.iter().copied()));
        let retiring = &mut self.workers[worker].retiring;
        *retiring = if *retiring == Some(Retiring::Leaving) { *retiring } else { Some(how) };
        self.workers.epoch += 1;
        self.workers.reclassify(worker);
        self.goals_stale = true;
        for id in self.workers[worker].runs.keys().copied().collect::<Vec<_>>() {
            self.recall(worker, id, None);
        }
    }

    /// Closes each retiring worker once no result is on retiring workers alone.
    pub(super) fn hand_over(&mut self) {
        let retiring =
            self.workers.iter().filter(|(_, worker)| worker.retiring.is_some() && worker.link.is_some());
        for worker in retiring.map(|(index, _)| index).collect::<Vec<_>>() {
            let stays = |holder: &WorkerIndex| {
                self.workers[*holder].retiring.is_none() && self.workers[*holder].link.is_some()
            };
            let at_risk = |task: &TaskIndex| {
                self.tasks[*task].stored().is_some_and(|stored| !stored.replicas.iter().any(stays))
            };
            let (stuck, movable): (Vec<_>, Vec<_>) =
                (self.workers[worker].replicas.iter().copied().filter(at_risk)).partition(|task| {
                    self.tasks[*task].stored().is_some_and(|stored| stored.copy_failures >= COPY_TRIES)
                });
            let has_heir = self.workers.iter().any(|(_, other)| other.retiring.is_none());
            if has_heir && !movable.is_empty() {
                self.spread_copies(&movable);
            } else if self.workers[worker].retiring == Some(Retiring::Asked)
                && (!movable.is_empty() || stuck.iter().any(|task| self.is_scattered(*task)))
            {
                self.workers[worker].retiring = None;
                self.workers.epoch += 1;
                self.workers.reclassify(worker);
            } else {
                self.close_worker(worker, "it was retired");
            }
        }
    }

    /// Orders one copy of each result that has none on order, to the emptiest worker.
    fn spread_copies(&mut self, tasks: &[TaskIndex]) {
        let mut targets = self.targets(&[]);
        let ordered: rustc_hash::FxHashSet<TaskId> = self.copies.0.keys().map(|(id, _)| *id).collect();
        for &task in tasks {
            if !ordered.contains(&self.tasks[task].id)
                && let Some((target, bytes)) = targets
                    .iter_mut()
                    .min_by_key(|(target, bytes)| (self.workers[*target].copy_failures, *bytes))
            {
                *bytes += self.tasks[task].stored().map_or(0, |stored| stored.size_bytes.max(1));
                self.order_copy(task, *target, None);
            }
        }
    }

    /// One step towards `wanted` replicas of each result. Says whether that holds now.
    pub(super) fn replicate(
        &mut self,
        tasks: &[TaskIndex],
        wanted: Option<u32>,
        names: &[String],
        trim: bool,
    ) -> Result<bool, String> {
        let mut targets = self.targets(names);
        if targets.is_empty() {
            return Err(if names.is_empty() {
                "there are no workers".into()
            } else {
                format!("no worker is named {}", names.join(" or "))
            });
        }
        let wanted = wanted.map_or(targets.len(), |wanted| (wanted as usize).clamp(1, targets.len()));
        let mut holds = true;
        for &task in tasks {
            let id = self.tasks[task].id;
            let (replicas, size_bytes) = match &self.tasks[task].state {
                State::Done(stored) if stored.copy_failures >= COPY_TRIES => {
                    return Err(format!("{} cannot be copied to another worker", self.key_of(task)));
                }
                State::Done(stored) => (stored.replicas.clone(), stored.size_bytes),
                State::Failed(failure) => {
                    return Err(format!("{} has no result: {failure}", self.key_of(task)));
                }
                _ => {
                    holds = false;
                    continue;
                }
            };
            // Those that have it come first, then those that it is on its way to, then the emptiest.
            targets.sort_by_key(|(target, bytes)| {
                (
                    !replicas.contains(target),
                    !self.copies.0.contains_key(&(id, *target)),
                    self.workers[*target].copy_failures,
                    *bytes,
                )
            });
            for (position, (target, bytes)) in targets.iter_mut().enumerate() {
                match (position < wanted, replicas.contains(target)) {
                    (true, false) => {
                        holds = false;
                        *bytes += size_bytes;
                        self.order_copy(task, *target, None);
                    }
                    (false, true) if trim => {
                        *bytes = bytes.saturating_sub(size_bytes);
                        self.drop_replica(task, *target);
                    }
                    _ => {}
                }
            }
        }
        Ok(holds)
    }

    /// Orders moves from the fullest workers to the emptiest, as long as they narrow the gap.
    pub(super) fn rebalance(&mut self, only: Option<&rustc_hash::FxHashSet<TaskIndex>>, names: &[String]) {
        let size_of = |machine: &Self, task: TaskIndex| {
            let stored = machine.tasks[task].stored().filter(|stored| !stored.resident)?;
            only.is_none_or(|only| only.contains(&task)).then_some(stored.size_bytes)
        };
        let mut loads = self.targets(names);
        let mean = loads.iter().map(|(_, bytes)| bytes).sum::<u64>() / loads.len().max(1) as u64;
        for source in 0..loads.len() {
            let worker = loads[source].0;
            let replicas = self.workers[worker]
                .replicas
                .iter()
                .filter_map(|&task| Some((Reverse(size_of(self, task)?), task)));
            let mut replicas: Vec<_> = replicas.collect();
            replicas.sort_unstable();
            for (Reverse(size_bytes), task) in replicas {
                let lacking =
                    (0..loads.len()).filter(|&other| !self.workers[loads[other].0].replicas.contains(&task));
                if let Some(target) = lacking.min_by_key(|&other| loads[other].1)
                    && loads[source].1 > mean
                    && loads[target].1 + size_bytes < loads[source].1
                    && !loads
                        .iter()
                        .any(|(other, _)| self.copies.0.contains_key(&(self.tasks[task].id, *other)))
                {
                    loads[source].1 -= size_bytes;
                    loads[target].1 += size_bytes;
                    self.order_copy(task, loads[target].0, Some(self.workers[worker].id()));
                }
            }
        }
    }
}
