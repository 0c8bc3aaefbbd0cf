//! The service in each worker: it maps the parts that it is told to, and answers their readers.

use std::{collections::VecDeque, future::pending, io, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::{sync::oneshot, task::spawn_blocking};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use whimbrel_protocol::{Blob, Error as LinkError, Link, WorkerId, Writer};
use whimbrel_worker::Registry;

use super::threads::Threads;
use super::wire::{
    CLIENT_PATIENCE, PIECE_BYTES, PIECE_NODES, PartId, Presence, Purpose, Refusal, Request, SERVICE,
    pieces_of, pulse,
};
use crate::{
    Book, Error,
    folder::{Folder, Manifest, PartFiles},
    sampling::{Draw, copy_rows},
};

/// So many closed graphs are remembered, so that a late reader is told at once.
const CLOSED_SESSIONS: usize = 1024;

/// Lets the workers that offer `registry` serve graphs. Those of the `whimbrel` command and of Python do.
#[must_use]
pub fn register(registry: Registry) -> Registry {
    let server = Arc::new(Server::default());
    registry.service(SERVICE, move |worker, link| server.clone().answer(worker, link))
}

/// The workers of one process may share it.
#[derive(Default)]
struct Server {
    parts: Mutex<FxHashMap<(WorkerId, PartId), Arc<Held>>>,
    closed: Mutex<VecDeque<Uuid>>,
}

struct Held {
    files: PartFiles,
    folder: PathBuf,
    fingerprint: String,
    ended: CancellationToken,
    threads: Threads,
    /// Dropped last, when the files are no longer mapped.
    _freed: oneshot::Sender<()>,
}

/// Takes a part out of service when it is dropped.
struct Tenancy<'a>(&'a Server, Arc<Held>);

impl Drop for Tenancy<'_> {
    fn drop(&mut self) {
        // Not by its key: a client whose link broke may have had the part opened here again.
        self.0.parts.lock().retain(|_, part| !Arc::ptr_eq(part, &self.1));
        self.1.ended.cancel();
    }
}

impl Server {
    async fn answer(self: Arc<Self>, worker: WorkerId, mut link: Link) -> Result<(), LinkError> {
        match link.reader.recv().await? {
            Purpose::Hold { id, folder, fingerprint } => {
                self.hold(link, (worker, id), folder, fingerprint).await
            }
            Purpose::Watch(id) => {
                let ended = self.find(&mut link, worker, id).await?.map(|held| held.ended.clone());
                let Some(ended) = ended else { return Ok(()) };
                ended
                    .run_until_cancelled(pulse(&mut link, CLIENT_PATIENCE, pending()))
                    .await
                    .unwrap_or(Ok(()))
            }
            Purpose::Read(id) => match self.find(&mut link, worker, id).await? {
                Some(held) => read_apart(link, held).await,
                None => Ok(()),
            },
        }
    }

    async fn hold(
        &self,
        mut link: Link,
        key: (WorkerId, PartId),
        folder: PathBuf,
        fingerprint: Option<String>,
    ) -> Result<(), LinkError> {
        let (_freed, freed) = oneshot::channel();
        let open = move || {
            let opened = match fingerprint {
                Some(fingerprint) => Folder::open_copy(&folder, &fingerprint)?,
                None => Folder::open(&folder)?,
            };
            let (files, fingerprint) =
                (PartFiles::open(&opened, key.1.part)?, opened.manifest.fingerprint.clone());
            Ok((
                Held {
                    files,
                    folder,
                    fingerprint,
                    ended: CancellationToken::new(),
                    threads: Threads::default(),
                    _freed,
                },
                opened.manifest,
            ))
        };
        let opened: Result<_, Error> = spawn_blocking(open).await.map_err(|_| LinkError::Closed)?;
        let (held, manifest) = match opened {
            Ok((held, manifest)) => (Arc::new(held), manifest),
            Err(error) => return link.writer.send(&Err::<Manifest, Refusal>(error.into())).await,
        };
        self.parts.lock().insert(key, held.clone());
        let tenancy = Tenancy(self, held);
        link.writer.send(&Ok::<_, Refusal>(manifest)).await?;
        pulse(&mut link, CLIENT_PATIENCE, pending()).await?;

        self.remember_closed(key.1.session);
        drop(tenancy);
        // The end of the link tells the client that all is freed.
        let _ = freed.await;
        Ok(())
    }

