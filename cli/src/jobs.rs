//! `whimbrel jobs`, `errors`, `retry`, `cancel` and `forget`.

use std::{fmt::Write, time::Duration};

use serde_json::{Value, json};
use whimbrel_client::{Cause, JobInfo, RowInfo, RowState};
use whimbrel_protocol::brief::shorten;

use crate::{
    error::Error,
    format::{Format, table},
    target::Target,
};

/// For the subcommands that look at one job, or at all.
#[derive(Debug, clap::Args)]
pub(crate) struct Any {
    /// A job's name
    job: Option<String>,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
}

/// For the subcommands that change a job.
#[derive(Debug, clap::Args)]
pub(crate) struct One {
    /// The job's name
    job: String,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
}

impl Any {
    pub(crate) async fn jobs(self) -> Result<(), Error> {
        let Self { job, target, format } = self;
        if let Some(name) = job {
            let rows = target.with(async |client| Ok(client.find_job(&name).await?.rows().await?)).await?;
            return format.print(&Vec::from_iter(rows.iter().map(row_json)), |_| rows_table(&rows));
        }
        let jobs = target.with(async |client| Ok(client.jobs().await?)).await?;
        format.print(&Vec::from_iter(jobs.iter().map(job_json)), |_| jobs_table(&jobs))
    }

    pub(crate) async fn errors(self) -> Result<(), Error> {
        let causes = self.target.with(async |client| match &self.job {
            Some(name) => Ok(client.find_job(name).await?.errors().await?),
            None => Ok(client.all_errors().await?),
        });
        let causes = causes.await?;
        self.format.print(&Vec::from_iter(causes.iter().map(cause_json)), |_| causes_text(&causes))
    }
}

impl One {
    pub(crate) async fn retry(self) -> Result<(), Error> {
        let retried = self.target.with(async |client| {
            let job = client.find_job(&self.job).await?;
            Ok((job.info().await?, job.retry().await?))
        });
        let (before, after) = retried.await?;
        self.tell("retried", before.failed + before.cancelled, &after)
    }

    pub(crate) async fn cancel(self) -> Result<(), Error> {
        let cancelled = self.target.with(async |client| {
            let job = client.find_job(&self.job).await?;
            Ok((job.info().await?, job.cancel().await?))
        });
        let (before, after) = cancelled.await?;
        self.tell("cancelled", after.cancelled.saturating_sub(before.cancelled), &after)
    }

    pub(crate) async fn forget(self) -> Result<(), Error> {
        let forgotten = self.target.with(async |client| {
            let job = client.find_job(&self.job).await?;
            let before = job.info().await?;
            Ok(job.forget().await.map(|()| before)?)
        });
        let before = forgotten.await?;
        self.tell("forgot", before.rows(), &before)
    }

    fn tell(&self, verb: &str, count: u64, job: &JobInfo) -> Result<(), Error> {
        let text = format!("{verb} {count} of the {} rows of {}", job.rows(), job.name);
        self.format.print(&json!({"affected": count, "job": job_json(job)}), |_| text)
    }
}

fn job_json(job: &JobInfo) -> Value {
    json!({
        "name": job.name, "function": job.function, "state": job.state(), "rows": job.rows(),
        "pending": job.pending, "running": job.running, "finished": job.finished, "failed": job.failed,
        "cancelled": job.cancelled, "max_fails": job.max_fails, "halted": job.halted,
        "created": humantime::format_rfc3339_seconds(job.created).to_string(),
    })
}

fn row_json(row: &RowInfo) -> Value {
    json!({
        "row": row.number, "key": row.key.to_string(), "arguments": row.arguments, "state": row.state,
        "error": row.failure.as_ref().map(|failure| &failure.message),
        "duration_s": row.duration.as_ref().map(Duration::as_secs_f64), "worker": row.worker,
    })
}

fn cause_json(Cause { count, failure, examples }: &Cause) -> Value {
    let examples = examples.iter().map(|it| json!({"key": it.key.to_string(), "arguments": it.arguments}));
    json!({"count": count, "error": failure.message, "examples": Vec::from_iter(examples), "traceback": failure.traceback})
}

fn jobs_table(jobs: &[JobInfo]) -> String {
    if jobs.is_empty() {
        return "There are no jobs.".into();
    }
    let header =
        ["JOB", "FUNCTION", "STATE", "ROWS", "FINISHED", "FAILED", "CANCELLED", "RUNNING", "PENDING"];
    let row = |job: &JobInfo| {
        let counts = [job.rows(), job.finished, job.failed, job.cancelled, job.running, job.pending];
        let [rows, finished, failed, cancelled, running, pending] = counts.map(|count| count.to_string());
        let state = job.state().as_str().into();
        [job.name.clone(), job.function.clone(), state, rows, finished, failed, cancelled, running, pending]
    };
    table(header, jobs.iter().map(row))
}

fn rows_table(rows: &[RowInfo]) -> String {
    let row = |row: &RowInfo| {
        let failure = row.failure.as_ref().filter(|_| row.state == RowState::Failed);
        [
            row.key.to_string(),
            row.arguments.clone(),
            row.state.as_str().into(),
            row.duration.map(|duration| format!("{duration:.1?}")).unwrap_or_default(),
            row.worker.clone().unwrap_or_default(),
            failure.and_then(|failure| failure.message.lines().next()).map(shorten).unwrap_or_default(),
        ]
    };
    table(["KEY", "ARGUMENTS", "STATE", "DURATION", "WORKER", "ERROR"], rows.iter().map(row))
}

/// A table of the causes, and then the examples and traceback of each.
fn causes_text(causes: &[Cause]) -> String {
    if causes.is_empty() {
        return "No task has failed.".into();
    }
    let headline = |cause: &Cause| shorten(cause.failure.message.lines().next().unwrap_or_default());
    let row = |cause: &Cause| {
        let example = cause.examples.first().map(|example| example.arguments.clone());
        [cause.count.to_string(), headline(cause), example.unwrap_or_default()]
    };
    let mut text = table(["COUNT", "ERROR", "EXAMPLE"], causes.iter().map(row));
    for cause in causes {
        let _ = write!(text, "\n\n{} x {}", cause.count, cause.failure.message);
        for example in &cause.examples {
            let _ = write!(text, "\n    with {}  ({})", example.arguments, example.key);
        }
        cause.failure.traceback.lines().for_each(|line| text.extend(["\n    ", line]));
    }
    text
}
