//! Jobs and their rows, and the changes to them that the journal holds.
//!
//! A row has a task, which its job holds, until its result is saved. From then on it has a
//! [`Place`]. A change is applied by the same code when it is made and when it is replayed.

use std::{sync::Arc, time::SystemTime};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};
use whimbrel_protocol::{
    Digest, TaskId,
    message::{FailureKind, JobId, RowState, Runtime},
};

use super::{Machine, PIN, Place};
use crate::machine::{
    Record,
    functions::FunctionIndex,
    task::{Hold, State, TaskIndex},
};

/// About what a row takes in a snapshot, beside its text.
const ROW_BYTES: u64 = 80;

/// This is a stored format, as [`Record`] is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum JobChange {
    /// The number for the next job.
    Next(u32),
    /// Creates the job, or replaces its head.
    Head(JobId, Box<Head>),
    /// Adds the row of that identity, or replaces it.
    Row(JobId, Digest, Box<Row>),
    /// Gives a task another function. One that only stands for a saved result loses its inputs.
    Recast(TaskId, Digest),
    Forgotten(JobId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub(super) name: String,
    pub(super) function: String,
    pub(super) identity: Digest,
    pub(super) created: SystemTime,
    pub(super) max_fails: Option<u64>,
    /// The failed rows that are left from an earlier call, and do not count towards `max_fails`.
    pub(super) excused: u64,
    pub(super) halted: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub(super) text: Box<str>,
    pub(super) task: TaskId,
    pub(super) place: Option<Place>,
    pub(super) worker: Option<Arc<str>>,
    pub(super) duration_us: Option<u64>,
}

pub(super) struct Job {
    pub head: Head,
    /// A row's number is its position.
    pub rows: IndexMap<Digest, (Row, RowState), FxBuildHasher>,
    /// By [`RowState`].
    pub counts: [u64; 5],
    pub busy_us: u64,
    pub snapshot_bytes: u64,
}

impl Job {
    pub(super) fn count(&self, state: RowState) -> u64 {
        self.counts[state as usize]
    }

    pub(super) fn has_ended(&self) -> bool {
        self.count(RowState::Pending) + self.count(RowState::Running) == 0
    }

    pub(super) fn row(&self, number: u32) -> Option<&(Row, RowState)> {
        self.rows.get_index(number as usize).map(|(_, row)| row)
    }

    pub(super) fn set_state(&mut self, number: u32, new: RowState) {
        let old = std::mem::replace(&mut self.rows[number as usize].1, new);
        self.counts[old as usize] -= 1;
        self.counts[new as usize] += 1;
    }
}

/// How a row stands whose task is in that state.
pub(super) fn row_state(state: &State) -> RowState {
    match state {
        State::Assigned { .. } | State::Done(_) => RowState::Running,
        State::Failed(failure) if failure.kind == FailureKind::Cancelled => RowState::Cancelled,
        State::Failed(_) => RowState::Failed,
        _ => RowState::Pending,
    }
}

impl Machine {
    pub(super) fn change_job(&mut self, change: JobChange) {
        self.record(|_| Record::Job(change.clone().into()));
        let applied = self.apply_job_change(change);
        debug_assert_eq!(applied, Ok(()));
    }

    pub(super) fn change_head(&mut self, id: JobId, change: impl FnOnce(&mut Head)) {
        let mut head = self.jobs.all[&id].head.clone();
        change(&mut head);
        if head != self.jobs.all[&id].head {
            self.change_job(JobChange::Head(id, head.into()));
        }
    }

    pub(super) fn change_row(&mut self, id: JobId, number: u32, change: impl FnOnce(&mut Row)) {
        let Some((&identity, (row, _))) = self.jobs.all[&id].rows.get_index(number as usize) else { return };
        let mut row = Box::new(row.clone());
        change(&mut row);
        self.change_job(JobChange::Row(id, identity, row));
    }

    pub(super) fn recast(&mut self, task: TaskIndex, function: FunctionIndex) {
        self.change_job(JobChange::Recast(self.tasks[task].id, self.functions[function].function.digest));
    }

