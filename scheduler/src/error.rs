//! Why a scheduler does not start.

use std::{io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Link(#[from] whimbrel_protocol::Error),
    #[error("the dashboard cannot listen at {address} ({cause})")]
    Dashboard { address: String, cause: io::Error },
    #[error("the dashboard's prefix {0:?} is no plain path")]
    BadPrefix(String),
    #[error("there is no trace in {}", .0.display())]
    NoTrace(PathBuf),
    #[error("the trace {} is damaged: {reason}", path.display())]
    BadTrace { path: PathBuf, reason: String },
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("another scheduler is using the state directory {}", .0.display())]
    StateInUse(PathBuf),
    #[error("{} is damaged at offset {offset}: {reason}", path.display())]
    Damaged { path: PathBuf, offset: u64, reason: String },
    #[error("{} has format version {found}, and this release reads up to version {known}", path.display())]
    NewerJournal { path: PathBuf, found: u32, known: u32 },
    #[error("this machine has no network interface named {0:?} with an address")]
    UnknownInterface(String),
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// What the user can do about it.
    pub fn hint(&self) -> Option<&'static str> {
        Some(match self {
            Self::Link(error) => return error.hint(),
            Self::Dashboard { .. } => {
                "choose another with --dashboard-address (port 0 takes a free one), or pass --no-dashboard"
            }
            Self::BadPrefix(_) => "use letters, digits and -_.~@ between slashes, as in /clusters/ours",
            Self::NoTrace(_) => "name the --state-dir of a scheduler that has run a task",
            Self::BadTrace { .. } => {
                "the scheduler writes a new one once it has run a task; its journal is not affected"
            }
            Self::StateInUse(_) => "stop that scheduler, or give this one a directory of its own",
            Self::Damaged { .. } => {
                "nothing was changed; restore the file from a backup, or start with an empty --state-dir"
            }
            Self::NewerJournal { .. } => "use the release of Whimbrel that wrote it, or a later one",
            _ => return None,
        })
    }
}
