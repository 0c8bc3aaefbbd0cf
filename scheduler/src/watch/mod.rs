//! Answers about the cluster as JSON, for the dashboard, for clients and for reports.
//!
//! It all runs on a thread of its own. The machine is asked only for bounded snapshots, so that
//! neither digesting nor rendering holds up a task.

mod cluster;
mod code;
mod query;
pub(crate) mod report;
mod stream;
mod tasks;
pub(crate) mod thread;
mod trace;

use std::time::{Duration, Instant, SystemTime};

use axum::http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard};
use whimbrel_protocol::Secret;

pub(crate) use self::query::{Params, Refusal};
use crate::{
    driver::Inbox,
    history::History,
    inspect::Inspector,
    machine::{Machine, observe::Survey},
};

const NOTICEABLE: Duration = Duration::from_micros(200);

pub(crate) type Answer = Result<Value, Refusal>;

pub(crate) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub(crate) struct Watch {
    inbox: Inbox,
    inspector: Inspector,
    history: Mutex<History>,
    address: String,
    started: Duration,
}

/// The present, and all that led up to it.
pub(crate) struct View<'a> {
    pub history: MutexGuard<'a, History>,
    pub survey: Survey,
}

impl Watch {
    pub(crate) fn new(inbox: Inbox, secret: Secret, address: String) -> Self {
        let inspector = Inspector::new(inbox.clone(), secret);
        Self { inbox, inspector, history: Mutex::default(), address, started: unix_time() }
    }

    async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Machine) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let timed = |machine: &mut Machine| {
            let began = Instant::now();
            (question(machine), began.elapsed())
        };
        let (answer, held) =
            self.inbox.act(timed).await.ok_or_else(|| Refusal::unavailable("the scheduler is closing"))?;
        if held >= NOTICEABLE {
            tracing::debug!(held_us = held.as_micros(), "a question held the scheduler");
        }
        Ok(answer)
    }

    /// Takes in what the machine has seen, and says how much that was.
    async fn digest(&self) -> Result<usize, Refusal> {
        let mut history = self.history.lock().await;
        let sightings = self.ask(|machine| machine.take_sightings(unix_time())).await?;
        let count = sightings.count();
        history.digest(sightings);
        Ok(count)
    }

    pub(crate) async fn view(&self) -> Result<View<'_>, Refusal> {
        let mut history = self.history.lock().await;
        let (sightings, survey) =
            self.ask(|machine| (machine.take_sightings(unix_time()), machine.survey())).await?;
        history.digest(sightings);
        history.note(&survey);
        Ok(View { history, survey })
    }

    /// A path of `/api/v1`.
    pub(crate) async fn get(&self, path: &str, params: &Params) -> Answer {
        match path {
            "overview" => self.overview(params, None).await,
            "stream" => Ok(json!(self.view().await?.stream(&params.window()?))),
            "workers" => params.page("workers", self.view().await?.workers()),
            "worker" => self.worker(params.name()?).await,
            "worker/log" => self.worker_log(params.name()?).await,
            "tasks" => self.tasks(params).await,
            "task" => self.task(params.key()?).await,
            "logs" => self.logs(params.key()?).await,
            "stack" => self.stack(params.key()?).await,
            "profile" => self.profile(params).await,
            "progress" => params.page("functions", self.view().await?.functions(0)),
            "jobs" => params.page("jobs", self.view().await?.jobs()),
            "job" => self.job(params.name()?).await,
            "gangs" => params.page("gangs", self.gangs().await?.into_iter()),
            "errors" => params.page("errors", self.errors(params.job.as_deref(), 0).await?),
            "findings" => params.page("findings", self.view().await?.findings(None).into_iter()),
            "transfers" => params.page("transfers", self.view().await?.transfers(0)),
            "graph" => self.graph(0).await,
            _ => Err(Refusal::unknown(format!("there is no path {path:?} to get"))),
        }
    }

    /// An action of `/api/v1`.
    pub(crate) async fn post(&self, path: &str, params: &Params) -> Answer {
        let changed = match path {
            "task/retry" | "task/cancel" => {
                let id = self.find(params.key()?).await?.id;
                let action = if path == "task/retry" { Machine::retry_task } else { Machine::cancel_task };
                self.ask(move |machine| action(machine, id)).await?
            }
            "job/retry" | "job/cancel" => {
                let (name, is_retry) = (params.name()?.to_owned(), path == "job/retry");
                let unknown = Refusal::unknown(format!("there is no job {name:?}"));
                self.ask(move |machine| machine.act_on_job(&name, is_retry)).await?.ok_or(unknown)?
            }
            _ => return Err(Refusal::unknown(format!("there is no action {path:?}"))),
        };
        Ok(json!({ "tasks": changed.map_err(Refusal::conflict)? }))
    }

    /// A path and its query from a client, which also has some paths that are no part of the API.
    async fn inspect(&self, target: &str) -> Result<String, Refusal> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let params = Params::parse(query)?;
        let answer = match path {
            "mark" => self.view().await?.mark(),
            "attempts" => self.view().await?.attempts(&params)?,
            "story" => match self.task(params.key()?).await {
                Err(Refusal(StatusCode::NOT_FOUND, _)) => json!([]),
                task => task?["history"].take(),
            },
            "report" => {
                let mut answers = self.record(params.window()?.since_us).await?;
                answers.insert("profile".into(), self.profile(&params).await?);
                return Ok(report::page(&answers));
            }
            "perfetto" => return Ok(report::perfetto(&self.view().await?.stream(&params.window()?.whole()))),
            _ => self.get(path, &params).await?,
        };
        Ok(answer.to_string())
    }
}
