//! Authenticated connections that carry frames, on any transport.
//!
//! No read or write here may be cancelled and then resumed: drop the link with it.

mod segments;

use std::{
    io,
    os::fd::{BorrowedFd, OwnedFd, RawFd},
    pin::Pin,
    task::{Context, Waker},
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, ReadBuf},
    sync::mpsc,
};

use crate::{
    Address, Error, Secret,
    frame::{self, HEAD_BYTES},
    handshake::Side,
    transport::{self, Acceptor, Connection, Descriptors, ExtraInfo, Parcel, Sink, Source},
};

/// The most descriptors that go with one frame.
pub const MAX_DESCRIPTORS: usize = 64;

const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 16 * 1024;
const POUR_BYTES: usize = 256 * 1024;
/// A buffer that grew past this for one frame is given back.
const KEPT_BUFFER_BYTES: usize = 2 << 20;

/// The head of an empty frame, which stands for the next message in the hatch.
const HANDED_OVER: [u8; HEAD_BYTES] = [0; HEAD_BYTES];

pub struct Link {
    pub reader: Reader,
    pub writer: Writer,
    pub local: Address,
    pub peer: Address,
}

impl Link {
    /// Dials once.
    pub async fn connect(address: &Address, secret: &Secret) -> Result<Self, Error> {
        secret.allows(address)?;
        transport::check(address.scheme())?;
        let dialled = tokio::time::timeout(CONNECT_PATIENCE, transport::connect(address)).await;
        let connection = dialled
            .unwrap_or(Err(io::ErrorKind::TimedOut.into()))
            .map_err(|cause| Error::NothingAnswers { address: address.clone(), cause })?;
        Self::open(connection, secret, Side::Dialler, address).await
    }

    async fn open(
        connection: Connection,
        secret: &Secret,
        side: Side,
        name: &Address,
    ) -> Result<Self, Error> {
        let (local, peer, name) = (connection.local.clone(), connection.peer.clone(), name.to_string());
        let socket = connection.socket();
        let stream = within(Some(HANDSHAKE_PATIENCE), connection.authenticate(secret, side, &name)).await??;
        let (incoming, outgoing) = stream.descriptors.unzip();
        let (handed_in, handed_out) = stream.hatch.unzip();
        Ok(Self {
            reader: Reader {
                source: stream.read,
                buffer: BytesMut::new(),
                descriptors: incoming,
                hatch: handed_in,
                patience: None,
                info: stream.info,
            },
            writer: Writer {
                sink: stream.write,
                socket,
                buffer: Vec::new(),
                descriptors: outgoing,
                hatch: handed_out,
                patience: None,
            },
            local,
            peer,
        })
    }

    /// Copies bytes both ways until either link ends.
    pub async fn join(mut self, mut other: Self) -> Result<(), Error> {
        tokio::select! {
            ended = self.reader.pour(&mut other.writer) => ended,
            ended = other.reader.pour(&mut self.writer) => ended,
        }
    }
}

pub struct Listener {
    acceptor: Acceptor,
    address: Address,
}