    pub(in crate::machine) fn apply_job_change(&mut self, change: JobChange) -> Result<(), &'static str> {
        match change {
            JobChange::Next(next) => self.jobs.next_id = self.jobs.next_id.max(next),
            JobChange::Head(id, head) => self.put_head(id, *head)?,
            JobChange::Row(id, identity, row) => self.put_row(id, identity, *row)?,
            JobChange::Recast(task, function) => {
                let task = self.tasks.find(task).ok_or("a record names an unknown task")?;
                let function = self.functions.find(function).ok_or("a record names an unknown function")?;
                self.put_function(task, function);
            }
            JobChange::Forgotten(id) => {
                let job = self.jobs.all.remove(&id).ok_or("a record names an unknown job")?;
                self.jobs.by_name.remove(&job.head.name);
                self.jobs.snapshot_bytes -= job.snapshot_bytes;
                job.rows
                    .values()
                    .filter(|(row, _)| row.place.is_none())
                    .for_each(|(row, _)| self.let_go_of_row(row));
            }
        }
        Ok(())
    }

    fn put_head(&mut self, id: JobId, head: Head) -> Result<(), &'static str> {
        let jobs = &mut self.jobs;
        match (jobs.by_name.get(&head.name), jobs.all.get_mut(&id)) {
            (Some(named), Some(job)) if *named == id => job.head = head,
            (None, None) => {
                jobs.next_id = jobs.next_id.max(id.0.saturating_add(1));
                jobs.by_name.insert(head.name.clone(), id);
                let (rows, counts, busy_us, snapshot_bytes) = Default::default();
                jobs.all.insert(id, Job { head, rows, counts, busy_us, snapshot_bytes });
            }
            _ => return Err("a job's name is given twice"),
        }
        Ok(())
    }

    fn put_row(&mut self, id: JobId, identity: Digest, mut row: Row) -> Result<(), &'static str> {
        let task = match row.place {
            Some(_) => None,
            None => Some(self.tasks.find(row.task).ok_or("a record names an unknown task")?),
        };
        row.worker = row.worker.map(|address| self.jobs.share_address(&address));
        let job = self.jobs.all.get_mut(&id).ok_or("a record names an unknown job")?;
        let number = job.rows.get_index_of(&identity).unwrap_or(job.rows.len()) as u32;
        if task
            .and_then(|task| self.jobs.pinned.get(&task))
            .is_some_and(|pin| (pin.job, pin.row) != (id, number))
        {
            return Err("two rows have one task");
        }
        let state = task.map_or(RowState::Finished, |task| row_state(&self.tasks[task].state));
        let busy_us = |row: &Row| row.place.and(row.duration_us).unwrap_or(0);
        job.counts[state as usize] += 1;
        job.busy_us = job.busy_us.wrapping_add(busy_us(&row));
        let (bytes, keeps_task) = (ROW_BYTES + row.text.len() as u64, task.map(|_| row.task));
        match job.rows.insert(identity, (row, state)) {
            Some((old, state)) => {
                job.counts[state as usize] -= 1;
                job.busy_us = job.busy_us.wrapping_sub(busy_us(&old));
                if old.place.is_none() && keeps_task != Some(old.task) {
                    self.let_go_of_row(&old);
                }
            }
            None => {
                job.snapshot_bytes += bytes;
                self.jobs.snapshot_bytes += bytes;
            }
        }
        if let Some(task) = task.filter(|task| !self.jobs.pinned.contains_key(task)) {
            self.jobs.pinned.insert(task, super::Pinned { job: id, row: number, result: 0 });
            self.tasks[task].holds.insert(0, Hold { id: PIN, watched: false, brings: false });
            self.agenda.wanted.push(task);
        }
        Ok(())
    }

    fn let_go_of_row(&mut self, row: &Row) {
        if let Some(task) = self.tasks.find(row.task) {
            self.jobs.pinned.remove(&task);
            self.unhold(PIN, task);
        }
    }

    /// The task must not be under way.
    fn put_function(&mut self, index: TaskIndex, function: FunctionIndex) {
        if self.functions[function].function.runtime == Runtime::Scattered {
            self.agenda.unwanted.extend(self.tasks[index].inputs.iter().map(|edge| edge.task));
            self.tasks.cut_inputs(index);
        }
        let task = &mut self.tasks[index];
        let class = self.classes.join(&self.functions[function].function, task.options.as_deref());
        self.classes.leave(std::mem::replace(&mut task.class, class));
        let (old, status) = (std::mem::replace(&mut task.function, function), task.state.status());
        self.functions.count(old, Some(status), None);
        self.functions.count_failure(old, &task.state, -1);
        self.functions.count(function, None, Some(status));
        self.functions.count_failure(function, &task.state, 1);
        self.functions[function].users += 1;
        self.release_function(old);
    }

    /// They must come after the records of the tasks.
    pub(in crate::machine) fn job_records(&self) -> impl Iterator<Item = Record> {
        let changes = self.jobs.all.iter().flat_map(|(&id, job)| {
            let row = move |(identity, (row, _)): (&Digest, &(Row, _))| {
                JobChange::Row(id, *identity, row.clone().into())
            };
            [JobChange::Head(id, job.head.clone().into())].into_iter().chain(job.rows.iter().map(row))
        });
        (self.jobs.next_id > 0)
            .then_some(JobChange::Next(self.jobs.next_id))
            .into_iter()
            .chain(changes)
            .map(|change| Record::Job(change.into()))
    }

    pub(in crate::machine) fn validate_jobs(&self) -> Result<(), &'static str> {
        let ensure = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };
        let mut unsaved = 0;
        for (&id, job) in &self.jobs.all {
            let mut counts = [0; 5];
            for (number, (row, state)) in (0..).zip(job.rows.values()) {
                counts[*state as usize] += 1;
                ensure(
                    row.place.is_some() == (*state == RowState::Finished),
                    "a row is wrongly finished or not",
                )?;
                if row.place.is_none() {
                    unsaved += 1;
                    let task = self.tasks.find(row.task).ok_or("a row has neither a task nor a result")?;
                    let pin = self.jobs.pinned.get(&task).map(|pin| (pin.job, pin.row));
                    ensure(pin == Some((id, number)), "a row's task is not its own")?;
                    ensure(self.tasks[task].keyed, "a row's key does not find its task")?;
                    ensure(*state == row_state(&self.tasks[task].state), "a row disagrees with its task")?;
                }
            }
            ensure(counts == job.counts, "a job miscounts its rows")?;
        }
        let held = self.tasks.iter().filter(|(task, _)| self.is_row(*task)).count();
        ensure(held == unsaved && self.jobs.pinned.len() == unsaved, "a task is held for no row")
    }
}
