//! Carries connections from any rank to a server beside rank 0, through the hub.
//!
//! It lets a framework that has one server run where ranks cannot reach each other.

use std::{io, net::Ipv4Addr, sync::Arc};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use whimbrel_protocol::{
    Blob, Error, Link,
    message::{HubHello, Purpose, RankSpec},
};

use crate::{channel::LINK_PATIENCE, connect::meet};

const READ_BYTES: usize = 256 << 10;

/// Forwards until it is dropped. It runs on the ambient tokio runtime.
pub struct Forwarder {
    port: u16,
    _tasks: JoinSet<()>,
}

impl Forwarder {
    /// For rank 0, whose server listens at `port` on loopback.
    pub fn to_server(spec: Arc<RankSpec>, port: u16) -> Self {
        let serve = |peer| {
            let spec = spec.clone();
            async move {
                let mut connections = JoinSet::new();
                while let Ok(link) = meet(&spec, hello(&spec, peer)).await {
                    connections.spawn(async move {
                        carry(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?, link).await
                    });
                    while connections.try_join_next().is_some() {}
                }
                connections.join_all().await;
            }
        };
        Self { port, _tasks: (1..spec.place.size).map(serve).collect() }
    }

    /// For any other rank.
    pub fn from_client(spec: Arc<RankSpec>) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let (port, listener) = (listener.local_addr()?.port(), TcpListener::from_std(listener)?);
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                if let Ok(link) = meet(&spec, hello(&spec, 0)).await {
                    connections.spawn(carry(socket, link));
                }
                while connections.try_join_next().is_some() {}
            }
            connections.join_all().await;
        };
        Ok(Self { port, _tasks: [accept].into_iter().collect() })
    }

    /// Where this rank reaches the server, on loopback.
    pub fn port(&self) -> u16 {
        self.port
    }
}

fn hello(spec: &RankSpec, peer: u32) -> HubHello {
    HubHello { token: spec.place.token, purpose: Purpose::Forward, rank: spec.place.rank, peer }
}

async fn carry(mut socket: TcpStream, link: Link) -> Result<(), Error> {
    socket.set_nodelay(true)?;
    let (Link { mut reader, mut writer, .. }, (mut read, mut write)) = (link, socket.split());
    reader.set_patience(None);
    writer.give_up_after(LINK_PATIENCE);
    let outward = async {
        let mut buffer = vec![0; READ_BYTES];
        while let count @ 1.. = read.read(&mut buffer).await? {
            writer.send(&Blob::from(&buffer[..count])).await?;
        }
        Ok(())
    };
    let inward = async {
        loop {
            write.write_all(&reader.recv::<Blob>().await?).await?;
        }
    };
    tokio::select! {
        ended = outward => ended,
        ended = inward => ended,
    }
}
