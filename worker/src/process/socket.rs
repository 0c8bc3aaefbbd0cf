//! Frames and descriptors over a Unix socket: a sender that never blocks, and its receiver.

use std::{
    collections::VecDeque,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use rustix::{
    cmsg_space,
    io::Errno,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{Interest, unix::AsyncFd};

use super::wire::{self, Frames, KEPT_BUFFER_BYTES};

/// The most that the kernel takes in one message.
const DESCRIPTORS_AT_ONCE: usize = 253;
const READ_BYTES: usize = 64 << 10;

/// A descriptor that the runtime watches for as long as this lives.
pub(super) type Watched = AsyncFd<Arc<OwnedFd>>;

pub(super) fn watch(descriptor: impl Into<Arc<OwnedFd>>, interest: Interest) -> io::Result<Watched> {
    // SAFETY: an `OwnedFd` stays open and the same while it is shared, which it is until this is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor.into(), interest) }?)
}

/// What waits to be sent. The jobs and requests that are outstanding bound it.
pub(super) struct Outbox {
    socket: Arc<OwnedFd>,
    bytes: Vec<u8>,
    sent_bytes: usize,
    descriptors: VecDeque<Arc<dyn AsFd + Send + Sync>>,
}

impl Outbox {
    pub(super) fn new(socket: impl Into<OwnedFd>) -> Self {
        Self {
            socket: Arc::new(socket.into()),
            bytes: Vec::new(),
            sent_bytes: 0,
            descriptors: VecDeque::new(),
        }
    }

    pub(super) fn socket(&self) -> &Arc<OwnedFd> {
        &self.socket
    }

    /// Adds a descriptor for the next message.
    pub(super) fn attach(&mut self, descriptor: Arc<dyn AsFd + Send + Sync>) {
        self.descriptors.push_back(descriptor);
    }

    pub(super) fn push(&mut self, message: &impl Serialize) {
        wire::encode(message, &mut self.bytes);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Sends what the socket takes now. What a dead executor cannot receive is dropped.
    pub(super) fn flush(&mut self) {
        while self.sent_bytes < self.bytes.len() {
            match self.send_once() {
                Ok(()) | Err(Errno::INTR) => {}
                Err(Errno::PIPE | Errno::CONNRESET) => break,
                // The socket is full, or the kernel is short of memory or room for descriptors.
                Err(_) => {
                    if self.sent_bytes > self.bytes.len() / 2 {
                        self.bytes.drain(..std::mem::take(&mut self.sent_bytes));
                    }
                    return;
                }
            }
        }
        self.clear();
    }

    pub(super) fn clear(&mut self) {
        self.sent_bytes = 0;
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BUFFER_BYTES);
        self.descriptors.clear();
    }

    fn send_once(&mut self) -> Result<(), Errno> {
        let count = self.descriptors.len().min(DESCRIPTORS_AT_ONCE);
        let descriptors: Vec<_> = self.descriptors.range(..count).map(|held| held.as_fd()).collect();
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(DESCRIPTORS_AT_ONCE))];
        let mut beside = SendAncillaryBuffer::new(&mut space);
        if count > 0 {
            beside.push(SendAncillaryMessage::ScmRights(&descriptors));
        }
        // A message has more bytes than descriptors, so with one byte a batch none overtakes its own.
        let rest = &self.bytes[self.sent_bytes..];
        let bytes = [IoSlice::new(if count < self.descriptors.len() { &rest[..1] } else { rest })];
        self.sent_bytes +=
            sendmsg(&self.socket, &bytes, &mut beside, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
        self.descriptors.drain(..count);
        Ok(())
    }
}

/// What has arrived on a socket.
pub(super) struct Inbox {
    frames: Frames,
    descriptors: VecDeque<OwnedFd>,
    scratch: Box<[u8]>,
}

impl Inbox {
    pub(super) fn new() -> Self {
        Self { frames: Frames::default(), descriptors: VecDeque::new(), scratch: vec![0; READ_BYTES].into() }
    }

    /// Reads once without blocking, and says whether there was anything. The end is an error.
    pub(super) fn receive(&mut self, socket: impl AsFd) -> io::Result<bool> {
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(DESCRIPTORS_AT_ONCE))];
        let mut beside = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = match recvmsg(socket, &mut [IoSliceMut::new(&mut self.scratch)], &mut beside, flags) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Err(Errno::CONNRESET) => return Err(io::ErrorKind::UnexpectedEof.into()),
            other => other?,
        };
        for message in beside.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        if received.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.frames.bytes.extend_from_slice(&self.scratch[..received.bytes]);
        Ok(true)
    }

    pub(super) fn next<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.frames.next(u64::MAX)
    }

    pub(super) fn descriptor(&mut self) -> io::Result<OwnedFd> {
        self.descriptors.pop_front().ok_or_else(|| io::Error::other("a message came without its descriptor"))
    }
}
