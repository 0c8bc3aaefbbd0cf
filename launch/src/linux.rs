//! What only Linux has.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

/// Tells other launches on this host that a port is spoken for, in the seconds before its framework
/// listens. An abstract socket has the same scope as the port, and ends with its process.
pub(crate) struct PortClaim {
    _socket: UnixDatagram,
}

impl PortClaim {
    pub(crate) fn new(port: u16) -> io::Result<Self> {
        let name = SocketAddr::from_abstract_name(format!("whimbrel-launch-port-{port}"))?;
        Ok(Self { _socket: UnixDatagram::bind_addr(&name)? })
    }
}
