//! Workers joining, rejoining, going away and being dropped.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use whimbrel_protocol::{
    Attempt, TaskId, WorkerId,
    message::{
        Booking, Failure, FailureKind, Inventory, Options, Outcome, ResultInfo, ToWorker, WorkerHello,
        WorkerSpec,
    },
};

use super::{
    AfterCommit, Instruction, LinkId, Machine, Peer, Record,
    load::{Run, Worker, WorkerIndex},
    task::{State, Task},
};

/// A task runs alone after this many workers were lost with it. One loss is usually the machine's
/// fault, and running all of its tasks one by one would waste the cluster.
const LOSSES_TO_SUSPECT: u8 = 2;

impl Machine {
    pub(super) fn open_worker(&mut self, link: LinkId, hello: WorkerHello) {
        let WorkerHello { spec, resumes, inventory } = hello;
        let id = spec.contact.id;
        let worker = match self.workers.find(id).map_or_else(|| self.add_worker(spec), Ok) {
            Ok(worker) => worker,
            Err(reason) => {
                let refusal = Instruction::ToWorker(link, vec![ToWorker::Close { reason, refused: true }]);
                return self.hang_up(link, Some(refusal));
            }
        };
        self.unlink_worker(worker, None);
        self.links.insert(link, Peer::Worker(worker));
        self.workers[worker].link = Some(link);
        self.workers[worker].last_heard = self.now;
        self.workers.reclassify(worker);
        self.workers.send(worker, ToWorker::Welcome { cluster: self.cluster });
        self.tell_preparations(worker);
        self.goals_stale = true;
        let mut inventory = if resumes == Some(self.cluster) { inventory } else { Inventory::default() };
        self.on_output(worker, std::mem::take(&mut inventory.output));
        match &mut self.recovery {
            Some(recovery) => recovery.hold_inventory(id, inventory),
            None => self.reconcile(worker, inventory),
        }
    }

    fn add_worker(&mut self, spec: WorkerSpec) -> Result<WorkerIndex, String> {
        if spec.slots == 0 {
            return Err("a worker needs at least one thread".into());
        }
        // One that has the same address, or the same name and no link, is an earlier life of this one.
        let same_address = |other: &Worker| other.spec.contact.address == spec.contact.address;
        let namesakes =
            self.workers.iter().filter(|(_, other)| same_address(other) || other.spec.name == spec.name);
        let earlier: Vec<_> = namesakes.map(|(index, _)| index).collect();
        if let Some(live) = earlier
            .iter()
            .map(|&index| &self.workers[index])
            .find(|other| other.link.is_some() && !same_address(other))
        {
            return Err(format!("the name {:?} is taken by the worker at {}", spec.name, live.address()));
        }
        for index in earlier {
            self.remove_worker(index, Some("was replaced"));
        }
        tracing::info!(address = %spec.contact.address, name = spec.name, slots = spec.slots, "worker joined");
        self.record(|_| Record::Worker(spec.contact.clone().into()));
        self.after_commit(AfterCommit::Admit(spec.contact.id));
        let leaves_at = spec.time_left.map(|left| self.now.saturating_add(left));
        Ok(self.workers.insert(Worker { leaves_at, ..Worker::new(spec) }))
    }

    pub(super) fn admit_worker(&mut self, id: WorkerId) {
        if let Some(worker) = self.workers.find(id) {
            self.workers[worker].admitted = true;
            self.workers.reclassify(worker);
            self.goals_stale = true;
        }
    }

    /// Makes the scheduler's view of a worker agree with the worker's own.
    fn reconcile(&mut self, worker: WorkerIndex, inventory: Inventory) {
        let Inventory { mut results, attempts, unsettled, ranks, .. } = inventory;
        let held: FxHashSet<TaskId> = results.iter().map(|(id, _)| *id).collect();
        let gone = self.workers[worker].replicas.iter().filter(|task| !held.contains(&self.tasks[**task].id));
        for task in gone.copied().collect::<Vec<_>>() {
            self.remove_replica(task, worker);
        }
        for (id, attempt, outcome) in unsettled {
            self.on_ended(worker, id, attempt, outcome);
        }
        let live: FxHashMap<TaskId, Attempt> =
            attempts.iter().map(|(id, attempt, _)| (*id, *attempt)).collect();
        self.reconcile_ranks(worker, &live, &ranks, &mut results);
        let ended = self.workers[worker].runs.iter().filter(|(id, run)| live.get(id) != Some(&run.attempt));
        for id in ended.map(|(id, _)| *id).collect::<Vec<_>>() {
            // If it finished, its result is adopted below.
            let run =
                self.workers.remove_run(worker, id).inspect(|run| self.observe_end(worker, id, run, None));
            if let Some(Run { task: Some(task), .. }) = run {
                self.try_again(task);
            }
        }
        self.adopt_results(worker, results);
        self.adopt_attempts(worker, attempts, false);
        self.repeat_orders(worker);
    }

