//! `tcp://`, and the sockets under `tls://` and `ucx://`.

use std::{
    io,
    net::{Shutdown, SocketAddr},
    time::Duration,
};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};

use super::{Sink, Source, Stream};

pub(super) async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let socket = TcpStream::connect((host, port)).await?;
    // Dialling a free local port again and again can end in a socket joined to itself.
    if socket.local_addr()? == socket.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    tuned(socket)
}

pub(crate) struct Acceptor(TcpListener);

impl Acceptor {
    pub(super) async fn bind(host: &str, port: u16) -> io::Result<Self> {
        let found = lookup_host((host, port)).await?.min_by_key(|address| address.is_ipv6());
        let address = found.ok_or(io::ErrorKind::AddrNotAvailable)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096).map(Self)
    }

    pub(super) fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    pub(super) async fn accept(&self) -> io::Result<TcpStream> {
        tuned(self.0.accept().await?.0)
    }
}

impl Drop for Acceptor {
    /// Stops listening even if a forked child still has the descriptor.
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

fn tuned(socket: TcpStream) -> io::Result<TcpStream> {
    socket.set_nodelay(true)?;
    let keepalive =
        TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(5));
    SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
    Ok(socket)
}

pub(super) fn stream(socket: TcpStream) -> Stream {
    let (read, write) = socket.into_split();
    Stream {
        read: Source::Tcp(read),
        write: Sink::Tcp(write),
        descriptors: None,
        hatch: None,
        info: Default::default(),
    }
}
