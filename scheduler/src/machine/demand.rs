//! What the work at hand asks of a cluster that can change its size, and the time that workers have left.

use std::time::Duration;

use rustc_hash::FxHashMap;
use whimbrel_protocol::message::Demand;

use super::{HEARTBEAT, Machine};

impl Machine {
    /// Called once a heartbeat. A task that fitted a worker's time a moment ago may no longer.
    pub(super) fn count_down_workers(&mut self) {
        for index in self.workers.indices() {
            let worker = &mut self.workers[index];
            if let Some(leaves_at) = worker.leaves_at {
                // It has to hold until the next count.
                worker.spec.time_left = Some(leaves_at.saturating_sub(self.now + HEARTBEAT));
                self.workers.epoch += 1;
            }
        }
    }

    pub(super) fn demand(&mut self) -> Demand {
        let (mut demand, mut work_us) = (Demand::default(), 0u64);
        // A function that has never finished is likely to take as long as it has run so far.
        let mut longest_us = FxHashMap::default();
        for (_, worker) in self.workers.iter() {
            demand.slots += worker.load.occupied;
            work_us = work_us.saturating_add(worker.load.backlog_us);
            let runs = worker.runs.values().take(if worker.load.running > 0 { usize::MAX } else { 0 });
            for run in runs.filter(|run| run.started_at.is_some()) {
                if let Some(task) = run.task {
                    let longest = longest_us.entry(self.tasks[task].function).or_insert(0);
                    *longest = run.cost_us.max(*longest);
                }
            }
        }
        let staying = self.workers.iter().filter(|(_, worker)| worker.retiring.is_none());
        let staying: Vec<_> = staying.map(|(index, _)| index).collect();
        for index in Vec::from_iter(self.classes.waiting.iter().copied()) {
            self.classes[index].refresh(&self.workers);
            let Some((_, task)) = self.classes[index].head(&self.tasks) else { continue };
            let class = &self.classes[index];
            let fits_nowhere = class.eligible().is_empty() && !staying.is_empty();
            // A gang may need every worker, so one that lacks the time holds it up.
            if (fits_nowhere || class.needs.gang)
                && (staying.iter().map(|&worker| &self.workers[worker]))
                    .any(|worker| class.needs.suits(worker) && !class.needs.has_time(worker))
            {
                let requests = demand.unmet_time_request.into_iter().chain(class.needs.time_request);
                demand.unmet_time_request = requests.min();
            }
            if fits_nowhere {
                // More workers of the same kind would not run these either, unless time is all they lack.
                demand.least_slots = demand.least_slots.max(1);
                continue;
            }
            let slots = class.queued as u64
                * class.needs.booking.as_ref().map_or(1, |booking| u64::from(booking.slots));
            let so_far_us = longest_us.get(&self.tasks[task].function).copied().unwrap_or(0);
            let each_us = self.new_run(task, self.last_attempt).cost_us.max(so_far_us);
            demand.slots += slots;
            work_us = work_us.saturating_add(slots.saturating_mul(each_us));
        }
        demand.least_slots = demand.least_slots.max(self.largest_gang_slots());
        Demand { work: Duration::from_micros(work_us), ..demand }
    }
}
