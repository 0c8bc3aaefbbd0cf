//! Ending tasks on request, and running failed ones again.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use whimbrel_protocol::{
    ClientNumber, HoldId, TaskId,
    message::{Failure, FailureKind, ToWorker},
};

use super::{
    Machine, Record,
    load::WorkerIndex,
    observe::Incident,
    task::{State, TaskIndex},
};

type TaskSet = IndexSet<TaskIndex, FxBuildHasher>;

/// Adds to `set` all that `next` reaches from it.
fn spread<I: Iterator<Item = TaskIndex>>(set: &mut TaskSet, next: impl Fn(TaskIndex) -> I) {
    let mut position = 0;
    while let Some(&task) = set.get_index(position) {
        set.extend(next(task));
        position += 1;
    }
}

impl Machine {
    pub(super) fn is_unfinished(&self, task: TaskIndex) -> bool {
        let state = &self.tasks[task].state;
        state.is_active() || matches!(state, State::AwaitingData)
    }

    pub(super) fn cancel(&mut self, client: ClientNumber, holds: &[HoldId], force: bool) {
        let held = self.resolve(client, holds);
        let roots: Vec<_> = held.iter().map(|(_, task)| self.tasks[*task].id).collect();
        match &mut self.recovery {
            // Which consumers have finished is known only once the workers are back.
            Some(recovery) => recovery.hold_cancel(client, roots, force),
            None => self.cancel_tasks(client, held.iter().map(|(_, task)| *task).collect(), force),
        }
        for (hold, _) in held {
            self.release(hold);
        }
    }

    pub(super) fn cancel_tasks(&mut self, client: ClientNumber, roots: Vec<TaskIndex>, force: bool) {
        self.spread_all();
        let this = &*self;
        let mut reached: TaskSet = roots.into_iter().collect();
        spread(&mut reached, |task| {
            this.tasks[task].consumers.iter().map(|edge| edge.task).filter(|task| this.is_unfinished(*task))
        });
        let held_by_another = |task: &TaskIndex| {
            !force
                && this.tasks[*task].holds.iter().any(|hold| {
                    hold.id.client() != client && hold.id != super::jobs::PIN && !this.is_orphan(hold.id)
                })
        };
        let mut spared: TaskSet = reached.iter().copied().filter(held_by_another).collect();
        spread(&mut spared, |task| {
            this.tasks[task].inputs.iter().map(|edge| edge.task).filter(|task| reached.contains(task))
        });
        for task in reached.difference(&spared).copied() {
            if self.is_unfinished(task) {
                self.abort(task, format!("{} was cancelled", self.key_of(task)));
            }
        }
    }

    /// Whether the task was refused or never known. It has nothing to run, so it must stay failed.
    fn is_hollow(&self, task: TaskIndex) -> bool {
        let State::Failed(failure) = &self.tasks[task].state else { return false };
        matches!(failure.kind, FailureKind::Refused | FailureKind::UnknownKey)
            && failure.origin == Some(self.key_of(task))
    }

    /// Ends every task, and frees every result.
    pub(super) fn cancel_all(&mut self, reason: &str) {
        for task in self
            .tasks
            .iter()
            .map(|(index, _)| index)
            .filter(|task| !self.is_hollow(*task))
            .filter(|task| !(self.is_row(*task) && matches!(self.tasks[*task].state, State::Failed(_))))
            .collect::<Vec<_>>()
        {
            if self.tasks[task].stored().is_some() {
                self.free_result(task);
            }
            self.abort(task, format!("{} was cancelled: {reason}", self.key_of(task)));
        }
        self.settle();
    }

    pub(super) fn abort(&mut self, index: TaskIndex, message: String) {
        let task = self.tasks[index].id;
        if let State::Assigned { worker } = self.tasks[index].state {
            self.stop(worker, task);
        }
        // A row keeps its key, under which it may be retried.
        if !self.is_row(index) {
            self.record(|_| Record::Unkeyed(task));
            self.unkey(index);
        }
        self.fail(index, Failure::shared(FailureKind::Cancelled, message));
    }

    pub(super) fn stop(&mut self, worker: WorkerIndex, task: TaskId) {
        let stop = self.workers.update_run(worker, task, |run| {
            (run.task, run.recalled, run.stopped) = (None, true, true);
            ToWorker::Stop { task, attempt: run.attempt }
        });
        stop.into_iter().for_each(|stop| self.workers.send(worker, stop));
    }

    /// Stops the attempts of a task that was forgotten before they were known.
    pub(super) fn stop_detached(&mut self, task: TaskId) {
        for worker in self.workers.indices() {
            if self.workers[worker].runs.get(&task).is_some_and(|run| run.task.is_none() && !run.stopped) {
                self.stop(worker, task);
            }
        }
    }

    /// Runs failed tasks again, with the failed inputs behind them and the consumers that they failed.
    pub(super) fn retry(&mut self, client: ClientNumber, holds: &[HoldId]) {
        self.retry_tasks(self.resolve(client, holds).into_iter().map(|(_, task)| task).collect());
    }

    pub(super) fn can_retry(&self, task: TaskIndex) -> bool {
        match &self.tasks[task].state {
            // Scattered data must be scattered anew.
            State::Failed(_) => !self.is_scattered(task) && !self.is_hollow(task),
            // A restarted scheduler has yet to pass failures on to consumers.
            State::Released => self.recovery.is_some(),
            _ => false,
        }
    }

    pub(super) fn retry_tasks(&mut self, tasks: Vec<TaskIndex>) {
        self.spread_all();
        let this = &*self;
        let can_retry = |task: &TaskIndex| this.can_retry(*task);
        let mut failed: TaskSet = tasks.into_iter().filter(can_retry).collect();
        spread(&mut failed, |task| this.tasks[task].inputs.iter().map(|edge| edge.task).filter(can_retry));
        let inherited = |task: &TaskIndex| matches!(&this.tasks[*task].state, State::Failed(failure) if failure.origin != Some(this.key_of(*task)));
        spread(&mut failed, |task| this.tasks[task].consumers.iter().map(|edge| edge.task).filter(inherited));
        for task in failed {
            self.observe_incident(task, Incident::Retried);
            self.reset(task);
            self.announce(task);
        }
    }

    /// Puts a task that is released or failed back to how it was submitted.
    pub(super) fn reset(&mut self, index: TaskIndex) {
        self.record(|machine| Record::Reset(machine.tasks[index].id));
        self.transition(index, if self.is_scattered(index) { State::AwaitingData } else { State::Released });
        let task = &mut self.tasks[index];
        (task.retries_used, task.crashes, task.losses, task.suspect) = (0, 0, 0, false);
        task.holds.iter_mut().for_each(|hold| hold.brings = false);
        self.agenda.wanted.push(index);
    }
}
