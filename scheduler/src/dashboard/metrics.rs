//! `/metrics`, in Prometheus's text format.

use std::fmt::Write;

use whimbrel_protocol::message::TaskStatus::{Erred, Memory, Processing, Queued, Released, Waiting};

use crate::{history::seconds, machine::observe::WorkerSurvey, watch::View};

/// Each sample is its labels and its value. A name that ends in `_total` is a counter's.
fn family<'a, const N: usize>(
    out: &mut String,
    (name, help): (&str, &str),
    labels: [&str; N],
    samples: impl IntoIterator<Item = ([&'a str; N], f64)>,
) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let _ = writeln!(out, "# HELP whimbrel_{name} {help}\n# TYPE whimbrel_{name} {kind}");
    for (values, value) in samples {
        let escape = |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        let pairs: Vec<_> =
            labels.iter().zip(values).map(|(label, text)| format!("{label}=\"{}\"", escape(text))).collect();
        let labels = if N == 0 { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        let _ = writeln!(out, "whimbrel_{name}{labels} {value}");
    }
}

pub(super) fn text(View { history, survey }: &View) -> String {
    let out = &mut String::new();
    let mut one = |name, help, value: u64| family(out, (name, help), [], [([], value as f64)]);
    one("workers", "Workers in the cluster.", survey.workers.len() as u64);
    one("clients", "Clients of the cluster.", survey.clients as u64);
    one("tasks_running", "Tasks that have been running for 20 ms or more.", history.running().count() as u64);
    one("tasks_finished_total", "Attempts that gave a result.", survey.finished);
    one("tasks_failed_total", "Tasks that failed for a reason of their own.", survey.failed);
    one("transfers_total", "Results copied to a worker from another.", history.transfer_count);
    one(
        "transferred_bytes_total",
        "The size of the results copied between workers.",
        history.transferred_bytes,
    );

    let states = [Released, Waiting, Queued, Processing, Memory, Erred];
    let counts = states.map(|state| ([state.as_str()], survey.counts[state as usize] as f64));
    family(out, ("tasks", "Tasks that the scheduler knows."), ["state"], counts);

    let functions = || survey.functions.iter().map(|function| ([&*function.name], function));
    let finished = functions().map(|(name, function)| (name, function.finished as f64));
    family(out, ("function_finished_total", "Attempts that gave a result."), ["function"], finished);
    let failed = functions().map(|(name, function)| (name, function.failed as f64));
    family(
        out,
        ("function_failed_total", "Tasks that failed for a reason of their own."),
        ["function"],
        failed,
    );
    let compute =
        functions().map(|(name, function)| (name, seconds(history.functions[&function.name].compute_us)));
    family(
        out,
        ("function_compute_seconds_total", "The time that ended attempts took."),
        ["function"],
        compute,
    );

    let rows = survey.jobs.iter().flat_map(|job| {
        let pending = job.pending + job.running;
        let counts = [
            ("pending", pending),
            ("done", job.finished),
            ("failed", job.failed),
            ("cancelled", job.cancelled),
        ];
        counts.map(|(state, count)| ([&*job.name, state], count as f64))
    });
    // Prometheus keeps the label "job" for itself.
    family(out, ("job_rows", "The rows of each job."), ["name", "state"], rows);

    let mut by_worker = |name, help, value: fn(&WorkerSurvey) -> Option<f64>| {
        let samples = survey.workers.iter().filter_map(|worker| Some(([&*worker.name], value(worker)?)));
        family(out, (name, help), ["worker"], samples);
    };
    by_worker("worker_threads", "How many tasks it runs at once.", |one| Some(one.slots.into()));
    by_worker("worker_cpu_cores", "The cores that it keeps busy.", |one| {
        Some(f64::from(one.usage.cpu_percent) / 100.0)
    });
    by_worker("worker_memory_limit_bytes", "Its memory limit.", |one| Some(one.memory_limit_bytes? as f64));
    by_worker("worker_stored_bytes", "Its results in memory.", |one| Some(one.usage.stored_bytes as f64));
    by_worker("worker_executor_bytes", "Its executors' own memory.", |one| {
        Some(one.usage.executor_bytes as f64)
    });
    by_worker("worker_spilled_bytes", "Its results on disk.", |one| Some(one.usage.spilled_bytes as f64));
    by_worker("worker_spill_capacity_bytes", "How much it could keep on disk.", |one| {
        (one.usage.spill_capacity_bytes > 0).then_some(one.usage.spill_capacity_bytes as f64)
    });
    by_worker("worker_spill_written_bytes_total", "All that it has spilled.", |one| {
        Some(one.usage.total_spilled_bytes as f64)
    });
    by_worker("worker_tasks", "The tasks that it was given and has not ended.", |one| {
        Some(one.attempts as f64)
    });
    by_worker("worker_silent_seconds", "The time since it was last heard.", |one| {
        Some(one.silent_for.as_secs_f64())
    });
    std::mem::take(out)
}
