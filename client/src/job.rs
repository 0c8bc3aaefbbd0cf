//! The handle on a job: how it stands, its rows and results, and retrying, cancelling and forgetting it.

use std::{fmt, sync::Arc};

use serde::de::DeserializeOwned;
use whimbrel_protocol::{
    Blob, Digest,
    message::{BLOCK_BYTES, Cause, JobAsk, JobId, JobInfo, JobOp, JobReply, Payload, RowInfo},
};

use crate::{
    Error, TaskFuture,
    raw::{Core, FunctionHandle, Hold},
    value,
};

const PAGE_ROWS: usize = 8192;

/// A named map that the scheduler holds until it is forgotten. See [`crate::Client::job`].
///
/// Its futures, rows and results are those of the items that it was started with, in their order. A
/// handle from [`crate::Client::find_job`] has all that the job had then. Dropping it changes nothing.
#[derive(Clone)]
pub struct Job {
    core: Core,
    id: JobId,
    name: String,
    rows: Arc<[u32]>,
}

/// A row with its bytes. The arguments are empty if they refer to inputs.
#[doc(hidden)]
pub struct LoadedRow {
    pub info: RowInfo,
    bytes: Blob,
    argument_bytes: usize,
}

impl LoadedRow {
    pub fn arguments(&self) -> &[u8] {
        &self.bytes[..self.argument_bytes]
    }

    pub fn value(&self) -> Option<&[u8]> {
        self.info.size_bytes.map(|_| &self.bytes[self.argument_bytes..])
    }
}

impl Job {
    pub(crate) fn new(core: Core, id: JobId, name: String, rows: Arc<[u32]>) -> Self {
        Self { core, id, name, rows }
    }

    #[doc(hidden)]
    pub async fn find(core: Core, name: String) -> Result<Option<Self>, Error> {
        let found = jobs(core.ask_job(JobAsk::Find(name)).await?)?.pop();
        Ok(found.map(|info| Self::new(core, info.id, info.name.clone(), (0..info.rows() as u32).collect())))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// How the whole job stands.
    pub async fn info(&self) -> Result<JobInfo, Error> {
        self.describe(JobAsk::Describe(self.id)).await
    }

    /// Waits until every row has finished, failed or been cancelled.
    pub async fn wait(&self) -> Result<JobInfo, Error> {
        loop {
            let info = self.describe(JobAsk::Wait(self.id)).await?;
            if info.pending + info.running == 0 {
                return Ok(info);
            }
        }
    }

    /// A future for each row, which ends once the row's result is saved.
    ///
    /// The result of a row that finished earlier is put back on a worker for as long as it is held.
    pub fn futures<R>(&self) -> Vec<TaskFuture<R>> {
        self.holds().into_iter().map(|hold| TaskFuture::new(&self.core, hold)).collect()
    }

    #[doc(hidden)]
    pub fn holds(&self) -> Vec<Hold> {
        self.core.doubt_holds();
        self.rows.iter().map(|&row| self.core.attach(self.id.key(&self.name, row))).collect()
    }

    /// How each row stands now.
    pub async fn rows(&self) -> Result<Vec<RowInfo>, Error> {
        Ok(self.load(false).await?.into_iter().map(|row| row.info).collect())
    }

    /// The result of each row that has one now. They come from the scheduler's disk, so no worker is needed.
    pub async fn results<R: DeserializeOwned>(&self) -> Result<Vec<Option<R>>, Error> {
        let decode = |row: LoadedRow| {
            row.value().map(|bytes| value::decode(bytes, || row.info.key.clone())).transpose()
        };
        self.load(true).await?.into_iter().map(decode).collect()
    }

    #[doc(hidden)]
    pub async fn load(&self, payloads: bool) -> Result<Vec<LoadedRow>, Error> {
        let mut loaded = Vec::with_capacity(self.rows.len());
        while loaded.len() < self.rows.len() {
            let rows = self.rows[loaded.len()..].iter().take(PAGE_ROWS).copied().collect();
            match self.core.ask_job(JobAsk::Rows { job: self.id, rows, payloads }).await? {
                JobReply::Rows(page) if !page.is_empty() => {
                    for (info, payload) in page {
                        loaded.push(self.complete(info, payload, payloads).await?);
                    }
                }
                _ => return Err(Error::unexpected_reply()),
            }
        }
        Ok(loaded)
    }

    /// Fetches the blocks that follow a row's first.
    async fn complete(&self, info: RowInfo, payload: Payload, wanted: bool) -> Result<LoadedRow, Error> {
        let Payload { argument_bytes, head: mut bytes } = payload;
        let size_bytes = argument_bytes.saturating_add(info.size_bytes.filter(|_| wanted).unwrap_or(0));
        if (bytes.len() as u64) < size_bytes {
            let mut whole = bytes.to_vec();
            for block in 1..size_bytes.div_ceil(BLOCK_BYTES) {
                match self.core.ask_job(JobAsk::Block { job: self.id, row: info.number, block }).await? {
                    JobReply::Block(block) => whole.extend_from_slice(&block),
                    _ => break,
                }
            }
            bytes = whole.into();
        }
        let is_whole = bytes.len() as u64 == size_bytes;
        is_whole
            .then_some(LoadedRow { info, bytes, argument_bytes: argument_bytes as usize })
            .ok_or_else(Error::unexpected_reply)
    }

    /// Why rows failed: one entry for each cause, the most frequent first.
    pub async fn errors(&self) -> Result<Vec<Cause>, Error> {
        causes(self.core.ask_job(JobAsk::Errors(Some(self.id))).await?)
    }

    /// Runs the failed and cancelled rows again, and keeps the results of the others.
    pub async fn retry(&self) -> Result<JobInfo, Error> {
        self.retry_with(None).await
    }

    #[doc(hidden)]
    pub async fn retry_with(&self, function: Option<(FunctionHandle, Digest)>) -> Result<JobInfo, Error> {
        self.core.retry_job(self.id, function.as_ref())?;
        self.info().await
    }

    /// Cancels the rows that have not ended, stopping those that run. Results are kept.
    pub async fn cancel(&self) -> Result<JobInfo, Error> {
        self.core.change_job(JobOp::Cancel(self.id));
        self.info().await
    }

    /// Cancels the job and deletes its results, which frees its name.
    pub async fn forget(&self) -> Result<(), Error> {
        self.core.change_job(JobOp::Forget(self.id));
        self.core.ask_job(JobAsk::Find(self.name.clone())).await.map(drop)
    }

    async fn describe(&self, ask: JobAsk) -> Result<JobInfo, Error> {
        jobs(self.core.ask_job(ask).await?)?.pop().ok_or_else(Error::unexpected_reply)
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job({:?})", self.name)
    }
}

pub(crate) fn jobs(reply: JobReply) -> Result<Vec<JobInfo>, Error> {
    if let JobReply::Jobs(jobs) = reply { Ok(jobs) } else { Err(Error::unexpected_reply()) }
}

pub(crate) fn causes(reply: JobReply) -> Result<Vec<Cause>, Error> {
    if let JobReply::Causes(causes) = reply { Ok(causes) } else { Err(Error::unexpected_reply()) }
}
