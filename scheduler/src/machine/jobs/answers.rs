//! Jobs, rows and the causes of failures, as clients and the dashboard see them.

use std::time::Duration;

use bytesize::ByteSize;
use whimbrel_protocol::{
    ClientNumber, Digest, Key, RequestId,
    message::{
        BLOCK_BYTES, Cause, Causes, Example, JobAsk, JobId, JobInfo, JobName, JobReply, Payload, RowInfo,
        RowState,
    },
};

use super::{
    Deferred, Machine, Reading,
    table::{Job, Row},
};
use crate::machine::{
    AfterCommit,
    task::{State, Task, TaskIndex},
};

/// A wait is answered this soon in any case, so that one which was given up is not kept.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const REPLY_BYTES: u64 = 8 << 20;

pub(super) struct Asked {
    client: ClientNumber,
    id: RequestId,
    ask: JobAsk,
    since: Duration,
}

enum Answer {
    Now(JobReply),
    FromArchive(Reading),
}

impl Machine {
    /// Every job, oldest first.
    pub fn jobs(&self) -> Vec<JobInfo> {
        self.jobs.all.iter().map(|(id, job)| describe_job(*id, job)).collect()
    }

    /// The newest first.
    pub(in crate::machine) fn latest_jobs(&self, most: usize) -> Vec<JobInfo> {
        self.jobs.all.iter().rev().take(most).map(|(id, job)| describe_job(*id, job)).collect()
    }

    pub(in crate::machine) fn job_named(&self, name: &str) -> Option<JobInfo> {
        self.jobs.by_name.get(name).map(|id| describe_job(*id, &self.jobs.all[id]))
    }

    /// The name of the job whose row the task is.
    pub(in crate::machine) fn job_of(&self, task: TaskIndex) -> Option<&str> {
        Some(&self.jobs.all.get(&self.jobs.pinned.get(&task)?.job)?.head.name)
    }

    pub(in crate::machine) fn row_text(&self, task: TaskIndex) -> Option<&str> {
        let pin = self.jobs.pinned.get(&task)?;
        Some(&self.jobs.all.get(&pin.job)?.row(pin.row)?.0.text)
    }

    /// One page of a job's rows, or of those in one state.
    pub fn job_rows(
        &self,
        name: &str,
        state: Option<RowState>,
        offset: usize,
        limit: usize,
    ) -> Option<Vec<RowInfo>> {
        let id = *self.jobs.by_name.get(name)?;
        let rows = (0..).zip(self.jobs.all[&id].rows.values());
        let page = rows.filter(|(_, row)| state.is_none_or(|state| row.1 == state)).skip(offset).take(limit);
        page.map(|(number, _)| self.describe_row(id, number)).collect()
    }

    /// The row that has this key, with the name of its job.
    pub fn job_row(&self, key: &Key) -> Option<(String, RowInfo)> {
        let (id, number) = self.find_row(key)?;
        Some((self.jobs.all[&id].head.name.clone(), self.describe_row(id, number)?))
    }

    /// Why the rows of a job failed, or for `None` every task that did.
    pub fn causes(&self, job: Option<&str>) -> Vec<Cause> {
        let mut causes = Causes::default();
        let mut add = |task, failure| {
            let row = self.jobs.pinned.get(&task).and_then(|pin| self.jobs.all[&pin.job].row(pin.row));
            causes.add(failure, || match row {
                Some((row, _)) => Example { key: self.key_of(task), arguments: row.text.to_string() },
                None => Example::of(failure, || self.key_of(task)),
            });
        };
        let tasks: &mut dyn Iterator<Item = _> = match job {
            Some(name) => {
                let rows =
                    self.jobs.by_name.get(name).into_iter().flat_map(|id| self.jobs.all[id].rows.values());
                &mut rows
                    .filter(|row| row.1 == RowState::Failed)
                    .filter_map(|(row, _)| self.tasks.find(row.task))
            }
            None => &mut self.tasks.iter().map(|(task, _)| task),
        };
        for task in tasks {
            if let State::Failed(failure) = &self.tasks[task].state {
                add(task, failure);
            }
        }
        causes.finish()
    }

    /// The sentence on a row whose result exists, but is not simply on a worker.
    pub(in crate::machine) fn why_row(&self, key: &Key) -> Option<String> {
        let (job, row) = self.job_row(key)?;
        let state = self.find_by_digest(key.digest()).map(|task| &self.tasks[task].state);
        let Some(size) = row.size_bytes.map(ByteSize) else {
            let sentence =
                format!("{key} has its result, which the scheduler is saving for the job {job:?}.");
            return matches!(state, Some(State::Done(_))).then_some(sentence);
        };
        let saved = format!("{key} has finished, and its result of {size} is saved with the job {job:?}");
        match state {
            None | Some(State::Released) => Some(format!("{saved}.")),
            Some(State::AwaitingData) => Some(format!("{saved}; it waits for a worker to take it.")),
            Some(_) => None,
        }
    }

    fn task_of(&self, row: &Row) -> Option<&Task> {
        self.tasks.find(row.task).filter(|_| row.place.is_none()).map(|task| &self.tasks[task])
    }

    fn describe_row(&self, id: JobId, number: u32) -> Option<RowInfo> {
        let job = self.jobs.all.get(&id)?;
        let (row, state) = job.row(number)?;
        let last = (row.worker.as_deref().map(String::from), row.duration_us.map(Duration::from_micros));
        let (failure, (worker, duration)) = match self.task_of(row).map(|task| &task.state) {
            Some(State::Failed(failure)) => (Some(failure.clone()), last),
            Some(State::Assigned { worker }) => (None, (Some(self.workers[*worker].address()), None)),
            Some(State::Done(_)) | None => (None, last),
            Some(_) => (None, (None, None)),
        };
        Some(RowInfo {
            number,
            key: id.key(&job.head.name, number),
            task: row.task,
            arguments: row.text.to_string(),
            state: *state,
            failure,
            duration,
            worker,
            size_bytes: row.place.map(|place| place.value_bytes),
        })
    }

