//! Why a collective call failed.

use serde::{Deserialize, Serialize};
use whimbrel_protocol::message::PeerFailed;

/// After `Mismatch`, `Invalid` and `Value` the communicator is still good. After any other error each
/// later call fails in the same way.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the ranks made different calls: {0}")]
    Mismatch(String),
    /// This rank's own arguments make no sense.
    #[error("{0}")]
    Invalid(String),
    #[error("a value from rank {rank} is not of the type that this rank expects: {reason}")]
    Value { rank: u32, reason: String },
    /// Another rank has returned, died or given up. A gang reports what happened to that rank, if it
    /// failed, in place of this error.
    #[error("the collective call cannot finish")]
    Peer(#[source] PeerFailed),
    /// The hub or another rank cannot be reached.
    #[error("{0}")]
    Link(String),
    #[error("the collective call was cancelled")]
    Cancelled,
}

/// What ends a communicator. Its neighbours are told, and tell theirs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Fault {
    /// The link to this rank ended with no word of why.
    Lost(u32),
    Peer(String),
    Link(String),
    Cancelled,
}

impl Fault {
    /// As the other ranks see this fault of `rank`.
    pub(crate) fn retold(&self, rank: u32) -> Self {
        match self {
            Self::Lost(_) | Self::Peer(_) => self.clone(),
            Self::Link(reason) => Self::Peer(format!("rank {rank} gave up: {reason}")),
            Self::Cancelled => Self::Peer(format!("rank {rank} was cancelled")),
        }
    }

    pub(crate) fn out_of_step(peer: u32) -> Self {
        Self::Link(format!("rank {peer} sent something that does not belong to this call"))
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Lost(rank) => {
                Self::Peer(PeerFailed(format!("rank {rank} has died, or the link to it is broken")))
            }
            Fault::Peer(reason) => Self::Peer(PeerFailed(reason)),
            Fault::Link(reason) => Self::Link(reason),
            Fault::Cancelled => Self::Cancelled,
        }
    }
}
