//! The time after a restart, while the workers and clients of the last scheduler come back.
//!
//! Nothing is started or freed until all are back, or the grace period is over: a result that looks
//! lost may be on a worker that has yet to rejoin, and one that looks unwanted may belong to a batch
//! that has yet to be sent again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use whimbrel_protocol::{
    ClientNumber, TaskId, WorkerId,
    message::{Contact, FromWorker, Inventory},
};

use super::{Instruction, Machine, Record, task::State};

/// A client that is gone cannot be told from one that is slow, so this wait is shorter.
const CLIENT_GRACE: Duration = Duration::from_secs(10);
const PROBE_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Recovery {
    /// Those still awaited.
    pub workers: BTreeMap<WorkerId, Contact>,
    pub clients: BTreeSet<ClientNumber>,
    /// What each worker that is back has said.
    returned: BTreeMap<WorkerId, (Inventory, Vec<FromWorker>)>,
    cancels: Vec<(ClientNumber, Vec<TaskId>, bool)>,
    next_probe: Duration,
}

impl Recovery {
    pub(super) fn hold_inventory(&mut self, worker: WorkerId, inventory: Inventory) {
        self.workers.remove(&worker);
        self.returned.insert(worker, (inventory, Vec::new()));
    }

    pub(super) fn hold_reports(&mut self, worker: WorkerId, reports: Vec<FromWorker>) {
        self.returned.entry(worker).or_default().1.extend(reports);
    }

    pub(super) fn hold_cancel(&mut self, client: ClientNumber, tasks: Vec<TaskId>, force: bool) {
        self.cancels.push((client, tasks, force));
    }
}

impl Machine {
    pub fn is_recovering(&self) -> bool {
        self.recovery.is_some()
    }

    pub(super) fn stop_awaiting_worker(&mut self, id: WorkerId) {
        if self.recovery.as_mut().is_some_and(|recovery| recovery.workers.remove(&id).is_some()) {
            self.record(|_| Record::WorkerGone(id));
        }
    }

    pub(super) fn stop_awaiting_client(&mut self, client: ClientNumber) {
        if let Some(recovery) = &mut self.recovery {
            recovery.clients.remove(&client);
        }
    }

    pub(super) fn finish_recovery_if_due(&mut self) {
        let Some(recovery) = &mut self.recovery else { return };
        if self.now >= recovery.next_probe {
            recovery.next_probe = self.now + PROBE_EVERY;
            self.instructions.extend(recovery.workers.values().cloned().map(Instruction::Probe));
        }
        let (now, grace) = (self.now, self.settings.worker_timeout);
        let is_due = |recovery: &mut Recovery| {
            (recovery.workers.is_empty() || now >= grace)
                && (recovery.clients.is_empty() || now >= grace.min(CLIENT_GRACE))
        };
        if let Some(recovery) = self.recovery.take_if(is_due) {
            self.finish_recovery(recovery);
        }
    }

    fn finish_recovery(&mut self, recovery: Recovery) {
        for id in recovery.workers.into_keys() {
            self.record(|_| Record::WorkerGone(id));
        }
        let mut returned: Vec<_> = (recovery.returned.into_iter())
            .filter_map(|(id, (inventory, reports))| Some((id, self.workers.find(id)?, inventory, reports)))
            .collect();
        self.resume_gangs(
            returned.iter_mut().map(|(_, worker, inventory, _)| (*worker, inventory)).collect(),
        );
        // Results go before attempts, and both before failures, which a retry may have overtaken.
        for (_, worker, inventory, _) in &mut returned {
            self.adopt_results(*worker, std::mem::take(&mut inventory.results));
        }
        for (_, worker, inventory, _) in &mut returned {
            self.adopt_attempts(*worker, std::mem::take(&mut inventory.attempts), true);
            self.repeat_orders(*worker);
        }
        for (_, worker, inventory, _) in &mut returned {
            for (task, attempt, outcome) in inventory.unsettled.drain(..) {
                self.adopt_failure(*worker, task, attempt, outcome);
            }
        }
        let mut all: Vec<_> = self.tasks.iter().map(|(index, task)| (task.order, index)).collect();
        all.sort_unstable();
        for &(_, task) in all.iter().rev() {
            match self.tasks[task].state {
                State::Failed(_) => {
                    self.announce(task);
                    self.ended(task);
                }
                State::AwaitingData if self.tasks[task].holds.is_empty() => self.fail_as_lost(task),
                State::Done(_) => {}
                _ => self.announce(task),
            }
            self.agenda.wanted.push(task);
            self.agenda.unwanted.push(task);
        }
        self.settle();
        for (id, _, _, reports) in returned {
            if let Some(worker) = self.workers.find(id) {
                let last_heard = self.workers[worker].last_heard;
                self.on_reports(worker, reports);
                self.workers
                    .find(id)
                    .into_iter()
                    .for_each(|worker| self.workers[worker].last_heard = last_heard);
            }
        }
        for (client, ids, force) in recovery.cancels {
            self.cancel_tasks(client, ids.iter().filter_map(|id| self.tasks.find(*id)).collect(), force);
            for task in ids {
                self.stop_detached(task);
            }
            self.settle();
        }
        self.goals_stale = true;
        tracing::info!(tasks = self.tasks.len(), workers = self.workers.len(), "recovered");
    }
}
