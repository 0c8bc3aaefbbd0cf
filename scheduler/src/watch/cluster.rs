//! The overview, and its lists: workers, functions, jobs, gangs, errors, findings and transfers.
//!
//! These shapes are a promise to programs, so they are written out here and not taken from the
//! protocol's types.

use std::{cmp::Reverse, collections::BTreeMap};

use serde_json::{Value, json};
use whimbrel_protocol::message::{JobInfo, TaskStatus};

use super::{Answer, Params, Refusal, View, Watch, query::Row};
use crate::{
    history::{Bar, REMEMBERED_US, natural, seconds},
    machine::{
        GangInfo,
        observe::{CauseCount, FunctionSurvey, WorkerSurvey},
    },
};

const GANGS: usize = 100;
const STATES: [TaskStatus; 6] = [
    TaskStatus::Released,
    TaskStatus::Waiting,
    TaskStatus::Queued,
    TaskStatus::Processing,
    TaskStatus::Memory,
    TaskStatus::Erred,
];

fn with_counts(mut object: Value, counts: [u64; 6]) -> Value {
    STATES.into_iter().for_each(|state| object[state.as_str()] = counts[state as usize].into());
    object
}

fn remaining(function: &FunctionSurvey) -> u64 {
    let under_way = [TaskStatus::Waiting, TaskStatus::Queued, TaskStatus::Processing];
    under_way.map(|state| function.counts[state as usize]).iter().sum()
}

fn memory_bytes(worker: &WorkerSurvey) -> u64 {
    worker.usage.stored_bytes.saturating_add(worker.usage.executor_bytes)
}

/// Puts the start of a list in the overview, and its length in the totals.
fn abridge(overview: &mut Value, name: &str, rows: impl ExactSizeIterator<Item = impl Row>, most: usize) {
    overview["totals"][name] = rows.len().into();
    overview[name] = rows.take(most).map(Row::render).collect();
}

impl Watch {
    /// With `since_us`, it leaves out what was over by then.
    pub(super) async fn overview(&self, params: &Params, since_us: Option<u64>) -> Answer {
        let mut window = params.window()?;
        window.since_us = since_us.or(window.since_us);
        let (errors, gangs) = (self.errors(None, since_us.unwrap_or(0)).await?, self.gangs().await?);
        let view = self.view().await?;
        let View { history, survey } = &view;
        let sum =
            |part: fn(&WorkerSurvey) -> u64| survey.workers.iter().map(part).fold(0, u64::saturating_add);
        let limited = !survey.workers.is_empty()
            && survey.workers.iter().all(|worker| worker.memory_limit_bytes.is_some());
        let rates = history.samples.kept.back().copied().unwrap_or_default();
        let mut overview = json!({
            "now": seconds(survey.now_us),
            "cluster": {
                "id": survey.cluster,
                "address": self.address,
                "version": env!("CARGO_PKG_VERSION"),
                "started": self.started.as_secs_f64(),
                "workers": survey.workers.len(),
                "clients": survey.clients,
                "nthreads": sum(|worker| worker.slots.into()),
                "running": history.running().count(),
                "cpu_percent": survey.workers.iter().fold(0.0, |sum, worker| sum + worker.usage.cpu_percent),
                "memory_bytes": sum(memory_bytes),
                "memory_limit_bytes": limited.then(|| sum(|worker| worker.memory_limit_bytes.unwrap_or(0))),
                "spilled_bytes": sum(|worker| worker.usage.spilled_bytes),
                "tasks_per_second": rates.tasks_per_second,
                "transfer_bytes_per_second": rates.transfer_bytes_per_second,
            },
            "tasks": with_counts(json!({ "finished": survey.finished, "failed": survey.failed }), survey.counts),
            "running": history.running().take(20).map(|bar| view.running(bar)).collect::<Value>(),
            "samples": history.samples.kept,
        });
        overview["stream"] = json!(view.stream(&window));
        abridge(&mut overview, "workers", view.workers(), 64);
        abridge(&mut overview, "functions", view.functions(since_us.unwrap_or(0)), 20);
        abridge(&mut overview, "jobs", view.jobs(), 20);
        abridge(&mut overview, "gangs", gangs.into_iter(), 20);
        abridge(&mut overview, "errors", errors, 20);
        abridge(&mut overview, "findings", view.findings(since_us).into_iter(), 20);
        abridge(&mut overview, "transfers", view.transfers(since_us.unwrap_or(0)), 10);
        Ok(overview)
    }

