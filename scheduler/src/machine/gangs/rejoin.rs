//! What becomes of the ranks that a worker lists as it opens a link.
//!
//! An attempt or a result of a rank is good only along with the rest of its gang's attempt, which
//! workers name by its token.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;
use whimbrel_protocol::{
    Attempt, TaskId,
    message::{GangToken, Inventory, Options, Outcome, ResultInfo},
};

use super::attempts::Cause;
use crate::machine::{
    AfterCommit, Machine,
    load::{Run, WorkerIndex},
    task::{State, TaskIndex},
};

/// Where each rank of one attempt was found, with its attempt if it still runs.
type Found = BTreeMap<usize, (WorkerIndex, Option<Attempt>)>;

impl Machine {
    /// Ends the runs of ranks that ended while their worker was away, and frees results that are stale.
    pub(in crate::machine) fn reconcile_ranks(
        &mut self,
        worker: WorkerIndex,
        live: &FxHashMap<TaskId, Attempt>,
        tokens: &[(TaskId, GangToken)],
        results: &mut Vec<(TaskId, ResultInfo)>,
    ) {
        let ended = self.workers[worker].runs.iter().filter(|(id, run)| live.get(id) != Some(&run.attempt));
        let ended: Vec<_> = ended.filter_map(|(id, run)| Some((*id, run.attempt, run.rank?.0))).collect();
        for (id, attempt, token) in ended {
            let made = results.iter().find(|(other, _)| *other == id && tokens.contains(&(id, token)));
            let finished =
                |(_, result): &(_, ResultInfo)| Outcome::Finished { result: result.clone(), duration_us: 0 };
            self.on_ended(worker, id, attempt, made.map_or(Outcome::Returned, finished));
        }
        self.free_ranks_unless(worker, results, |machine, task| {
            machine.workers[worker].replicas.contains(&task)
        });
    }

    fn free_ranks_unless(
        &mut self,
        worker: WorkerIndex,
        results: &mut Vec<(TaskId, ResultInfo)>,
        is_good: impl Fn(&Self, TaskIndex) -> bool,
    ) {
        results.retain(|(id, _)| {
            let stale = self.tasks.find(*id).is_some_and(|task| self.is_rank(task) && !is_good(self, task));
            if stale {
                self.workers.free(worker, *id);
            }
            !stale
        });
    }

    /// A rank's gang, and its number there.
    fn rank_by_id(&self, id: TaskId) -> Option<(TaskIndex, usize)> {
        let task = self.tasks.find(id)?;
        let index = *self.gangs.of_rank.get(&task)?;
        let edge = self.tasks[task].consumers.iter().find(|edge| edge.task == index)?;
        Some((index, edge.back as usize))
    }

    fn has_failed(&self, index: TaskIndex) -> bool {
        let mut tasks = self.tasks.inputs(index).chain([&self.tasks[index]]);
        tasks.any(|task| matches!(task.state, State::Failed(_)))
    }

    /// After a restart, carries on with each attempt of which every rank runs or has its result. The
    /// inventories are left with no rank but the results of those.
    pub(in crate::machine) fn resume_gangs(&mut self, mut inventories: Vec<(WorkerIndex, &mut Inventory)>) {
        let mut found = BTreeMap::<(TaskIndex, GangToken), Found>::new();
        for (worker, inventory) in &inventories {
            for &(id, token) in &inventory.ranks {
                let attempt = inventory.attempts.iter().find(|(other, ..)| *other == id).map(|found| found.1);
                let is_there = attempt.is_some() || inventory.results.iter().any(|(other, _)| *other == id);
                if let Some((index, rank)) = self.rank_by_id(id).filter(|_| is_there) {
                    found.entry((index, token)).or_default().insert(rank, (*worker, attempt));
                }
            }
        }
        let mut finished_on = FxHashMap::default();
        for ((index, token), found) in found {
            let gang = &self.gangs.all[&index];
            if found.len() == gang.ranks.len()
                && gang.attempt.is_none()
                && !self.gangs.musters.contains_key(&token)
                && !self.has_failed(index)
            {
                let finished = found.iter().filter(|(_, (_, attempt))| attempt.is_none());
                finished_on.extend(finished.map(|(rank, (worker, _))| (gang.ranks[*rank], *worker)));
                self.resume_attempt(index, token, &found);
            }
        }
        let mut failures = BTreeMap::new();
        for (worker, inventory) in &mut inventories {
            let worker = *worker;
            self.free_ranks_unless(worker, &mut inventory.results, |_, task| {
                finished_on.get(&task) == Some(&worker)
            });
            self.stop_other_ranks(worker, inventory);
            for (id, attempt, outcome) in std::mem::take(&mut inventory.unsettled) {
                let Some((index, rank)) = self.rank_by_id(id) else {
                    inventory.unsettled.push((id, attempt, outcome));
                    continue;
                };
                self.last_attempt = self.last_attempt.max(attempt);
                let (cause, settled) = failures.entry(index).or_insert((None, Vec::new()));
                settled.push(AfterCommit::Settle(self.workers[worker].id(), id, attempt));
                if let failed @ Cause::Failed(_) = Cause::of(outcome) {
                    cause.get_or_insert((rank, failed));
                }
            }
        }
        for (index, (cause, settled)) in failures {
            let is_news = self.gangs.all[&index].attempt.is_none() && !self.has_failed(index);
            if let Some((rank, cause)) = cause.filter(|_| is_news) {
                self.charge(index, rank, cause);
            }
            settled.into_iter().for_each(|settle| self.after_commit(settle));
        }
    }

    fn resume_attempt(&mut self, index: TaskIndex, token: GangToken, found: &Found) {
        self.open_attempt(
            index,
            token,
            found.values().map(|(worker, attempt)| attempt.and(Some(*worker))),
            true,
        );
        for (&rank, &(worker, attempt)) in found {
            let (task, Some(attempt)) = (self.gangs.all[&index].ranks[rank], attempt) else { continue };
            self.last_attempt = self.last_attempt.max(attempt);
            self.transition(task, State::Assigned { worker });
            let run = Run { rank: Some((token, rank as u32)), ..self.new_run(task, attempt) };
            self.workers.add_run(worker, self.tasks[task].id, run);
        }
    }

    /// Stops the ranks that are left of attempts that cannot go on.
    fn stop_other_ranks(&mut self, worker: WorkerIndex, inventory: &Inventory) {
        for (id, attempt, booking) in &inventory.attempts {
            if inventory.ranks.iter().any(|(rank, _)| rank == id)
                && !self.workers[worker].runs.contains_key(id)
            {
                self.last_attempt = self.last_attempt.max(*attempt);
                let booked = Some(Arc::new(Options { booking: booking.clone(), ..Options::default() }));
                let run = Run { booked, recalled: true, stopped: true, ..Run::detached(*attempt) };
                self.workers.add_run(worker, *id, run);
            }
        }
    }
}
