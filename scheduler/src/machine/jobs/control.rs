//! Starting, retrying, cancelling and forgetting jobs.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use whimbrel_protocol::{
    ClientNumber, Digest, FunctionId, KeySpec, brief,
    message::{JobId, JobName, JobOp, NewRow, Options, RowState, Runtime},
};

use super::{
    Deferred, Machine,
    table::{Head, JobChange, Row},
};
use crate::machine::{
    AfterCommit, Record,
    functions::FunctionIndex,
    submit::{Fault, Recipe},
    task::{State, TaskIndex},
};

const UNFINISHED: [RowState; 2] = [RowState::Pending, RowState::Running];
const UNSUCCESSFUL: [RowState; 2] = [RowState::Failed, RowState::Cancelled];

impl Machine {
    pub(in crate::machine) fn apply_job_op(&mut self, client: ClientNumber, op: JobOp) -> Result<(), Fault> {
        match op {
            // Nothing could be made durable, which the client's next request is told.
            JobOp::Open { .. } | JobOp::Add { .. } if self.journal_fault.is_some() => {}
            JobOp::Open { job, function, max_fails, created } => {
                let function = self.functions[self.runnable(client, function)?].function.name.clone();
                if let Some(id) = self.find_same(&job) {
                    let excused = self.jobs.all[&id].count(RowState::Failed);
                    self.change_head(id, |head| {
                        (head.max_fails, head.excused, head.halted) = (max_fails, excused, None)
                    });
                } else if !self.jobs.by_name.contains_key(&job.name) {
                    let JobName { name, identity } = job;
                    let head =
                        Head { name, function, identity, created, max_fails, excused: 0, halted: None };
                    self.change_job(JobChange::Head(JobId(self.jobs.next_id.max(1)), head.into()));
                }
            }
            JobOp::Add { job, function, options, rows } => {
                let function = self.runnable(client, function)?;
                let Some(id) = self.find_same(&job) else { return Ok(()) };
                let options = (*options != Default::default()).then_some(options);
                let failed = self.jobs.all[&id].count(RowState::Failed);
                for row in rows {
                    self.add_row(client, id, function, &options, row)?;
                }
                // Tasks are woken last first, and should be placed in the order that they came.
                self.agenda.wanted.reverse();
                let replaced = failed - self.jobs.all[&id].count(RowState::Failed);
                self.change_head(id, |head| head.excused = head.excused.saturating_sub(replaced));
            }
            JobOp::Retry(id, with) => {
                let with = with.map(|(function, identity)| Ok((self.runnable(client, function)?, identity)));
                self.retry_rows(id, with.transpose()?);
            }
            JobOp::Cancel(id) => self.halt(id, "its job was cancelled".into()),
            JobOp::Forget(id) => self.forget_job(id),
        }
        Ok(())
    }

    /// Runs a job's failed and cancelled rows again. Says whether there is such a job.
    pub fn retry_job(&mut self, name: &str) -> bool {
        let id = self.jobs.by_name.get(name).copied();
        id.inspect(|id| self.retry_rows(*id, None));
        self.settle();
        id.is_some()
    }

    /// Cancels a job's unfinished rows. Says whether there is such a job.
    pub fn cancel_job(&mut self, name: &str) -> bool {
        let id = self.jobs.by_name.get(name).copied();
        id.inspect(|id| self.halt(*id, "its job was cancelled".into()));
        self.settle();
        id.is_some()
    }

    pub(super) fn find_same(&self, job: &JobName) -> Option<JobId> {
        self.jobs.by_name.get(&job.name).copied().filter(|id| self.jobs.all[id].head.identity == job.identity)
    }

    fn runnable(&self, client: ClientNumber, id: FunctionId) -> Result<FunctionIndex, Fault> {
        let function = self.clients.get(client).and_then(|client| client.functions.get(&id).copied());
        let runs =
            |function: &FunctionIndex| self.functions[*function].function.runtime != Runtime::Scattered;
        function.filter(runs).ok_or(Fault::UnknownFunction(id))
    }

