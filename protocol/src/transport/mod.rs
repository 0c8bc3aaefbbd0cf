//! Byte streams. Each scheme of address has a file here, and all give the same [`Stream`].

mod inproc;
mod tcp;
mod tls;
mod ucx;
mod unix;

use std::{
    any::Any,
    collections::VecDeque,
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
};

pub use self::tls::{Certificates, Pem, TlsFlags};
use crate::{
    Address, Error, Secret,
    handshake::{Magic, Side, shake},
};

pub(crate) type Descriptors = Arc<Mutex<VecDeque<OwnedFd>>>;

pub(crate) type Parcel = Box<dyn Any + Send>;

/// What a transport can say of one connection.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExtraInfo {
    /// On `tls://`: the cipher suite, such as `TLS13_AES_128_GCM_SHA256`.
    pub cipher: Option<&'static str>,
    /// On `tls://` with certificates: the peer's, in DER form.
    pub peer_certificate: Option<Vec<u8>>,
    /// On `ucx://`: the version of the library.
    pub ucx_version: Option<String>,
}

/// The half that reads. Those that are named can also fill a segment with no buffer in between.
pub(crate) enum Source {
    Tcp(OwnedReadHalf),
    Ucx(ucx::Receiving),
    Other(Box<dyn AsyncRead + Send + Sync + Unpin>),
}

/// The half that writes. Those that are named can also send straight from a segment.
pub(crate) enum Sink {
    Tcp(OwnedWriteHalf),
    Ucx(ucx::Sending),
    Other(Box<dyn AsyncWrite + Send + Sync + Unpin>),
}

impl Source {
    pub(crate) fn bytes(&mut self) -> &mut (dyn AsyncRead + Send + Sync + Unpin) {
        match self {
            Self::Tcp(half) => half,
            Self::Ucx(half) => half,
            Self::Other(half) => half,
        }
    }
}

impl Sink {
    pub(crate) fn bytes(&mut self) -> &mut (dyn AsyncWrite + Send + Sync + Unpin) {
        match self {
            Self::Tcp(half) => half,
            Self::Ucx(half) => half,
            Self::Other(half) => half,
        }
    }
}

pub(crate) struct Stream {
    pub read: Source,
    pub write: Sink,
    /// Where the transport passes descriptors: those that have come, and those that go with the
    /// next write.
    pub descriptors: Option<(Descriptors, Descriptors)>,
    /// Within one process: messages that come, and go, with no encoding.
    pub hatch: Option<(mpsc::Receiver<Parcel>, mpsc::Sender<Parcel>)>,
    pub info: ExtraInfo,
}

/// A connection that has yet to be authenticated.
pub(crate) struct Connection {
    medium: Medium,
    pub local: Address,
    pub peer: Address,
}

enum Medium {
    Plain(Box<Stream>),
    Tls(TcpStream),
    Ucx(TcpStream),
}

impl Connection {
    /// On a transport whose two ends both go by the listener's address.
    fn at(address: &Address, stream: Stream) -> Self {
        Self { medium: Medium::Plain(stream.into()), local: address.clone(), peer: address.clone() }
    }

    /// On the transport of `like`.
    fn over(like: &Address, socket: TcpStream) -> io::Result<Self> {
        let (local, peer) = (like.at_socket(socket.local_addr()?), like.at_socket(socket.peer_addr()?));
        let medium = match like {
            Address::Tls { .. } => Medium::Tls(socket),
            Address::Ucx { .. } => Medium::Ucx(socket),
            _ => Medium::Plain(tcp::stream(socket).into()),
        };
        Ok(Self { medium, local, peer })
    }

    /// The TCP socket that will carry its bytes.
    pub(crate) fn socket(&self) -> Option<RawFd> {
        match &self.medium {
            Medium::Tls(socket) => Some(socket.as_raw_fd()),
            Medium::Plain(stream) if let Sink::Tcp(half) = &stream.write => Some(half.as_ref().as_raw_fd()),
            _ => None,
        }
    }

    /// `peer` is what errors call the other end.
    pub(crate) async fn authenticate(self, secret: &Secret, side: Side, peer: &str) -> Result<Stream, Error> {
        match self.medium {
            Medium::Plain(mut stream) => {
                let mut both = tokio::io::join(stream.read.bytes(), stream.write.bytes());
                shake(&mut both, Magic::PLAIN, secret, &[], side, peer).await?;
                Ok(*stream)
            }
            // Boxed, or each caller's future would have the size of a TLS session.
            Medium::Tls(socket) => {
                let (read, write, info) = Box::pin(tls::open(socket, secret, side, peer)).await?;
                let (read, write) = (Source::Other(Box::new(read)), Sink::Other(Box::new(write)));
                Ok(Stream { read, write, descriptors: None, hatch: None, info })
            }
            Medium::Ucx(mut socket) => {
                shake(&mut socket, Magic::UCX, secret, &[], side, peer).await?;
                let (read, write) = ucx::open(socket, peer).await?;
                let info = ExtraInfo { ucx_version: Some(ucx::version()?), ..ExtraInfo::default() };
                Ok(Stream {
                    read: Source::Ucx(read),
                    write: Sink::Ucx(write),
                    descriptors: None,
                    hatch: None,
                    info,
                })
            }
        }
    }
}

/// Fails if the scheme needs a library that is missing.
pub(crate) fn check(scheme: &str) -> Result<(), Error> {
    if scheme == "ucx" { ucx::version().map(drop) } else { Ok(()) }
}

pub(crate) async fn connect(address: &Address) -> io::Result<Connection> {
    match address {
        Address::Tcp { host, port } | Address::Tls { host, port } | Address::Ucx { host, port } => {
            Connection::over(address, tcp::connect(host, *port).await?)
        }
        Address::Unix(path) => Ok(Connection::at(address, unix::connect(path).await?)),
        Address::Inproc(name) => Ok(Connection::at(address, inproc::connect(name).await?)),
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
            Address::Tcp { host, port } | Address::Tls { host, port } | Address::Ucx { host, port } => {
                let acceptor = tcp::Acceptor::bind(host, *port).await?;
                let bound = address.at_socket(acceptor.address()?);
                (Self::Tcp(acceptor), bound)
            }
            Address::Unix(path) => (Self::Unix(unix::Acceptor::bind(path).await?), address.clone()),
            Address::Inproc(name) => (Self::Inproc(inproc::Acceptor::bind(name)?), address.clone()),
        })
    }

    /// `bound` is the address that [`Self::bind`] gave.
    pub(crate) async fn accept(&self, bound: &Address) -> io::Result<Connection> {
        match self {
            Self::Tcp(acceptor) => Connection::over(bound, acceptor.accept().await?),
            Self::Unix(acceptor) => Ok(Connection::at(bound, acceptor.accept().await?)),
            Self::Inproc(acceptor) => Ok(Connection::at(bound, acceptor.accept().await?)),
        }
    }
}
