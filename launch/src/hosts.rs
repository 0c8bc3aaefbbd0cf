//! The hosts of a launch: their addresses, which ranks are on each, and a free port on the first.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

use whimbrel_protocol::message::Rank;

use crate::{Error, Worker, linux::PortClaim};

const RESOLVE_EVERY: Duration = Duration::from_millis(250);

pub(crate) struct Host {
    /// As its workers are reached.
    pub(crate) name: String,
    pub(crate) ip: IpAddr,
    pub(crate) first_rank: usize,
}

pub(crate) struct Hosts {
    /// In the order of their first ranks.
    pub(crate) all: Vec<Host>,
    /// Each rank's place in `all`.
    pub(crate) of_rank: Vec<usize>,
}

impl Hosts {
    /// Waits until every name resolves: a container's may not until some time after it has started.
    pub(crate) fn resolve(place: &Rank, timeout: Duration, worker: &dyn Worker) -> Result<Self, Error> {
        let (began, mut hosts) = (Instant::now(), Self { all: Vec::new(), of_rank: Vec::new() });
        for (rank, host) in place.hosts.iter().enumerate() {
            let known = hosts.all.iter().position(|known| place.hosts[known.first_rank] == *host);
            hosts.of_rank.push(known.unwrap_or(hosts.all.len()));
            if known.is_none() {
                let ip = wait_for_name(&host.host, began, timeout, worker)?;
                hosts.all.push(Host { name: host.host.clone(), ip, first_rank: rank });
            }
        }
        Ok(hosts)
    }
}

fn wait_for_name(
    name: &str,
    began: Instant,
    timeout: Duration,
    worker: &dyn Worker,
) -> Result<IpAddr, Error> {
    let mut said = false;
    loop {
        let found = (name, 0).to_socket_addrs().and_then(|all| {
            all.map(|socket| socket.ip()).min_by_key(IpAddr::is_ipv6).ok_or(io::ErrorKind::NotFound.into())
        });
        match found {
            Ok(ip) => return Ok(ip),
            Err(_) if worker.stop_requested() => return Err(Error::Stopped),
            Err(error) if began.elapsed() >= timeout => {
                let cause = format!("the host name {name} did not resolve within {timeout:?}: {error}");
                let hint = "give its worker an address that all hosts know, or raise --resolve-timeout";
                return Err(Error::refused(cause, hint));
            }
            Err(_) if !std::mem::replace(&mut said, true) => {
                worker.warn(&format!("waiting for the host name {name} to resolve"));
            }
            Err(_) => thread::sleep(RESOLVE_EVERY),
        }
    }
}

/// The network interface that has this address.
pub(crate) fn interface(ip: IpAddr) -> io::Result<Option<String>> {
    let has_it = |own: &if_addrs::Interface| own.ip() == ip || own.is_loopback() && ip.is_loopback();
    Ok(if_addrs::get_if_addrs()?.into_iter().find(has_it).map(|own| own.name))
}

/// Finds a port that a framework can listen on, and keeps other launches off it. Port 0 is any.
pub(crate) fn claim_port(ip: IpAddr, port: u16) -> io::Result<(u16, PortClaim)> {
    loop {
        let free = TcpListener::bind(SocketAddr::new(ip, port))?.local_addr()?.port();
        match PortClaim::new(free) {
            Err(error) if port == 0 && error.kind() == io::ErrorKind::AddrInUse => {}
            claim => return Ok((free, claim?)),
        }
    }
}
