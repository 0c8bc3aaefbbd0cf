//! Starts the daemons that a test needs, and ends them with it.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use whimbrel_client::{Client, Error, FailureKind, Secret, Settings, TaskFuture, WorkerInfo};
use whimbrel_protocol::{
    Address, SchedulerFile,
    message::{Reply, Request, Selection, TaskInfo},
};
use whimbrel_tests::tasks::{ADD, GATED};

const SECRET: &str = "only for the tests across processes";
/// It only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn secret() -> Secret {
    Secret::new(SECRET)
}

/// Waits for a condition that nothing announces.
#[track_caller]
pub(crate) fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    let (caller, started) = (std::panic::Location::caller(), Instant::now());
    async move {
        while !condition().await {
            assert!(started.elapsed() < PATIENCE / 2, "gave up waiting until {what}, at {caller}");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

pub(crate) struct Daemon(Child);

impl Daemon {
    fn start(program: &str, args: &[&str]) -> Self {
        let mut command = Command::new(program);
        command.args(args).env("WHIMBREL_SECRET", SECRET).stdin(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let log = BufReader::new(child.stderr.take().unwrap());
        // Through this process, so that the log is shown only with a test that fails.
        let pid = child.id();
        thread::spawn(move || log.lines().map_while(Result::ok).for_each(|line| eprintln!("[{pid}] {line}")));
        Self(child)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.0.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub(crate) fn kill(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }

    pub(crate) async fn exit(&mut self) -> ExitStatus {
        until("the daemon has exited", async || self.0.try_wait().unwrap().is_some()).await;
        self.0.wait().unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A scheduler, and a client of it. Workers belong to the test.
pub(crate) struct Cluster {
    pub(crate) client: Client,
    pub(crate) scheduler: Daemon,
    pub(crate) address: Address,
    flags: Vec<String>,
    folder: TempDir,
    _watchdog: mpsc::Sender<()>,
}

impl Cluster {
    pub(crate) async fn start() -> Self {
        Self::start_with(tempfile::tempdir().unwrap(), Vec::new()).await
    }

    /// One that soon gives up on a worker that it does not hear from.
    pub(crate) async fn impatient() -> Self {
        Self::with_flag("--worker-timeout=4s").await
    }

    pub(crate) async fn with_flag(flag: &str) -> Self {
        Self::start_with(tempfile::tempdir().unwrap(), vec![flag.into()]).await
    }

    pub(crate) async fn durable() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let flags = vec![format!("--state-dir={}", folder.path().join("state").display())];
        Self::start_with(folder, flags).await
    }

    async fn start_with(folder: TempDir, flags: Vec<String>) -> Self {
        let (scheduler, address) = start_scheduler(&folder, 0, &flags).await;
        let client = connect(&address, Settings::default()).await;
        let watchdog = watchdog(&client);
        Self { client, scheduler, address, flags, folder, _watchdog: watchdog }
    }

    /// Starts the scheduler again on its old port, after it was killed.
    pub(crate) async fn revive(&mut self) {
        let Address::Tcp { port, .. } = self.address else { panic!("{} has no port", self.address) };
        self.scheduler = start_scheduler(&self.folder, port, &self.flags).await.0;
    }

    pub(crate) async fn another_client(&self) -> Client {
        connect(&self.address, Settings::default()).await
    }

    /// A worker with one slot, once it has joined.
    pub(crate) async fn worker(&self, name: &str) -> Daemon {
        self.worker_with(&self.address, name, &[]).await
    }

    pub(crate) async fn worker_with(&self, scheduler: &Address, name: &str, flags: &[&str]) -> Daemon {
        let worker = self.start_worker(scheduler, name, flags);
        until("the worker has joined", async || self.find(name).await.is_some()).await;
        worker
    }

    pub(crate) fn start_worker(&self, scheduler: &Address, name: &str, flags: &[&str]) -> Daemon {
        let (scheduler, spill) = (scheduler.to_string(), self.folder.path().to_str().unwrap());
        let args = [&scheduler, "--nthreads=1", "--name", name, "--local-directory", spill];
        Daemon::start(env!("CARGO_BIN_EXE_test-worker"), &[&args, flags].concat())
    }

    pub(crate) async fn find(&self, worker: &str) -> Option<WorkerInfo> {
        self.client.workers().await.unwrap().into_iter().find(|info| info.spec.name == worker)
    }

    pub(crate) async fn tasks(&self) -> Vec<TaskInfo> {
        match self.client.raw().request(Request::Tasks(Selection::All)).await.unwrap() {
            Reply::Tasks(tasks) => tasks,
            other => panic!("{other:?} lists no tasks"),
        }
    }

    /// Waits until the scheduler knows no task, and no worker holds a result.
    pub(crate) async fn emptied(&self) {
        until("no task is left", async || self.tasks().await.is_empty()).await;
        let empty = |worker: &WorkerInfo| worker.replicas == 0 && worker.attempts == 0;
        until("no result is left", async || self.client.workers().await.unwrap().iter().all(empty)).await;
    }

    pub(crate) fn trace(&self, name: &str) -> Trace {
        Trace(self.folder.path().join(name))
    }
}

/// Closes the client of a test that hangs, so that what it awaits ends with an error.
fn watchdog(client: &Client) -> mpsc::Sender<()> {
    let ((alive, ended), core) = (mpsc::channel(), client.raw().clone());
    thread::spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            eprintln!("the test has hung for {PATIENCE:?}");
            drop(core.request(Request::Shutdown));
            drop(core.close());
        }
    });
    alive
}

async fn start_scheduler(folder: &TempDir, port: u16, flags: &[String]) -> (Daemon, Address) {
    let (file, port) = (folder.path().join("scheduler.json"), port.to_string());
    let _ = fs::remove_file(&file);
    let mut args = vec!["--no-dashboard", "--port", &port, "--scheduler-file", file.to_str().unwrap()];
    args.extend(flags.iter().map(String::as_str));
    let scheduler = Daemon::start(env!("CARGO_BIN_EXE_test-scheduler"), &args);
    let read = || SchedulerFile::read(&file).unwrap();
    until("the scheduler listens", async || read().is_some()).await;
    (scheduler, read().unwrap())
}

pub(crate) async fn connect(address: &Address, settings: Settings) -> Client {
    Client::connect_with(address, secret(), settings).await.unwrap()
}

/// The file in which tasks record their runs, and the gate that holds them up.
pub(crate) struct Trace(pub(crate) PathBuf);

impl Trace {
    /// The process id of each run so far.
    pub(crate) fn runs(&self) -> Vec<u32> {
        fs::read_to_string(&self.0).unwrap_or_default().lines().map(|pid| pid.parse().unwrap()).collect()
    }

    pub(crate) async fn started(&self, runs: usize) {
        until("the tasks have started", async || self.runs().len() >= runs).await;
    }

    /// A task that has started, and returns `value` once the gate opens.
    pub(crate) async fn occupy(&self, client: &Client, value: i64) -> TaskFuture<i64> {
        let runs = self.runs().len();
        let future = client.submit(GATED, (&self.0, value));
        self.started(runs + 1).await;
        future
    }

    pub(crate) fn open(&self) {
        fs::write(self.0.with_extension("open"), "").unwrap();
    }

    pub(crate) async fn stopped(&self) {
        until("the task has stopped", async || self.0.with_extension("stopped").exists()).await;
    }
}

/// The sum by a tree of additions, of which only the root stays held.
pub(crate) fn tree(client: &Client, mut level: Vec<TaskFuture<i64>>) -> TaskFuture<i64> {
    while level.len() > 1 {
        let add = |pair: &[TaskFuture<i64>]| match pair {
            [a, b] => client.submit(ADD, (a, b)),
            _ => pair[0].clone(),
        };
        level = level.chunks(2).map(add).collect();
    }
    level.remove(0)
}

#[track_caller]
pub(crate) fn assert_failed<T: std::fmt::Debug>(outcome: Result<T, Error>, kind: FailureKind, words: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), Some(kind), "{error}");
    assert!(error.to_string().contains(words), "{words:?} is missing from: {error}");
}
