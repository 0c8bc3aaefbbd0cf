//! The machine's invariants, recomputed from scratch. Tests and the simulator check them after each
//! flush.

use rustc_hash::FxHashMap;
use whimbrel_protocol::KeySpec;

use super::{
    Machine,
    load::{Load, WorkerIndex},
    task::{State, Task, TaskIndex},
};

macro_rules! ensure {
    ($holds:expr, $($what:tt)*) => {
        if !$holds {
            return Err(format!($($what)*));
        }
    };
}

impl Machine {
    /// Names the first invariant that does not hold. They are due only when it is not behind.
    pub fn validate(&self) -> Result<(), String> {
        if self.is_behind() {
            return Ok(());
        }
        self.validate_coordination()?;
        self.validate_jobs()?;
        self.validate_gangs()?;
        let (mut users, mut queued) = (FxHashMap::default(), FxHashMap::default());
        for (index, task) in self.tasks.iter() {
            self.validate_edges(index, task)
                .and_then(|()| self.validate_state(index, task))
                .map_err(|fault| format!("task {} in {:?}: {fault}", task.id.0, task.state))?;
            *users.entry(task.function).or_insert(0) += 1;
            if matches!(task.state, State::Queued) {
                *queued.entry(task.class).or_insert(0) += 1;
            }
        }
        for (number, client) in self.clients.iter() {
            client.functions.values().for_each(|function| *users.entry(*function).or_insert(0) += 1);
            for (id, task) in client.holds.iter() {
                let listed =
                    self.tasks.get(task).is_some_and(|task| task.holds.iter().any(|hold| hold.id.0 == id));
                ensure!(listed, "client {} has hold {id}, which its task does not list", number.0);
            }
        }
        for (index, entry) in self.functions.iter() {
            ensure!(
                users.get(&index) == Some(&entry.users),
                "function {} miscounts its users",
                entry.function.name
            );
        }
        ensure!(queued.len() == self.classes.waiting.len(), "the set of classes with queued tasks is wrong");
        for (class, count) in queued {
            let mut entries: Vec<_> = self.classes[class].entries(&self.tasks).collect();
            entries.sort_unstable();
            entries.dedup();
            ensure!(
                self.classes[class].queued == count && entries.len() == count,
                "a queue lacks some of its tasks"
            );
        }
        let inline =
            self.tasks.iter().filter(|(_, task)| task.stored().is_some_and(|stored| stored.inline.is_some()));
        ensure!(inline.count() == self.tasks.inline_count(), "an inline value has no task");
        let counted: u64 = self.functions.groups().flat_map(|group| group.counts).sum();
        ensure!(counted == self.tasks.len() as u64, "progress miscounts the tasks");
        self.workers.iter().try_for_each(|(index, worker)| {
            self.validate_worker(index).map_err(|fault| format!("worker {}: {fault}", worker.spec.name))
        })
    }

    fn validate_edges(&self, index: TaskIndex, task: &Task) -> Result<(), String> {
        ensure!(self.tasks.find(task.id) == Some(index), "its id does not find it");
        let found = self.find_by_digest(self.digest_of(index)) == Some(index);
        ensure!(
            found == task.keyed || task.key == KeySpec::Unique,
            "its key is wrongly in or out of the table"
        );
        for (position, edge) in task.inputs.iter().enumerate() {
            let back = self.tasks.get(edge.task).and_then(|input| input.consumers.get(edge.back as usize));
            ensure!(
                back.is_some_and(|back| back.task == index && back.back as usize == position),
                "an edge is one-sided"
            );
        }
        let active = task.consumers.iter().filter(|edge| self.tasks[edge.task].state.is_active()).count();
        ensure!(
            task.needed_by as usize == active + usize::from(self.gangs.is_pinned(index)),
            "it counts {} active consumers, not {active}",
            task.needed_by
        );
        for hold in task.holds.iter().filter(|hold| hold.id.client() != super::coordination::KEEPER) {
            ensure!(
                self.clients.held(hold.id.client(), hold.id) == Some(index),
                "its client lacks one of its holds"
            );
        }
        Ok(())
    }

