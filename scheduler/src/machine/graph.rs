//! How one task's change of state spreads to its inputs and consumers.

use std::sync::Arc;

use smallvec::smallvec;
use whimbrel_protocol::message::{Failure, FailureKind, ResultInfo, Runtime, TaskStatus};

use super::{
    AfterCommit, Machine, Record,
    load::WorkerIndex,
    observe::Incident,
    placement::FOLLOWER_INPUTS,
    task::{State, Stored, Task, TaskIndex},
};

impl Machine {
    /// The one place where a task's state changes.
    pub(super) fn transition(&mut self, index: TaskIndex, new: State) -> State {
        let task = &mut self.tasks[index];
        let (is_active, status) = (new.is_active(), new.status());
        let old = std::mem::replace(&mut task.state, new);
        self.functions.count(task.function, Some(old.status()), Some(status));
        self.functions.count_failure(task.function, &old, -1);
        self.functions.count_failure(task.function, &task.state, 1);
        if task.is_of_gang() {
            self.gangs.touch(index);
        }
        match &old {
            State::Queued => self.classes.left_queue(task.class),
            State::Done(Stored { inline: Some(place), .. }) => self.tasks.drop_inline(*place),
            _ => {}
        }
        if status == TaskStatus::Erred || matches!(old, State::Failed(_)) {
            self.observe_failure(index, &old);
        }
        if old.is_active() != is_active {
            for position in 0..self.tasks[index].inputs.len() {
                let input = self.tasks[index].inputs[position].task;
                let Task { needed_by, state, .. } = &mut self.tasks[input];
                *needed_by = if is_active { *needed_by + 1 } else { *needed_by - 1 };
                match (is_active, *needed_by) {
                    (true, 1) if matches!(state, State::Released) => self.agenda.wanted.push(input),
                    (false, 0) => self.agenda.unwanted.push(input),
                    _ => {}
                }
            }
        }
        if self.is_row(index) {
            self.row_changed(index);
        }
        old
    }

    pub(super) fn wake(&mut self, index: TaskIndex) {
        let Some(task) = self.tasks.get(index) else { return };
        if !matches!(task.state, State::Released) || !task.is_needed() {
            return;
        }
        if self.functions[task.function].function.runtime == Runtime::Scattered {
            self.fail_as_lost(index);
        } else {
            self.wait_for_inputs(index);
        }
    }

    pub(super) fn fail_as_lost(&mut self, task: TaskIndex) {
        if self.is_stand_in(task) {
            return self.restore_row(task);
        }
        let message = format!("{} was scattered, and no worker has it any more", self.key_of(task));
        self.fail(task, Failure::shared(FailureKind::DataLost, message));
    }

    /// Starts a task on its way again, from whatever state its inputs are in.
    pub(super) fn wait_for_inputs(&mut self, task: TaskIndex) {
        let mut missing = 0;
        for edge in &self.tasks[task].inputs {
            let input = &self.tasks[edge.task];
            missing += u32::from(input.stored().is_none());
            if let State::Failed(_) = input.state {
                self.agenda.doomed.push((task, edge.task));
            }
        }
        self.transition(task, State::Waiting { missing });
        self.agenda.placeable.push_back(task);
    }

    /// For a task whose attempt ended with nothing to show.
    pub(super) fn try_again(&mut self, task: TaskIndex) {
        self.wait_for_inputs(task);
        if !self.tasks[task].is_needed() {
            self.agenda.unwanted.push(task);
        }
    }

    /// Gives a task that is not done its result.
    pub(super) fn complete(&mut self, index: TaskIndex, worker: WorkerIndex, result: ResultInfo) {
        let budget_bytes = self.settings.inline_budget_bytes;
        let inline = result.inline.as_ref().and_then(|value| self.tasks.keep_inline(value, budget_bytes));
        // No sum of sizes can overflow, whatever a peer claims.
        let size_bytes = result.size_bytes.min(1 << 44);
        let stored = Stored {
            replicas: smallvec![worker],
            size_bytes,
            inline,
            resident: result.resident,
            copy_failures: 0,
        };
        let old = self.transition(index, State::Done(stored));
        self.workers[worker].replicas.insert(index);
        self.workers[worker].replica_bytes += size_bytes;
        if matches!(old, State::AwaitingData) {
            // The client forgets the value when it hears, so a restart must know not to wait for it.
            let id = self.tasks[index].id;
            self.record(|_| Record::Arrived(id));
            self.tasks[index].unannounced = true;
            self.after_commit(AfterCommit::AnnounceScattered(id));
        } else if self.is_row(index) {
            // Nobody hears of it until it is saved.
            self.tasks[index].unannounced = true;
        } else {
            self.announce_result(index, worker, &result);
        }
        for position in 0..self.tasks[index].consumers.len() {
            let consumer = self.tasks[index].consumers[position].task;
            let Task { state, inputs, .. } = &mut self.tasks[consumer];
            match state {
                State::Waiting { missing } => {
                    *missing -= 1;
                    if *missing == 0 || inputs.len() <= FOLLOWER_INPUTS {
                        self.agenda.placeable.push_back(consumer);
                    }
                }
                &mut State::Assigned { worker } => self.stop_following(consumer, worker),
                _ => {}
            }
        }
        self.ended(index);
    }

    /// Fails a task for a reason of its own. An attempt of it must have been ended or detached.
    pub(super) fn fail(&mut self, task: TaskIndex, mut failure: Arc<Failure>) {
        Arc::make_mut(&mut failure).origin = Some(self.key_of(task));
        self.record(|machine| Record::Failed(machine.tasks[task].id, failure.clone()));
        self.fail_with(task, failure);
    }

