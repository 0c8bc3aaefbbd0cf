//! The scheduler's connections: accepting them, and carrying their frames to and from the driver.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use serde::de::DeserializeOwned;
use tokio::{
    sync::{Semaphore, mpsc},
    time::{sleep, timeout},
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};
use whimbrel_protocol::{
    Dialer, Error, Incoming, Link, Listener, Reader, Secret, WorkerId, Writer,
    message::{Contact, DataRequest, Hello, ToClient, ToWorker, WorkerHello},
};

use crate::{
    driver::{Inbox, Input},
    executor::Executor,
    hub::Hub,
    machine::{Event, LinkId},
};

const HELLO_PATIENCE: Duration = Duration::from_secs(30);
/// How long a link that is being closed may take to send its last messages.
const FAREWELL: Duration = Duration::from_secs(2);
const PROBE_PATIENCE: Duration = Duration::from_secs(3);
/// A firewall can refuse a connection too, so one refusal does not prove that a worker has ended.
const ABSENCE: Duration = Duration::from_millis(700);
const REDIAL: Duration = Duration::from_millis(100);
/// How long a new worker's address is tried before the worker is refused.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(3);
/// How much may wait for one link before more is refused.
const OUTBOX_BYTES: usize = 256 << 20;
/// How many strangers may be in the handshake at once.
const HANDSHAKES: usize = 1024;

pub(crate) enum Outgoing {
    Client(Vec<ToClient>),
    Worker(Vec<ToWorker>),
}

impl Outgoing {
    fn len(&self) -> usize {
        match self {
            Self::Client(messages) => messages.len(),
            Self::Worker(messages) => messages.len(),
        }
    }

    /// Leaves out arguments, which the scheduler keeps in any case.
    fn size_bytes(&self) -> usize {
        let carried = |message: &ToClient| match message {
            ToClient::Finished { result, .. } => result.inline.as_ref().map_or(0, |value| value.len()),
            _ => 0,
        };
        match self {
            Self::Client(messages) => {
                size_of_val(&messages[..]) + messages.iter().map(carried).sum::<usize>()
            }
            Self::Worker(messages) => size_of_val(&messages[..]),
        }
    }
}

/// The way to a link's writer. Dropping it closes the link.
pub(crate) struct Outbox {
    sender: mpsc::UnboundedSender<(Outgoing, usize)>,
    waiting: Arc<AtomicUsize>,
    _close_on_drop: DropGuard,
}

impl Outbox {
    /// Says whether the peer is keeping up.
    pub(crate) fn post(&self, mut messages: Outgoing) -> bool {
        // A client that reads slowly can fetch the values when it wants them.
        if let Outgoing::Client(messages) = &mut messages
            && self.waiting.load(Relaxed) > OUTBOX_BYTES / 4
        {
            for message in messages {
                if let ToClient::Finished { result, .. } = message {
                    result.inline = None;
                }
            }
        }
        // One batch may be over the limit by itself, when a peer is told everything anew.
        let size_bytes = messages.size_bytes().min(OUTBOX_BYTES / 2);
        self.waiting.fetch_add(size_bytes, Relaxed) < OUTBOX_BYTES
            && self.sender.send((messages, size_bytes)).is_ok()
    }
}

#[derive(Clone)]
pub(crate) struct Links(Arc<Shared>);

struct Shared {
    secret: Secret,
    executor: Executor,
    hub: Hub,
    inbox: Inbox,
    stop: CancellationToken,
    tasks: TaskTracker,
    last_link: AtomicU64,
    handshakes: Arc<Semaphore>,
}

