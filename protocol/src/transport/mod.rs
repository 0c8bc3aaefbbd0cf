//! Byte streams. Each scheme of address has a file here, and all give the same [`Stream`].

mod inproc;
mod tcp;
mod unix;

use std::{collections::VecDeque, io, os::fd::OwnedFd, sync::Arc};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::Address;

pub(crate) type Descriptors = Arc<Mutex<VecDeque<OwnedFd>>>;

pub(crate) struct Stream {
    pub read: Box<dyn AsyncRead + Send + Sync + Unpin>,
    pub write: Box<dyn AsyncWrite + Send + Sync + Unpin>,
    /// Where the transport passes descriptors: those that have come, and those that go with the
    /// next write.
    pub descriptors: Option<(Descriptors, Descriptors)>,
    pub local: Address,
    pub peer: Address,
}

pub(crate) async fn connect(address: &Address) -> io::Result<Stream> {
    match address {
        Address::Tcp { host, port } => tcp::connect(host, *port).await,
        Address::Unix(path) => unix::connect(path).await,
        Address::Inproc(name) => inproc::connect(name).await,
    }
}

pub(crate) enum Acceptor {
    Tcp(tcp::Acceptor),
    Unix(unix::Acceptor),
    Inproc(inproc::Acceptor),
}

impl Acceptor {
    /// Also gives the address as it was bound, with the port that was taken.
    pub(crate) async fn bind(address: &Address) -> io::Result<(Self, Address)> {
        Ok(match address {
            Address::Tcp { host, port } => {
                let acceptor = tcp::Acceptor::bind(host, *port).await?;
                let bound = acceptor.address()?;
                (Self::Tcp(acceptor), bound)
            }
            Address::Unix(path) => (Self::Unix(unix::Acceptor::bind(path).await?), address.clone()),
            Address::Inproc(name) => (Self::Inproc(inproc::Acceptor::bind(name)?), address.clone()),
        })
    }

    pub(crate) async fn accept(&self) -> io::Result<Stream> {
        match self {
            Self::Tcp(acceptor) => acceptor.accept().await,
            Self::Unix(acceptor) => acceptor.accept().await,
            Self::Inproc(acceptor) => acceptor.accept().await,
        }
    }
}