    pub(super) fn fail_with(&mut self, index: TaskIndex, failure: Arc<Failure>) {
        if self.tasks[index].is_of_gang() {
            self.stop_gang_of(index);
        }
        self.transition(index, State::Failed(failure));
        self.announce(index);
        // An assigned consumer may have its input already. If not, it comes back and fails then.
        for edge in &self.tasks[index].consumers {
            if matches!(self.tasks[edge.task].state, State::Waiting { .. }) {
                self.agenda.doomed.push((edge.task, index));
            }
        }
        self.ended(index);
    }

    pub(super) fn ended(&mut self, task: TaskIndex) {
        if std::mem::take(&mut self.tasks[task].kept) {
            let id = self.tasks[task].id;
            self.record(|_| Record::Kept(id, false));
            self.linger(task);
        }
        if !self.tasks[task].is_needed() {
            self.agenda.unwanted.push(task);
        }
    }

    /// Keeps a result until all so far is durable, so that a restart does not run its task again.
    pub(super) fn linger(&mut self, task: TaskIndex) {
        if self.settings.journalled {
            self.tasks[task].lingering = true;
            self.after_commit(AfterCommit::LetGo(self.tasks[task].id));
        }
    }

    pub(super) fn add_replica(&mut self, task: TaskIndex, worker: WorkerIndex) {
        if let State::Done(stored) = &mut self.tasks[task].state
            && self.workers[worker].replicas.insert(task)
        {
            stored.replicas.push(worker);
            self.workers[worker].replica_bytes += stored.size_bytes;
        }
    }

    /// Notes that a replica is gone. With the last one the result is lost, and made again if needed.
    pub(super) fn remove_replica(&mut self, index: TaskIndex, worker: WorkerIndex) {
        let is_actor = self.tasks[index].is_actor();
        let State::Done(stored) = &mut self.tasks[index].state else { return };
        let Some(position) = stored.replicas.iter().position(|&holder| holder == worker) else { return };
        stored.replicas.remove(position);
        self.workers[worker].replicas.remove(&index);
        self.workers[worker].replica_bytes -= stored.size_bytes;
        // An actor's other replicas are only handles to the first.
        if is_actor && stored.resident && position == 0 {
            let (handles, size_bytes) = (std::mem::take(&mut stored.replicas), stored.size_bytes);
            for holder in handles {
                self.workers[holder].replicas.remove(&index);
                self.workers[holder].replica_bytes -= size_bytes;
                self.workers.free(holder, self.tasks[index].id);
            }
        }
        if self.tasks[index].stored().is_some_and(|stored| stored.replicas.is_empty()) {
            self.lose(index);
        }
        if position == 0 {
            self.announce(index);
        }
    }

    fn lose(&mut self, index: TaskIndex) {
        self.observe_incident(index, Incident::Lost);
        self.transition(index, State::Released);
        self.agenda.wanted.push(index);
        self.agenda.unwanted.push(index);
        let mut queued = Vec::new();
        for position in 0..self.tasks[index].consumers.len() {
            let consumer = self.tasks[index].consumers[position].task;
            match &mut self.tasks[consumer].state {
                State::Waiting { missing } => *missing += 1,
                State::Queued => queued.push(consumer),
                _ => {}
            }
        }
        for consumer in queued {
            self.wait_for_inputs(consumer);
        }
    }

    /// Frees a task's result on every worker.
    pub(super) fn free_result(&mut self, index: TaskIndex) {
        let id = self.tasks[index].id;
        if let State::Done(stored) = self.transition(index, State::Released) {
            for worker in stored.replicas {
                self.workers[worker].replicas.remove(&index);
                self.workers[worker].replica_bytes -= stored.size_bytes;
                self.workers.free(worker, id);
            }
        }
    }

    pub(super) fn release_if_unneeded(&mut self, index: TaskIndex) {
        let Some(task) = self.tasks.get(index).filter(|task| !task.is_needed()) else { return };
        let (id, forgettable) = (task.id, task.consumers.is_empty());
        match task.state {
            State::Released | State::Failed(_) => {}
            State::Assigned { worker } => {
                self.recall(worker, id, None);
                if forgettable {
                    self.detach_run(worker, id);
                }
            }
            State::AwaitingData => {
                self.record(|_| Record::Arrived(id));
                self.free_result(index);
            }
            State::Waiting { .. } | State::Queued | State::Done(_) => self.free_result(index),
        }
        if forgettable {
            self.forget(index);
        }
    }

    /// Removes a task that has no holds, consumers, replicas or attempt.
    pub(super) fn forget(&mut self, index: TaskIndex) {
        let last = self.transition(index, State::Released);
        // Progress goes on showing a failure once its task has gone, as it does a result.
        self.functions.count_failure(self.tasks[index].function, &last, 1);
        if self.tasks[index].is_of_gang() {
            self.dissolve_gang(index);
        }
        self.unkey(index);
        let task = self.tasks.remove(index);
        self.record(|_| Record::Forgotten(task.id));
        self.agenda.unwanted.extend(task.inputs.iter().map(|edge| edge.task));
        self.functions.count(task.function, Some(task.state.status()), None);
        self.classes.leave(task.class);
        self.release_function(task.function);
    }

    /// Lets an attempt go on with no task. Its result, if any, will be freed.
    pub(super) fn detach_run(&mut self, worker: WorkerIndex, id: whimbrel_protocol::TaskId) {
        if let Some(run) = self.workers[worker].runs.get_mut(&id) {
            run.task = None;
        }
    }
}
