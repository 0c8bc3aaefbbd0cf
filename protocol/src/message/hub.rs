//! Between a rank and the hub, the part of the scheduler that joins two ranks' links.
//!
//! Each of the two dials the scheduler and names the other. The hub sends [`HubReply::Waiting`] at least
//! once a second, and then one other reply. After [`HubReply::Joined`] it only copies bytes.

use serde::{Deserialize, Serialize};

use super::GangToken;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HubHello {
    pub token: GangToken,
    pub purpose: Purpose,
    pub rank: u32,
    pub peer: u32,
}

/// Only links with the same purpose are joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    Collectives,
    /// A connection to a framework's server.
    Forward,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum HubReply {
    Waiting,
    Joined,
    /// This rank of the gang has ended, so no call that needs all ranks can finish.
    RankEnded(u32),
    /// The gang's attempt is over, or is being stopped.
    GangEnded,
}

/// The error of a rank that fails only because another has ended. Where it is a rank's error, or among
/// that error's sources, the gang looks to the other ranks for the first cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct PeerFailed(pub String);
