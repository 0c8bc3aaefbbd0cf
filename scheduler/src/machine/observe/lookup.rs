//! Finding tasks and describing one, a bounded step at a time; and the dashboard's actions on one.

use std::{fmt::Write, sync::Arc};

use whimbrel_protocol::{
    ClientNumber, Key, KeySpec, TaskId,
    message::{FailureKind, TaskStatus},
};

use super::{FailureText, TaskLabel, shorten};
use crate::machine::{
    Machine,
    task::{Edge, State, TaskIndex},
};

/// How many places for tasks one step of a scan looks at.
const SCAN_STEP: u32 = 4096;
/// How many rows one step of a scan may describe.
const SCAN_ROWS: usize = 128;
const ROW_INPUTS: usize = 20;
const NEIGHBOURS: usize = 100;

#[derive(Debug, Default)]
pub struct TaskFilter {
    pub state: Option<TaskStatus>,
    pub function: Option<String>,
    pub worker: Option<String>,
    pub job: Option<String>,
    pub search: Option<String>,
}

/// A walk over the tasks, which goes on until `done`.
#[derive(Debug, Default)]
pub struct Scan {
    pub filter: TaskFilter,
    pub skip: usize,
    pub limit: usize,
    pub rows: Vec<TaskRow>,
    /// There is a match beyond `rows`.
    pub more: bool,
    pub done: bool,
    next: u32,
}

impl Scan {
    pub fn new(filter: TaskFilter, skip: usize, limit: usize) -> Self {
        Self { filter, skip, limit, ..Self::default() }
    }
}

#[derive(Debug, serde::Serialize)]
pub struct TaskRow {
    #[serde(skip)]
    pub id: TaskId,
    pub key: String,
    pub function: Arc<str>,
    pub state: TaskStatus,
    pub workers: Vec<String>,
    pub size_bytes: Option<u64>,
    pub inputs: Vec<String>,
    pub input_count: usize,
    pub error: Option<String>,
    pub job: Option<String>,
    pub running_seconds: Option<f64>,
}

#[derive(Debug, serde::Serialize)]
pub struct Neighbour {
    pub key: String,
    pub state: TaskStatus,
    pub size_bytes: Option<u64>,
}

#[derive(Debug, serde::Serialize)]
pub struct TaskDetail {
    #[serde(skip)]
    pub label: TaskLabel,
    #[serde(flatten)]
    pub row: TaskRow,
    pub why: String,
    pub failure: Option<FailureText>,
    pub input_tasks: Vec<Neighbour>,
    pub consumer_tasks: Vec<Neighbour>,
    pub consumer_count: usize,
    pub can_retry: bool,
    pub can_cancel: bool,
}

impl Machine {
    /// The task whose key is shown as this text.
    pub fn task_shown_as(&self, text: &str) -> Option<TaskLabel> {
        let keys = [Key::Text(text.into()), Key::Literal(text.into())];
        keys.iter().find_map(|key| self.find_by_digest(key.digest())).map(|task| self.label(task))
    }

    /// Takes one step.
    pub fn scan(&self, scan: &mut Scan) {
        let TaskFilter { state, function, worker, job, search } = &scan.filter;
        let worker = worker.as_ref().map(|name| {
            self.workers
                .iter()
                .find(|(_, worker)| worker.spec.name == *name || worker.address() == *name)
                .map(|(at, _)| at)
        });
        let (end, most_rows) =
            (scan.next.saturating_add(SCAN_STEP).min(self.tasks.places()), scan.rows.len() + SCAN_ROWS);
        let mut spelled = String::new();
        while scan.next < end && scan.rows.len() < most_rows && !scan.more {
            let index = TaskIndex(scan.next);
            scan.next += 1;
            let Some(task) = self.tasks.get(index) else { continue };
            let name = &self.functions[task.function].function.name;
            let mut has = |part: &String| {
                spelled.clear();
                let _ = match &task.key {
                    KeySpec::Given(key) => write!(spelled, "{key}"),
                    KeySpec::Token(token) => write!(spelled, "{name}-{token}"),
                    KeySpec::Unique => write!(spelled, "{}", self.key_of(index)),
                };
                spelled.contains(part)
            };
            let matches = state.is_none_or(|state| task.state.status() == state)
                && function.as_ref().is_none_or(|function| function == name)
                && worker.is_none_or(|worker| worker.is_some_and(|at| task.state.workers().contains(&at)))
                && job.as_ref().is_none_or(|job| self.job_of(index) == Some(job))
                && search.as_ref().is_none_or(&mut has);
            match (matches, scan.skip) {
                (false, _) => {}
                (true, 1..) => scan.skip -= 1,
                (true, 0) if scan.rows.len() == scan.limit => scan.more = true,
                (true, 0) => scan.rows.push(self.task_row(index)),
            }
        }
        scan.done = scan.more || scan.next >= self.tasks.places();
    }

