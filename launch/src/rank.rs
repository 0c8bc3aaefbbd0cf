//! The life of one rank: prepare, meet the others, run the command, and wait for all to end.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use whimbrel_protocol::message::{Rank, RankSpec};

use crate::{
    Error, Launch, Peers, Program, Worker,
    hosts::{self, Host, Hosts},
    modes,
    preflight::Preflight,
    processes::Processes,
    source,
};

/// What a rank tells the others at first.
#[derive(Serialize, Deserialize)]
struct Greeting {
    /// Where the first rank of each host unpacked the source.
    folder: Option<PathBuf>,
    /// The coordinator's, from rank 0.
    port: Option<u16>,
}

/// A rank that has met the others, as its mode sees it.
pub(crate) struct Member<'a> {
    pub(crate) launch: &'a Launch,
    pub(crate) place: &'a Rank,
    pub(crate) devices: &'a [String],
    pub(crate) hosts: Hosts,
    /// On rank 0's host, and free when the launch began.
    pub(crate) coordinator: SocketAddr,
    pub(crate) processes: Processes<'a>,
    peers: Box<dyn Peers>,
    directory: PathBuf,
    shipped: bool,
    environment: BTreeMap<String, String>,
}

/// Runs one rank of a launch to its end, which is when every rank's command has ended or one has failed.
///
/// `source` is what [`source::pack`] made. No process is left once this returns.
pub fn run_rank(
    launch: &Launch,
    source: Option<&[u8]>,
    spec: &RankSpec,
    worker: &dyn Worker,
) -> Result<(), Error> {
    let place = &spec.place;
    if launch.command.is_empty() || launch.role_command.as_ref().is_some_and(Vec::is_empty) {
        return Err(Error::refused("the command is empty", "name a program"));
    }
    let hosts = Hosts::resolve(place, launch.resolve_timeout, worker)?;
    let folder = source.filter(|_| place.local_rank == 0).map(source::unpack).transpose()?;
    let port = (place.rank == 0).then(|| modes::claim_port(launch, hosts.all[0].ip)).transpose()?;

    let mut member = Member {
        launch,
        place,
        devices: &spec.devices,
        coordinator: SocketAddr::new(hosts.all[0].ip, 0),
        hosts,
        processes: Processes::new(worker),
        peers: worker.join()?,
        directory: launch.directory.clone(),
        shipped: source.is_some(),
        environment: BTreeMap::new(),
    };
    let greetings = member.exchange(&Greeting {
        folder: folder.as_ref().map(|folder| folder.path().into()),
        port: port.as_ref().map(|(port, _)| *port),
    })?;
    member.coordinator.set_port(greetings[0].port.unwrap_or_default());
    if let Some(folder) = &greetings[member.host().first_rank].folder {
        member.directory.clone_from(folder);
    }
    member.set_own_variables();
    member.preflight().command(&launch.command)?;
    modes::run(&mut member).inspect_err(|cause| worker.failing(cause))
}

impl Member<'_> {
    pub(crate) fn host_index(&self) -> usize {
        self.hosts.of_rank[self.place.rank as usize]
    }

    pub(crate) fn host(&self) -> &Host {
        &self.hosts.all[self.host_index()]
    }

    pub(crate) fn ip(&self) -> IpAddr {
        self.host().ip
    }

    pub(crate) fn preflight(&self) -> Preflight<'_> {
        let hostname = &self.place.host().hostname;
        Preflight { launch: self.launch, directory: &self.directory, shipped: self.shipped, hostname }
    }

    /// If the command is Python's, that Python must have one of these modules.
    pub(crate) fn require_module(&self, modules: &[&str]) -> Result<(), Error> {
        self.preflight().any_module(&self.launch.command, modules, &format!("--mode {}", self.launch.mode))
    }

    /// Sets a variable for the processes that start from now on.
    pub(crate) fn set(&mut self, name: &str, value: impl ToString) {
        self.environment.insert(name.into(), value.to_string());
    }

    /// Like [`Self::set`], unless the worker has a value for it.
    pub(crate) fn set_default(&mut self, name: &str, value: impl ToString) {
        if self.launch.variable(name).is_none() {
            self.set(name, value);
        }
    }

    /// Points libraries at the interface that the cluster uses, since their ports let anyone in.
    pub(crate) fn name_interface(&mut self, variables: &[&str]) -> Result<(), Error> {
        if let Some(interface) = hosts::interface(self.ip())? {
            variables.iter().for_each(|name| self.set_default(name, &interface));
        }
        Ok(())
    }

    pub(crate) fn program(&self, command: Vec<String>) -> Program {
        let mut environment = self.environment.clone();
        environment.extend(self.launch.environment.clone());
        Program { command, environment, directory: self.directory.clone(), descriptor: None, helper: None }
    }

    pub(crate) fn start_helper(&mut self, name: &'static str, command: Vec<String>) -> Result<(), Error> {
        self.processes.start_helper(name, self.program(command))
    }

    /// Runs the user's command until it has ended well.
    pub(crate) fn run_command(&mut self) -> Result<(), Error> {
        self.processes.start_command(self.program(self.launch.command.clone()), self.launch.mode)?;
        self.processes.wait_for_command()
    }

    /// What every rank gave, by rank. It fails if meanwhile one of this rank's processes does.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<Vec<T>, Error> {
        let own = serde_json::to_vec(own).map_err(io::Error::from)?;
        let all = self.peers.allgather(&own, &mut || self.processes.check())?;
        all.iter().map(|bytes| Ok(serde_json::from_slice(bytes).map_err(io::Error::from)?)).collect()
    }

    pub(crate) fn barrier(&mut self) -> Result<(), Error> {
        self.exchange(&()).map(drop)
    }

    fn set_own_variables(&mut self) {
        let names: Vec<_> = self.hosts.all.iter().map(|host| host.name.as_str()).collect();
        self.set("WHIMBREL_HOSTS", names.join(","));
        self.set("WHIMBREL_RANK", self.place.rank);
        self.set("WHIMBREL_SIZE", self.place.size);
        self.set("WHIMBREL_LOCAL_RANK", self.place.local_rank);
        self.set("WHIMBREL_COORDINATOR", self.coordinator);
        // Python holds back what it prints into a pipe, and loses it when it is stopped.
        self.set_default("PYTHONUNBUFFERED", 1);
        if self.place.local_size > 1 {
            self.set_default("OMP_NUM_THREADS", self.launch.cpus);
        }
        if !self.devices.is_empty() {
            self.set("CUDA_VISIBLE_DEVICES", self.devices.join(","));
        }
    }
}