    pub(super) async fn worker(&self, name: &str) -> Answer {
        let (wanted, unknown) =
            (name.to_owned(), || Refusal::unknown(format!("there is no worker {name:?}")));
        let info = self.ask(move |machine| machine.worker_named(&wanted)).await?.ok_or_else(unknown)?;
        let view = self.view().await?;
        let name = &info.spec.name;
        let mut worker =
            view.worker(view.survey.workers.iter().find(|worker| worker.name == *name).ok_or_else(unknown)?);
        let running = view.history.running().filter(|bar| bar.worker.name == *name);
        worker["running_tasks"] = running.map(|bar| view.running(bar)).collect();
        worker["samples"] = view.history.workers.get(name).map_or(json!([]), |past| json!(past.samples.kept));
        worker["versions"] = json!(info.versions);
        worker["local_directory"] = info.spec.local_directory.into();
        Ok(worker)
    }

    pub(super) async fn job(&self, name: &str) -> Answer {
        let errors: Value = self.errors(Some(name), 0).await?.map(Row::render).collect();
        let view = self.view().await?;
        let job = view.survey.jobs.iter().find(|job| *job.name == *name);
        let mut job = view.job(job.ok_or_else(|| Refusal::unknown(format!("there is no job {name:?}")))?);
        job["errors"] = errors;
        Ok(job)
    }

    pub(super) async fn gangs(&self) -> Result<Vec<Value>, Refusal> {
        let gangs = self.ask(|machine| machine.describe_gangs(GANGS)).await?;
        if gangs.is_empty() {
            return Ok(Vec::new());
        }
        let workers = self.view().await?.survey.workers;
        let names: BTreeMap<_, _> = workers.iter().map(|worker| (&worker.address, &worker.name)).collect();
        let gang = |gang: &GangInfo| {
            json!({
                "key": gang.key.to_string(),
                "function": gang.function,
                "size": gang.size,
                "state": gang.status,
                "workers": gang.workers.iter().filter_map(|address| names.get(address.as_ref()?)).collect::<Vec<_>>(),
                "why": gang.why,
            })
        };
        Ok(gangs.iter().map(gang).collect())
    }

    pub(super) async fn errors(
        &self,
        job: Option<&str>,
        since_us: u64,
    ) -> Result<impl ExactSizeIterator<Item = impl Row + use<>> + use<>, Refusal> {
        let mut causes = self.ask(|machine| machine.counted_causes()).await?;
        causes.retain(|cause| {
            cause.last_us >= since_us && job.is_none_or(|job| cause.job.as_deref() == Some(job))
        });
        Ok(causes.into_iter().map(|one| move || cause(&one)))
    }

    pub(super) async fn graph(&self, since_us: u64) -> Answer {
        let edges = self.ask(|machine| machine.function_edges()).await?;
        let functions: Vec<_> = self.view().await?.functions(since_us).map(Row::render).collect();
        let names: rustc_hash::FxHashSet<_> =
            functions.iter().filter_map(|row| row["function"].as_str()).collect();
        let shown = edges.iter().filter(|(from, to, _)| names.contains(&**from) && names.contains(&**to));
        let edges: Value =
            shown.map(|(from, to, count)| json!({ "from": from, "to": to, "count": count })).collect();
        Ok(json!({ "functions": functions, "edges": edges }))
    }
}

fn cause(cause: &CauseCount) -> Value {
    let first = &cause.examples[0].0.failure;
    let examples = cause.examples.iter().map(|(example, _)| {
        let failure = &example.failure;
        json!({ "key": example.key, "arguments": failure.arguments, "message": failure.message, "worker": example.worker })
    });
    json!({
        "message": first.message,
        "kind": first.kind,
        "function": cause.function,
        "job": cause.job,
        "count": cause.count,
        "erred": cause.erred,
        "first": seconds(cause.first_us),
        "last": seconds(cause.last_us),
        "traceback": first.traceback,
        "examples": examples.collect::<Value>(),
    })
}

