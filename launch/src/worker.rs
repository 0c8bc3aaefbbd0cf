//! What a rank needs of the worker that it runs on.

use std::{collections::BTreeMap, io, os::fd::OwnedFd, path::PathBuf, process::ExitStatus, time::Duration};

use crate::Error;

pub trait Worker {
    /// Whether the rank is to end, because its gang failed or was cancelled.
    fn stop_requested(&self) -> bool;

    /// Joins the other ranks.
    fn join(&self) -> Result<Box<dyn Peers>, Error>;

    /// Starts a process whose output is the rank's.
    fn start(&self, program: Program) -> io::Result<Box<dyn Process>>;

    /// Adds a line to the rank's standard error.
    fn warn(&self, line: &str);

    /// Hears why the rank fails while its helpers still run. Their end may make other ranks fail, and
    /// those may be quicker to return.
    fn failing(&self, cause: &Error);
}

/// All ranks of the gang.
pub trait Peers {
    /// What each rank gave, by rank. While it waits it calls `check` now and then, and ends with its error.
    fn allgather(
        &mut self,
        own: &[u8],
        check: &mut dyn FnMut() -> Result<(), Error>,
    ) -> Result<Vec<Vec<u8>>, Error>;
}

/// Dropping it ends it, with all that it started.
pub trait Process {
    /// How it ended, or `None` if it still runs after that long.
    fn wait(&mut self, patience: Duration) -> io::Result<Option<ExitStatus>>;
}

/// A process that is yet to start.
#[derive(Debug)]
pub struct Program {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Added to the worker's own.
    pub environment: BTreeMap<String, String>,
    pub directory: PathBuf,
    /// A descriptor to inherit, and the variable that is to hold its number.
    pub descriptor: Option<(&'static str, OwnedFd)>,
    /// What a helper is called. Its lines are marked with it.
    pub helper: Option<&'static str>,
}