    pub(super) fn adopt_results(&mut self, worker: WorkerIndex, results: Vec<(TaskId, ResultInfo)>) {
        for (id, result) in results {
            match self.tasks.find(id).map(|task| (task, &self.tasks[task].state)) {
                Some((task, State::Done(_))) => self.add_replica(task, worker),
                Some((
                    task,
                    State::Released | State::AwaitingData | State::Waiting { .. } | State::Queued,
                )) => {
                    self.complete(task, worker, result);
                }
                _ => self.workers.free(worker, id),
            }
        }
    }

    pub(super) fn adopt_attempts(
        &mut self,
        worker: WorkerIndex,
        attempts: Vec<(TaskId, Attempt, Booking)>,
        restarted: bool,
    ) {
        for (id, attempt, booking) in attempts {
            if self.workers[worker].runs.contains_key(&id) {
                continue;
            }
            // New attempts must not be mistaken for those of an earlier scheduler.
            self.last_attempt = self.last_attempt.max(attempt);
            // What is part of a gang is good only along with the rest of that.
            let unplaced = |task: &Task| {
                matches!(task.state, State::Released | State::Waiting { .. } | State::Queued)
                    && !task.is_of_gang()
            };
            let run = match self.tasks.find(id).filter(|task| unplaced(&self.tasks[*task])) {
                Some(task) => {
                    self.transition(task, State::Assigned { worker });
                    self.agenda.unwanted.push(task);
                    Run { fetches: true, ..self.new_run(task, attempt) }
                }
                None => {
                    let booked = Some(Arc::new(Options { booking, ..Options::default() }));
                    // Its task has ended or runs elsewhere, or was let go while this worker counted as lost.
                    // Only after a restart may it be one whose future was merely dropped.
                    let stopped = !restarted || self.tasks.find(id).is_some();
                    Run { booked, recalled: true, stopped, ..Run::detached(attempt) }
                }
            };
            self.workers.add_run(worker, id, run);
        }
    }

    /// Asks again for what may have been lost with the last link.
    pub(super) fn repeat_orders(&mut self, worker: WorkerIndex) {
        let recalled = self.workers[worker].runs.iter().filter(|(_, run)| run.recalled);
        let orders: Vec<_> = recalled
            .map(|(&task, &Run { attempt, stopped, .. })| {
                let cancelled = self
                    .tasks
                    .find(task)
                    .is_some_and(|task| matches!(self.tasks[task].state, State::Failed(_)));
                if stopped || cancelled {
                    ToWorker::Stop { task, attempt }
                } else {
                    ToWorker::TakeBack { task, attempt }
                }
            })
            .collect();
        let restart = self.workers[worker].restarting.then_some(ToWorker::Restart);
        for order in orders.into_iter().chain(restart) {
            self.workers.send(worker, order);
        }
        for id in self.workers[worker].runs.keys().copied().collect::<Vec<_>>() {
            self.workers.update_run(worker, id, |run| run.seceded = false);
        }
    }

    fn unlink_worker(&mut self, index: WorkerIndex, last: Option<ToWorker>) {
        let worker = &mut self.workers[index];
        let Some(link) = worker.link.take() else { return };
        worker.known_functions.clear();
        worker.known_peers.clear();
        worker.outbox.clear();
        self.workers.reclassify(index);
        self.copies.abandon(index);
        self.goals_stale = true;
        self.hang_up(link, last.map(|last| Instruction::ToWorker(link, vec![last])));
    }

    pub(super) fn worker_away(&mut self, worker: WorkerIndex) {
        tracing::info!(address = self.workers[worker].address(), "the link to a worker broke");
        self.unlink_worker(worker, None);
        self.instructions.push(Instruction::Probe(self.workers[worker].spec.contact.clone()));
    }

    pub(super) fn worker_dead(&mut self, id: WorkerId) {
        match self.workers.find(id) {
            Some(worker) if self.workers[worker].link.is_none() => self.lose_worker(worker, "ended".into()),
            Some(_) => {}
            None => self.stop_awaiting_worker(id),
        }
    }

