//! Why a cluster did not start, or did not change its size.

/// The error of the part that failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Secret(#[from] whimbrel_protocol::Error),
    #[error(transparent)]
    Scheduler(#[from] whimbrel_scheduler::Error),
    #[error(transparent)]
    Worker(#[from] whimbrel_worker::Error),
    #[error("the cluster is closed")]
    Closed,
}

impl Error {
    /// What the user can do about it.
    pub fn hint(&self) -> Option<String> {
        match self {
            Self::Secret(error) => error.hint().map(Into::into),
            Self::Scheduler(error) => error.hint().map(Into::into),
            Self::Worker(error) => error.hint(),
            Self::Closed => None,
        }
    }
}
