//! Gangs: tasks that start together and fail together, and what each of their ranks is told.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Address, Digest, Secret};

/// The resource whose units are devices, each known to a task by its place in `CUDA_VISIBLE_DEVICES`.
pub const GPU: &str = "GPU";

/// The most ranks that a gang may have.
pub const MAX_GANG_SIZE: u32 = 1024;

/// Names one attempt of one gang. A retry has another, and so has an attempt by a restarted scheduler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GangToken(pub Digest);

impl fmt::Display for GangToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Whom a rank may connect to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Topology {
    /// Any other rank.
    #[default]
    Mesh,
    /// Only a hub.
    Star,
}

impl Topology {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Mesh => "mesh",
            Self::Star => "star",
        }
    }
}

impl FromStr for Topology {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = [Self::Mesh, Self::Star].into_iter().find(|topology| topology.as_str() == text);
        known.ok_or_else(|| format!("there is no topology {text:?}; use \"mesh\" or \"star\""))
    }
}

/// How a gang's ranks are placed, and what they are told of it.
///
/// A gang is submitted as a row for each rank, then a row of [`super::Runtime::List`] that has them as
/// its inputs. The options of all those rows hold this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GangShape {
    /// As few ranks on each worker as the cluster's size allows, and not as few hosts as possible.
    pub spread: bool,
    pub topology: Topology,
    pub framework: Option<String>,
}

/// Where one rank runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RankHost {
    /// The host in its worker's address, at which others reach it. It is `127.0.0.1` for a worker
    /// that listens on no network.
    pub host: String,
    /// What its machine calls itself.
    pub hostname: String,
}

/// A rank's place in one attempt of its gang.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rank {
    pub token: GangToken,
    pub rank: u32,
    pub size: u32,
    /// Its place among the ranks whose [`RankHost`] equals its own, in order of rank.
    pub local_rank: u32,
    pub local_size: u32,
    /// By rank. In a star a rank is told only of itself, and the other entries are empty.
    pub hosts: Arc<[RankHost]>,
    pub topology: Topology,
    pub framework: Option<String>,
}

impl Rank {
    /// Where this rank itself runs.
    pub fn host(&self) -> &RankHost {
        &self.hosts[self.rank as usize]
    }
}

/// All that a running rank knows: its place, which the scheduler chose, and what its worker adds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankSpec {
    pub place: Rank,
    /// Its GPUs, as the entries of `CUDA_VISIBLE_DEVICES`. It has none unless it booked some.
    pub devices: Vec<String>,
    /// Its worker's own address.
    pub worker: Address,
    /// The address at which its worker reaches the scheduler.
    pub scheduler: Address,
    pub secret: Secret,
}
