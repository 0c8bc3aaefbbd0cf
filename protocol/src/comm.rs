//! Messages between two programs, on any transport and authenticated like a cluster's links.
//!
//! This is Python's `whimbrel.comm` too, and the two understand each other's plain data.
//!
//! ```
//! use whimbrel_protocol::{Secret, comm};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), whimbrel_protocol::Error> {
//! let secret = Secret::new("ours");
//! let server = comm::listen(&comm::parse_address("tls://127.0.0.1:0")?, &secret, |comm| async move {
//!     while let Ok(number) = comm.read::<u32>().await {
//!         let _ = comm.write(&(number + 1)).await;
//!     }
//! })
//! .await?;
//!
//! let comm = comm::connect(server.contact_address(), &secret).await?;
//! comm.write(&1).await?;
//! assert_eq!(comm.read::<u32>().await?, 2);
//! # Ok(())
//! # }
//! ```

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Mutex, watch},
    task::JoinHandle,
};

pub use crate::transport::ExtraInfo;
use crate::{
    Address, Error, Link, Listener, Mapping, Reader, Secret, Writer, transport, value::MESSAGE_PACK,
};

/// From this size a message gets pages of its own.
const MAPPED_FROM_BYTES: u64 = 64 << 10;

/// One of the transports.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub struct Backend {
    pub scheme: &'static str,
    pub encrypted: bool,
    /// Its addresses are a host and a port.
    pub has_ports: bool,
}

pub fn backends() -> &'static [Backend] {
    &[
        Backend { scheme: "tcp", encrypted: false, has_ports: true },
        Backend { scheme: "tls", encrypted: true, has_ports: true },
        Backend { scheme: "unix", encrypted: false, has_ports: false },
        Backend { scheme: "inproc", encrypted: false, has_ports: false },
        Backend { scheme: "ucx", encrypted: false, has_ports: true },
    ]
}

/// Fails for an unknown scheme, and for one whose library is missing.
pub fn get_backend(scheme: &str) -> Result<&'static Backend, Error> {
    let backend = backends().iter().find(|backend| backend.scheme == scheme);
    let backend = backend.ok_or_else(|| crate::address::unknown_scheme(scheme, scheme))?;
    transport::check(scheme).map(|()| backend)
}

pub fn parse_address(text: &str) -> Result<Address, Error> {
    text.parse()
}

/// Dials once.
pub async fn connect(address: &Address, secret: &Secret) -> Result<Comm, Error> {
    Link::connect(address, secret).await.map(Comm::new)
}

/// Runs `handler` in a task of its own for each peer that proves the secret.
pub async fn listen<H, F>(address: &Address, secret: &Secret, handler: H) -> Result<Server, Error>
where
    H: Fn(Comm) -> F + Send + Sync + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    secret.allows(address)?;
    let (listener, secret, handler) = (Listener::bind(address).await?, secret.clone(), Arc::new(handler));
    let (listen_address, contact_address) = (listener.address().clone(), listener.address().dialable()?);
    let accepting = tokio::spawn(async move {
        loop {
            let (incoming, secret, handler) = (listener.accept().await, secret.clone(), handler.clone());
            tokio::spawn(async move {
                match incoming.authenticate(&secret).await {
                    Ok(link) => handler(Comm::new(link)).await,
                    Err(error) => tracing::info!(%error, "refused a connection"),
                }
            });
        }
    });
    Ok(Server { listen_address, contact_address, accepting })
}

/// Listens until it is stopped or dropped. The connections that it has taken go on.
pub struct Server {
    listen_address: Address,
    contact_address: Address,
    accepting: JoinHandle<()>,
}

impl Server {
    /// As bound: with the port that was taken.
    pub fn listen_address(&self) -> &Address {
        &self.listen_address
    }

    /// Where others can dial it, even if it listens on every interface.
    pub fn contact_address(&self) -> &Address {
        &self.contact_address
    }

    pub fn get_host_port(&self) -> Option<(&str, u16)> {
        self.listen_address.host().zip(self.listen_address.port())
    }

    /// Returns once the address is free.
    pub async fn stop(mut self) {
        self.accepting.abort();
        let _ = (&mut self.accepting).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

/// A message as bytes.
pub enum Message {
    Small(Vec<u8>),
    Large(Mapping),
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Large(mapping) => mapping,
        }
    }
}

/// One end of a connection. Clones share it, and it closes with the last.
///
/// Messages arrive whole and in order, and have no limit on their size. A read or write that fails, or
/// is dropped half done, closes the comm.
#[derive(Clone)]
pub struct Comm(Arc<Shared>);