    pub(in crate::machine) fn on_job_request(&mut self, client: ClientNumber, id: RequestId, ask: JobAsk) {
        self.jobs.asked.push(Asked { client, id, ask, since: self.now });
        if self.recovery.is_none() {
            self.answer_job_requests();
        }
    }

    pub(super) fn answer_job_requests(&mut self) {
        for asked in std::mem::take(&mut self.jobs.asked) {
            if let JobAsk::Wait(job) = asked.ask
                && self.jobs.all.get(&job).is_some_and(|job| !job.has_ended())
                && self.now < asked.since + LONGEST_WAIT
            {
                self.jobs.asked.push(asked);
                continue;
            }
            let Asked { client, id, ask, .. } = asked;
            self.after_commit(AfterCommit::Job(match self.answer_job_ask(ask) {
                Ok(Answer::Now(reply)) => Deferred::Reply(client, id, Ok(reply).into()),
                Ok(Answer::FromArchive(reading)) => Deferred::Read(client, id, reading.into()),
                Err(reason) => Deferred::Reply(client, id, Err(reason).into()),
            }));
        }
    }

    fn answer_job_ask(&self, ask: JobAsk) -> Result<Answer, String> {
        let job = |id| self.jobs.all.get(&id).ok_or("the job was forgotten");
        Ok(Answer::Now(match ask {
            JobAsk::List => JobReply::Jobs(self.jobs()),
            JobAsk::Find(name) => {
                let found = self.jobs.by_name.get(&name).map(|id| describe_job(*id, &self.jobs.all[id]));
                JobReply::Jobs(found.into_iter().collect())
            }
            JobAsk::Describe(id) | JobAsk::Wait(id) => JobReply::Jobs(vec![describe_job(id, job(id)?)]),
            JobAsk::Number(job, rows) => self.number_rows(&job, &rows)?,
            JobAsk::Errors(id) => {
                let name = id.map(job).transpose()?.map(|job| job.head.name.as_str());
                JobReply::Causes(self.causes(name))
            }
            JobAsk::Rows { job: id, rows, payloads } => return self.read_rows(id, job(id)?, &rows, payloads),
            JobAsk::Block { job: id, row, block } => {
                job(id)?;
                let saved = self.saved(id, row).ok_or("the row has no result")?;
                return Ok(Answer::FromArchive(Reading::Block(saved, block)));
            }
        }))
    }

    fn number_rows(&self, named: &JobName, rows: &[Digest]) -> Result<JobReply, String> {
        let name = &named.name;
        if let Some(fault) = &self.journal_fault {
            return Err(fault.clone());
        }
        let Some(id) = self.find_same(named) else {
            let other = self.jobs.by_name.get(name).map(|id| &self.jobs.all[id]);
            let other = other.ok_or_else(|| format!("the job {name:?} was forgotten as it was started"))?;
            return Err(format!(
                "the job {name:?} was started with a different function, and has {} results from it\n\
                 hint: to keep those, retry the job with the new function; to drop them, forget the job; \
                 or give this one another name",
                other.count(RowState::Finished)
            ));
        };
        let known = &self.jobs.all[&id].rows;
        let numbers = rows.iter().map(|row| known.get_index_of(row).map(|number| number as u32));
        let lacking = || format!("the job {name:?} did not get all of its rows\nhint: start it again");
        Ok(JobReply::Numbered(id, numbers.collect::<Option<_>>().ok_or_else(lacking)?))
    }

    fn read_rows(&self, id: JobId, job: &Job, numbers: &[u32], payloads: bool) -> Result<Answer, String> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for &number in numbers {
            let (info, (row, _)) =
                self.describe_row(id, number).zip(job.row(number)).ok_or("there is no such row")?;
            let saved = self.saved(id, number).filter(|_| payloads);
            let task = self.task_of(row).filter(|task| payloads && task.inputs.is_empty());
            let head = task.map(|task| task.arguments.clone()).unwrap_or_default();
            let argument_bytes = saved.map_or(head.len() as u64, |saved| saved.place.argument_bytes);
            let value_bytes = saved.map_or(0, |saved| saved.place.value_bytes.min(BLOCK_BYTES));
            let failure = info.failure.as_ref();
            let failure_bytes =
                failure.map_or(0, |it| it.message.len() + it.traceback.len() + it.exception.len());
            bytes += argument_bytes + value_bytes + (failure_bytes + info.arguments.len()) as u64;
            rows.push((info, Payload { argument_bytes, head }, saved));
            if bytes >= REPLY_BYTES {
                break;
            }
        }
        Ok(match rows.iter().any(|(.., saved)| saved.is_some()) {
            true => Answer::FromArchive(Reading::Rows(rows)),
            false => Answer::Now(JobReply::Rows(
                rows.into_iter().map(|(info, payload, _)| (info, payload)).collect(),
            )),
        })
    }
}

fn describe_job(id: JobId, job: &Job) -> JobInfo {
    let [pending, running, finished, failed, cancelled] = job.counts;
    let head = job.head.clone();
    JobInfo {
        id,
        name: head.name,
        function: head.function,
        created: head.created,
        max_fails: head.max_fails,
        pending,
        running,
        finished,
        failed,
        cancelled,
        busy: Duration::from_micros(job.busy_us),
        halted: head.halted.filter(|_| cancelled > 0),
    }
}
