//! The scheduler's own Python executor, which runs `run_on_scheduler` and scheduler plugins.
//!
//! It starts on first use, and again after it died. Calls come through a tunnel to
//! [`WorkerId::SCHEDULER`], and go to the process over the socket that is its standard input.

use std::{
    io::{self, Write},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::PathBuf,
    process::Command,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::{process::Child, sync::oneshot, task::spawn_blocking, time::timeout};
use whimbrel_protocol::{
    Address, Blob, Error, Link, Listener, Secret, WorkerId, frame,
    message::{DataReply, DataRequest, Failure, FailureKind},
};

use crate::links::Links;

const WAIT_EVERY: Duration = Duration::from_secs(1);
/// How long plugins may take to close.
const CLOSE_GRACE: Duration = Duration::from_secs(2);

/// The session comes first, so that Ctrl-C in the scheduler's terminal never reaches the executor.
const BOOTSTRAP: &str = "\
import posix, sys
posix.setsid()
sys.path[:0] = sys.argv[1:]
import whimbrel
del sys.path[:len(sys.argv) - 1], sys.argv[1:]
from whimbrel._executor.scheduler import main
main()";

/// The first frame to the executor: the scheduler's address, one that it can surely dial, and the
/// secret. Each later frame is a number and a call, and is answered by that number and an [`Outcome`].
pub type Greeting = (Address, Address, Secret);
pub type Outcome = Result<Blob, Arc<Failure>>;

/// The calls that wait for answers, or `None` once the executor has died.
type Waiting = Arc<Mutex<Option<FxHashMap<u64, oneshot::Sender<Outcome>>>>>;

pub(crate) struct Executor {
    python: Option<PathBuf>,
    package_folder: Option<PathBuf>,
    address: Address,
    state: tokio::sync::Mutex<State>,
}

#[derive(Default)]
struct State {
    door: Option<Address>,
    process: Option<Process>,
    last_call: u64,
}

struct Process {
    socket: Arc<Mutex<UnixStream>>,
    waiting: Waiting,
}

impl Executor {
    pub(crate) fn new(config: &crate::Config, address: Address) -> Self {
        let (python, package_folder) = (config.python.clone(), config.package_folder.clone());
        Self { python, package_folder, address, state: Default::default() }
    }

    /// Answers as a worker's port does, but only calls.
    pub(crate) async fn serve(&self, mut link: Link, links: &Links) -> Result<(), Error> {
        loop {
            let reply = match link.reader.recv().await? {
                DataRequest::Identify => DataReply::Identity(WorkerId::SCHEDULER),
                DataRequest::Call(payload) => {
                    let mut call = std::pin::pin!(self.call(payload, links));
                    loop {
                        match timeout(WAIT_EVERY, &mut call).await {
                            Ok(outcome) => break outcome.map_or_else(DataReply::Failed, DataReply::Returned),
                            Err(_) => link.writer.send(&DataReply::Wait).await?,
                        }
                    }
                }
                _ => return Err(Error::Malformed("a scheduler stores no results".into())),
            };
            link.writer.send(&reply).await?;
        }
    }

    async fn call(&self, payload: Blob, links: &Links) -> Outcome {
        let (reply, answer) = oneshot::channel();
        self.deliver(payload, reply, links).await?;
        let ended = |_| Failure::shared(FailureKind::Crashed, "the scheduler's executor ended");
        answer.await.map_err(ended)?
    }

    async fn deliver(
        &self,
        payload: Blob,
        reply: oneshot::Sender<Outcome>,
        links: &Links,
    ) -> Result<(), Arc<Failure>> {
        let state = &mut *self.state.lock().await;
        let process = match state.process.take().filter(|process| process.waiting.lock().is_some()) {
            Some(process) => process,
            None => self.start(&mut state.door, links).await?,
        };
        state.last_call += 1;
        let (number, socket) = (state.last_call, process.socket.clone());
        process.waiting.lock().as_mut().map(|waiting| waiting.insert(number, reply));
        state.process = Some(process);
        // A failure to write means that the executor has died, which its watcher reports.
        spawn_blocking(move || drop(send(&mut socket.lock(), &(number, payload))));
        Ok(())
    }

    async fn start(&self, door: &mut Option<Address>, links: &Links) -> Result<Process, Arc<Failure>> {
        let Some(python) = &self.python else {
            let message = "this scheduler runs no Python\nhint: start it with --python PATH";
            return Err(Failure::shared(FailureKind::Refused, message));
        };
        let failed = |error: &dyn std::fmt::Display| {
            let message = format!("the scheduler could not start {}: {error}", python.display());
            Failure::shared(FailureKind::Refused, message)
        };
        let door = match door {
            Some(door) => door,
            None => {
                let listener =
                    Listener::bind(&Address::fresh_unix()).await.map_err(|error| failed(&error))?;
                let address = listener.address().clone();
                links.spawn(links.clone().accept(listener));
                door.insert(address)
            }
        };
        let mut command = Command::new(python);
        command.args(["-P", "-c", BOOTSTRAP]).args(&self.package_folder);
        let greeting = (self.address.clone(), door.clone(), links.secret().clone());
        Process::spawn(command, &greeting, links).map_err(|error| failed(&error))
    }
}

impl Process {
    fn spawn(mut command: Command, greeting: &Greeting, links: &Links) -> io::Result<Self> {
        let (mut socket, theirs) = UnixStream::pair()?;
        send(&mut socket, greeting)?;
        command.stdin(OwnedFd::from(theirs));
        let child = tokio::process::Command::from(command).kill_on_drop(true).spawn()?;
        let waiting: Waiting = Arc::new(Mutex::new(Some(FxHashMap::default())));
        let (mut reader, answered) = (socket.try_clone()?, waiting.clone());
        std::thread::Builder::new().name("whimbrel-answers".into()).spawn(move || {
            while let Ok((number, outcome)) = frame::read_blocking::<(u64, Outcome)>(&mut reader) {
                if let Some(reply) = answered.lock().as_mut().and_then(|waiting| waiting.remove(&number)) {
                    let _ = reply.send(outcome);
                }
            }
        })?;
        links.spawn(watch(child, socket.try_clone()?, waiting.clone(), links.clone()));
        Ok(Self { socket: Arc::new(Mutex::new(socket)), waiting })
    }
}

/// Fails the calls that the executor leaves unanswered, and ends it with the scheduler.
async fn watch(mut child: Child, socket: UnixStream, waiting: Waiting, links: Links) {
    let status = links.until_stopped(child.wait()).await;
    let _ = socket.shutdown(Shutdown::Both);
    let message = match status {
        Some(Ok(status)) => format!("the scheduler's executor ended ({status})"),
        _ => "the scheduler's executor ended".into(),
    };
    let failure = Failure::shared(FailureKind::Crashed, message);
    let unanswered = waiting.lock().take();
    unanswered.into_iter().flatten().for_each(|(_, reply)| drop(reply.send(Err(failure.clone()))));
    if timeout(CLOSE_GRACE, child.wait()).await.is_err() {
        let _ = child.kill().await;
    }
}

/// Writes one frame to the link between a scheduler and its executor.
pub fn send(socket: &mut UnixStream, message: &impl serde::Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::encode(message, &mut bytes).map_err(io::Error::other)?;
    socket.write_all(&bytes)
}