impl Links {
    pub(crate) fn new(
        secret: Secret,
        executor: Executor,
        inbox: Inbox,
        stop: CancellationToken,
        tasks: TaskTracker,
    ) -> Self {
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES));
        Self(Arc::new(Shared {
            secret,
            executor,
            hub: Hub::default(),
            inbox,
            stop,
            tasks,
            last_link: AtomicU64::new(0),
            handshakes,
        }))
    }

    pub(crate) fn inbox(&self) -> &Inbox {
        &self.0.inbox
    }

    pub(crate) fn secret(&self) -> &Secret {
        &self.0.secret
    }

    /// The scheduler has not closed until `task` has ended.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.tasks.spawn(task);
    }

    pub(crate) async fn until_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.0.stop.run_until_cancelled(work).await
    }

    /// Boxed, since serving a link may open another listener.
    pub(crate) fn accept(self, listener: Listener) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(self.accept_until_stopped(listener))
    }

    async fn accept_until_stopped(self, listener: Listener) {
        let accept_all = async {
            while let Ok(permit) = self.0.handshakes.clone().acquire_owned().await {
                let (links, incoming) = (self.clone(), listener.accept().await);
                self.0.tasks.spawn(async move {
                    let greeted = links.0.stop.run_until_cancelled(links.greet(incoming)).await;
                    drop(permit);
                    match greeted {
                        Some(Ok((link, hello))) => links.serve(link, hello).await,
                        Some(Err(Error::Closed)) | None => {}
                        Some(Err(error)) => tracing::warn!("refused a connection: {error}"),
                    }
                });
            }
        };
        self.0.stop.run_until_cancelled(accept_all).await;
    }

    async fn greet(&self, incoming: Incoming) -> Result<(Link, Hello), Error> {
        let mut link = incoming.authenticate(&self.0.secret).await?;
        link.reader.set_patience(Some(HELLO_PATIENCE));
        let hello = link.reader.recv().await?;
        link.reader.set_patience(None);
        Ok((link, hello))
    }

    async fn serve(&self, mut link: Link, hello: Hello) {
        let id = LinkId(self.0.last_link.fetch_add(1, Relaxed));
        match hello {
            Hello::Client(hello) => {
                self.carry(id, link, Event::ClientOpened(id, hello), Event::FromClient).await
            }
            Hello::Worker(hello) => match self.0.stop.run_until_cancelled(self.check_address(&hello)).await {
                Some(Ok(())) => self.carry(id, link, Event::WorkerOpened(id, hello), Event::FromWorker).await,
                Some(Err(reason)) => {
                    tracing::warn!("refused a worker: {reason}");
                    let _ = link.writer.send(&[ToWorker::Close { reason, refused: true }][..]).await;
                }
                None => {}
            },
            Hello::Tunnel(worker) => drop(self.0.stop.run_until_cancelled(self.tunnel(link, worker)).await),
            Hello::Hub(hello) => {
                let ended = || async {
                    self.0.inbox.inspect(move |machine| machine.ended_ranks(hello.token)).await.flatten()
                };
                self.0.stop.run_until_cancelled(self.0.hub.serve(link, hello, ended)).await;
            }
        }
    }

    /// A worker that nobody can dial would hold results that nobody can fetch.
    async fn check_address(&self, hello: &WorkerHello) -> Result<(), String> {
        let Contact { id, address, .. } = &hello.spec.contact;
        // One that resumes passed the check before, and must not be sent away for a passing fault.
        let mut failing_since = None;
        while hello.resumes.is_none()
            && let Err(error) = Dialer::direct(address, *id, &self.0.secret).await
        {
            if error.is_transient()
                && failing_since.get_or_insert_with(Instant::now).elapsed() < ADDRESS_PATIENCE
            {
                sleep(REDIAL).await;
                continue;
            }
            return Err(format!(
                "the scheduler cannot reach it at its advertised address {address}: {error}; \
                 give it an address that other machines can dial, with --host or --contact-address"
            ));
        }
        Ok(())
    }

    async fn carry<T: DeserializeOwned + 'static>(
        &self,
        id: LinkId,
        link: Link,
        opened: Event,
        event: fn(LinkId, Vec<T>) -> Event,
    ) {
        let Link { mut reader, mut writer, peer, .. } = link;
        let (sender, queue) = mpsc::unbounded_channel();
        let (waiting, closing) = (Arc::new(AtomicUsize::new(0)), CancellationToken::new());
        let outbox =
            Outbox { sender, waiting: waiting.clone(), _close_on_drop: closing.clone().drop_guard() };
        if self.0.inbox.0.send(Input::Opened(id, outbox, opened)).await.is_err() {
            return;
        }
        let mut reading = std::pin::pin!(self.read(id, &mut reader, event));
        let writing = async move {
            let written = write(&mut writer, queue, &waiting).await;
            // Closing a socket with unread bytes resets it, which could lose our last messages. So
            // only this half is closed, and the other is read to its end.
            drop(writer);
            written?;
            std::future::pending::<Result<(), Error>>().await
        };
        let ended: Result<(), Error> = tokio::select! {
            ended = &mut reading => ended,
            ended = writing => ended.or(timeout(FAREWELL, &mut reading).await.unwrap_or(Ok(()))),
            () = async { closing.cancelled().await; sleep(FAREWELL).await } => Ok(()),
        };
        if let Err(error @ (Error::Malformed(_) | Error::Oversized { .. })) = ended {
            tracing::warn!(%peer, "closed a connection: {error}");
        }
        self.0.inbox.send(Event::Closed(id)).await;
    }

    async fn read<T: DeserializeOwned + 'static>(
        &self,
        id: LinkId,
        reader: &mut Reader,
        event: fn(LinkId, Vec<T>) -> Event,
    ) -> Result<(), Error> {
        let turns = Arc::new(Semaphore::new(1));
        loop {
            let event = event(id, reader.recv().await?);
            let turn = turns.clone().acquire_owned().await.expect("the semaphore is never closed");
            let _ = self.0.inbox.0.send(Input::Frame(event, turn)).await;
        }
    }

    async fn tunnel(&self, mut link: Link, worker: WorkerId) -> Result<(), Error> {
        if worker == WorkerId::SCHEDULER {
            link.writer.send(&Ok::<(), String>(())).await?;
            return self.0.executor.serve(link, self).await;
        }
        let far = match self.0.inbox.inspect(move |machine| machine.contact(worker)).await.flatten() {
            Some(contact) => {
                Link::connect(&contact.address, &self.0.secret).await.map_err(|error| error.to_string())
            }
            None => Err("it has left the cluster".into()),
        };
        link.writer.send(&far.as_ref().map(drop)).await?;
        let mut far = far.map_err(io::Error::other)?;
        if far.writer.passes_descriptors() {
            far.writer.send(&DataRequest::Tunnelled).await?;
        }
        link.join(far).await
    }

    /// Reports the worker as dead if its host answers that it is not there. Silence proves nothing.
    pub(crate) fn probe(&self, contact: Contact) {
        let links = self.clone();
        tokio::spawn(timeout(PROBE_PATIENCE, async move {
            let began = Instant::now();
            loop {
                match Dialer::direct(&contact.address, contact.id, &links.0.secret).await {
                    Err(error) if proves_absence(&error) && began.elapsed() >= ABSENCE => break,
                    // A process that is dying may still take the connection, and then close it.
                    Err(error) if proves_absence(&error) || matches!(error, Error::Closed) => {
                        sleep(REDIAL).await
                    }
                    _ => return,
                }
            }
            links.0.inbox.send(Event::WorkerDead(contact.id)).await;
        }));
    }
}

