//! How the cluster stands at one moment, at a cost that does not grow with its tasks.

use std::{sync::Arc, time::Duration};

use whimbrel_protocol::{
    ClusterId,
    message::{JobInfo, Usage, WorkerInfo, WorkerStatus},
};

use crate::machine::{Machine, functions::Group, load::Worker, queue::Needs, why::amounts};

/// Functions beyond these count only in the totals.
const FUNCTIONS: usize = 4096;
const JOBS: usize = 1000;
const CLASSES: usize = 256;

pub struct Survey {
    pub cluster: ClusterId,
    pub now_us: u64,
    pub clients: usize,
    /// By [`whimbrel_protocol::message::TaskStatus`].
    pub counts: [u64; 6],
    pub finished: u64,
    pub failed: u64,
    pub workers: Vec<WorkerSurvey>,
    pub functions: Vec<FunctionSurvey>,
    /// The newest first.
    pub jobs: Vec<JobInfo>,
    pub backlog: Option<Backlog>,
}

pub struct WorkerSurvey {
    pub name: String,
    pub address: String,
    pub host: String,
    pub pid: u32,
    pub status: WorkerStatus,
    pub slots: u32,
    pub resources: Vec<(String, f64)>,
    pub memory_limit_bytes: Option<u64>,
    pub usage: Usage,
    pub attempts: usize,
    pub replicas: usize,
    pub finished: u64,
    pub silent_for: Duration,
    pub time_left: Option<Duration>,
}

pub struct FunctionSurvey {
    pub name: Arc<str>,
    pub counts: [u64; 6],
    pub finished: u64,
    pub failed: u64,
    /// The results since it last had no tasks.
    pub done: u64,
    /// Likewise, the tasks that ended as failed or cancelled, and were not retried.
    pub errors: u64,
    pub cancelled: u64,
}

/// Tasks that are ready to run, and that no idle worker takes.
pub struct Backlog {
    pub idle_workers: usize,
    pub tasks: u64,
    /// The key and function of one of them.
    pub example: Option<(String, Arc<str>)>,
    /// Completes "they …".
    pub reason: String,
    pub worker: Option<String>,
}

impl Machine {
    pub fn survey(&self) -> Survey {
        let mut counts = [0; 6];
        for group in self.functions.groups() {
            counts.iter_mut().zip(group.counts).for_each(|(sum, count)| *sum += count);
        }
        let used = |group: &&Group| {
            group.finished + group.failed + group.errors + group.cancelled > 0 || group.counts != [0; 6]
        };
        let function = |group: &Group| FunctionSurvey {
            name: group.name.clone(),
            counts: group.counts,
            finished: group.finished,
            failed: group.failed,
            done: group.finished - group.finished_before,
            errors: group.errors,
            cancelled: group.cancelled,
        };
        Survey {
            cluster: self.cluster,
            now_us: self.unix_us(),
            clients: self.clients.iter().count(),
            counts,
            finished: self.functions.finished,
            failed: self.observer.causes.failed,
            workers: self.workers.iter().map(|(_, worker)| self.survey_worker(worker)).collect(),
            functions: self.functions.groups().filter(used).take(FUNCTIONS).map(function).collect(),
            jobs: self.latest_jobs(JOBS),
            backlog: self.backlog(),
        }
    }

    /// Which function takes inputs from which, and how many.
    pub fn function_edges(&self) -> Vec<(Arc<str>, Arc<str>, u64)> {
        let groups = self.functions.groups().take(FUNCTIONS);
        groups
            .flat_map(|to| to.inputs.iter().map(|(from, count)| (from.clone(), to.name.clone(), *count)))
            .collect()
    }

    pub fn worker_named(&self, name: &str) -> Option<WorkerInfo> {
        let named =
            self.workers.iter().find(|(_, worker)| worker.spec.name == name || worker.address() == name);
        named.map(|(index, _)| self.describe_worker(index))
    }

    fn survey_worker(&self, worker: &Worker) -> WorkerSurvey {
        WorkerSurvey {
            name: worker.spec.name.clone(),
            address: worker.address(),
            host: worker.spec.hostname.clone(),
            pid: worker.spec.pid,
            status: worker.status(),
            slots: worker.spec.slots,
            resources: worker.spec.resources.clone(),
            memory_limit_bytes: worker.spec.memory_limit_bytes,
            usage: worker.usage.clone(),
            attempts: worker.runs.len(),
            replicas: worker.replicas.len(),
            finished: worker.finished,
            time_left: worker.spec.time_left,
            silent_for: self.now.saturating_sub(worker.last_heard),
        }
    }

    fn backlog(&self) -> Option<Backlog> {
        let idle = || self.workers.idle.iter().filter(|worker| self.workers[**worker].runs.is_empty());
        let idle_workers = idle().count();
        if idle_workers == 0 && self.workers.len() > 0 {
            return None;
        }
        let example = |task| (self.key_of(task).to_string(), self.label(task).function);
        let classes = self.classes.waiting.iter().take(CLASSES).map(|class| &self.classes[*class]);
        let barred = classes.filter(|class| !idle().take(8).any(|at| class.admits(*at, &self.workers[*at])));
        if let Some(class) = barred.max_by_key(|class| class.queued) {
            return Some(Backlog {
                idle_workers,
                tasks: class.queued as u64,
                example: class.entries(&self.tasks).next().map(|(_, task)| example(task)),
                reason: demands(&class.needs),
                worker: None,
            });
        }
        // What could move would have been taken back by now.
        let crowded = self.workers.crowded.iter().map(|worker| &self.workers[*worker]);
        let worker = crowded.max_by_key(|worker| worker.load.occupied - worker.slots())?;
        let mut waiting =
            worker.runs.values().rev().take(64).filter(|run| run.started_at.is_none() && !run.follows);
        let task = waiting.find_map(|run| run.task.filter(|task| self.tasks[*task].inputs.len() <= 1024))?;
        let needs = &self.classes[self.tasks[task].class].needs;
        let reason = match self.is_anchored(task) && needs.workers.is_empty() {
            true => format!("stay with their inputs on worker {}", worker.spec.name),
            false => demands(needs),
        };
        Some(Backlog {
            idle_workers,
            tasks: worker.load.occupied - worker.slots(),
            example: Some(example(task)),
            reason,
            worker: Some(worker.spec.name.clone()),
        })
    }
}

fn demands(needs: &Needs) -> String {
    let places = (!needs.workers.is_empty()).then(|| format!("are meant for {}", needs.workers.join(" or ")));
    let booking = needs.booking.as_ref().map(|booking| format!("need {}", amounts(booking).join(" and ")));
    match (places, booking, &needs.native_function) {
        (Some(places), Some(booking), _) => format!("{places}, and {booking}"),
        (Some(one), None, _) | (None, Some(one), _) => one,
        (None, None, Some(name)) => format!("need a worker that has the Rust task {name:?}"),
        (None, None, None) if needs.python => "need a worker that runs Python".into(),
        (None, None, None) => "need a worker that takes work".into(),
    }
}
