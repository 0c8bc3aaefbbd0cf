//! `whimbrel status`: the dashboard's first page, as tables.

use std::time::Duration;

use bytesize::ByteSize;
use serde_json::Value;
use whimbrel_protocol::message::{Reply, Request};

use crate::{
    error::Error,
    format::{Format, table},
    target::Target,
};

/// The rest of an error's message is for `whimbrel errors`.
const MESSAGE_CHARACTERS: usize = 70;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
}

impl Args {
    pub(crate) async fn run(self) -> Result<(), Error> {
        // The stream is left out, so it is asked for an empty window.
        let ask = Request::Inspect("overview?since=0&until=0".into());
        let reply = self.target.with(async |client| Ok(client.raw().request(ask).await?)).await?;
        let Reply::Text(json) = reply else {
            return Err(Error::new("the scheduler's reply does not fit the request"));
        };
        let mut overview: serde_json::Map<String, Value> = serde_json::from_str(&json).map_err(Error::new)?;
        overview.retain(|name, _| !matches!(name.as_str(), "stream" | "samples"));
        self.format.print(&Value::Object(overview), describe)
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn brief(value: &Value) -> String {
    let text = text(value);
    let cut = text.char_indices().nth(MESSAGE_CHARACTERS);
    cut.map_or(text.clone(), |(end, _)| format!("{}...", &text[..end]))
}

fn size(bytes: &Value) -> String {
    bytes.as_u64().map_or("-".into(), |bytes| ByteSize(bytes).to_string())
}

fn share(used: &Value, capacity: &Value) -> String {
    if capacity.is_null() { size(used) } else { format!("{} of {}", size(used), size(capacity)) }
}

fn memory(owner: &Value) -> String {
    share(&owner["memory_bytes"], &owner["memory_limit_bytes"])
}

fn time(seconds: &Value) -> String {
    match seconds.as_f64() {
        None => "-".into(),
        Some(seconds @ ..0.001) => format!("{:.0} µs", seconds * 1e6),
        Some(seconds @ ..1.0) => format!("{:.1} ms", seconds * 1000.0),
        Some(seconds @ ..100.0) => format!("{seconds:.1} s"),
        Some(seconds) => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
    }
}

/// One of the overview's lists as a table, unless it is empty.
fn section<const N: usize>(
    overview: &Value,
    list: &str,
    header: [&str; N],
    row: impl Fn(&Value) -> [String; N],
) -> Option<String> {
    let rows = overview[list].as_array().filter(|rows| !rows.is_empty())?;
    let total = overview["totals"][list].as_u64().or(overview["cluster"][list].as_u64()).unwrap_or(0);
    let more = total.saturating_sub(rows.len() as u64);
    Some(
        table(header, rows.iter().map(row))
            + &if more > 0 { format!("\n... and {more} more") } else { String::new() },
    )
}

fn describe(overview: &Value) -> String {
    let (cluster, tasks) = (&overview["cluster"], &overview["tasks"]);
    let counts = ["waiting", "queued", "processing", "memory", "erred"]
        .map(|state| format!("{} {state}", tasks[state]));
    let summary = [
        format!("Scheduler  {}", text(&cluster["address"])),
        format!(
            "Workers    {}, threads {}, memory {}",
            cluster["workers"],
            cluster["nthreads"],
            memory(cluster)
        ),
        format!(
            "Tasks      {}; {} finished and {} failed in all",
            counts.join(", "),
            tasks["finished"],
            tasks["failed"]
        ),
    ];
    let findings = overview["findings"].as_array().into_iter().flatten();
    let findings = findings.map(|one| {
        format!("finding: {}\nhint: {}", text(&one["text"]).replace('\n', " "), text(&one["hint"]))
    });
    let sections = [
        section(
            overview,
            "workers",
            ["WORKER", "STATUS", "RUNNING", "CPU", "MEMORY", "SPILLED", "FINISHED"],
            |worker| {
                [
                    text(&worker["name"]),
                    text(&worker["status"]),
                    format!("{} of {}", worker["running"], worker["nthreads"]),
                    format!("{:.0}%", worker["cpu_percent"].as_f64().unwrap_or(0.0)),
                    memory(worker),
                    share(&worker["spilled_bytes"], &worker["spill_capacity_bytes"]),
                    text(&worker["finished"]),
                ]
            },
        ),
        section(
            overview,
            "functions",
            ["FUNCTION", "DONE", "FAILED", "CANCELLED", "RUNNING", "MEDIAN", "LEFT"],
            |function| {
                [
                    text(&function["function"]),
                    format!("{} of {}", function["done"], function["total"]),
                    text(&function["errors"]),
                    text(&function["cancelled"]),
                    text(&function["running"]),
                    time(&function["median_seconds"]),
                    time(&function["seconds_left"]),
                ]
            },
        ),
        section(overview, "jobs", ["JOB", "STATE", "DONE", "FAILED", "CANCELLED", "LEFT"], |job| {
            let done = format!("{} of {}", job["done"], job["total"]);
            let [name, state, failed, cancelled] =
                ["name", "state", "failed", "cancelled"].map(|field| text(&job[field]));
            [name, state, done, failed, cancelled, time(&job["seconds_left"])]
        }),
        section(overview, "gangs", ["GANG", "STATE", "WHY"], |gang| {
            let [key, state, why] = ["key", "state", "why"].map(|field| text(&gang[field]));
            let why = why.strip_prefix(&key).map_or(why.clone(), |rest| format!("It{rest}"));
            [key, state, why]
        }),
        section(overview, "running", ["RUNNING", "WORKER", "FOR"], |task| {
            [text(&task["key"]), text(&task["worker"]), time(&task["seconds"])]
        }),
        section(overview, "errors", ["ERROR", "COUNT", "FUNCTION", "EXAMPLE ARGUMENTS"], |cause| {
            [
                brief(&cause["message"]),
                text(&cause["count"]),
                text(&cause["function"]),
                brief(&cause["examples"][0]["arguments"]),
            ]
        }),
    ];
    let parts = [summary.join("\n")].into_iter().chain(sections.into_iter().flatten()).chain(findings);
    parts.collect::<Vec<_>>().join("\n\n")
}