    fn add_row(
        &mut self,
        client: ClientNumber,
        id: JobId,
        function: FunctionIndex,
        options: &Option<Arc<Options>>,
        row: NewRow,
    ) -> Result<(), Fault> {
        let job = &self.jobs.all[&id];
        let number = match job.rows.get_full(&row.identity) {
            Some((number, _, (_, state))) if UNSUCCESSFUL.contains(state) => number,
            Some(_) => return Ok(()),
            None => job.rows.len(),
        };
        let (key, halted) = (id.key(&job.head.name, number as u32), job.head.halted.clone());
        self.check_fresh(client, row.task)?;
        let input = |&hold| self.clients.held(client, hold).ok_or(Fault::UnknownHold(hold));
        let inputs: SmallVec<[TaskIndex; 4]> = row.inputs.iter().map(input).collect::<Result<_, _>>()?;
        // A row that failed gets a new task, since its options and inputs may be new.
        if let Some(earlier) = self.find_by_digest(key.digest()) {
            self.record(|machine| Record::Unkeyed(machine.tasks[earlier].id));
            self.unkey(earlier);
        }
        let recipe = Recipe {
            id: row.task.into(),
            key: KeySpec::Given(key),
            keyed: true,
            function,
            options: options.clone(),
            arguments: row.arguments,
            depth: self.depth_after(&inputs),
        };
        self.observe_submission(row.task);
        let task = self.create(recipe, &inputs);
        self.record(|machine| machine.task_record(task));
        let text = brief::shorten(&row.text).into();
        let new = Row { text, task: row.task.into(), place: None, worker: None, duration_us: None };
        self.change_job(JobChange::Row(id, row.identity, new.into()));
        if let Some(reason) = halted {
            self.cancel_row(task, &reason);
        }
        Ok(())
    }

    /// The tasks of the rows in those states, except where only the saving is left to do.
    fn tasks_of(&self, id: JobId, states: [RowState; 2]) -> Vec<TaskIndex> {
        let rows = self.jobs.all[&id].rows.values().filter(|(_, state)| states.contains(state));
        let tasks = rows.filter_map(|(row, _)| self.tasks.find(row.task));
        tasks.filter(|task| self.tasks[*task].stored().is_none()).collect()
    }

    fn retry_rows(&mut self, id: JobId, with: Option<(FunctionIndex, Digest)>) {
        let Some(job) = self.jobs.all.get(&id) else { return };
        // The same function again must not stop the rows that run it.
        let with_other = with.filter(|(_, identity)| *identity != job.head.identity);
        self.change_head(id, |head| (head.excused, head.halted) = (0, None));
        let tasks = self.tasks_of(id, UNSUCCESSFUL);
        let unfinished = with_other.map(|_| self.tasks_of(id, UNFINISHED)).unwrap_or_default();
        self.retry_tasks(tasks);
        for task in unfinished {
            if let State::Assigned { worker } = self.tasks[task].state {
                self.stop(worker, self.tasks[task].id);
            }
            self.reset(task);
        }
        self.agenda.wanted.reverse();
        let Some((function, identity)) = with else { return };
        // One whose result is not saved yet may have to run again too.
        let unsaved = self.jobs.all[&id].rows.values().filter(|(row, _)| row.place.is_none());
        let tasks = unsaved.filter_map(|(row, _)| self.tasks.find(row.task));
        let tasks: Vec<_> =
            tasks.filter(|task| with_other.is_some() || !self.tasks[*task].state.is_active()).collect();
        // What these tasks left in their old queues would come to life when they are queued anew.
        let classes: FxHashSet<_> = tasks.iter().map(|task| self.tasks[*task].class).collect();
        classes.into_iter().for_each(|class| self.classes[class].tidy(&self.tasks));
        tasks.into_iter().for_each(|task| self.recast(task, function));
        let name = self.functions[function].function.name.clone();
        self.change_head(id, |head| (head.function, head.identity) = (name, identity));
    }

    pub(super) fn halt_failing_jobs(&mut self) {
        while let Some(id) = self.jobs.failing.pop() {
            let Some(job) = self.jobs.all.get(&id).filter(|job| job.head.halted.is_none()) else { continue };
            let failed = job.count(RowState::Failed).saturating_sub(job.head.excused);
            if let Some(allowed) = job.head.max_fails.filter(|allowed| failed > *allowed) {
                self.halt(
                    id,
                    format!("more rows of its job failed than the {allowed} that max-fails allows"),
                );
                self.settle();
            }
        }
    }

    fn halt(&mut self, id: JobId, reason: String) {
        if self.jobs.all.contains_key(&id) {
            self.tasks_of(id, UNFINISHED).into_iter().for_each(|task| self.cancel_row(task, &reason));
            self.change_head(id, |head| head.halted = Some(reason));
        }
    }

    fn cancel_row(&mut self, task: TaskIndex, reason: &str) {
        self.abort(task, format!("{} was cancelled: {reason}", self.key_of(task)));
    }

    fn forget_job(&mut self, id: JobId) {
        self.halt(id, "its job was forgotten".into());
        let Some(job) = self.jobs.all.get(&id) else { return };
        let unsaved = job.rows.values().filter(|(_, state)| *state == RowState::Running);
        for task in unsaved.filter_map(|(row, _)| self.tasks.find(row.task)).collect::<Vec<_>>() {
            self.tasks[task].unannounced = false;
            self.announce(task);
        }
        self.change_job(JobChange::Forgotten(id));
        self.jobs.addresses.retain(|address| Arc::strong_count(address) > 1);
        self.after_commit(AfterCommit::Job(Deferred::Delete(id)));
    }
}
