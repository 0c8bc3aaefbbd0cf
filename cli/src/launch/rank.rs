//! A launched rank on its worker: it joins `whimbrel_launch` to the worker's processes and the communicator.

use std::{
    io,
    process::ExitStatus,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use whimbrel_collective::Communicator;
use whimbrel_launch::{Error, Launch, Peers, Process, Program, Worker};
use whimbrel_protocol::{
    Blob, Task,
    message::{PeerFailed, RankSpec, Stream},
};
use whimbrel_worker::{TaskContext, TaskError, command};

/// One rank of a launch, with the packed source if there is one.
pub(crate) const RANK: Task<(Launch, Option<Blob>), ()> = Task::new("whimbrel.launch");

/// What a rank tells its client beside its output. A gang's future fails before its other ranks have
/// stopped, and with the cause of whichever rank returns first.
#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    Began,
    Failing(String),
    Ended,
}

/// The first after standard error.
const INHERITED_DESCRIPTOR: i32 = 3;
const CHECK_EVERY: Duration = Duration::from_millis(20);

/// Each rank that runs in this process holds a receiver.
static RUNNING: LazyLock<watch::Sender<()>> = LazyLock::new(watch::Sender::default);

/// Waits until no rank runs in this process, so that none leaves a process or a folder behind.
pub(super) async fn all_ended() {
    RUNNING.closed().await;
}

pub(crate) fn run((launch, source): (Launch, Option<Blob>)) -> Result<(), TaskError> {
    let (spec, task) =
        whimbrel_worker::current_rank().zip(TaskContext::current()).ok_or("it runs only in a gang")?;
    let _running = RUNNING.subscribe();
    let worker = Here { spec, task };
    worker.tell(&Event::Began);
    let end = whimbrel_launch::run_rank(&launch, source.as_deref(), &worker.spec, &worker);
    worker.tell(&Event::Ended);
    match end {
        Err(echo @ (Error::Peer(_) | Error::Stopped)) => Err(PeerFailed(echo.to_string()).into()),
        end => Ok(end?),
    }
}

struct Here {
    spec: Arc<RankSpec>,
    task: TaskContext,
}

impl Here {
    fn tell(&self, event: &Event) {
        self.task.write(Stream::Event, &serde_json::to_vec(event).unwrap_or_default());
    }
}

impl Worker for Here {
    fn stop_requested(&self) -> bool {
        self.task.stop_requested()
    }

    fn join(&self) -> Result<Box<dyn Peers>, Error> {
        let mut communicator = Communicator::new(&self.spec);
        let (calls, called) = mpsc::channel::<Vec<u8>>();
        let answers = Background::start(move |stop, answers| {
            communicator.stop_when(move || stop.load(Relaxed));
            for own in called {
                let _ = answers.send(communicator.allgather_bytes(&own));
            }
        })?;
        Ok(Box::new(Gang { calls, answers }))
    }

    fn start(&self, program: Program) -> io::Result<Box<dyn Process>> {
        let mut process = command::Process::new(&program.command[0]);
        process.args(&program.command[1..]).directory(&program.directory);
        for (name, value) in &program.environment {
            process.env(name, value);
        }
        if let Some((variable, descriptor)) = program.descriptor {
            process.env(variable, INHERITED_DESCRIPTOR.to_string()).inherit(descriptor, INHERITED_DESCRIPTOR);
        }
        if let Some(helper) = program.helper {
            process.prefix(format!("{helper}: "));
        }
        let task = self.task.clone();
        Ok(Box::new(Background::start(move |stop, end| {
            let ended = process.run_until(&task, || stop.load(Relaxed));
            let _ = end.send(ended.map(|ended| ended.status).map_err(io::Error::other));
        })?))
    }

    fn warn(&self, line: &str) {
        self.task.write(Stream::Stderr, format!("{line}\n").as_bytes());
    }

    fn failing(&self, cause: &Error) {
        if !matches!(cause, Error::Peer(_)) && !self.stop_requested() {
            self.tell(&Event::Failing(format!(
                "rank {} of {}: {cause}",
                self.spec.place.rank, self.spec.place.size
            )));
        }
    }
}

/// A thread for calls that block, so that the rank's own can watch several things. Dropping it raises the
/// thread's flag, and waits for the thread.
struct Background<T> {
    stop: Arc<AtomicBool>,
    results: Receiver<T>,
    thread: Option<JoinHandle<()>>,
}

impl<T: Send + 'static> Background<T> {
    fn start(work: impl FnOnce(Arc<AtomicBool>, Sender<T>) + Send + 'static) -> io::Result<Self> {
        let (stop, (sender, results)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let flag = stop.clone();
        let thread = thread::Builder::new().name("whimbrel-launch".into()).spawn(|| work(flag, sender))?;
        Ok(Self { stop, results, thread: Some(thread) })
    }

    fn next(&self, patience: Duration) -> io::Result<Option<T>> {
        match self.results.recv_timeout(patience) {
            Err(RecvTimeoutError::Disconnected) => Err(io::Error::other("a thread of the rank panicked")),
            result => Ok(result.ok()),
        }
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Process for Background<io::Result<ExitStatus>> {
    fn wait(&mut self, patience: Duration) -> io::Result<Option<ExitStatus>> {
        self.next(patience)?.transpose()
    }
}

struct Gang {
    /// Dropped first, which ends the thread's loop.
    calls: Sender<Vec<u8>>,
    answers: Background<Result<Vec<Vec<u8>>, whimbrel_collective::Error>>,
}

impl Peers for Gang {
    fn allgather(
        &mut self,
        own: &[u8],
        check: &mut dyn FnMut() -> Result<(), Error>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let _ = self.calls.send(own.into());
        loop {
            match self.answers.next(CHECK_EVERY)? {
                None => check()?,
                Some(Ok(all)) => return Ok(all),
                Some(Err(whimbrel_collective::Error::Peer(error))) => {
                    return check().and(Err(Error::Peer(error.to_string())));
                }
                Some(Err(error)) => return Err(io::Error::other(error.to_string()).into()),
            }
        }
    }
}
