//! `whimbrel why`: what a task waits for, or how it ended.

use serde_json::json;
use whimbrel_client::{Client, Job, Key, RowState};
use whimbrel_protocol::message::{Reply, Request, Selection};

use crate::{error::Error, format::Format, target::Target};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The task's key, as the dashboard and "whimbrel jobs JOB" show it, or a job's name
    key: String,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
}

impl Args {
    pub(crate) async fn run(self) -> Result<(), Error> {
        let answer = self.target.with(async |client| {
            // A key that is no text, such as a tuple, is typed as it is shown.
            let keys = vec![Key::Text(self.key.as_str().into()), Key::Literal(self.key.as_str().into())];
            let key = match client.raw().request(Request::Tasks(Selection::Keys(keys.clone()))).await? {
                Reply::Tasks(mut found) if !found.is_empty() => found.swap_remove(0).key,
                _ => match Job::find(client.raw().clone(), self.key.clone()).await? {
                    Some(job) => return why_job(client, &job).await,
                    None => keys[0].clone(),
                },
            };
            Ok(client.raw().why(key).await?)
        });
        let why = answer.await?;
        self.format.print(&json!({"key": self.key, "why": why}), |_| why.clone())
    }
}

/// How many of its rows have finished, and why one of the others has not.
async fn why_job(client: &Client, job: &Job) -> Result<String, Error> {
    use RowState::{Cancelled, Failed, Pending, Running};
    let rows = job.rows().await?;
    let finished = rows.iter().filter(|row| row.state == RowState::Finished).count();
    let standing =
        format!("{finished} of the {} rows of the job {:?} have finished.", rows.len(), job.name());
    let first = |state| rows.iter().find(|row| row.state == state);
    match [Running, Pending, Failed, Cancelled].into_iter().find_map(first) {
        Some(row) => Ok(format!("{standing}\n{}", client.raw().why(row.key.clone()).await?)),
        None => Ok(standing),
    }
}