fn proves_absence(error: &Error) -> bool {
    match error {
        Error::NothingAnswers { cause, .. } => {
            matches!(cause.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound)
        }
        error => {
            matches!(error, Error::WorkerUnreachable { .. } | Error::WrongSecret(_) | Error::NotWhimbrel(_))
        }
    }
}

async fn write(
    writer: &mut Writer,
    mut queue: mpsc::UnboundedReceiver<(Outgoing, usize)>,
    waiting: &AtomicUsize,
) -> Result<(), Error> {
    while let Some((mut batch, mut size_bytes)) = queue.recv().await {
        while batch.len() < 4096
            && let Ok((more, more_bytes)) = queue.try_recv()
        {
            size_bytes += more_bytes;
            match (&mut batch, more) {
                (Outgoing::Client(messages), Outgoing::Client(more)) => messages.extend(more),
                (Outgoing::Worker(messages), Outgoing::Worker(more)) => messages.extend(more),
                _ => unreachable!("a link has one kind of peer"),
            }
        }
        waiting.fetch_sub(size_bytes, Relaxed);
        match batch {
            Outgoing::Client(messages) => writer.hand_over(messages).await?,
            Outgoing::Worker(messages) => writer.hand_over(messages).await?,
        }
    }
    Ok(())
}
