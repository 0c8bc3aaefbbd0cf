//! Sends what changes a job, and asks how that went.

use std::{sync::Arc, time::SystemTime};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use whimbrel_protocol::{
    Blob, Digest, FunctionId, brief,
    message::{JobAsk, JobId, JobName, JobOp, JobReply, NewRow, Op, Options, Reply, Request},
};

use super::{
    Core, FunctionHandle, Hold,
    outbox::{ID_BYTES, OVERHEAD_BYTES},
    shared::cancellation,
    submit::{MAX_PAYLOAD_BYTES, too_large},
};
use crate::{Error, Job};

const MAX_NAME_BYTES: usize = 200;
const MAX_ROWS: usize = 20_000_000;
const OP_ROWS: usize = 2048;
const OP_BYTES: usize = 1 << 20;

/// What a job's rows have in common.
pub struct NewJob {
    pub name: String,
    pub function: FunctionHandle,
    /// The same for the same function in any process, which its digest need not be.
    pub identity: Digest,
    pub options: Arc<Options>,
    pub max_fails: Option<u64>,
}

/// One call of a job's function.
pub struct JobRow {
    /// The same for the same arguments in any process. Equal rows are told apart by their order.
    pub identity: Digest,
    pub text: String,
    pub arguments: Blob,
    pub inputs: SmallVec<[Hold; 2]>,
}

impl JobRow {
    fn size_bytes(&self) -> usize {
        OVERHEAD_BYTES + self.arguments.len() + self.inputs.len() * ID_BYTES + brief::BRIEF_BYTES
    }
}

impl Core {
    /// Sends the rows at once, all or none. The future ends when the scheduler has them safe.
    pub fn start_job(
        &self,
        job: NewJob,
        rows: Vec<JobRow>,
    ) -> impl Future<Output = Result<Job, Error>> + Send + use<> {
        let (core, name) = (self.clone(), job.name.clone());
        let numbered = self.send_job(job, rows).map(|ask| self.ask_job(ask));
        async move {
            let JobReply::Numbered(id, rows) = numbered?.await? else {
                return Err(Error::unexpected_reply());
            };
            Ok(Job::new(core, id, name, rows.into()))
        }
    }

    fn send_job(&self, job: NewJob, mut rows: Vec<JobRow>) -> Result<JobAsk, Error> {
        check(&job, &rows)?;
        let NewJob { name, function, identity, options, max_fails } = job;
        let (shared, job) = (self.shared(), JobName { name, identity });
        for input in rows.iter_mut().flat_map(|row| &mut row.inputs) {
            if !input.belongs_to(self) {
                *input = shared.adopt(input);
            }
        }
        let mut seen = FxHashMap::default();
        let identities = rows.iter().map(|row| {
            let repeat = seen.entry(row.identity).and_modify(|count| *count += 1).or_insert(0);
            row.identity.then(Digest(0, *repeat))
        });
        let identities: Vec<_> = identities.collect();
        let function = defined(&function)?;

        // The rows are only borrowed, because their inputs must not be dropped under the lock.
        let mut state = shared.open().map_err(|refusal| Error::Disconnected(refusal.message.clone()))?;
        if let Some(refusal) = &state.refusing {
            return Err(refusal.clone().into());
        }
        if let Some(ended) = rows.iter().flat_map(|row| &row.inputs).find(|input| !input.is_live()) {
            return Err(ended.failure().unwrap_or_else(|| cancellation(ended)).into());
        }
        let open = JobOp::Open { job: job.clone(), function, max_fails, created: SystemTime::now() };
        state.outbox.push(Op::Job(open.into()), MAX_NAME_BYTES);
        let (mut chunk, mut bytes, mut left) = (Vec::new(), 0, rows.len());
        for (row, &identity) in rows.iter_mut().zip(&identities) {
            (bytes, left) = (bytes + row.size_bytes(), left - 1);
            chunk.push(NewRow {
                identity,
                task: shared.next_hold(),
                text: brief::shorten(&row.text).into(),
                arguments: std::mem::take(&mut row.arguments),
                inputs: row.inputs.iter().map(Hold::id).collect(),
            });
            if chunk.len() == OP_ROWS || bytes >= OP_BYTES || left == 0 {
                let (job, options, rows) = (job.clone(), options.clone(), std::mem::take(&mut chunk));
                let add = JobOp::Add { job, function, options, rows };
                state.outbox.push(Op::Job(add.into()), std::mem::take(&mut bytes));
            }
        }
        shared.send(state);
        Ok(JobAsk::Number(job, identities))
    }

    /// Runs a job's failed rows again, perhaps with another function and its identity.
    pub(crate) fn retry_job(&self, job: JobId, with: Option<&(FunctionHandle, Digest)>) -> Result<(), Error> {
        let with = with.map(|(function, identity)| defined(function).map(|id| (id, *identity)));
        self.change_job(JobOp::Retry(job, with.transpose()?));
        Ok(())
    }

    /// If the client has ended, the request that follows says so.
    pub(crate) fn change_job(&self, op: JobOp) {
        if let Ok(mut state) = self.shared().open() {
            state.outbox.push(Op::Job(op.into()), 0);
            self.shared().send(state);
        }
    }

    /// Sends the request at once, after all that was submitted before it.
    pub fn ask_job(&self, ask: JobAsk) -> impl Future<Output = Result<JobReply, Error>> + Send + use<> {
        let reply = self.request(Request::Job(ask));
        async move {
            if let Reply::Job(reply) = reply.await? { Ok(reply) } else { Err(Error::unexpected_reply()) }
        }
    }

    /// Has the next holds ask the scheduler, since a row may have a newer task than an old hold's.
    pub(crate) fn doubt_holds(&self) {
        if let Ok(mut state) = self.shared().open() {
            state.cancels += 1;
        }
    }
}

fn defined(function: &FunctionHandle) -> Result<FunctionId, Error> {
    Ok(function.0.id.clone()?)
}

fn check(job: &NewJob, rows: &[JobRow]) -> Result<(), Error> {
    let refuse = |reason: String| Err(Error::Refused(reason));
    let name = &job.name;
    if name.trim().is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        let name = brief::shorten(name);
        return refuse(format!(
            "a job's name is one line of 1 to {MAX_NAME_BYTES} bytes, and {name:?} is not"
        ));
    }
    if job.options.actor {
        return refuse("a job's results are saved, so they cannot be actors".into());
    }
    if rows.len() > MAX_ROWS {
        let count = rows.len();
        return refuse(format!(
            "a job takes {MAX_ROWS} rows at once, not {count}\nhint: give each row more work"
        ));
    }
    match rows.iter().map(JobRow::size_bytes).find(|bytes| bytes + OP_BYTES > MAX_PAYLOAD_BYTES) {
        Some(bytes) => Err(too_large("a row of", name, bytes).into()),
        None => Ok(()),
    }
}