struct Shared {
    reader: Mutex<Option<Reader>>,
    writer: Mutex<Option<Writer>>,
    closed: watch::Sender<bool>,
    local: Address,
    peer: Address,
    info: ExtraInfo,
}

/// Closes the comm, unless it is forgotten.
struct Unfinished<'a>(&'a Comm);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Comm {
    fn new(link: Link) -> Self {
        let info = link.reader.extra_info().clone();
        let Link { reader, writer, local, peer } = link;
        let (reader, writer) = (Some(reader).into(), Some(writer).into());
        Self(Arc::new(Shared { reader, writer, closed: watch::Sender::new(false), local, peer, info }))
    }

    pub async fn read<T: DeserializeOwned>(&self) -> Result<T, Error> {
        match self.read_bytes().await?.as_ref() {
            [MESSAGE_PACK, rest @ ..] => {
                rmp_serde::from_slice(rest).map_err(|e| Error::Malformed(e.to_string()))
            }
            _ => Err(Error::Malformed("the message is not plain data".into())),
        }
    }

    /// Returns how many bytes the message took.
    pub async fn write<T: Serialize + ?Sized>(&self, message: &T) -> Result<u64, Error> {
        let mut bytes = vec![MESSAGE_PACK];
        rmp_serde::encode::write_named(&mut bytes, message).map_err(|e| Error::Malformed(e.to_string()))?;
        self.write_bytes(&[&bytes]).await
    }

    pub async fn read_bytes(&self) -> Result<Message, Error> {
        self.using(&self.0.reader, async |reader| {
            let mut head = [0; 8];
            reader.read_raw(&mut head).await?;
            let size_bytes = u64::from_le_bytes(head);
            if size_bytes < MAPPED_FROM_BYTES {
                return Ok(Message::Small(reader.read_bytes(size_bytes as usize).await?.into()));
            }
            let mut memory = Mapping::zeroed(size_bytes as usize)?;
            reader.read_raw(&mut memory).await?;
            Ok(Message::Large(memory))
        })
        .await
    }

    /// Sends the parts, end to end, as one message. Returns its size.
    pub async fn write_bytes(&self, parts: &[&[u8]]) -> Result<u64, Error> {
        let size_bytes: u64 = parts.iter().map(|part| part.len() as u64).sum();
        self.using(&self.0.writer, async |writer| {
            let mut small = size_bytes.to_le_bytes().to_vec();
            for part in parts {
                if small.len() + part.len() <= MAPPED_FROM_BYTES as usize {
                    small.extend_from_slice(part);
                } else {
                    writer.write_raw(&std::mem::take(&mut small)).await?;
                    writer.write_raw(part).await?;
                }
            }
            writer.write_raw(&small).await.map(|()| size_bytes)
        })
        .await
    }

    /// Takes its turn on one half. The half is put back only after success.
    async fn using<H, T>(
        &self,
        half: &Mutex<Option<H>>,
        work: impl AsyncFnOnce(&mut H) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut place = half.lock().await;
        let (mut half, mut closed) = (place.take().ok_or(Error::Closed)?, self.0.closed.subscribe());
        let unfinished = Unfinished(self);
        let done = tokio::select! {
            biased;
            _ = closed.wait_for(|closed| *closed) => return Err(Error::Closed),
            done = work(&mut half) => done?,
        };
        std::mem::forget(unfinished);
        *place = Some(half);
        drop(place);
        if self.closed() {
            self.abort();
        }
        Ok(done)
    }

    /// Closes it once the writes that are under way have ended.
    pub async fn close(&self) {
        let _unfinished = Unfinished(self);
        self.0.writer.lock().await.take();
    }

    /// Closes it at once. Reads and writes that are under way fail.
    pub fn abort(&self) {
        self.0.closed.send_replace(true);
        drop(self.0.reader.try_lock().map(|mut reader| reader.take()));
        drop(self.0.writer.try_lock().map(|mut writer| writer.take()));
    }

    /// Whether it was closed here, or a read or write has found it closed.
    pub fn closed(&self) -> bool {
        *self.0.closed.borrow()
    }

    pub fn peer_address(&self) -> &Address {
        &self.0.peer
    }

    pub fn local_address(&self) -> &Address {
        &self.0.local
    }

    pub fn extra_info(&self) -> &ExtraInfo {
        &self.0.info
    }
}
