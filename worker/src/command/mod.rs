//! Programs that a task runs, as process trees that never outlive it or its worker.
//!
//! ```no_run
//! use whimbrel_worker::{Registry, Task, TaskContext, command::Process};
//!
//! const PACK: Task<(String,), bool> = Task::new("pack");
//! Registry::new().register(PACK, |(path,)| {
//!     let task = TaskContext::current().ok_or("not a task")?;
//!     Ok(Process::new("gzip").args([path]).run(&task)?.success())
//! });
//! ```

mod keeper;
mod supervise;
pub(crate) mod task;

use std::{
    ffi::OsStr,
    fmt, io,
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

pub(crate) use self::keeper::Keeper;
use self::{keeper::Watch, supervise::Tree};
use crate::{TaskContext, process::signal_name, signals::SIGNAL_SPREAD};

/// How long a start waits for other commands to give back descriptors or processes.
const SHORTAGE_PATIENCE: Duration = Duration::from_secs(600);
const SHORTAGE_PAUSE: Duration = Duration::from_millis(5);

/// A program to run. It reads nothing, and what it writes goes to its task's log and client.
#[derive(Debug)]
pub struct Process {
    command: Command,
    inherited: Vec<(OwnedFd, RawFd)>,
    prefix: String,
    captures: bool,
}

/// How a process ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ended {
    pub status: ExitStatus,
    /// It was ended because its task, or the caller, asked to stop.
    pub stopped: bool,
    /// The last 2 KiB of its standard error.
    pub stderr_tail: String,
    captured: Vec<u8>,
}

/// Why a process could not be run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CommandError {
    #[error(
        "there is no program {0:?} on this worker\nhint: a command runs with no shell; check its name and the worker's PATH"
    )]
    NoProgram(PathBuf),
    #[error(
        "the directory {0:?} does not exist on this worker\nhint: a command runs in its caller's directory, so workers need the same path"
    )]
    NoDirectory(PathBuf),
    #[error("cannot run {program:?}: {cause}")]
    Failed { program: PathBuf, cause: io::Error },
}

impl Ended {
    pub fn success(&self) -> bool {
        self.status.success()
    }

    /// By a SIGTERM that was not ours. A shell passes that on as its exit code.
    fn was_terminated(&self) -> bool {
        !self.stopped
            && (self.status.signal() == Some(libc::SIGTERM)
                || self.status.code() == Some(128 + libc::SIGTERM))
    }
}

/// Such as `exited with code 3`, or `was killed by SIGSEGV`.
impl fmt::Display for Ended {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status.signal() {
            Some(signal) => write!(f, "was killed by {}", signal_name(signal)),
            None => write!(f, "exited with code {}", self.status.code().unwrap_or(-1)),
        }
    }
}

impl Process {
    /// A name with no slash is looked up in `PATH`.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self { command: Command::new(program), inherited: Vec::new(), prefix: String::new(), captures: false }
    }

    pub fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.command.args(arguments);
        self
    }

    /// Sets a variable, beside those of the worker.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.command.env(name, value);
        self
    }

    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        self.command.env_remove(name);
        self
    }

    /// The default is the worker's working directory.
    pub fn directory(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.command.current_dir(path);
        self
    }

    /// Gives the process this descriptor under `number`, which is 3 or more. It is closed here once
    /// the process has started.
    pub fn inherit(&mut self, descriptor: OwnedFd, number: RawFd) -> &mut Self {
        self.inherited.push((descriptor, number));
        self
    }

    /// Puts this text before each line that it writes.
    pub fn prefix(&mut self, text: impl Into<String>) -> &mut Self {
        self.prefix = text.into();
        self
    }

    /// Runs it to its end, and ends what it leaves behind.
    ///
    /// When the task is asked to stop, the whole tree gets SIGTERM, and 2 s later SIGKILL.
    pub fn run(&mut self, task: &TaskContext) -> Result<Ended, CommandError> {
        self.run_until(task, || false)
    }

    /// Like [`Self::run`], and also stops it once `stop` holds, which is asked at least every 20 ms.
    pub fn run_until(
        &mut self,
        task: &TaskContext,
        mut stop: impl FnMut() -> bool,
    ) -> Result<Ended, CommandError> {
        let mut stop = || task.stop_requested() || stop();
        let started =
            self.place_descriptors().and_then(|()| self.start_when_possible(task.keeper(), &mut stop));
        self.inherited.clear();
        let ended = started.and_then(|(child, watch)| {
            Tree::new(child, watch, task, self.prefix.as_bytes(), self.captures).supervise(&mut stop)
        });
        if ended.as_ref().is_ok_and(Ended::was_terminated) {
            thread::sleep(SIGNAL_SPREAD);
        }
        ended.map_err(|cause| self.explain(cause))
    }

    fn place_descriptors(&mut self) -> io::Result<()> {
        let Some(highest) = self.inherited.iter().map(|(_, number)| *number).max() else { return Ok(()) };
        // Above all of the numbers, none is overwritten before it has been copied.
        for (descriptor, _) in &mut self.inherited {
            *descriptor = rustix::io::fcntl_dupfd_cloexec(&*descriptor, highest.saturating_add(1))?;
        }
        let moves: Vec<_> = self.inherited.iter().map(|(from, to)| (from.as_raw_fd(), *to)).collect();
        let place = move || {
            // SAFETY: it only changes the descriptor table of the child.
            let failed = moves.iter().any(|(from, to)| unsafe { libc::dup2(*from, *to) } < 0);
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        // SAFETY: `place` calls only `dup2`, which is safe between fork and exec.
        unsafe { self.command.pre_exec(place) };
        Ok(())
    }

    fn start_when_possible<'a>(
        &mut self,
        keeper: &'a Keeper,
        stop: &mut dyn FnMut() -> bool,
    ) -> io::Result<(Child, Watch<'a>)> {
        let began = Instant::now();
        loop {
            match self.start(keeper) {
                Err(error) if is_shortage(&error) && began.elapsed() < SHORTAGE_PATIENCE && !stop() => {
                    thread::sleep(SHORTAGE_PAUSE)
                }
                started => return started,
            }
        }
    }

    fn start<'a>(&mut self, keeper: &'a Keeper) -> io::Result<(Child, Watch<'a>)> {
        let watch = keeper.watch()?;
        self.command.env(keeper.marker(), &watch.serial).process_group(0);
        let child =
            self.command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        watch.set_group(child.id());
        Ok((child, watch))
    }

    fn explain(&self, cause: io::Error) -> CommandError {
        let program = PathBuf::from(self.command.get_program());
        let directory = self.command.get_current_dir();
        let in_place = directory.unwrap_or(Path::new("")).join(&program);
        match directory.filter(|directory| !directory.is_dir()) {
            Some(directory) => CommandError::NoDirectory(directory.into()),
            None if cause.kind() != io::ErrorKind::NotFound => CommandError::Failed { program, cause },
            None if program.components().count() > 1 && in_place.is_file() => {
                let cause = io::Error::other("the interpreter that its first line names does not exist");
                CommandError::Failed { program, cause }
            }
            None => CommandError::NoProgram(program),
        }
    }
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN))
}