impl Listener {
    pub async fn bind(address: &Address) -> Result<Self, Error> {
        transport::check(address.scheme())?;
        match Acceptor::bind(address).await {
            Ok((acceptor, address)) => Ok(Self { acceptor, address }),
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                Err(Error::AddressInUse(address.clone()))
            }
            Err(cause) => Err(Error::CannotListen { address: address.clone(), cause }),
        }
    }

    /// As bound: with the port that was taken.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Waits out a shortage of descriptors. It can be cancelled.
    pub async fn accept(&self) -> Incoming {
        loop {
            match self.acceptor.accept(&self.address).await {
                Ok(connection) => return Incoming(connection),
                Err(error) => {
                    tracing::debug!(address = %self.address, %error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            }
        }
    }
}

/// A connection from a stranger. Authenticate it in a task of its own, since it may stall.
pub struct Incoming(Connection);

impl Incoming {
    pub async fn authenticate(self, secret: &Secret) -> Result<Link, Error> {
        secret.allows(&self.0.local)?;
        let peer = self.0.peer.clone();
        Link::open(self.0, secret, Side::Listener, &peer).await
    }
}

pub struct Reader {
    source: Source,
    buffer: BytesMut,
    descriptors: Option<Descriptors>,
    hatch: Option<mpsc::Receiver<Parcel>>,
    patience: Option<Duration>,
    info: ExtraInfo,
}

impl Reader {
    pub(crate) fn extra_info(&self) -> &ExtraInfo {
        &self.info
    }

    /// Makes a read fail once no byte has come for this long. A large frame may take longer.
    pub fn set_patience(&mut self, patience: Option<Duration>) {
        self.patience = patience;
    }

    pub async fn recv<T: DeserializeOwned + 'static>(&mut self) -> Result<T, Error> {
        self.fill(HEAD_BYTES).await?;
        let mut head = [0; HEAD_BYTES];
        self.buffer.copy_to_slice(&mut head);
        if let Some(hatch) = self.hatch.as_mut().filter(|_| head == HANDED_OVER) {
            let parcel = hatch.try_recv().ok().and_then(|parcel| parcel.downcast().ok());
            return parcel
                .map(|message| *message)
                .ok_or_else(|| Error::Malformed("it is of another type".into()));
        }
        let (message_bytes, payload_bytes) = frame::decode_head(&head)?;
        self.fill(message_bytes).await?;
        let message = self.buffer.split_to(message_bytes);
        let payload = self.read_bytes(payload_bytes).await?;
        if message_bytes > KEPT_BUFFER_BYTES {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        frame::decode(&message, payload)
    }

    /// Fills `into` with raw bytes that follow a frame.
    pub async fn read_raw(&mut self, into: &mut [u8]) -> Result<(), Error> {
        let mut filled = self.buffer.len().min(into.len());
        self.buffer.copy_to_slice(&mut into[..filled]);
        while filled < into.len() {
            filled += progress(self.patience, self.source.bytes().read(&mut into[filled..])).await?;
        }
        Ok(())
    }

    /// Reads that many raw bytes into a buffer of their own.
    pub async fn read_bytes(&mut self, len: usize) -> Result<Bytes, Error> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(io::Error::other)?;
        let buffered = self.buffer.len().min(len);
        bytes.extend_from_slice(&self.buffer[..buffered]);
        self.buffer.advance(buffered);
        while bytes.len() < len {
            let mut rest = self.source.bytes().take((len - bytes.len()) as u64);
            progress(self.patience, rest.read_buf(&mut bytes)).await?;
        }
        Ok(bytes.into())
    }

    /// The next descriptor that came with the frames read so far.
    pub fn take_descriptor(&mut self) -> Result<OwnedFd, Error> {
        let next = self.descriptors.as_ref().and_then(|descriptors| descriptors.lock().pop_front());
        next.ok_or_else(|| Error::Malformed("a descriptor is missing".into()))
    }

    /// Whether an idle link is still open, with nothing to read.
    pub(crate) fn is_quiet(&mut self) -> bool {
        let mut byte = [0];
        let mut context = Context::from_waker(Waker::noop());
        let read = Pin::new(self.source.bytes()).poll_read(&mut context, &mut ReadBuf::new(&mut byte));
        self.buffer.is_empty() && read.is_pending()
    }

    async fn fill(&mut self, len: usize) -> Result<(), Error> {
        while self.buffer.len() < len {
            self.buffer.reserve((len - self.buffer.len()).clamp(READ_BYTES, KEPT_BUFFER_BYTES));
            progress(self.patience, self.source.bytes().read_buf(&mut self.buffer)).await?;
        }
        Ok(())
    }

    async fn pour(&mut self, into: &mut Writer) -> Result<(), Error> {
        into.write_raw(&self.buffer.split()).await?;
        let mut bytes = vec![0; POUR_BYTES];
        while let count @ 1.. = self.source.bytes().read(&mut bytes).await? {
            into.write_raw(&bytes[..count]).await?;
        }
        Ok(())
    }
}

pub struct Writer {
    sink: Sink,
    /// The TCP socket under `sink`, which owns it.
    socket: Option<RawFd>,
    buffer: Vec<u8>,
    descriptors: Option<Descriptors>,
    hatch: Option<mpsc::Sender<Parcel>>,
    patience: Option<Duration>,
}

