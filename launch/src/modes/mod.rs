//! One module for each way in which frameworks find their peers.
//!
//! A mode checks for its framework, and passes a barrier before it starts any process, so that what one
//! host lacks is named first. It passes another at the end, so that helpers and folders outlast all commands.

mod jax;
mod openmpi;
mod parameter_server;
mod pmi;
mod torch;

use std::net::IpAddr;

use crate::{Error, Launch, Mode, hosts, linux::PortClaim, rank::Member};

pub(crate) fn run(member: &mut Member<'_>) -> Result<(), Error> {
    match member.launch.mode {
        Mode::Plain => member.barrier().and_then(|()| member.run_command()).and_then(|()| member.barrier()),
        Mode::Mpi => pmi::run(member),
        Mode::Openmpi => openmpi::run(member),
        Mode::Torch => torch::run(member),
        Mode::Jax => jax::run(member),
        Mode::ParameterServer => parameter_server::run(member),
    }
}

/// The coordinator's port: the one that the user set, or the framework's usual one, or any that is free.
pub(crate) fn claim_port(launch: &Launch, ip: IpAddr) -> Result<(u16, PortClaim), Error> {
    let (variable, usual) = match launch.mode {
        Mode::Torch => (Some("MASTER_PORT"), 0),
        Mode::Jax => (Some("JAX_COORDINATOR_PORT"), 0),
        Mode::ParameterServer => (Some("DMLC_PS_ROOT_PORT"), 8000),
        Mode::Plain | Mode::Mpi | Mode::Openmpi => (None, 0),
    };
    let Some((name, text)) = variable.and_then(|name| Some((name, launch.variable(name)?))) else {
        return hosts::claim_port(ip, usual).or_else(|_| hosts::claim_port(ip, 0)).map_err(|error| {
            let hint = "a launch needs workers whose addresses are their hosts' own, with no NAT between";
            Error::refused(format!("cannot listen on {ip}: {error}"), hint)
        });
    };
    let refuse = |cause: &dyn std::fmt::Display| {
        let hint = "set another port, or leave it unset to take a free one";
        Error::refused(format!("{name}={text} cannot be used on {ip}: {cause}"), hint)
    };
    let port: std::num::NonZeroU16 = text.trim().parse().map_err(|_| refuse(&"it is not a port"))?;
    hosts::claim_port(ip, port.get()).map_err(|error| refuse(&error))
}
