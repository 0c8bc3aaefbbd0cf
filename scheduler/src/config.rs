//! How a scheduler is set up.

use std::{path::PathBuf, time::Duration};

use whimbrel_protocol::{Address, Secret};

use crate::machine::Settings;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    pub address: Address,
    pub secret: Secret,
    /// `host:port`, `:port` or `port`; with no host, loopback. By default there is no dashboard.
    pub dashboard_address: Option<String>,
    /// A path under which the dashboard is served, for a proxy that passes its prefix on. The default is none.
    pub dashboard_prefix: String,
    /// Where to keep the journal that lets a scheduler carry on after `kill -9`.
    pub state_dir: Option<PathBuf>,
    /// Where to write the address for workers and clients.
    pub scheduler_file: Option<PathBuf>,
    /// How often a task may crash its executor or worker and still be tried again. The default is 3.
    pub allowed_failures: u32,
    /// How long a worker may be silent before its work is redone. The default is 30 seconds.
    pub worker_timeout: Duration,
    /// How long a client may be away before its tasks are released. The default is 60 seconds.
    pub client_timeout: Duration,
    /// End the cluster once no task has been under way for this long. By default it never ends so.
    pub idle_timeout: Option<Duration>,
    /// How much of the scheduler's memory one client's tasks may take, at about 350 bytes each and their
    /// arguments, before its next are refused. The default is half of the host's memory.
    pub client_memory_bytes: u64,
    /// The interpreter for `run_on_scheduler`, which needs the `whimbrel` package. By default there is none.
    pub python: Option<PathBuf>,
    /// Where that interpreter finds the package, whatever else it would find.
    #[doc(hidden)]
    pub package_folder: Option<PathBuf>,
}

impl Config {
    pub fn new(address: Address, secret: Secret) -> Self {
        let Settings { allowed_failures, worker_timeout, client_timeout, idle_timeout, .. } =
            Settings::default();
        let (dashboard_address, state_dir, scheduler_file) = Default::default();
        let host = rustix::system::sysinfo();
        Self {
            address,
            secret,
            dashboard_address,
            dashboard_prefix: String::new(),
            state_dir,
            scheduler_file,
            allowed_failures,
            worker_timeout,
            client_timeout,
            idle_timeout,
            client_memory_bytes: host.totalram / 2 * u64::from(host.mem_unit),
            python: None,
            package_folder: None,
        }
    }

    pub(crate) fn settings(&self) -> Settings {
        let Self { allowed_failures, worker_timeout, client_timeout, idle_timeout, .. } = *self;
        Settings {
            allowed_failures,
            worker_timeout,
            client_timeout,
            idle_timeout,
            client_memory_bytes: self.client_memory_bytes,
            journalled: self.state_dir.is_some(),
            ..Settings::default()
        }
    }
}
