//! The link to the scheduler: dialling it with patience, and carrying its messages.

use std::{path::PathBuf, time::Duration};

use tokio::{
    sync::mpsc,
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};
use whimbrel_protocol::{
    Address, Link, Reader, SchedulerFile, Secret, Writer,
    message::{FromWorker, Hello, ToWorker},
};

use crate::Error;

/// The scheduler sends a heartbeat each second, so this much silence is a broken link.
const SILENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const UNREAD_FRAMES: usize = 16;

#[derive(Clone)]
pub(crate) enum Destination {
    Address(String),
    File(PathBuf),
}

/// How to reach the scheduler.
#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) destination: Destination,
    pub(crate) secret: Secret,
    pub(crate) death_timeout: Option<Duration>,
}

impl Route {
    /// Dials until it works, fails for good, or the death timeout has passed, counted from `since`.
    pub(crate) async fn dial(&self, since: Instant) -> Result<(Address, Link), Error> {
        let mut last_cause = None;
        let dialling = async {
            let mut pause = FIRST_PAUSE;
            loop {
                let cause = match self.dial_once().await? {
                    Ok(dialled) => return Ok(dialled),
                    Err(cause) => cause,
                };
                if last_cause.replace(cause.clone()).is_none() {
                    tracing::info!("waiting for the scheduler: {cause}");
                }
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        };
        let Some(deadline) = self.deadline(since) else { return dialling.await };
        let dialled = timeout_at(deadline, dialling).await;
        dialled
            .unwrap_or_else(|_| Err(self.gave_up(last_cause.unwrap_or_else(|| "it does not answer".into()))))
    }

    pub(super) fn deadline(&self, since: Instant) -> Option<Instant> {
        since.checked_add(self.death_timeout?)
    }

    pub(super) fn gave_up(&self, cause: String) -> Error {
        Error::NoScheduler { waited: self.death_timeout.unwrap_or_default(), cause }
    }

    /// The inner error may pass.
    async fn dial_once(&self) -> Result<Result<(Address, Link), String>, Error> {
        let address = match &self.destination {
            Destination::Address(text) => text.parse()?,
            Destination::File(path) => match SchedulerFile::read(path)? {
                Some(address) => address,
                None => return Ok(Err(format!("none has written {}", path.display()))),
            },
        };
        match Link::connect(&address, &self.secret).await {
            Ok(link) => Ok(Ok((address, link))),
            Err(error) if error.is_transient() => Ok(Err(error.to_string())),
            Err(error) => Err(error.into()),
        }
    }
}

/// One open link. Dropping it closes it.
pub(super) struct Uplink {
    /// An error is the last item.
    pub(super) incoming: mpsc::Receiver<Result<Vec<ToWorker>, whimbrel_protocol::Error>>,
    // Unbounded in type only: all but heartbeats answer what the scheduler sent, and a scheduler
    // that reads nothing for long loses the link.
    outgoing: Option<mpsc::UnboundedSender<Vec<FromWorker>>>,
    reading: JoinHandle<()>,
    writing: JoinHandle<()>,
}

impl Uplink {
    pub(super) fn open(link: Link, hello: Hello) -> Self {
        let Link { mut reader, mut writer, .. } = link;
        reader.set_patience(Some(SILENCE));
        writer.set_patience(Some(SILENCE));
        let (frames, incoming) = mpsc::channel(UNREAD_FRAMES);
        let (outgoing, batches) = mpsc::unbounded_channel();
        let errors = frames.clone();
        let writing = tokio::spawn(async move {
            match write(writer, hello, batches).await {
                // The reader finds that out too, after what the scheduler said last.
                Ok(()) | Err(whimbrel_protocol::Error::Closed) => {}
                Err(error) => drop(errors.send(Err(error)).await),
            }
        });
        Self { incoming, outgoing: Some(outgoing), reading: tokio::spawn(read(reader, frames)), writing }
    }

    pub(super) fn send(&self, messages: Vec<FromWorker>) {
        if let Some(outgoing) = &self.outgoing {
            let _ = outgoing.send(messages);
        }
    }

    /// Waits until all that was sent has been written, and the scheduler has closed its end.
    pub(super) async fn finish(mut self) {
        self.outgoing = None;
        let _ = (&mut self.writing).await;
        // Closing a socket with unread data resets it, which can drop what it has yet to send.
        while let Some(Ok(messages)) = self.incoming.recv().await
            && !matches!(messages.last(), Some(ToWorker::Close { .. }))
        {}
    }
}

impl Drop for Uplink {
    fn drop(&mut self) {
        self.reading.abort();
        self.writing.abort();
    }
}

async fn read(mut reader: Reader, frames: mpsc::Sender<Result<Vec<ToWorker>, whimbrel_protocol::Error>>) {
    loop {
        let frame = reader.recv().await;
        let failed = frame.is_err();
        if frames.send(frame).await.is_err() || failed {
            return;
        }
    }
}

async fn write(
    mut writer: Writer,
    hello: Hello,
    mut batches: mpsc::UnboundedReceiver<Vec<FromWorker>>,
) -> Result<(), whimbrel_protocol::Error> {
    writer.send(&hello).await?;
    drop(hello);
    while let Some(mut messages) = batches.recv().await {
        while let Ok(more) = batches.try_recv() {
            messages.extend(more);
        }
        writer.hand_over(messages).await?;
    }
    Ok(())
}
