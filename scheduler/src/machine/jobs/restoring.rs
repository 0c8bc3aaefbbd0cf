//! Bringing saved results back to workers, for the futures and tasks that want them.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use whimbrel_protocol::{
    Blob, HoldId, Key, KeySpec, TaskId,
    message::{Failure, FailureKind, Function, JobId, Runtime},
};

use super::{Machine, Order, Saved};
use crate::machine::{
    submit::Recipe,
    task::{State, TaskIndex},
};

const STAND_IN_CODE: &[u8] = b"a saved row";
const ORDER_ROWS: usize = 4096;
/// The shell has an order's values in memory, and one order is under way at a time.
const ORDER_BYTES: u64 = 16 << 20;
/// How long a worker has to report a value that it was given, before another is given it.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Restores {
    waiting: VecDeque<TaskId>,
    under_way: Option<Vec<TaskId>>,
    /// With the time by which each should have arrived.
    given: VecDeque<(Duration, Vec<TaskId>)>,
    /// Whether those that an earlier scheduler left waiting have been looked for.
    resumed: bool,
}

/// The function of a task that stands for a saved result. It keeps the name that the row ran under.
pub(super) fn stand_in(name: &str) -> Arc<Function> {
    Function::new(Runtime::Scattered, name, STAND_IN_CODE.into(), Blob::default()).into()
}

impl Machine {
    pub(in crate::machine) fn is_stand_in(&self, task: TaskIndex) -> bool {
        self.is_scattered(task) && *self.functions[self.tasks[task].function].function.code == *STAND_IN_CODE
    }

    pub(super) fn find_row(&self, key: &Key) -> Option<(JobId, u32)> {
        let (id, row) = JobId::of(key)?;
        let job = self.jobs.all.get(&id)?;
        (job.row(row).is_some() && id.key(&job.head.name, row) == *key).then_some((id, row))
    }

    pub(super) fn saved(&self, job: JobId, row: u32) -> Option<Saved> {
        Some(Saved { job, row, place: self.jobs.all.get(&job)?.row(row)?.0.place? })
    }

    /// A new task for the saved row of that key, if there is one.
    pub(in crate::machine) fn revive(&mut self, hold: HoldId, key: &Key) -> Option<TaskIndex> {
        let Saved { job, .. } = self.find_row(key).and_then(|(job, row)| self.saved(job, row))?;
        let function = self.intern_function(stand_in(&self.jobs.all[&job].head.function));
        let (id, key, arguments) = (hold.into(), KeySpec::Given(key.clone()), Blob::default());
        let task =
            self.create(Recipe { id, key, keyed: true, function, options: None, arguments, depth: 0 }, &[]);
        self.record(|machine| machine.task_record(task));
        self.restore_row(task);
        Some(task)
    }

    /// Has a stand-in wait for its value.
    pub(in crate::machine) fn restore_row(&mut self, task: TaskIndex) {
        self.transition(task, State::AwaitingData);
        self.jobs.restores.waiting.push_back(self.tasks[task].id);
    }

    fn awaiting(&self, id: TaskId) -> Option<TaskIndex> {
        self.tasks.find(id).filter(|task| matches!(self.tasks[*task].state, State::AwaitingData))
    }

    pub(super) fn order_restores(&mut self) {
        if !std::mem::replace(&mut self.jobs.restores.resumed, true) {
            let left = self.tasks.iter().filter(|(task, _)| self.is_stand_in(*task));
            self.jobs.restores.waiting = left.map(|(_, task)| task.id).collect();
        }
        let restores = &mut self.jobs.restores;
        while let Some((_, given)) = restores.given.pop_front_if(|(due, _)| *due <= self.now) {
            restores.waiting.extend(given);
        }
        if restores.under_way.is_some() || restores.waiting.is_empty() {
            return;
        }
        let open = self.workers.iter().map(|(_, worker)| worker).filter(|worker| worker.takes_work());
        let Some(target) = open.min_by_key(|worker| worker.replica_bytes) else { return };
        let (target, mut rows, mut bytes) = (target.spec.contact.clone(), Vec::new(), 0);
        while rows.len() < ORDER_ROWS
            && bytes < ORDER_BYTES
            && let Some(id) = self.jobs.restores.waiting.pop_front()
        {
            let Some(task) = self.awaiting(id) else { continue };
            let key = self.key_of(task);
            if let Some(saved) = self.find_row(&key).and_then(|(job, row)| self.saved(job, row)) {
                bytes += saved.place.value_bytes;
                rows.push((id, saved));
            } else {
                let message = format!("no worker has {key} any more, and its job was forgotten");
                self.fail(task, Failure::shared(FailureKind::DataLost, message));
                self.settle();
            }
        }
        if !rows.is_empty() {
            self.jobs.restores.under_way = Some(rows.iter().map(|(id, _)| *id).collect());
            self.order(Order::Restore(target, rows));
        }
    }

    pub(super) fn on_restored(&mut self, failed: Vec<(TaskId, Arc<Failure>)>) {
        let restores = &mut self.jobs.restores;
        restores.given.extend(restores.under_way.take().map(|given| (self.now + PATIENCE, given)));
        for (id, failure) in failed {
            if let Some(task) = self.awaiting(id) {
                self.fail(task, failure);
            }
        }
    }
}
