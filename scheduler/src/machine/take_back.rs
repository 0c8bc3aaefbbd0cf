//! Taking back tasks that were sent ahead. A task moves only once its worker has returned it.

use std::{cmp::Reverse, time::Duration};

use smallvec::SmallVec;
use whimbrel_protocol::{Attempt, TaskId, WorkerId, message::ToWorker};

use super::{
    Machine,
    load::{AHEAD_US, Run, WorkerIndex},
    placement::SAMPLE,
    task::TaskIndex,
};

/// What moving a task costs in messages. A shorter wait is not worth it.
const MOVE_US: u64 = 500;
/// How many of one worker's runs are looked at in one search.
const SEARCH_LIMIT: usize = 8192;
/// How many workers are searched at one time.
const VICTIMS: usize = 4;

impl Machine {
    pub(super) fn recall(&mut self, worker: WorkerIndex, task: TaskId, thief: Option<WorkerId>) {
        let ask = |run: &mut Run| {
            // Its peers may have started, and would wait for it.
            if run.rank.is_some() {
                return None;
            }
            run.thief = thief;
            (!std::mem::replace(&mut run.recalled, true) && run.started_at.is_none()).then_some(run.attempt)
        };
        if let Some(attempt) = self.workers.update_run(worker, task, ask).flatten() {
            self.workers.send(worker, ToWorker::TakeBack { task, attempt });
        }
    }

    /// The runs that could start elsewhere.
    fn movable(&self, worker: WorkerIndex) -> impl Iterator<Item = (TaskIndex, &Run)> {
        let runs = self.workers[worker].runs.values().rev().take(SEARCH_LIMIT);
        runs.filter(|run| run.started_at.is_none() && !run.recalled && !run.follows && run.rank.is_none())
            .filter_map(|run| Some((run.task?, run)))
    }

    /// An attempt turns out to be slow. If every slot is held like that, what waits behind goes back
    /// to the queues.
    pub(super) fn on_running(
        &mut self,
        worker: WorkerIndex,
        id: TaskId,
        attempt: Attempt,
        elapsed: Duration,
    ) {
        let Some(run) = self.workers[worker].runs.get(&id).filter(|run| run.attempt == attempt) else {
            return;
        };
        // What has run for this long is likely to run as long again.
        let elapsed_us = elapsed.as_micros().min(1 << 40) as u64;
        if let Some(task) = run.task
            && let Some(duration_us) = &mut self.functions[self.tasks[task].function].measured.duration_us
        {
            *duration_us = elapsed_us.max(*duration_us);
        }
        self.observe_running(worker, id, elapsed_us);
        let started_at = self.now.saturating_sub(elapsed);
        self.workers.update_run(worker, id, |run| {
            run.started_at = Some(started_at);
            run.follows = false;
            run.cost_us = run.cost_us.max(elapsed_us).max(AHEAD_US);
        });
        if self.workers[worker].load.running >= self.workers[worker].slots() {
            let stuck = self.movable(worker).filter(|(task, _)| !self.is_anchored(*task));
            for id in stuck.map(|(task, _)| self.tasks[task].id).collect::<Vec<_>>() {
                self.recall(worker, id, None);
            }
        }
    }

    /// Moves work from crowded workers to those that the queues have nothing for.
    pub(super) fn feed_idle_workers(&mut self) {
        if self.workers.idle.is_empty() || self.agenda.undrawn {
            return;
        }
        for _ in 0..VICTIMS.min(self.workers.crowded.len()) {
            self.workers.next_victim = (self.workers.next_victim + 1) % self.workers.crowded.len();
            let victim = self.workers.crowded[self.workers.next_victim];
            let worker = &mut self.workers[victim];
            if worker.load.recalling == 0 && worker.wait_us() > 2 * MOVE_US && self.now >= worker.next_search
            {
                // Searches take at most about a hundredth of the scheduler's time.
                let runs = worker.runs.len().min(SEARCH_LIMIT) as u64;
                worker.next_search = self.now + Duration::from_micros(runs / 16 * 80);
                self.share_out(victim);
            }
        }
    }

    fn share_out(&mut self, victim: WorkerIndex) {
        let mut movable: Vec<_> = self.movable(victim).map(|(task, run)| (task, run.cost_us)).collect();
        movable.sort_by_cached_key(|(task, _)| Reverse(self.tasks[*task].precedence()));
        let worker = &self.workers[victim];
        let (slots, mut backlog_us) = (worker.slots(), worker.load.backlog_us);
        let mut surplus = worker.load.occupied - slots;
        // Each with the work and the count of tasks that this search has found for it.
        let mut thieves: SmallVec<[(WorkerIndex, u64, u64); SAMPLE]> =
            self.workers.idle.iter().rev().take(SAMPLE).map(|&thief| (thief, 0, 0)).collect();
        for (task, cost_us) in movable {
            let class = self.tasks[task].class;
            self.classes[class].refresh(&self.workers);
            let class = &self.classes[class];
            if thieves.len() < 4 * SAMPLE
                && !thieves.iter().any(|(thief, ..)| class.admits(*thief, &self.workers[*thief]))
            {
                let fitting = class
                    .eligible()
                    .iter()
                    .take(SEARCH_LIMIT)
                    .find(|thief| self.workers.idle.contains(*thief));
                thieves.extend(
                    fitting
                        .filter(|thief| thieves.iter().all(|(known, ..)| known != *thief))
                        .map(|&thief| (thief, 0, 0)),
                );
            }
            let start_us = |&(thief, work_us, count): &(WorkerIndex, u64, u64)| {
                let worker = &self.workers[thief];
                let is_full = worker.load.occupied + count >= worker.slots();
                let wait_us = if is_full { (worker.load.backlog_us + work_us) / worker.slots() } else { 0 };
                (wait_us + MOVE_US).saturating_add(self.transfer_us(task, thief))
            };
            let able = thieves.iter_mut().filter(|(thief, ..)| self.admits(task, *thief));
            let Some(best) = able.min_by_key(|thief| start_us(thief)) else { continue };
            if start_us(best) < backlog_us.saturating_sub(cost_us) / slots {
                best.1 += cost_us.saturating_add(self.transfer_us(task, best.0)).min(1 << 40);
                best.2 += 1;
                backlog_us -= cost_us;
                self.recall(victim, self.tasks[task].id, Some(self.workers[best.0].id()));
                surplus -= 1;
                if surplus == 0 {
                    return;
                }
            }
        }
    }
}