    pub(super) fn expire_workers(&mut self) {
        let timeout = self.settings.worker_timeout;
        for index in self.workers.indices() {
            let worker = &self.workers[index];
            if self.now.saturating_sub(worker.last_heard) > timeout {
                self.lose_worker(index, format!("was silent for {}", humantime::format_duration(timeout)));
            } else if worker.link.is_none() {
                self.instructions.push(Instruction::Probe(worker.spec.contact.clone()));
            }
        }
    }

    /// Drops a worker, over several turns if it has many replicas. Until then it counts as away.
    fn lose_worker(&mut self, worker: WorkerIndex, fault: String) {
        let id = self.workers[worker].id();
        if self.workers[worker].replicas.len() <= self.settings.steps_per_turn {
            self.remove_worker(worker, Some(&fault));
        } else if self.agenda.lost.iter().all(|(other, _)| *other != id) {
            self.unlink_worker(worker, None);
            self.agenda.lost.push((id, fault));
        }
    }

    pub(super) fn write_off_lost_workers(&mut self) {
        let Some((id, fault)) = self.agenda.lost.pop() else { return };
        // One that is back has said anew what it holds.
        let Some(worker) = self.workers.find(id).filter(|worker| self.workers[*worker].link.is_none()) else {
            return;
        };
        let some = self.workers[worker].replicas.iter().take(self.settings.steps_per_turn);
        for task in some.copied().collect::<Vec<_>>() {
            self.remove_replica(task, worker);
        }
        self.lose_worker(worker, fault);
    }

    pub(super) fn close_worker(&mut self, worker: WorkerIndex, reason: &str) {
        self.unlink_worker(worker, Some(ToWorker::Close { reason: reason.into(), refused: false }));
        self.remove_worker(worker, None);
    }

    /// Drops a worker, and redoes its work. `fault` completes "the worker …" if it did not leave in
    /// good order.
    pub(super) fn remove_worker(&mut self, worker: WorkerIndex, fault: Option<&str>) {
        let (id, address) = (self.workers[worker].id(), self.workers[worker].address());
        match fault {
            Some(fault) => tracing::warn!(address, "dropped a worker that {fault}"),
            None => tracing::info!(address, "worker left"),
        }
        self.unlink_worker(worker, None);
        self.record(|_| Record::WorkerGone(id));
        for task in self.workers[worker].replicas.iter().copied().collect::<Vec<_>>() {
            self.remove_replica(task, worker);
        }
        let runs = std::mem::take(&mut self.workers[worker].runs);
        runs.iter().for_each(|(id, run)| self.observe_end(worker, *id, run, None));
        for run in runs.values() {
            if run.rank.is_some() {
                self.rank_lost(run, &address, fault);
                continue;
            }
            let Some(index) = run.task else { continue };
            // A task that ends its worker at once may leave no time to say that it started.
            let started = run.started_at.is_some() || (runs.len() == 1 && !run.fetches);
            match fault {
                Some(fault) if run.alone && started => {
                    let failure =
                        Failure::shared(FailureKind::Crashed, format!("the worker at {address} {fault}"));
                    self.on_crashed(index, failure, true);
                }
                _ => {
                    let task = &mut self.tasks[index];
                    task.losses = task.losses.saturating_add(fault.is_some().into());
                    task.suspect |= task.losses >= LOSSES_TO_SUSPECT;
                    self.try_again(index);
                }
            }
        }
        self.workers.remove(worker);
        self.copies.abandon(worker);
        self.goals_stale = true;
        for other in self.workers.indices() {
            if self.workers[other].known_peers.remove(&worker) {
                self.workers.send(other, ToWorker::PeerGone(id));
            }
        }
        self.clients.peer_gone(worker, id);
        self.settle();
    }

    /// Applies a failure that an earlier scheduler may never have heard of.
    pub(super) fn adopt_failure(
        &mut self,
        worker: WorkerIndex,
        id: TaskId,
        attempt: Attempt,
        outcome: Outcome,
    ) {
        self.last_attempt = self.last_attempt.max(attempt);
        if let Some(task) =
            self.tasks.find(id).filter(|task| matches!(self.tasks[*task].state, State::Released))
        {
            match outcome {
                Outcome::Failed(failure) => self.on_failed(task, failure),
                Outcome::Crashed { failure, alone } => self.on_crashed(task, failure, alone),
                Outcome::Finished { .. } | Outcome::Returned => {}
            }
        }
        self.after_commit(AfterCommit::Settle(self.workers[worker].id(), id, attempt));
    }
}