impl View<'_> {
    pub(super) fn workers(&self) -> impl ExactSizeIterator<Item = impl Row> {
        let mut workers: Vec<_> = self.survey.workers.iter().collect();
        workers.sort_unstable_by_key(|worker| natural(&worker.name));
        workers.into_iter().map(move |worker| move || self.worker(worker))
    }

    fn worker(&self, worker: &WorkerSurvey) -> Value {
        let past = self.history.workers.get(&worker.name);
        json!({
            "name": worker.name,
            "address": worker.address,
            "host": worker.host,
            "pid": worker.pid,
            "status": worker.status,
            "nthreads": worker.slots,
            "resources": worker.resources.iter().cloned().collect::<BTreeMap<_, _>>(),
            "cpu_percent": worker.usage.cpu_percent,
            "memory_bytes": memory_bytes(worker),
            "memory_limit_bytes": worker.memory_limit_bytes,
            "stored_bytes": worker.usage.stored_bytes,
            "executor_bytes": worker.usage.executor_bytes,
            "spilled_bytes": worker.usage.spilled_bytes,
            "spill_capacity_bytes": std::num::NonZero::new(worker.usage.spill_capacity_bytes),
            "running": past.map_or(0, |past| past.running()),
            "processing": worker.attempts,
            "results": worker.replicas,
            "finished": worker.finished,
            "received_bytes": past.map_or(0, |past| past.received_bytes),
            "seconds_left": worker.time_left.map(|left| left.as_secs_f64()),
            "silent_seconds": worker.silent_for.as_secs_f64(),
        })
    }

    fn running(&self, bar: &Bar) -> Value {
        json!({
            "key": bar.task.key(self.survey.cluster).to_string(),
            "function": bar.task.function,
            "worker": bar.worker.name,
            "started": seconds(bar.start_us),
            "seconds": seconds(self.survey.now_us.saturating_sub(bar.start_us)),
        })
    }

    pub(super) fn functions(&self, since_us: u64) -> impl ExactSizeIterator<Item = impl Row> {
        let mut running = BTreeMap::<&str, u64>::new();
        self.history.running().for_each(|bar| *running.entry(&bar.task.function).or_default() += 1);
        let mut rows: Vec<_> =
            self.survey.functions.iter().map(|one| (one, &self.history.functions[&one.name])).collect();
        rows.retain(|(function, past)| remaining(function) > 0 || past.last_us >= since_us);
        // Those under way keep their order from one second to the next.
        rows.sort_by_key(|(function, past)| (remaining(function) == 0).then_some(Reverse(past.last_us)));
        rows.into_iter().map(move |(function, past)| {
            let running = running.get(&*function.name).copied().unwrap_or(0);
            move || {
                let row = json!({
                    "function": function.name,
                    "running": running,
                    "finished": function.finished,
                    "failed": function.failed,
                    "done": function.done,
                    "errors": function.errors,
                    "cancelled": function.cancelled,
                    "total": function.done + function.errors + function.cancelled + remaining(function),
                    "median_seconds": past.median_us().map(seconds),
                    "compute_seconds": seconds(past.compute_us),
                    "seconds_left": past.pace.seconds_left,
                });
                with_counts(row, function.counts)
            }
        })
    }

    pub(super) fn jobs(&self) -> impl ExactSizeIterator<Item = impl Row> {
        self.survey.jobs.iter().map(move |job| move || self.job(job))
    }

    fn job(&self, job: &JobInfo) -> Value {
        json!({
            "name": job.name,
            "function": job.function,
            "state": job.state(),
            "total": job.rows(),
            "done": job.finished,
            "failed": job.failed,
            "cancelled": job.cancelled,
            "pending": job.pending + job.running,
            "seconds_left": self.history.jobs.get(&job.id).and_then(|pace| pace.seconds_left),
        })
    }

    pub(super) fn findings(&self, since_us: Option<u64>) -> Vec<Value> {
        let since_us = since_us.unwrap_or(self.survey.now_us.saturating_sub(REMEMBERED_US));
        self.history.findings(&self.survey, since_us).iter().map(|finding| json!(finding)).collect()
    }

    pub(super) fn transfers(&self, since_us: u64) -> impl ExactSizeIterator<Item = impl Row> {
        let transfers = &self.history.transfers;
        transfers.range(transfers.partition_point(|transfer| transfer.at_us < since_us)..).rev().map(
            move |transfer| {
                move || {
                    json!({
                        "at": seconds(transfer.at_us),
                        "key": transfer.task.key(self.survey.cluster).to_string(),
                        "function": transfer.task.function,
                        "from": transfer.from.as_ref().map(|from| &from.name),
                        "to": transfer.to.name,
                        "size_bytes": transfer.size_bytes,
                    })
                }
            },
        )
    }
}
