//! The link to the scheduler: dialling it, feeding it, and dialling again when it breaks.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{self, sleep, timeout};
use whimbrel_protocol::{
    Address, ClientId, ClientNumber, ClusterId, Error as LinkError, Link, Reader, Secret,
    message::{ClientHello, FromClient, Hello, ToClient},
};

use super::{
    outbox::Borrowed,
    shared::{RUNTIME_GONE, Shared, Writer},
};
use crate::{Error, Settings};

/// How long a release may wait for something to travel with.
const DOZE: Duration = Duration::from_millis(2);
/// How long a closing client waits for its goodbye to be taken.
const FAREWELL: Duration = Duration::from_secs(2);
const FRAME_BYTES: usize = 1 << 20;
const FRAME_MESSAGES: usize = 1024;
const CLOSED: &str = "the client was closed";

pub(super) struct Welcome {
    pub(super) cluster: ClusterId,
    pub(super) number: ClientNumber,
    pub(super) dashboard_link: Option<String>,
    received: u64,
}

struct Opened {
    link: Link,
    welcome: Welcome,
    /// What came in the same frame as the welcome.
    rest: Vec<ToClient>,
}

enum Break {
    Link(LinkError),
    /// Dialling again is useless.
    Final(String),
}

impl From<LinkError> for Break {
    fn from(error: LinkError) -> Self {
        Self::Link(error)
    }
}

/// Pauses that grow, for trying something again.
pub(super) struct Backoff(Duration);

impl Backoff {
    pub(super) fn new() -> Self {
        Self(Duration::from_millis(5))
    }

    pub(super) async fn pause(&mut self) {
        sleep(self.0).await;
        self.0 = (self.0 * 2).min(Duration::from_millis(250));
    }
}

async fn dial(
    address: &Address,
    secret: &Secret,
    hello: &ClientHello,
    silence: Duration,
) -> Result<Opened, Break> {
    let mut link = Link::connect(address, secret).await?;
    link.reader.set_patience(Some(silence));
    link.writer.send(&Hello::Client(hello.clone())).await?;
    let mut frame = link.reader.recv::<Vec<ToClient>>().await?.into_iter();
    match frame.next() {
        Some(ToClient::Welcome { cluster, number, received, dashboard_link }) => Ok(Opened {
            link,
            welcome: Welcome { cluster, number, dashboard_link, received },
            rest: frame.collect(),
        }),
        Some(ToClient::Close { reason }) => Err(Break::Final(reason)),
        _ => Err(LinkError::Malformed("a scheduler must begin with its welcome".into()).into()),
    }
}

/// Dials until the scheduler answers or refuses. Past `patience`, returns the last transient error.
async fn keep_dialling(
    address: &Address,
    secret: &Secret,
    hello: &ClientHello,
    patience: Duration,
    silence: Duration,
) -> Result<Opened, Break> {
    let (started, mut backoff) = (Instant::now(), Backoff::new());
    loop {
        // Even with no patience, a scheduler that is there gets time to answer.
        let left = patience.saturating_sub(started.elapsed()).max(Duration::from_secs(1));
        let dialled = timeout(left, dial(address, secret, hello, silence)).await;
        match dialled.unwrap_or(Err(LinkError::Silent(left).into())) {
            Err(Break::Link(error)) if error.is_transient() && started.elapsed() < patience => {
                backoff.pause().await
            }
            outcome => return outcome,
        }
    }
}

pub(super) async fn connect(
    address: Address,
    secret: Secret,
    settings: Settings,
) -> Result<Arc<Shared>, Error> {
    let hello = ClientHello { id: ClientId::random(), resumes: None };
    let (waited, silence) = (settings.connect_timeout, settings.silence_timeout);
    let opened = match keep_dialling(&address, &secret, &hello, waited, silence).await {
        Ok(opened) => opened,
        Err(Break::Link(LinkError::NothingAnswers { cause, .. })) => {
            return Err(Error::Unreachable { address, waited, cause: cause.to_string() });
        }
        Err(Break::Link(error)) if error.is_transient() => {
            return Err(Error::Unreachable { address, waited, cause: error.to_string() });
        }
        Err(Break::Link(error)) => return Err(error.into()),
        Err(Break::Final(reason)) => return Err(Error::Refused(reason)),
    };
    let shared = Arc::new(Shared::new(hello.id, address, secret, settings, &opened.welcome));
    tokio::spawn(Keeper(shared.clone()).run(opened));
    Ok(shared)
}

/// Keeps a client linked, and ends it when it cannot, even if its runtime is dropped.
struct Keeper(Arc<Shared>);

impl Drop for Keeper {
    fn drop(&mut self) {
        if self.0.forked().is_none() {
            self.0.end(RUNTIME_GONE);
        }
    }
}

/// What the writer is to do next.
#[derive(Default)]
struct Outgoing {
    frame: Vec<Arc<FromClient>>,
    borrowed: Vec<Borrowed>,
    last: bool,
}

impl Keeper {
    async fn run(self, opened: Opened) {
        let shared = &self.0;
        let housekeeping = async {
            while shared.closing.run_until_cancelled(sleep(Duration::from_millis(500))).await.is_some() {
                shared.release_idle_constants();
            }
            self.may_leave().await;
            sleep(FAREWELL).await;
        };
        let reason = tokio::select! {
            biased;
            reason = self.stay_linked(opened) => reason,
            () = housekeeping => CLOSED.into(),
        };
        shared.end(&reason);
    }

    /// Ends once the client is closing, and the work that is to outlive it is safe or given up.
    async fn may_leave(&self) {
        self.0.closing.cancelled().await;
        let safe = self.0.until(|shared| shared.state.lock().kept_work_is_safe());
        if timeout(self.0.settings.reconnect_timeout.max(FAREWELL), safe).await.is_err() {
            tracing::warn!("the scheduler did not confirm the tasks that were to outlive this client");
        }
    }

