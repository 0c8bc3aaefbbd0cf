//! `unix://`: the one transport that also passes descriptors.

use std::{
    fs,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::fs::FileTypeExt},
    path::{Path, PathBuf},
    pin::Pin,
    task::{Context, Poll, ready},
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::{
        UnixListener, UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
};

use super::{Descriptors, Sink, Source, Stream};
use crate::{link::MAX_DESCRIPTORS, linux::socket_path};

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

pub(super) async fn connect(path: &Path) -> io::Result<Stream> {
    Ok(stream(UnixStream::connect(socket_path(path)).await?))
}

pub(crate) struct Acceptor {
    listener: UnixListener,
    path: PathBuf,
}

impl Acceptor {
    pub(super) async fn bind(path: &Path) -> io::Result<Self> {
        // A listener that was killed leaves its file behind.
        if fs::metadata(socket_path(path)).is_ok_and(|file| file.file_type().is_socket())
            && connect(path).await.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
        Ok(Self { listener: UnixListener::bind(socket_path(path))?, path: path.into() })
    }

    pub(super) async fn accept(&self) -> io::Result<Stream> {
        Ok(stream(self.listener.accept().await?.0))
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        let _ = fs::remove_file(socket_path(&self.path));
    }
}

fn stream(socket: UnixStream) -> Stream {
    let (incoming, outgoing) = (Descriptors::default(), Descriptors::default());
    let (read, write) = socket.into_split();
    Stream {
        read: Source::Other(Box::new(Receiving { socket: read, descriptors: incoming.clone() })),
        write: Sink::Other(Box::new(Sending { socket: write, descriptors: outgoing.clone() })),
        descriptors: Some((incoming, outgoing)),
        hatch: None,
        info: Default::default(),
    }
}

struct Receiving {
    socket: OwnedReadHalf,
    descriptors: Descriptors,
}

impl Receiving {
    fn receive(&self, into: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let socket: &UnixStream = self.socket.as_ref();
        let got = recvmsg(socket, &mut [IoSliceMut::new(into)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let mut descriptors = self.descriptors.lock();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(more) = message {
                descriptors.extend(more);
            }
        }
        if got.flags.contains(rustix::net::ReturnFlags::CTRUNC) || descriptors.len() > 2 * MAX_DESCRIPTORS {
            return Err(io::Error::other("more descriptors arrived than this process can take"));
        }
        Ok(got.bytes)
    }
}

impl AsyncRead for Receiving {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let socket: &UnixStream = self.socket.as_ref();
        loop {
            ready!(socket.poll_read_ready(cx))?;
            let room = buf.remaining().min(64 * 1024);
            match socket.try_io(Interest::READABLE, || self.receive(buf.initialize_unfilled_to(room))) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                received => return Poll::Ready(received.map(|count| buf.advance(count))),
            }
        }
    }
}

struct Sending {
    socket: OwnedWriteHalf,
    descriptors: Descriptors,
}

impl Sending {
    fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        let mut descriptors = self.descriptors.lock();
        let borrowed: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !borrowed.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&borrowed)) {
            return Err(io::Error::other("too many descriptors for one frame"));
        }
        let socket: &UnixStream = self.socket.as_ref();
        let sent = sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
        descriptors.clear();
        Ok(sent)
    }
}

impl AsyncWrite for Sending {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let socket: &UnixStream = self.socket.as_ref();
        loop {
            ready!(socket.poll_write_ready(cx))?;
            match socket.try_io(Interest::WRITABLE, || self.send(bytes)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                sent => return Poll::Ready(sent),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
