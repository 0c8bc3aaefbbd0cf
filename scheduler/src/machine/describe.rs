//! Tasks and workers, as clients see them.

use whimbrel_protocol::{
    WorkerId,
    message::{Contact, Selection, TaskInfo, TaskStatus, WorkerInfo, WorkerStatus},
};

use super::{
    Machine,
    load::{Worker, WorkerIndex},
    task::{State, TaskIndex},
};

impl Worker {
    pub(super) fn status(&self) -> WorkerStatus {
        match (self.link, self.retiring) {
            (None, _) => WorkerStatus::Away,
            (_, Some(_)) => WorkerStatus::Retiring,
            _ => WorkerStatus::Running,
        }
    }
}

impl State {
    /// The worker that was given the task, or those that hold its result.
    pub(super) fn workers(&self) -> &[WorkerIndex] {
        match self {
            Self::Assigned { worker } => std::slice::from_ref(worker),
            Self::Done(stored) => &stored.replicas,
            _ => &[],
        }
    }
}

impl Machine {
    pub fn task_count(&self) -> usize {
        self.tasks.len()
    }

    pub fn contact(&self, worker: WorkerId) -> Option<Contact> {
        self.workers.find(worker).map(|worker| self.workers[worker].spec.contact.clone())
    }

    /// Of the workers of these addresses, names or hosts, or of all if there are none.
    pub fn contacts(&self, names: &[String]) -> Vec<Contact> {
        self.workers.named(names).map(|(_, worker)| worker.spec.contact.clone()).collect()
    }

    /// The worker that has been given the task of that key.
    pub fn runner(&self, key: &whimbrel_protocol::Key) -> Option<Contact> {
        match self.tasks[self.find_by_digest(key.digest())?].state {
            State::Assigned { worker } => Some(self.workers[worker].spec.contact.clone()),
            _ => None,
        }
    }

    pub fn describe_workers(&self) -> Vec<WorkerInfo> {
        self.workers.iter().map(|(index, _)| self.describe_worker(index)).collect()
    }

    pub(super) fn describe_worker(&self, index: WorkerIndex) -> WorkerInfo {
        let worker = &self.workers[index];
        WorkerInfo {
            spec: worker.spec.clone(),
            status: worker.status(),
            usage: worker.usage.clone(),
            versions: worker.versions.clone(),
            attempts: worker.runs.len() as u64,
            replicas: worker.replicas.len() as u64,
            replica_bytes: worker.replica_bytes,
            finished: worker.finished,
            silent_for: self.now.saturating_sub(worker.last_heard),
        }
    }

    /// One page of the tasks, or of those with one status.
    pub fn describe_tasks(&self, status: Option<TaskStatus>, offset: usize, limit: usize) -> Vec<TaskInfo> {
        let matching =
            self.tasks.iter().filter(|(_, task)| status.is_none_or(|status| task.state.status() == status));
        matching.skip(offset).take(limit).map(|(index, _)| self.describe_task(index)).collect()
    }

    pub fn count_tasks(&self, status: Option<TaskStatus>) -> u64 {
        status.map_or(self.tasks.len() as u64, |status| {
            self.functions.groups().map(|group| group.counts[status as usize]).sum()
        })
    }

    pub(super) fn describe_selection(&self, selection: &Selection) -> Vec<TaskInfo> {
        let describe = |task| self.describe_task(task);
        match selection {
            Selection::All => self.describe_tasks(None, 0, usize::MAX),
            Selection::Keys(keys) => {
                keys.iter().filter_map(|key| self.find_by_digest(key.digest())).map(describe).collect()
            }
            Selection::StoredOn(name) => {
                let named = self.workers.iter().filter(|(_, worker)| worker.answers_to(name));
                named.flat_map(|(_, worker)| worker.replicas.iter().copied()).map(describe).collect()
            }
        }
    }

    fn describe_task(&self, index: TaskIndex) -> TaskInfo {
        let task = &self.tasks[index];
        TaskInfo {
            key: self.key_of(index),
            id: task.id,
            function: self.functions[task.function].function.name.clone(),
            status: task.state.status(),
            workers: task.state.workers().iter().map(|&worker| self.workers[worker].address()).collect(),
            size_bytes: task.stored().map(|stored| stored.size_bytes),
            inputs: task.inputs.iter().map(|edge| self.key_of(edge.task)).collect(),
            error: if let State::Failed(failure) = &task.state {
                Some(failure.message.clone())
            } else {
                None
            },
        }
    }
}
