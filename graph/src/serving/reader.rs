//! One client's way to each part of a served graph, which outlives the loss of a server.
//!
//! A reader watches each server that it uses, and lets go of all that it has of a part when the
//! server does. Every query has one right answer, so one that was cut off is simply asked again.

use std::{
    future::pending,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use whimbrel_client::raw::Core;
use whimbrel_protocol::{Error as LinkError, Link, message::Contact};

use super::{
    Ticket,
    keeper::workers,
    queries::{FetchBook, Query},
    wire::{PartId, Presence, Purpose, SERVER_PATIENCE, SERVICE, pulse},
};
use crate::{
    Book, Error,
    folder::{Folder, PartFiles},
};

/// How long a part may have no server before reading it fails.
const LOST_PATIENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long the search for a part waits for one worker.
const SEARCH_PATIENCE: Duration = Duration::from_secs(5);
const WORKERS_ASKED_AT_ONCE: usize = 64;

pub(crate) struct Reader {
    core: Core,
    pub(crate) ticket: Ticket,
    state: Mutex<State>,
    /// Held while a part is searched for. Inside is whether the ticket's worker has been tried.
    searches: Vec<tokio::sync::Mutex<bool>>,
    fetching_book: tokio::sync::Mutex<()>,
    closed: CancellationToken,
}

struct State {
    routes: Vec<Option<Arc<Route>>>,
    /// Kept only while there is a route.
    book: Option<Book>,
}

struct Route {
    worker: Contact,
    mapped: Option<PartFiles>,
    idle: Mutex<Vec<Link>>,
    lost: CancellationToken,
}

impl Reader {
    /// The tasks of one process share a reader, so that only the first fetches the book.
    pub(crate) fn shared(core: &Core, ticket: Ticket) -> Arc<Self> {
        static READERS: Mutex<Vec<Weak<Reader>>> = Mutex::new(Vec::new());
        let mut readers = READERS.lock();
        readers.retain(|reader| reader.strong_count() > 0);
        let is_same =
            |known: &Arc<Self>| known.ticket.session == ticket.session && known.core.id() == core.id();
        let known = readers.iter().filter_map(Weak::upgrade).find(is_same);
        known.unwrap_or_else(|| {
            let reader = Arc::new(Self {
                core: core.clone(),
                state: Mutex::new(State { routes: vec![None; ticket.workers.len()], book: None }),
                searches: ticket.workers.iter().map(|_| false.into()).collect(),
                ticket,
                fetching_book: ().into(),
                closed: CancellationToken::new(),
            });
            readers.push(Arc::downgrade(&reader));
            reader
        })
    }

    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        self.closed.cancel();
        state.routes.fill(None);
        state.book = None;
    }

    pub(crate) fn maps(&self, part: usize) -> bool {
        self.known_route(part).is_some_and(|route| route.mapped.is_some())
    }

    pub(crate) async fn book(self: &Arc<Self>) -> Result<Book, Error> {
        let known = || self.state.lock().book.clone();
        if let Some(book) = known() {
            return Ok(book);
        }
        let _turn = self.fetching_book.lock().await;
        if let Some(book) = known() {
            return Ok(book);
        }
        // However the book is read, the graph must still be served.
        self.route(0, &mut Patience::new()).await?;
        let Ticket { folder, manifest, shared_memory, .. } = &self.ticket;
        let map = || Book::open(&Folder::open_copy(folder, &manifest.fingerprint).ok()?).ok();
        let book = match shared_memory.then(map).flatten() {
            Some(book) => book,
            None => self.ask(0, FetchBook { folder, manifest }).await?,
        };
        let mut state = self.state.lock();
        state.book = state.routes.iter().any(Option::is_some).then(|| book.clone());
        Ok(book)
    }

    pub(crate) async fn ask<Q: Query>(self: &Arc<Self>, part: usize, query: Q) -> Result<Q::Answer, Error> {
        let mut patience = Patience::new();
        loop {
            let route = self.route(part, &mut patience).await?;
            if let Some(files) = &route.mapped {
                return query.read(files);
            }
            let exchange = async {
                let idle = route.idle.lock().pop();
                let mut link = match idle {
                    Some(link) => link,
                    None => self
                        .open(&route.worker, Purpose::Read(self.id(part)))
                        .await?
                        .ok_or(LinkError::Closed)?,
                };
                // An answer may take long, and the route's watch tells whether the server lives.
                link.reader.set_patience(None);
                link.writer.set_patience(None);
                let answer = query.ask(&mut link).await?;
                route.idle.lock().push(link);
                Ok::<_, LinkError>(answer)
            };
            match route.lost.run_until_cancelled(exchange).await {
                Some(Ok(answer)) => return answer,
                Some(Err(error)) => patience.last_trouble = error.to_string(),
                None => {}
            }
            route.lost.cancel();
            patience.pause(part).await?;
        }
    }

    fn id(&self, part: usize) -> PartId {
        PartId { session: self.ticket.session, part }
    }

    fn known_route(&self, part: usize) -> Option<Arc<Route>> {
        self.state.lock().routes[part].clone().filter(|route| !route.lost.is_cancelled())
    }

    async fn route(self: &Arc<Self>, part: usize, patience: &mut Patience) -> Result<Arc<Route>, Error> {
        if let Some(route) = self.known_route(part) {
            return Ok(route);
        }
        let find = async {
            let mut has_tried_ticket = self.searches[part].lock().await;
            loop {
                if let Some(route) = self.known_route(part) {
                    return Ok(route);
                }
                let candidates = match std::mem::replace(&mut *has_tried_ticket, true) {
                    false => vec![self.ticket.workers[part].clone()],
                    true => {
                        workers(&self.core, 0).await?.into_iter().map(|worker| worker.spec.contact).collect()
                    }
                };
                match self.search(part, candidates).await {
                    Some((worker, watch)) => return Ok(self.follow(part, worker, watch)),
                    None => patience.pause(part).await?,
                }
            }
        };
        self.closed.run_until_cancelled(find).await.unwrap_or(Err(Error::Closed))
    }

    /// The worker that has the part, and a link that watches it there.
    async fn search(&self, part: usize, candidates: Vec<Contact>) -> Option<(Contact, Link)> {
        let ask = |worker: Contact| async move {
            let watch = timeout(SEARCH_PATIENCE, self.open(&worker, Purpose::Watch(self.id(part)))).await;
            Some((worker, watch.ok()?.ok()??))
        };
        let answers = stream::iter(candidates).map(ask).buffer_unordered(WORKERS_ASKED_AT_ONCE);
        answers.filter_map(std::future::ready).next().await
    }

    /// `None` if the part is not on that worker.
    async fn open(&self, worker: &Contact, purpose: Purpose) -> Result<Option<Link>, LinkError> {
        let mut link = self.core.open_service(worker, SERVICE).await?;
        link.writer.send(&purpose).await?;
        let presence: Presence = link.reader.recv().await?;
        if presence == Presence::Closed {
            self.close();
        }
        Ok((presence == Presence::Here).then_some(link))
    }

    /// Keeps a route for as long as the watch has a pulse.
    fn follow(self: &Arc<Self>, part: usize, worker: Contact, mut watch: Link) -> Arc<Route> {
        let Ticket { folder, manifest, shared_memory, .. } = &self.ticket;
        // Only a link within one host passes descriptors. A reader that cannot see the folder asks the server.
        let may_map = *shared_memory && watch.writer.passes_descriptors();
        let map = || PartFiles::open(&Folder::open_copy(folder, &manifest.fingerprint).ok()?, part).ok();
        let (mapped, lost) = (may_map.then(map).flatten(), self.closed.child_token());
        let route = Arc::new(Route { worker, mapped, idle: Mutex::default(), lost: lost.clone() });
        self.state.lock().routes[part] = Some(route.clone());

        let reader = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = pulse(&mut watch, SERVER_PATIENCE, pending()) => lost.cancel(),
                () = reader.core.until_ended() => reader.close(),
                () = lost.cancelled() => {}
            }
            let mut state = reader.state.lock();
            state.routes[part].take_if(|route| route.lost.is_cancelled());
            if state.routes.iter().all(Option::is_none) {
                state.book = None;
            }
        });
        route
    }
}

/// Paces the tries at one query, from its first trouble.
struct Patience {
    since: Option<Instant>,
    next_pause: Duration,
    last_trouble: String,
}

impl Patience {
    fn new() -> Self {
        Self { since: None, next_pause: FIRST_PAUSE, last_trouble: String::new() }
    }

    async fn pause(&mut self, part: usize) -> Result<(), Error> {
        if self.since.get_or_insert_with(Instant::now).elapsed() > LOST_PATIENCE {
            let trouble = if self.last_trouble.is_empty() { "none has it" } else { &self.last_trouble };
            return Err(Error::Serving(format!(
                "no worker has answered for part {part} of the graph in {LOST_PATIENCE:?}: {trouble}\n\
                 hint: the client that serves the graph must still run, and a worker must see its folder"
            )));
        }
        sleep(self.next_pause).await;
        self.next_pause = LONGEST_PAUSE.min(2 * self.next_pause);
        Ok(())
    }
}
