//! A worker's settings, and how it starts.

use std::{path::PathBuf, sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;
use whimbrel_protocol::{
    Address, Link, Listener, Secret, Task, WorkerId,
    message::{Contact, GPU, WorkerSpec},
};

use crate::{
    Error, Registry, TaskError, Worker, available_memory_bytes, available_slots,
    executor::{Launcher, Setup},
    shell::{self, Destination, GPU_VARIABLE, Gpus, Plan, Route},
    signals::Signals,
};

/// Libraries size their thread pools to the machine unless told otherwise, once in each slot.
const THREAD_COUNT_VARIABLES: [&str; 4] =
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"];

/// The settings of a worker that has yet to start. See [`Worker::builder`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    destination: Destination,
    scheduler_public_address: Option<Address>,
    secret: Option<Secret>,
    name: Option<String>,
    slots: Option<u32>,
    memory_limit_bytes: Option<Option<u64>>,
    resources: Vec<(String, f64)>,
    gpu_sharers: u32,
    protocol: Option<String>,
    host: Option<String>,
    ports: Vec<u16>,
    listen_address: Option<Address>,
    contact_address: Option<Address>,
    local_directory: Option<PathBuf>,
    death_timeout: Option<Duration>,
    /// Only a daemon has one, and [`Signals`] keeps it.
    pub(crate) leaves_at: Option<Instant>,
    environment: Vec<(String, String)>,
    python: Option<Arc<dyn Launcher>>,
    registry: Registry,
}

impl Builder {
    pub(crate) fn new(destination: Destination) -> Self {
        Self {
            destination,
            scheduler_public_address: None,
            secret: None,
            name: None,
            slots: None,
            memory_limit_bytes: None,
            resources: Vec::new(),
            gpu_sharers: 1,
            protocol: None,
            host: None,
            ports: Vec::new(),
            listen_address: None,
            contact_address: None,
            local_directory: None,
            death_timeout: Some(Duration::from_secs(60)),
            leaves_at: None,
            environment: Vec::new(),
            python: None,
            registry: Registry::new(),
        }
    }

    /// The default is `WHIMBREL_SECRET`, or else the secret in the user's config folder.
    pub fn secret(self, secret: Secret) -> Self {
        Self { secret: Some(secret), ..self }
    }

    /// Unique among the cluster's workers. The default is the worker's address.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How many tasks run at once. The default is [`available_slots`].
    pub fn slots(self, slots: u32) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// The bytes that results and Python executors may fill together, or `None` for no limit. The
    /// default is the share of [`available_memory_bytes`] that the worker has of the slots.
    pub fn memory_limit(self, bytes: Option<u64>) -> Self {
        Self { memory_limit_bytes: Some(bytes), ..self }
    }

    /// Offers an amount of a counted resource, such as `("licence", 2.0)`. `GPU` is the number of
    /// devices that the worker takes for its own, and by default it takes all that it finds.
    pub fn resource(mut self, name: impl Into<String>, amount: f64) -> Self {
        let name = name.into();
        self.resources.retain(|(other, _)| *other != name);
        self.resources.push((name, amount));
        self
    }

    /// How many workers of this process share out the GPUs that are found, where none are declared.
    #[doc(hidden)]
    pub fn gpu_sharers(self, gpu_sharers: u32) -> Self {
        Self { gpu_sharers, ..self }
    }

    /// The transport to listen on: `tcp`, `tls` or `ucx`. The default is the scheduler's.
    pub fn protocol(self, scheme: impl Into<String>) -> Self {
        Self { protocol: Some(scheme.into()), ..self }
    }

    /// Where to listen. The default is the address from which the worker reaches its scheduler.
    pub fn host(self, host: impl Into<String>) -> Self {
        Self { host: Some(host.into()), ..self }
    }

    /// The default is any free port.
    pub fn port(self, port: u16) -> Self {
        self.ports([port])
    }

    /// The worker listens on the first of these that is free.
    pub(crate) fn ports(self, ports: impl IntoIterator<Item = u16>) -> Self {
        Self { ports: ports.into_iter().collect(), ..self }
    }

    /// Where to listen, on any transport, in place of a host and a port.
    pub fn listen_address(self, address: Address) -> Self {
        Self { listen_address: Some(address), ..self }
    }

    /// Where others reach the worker, if that is not where it listens.
    pub fn contact_address(self, address: Address) -> Self {
        Self { contact_address: Some(address), ..self }
    }

