//! `ucx://`: bytes over whatever UCX finds best, from InfiniBand to shared memory.
//!
//! The address is that of a TCP port. There the two ends prove the secret, and only then learn each
//! other's UCX address. The socket carries nothing more, and stays open to tell of the link's end.

mod engine;
mod halves;
mod library;
mod ucp;

use std::io;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub(crate) use self::halves::{Receiving, Sending};
use self::{engine::Engine, library::Library};
use crate::{Error, secret::random_bytes};

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    SameHost,
    OtherHosts,
}

/// The library's version, or an error that says what to install.
pub(crate) fn version() -> Result<String, Error> {
    let (major, minor, release) = Library::get().map_err(Error::NoUcx)?.version();
    Ok(format!("{major}.{minor}.{release}"))
}

/// Moves an authenticated connection onto UCX, and checks that a byte gets through each way.
pub(super) async fn open(mut socket: TcpStream, peer: &str) -> Result<(Receiving, Sending), Error> {
    let failed = |reason: String| Error::Ucx { peer: peer.into(), reason };
    let (here, there) = (socket.local_addr()?.ip().to_canonical(), socket.peer_addr()?.ip().to_canonical());
    let reach = if here == there || there.is_loopback() { Reach::SameHost } else { Reach::OtherHosts };
    let engine = tokio::task::spawn_blocking(move || Engine::get(reach)).await.map_err(io::Error::from)?;
    let engine = engine.map_err(failed)?;

    // UCX authenticates nobody, so a tag must not be one that a stranger could guess.
    let mut tag = [0; 8];
    tag.copy_from_slice(&random_bytes()?[..8]);
    let tag = u64::from_be_bytes(tag).max(1);
    let (mut receiving, mut sending) = halves::open(engine, tag);
    let len = engine.address.len() as u16;
    socket.write_all(&[&tag.to_be_bytes()[..], &len.to_be_bytes(), &engine.address].concat()).await?;
    let peer_tag = socket.read_u64().await?;
    let mut address = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut address).await?;

    sending.join(socket.into_std()?, address, peer_tag).await.map_err(|error| failed(error.to_string()))?;
    sending.write_u8(0).await?;
    receiving.read_u8().await?;
    // The caller may drop the link at once, and the peer must have its byte by then.
    sending.flush().await?;
    Ok((receiving, sending))
}
