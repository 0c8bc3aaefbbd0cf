//! What the user asked to have launched.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

/// How a launch's processes find one another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Mode {
    /// Only Whimbrel's own variables
    Plain,
    /// MPICH and its relatives, through a PMI-1 server: mpi4py, Horovod
    Mpi,
    /// Open MPI, through its own mpirun but with no SSH
    Openmpi,
    /// torch.distributed's env:// rendezvous
    Torch,
    /// A bare jax.distributed.initialize()
    Jax,
    /// MXNet's scheduler and servers, beside the ranks
    ParameterServer,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        clap::ValueEnum::to_possible_value(self).map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

/// What every rank of a launch is sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub mode: Mode,
    /// The program and its arguments.
    pub command: Vec<String>,
    /// These prevail over the worker's variables, and over those that the mode sets.
    pub environment: BTreeMap<String, String>,
    /// Where the command runs, unless a source is shipped.
    pub directory: PathBuf,
    /// What a parameter server's scheduler and servers run, in place of MXNet.
    pub role_command: Option<Vec<String>>,
    /// How many slots each rank has.
    pub cpus: u32,
    /// How long a rank waits for the names of all hosts to resolve.
    pub resolve_timeout: Duration,
}

impl Launch {
    /// A variable that the user set, for this launch or for the worker.
    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        self.environment.get(name).cloned().or_else(|| std::env::var(name).ok())
    }
}