    fn task_row(&self, index: TaskIndex) -> TaskRow {
        let task = &self.tasks[index];
        let started_at = match task.state {
            State::Assigned { worker } => {
                self.workers[worker].runs.get(&task.id).and_then(|run| run.started_at)
            }
            _ => None,
        };
        TaskRow {
            id: task.id,
            key: self.key_of(index).to_string(),
            function: self.functions.group(task.function).name.clone(),
            state: task.state.status(),
            workers: task.state.workers().iter().map(|at| self.workers[*at].spec.name.clone()).collect(),
            size_bytes: task.stored().map(|stored| stored.size_bytes),
            inputs: task
                .inputs
                .iter()
                .take(ROW_INPUTS)
                .map(|edge| self.key_of(edge.task).to_string())
                .collect(),
            input_count: task.inputs.len(),
            error: if let State::Failed(failure) = &task.state {
                Some(shorten(&failure.message, 500))
            } else {
                None
            },
            job: self.job_of(index).map(String::from),
            running_seconds: started_at.map(|at| self.now.saturating_sub(at).as_secs_f64()),
        }
    }

    pub fn task_detail(&self, id: TaskId) -> Option<TaskDetail> {
        let index = self.tasks.find(id)?;
        let task = &self.tasks[index];
        let neighbour = |edge: &Edge| Neighbour {
            key: self.key_of(edge.task).to_string(),
            state: self.tasks[edge.task].state.status(),
            size_bytes: self.tasks[edge.task].stored().map(|stored| stored.size_bytes),
        };
        Some(TaskDetail {
            label: self.label(index),
            row: self.task_row(index),
            why: self.why_task(index),
            failure: if let State::Failed(failure) = &task.state {
                Some(FailureText::of(failure, self.row_text(index).map(String::from)))
            } else {
                None
            },
            input_tasks: task.inputs.iter().take(NEIGHBOURS).map(neighbour).collect(),
            consumer_tasks: task.consumers.iter().take(NEIGHBOURS).map(neighbour).collect(),
            consumer_count: task.consumers.len(),
            can_retry: self.is_retriable(index),
            can_cancel: self.is_unfinished(index),
        })
    }

    /// Gives how many tasks run again, or why none does.
    pub fn retry_task(&mut self, id: TaskId) -> Result<u64, String> {
        let task = self.actionable(id)?;
        if !self.is_retriable(task) {
            return Err(format!("only a failed task can be retried, and {}", self.why_task(task)));
        }
        let erred = self.count_tasks(Some(TaskStatus::Erred));
        self.retry_tasks(vec![task]);
        Ok(erred.saturating_sub(self.count_tasks(Some(TaskStatus::Erred))))
    }

    /// Gives how many tasks were ended, or why none was.
    pub fn cancel_task(&mut self, id: TaskId) -> Result<u64, String> {
        let task = self.actionable(id)?;
        if !self.is_unfinished(task) {
            return Err(format!("only an unfinished task can be cancelled, and {}", self.why_task(task)));
        }
        let erred = self.count_tasks(Some(TaskStatus::Erred));
        // With force, it does not matter which client asks.
        self.cancel_tasks(ClientNumber::MAX, vec![task], true);
        Ok(self.count_tasks(Some(TaskStatus::Erred)).saturating_sub(erred))
    }

    /// Retries or cancels a job, and gives how many rows that changed. `None` if there is no such job.
    pub fn act_on_job(&mut self, name: &str, retry: bool) -> Option<Result<u64, String>> {
        let unsuccessful = |machine: &Self| machine.job_named(name).map(|job| job.failed + job.cancelled);
        let before = unsuccessful(self)?;
        if let Err(reason) = self.check_recovered() {
            return Some(Err(reason));
        }
        let _ = if retry { self.retry_job(name) } else { self.cancel_job(name) };
        Some(Ok(unsuccessful(self)?.abs_diff(before)))
    }

    /// A task that was cancelled has given up its key and its futures.
    fn is_retriable(&self, task: TaskIndex) -> bool {
        let failed = matches!(&self.tasks[task].state, State::Failed(failure) if failure.kind != FailureKind::Cancelled);
        failed && self.can_retry(task)
    }

    fn check_recovered(&self) -> Result<(), String> {
        match self.recovery {
            Some(_) => Err("the scheduler has restarted, and is waiting for its workers".into()),
            None => Ok(()),
        }
    }

    fn actionable(&self, id: TaskId) -> Result<TaskIndex, String> {
        self.check_recovered()?;
        self.tasks.find(id).ok_or_else(|| "the scheduler has let that task go".into())
    }
}
