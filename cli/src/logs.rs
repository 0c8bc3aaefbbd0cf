//! `whimbrel logs`: what a job's rows, or one task, have written.

use std::{
    collections::HashMap,
    io::{self, Write},
    time::Duration,
};

use serde_json::{Value, json};
use whimbrel_client::{AttemptLog, Client, Job, Key, LogPart, Piece, RowInfo, Stream};
use whimbrel_protocol::{
    Attempt,
    message::{LogSubject, Reply, Request, Selection, TaskInfo, TaskStatus},
};

use crate::{error::Error, format::Format, target::Target};

const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A job's name
    #[arg(required_unless_present = "task")]
    job: Option<String>,
    /// Only this one: a row's item, key or number, or with no job any task's key
    #[arg(long, allow_hyphen_values = true)]
    task: Option<String>,
    /// Go on until the job or task has ended. With --json, print one object a line
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
}

impl Args {
    pub(crate) async fn run(self) -> Result<(), Error> {
        self.target.with(async |client| self.show(client).await).await
    }

    async fn show(&self, client: &Client) -> Result<(), Error> {
        let (job, rows) = match &self.job {
            Some(name) => {
                let job = client.find_job(name).await?;
                let rows = job.rows().await?;
                (Some(job), rows)
            }
            None => (None, Vec::new()),
        };
        let subject = match (&job, self.task.as_deref().unwrap_or_default()) {
            (Some(job), _) if self.task.is_none() => LogSubject::Job(job.info().await?.id),
            (Some(job), task) => LogSubject::Task(find_row(job, &rows, task)?),
            (None, task) => LogSubject::Task(find_task(client, task).await?),
        };
        let output = self.follow.then(|| client.output());
        let logs = client.raw().logs(subject.clone(), self.follow).await?;
        let mut view = View {
            rows: rows.into_iter().map(|row| (row.key.clone(), row)).collect(),
            is_one_task: self.task.is_some(),
            attempts: HashMap::new(),
            last: None,
            is_in_line: false,
        };
        let Some(output) = output else { return view.show_all(&logs.attempts, self.format) };
        output.skip(&logs.covered);
        logs.attempts.iter().try_for_each(|log| view.show(log, self.format))?;
        let mut ending = std::pin::pin!(until_ended(client, job.as_ref(), &subject));
        loop {
            let ended = tokio::select! {
                ended = &mut ending => Some(ended),
                true = output.arrival() => None,
            };
            while let Some(piece) = output.try_next() {
                as_logs(&piece, &subject).try_for_each(|log| view.show(&log, self.format))?;
            }
            if let Some(ended) = ended {
                return ended;
            }
        }
    }
}

fn find_row(job: &Job, rows: &[RowInfo], task: &str) -> Result<Key, Error> {
    // Python shows a text in quotes.
    let (quoted, key) = (format!("'{task}'"), Key::Text(task.into()));
    let named: Vec<_> = rows
        .iter()
        .filter(|row| row.arguments == task || row.arguments == quoted || row.key == key)
        .collect();
    let hint = || format!("\"whimbrel jobs {}\" lists the items and keys of its rows", job.name());
    match (&named[..], task.parse().ok().and_then(|number: usize| rows.get(number))) {
        ([row], _) => Ok(row.key.clone()),
        // Where items are numbers, one that is none of them is a mistake and no row's number.
        ([], Some(row)) if row.arguments.parse::<i64>().is_err() => Ok(row.key.clone()),
        ([], _) => Err(Error::hinted(format!("{} has no row {task:?}", job.name()), hint())),
        _ => {
            Err(Error::hinted(format!("{} rows have the item {task:?}, so give a key", named.len()), hint()))
        }
    }
}

/// A key that is no text, such as a tuple, is typed as it is shown.
async fn find_task(client: &Client, task: &str) -> Result<Key, Error> {
    for key in [Key::Text(task.into()), Key::Literal(task.into())] {
        let has_logs = !client.raw().logs(LogSubject::Task(key.clone()), false).await?.attempts.is_empty();
        if has_logs || describe(client, &key).await?.is_some() {
            return Ok(key);
        }
    }
    Err(Error::hinted(
        format!("there is no task or log with the key {task:?}"),
        "for a job's row, name the job too",
    ))
}

