//! The archive: the results of jobs' rows, on disk. It carries out the machine's [`Order`]s, each on
//! a task of its own, and holds no more of a result than a block unless it goes back to a worker.

mod file;
mod folder;
mod linux;

use std::{io, path::PathBuf, sync::Arc};

use whimbrel_protocol::{
    Blob, Dialer, Error, Fetch, Lease, Mapping, TaskId,
    message::{Body, Contact, Failure, FailureKind, Fetched, JobId, JobReply, Payload, RowState},
};

use self::{file::JobFile, folder::Folder};
use crate::{
    links::Links,
    machine::{Event, Machine, Order, Place, Reading, Report, Saved, Saving, Unsaved},
};

#[derive(Clone)]
pub(crate) struct Archive {
    folder: Arc<Folder>,
    dialer: Dialer,
    links: Links,
}

/// Why a value was not written.
enum Fault {
    Link,
    Disk(io::Error),
}

impl From<Error> for Fault {
    fn from(_: Error) -> Self {
        Self::Link
    }
}

impl Archive {
    pub(crate) fn new(state_dir: Option<PathBuf>, machine: &Machine, dialer: Dialer, links: Links) -> Self {
        let jobs: Vec<_> = machine.jobs().iter().map(|job| job.id).collect();
        Self {
            folder: Folder::open(state_dir.map(|folder| folder.join("jobs")), &jobs).into(),
            dialer,
            links,
        }
    }

    pub(crate) fn carry_out(&self, order: Order) {
        let this = self.clone();
        self.links.spawn(async move {
            let report = match order {
                Order::Save { job, source, rows } => this.save(job, source, rows).await,
                Order::Restore(worker, rows) => this.restore(worker, rows).await,
                Order::Read(client, id, reading) => {
                    Report::Read(client, id, this.blocking(|folder| read(folder, reading)).await)
                }
                Order::Delete(job) => return this.blocking(move |folder| folder.delete(job)).await,
            };
            this.links.inbox().send(Event::Archive(report)).await;
        });
    }