    fn validate_state(&self, index: TaskIndex, task: &Task) -> Result<(), String> {
        if self.recovery.is_some() {
            ensure!(!task.state.is_active() && task.stored().is_none(), "it is under way during recovery");
            return Ok(());
        }
        ensure!(task.is_needed() || !task.consumers.is_empty(), "it should have been forgotten");
        let missing = self.tasks.inputs(index).filter(|input| input.stored().is_none()).count();
        match &task.state {
            State::Released => ensure!(!task.is_needed(), "it is needed"),
            State::AwaitingData => {
                ensure!(!task.holds.is_empty() || self.is_stand_in(index), "nobody will bring its value")
            }
            State::Waiting { missing: counted } => {
                ensure!(task.is_needed(), "it is not needed");
                ensure!(*counted as usize == missing && missing > 0, "{missing} inputs are missing");
                ensure!(
                    !self.tasks.inputs(index).any(|input| matches!(input.state, State::Failed(_))),
                    "an input failed"
                );
            }
            State::Queued => ensure!(task.is_needed() && missing == 0, "it is not needed, or not ready"),
            State::Assigned { worker } => {
                ensure!(
                    self.workers[*worker].runs.get(&task.id).is_some_and(|run| run.task == Some(index)),
                    "it has no run"
                );
            }
            State::Done(stored) => {
                ensure!(task.is_needed() && !task.kept, "its result should have been freed");
                let listed =
                    stored.replicas.iter().all(|worker| self.workers[*worker].replicas.contains(&index));
                ensure!(listed && !stored.replicas.is_empty(), "its replicas are wrong");
            }
            State::Failed(_) => ensure!(!task.kept, "it is still kept"),
        }
        Ok(())
    }

    fn validate_worker(&self, index: WorkerIndex) -> Result<(), String> {
        let worker = &self.workers[index];
        let mut load = Load::default();
        for (id, run) in &worker.runs {
            load.count(&worker.spec, run, 1);
            let is_here = |task: &Task| {
                task.id == *id && matches!(task.state, State::Assigned { worker } if worker == index)
            };
            ensure!(
                run.task.is_none_or(|task| self.tasks.get(task).is_some_and(is_here)),
                "run {} has lost its task",
                id.0
            );
        }
        let sums = |load: &Load| {
            (
                load.occupied,
                load.running,
                load.backlog_us,
                load.result_bytes,
                load.recalling,
                load.booked_memory_bytes,
            )
        };
        ensure!(sums(&load) == sums(&worker.load), "its load is {:?}, not {:?}", load, worker.load);
        for ((name, offered), booked) in worker.spec.resources.iter().zip(&load.booked_resources) {
            let fits = *booked <= offered + 1e-6;
            ensure!(fits, "{name} is overbooked");
        }
        let mut bytes = 0;
        for task in &worker.replicas {
            let stored = self
                .tasks
                .get(*task)
                .and_then(Task::stored)
                .filter(|stored| stored.replicas.contains(&index));
            bytes += stored.ok_or("it lists a replica that its task does not")?.size_bytes;
        }
        ensure!(bytes == worker.replica_bytes, "it miscounts its bytes");
        ensure!(
            self.workers.idle.contains(&index) == (worker.takes_work() && worker.has_free_slot()),
            "it is wrongly idle or not"
        );
        Ok(())
    }

    /// Names a table that still holds something. With no clients and no work, none should.
    pub fn validate_empty(&self) -> Result<(), String> {
        ensure!(self.tasks.len() == 0, "{} tasks are left", self.tasks.len());
        ensure!(self.tasks.by_key.is_empty(), "keys are left");
        ensure!(!self.is_behind(), "steps are left");
        ensure!(self.functions.iter().next().is_none(), "functions are left");
        ensure!(self.gangs.is_empty(), "gangs are left");
        ensure!(self.classes.in_use() == 0, "classes are left");
        ensure!(self.clients.iter().next().is_none(), "clients are left");
        ensure!(
            self.goals.is_empty() && self.copies.is_empty() && self.after_commit.is_empty(),
            "requests are left"
        );
        ensure!(self.workers.iter().all(|(_, worker)| worker.runs.is_empty()), "runs are left");
        Ok(())
    }
}