    fn remember_closed(&self, session: Uuid) {
        let mut closed = self.closed.lock();
        closed.truncate(CLOSED_SESSIONS - 1);
        closed.push_front(session);
    }

    /// Tells the other end whether the part is here.
    async fn find(
        &self,
        link: &mut Link,
        worker: WorkerId,
        id: PartId,
    ) -> Result<Option<Arc<Held>>, LinkError> {
        let held = self.parts.lock().get(&(worker, id)).cloned();
        let presence = match held {
            Some(_) => Presence::Here,
            None if self.closed.lock().contains(&id.session) => Presence::Closed,
            None => Presence::Absent,
        };
        link.writer.send(&presence).await.map(|()| held)
    }
}

/// Reading a mapped file may wait for the disk, which the worker's runtime must not.
async fn read_apart(mut link: Link, held: Arc<Held>) -> Result<(), LinkError> {
    let (threads, stop) = (held.threads.handle()?, held.ended.child_token());
    let _stop = stop.clone().drop_guard();
    link.reader.set_patience(None);
    link.writer.set_patience(None);
    let reading = async move { stop.run_until_cancelled(answer_requests(&mut link, &held)).await };
    threads.spawn(reading).await.ok().flatten().unwrap_or(Ok(()))
}

async fn answer_requests(link: &mut Link, held: &Held) -> Result<(), LinkError> {
    let (files, writer) = (&held.files, &mut link.writer);
    loop {
        match link.reader.recv().await? {
            Request::Book => {
                // Mapped for this request alone, so that it is no part of a server's memory.
                let book =
                    Folder::open_copy(&held.folder, &held.fingerprint).and_then(|folder| Book::open(&folder));
                if let Some(book) = announce(writer, book, |book| book.ids().len()).await? {
                    writer.write_raw(bytemuck::cast_slice(book.ids())).await?;
                    writer.write_raw(bytemuck::cast_slice(book.positions())).await?;
                }
            }
            Request::Draw { draw, positions, places } => {
                send_edges(writer, files, draw, &positions, &places).await?;
            }
            Request::Rows { table, positions } => {
                send_rows(writer, files, table, &positions).await?;
            }
        }
    }
}

async fn send_edges(
    writer: &mut Writer,
    files: &PartFiles,
    draw: Draw,
    positions: &Blob,
    places: &Blob,
) -> Result<(), LinkError> {
    if places.len() != positions.len() {
        return Err(LinkError::Malformed("a request lacks the places of its nodes".into()));
    }
    let pieces = |numbers| pieces_of(numbers, PIECE_NODES);
    if announce(writer, draw.total(files, pieces(positions)), |&edges| edges).await?.is_some() {
        for (positions, places) in pieces(positions).zip(pieces(places)) {
            let mut drawn = draw.within(files, &positions, &places).map_err(io::Error::other)?;
            writer.write_raw(bytemuck::cast_slice(&drawn.counts)).await?;
            for array in drawn.arrays(0..drawn.sources.len()) {
                writer.write_raw(array).await?;
            }
        }
    }
    Ok(())
}

async fn send_rows(
    writer: &mut Writer,
    files: &PartFiles,
    table: usize,
    positions: &Blob,
) -> Result<(), LinkError> {
    let unknown = || LinkError::Malformed("a request names node data that does not exist".into());
    let (data, row_bytes) = files.node_data.get(table).ok_or_else(unknown)?;
    let (pieces, mut piece) = (pieces_of(positions, PIECE_BYTES.div_ceil(*row_bytes)), Vec::new());
    let checked =
        pieces_of(positions, PIECE_NODES).try_for_each(|positions| files.rows(&positions).map(drop));
    if announce(writer, checked, |()| positions.len() / size_of::<u32>()).await?.is_some() {
        for positions in pieces {
            let rows = files.rows(&positions).map_err(io::Error::other)?;
            piece.resize(rows.len() * row_bytes, 0);
            copy_rows(data.bytes(), &mut piece, *row_bytes, rows.iter().copied().zip(0..));
            writer.write_raw(&piece).await?;
        }
    }
    Ok(())
}

async fn announce<T>(
    writer: &mut Writer,
    answer: Result<T, Error>,
    count: impl Fn(&T) -> usize,
) -> Result<Option<T>, LinkError> {
    let (head, answer) = match answer {
        Ok(answer) => (Ok(count(&answer)), Some(answer)),
        Err(error) => (Err(Refusal::from(error)), None),
    };
    writer.send(&head).await.map(|()| answer)
}
