//! Executors that run apart from the daemon, and both ends of the link to them.
//!
//! Jobs go down a work socket that an idle slot reads. Orders go down a control socket that a thread
//! of its own reads, so that they arrive whatever the slots do. All that comes back goes through a
//! ring in shared memory, which also holds a claim word for each job.
//!
//! Nothing here knows Python. The extension module drives an [`Endpoint`].

mod daemon;
mod endpoint;
mod family;
mod linux;
mod region;
mod socket;
mod wire;

use std::{
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::PathBuf,
    process::Command,
};

use self::daemon::Life;
#[doc(hidden)]
pub use self::{
    endpoint::{Definition, Endpoint, Given, Order, Product, Started, Written},
    linux::{TreeUsage, become_executor, end_process_tree, tree_usage},
    wire::Identity,
};
pub(crate) use self::{family::Family, linux::signal_name};
use crate::executor::{Executor, Host, Launcher, Setup};

/// The session comes first, so that Ctrl-C in the daemon's terminal never reaches an executor. The
/// package's folder is searched for the package alone.
const BOOTSTRAP: &str = "\
import posix, sys
posix.setsid()
sys.path[:0] = sys.argv[1:]
import whimbrel
del sys.path[:len(sys.argv) - 1], sys.argv[1:]
from whimbrel._executor import main
main()";

/// Starts each executor as a process of a Python interpreter that has `whimbrel` installed.
#[derive(Clone, Debug)]
pub struct PythonProcess {
    python: PathBuf,
    package_folder: Option<PathBuf>,
}

impl PythonProcess {
    pub fn new(python: impl Into<PathBuf>) -> Self {
        Self { python: python.into(), package_folder: None }
    }

    /// Imports the `whimbrel` package from this folder, whatever else the interpreter would find.
    pub fn package_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { package_folder: Some(folder.into()), ..self }
    }
}

impl Launcher for PythonProcess {
    fn launch(&self, setup: &Setup, host: Host) -> Box<dyn Executor> {
        let mut command = Command::new(&self.python);
        // With `-P`, a file in the working folder cannot stand in for a module that we import.
        command.args(["-P", "-c", BOOTSTRAP]).args(&self.package_folder);
        command.envs(setup.environment.iter().cloned());
        daemon::launch(setup, host, |control| Life::spawn(command, control))
    }

    fn can_kill(&self) -> bool {
        true
    }
}

/// Starts each executor on threads of this process, over the same link as a process has.
///
/// The function gets the socket for [`Endpoint::connect`], and must not block.
#[doc(hidden)]
pub struct InProcess<F>(pub F);

impl<F: Fn(OwnedFd) + Send + Sync + 'static> Launcher for InProcess<F> {
    fn launch(&self, setup: &Setup, host: Host) -> Box<dyn Executor> {
        daemon::launch(setup, host, |control: UnixStream| {
            self.0(control.into());
            Ok(Life::Threads)
        })
    }

    fn can_kill(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests;
