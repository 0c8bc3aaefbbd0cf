//! Lists of tasks, and all that is known of one.

use serde_json::{Value, json};
use whimbrel_protocol::{Key, KeySpec};

use super::{Answer, Params, Refusal, Watch};
use crate::{
    history::{Bar, BarState, Story, seconds},
    machine::{
        Machine,
        observe::{CauseCount, Scan, TaskFilter, TaskLabel},
    },
};

impl Watch {
    pub(super) async fn tasks(&self, params: &Params) -> Answer {
        let Params { state, function, worker, job, search, offset, .. } = params;
        let mut total = None;
        if worker.is_none() && job.is_none() && search.is_none() {
            let survey = self.view().await?.survey;
            let named = |name: &str| {
                survey.functions.iter().find(|one| *one.name == *name).map_or([0; 6], |one| one.counts)
            };
            let counts = function.as_deref().map_or(survey.counts, named);
            total = Some(state.map_or(counts.iter().sum(), |state| counts[state as usize]));
        }
        let (function, worker, job, search) = (function.clone(), worker.clone(), job.clone(), search.clone());
        let mut scan =
            Scan::new(TaskFilter { state: *state, function, worker, job, search }, *offset, params.limit()?);
        // Once all that were counted have been seen, the rest of the walk would find nothing.
        while !scan.done && total.is_none_or(|total| ((offset - scan.skip + scan.rows.len()) as u64) < total)
        {
            let step = move |machine: &mut Machine| {
                machine.scan(&mut scan);
                scan
            };
            scan = self.ask(step).await?;
        }
        Ok(json!({ "total": total, "offset": offset, "more": scan.more, "tasks": scan.rows }))
    }

    /// The task of that key, or else the last that had it.
    pub(super) async fn find(&self, key: &str) -> Result<TaskLabel, Refusal> {
        let text = key.to_owned();
        if let Some(task) = self.ask(move |machine| machine.task_shown_as(&text)).await? {
            return Ok(task);
        }
        let view = self.view().await?;
        let remembered = view.history.task_shown_as(key, view.survey.cluster);
        let key_of_row = Key::from(key);
        let saved = self.ask(move |machine| machine.job_row(&key_of_row)).await?.map(|(job, row)| {
            let function =
                view.survey.jobs.iter().find(|known| known.name == job).map_or(&job, |job| &job.function);
            TaskLabel { id: row.task, key: KeySpec::Given(row.key), function: function.as_str().into() }
        });
        let found = saved.or(remembered);
        found.ok_or_else(|| {
            Refusal::unknown(format!("{key} is not known: it was never submitted, or was let go long ago"))
        })
    }

    pub(super) async fn task(&self, key: &str) -> Answer {
        Ok(self.describe(vec![self.find(key).await?]).await?.remove(0))
    }

    /// One answer for each of the tasks.
    pub(super) async fn describe(&self, tasks: Vec<TaskLabel>) -> Result<Vec<Value>, Refusal> {
        let mut details = Vec::new();
        for task in tasks.iter().cloned() {
            let look = move |machine: &mut Machine| {
                let key = task.key(machine.cluster());
                let row = machine.job_row(&key).map(|(job, row)| [job, machine.why(&key), row.arguments]);
                (machine.task_detail(task.id), row)
            };
            details.push(self.ask(look).await?);
        }
        let causes = self.ask(|machine| machine.counted_causes()).await?;
        let view = self.view().await?;
        let stories = view.history.stories(tasks.iter().map(|task| task.id));
        let describe = |(task, (detail, row)): (&TaskLabel, (Option<_>, Option<[String; 3]>))| {
            let story = &stories[&task.id];
            let key = task.key(view.survey.cluster).to_string();
            let mut answer =
                detail.map_or_else(|| forgotten(task, &key, story, &causes), |detail| json!(detail));
            answer["arguments"] = Value::Null;
            if let Some([job, why, arguments]) = row {
                (answer["job"], answer["why"], answer["arguments"]) =
                    (job.into(), why.into(), arguments.into());
            }
            answer["attempts"] = story.attempts.iter().map(attempt).collect();
            answer["history"] = json!(story.events);
            answer
        };
        Ok(tasks.iter().zip(details).map(describe).collect())
    }
}

fn attempt(bar: &Bar) -> Value {
    json!({
        "worker": bar.worker.name,
        "start": seconds(bar.start_us),
        "end": (bar.state != BarState::Running).then(|| seconds(bar.end_us)),
        "state": bar.state,
        "error": bar.error,
    })
}

fn forgotten(task: &TaskLabel, key: &str, story: &Story, causes: &[CauseCount]) -> Value {
    let last = story.attempts.last();
    let error = last.and_then(|bar| bar.error.as_ref());
    let mut examples = causes.iter().flat_map(|cause| &cause.examples);
    let example = examples.find(|(example, _)| example.id == task.id && error.is_some());
    let bare =
        |error| json!({ "kind": null, "message": error, "traceback": "", "arguments": null, "origin": key });
    let standing = match last.map(|bar| (bar, bar.state, error)) {
        _ if story.events.iter().any(|event| event.event == "cancelled") => "was cancelled".into(),
        Some((bar, BarState::Running, _)) => {
            format!("still runs on worker {}, though nothing needs it", bar.worker.name)
        }
        Some((_, BarState::Finished, _)) => "has finished, and the scheduler has let it go".into(),
        Some((.., Some(error))) => format!("failed, and the scheduler has let it go: {error}"),
        _ => "was let go before it had a result".into(),
    };
    json!({
        "key": key,
        "function": task.function,
        "state": "forgotten",
        "workers": [],
        "size_bytes": last.filter(|bar| bar.state == BarState::Finished).map(|bar| bar.size_bytes),
        "inputs": [],
        "input_count": 0,
        "error": error,
        "job": null,
        "running_seconds": null,
        "why": format!("{key} {standing}."),
        "failure": example.map(|(example, _)| json!(example.failure)).or(error.map(bare)),
        "input_tasks": [],
        "consumer_tasks": [],
        "consumer_count": 0,
        "can_retry": false,
        "can_cancel": false,
    })
}