    /// Where results are spilled. The default is the system's folder for temporary files.
    pub fn local_directory(self, path: impl Into<PathBuf>) -> Self {
        Self { local_directory: Some(path.into()), ..self }
    }

    /// How long the worker tries to reach its scheduler, at first and after each broken link,
    /// before it ends. The default is 60 s, and `None` is for ever.
    pub fn death_timeout(self, death_timeout: Option<Duration>) -> Self {
        Self { death_timeout, ..self }
    }

    /// Sets a variable in the environment of executor processes.
    pub fn environment(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// What runs Python tasks, such as a [`crate::process::PythonProcess`]. By default none are run.
    #[doc(hidden)]
    pub fn python(self, launcher: impl Launcher) -> Self {
        Self { python: Some(Arc::new(launcher)), ..self }
    }

    /// Offers a Rust function. See [`Registry::register`].
    pub fn register<A, R, F>(self, task: Task<A, R>, function: F) -> Self
    where
        A: DeserializeOwned,
        R: Serialize,
        F: Fn(A) -> Result<R, TaskError> + Send + Sync + 'static,
    {
        Self { registry: self.registry.register(task, function), ..self }
    }

    /// Offers all of these functions, beside those registered so far.
    pub fn registry(mut self, registry: Registry) -> Self {
        self.registry.extend(registry);
        self
    }

    /// How executor processes reach a scheduler that the worker itself reaches within its process.
    #[doc(hidden)]
    pub fn scheduler_public_address(self, address: Address) -> Self {
        Self { scheduler_public_address: Some(address), ..self }
    }

    /// Runs the worker until the scheduler closes it. SIGTERM or SIGINT makes it hand over its
    /// results and end, and a second one ends it at once.
    pub async fn run(self) -> Result<(), Error> {
        Signals::listen()?.run(vec![self]).await
    }

    /// Starts the worker on the current tokio runtime, and returns once its scheduler has taken it.
    pub async fn start(mut self) -> Result<Worker, Error> {
        self.check()?;
        let local_directory = self.checked_local_directory()?;
        let secret = self.secret.clone().map_or_else(Secret::load, Ok)?;
        let route =
            Route { destination: self.destination.clone(), secret, death_timeout: self.death_timeout };
        let began = Instant::now();
        let (scheduler, link) = route.dial(began).await?;

        let gpus = self.take_gpus(&scheduler)?;
        let listener = self.listen(&link).await?;
        let address = self.contact_address.clone().unwrap_or_else(|| advertised(listener.address(), &link));
        route.secret.allows(listener.address())?;
        // Without it, readers on this host get streams instead of descriptors.
        let local_listener = match address.excludes_short_cuts() || scheduler.excludes_short_cuts() {
            true => None,
            false => Listener::bind(&Address::fresh_unix()).await.ok(),
        };
        let local = local_listener.as_ref().map(|listener| listener.address().clone());

        let slots = self.slots.unwrap_or_else(available_slots);
        let setup = Setup {
            worker: WorkerId::random(),
            name: self.name.unwrap_or_else(|| address.to_string()),
            address: address.clone(),
            scheduler: self.scheduler_public_address.unwrap_or_else(|| scheduler.clone()),
            secret: route.secret.clone(),
            slots,
            memory_limit_bytes: self.memory_limit_bytes.unwrap_or_else(|| Some(memory_share_bytes(slots))),
            resources: self.resources,
            local_directory,
            environment: with_thread_counts(self.environment),
            rank: None,
        };
        let spec = WorkerSpec {
            contact: Contact { id: setup.worker, address, local },
            name: setup.name.clone(),
            hostname: hostname(),
            pid: std::process::id(),
            slots,
            memory_limit_bytes: setup.memory_limit_bytes,
            resources: setup.resources.clone(),
            runs_python: self.python.is_some(),
            native_functions: self.registry.names().map(String::from).collect(),
            local_directory: setup.local_directory.display().to_string(),
            time_left: self.leaves_at.map(|at| at - began),
        };
        let listeners = [Some(listener), local_listener].into_iter().flatten().collect();
        let (python, registry) = (self.python, self.registry);
        shell::start(Plan { spec, setup, route, began, scheduler, link, listeners, python, registry, gpus })
            .await
    }

    fn take_gpus(&mut self, scheduler: &Address) -> Result<Gpus, Error> {
        let given =
            self.environment.iter().rfind(|(name, _)| name == GPU_VARIABLE).map(|(_, value)| value.clone());
        let visible = given.or_else(|| std::env::var(GPU_VARIABLE).ok());
        let declared = self.resources.iter().find(|(name, _)| name == GPU).map(|(_, amount)| *amount);
        let gpus = Gpus::take(scheduler.to_string(), declared, self.gpu_sharers, visible.as_deref());
        let gpus = gpus.map_err(Error::Setting)?;
        if declared.is_none() && !gpus.devices.is_empty() {
            self.resources.push((GPU.into(), gpus.devices.len() as f64));
        }
        Ok(gpus)
    }

    fn check(&self) -> Result<(), Error> {
        let wrong = |message: String| Err(Error::Setting(message));
        if self.slots == Some(0) {
            return wrong("a worker needs at least one slot".into());
        }
        if self.listen_address.is_some() && (self.host.is_some() || !self.ports.is_empty()) {
            return wrong("give a listen address, or a host and a port, but not both".into());
        }
        match self.resources.iter().find(|(_, amount)| !amount.is_finite() || *amount < 0.0) {
            Some((name, amount)) => wrong(format!("a worker cannot offer {amount} of the resource {name}")),
            None => Ok(()),
        }
    }

    /// A folder that was asked for must work. The default one is needed only once something spills.
    fn checked_local_directory(&self) -> Result<PathBuf, Error> {
        let Some(path) = &self.local_directory else { return Ok(std::env::temp_dir()) };
        let checked = std::fs::create_dir_all(path)
            .and_then(|()| tempfile::tempfile_in(path))
            .and_then(|_| std::path::absolute(path));
        checked.map_err(|cause| Error::LocalDirectory { path: path.clone(), cause: Arc::new(cause) })
    }

    async fn listen(&self, link: &Link) -> Result<Listener, whimbrel_protocol::Error> {
        let chosen = match (&self.listen_address, &link.local) {
            (Some(Address::Inproc(name)), _) if name.is_empty() => Some(Address::fresh_inproc()),
            (Some(Address::Unix(path)), _) if path.as_os_str().is_empty() => Some(Address::fresh_unix()),
            (Some(address), _) => Some(address.clone()),
            _ if self.protocol.is_some() || self.host.is_some() || !self.ports.is_empty() => None,
            (None, Address::Inproc(_)) => Some(Address::fresh_inproc()),
            (None, Address::Unix(_)) => Some(Address::fresh_unix()),
            (None, _) => None,
        };
        if let Some(address) = chosen {
            return Listener::bind(&address).await;
        }
        let host = self.host.as_deref().or(link.local.host()).unwrap_or("127.0.0.1");
        let at = |port| match &self.protocol {
            Some(scheme) => Address::with_port(scheme, host, port),
            None => Ok(link.local.at(host, port)),
        };
        let (last, earlier) = self.ports.split_last().unwrap_or((&0, &[]));
        for port in earlier {
            match Listener::bind(&at(*port)?).await {
                Err(whimbrel_protocol::Error::AddressInUse(_)) => {}
                bound => return bound,
            }
        }
        Listener::bind(&at(*last)?).await
    }
}

/// Nobody can dial a wildcard, so the address that reaches the scheduler stands in for one.
fn advertised(listening: &Address, link: &Link) -> Address {
    match listening.host().zip(listening.port()) {
        Some((host, port)) if host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified()) => {
            listening.at(link.local.host().map_or_else(hostname, String::from), port)
        }
        _ => listening.clone(),
    }
}

fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub(crate) fn memory_share_bytes(slots: u32) -> u64 {
    let all_slots = available_slots();
    available_memory_bytes() / u64::from(all_slots) * u64::from(slots.min(all_slots))
}

fn with_thread_counts(given: Vec<(String, String)>) -> Vec<(String, String)> {
    let is_set =
        |name: &str| std::env::var_os(name).is_some() || given.iter().any(|(given, _)| given == name);
    // The others fall back on OpenMP's count, so a user who set that has chosen for them too.
    let unset = THREAD_COUNT_VARIABLES.into_iter().filter(|name| !is_set(name) && !is_set("OMP_NUM_THREADS"));
    let defaults: Vec<_> = unset.map(|name| (name.to_owned(), "1".to_owned())).collect();
    [defaults, given].concat()
}