    async fn stay_linked(&self, mut opened: Opened) -> String {
        let Shared { id, cluster, address, secret, settings, .. } = &*self.0;
        let hello = ClientHello { id: *id, resumes: Some(*cluster) };
        loop {
            match self.serve(opened).await {
                Break::Link(_) if self.0.state.lock().requests.shutdown_sent() => {
                    return "the cluster was shut down".into();
                }
                Break::Link(error) if error.is_transient() => {
                    tracing::debug!(%address, %error, "the link broke")
                }
                Break::Link(error) => return format!("lost the scheduler at {address}: {error}"),
                Break::Final(reason) => return reason,
            }
            let patience = settings.reconnect_timeout;
            let dialled = tokio::select! {
                biased;
                () = self.may_leave() => return CLOSED.into(),
                dialled = keep_dialling(address, secret, &hello, patience, settings.silence_timeout) => dialled,
            };
            opened = match dialled {
                Ok(opened) => opened,
                Err(Break::Link(error)) if error.is_transient() => {
                    return format!(
                        "lost the scheduler at {address}, and it was not back within {patience:?}: {error}\n\
                         hint: a scheduler that is started again with the same --state-dir carries on"
                    );
                }
                Err(Break::Link(error)) => return format!("lost the scheduler at {address}: {error}"),
                Err(Break::Final(reason)) => return reason,
            };
        }
    }

    async fn serve(&self, Opened { link, welcome, rest }: Opened) -> Break {
        let shared = &self.0;
        self.0.set_refusing(None);
        let backlog = {
            let mut state = shared.state.lock();
            let backlog = state.outbox.cut();
            let same = (welcome.cluster, welcome.number) == (shared.cluster, shared.number);
            if !(same && state.outbox.resume(welcome.received)) {
                return Break::Final(format!(
                    "the scheduler at {} no longer has this client's tasks\n\
                     hint: give it a --state-dir to keep them across restarts",
                    shared.address
                ));
            }
            state.requests.resume();
            backlog
        };
        *shared.dashboard_link.lock() = welcome.dashboard_link;
        // Each link introduces the workers anew, and some may have gone meanwhile.
        shared.peers.lock().clear();
        let Link { reader, writer, .. } = link;
        let mut reading = pin!(self.read(reader, rest));
        let written = tokio::select! {
            biased;
            broken = &mut reading => return broken,
            written = self.write(writer, backlog) => written,
        };
        // The scheduler's last words may explain a failed write.
        match (timeout(FAREWELL, reading).await, written) {
            (_, Ok(())) => Break::Final(CLOSED.into()),
            (Ok(Break::Final(reason)), _) => Break::Final(reason),
            (_, Err(error)) => error.into(),
        }
    }

    async fn read(&self, mut reader: Reader, mut frame: Vec<ToClient>) -> Break {
        loop {
            if let Err(reason) = self.0.receive(frame) {
                return Break::Final(reason);
            }
            frame = match reader.recv().await {
                Ok(frame) => frame,
                Err(error) => return error.into(),
            };
        }
    }

    /// Ends without an error only after the goodbye.
    async fn write(&self, mut writer: whimbrel_protocol::Writer, backlog: u64) -> Result<(), LinkError> {
        let mut backlog = Some(backlog);
        let (mut doze, mut dozing) = (pin!(sleep(Duration::ZERO)), false);
        loop {
            let outgoing = self.take_outgoing(&mut backlog, dozing);
            if outgoing.frame.is_empty() {
                tokio::select! {
                    biased;
                    () = self.0.wake_writer.notified() => {}
                    () = &mut doze, if dozing => dozing = false,
                }
                continue;
            }
            for Borrowed { hold, after } in outgoing.borrowed {
                hold.shared().until(|owner| owner.state.lock().outbox.durable() >= after).await;
            }
            writer.send_all(&outgoing.frame).await?;
            if outgoing.last {
                return Ok(());
            }
            if !dozing {
                doze.as_mut().reset(time::Instant::now() + DOZE);
                dozing = true;
            }
        }
    }

    /// Takes what is due. `backlog` is the batch that [`FromClient::CaughtUp`] is still to follow.
    fn take_outgoing(&self, backlog: &mut Option<u64>, dozing: bool) -> Outgoing {
        let (mut outgoing, mut bytes) = (Outgoing::default(), 0);
        let mut state = self.0.state.lock();
        let closing = self.0.refusal().is_some();
        while bytes < FRAME_BYTES && outgoing.frame.len() < FRAME_MESSAGES {
            let sent = state.outbox.sent();
            if backlog.take_if(|backlog| sent >= *backlog).is_some() {
                outgoing.frame.push(Arc::new(FromClient::CaughtUp));
            } else if backlog.is_none()
                && let Some(request) = state.requests.next_unsent(sent)
            {
                outgoing.frame.push(Arc::new(request));
            } else if let Some(batch) =
                state.outbox.next_unsent(closing || !dozing, outgoing.frame.is_empty())
            {
                bytes += batch.bytes;
                outgoing.frame.push(batch.message);
                outgoing.borrowed.extend(batch.borrowed);
            } else {
                break;
            }
        }
        if outgoing.frame.is_empty() && closing && state.kept_work_is_safe() {
            outgoing.frame.push(Arc::new(FromClient::Goodbye));
            outgoing.last = true;
        }
        state.writer = match (outgoing.frame.is_empty(), dozing) {
            (false, _) => Writer::Busy,
            (true, true) => Writer::Dozing,
            (true, false) => Writer::Asleep,
        };
        outgoing
    }
}
