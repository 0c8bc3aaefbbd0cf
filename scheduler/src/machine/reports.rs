//! What workers report about attempts and results.

use std::sync::Arc;

use whimbrel_protocol::{
    Attempt, TaskId,
    message::{Failure, FailureKind, FromWorker, Outcome, ResultInfo},
};

use super::{
    AfterCommit, Machine,
    load::{Retiring, Run, WorkerIndex},
    task::{State, TaskIndex},
};

impl Machine {
    pub(super) fn on_reports(&mut self, worker: WorkerIndex, reports: Vec<FromWorker>) {
        self.workers[worker].last_heard = self.now;
        if let Some(recovery) = &mut self.recovery {
            return recovery.hold_reports(self.workers[worker].id(), reports);
        }
        self.agenda.steps.allow_for(reports.len());
        for report in reports {
            match report {
                FromWorker::Ended { task, attempt, outcome } => self.on_ended(worker, task, attempt, outcome),
                FromWorker::Running { task, attempt, elapsed } => {
                    self.on_running(worker, task, attempt, elapsed)
                }
                FromWorker::Seceded { task, attempt, seceded } => {
                    self.workers.update_run(worker, task, |run| {
                        run.seceded = if run.attempt == attempt { seceded } else { run.seceded };
                    });
                }
                FromWorker::Copied { task, result } => {
                    self.on_copied(worker, task, result);
                    self.copy_ended(worker, task, None);
                }
                FromWorker::CopyFailed { task, lasting } => self.copy_ended(worker, task, Some(lasting)),
                FromWorker::Lost(ids) => {
                    for id in ids {
                        if let Some(task) = self.tasks.find(id) {
                            self.remove_replica(task, worker);
                        }
                    }
                }
                FromWorker::Heartbeat(usage) => self.workers[worker].usage = usage,
                FromWorker::Versions(versions) => {
                    self.workers[worker].versions = versions;
                    for client in self.clients.numbers() {
                        self.tell_versions(client, worker);
                    }
                }
                FromWorker::Output(pieces) => self.on_output(worker, pieces),
                FromWorker::Leaving => self.retire(worker, Retiring::Leaving),
                FromWorker::Restarted => {
                    self.workers[worker].restarting = false;
                    self.workers.reclassify(worker);
                    self.goals_stale = true;
                }
                FromWorker::Prepared(outcomes) => self.on_prepared(worker, outcomes),
                FromWorker::Goodbye => return self.remove_worker(worker, None),
            }
            self.settle();
        }
    }

    fn on_copied(&mut self, worker: WorkerIndex, id: TaskId, result: ResultInfo) {
        // An attempt is on its way there, and will find the result and report it.
        if self.workers[worker].runs.contains_key(&id) {
            return;
        }
        match self.tasks.find(id).map(|task| (task, &self.tasks[task].state)) {
            Some((task, State::Done(_))) => {
                self.observe_copy(task, worker);
                self.add_replica(task, worker);
            }
            Some((task, State::AwaitingData)) => self.complete(task, worker, result),
            _ => self.workers.free(worker, id),
        }
    }

    pub(super) fn on_ended(&mut self, worker: WorkerIndex, id: TaskId, attempt: Attempt, outcome: Outcome) {
        let unsettled = matches!(outcome, Outcome::Failed(_) | Outcome::Crashed { .. });
        let current = self.workers[worker].runs.get(&id).is_some_and(|run| run.attempt == attempt);
        let run = current.then(|| self.workers.remove_run(worker, id)).flatten();
        run.iter().for_each(|run| self.observe_end(worker, id, run, Some(&outcome)));
        let finished = matches!(outcome, Outcome::Finished { .. });
        if let Some(run) = run.as_ref().filter(|run| finished && run.rank.is_some()) {
            self.rank_finished(run);
        }
        match run {
            Some(run @ Run { rank: Some(_), .. }) if !finished => self.rank_failed(&run, outcome),
            Some(run @ Run { task: Some(task), .. }) => self.apply_outcome(task, worker, &run, outcome),
            _ => {
                let is_replica =
                    self.tasks.find(id).is_some_and(|task| self.workers[worker].replicas.contains(&task));
                if finished && !is_replica {
                    self.workers.free(worker, id);
                }
            }
        }
        if unsettled {
            self.after_commit(AfterCommit::Settle(self.workers[worker].id(), id, attempt));
        }
    }

    fn apply_outcome(&mut self, task: TaskIndex, worker: WorkerIndex, run: &Run, outcome: Outcome) {
        let outcome =
            if self.is_row(task) { self.row_attempt_ended(task, worker, run, outcome) } else { outcome };
        match outcome {
            Outcome::Finished { result, duration_us } => {
                let function = self.tasks[task].function;
                self.functions.measure(function, duration_us.min(1 << 40), result.size_bytes.min(1 << 44));
                self.workers[worker].finished += 1;
                self.complete(task, worker, result);
            }
            Outcome::Failed(failure) if failure.kind == FailureKind::Rescheduled => {
                self.try_again(task);
                self.place_away_from(task, worker);
            }
            Outcome::Failed(failure) => self.on_failed(task, failure),
            Outcome::Crashed { failure, alone } => self.on_crashed(task, failure, alone),
            Outcome::Returned => {
                self.try_again(task);
                if let Some(thief) = run.thief.and_then(|thief| self.workers.find(thief))
                    && matches!(self.tasks[task].state, State::Waiting { missing: 0 })
                    && self.tasks[task].is_needed()
                {
                    self.place(task, Some(thief));
                }
            }
        }
    }

    pub(super) fn on_failed(&mut self, index: TaskIndex, failure: Arc<Failure>) {
        let task = &mut self.tasks[index];
        let retries = task.options.as_ref().map_or(0, |options| options.retries);
        if task.retries_used < retries && failure.kind != FailureKind::Cancelled {
            task.retries_used += 1;
            self.try_again(index);
        } else {
            self.fail(index, failure);
        }
    }

    /// Only a task that ran alone is charged. Where several ran, each runs alone next.
    pub(super) fn on_crashed(&mut self, index: TaskIndex, mut failure: Arc<Failure>, alone: bool) {
        let task = &mut self.tasks[index];
        task.suspect = true;
        task.crashes += u32::from(alone);
        let (crashes, allowed) = (task.crashes, self.settings.allowed_failures);
        if crashes <= allowed {
            return self.try_again(index);
        }
        let times = if crashes == 1 { "once".into() } else { format!("{crashes} times") };
        let message = format!(
            "{} ({} was tried {times}; allowed-failures is {allowed})",
            failure.message,
            self.key_of(index)
        );
        Arc::make_mut(&mut failure).message = message;
        self.fail(index, failure);
    }
}
