//! Why a worker did not start, or ended.

use std::{path::PathBuf, sync::Arc, time::Duration};

/// Why a worker did not start, or ended.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Link(Arc<whimbrel_protocol::Error>),
    #[error("gave up on the scheduler after {}: {cause}", humantime::format_duration(*.waited))]
    NoScheduler { waited: Duration, cause: String },
    #[error("the scheduler refused this worker: {0}")]
    Refused(String),
    #[error("cannot write in the local directory {}: {cause}", path.display())]
    LocalDirectory { path: PathBuf, cause: Arc<std::io::Error> },
    #[error("{0}")]
    Setting(String),
    #[error("the worker was stopped from outside: its runtime ended, or it panicked")]
    Aborted,
}

impl From<whimbrel_protocol::Error> for Error {
    fn from(error: whimbrel_protocol::Error) -> Self {
        Self::Link(Arc::new(error))
    }
}

impl Error {
    /// What the user can do about it.
    pub fn hint(&self) -> Option<String> {
        let hint = match self {
            Self::Link(error) => error.hint()?,
            Self::NoScheduler { .. } => {
                "check the address, start a scheduler with \"whimbrel scheduler\", or raise --death-timeout"
            }
            Self::LocalDirectory { .. } => {
                "give --local-directory a folder on a local disk that you may write in"
            }
            Self::Refused(_) | Self::Setting(_) | Self::Aborted => return None,
        };
        Some(hint.into())
    }
}