async fn describe(client: &Client, key: &Key) -> Result<Option<TaskInfo>, Error> {
    match client.raw().request(Request::Tasks(Selection::Keys(vec![key.clone()]))).await? {
        Reply::Tasks(mut found) => Ok(found.pop()),
        _ => Ok(None),
    }
}

async fn until_ended(client: &Client, job: Option<&Job>, subject: &LogSubject) -> Result<(), Error> {
    use TaskStatus::{Processing, Queued, Waiting};
    match (subject, job) {
        (LogSubject::Task(key), _) => {
            while describe(client, key)
                .await?
                .is_some_and(|task| matches!(task.status, Waiting | Queued | Processing))
            {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        }
        (_, Some(job)) => drop(job.wait().await?),
        _ => {}
    }
    Ok(())
}

fn as_logs(piece: &Piece, subject: &LogSubject) -> impl Iterator<Item = AttemptLog> {
    let writers =
        piece.writers.iter().filter(|writer| piece.stream != Stream::Event && subject.covers(&writer.key));
    writers.map(|writer| AttemptLog {
        key: writer.key.clone(),
        task: writer.task,
        attempt: writer.attempt,
        worker: String::new(),
        parts: vec![LogPart { stream: piece.stream, bytes: piece.bytes.clone() }],
    })
}

struct View {
    rows: HashMap<Key, RowInfo>,
    is_one_task: bool,
    /// Of each task, those that have written.
    attempts: HashMap<Key, Vec<Attempt>>,
    last: Option<(Key, usize)>,
    is_in_line: bool,
}

impl View {
    fn show_all(&mut self, logs: &[AttemptLog], format: Format) -> Result<(), Error> {
        match format.json {
            true => format.print(&Vec::from_iter(logs.iter().map(|log| self.json(log))), |_| String::new()),
            false => logs.iter().try_for_each(|log| self.show(log, format)),
        }
    }

    /// Counts from 1.
    fn number(&mut self, log: &AttemptLog) -> usize {
        let attempts = self.attempts.entry(log.key.clone()).or_default();
        attempts.iter().position(|attempt| *attempt == log.attempt).unwrap_or_else(|| {
            attempts.push(log.attempt);
            attempts.len() - 1
        }) + 1
    }

    fn json(&mut self, log: &AttemptLog) -> Value {
        let without = |stream| {
            let parts = log.parts.iter().filter(|part| part.stream != stream).cloned().collect();
            AttemptLog { parts, ..log.clone() }.text()
        };
        let (attempt, row) = (self.number(log), self.rows.get(&log.key));
        json!({
            "key": log.key.to_string(), "row": row.map(|row| row.number), "arguments": row.map(|row| &row.arguments),
            "attempt": attempt, "worker": Some(&log.worker).filter(|worker| !worker.is_empty()),
            "stdout": without(Stream::Stderr), "stderr": without(Stream::Stdout),
        })
    }

    /// Under a heading wherever the writer changes, as `tail` has it for files.
    fn show(&mut self, log: &AttemptLog, format: Format) -> Result<(), Error> {
        if format.json {
            return format.print(&self.json(log), |_| String::new());
        }
        let (mut out, number) = (io::stdout().lock(), self.number(log));
        let writer = Some((log.key.clone(), number));
        if std::mem::replace(&mut self.last, writer.clone()) != writer && !(self.is_one_task && number == 1) {
            let row = self.rows.get(&log.key).map(|row| &row.arguments).filter(|item| !item.is_empty());
            let name = row.cloned().unwrap_or_else(|| log.key.to_string()).replace(char::is_control, " ");
            let attempt = if number > 1 { format!(" (attempt {number})") } else { String::new() };
            writeln!(out, "{}==> {name}{attempt} <==", if self.is_in_line { "\n" } else { "" })?;
        }
        for part in &log.parts {
            out.write_all(&part.bytes)?;
            self.is_in_line = !part.bytes.ends_with(b"\n");
        }
        Ok(out.flush()?)
    }
}