impl Writer {
    /// Makes a write fail once the other end has taken no byte for this long.
    pub fn set_patience(&mut self, patience: Option<Duration>) {
        self.patience = patience;
    }

    /// Ends a link over TCP once the other host has taken nothing for this long, even if nobody is
    /// writing by then. Left to itself, the kernel sends again for a quarter of an hour.
    pub fn give_up_after(&mut self, patience: Duration) {
        if let Some(socket) = self.socket {
            // SAFETY: `sink` keeps the socket open.
            let socket = unsafe { BorrowedFd::borrow_raw(socket) };
            let _ = socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(patience));
        }
    }

    /// Sends one frame. After [`Error::Oversized`] nothing was sent, and the link is still good.
    pub async fn send<T: Serialize + ?Sized>(&mut self, message: &T) -> Result<(), Error> {
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.clear();
        let payloads = frame::encode_parts(message, &mut buffer)?;
        self.queue(&buffer).await?;
        if buffer.capacity() <= KEPT_BUFFER_BYTES {
            self.buffer = buffer;
        }
        for payload in payloads {
            self.queue(&payload).await?;
        }
        self.flush().await
    }

    /// Sends `messages` as frames of `Vec<T>`, as few as the limits on a frame allow.
    pub async fn send_all<T: Serialize>(&mut self, mut messages: &[T]) -> Result<(), Error> {
        let mut count = 4096;
        while !messages.is_empty() {
            let (now, later) = messages.split_at(count.min(messages.len()));
            match self.send(now).await {
                Ok(()) => messages = later,
                Err(Error::Oversized { .. }) if now.len() > 1 => count = now.len() / 2,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// As [`Self::send_all`], for a reader that takes them as this very type. Within one process they
    /// are not encoded.
    pub async fn hand_over<T: Serialize + Send + Sync + 'static>(
        &mut self,
        messages: Vec<T>,
    ) -> Result<(), Error> {
        let Some(hatch) = &self.hatch else { return self.send_all(&messages).await };
        within(self.patience, hatch.send(Box::new(messages))).await?.map_err(|_| Error::Closed)?;
        self.write_raw(&HANDED_OVER).await
    }

    pub fn passes_descriptors(&self) -> bool {
        self.descriptors.is_some()
    }

    pub fn stop_passing_descriptors(&mut self) {
        self.descriptors = None;
    }

    /// Sends one frame with up to [`MAX_DESCRIPTORS`] descriptors.
    pub async fn send_with_descriptors<T: Serialize + ?Sized>(
        &mut self,
        message: &T,
        descriptors: Vec<OwnedFd>,
    ) -> Result<(), Error> {
        match &self.descriptors {
            Some(outgoing) => *outgoing.lock() = descriptors.into(),
            None if descriptors.is_empty() => {}
            None => return Err(io::Error::other("this transport passes no descriptors").into()),
        }
        self.send(message).await
    }

    /// Writes raw bytes after a frame that announced them.
    pub async fn write_raw(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.queue(bytes).await?;
        self.flush().await
    }

    async fn flush(&mut self) -> Result<(), Error> {
        Ok(within(self.patience, self.sink.bytes().flush()).await??)
    }

    /// Leaves the last bytes with the transport, until the next flush.
    async fn queue(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        while !bytes.is_empty() {
            bytes = &bytes[progress(self.patience, self.sink.bytes().write(bytes)).await?..];
        }
        Ok(())
    }
}

/// The count of bytes that one read or write moved, which is at least one.
async fn progress(
    patience: Option<Duration>,
    io: impl Future<Output = io::Result<usize>>,
) -> Result<usize, Error> {
    let count = within(patience, io).await??;
    if count == 0 { Err(Error::Closed) } else { Ok(count) }
}

pub(crate) async fn within<T>(patience: Option<Duration>, work: impl Future<Output = T>) -> Result<T, Error> {
    match patience {
        Some(patience) => tokio::time::timeout(patience, work).await.map_err(|_| Error::Silent(patience)),
        None => Ok(work.await),
    }
}
