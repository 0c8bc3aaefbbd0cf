//! Reports that open after the cluster has gone: the dashboard with its answers inside, and a trace
//! for Perfetto.

use std::{cmp::Reverse, path::Path};

use indexmap::IndexMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};

use super::{
    Params, Refusal, Watch,
    query::MAX_LIMIT,
    stream::{Drawing, microseconds},
    trace,
};
use crate::{Error, dashboard::page, history::BarState};

/// How many tasks a report has of each sort: those that explain an error or a finding, and the slowest.
const TASKS: usize = 250;
const WORKERS: usize = 64;
const ROWS: usize = 1000;
/// What JavaScript's `encodeURIComponent` escapes.
const COMPONENT: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'!')
    .remove(b'~')
    .remove(b'*')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')');

/// The API's answers, by path.
pub(super) type Answers = Map<String, Value>;

pub struct Report {
    pub html: String,
    /// In the JSON trace event format.
    pub perfetto: String,
}

impl Report {
    /// From the trace that a scheduler keeps in its state directory.
    pub fn of_state_directory(folder: &Path) -> Result<Self, Error> {
        let trace::Trace { answers, stream } = trace::read(folder)?;
        Ok(Self { html: page(&answers), perfetto: perfetto(&stream) })
    }
}

pub(super) fn page(answers: &Answers) -> String {
    page::standalone(&json!(answers).to_string())
}

fn rows(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn texts<'a>(list: &'a Value, field: &'a str) -> impl Iterator<Item = String> {
    rows(list).filter_map(move |row| row[field].as_str().map(String::from))
}

fn target(path: &str, value: &str) -> String {
    format!("{path}={}", utf8_percent_encode(value, COMPONENT))
}

impl Watch {
    /// What the page would be told now, without what was over by `since_us`.
    pub(super) async fn record(&self, since_us: Option<u64>) -> Result<Answers, Refusal> {
        let first_us = self.view().await?.history.first_us();
        let since_us = since_us.or(first_us).unwrap_or(0);
        let (all, some) = (
            Params { limit: Some(MAX_LIMIT), ..Params::default() },
            Params { limit: Some(ROWS), ..Params::default() },
        );
        let mut answers = Answers::new();
        let mut put = |path: &str, answer: Value| drop(answers.insert(path.into(), answer));

        let overview = self.overview(&all, Some(since_us).filter(|since_us| *since_us > 0)).await?;
        let errors = all.page("errors", self.errors(None, since_us).await?)?;
        let view = self.view().await?;
        let findings = all.page("findings", view.findings(Some(since_us)).into_iter())?;
        put("workers", all.page("workers", view.workers())?);
        put("progress", all.page("functions", view.functions(since_us))?);
        put("jobs", all.page("jobs", view.jobs())?);
        put("transfers", some.page("transfers", view.transfers(since_us))?);
        let mut ended: Vec<_> = view
            .history
            .single_attempts()
            .filter(|bar| bar.end_us >= since_us || bar.state == BarState::Running)
            .collect();
        if ended.len() > TASKS {
            ended.select_nth_unstable_by_key(TASKS, |bar| {
                Reverse((bar.state == BarState::Running, bar.busy_us))
            });
        }
        let mut tasks: IndexMap<_, _> =
            ended.iter().take(TASKS).map(|bar| (bar.task.id, bar.task.clone())).collect();
        drop(view);

        let examples = rows(&errors["errors"]).flat_map(|cause| texts(&cause["examples"], "key"));
        for key in texts(&findings["findings"], "key").chain(examples).take(TASKS).collect::<Vec<_>>() {
            tasks.extend(self.find(&key).await.map(|task| (task.id, task)));
        }
        let tasks = self.describe(tasks.into_values().collect()).await?;
        put("tasks", all.page("tasks", tasks.iter().cloned())?);
        for task in tasks {
            put(&target("task?key", task["key"].as_str().unwrap_or_default()), task);
        }
        // One that has gone since the overview is left out.
        for name in texts(&overview["workers"], "name").take(WORKERS).collect::<Vec<_>>() {
            self.worker(&name)
                .await
                .into_iter()
                .for_each(|worker| put(&target("worker?name", &name), worker));
        }
        for name in texts(&overview["jobs"], "name").collect::<Vec<_>>() {
            self.job(&name).await.into_iter().for_each(|job| put(&target("job?name", &name), job));
        }
        put("gangs", all.page("gangs", self.gangs().await?.into_iter())?);
        put("graph", self.graph(since_us).await?);
        put("stream", overview["stream"].clone());
        put("errors", errors);
        put("findings", findings);
        put("overview", overview);
        Ok(answers)
    }
}

/// A process for each worker of the stream, a thread for each lane, and a slice for each bar.
pub(super) fn perfetto(stream: &Drawing) -> String {
    let mut events = Vec::new();
    let mut add = |event: Value| events.push(event.to_string());
    let pids: IndexMap<_, _> = stream.workers.iter().map(|worker| &worker.name).zip(1..).collect();
    for (name, pid) in &pids {
        add(
            json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": format!("worker {name}") } }),
        );
    }
    // Perfetto takes a thread's id to be unique among all processes.
    let mut tids = IndexMap::new();
    let origin_us = stream.bars.iter().map(|bar| microseconds(bar.start)).min().unwrap_or(0);
    for bar in &stream.bars {
        let (pid, lane) = (pids.get(&bar.worker), bar.lane);
        let fresh = pids.len() + tids.len() + 1;
        let tid = *tids.entry((pid, lane)).or_insert_with(|| {
            let name = json!({ "name": format!("lane {lane}") });
            add(json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": fresh, "args": name }));
            fresh
        });
        add(json!({
            "ph": "X",
            "name": bar.function,
            "cat": bar.state,
            "pid": pid,
            "tid": tid,
            "ts": microseconds(bar.start) - origin_us,
            "dur": microseconds(bar.end).saturating_sub(microseconds(bar.start)),
            "args": { "key": bar.key, "count": bar.count, "failed": bar.failed },
        }));
    }
    let (events, origin) = (events.join(",\n"), json!({ "unix_origin_us": origin_us }));
    format!("{{\"traceEvents\":[\n{events}\n],\"displayTimeUnit\":\"ms\",\"otherData\":{origin}}}\n")
}