    async fn blocking<T: Send + 'static>(&self, work: impl FnOnce(&Folder) -> T + Send + 'static) -> T {
        let folder = self.folder.clone();
        match tokio::task::spawn_blocking(move || work(&folder)).await {
            Ok(outcome) => outcome,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is ending.
            Err(_) => std::future::pending().await,
        }
    }

    async fn save(&self, job: JobId, source: Option<Contact>, mut rows: Vec<Unsaved>) -> Report {
        let mut outcomes: Vec<_> = rows.iter().map(|row| (row.ticket, Saving::Missed)).collect();
        let save = async {
            let file = self.blocking(move |folder| folder.file(job)).await?;
            if let Some(source) = &source {
                let fetch = self.fetch(&file, job, source, &mut rows, &mut outcomes);
                // The machine orders again whatever did not come.
                self.links.until_stopped(fetch).await;
            }
            let append = move |folder: &Folder| {
                let at_hand =
                    rows.iter().enumerate().filter_map(|(at, row)| Some((at, row, row.value.as_ref()?)));
                let places =
                    file.append(at_hand.clone().map(|(_, row, value)| (row.row, &*row.arguments, &**value)))?;
                folder.is_lasting().then(|| file.sync()).transpose()?;
                io::Result::Ok(at_hand.map(|(at, ..)| at).zip(places).collect::<Vec<_>>())
            };
            self.blocking(append).await
        };
        match save.await {
            Ok(places) => places.into_iter().for_each(|(at, place)| outcomes[at].1 = Saving::Durable(place)),
            Err(error) => {
                let failure = self.unwritable(job, &error);
                outcomes.iter_mut().for_each(|(_, outcome)| *outcome = Saving::Failed(failure.clone()));
            }
        }
        Report::Saved { job, source: source.map(|source| source.id), rows: outcomes }
    }

    fn unwritable(&self, job: JobId, error: &io::Error) -> Arc<Failure> {
        let message = format!(
            "the scheduler cannot save the row's result in {}: {error}\n\
             hint: make room there, and retry the job",
            self.folder.name_of(job)
        );
        Failure::shared(FailureKind::DiskFull, message)
    }

    /// Gives rows their small values, and writes large ones as they arrive.
    async fn fetch<T>(
        &self,
        file: &Arc<JobFile>,
        job: JobId,
        source: &Contact,
        rows: &mut [Unsaved],
        outcomes: &mut [(T, Saving)],
    ) -> Result<(), Fault> {
        let tasks: Vec<_> = rows.iter().map(|row| row.task).collect();
        let mut fetch = self.dialer.dial(source).await?.fetch(&tasks).await?;
        for (row, (_, outcome)) in rows.iter_mut().zip(outcomes) {
            let (size_bytes, mapping) = match fetch.next().await? {
                Some(Fetched::Value(Body::Stream { size_bytes })) => (size_bytes, None),
                Some(Fetched::Value(Body::Shared { size_bytes })) => {
                    let lease = Lease::received(fetch.reader().take_descriptor()?, size_bytes);
                    (size_bytes, Some(lease.and_then(|lease| lease.map()).map_err(Error::from)?))
                }
                other => {
                    match other {
                        Some(Fetched::Value(Body::Bytes(value))) => row.value = Some(value),
                        Some(Fetched::Failed(failure)) => *outcome = Saving::Failed(failure),
                        _ => {}
                    }
                    continue;
                }
            };
            let place = file.reserve(row.arguments.len() as u64, size_bytes.min(1 << 44));
            let saved = Saved { job, row: row.row, place };
            match self.copy(file, saved, &row.arguments, mapping, &mut fetch).await {
                Ok(place) => *outcome = Saving::Durable(place),
                Err(fault) => {
                    let file = file.clone();
                    self.blocking(move |_| file.abandon(saved)).await;
                    if let Fault::Disk(error) = &fault {
                        *outcome = Saving::Failed(self.unwritable(job, error));
                    }
                    return Err(fault);
                }
            }
        }
        fetch.finish();
        Ok(())
    }

    /// Writes one row, whose value is in the mapping or else next on the link.
    async fn copy(
        &self,
        file: &Arc<JobFile>,
        saved: Saved,
        mut arguments: &[u8],
        mapping: Option<Mapping>,
        fetch: &mut Fetch,
    ) -> Result<Place, Fault> {
        let (mut bytes, mut copied) = (Vec::new(), 0);
        for block in 0..saved.blocks() {
            bytes.resize(saved.span(block).map_err(Fault::Disk)?.1 as usize, 0);
            let taken = io::Read::read(&mut arguments, &mut bytes).map_err(Fault::Disk)?;
            let rest = &mut bytes[taken..];
            match &mapping {
                Some(value) => rest.copy_from_slice(&value[copied..copied + rest.len()]),
                None => fetch.reader().read_raw(rest).await?,
            }
            copied += rest.len();
            let file = file.clone();
            let write = move |_: &Folder| file.write_block(saved, block, &bytes).map(|()| bytes);
            bytes = self.blocking(write).await.map_err(Fault::Disk)?;
        }
        Ok(saved.place)
    }

    async fn restore(&self, worker: Contact, rows: Vec<(TaskId, Saved)>) -> Report {
        let load = move |folder: &Folder| {
            let (mut values, mut failed) = (Vec::new(), Vec::new());
            for (task, saved) in rows {
                match folder.file(saved.job).and_then(|file| file.read_value(saved)) {
                    Ok(value) => values.push((task, Blob::from(value))),
                    Err(error) => failed.push((task, unreadable(folder, saved, &error))),
                }
            }
            (values, failed)
        };
        let (values, mut failed) = self.blocking(load).await;
        let put = async { self.dialer.dial(&worker).await?.put(&values).await };
        // After a broken link the machine orders them again.
        if let Some(Ok(Err(refusal))) = self.links.until_stopped(put).await {
            failed.extend(values.iter().map(|(task, _)| (*task, refusal.clone())));
        }
        Report::Restored(failed)
    }
}

fn read(folder: &Folder, reading: Reading) -> Result<JobReply, String> {
    let block = |saved: Saved, block| match saved.blocks() {
        0 => Ok(Blob::default()),
        _ => (folder.file(saved.job).and_then(|file| file.read_block(saved, block)))
            .map(Blob::from)
            .map_err(|error| unreadable(folder, saved, &error)),
    };
    let rows = match reading {
        Reading::Rows(rows) => rows.into_iter(),
        Reading::Block(saved, number) => {
            return block(saved, number).map(JobReply::Block).map_err(|failure| failure.message.clone());
        }
    };
    let rows = rows.map(|(mut info, payload, saved)| match saved.map(|saved| block(saved, 0)) {
        None => (info, payload),
        Some(Ok(head)) => (info, Payload { head, ..payload }),
        // One damaged row must not hide the others.
        Some(Err(failure)) => {
            (info.state, info.failure, info.size_bytes) = (RowState::Failed, Some(failure), None);
            (info, Payload::default())
        }
    });
    Ok(JobReply::Rows(rows.collect()))
}

fn unreadable(folder: &Folder, saved: Saved, error: &io::Error) -> Arc<Failure> {
    let message = format!(
        "the scheduler cannot read the result of row {} from {}: {error}\n\
         hint: restore the file from a backup, or forget the job and run it again",
        saved.row,
        folder.name_of(saved.job)
    );
    Failure::shared(FailureKind::DataLost, message)
}
