//! What can go wrong for a client.

use std::{sync::Arc, time::Duration};

use whimbrel_protocol::{
    Address,
    message::{Failure, FailureKind},
};

/// Why a call has no answer, or a future no value.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No scheduler was found within [`crate::Settings::connect_timeout`].
    #[error(
        "nothing answers at {address} after {waited:.1?}: {cause}\n\
         hint: check the address, or start a scheduler with \"whimbrel scheduler\""
    )]
    Unreachable { address: Address, waited: Duration, cause: String },
    /// The address, the secret or the protocol version is wrong.
    #[error("{cause}{hint}", cause = .0, hint = .0.hint().map(|hint| format!("\nhint: {hint}")).unwrap_or_default())]
    Link(Arc<whimbrel_protocol::Error>),
    /// The client was closed, or has lost its scheduler for good.
    #[error("{0}")]
    Disconnected(String),
    /// The request cannot be carried out.
    #[error("{0}")]
    Refused(String),
    /// A task has no result: it, or one of its inputs, failed or was cancelled.
    #[error(transparent)]
    Task(Arc<Failure>),
    /// A value cannot be serialised.
    #[error("{0}")]
    Encode(String),
    /// A result is not of the type that was asked for.
    #[error("{0}")]
    Decode(String),
}

impl Error {
    #[doc(hidden)]
    pub fn unexpected_reply() -> Self {
        whimbrel_protocol::Error::Malformed("the scheduler's reply does not fit the request".into()).into()
    }

    /// How the task failed, if this is the error of a task.
    pub fn kind(&self) -> Option<FailureKind> {
        match self {
            Self::Task(failure) => Some(failure.kind),
            _ => None,
        }
    }
}

impl From<whimbrel_protocol::Error> for Error {
    fn from(error: whimbrel_protocol::Error) -> Self {
        Self::Link(Arc::new(error))
    }
}

impl From<Arc<Failure>> for Error {
    fn from(failure: Arc<Failure>) -> Self {
        Self::Task(failure)
    }
}
