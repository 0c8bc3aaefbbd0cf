//! `/api/v1`. Its shapes are a promise to programs, so they are written out here and not taken from
//! the protocol's types.

use std::collections::BTreeMap;

use axum::{
    Json, Router,
    extract::{Query, State},
    http::StatusCode,
    routing::get,
};
use serde::Deserialize;
use serde_json::{Value, json};
use whimbrel_protocol::message::{TaskInfo, TaskStatus, WorkerInfo};

use crate::{driver::Inbox, machine::Machine};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 10_000;

type Answer = Result<Json<Value>, (StatusCode, String)>;

#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    offset: usize,
    limit: Option<usize>,
    state: Option<TaskStatus>,
}

pub(super) fn routes(inbox: Inbox) -> Router {
    Router::new()
        .route("/workers", get(workers))
        .route("/tasks", get(tasks))
        .route("/progress", get(progress))
        .with_state(inbox)
}

async fn inspect<T: Send + 'static>(
    inbox: Inbox,
    read: impl FnOnce(&Machine) -> T + Send + 'static,
) -> Result<T, (StatusCode, String)> {
    inbox.inspect(read).await.ok_or((StatusCode::SERVICE_UNAVAILABLE, "the scheduler is closing\n".into()))
}

async fn workers(State(inbox): State<Inbox>) -> Answer {
    let workers = inspect(inbox, Machine::describe_workers).await?;
    Ok(Json(
        json!({ "total": workers.len(), "workers": workers.into_iter().map(worker).collect::<Vec<_>>() }),
    ))
}

async fn tasks(State(inbox): State<Inbox>, Query(page): Query<Page>) -> Answer {
    let limit = page.limit.unwrap_or(DEFAULT_LIMIT);
    if limit > MAX_LIMIT {
        return Err((StatusCode::BAD_REQUEST, format!("limit is {limit}, and may be at most {MAX_LIMIT}\n")));
    }
    let read = move |machine: &Machine| {
        (machine.count_tasks(page.state), machine.describe_tasks(page.state, page.offset, limit))
    };
    let (total, tasks) = inspect(inbox, read).await?;
    Ok(Json(
        json!({ "total": total, "offset": page.offset, "tasks": tasks.into_iter().map(task).collect::<Vec<_>>() }),
    ))
}

async fn progress(State(inbox): State<Inbox>) -> Answer {
    Ok(Json(json!({ "functions": inspect(inbox, Machine::progress).await? })))
}

fn worker(
    WorkerInfo { spec, status, usage, attempts, replicas, finished, silent_for, .. }: WorkerInfo,
) -> Value {
    json!({
        "name": spec.name,
        "address": spec.contact.address.to_string(),
        "host": spec.hostname,
        "pid": spec.pid,
        "status": status,
        "nthreads": spec.slots,
        "resources": spec.resources.into_iter().collect::<BTreeMap<_, _>>(),
        "cpu_percent": usage.cpu_percent,
        "memory_limit_bytes": spec.memory_limit_bytes,
        "stored_bytes": usage.stored_bytes,
        "executor_bytes": usage.executor_bytes,
        "spilled_bytes": usage.spilled_bytes,
        "processing": attempts,
        "results": replicas,
        "finished": finished,
        "silent_seconds": silent_for.as_secs_f64(),
    })
}

fn task(task: TaskInfo) -> Value {
    json!({
        "key": task.key.to_string(),
        "function": task.function,
        "state": task.status,
        "workers": task.workers,
        "size_bytes": task.size_bytes,
        "inputs": task.inputs.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "error": task.error,
    })
}
