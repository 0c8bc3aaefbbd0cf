//! The serving client's side: it gives each part to a worker, and to another when that one is lost.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};
use uuid::Uuid;
use whimbrel_client::{Client, WorkerInfo, raw::Core};
use whimbrel_protocol::{
    Address, Error as LinkError, Link,
    message::{Contact, Reply, Request, WorkerStatus},
};

use super::wire::{PartId, Purpose, Refusal, SERVER_PATIENCE, SERVICE, pulse};
use crate::{Error, Sampler, folder::Manifest};

const RETRY_EVERY: Duration = Duration::from_millis(200);

/// Opens each part of a partition folder on a worker, waiting for one if there is none.
///
/// The workers must see the folder at that path, and the client need not. With `shared_memory`,
/// a reader on a part's host maps the part's files and asks its worker for nothing.
pub async fn serve(client: &Client, folder: impl AsRef<Path>, shared_memory: bool) -> Result<Served, Error> {
    serve_raw(client.raw(), folder.as_ref(), shared_memory).await
}

pub async fn serve_raw(core: &Core, folder: &Path, shared_memory: bool) -> Result<Served, Error> {
    let keeper = Arc::new(Keeper {
        core: core.clone(),
        session: Uuid::new_v4(),
        folder: std::path::absolute(folder).map_err(Error::file(folder))?,
        workers: Mutex::default(),
        closing: CancellationToken::new(),
    });
    let (closes, tasks) = (keeper.closing.clone().drop_guard(), TaskTracker::new());
    let (link, manifest) = keeper.place(0, None).await?;
    let fingerprint = &manifest.fingerprint;
    tasks.spawn(keeper.clone().keep(0, fingerprint.clone(), link));
    for part in 1..manifest.parts.len() {
        let (link, _) = keeper.place(part, Some(fingerprint)).await?;
        tasks.spawn(keeper.clone().keep(part, fingerprint.clone(), link));
    }
    tasks.close();
    let (session, folder, workers) = (keeper.session, keeper.folder.clone(), keeper.workers.lock().clone());
    let sampler = Sampler::attach_raw(core, Ticket { session, folder, shared_memory, manifest, workers });
    Ok(Served { keeper, sampler, tasks, _closes: closes })
}

/// A graph that is being served, until this is closed or dropped, or its client ends.
pub struct Served {
    keeper: Arc<Keeper>,
    sampler: Sampler,
    tasks: TaskTracker,
    _closes: DropGuard,
}

impl Served {
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    /// The address of the worker that has each part, or had it last.
    pub fn workers(&self) -> Vec<Address> {
        self.keeper.workers.lock().iter().map(|contact| contact.address.clone()).collect()
    }

    /// Returns once the workers have freed their parts.
    pub async fn close(&self) {
        self.sampler.reader().close();
        self.keeper.closing.cancel();
        self.tasks.wait().await;
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.sampler.reader().close();
    }
}

/// All that another client of the cluster needs to read a served graph: see [`Sampler::attach`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub(super) session: Uuid,
    pub(super) folder: PathBuf,
    pub(super) shared_memory: bool,
    pub(crate) manifest: Manifest,
    /// Where to look first for each part.
    pub(super) workers: Vec<Contact>,
}

struct Keeper {
    core: Core,
    session: Uuid,
    folder: PathBuf,
    /// By part.
    workers: Mutex<Vec<Contact>>,
    closing: CancellationToken,
}

impl Keeper {
    async fn keep(self: Arc<Self>, part: usize, fingerprint: String, mut link: Link) {
        loop {
            let _ = pulse(&mut link, SERVER_PATIENCE, self.leaving()).await;
            drop(link);
            let placed = async {
                loop {
                    match self.place(part, Some(&fingerprint)).await {
                        Ok((link, _)) => return link,
                        Err(error) => tracing::debug!(part, %error, "a part of a graph has no worker"),
                    }
                    tokio::time::sleep(RETRY_EVERY).await;
                }
            };
            link = tokio::select! {
                biased;
                () = self.leaving() => return,
                link = placed => link,
            };
        }
    }

    async fn leaving(&self) {
        self.closing.run_until_cancelled(self.core.until_ended()).await;
    }

    /// Tries the workers in turn, first those with the fewest parts.
    async fn place(&self, part: usize, fingerprint: Option<&str>) -> Result<(Link, Manifest), Error> {
        let mut candidates = workers(&self.core, 1).await?;
        let placed = self.workers.lock().clone();
        candidates.sort_by_cached_key(|WorkerInfo { spec, status, silent_for, .. }| {
            let is_this = |contact: &&Contact| contact.id == spec.contact.id;
            let is_doubtful = *status != WorkerStatus::Running || *silent_for > SERVER_PATIENCE / 2;
            let has_lost_it = placed.get(part).as_ref().is_some_and(is_this);
            (is_doubtful, has_lost_it, placed.iter().filter(is_this).count())
        });
        let (mut refused, mut unreached) = (None, String::new());
        for contact in candidates.into_iter().map(|worker| worker.spec.contact) {
            match self.offer(&contact, part, fingerprint).await {
                Ok((link, Ok(manifest))) => {
                    let mut workers = self.workers.lock();
                    match workers.get_mut(part) {
                        Some(earlier) => *earlier = contact,
                        None => workers.push(contact),
                    }
                    return Ok((link, manifest));
                }
                Ok((_, Err(refusal))) => refused = refused.or(Some(refusal.into())),
                Err(error) => unreached = format!("{}: {error}", contact.address),
            }
        }
        Err(refused.unwrap_or_else(|| {
            let hint = "a worker of your own needs whimbrel_graph::register in its registry";
            Error::Serving(format!(
                "no worker can serve part {part} of the graph ({unreached})\nhint: {hint}"
            ))
        }))
    }

    async fn offer(
        &self,
        worker: &Contact,
        part: usize,
        fingerprint: Option<&str>,
    ) -> Result<(Link, Result<Manifest, Refusal>), LinkError> {
        let mut link = self.core.open_service(worker, SERVICE).await?;
        let (id, fingerprint) = (PartId { session: self.session, part }, fingerprint.map(String::from));
        link.writer.send(&Purpose::Hold { id, folder: self.folder.clone(), fingerprint }).await?;
        let answer = link.reader.recv().await?;
        Ok((link, answer))
    }
}

pub(super) async fn workers(core: &Core, at_least: u32) -> Result<Vec<WorkerInfo>, Error> {
    match core.request(Request::Workers { at_least }).await? {
        Reply::Workers(workers) => Ok(workers),
        _ => Err(Error::Serving("the scheduler's reply does not fit the request".into())),
    }
}
