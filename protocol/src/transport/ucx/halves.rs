//! The two halves of a link over UCX: a byte stream made of messages, of which an empty one is the end.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    net::TcpStream,
    ops::Range,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::{mpsc, oneshot},
};

use super::{
    engine::{AHEAD_BYTES, Awaited, Done, Engine, Order, Piece, SMALL_BYTES},
    ucp::Buffer,
};
use crate::{Error, Lease, Segment, link::within, linux::Window};

const MESSAGES_IN_FLIGHT: usize = 4;
/// How much of a segment one message carries.
const WINDOW_BYTES: u64 = 8 << 20;

/// A link's place in its engine, which it keeps until both halves are gone.
struct Seat {
    engine: &'static Engine,
    tag: u64,
}

impl Seat {
    fn ask(&self, order: impl FnOnce(Done) -> Order) -> Awaited {
        let (done, awaited) = oneshot::channel();
        self.engine.order(self.tag, order(done));
        awaited
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.engine.order(self.tag, Order::Close);
    }
}

/// From now on, messages with that tag reach the first half.
pub(super) fn open(engine: &'static Engine, tag: u64) -> (Receiving, Sending) {
    let ((sender, pieces), ahead_bytes) = (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
    engine.order(tag, Order::Open { pieces: sender, ahead_bytes: ahead_bytes.clone() });
    let seat = Arc::new(Seat { engine, tag });
    let receiving =
        Receiving { seat: seat.clone(), pieces, ahead_bytes, next: None, unread: Bytes::new(), ended: false };
    (receiving, Sending { seat, in_flight: VecDeque::new(), ended: false })
}

/// A failed transfer is a broken link, whatever UCX calls it.
fn broken(reason: String) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, reason)
}

fn received(outcome: Result<Result<Buffer, String>, oneshot::error::RecvError>) -> io::Result<Buffer> {
    outcome.map_err(|_| io::ErrorKind::UnexpectedEof)?.map_err(broken)
}

pub(crate) struct Receiving {
    seat: Arc<Seat>,
    pieces: mpsc::UnboundedReceiver<Piece>,
    ahead_bytes: Arc<AtomicUsize>,
    next: Option<Piece>,
    unread: Bytes,
    ended: bool,
}

impl Receiving {
    /// Takes the next piece from the engine, unless one is at hand or the stream has ended.
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.next.is_none() && !self.ended {
            self.next = ready!(self.pieces.poll_recv(cx));
            self.ended = self.next.is_none();
        }
        Poll::Ready(())
    }

    /// Leaves `unread` empty only at the end of the stream.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.unread.is_empty() && !self.ended {
            ready!(self.poll_next(cx));
            match &mut self.next {
                Some(Piece::Offered(len)) => {
                    let buffer = Buffer::Heap(vec![0; *len]);
                    self.next = Some(Piece::Coming(self.seat.ask(|done| Order::Receive(buffer, done))));
                }
                Some(Piece::Coming(awaited)) => {
                    let outcome = ready!(Pin::new(awaited).poll(cx));
                    (self.next, self.ended) = (None, true);
                    if let Buffer::Heap(bytes) = received(outcome)? {
                        self.make_room(bytes.len());
                        (self.ended, self.unread) = (bytes.is_empty(), bytes.into());
                    }
                }
                None => {}
            }
        }
        Poll::Ready(Ok(()))
    }

    fn make_room(&self, len: usize) {
        if len <= SMALL_BYTES && self.ahead_bytes.fetch_sub(len, SeqCst) >= AHEAD_BYTES {
            self.seat.engine.order(self.seat.tag, Order::Resume);
        }
    }

    /// Has UCX put the stream's next bytes straight into that part of the segment.
    pub(crate) async fn fill(
        &mut self,
        segment: &Segment,
        Range { start: mut offset, end }: Range<u64>,
        patience: Option<Duration>,
    ) -> Result<(), Error> {
        // UCX may write on after this was given up, so until it is done the segment must not be reused.
        let lease = Arc::new(segment.lease(end)?);
        let mut in_flight = VecDeque::new();
        while offset < end {
            if self.unread.is_empty() {
                within(patience, poll_fn(|cx| self.poll_next(cx))).await?;
                if let Some(Piece::Offered(len)) = self.next
                    && len as u64 <= end - offset
                {
                    let window = Buffer::Window(Window::to_write(segment, lease.clone(), offset, len)?);
                    in_flight.push_back(self.seat.ask(|done| Order::Receive(window, done)));
                    (self.next, offset) = (None, offset + len as u64);
                    if let Some(oldest) = (in_flight.len() > 2).then(|| in_flight.pop_front()).flatten() {
                        received(within(patience, oldest).await?)?;
                    }
                    continue;
                }
                within(patience, poll_fn(|cx| self.poll_fill(cx))).await??;
            }
            let bytes = self.unread.split_to(self.unread.len().min((end - offset) as usize));
            if bytes.is_empty() {
                return Err(Error::Closed);
            }
            segment.write_at(&bytes, offset)?;
            offset += bytes.len() as u64;
        }
        for awaited in in_flight {
            received(within(patience, awaited).await?)?;
        }
        Ok(())
    }
}

impl AsyncRead for Receiving {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_fill(cx))?;
        let count = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread[..count]);
        self.unread.advance(count);
        if self.unread.is_empty() {
            self.unread = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        self.pieces.close();
        self.seat.engine.order(self.seat.tag, Order::Resume);
    }
}

pub(crate) struct Sending {
    seat: Arc<Seat>,
    in_flight: VecDeque<Awaited>,
    ended: bool,
}

impl Sending {
    /// Names the peer. The link ends with `socket`.
    pub(super) async fn join(&self, socket: TcpStream, peer: Vec<u8>, peer_tag: u64) -> io::Result<()> {
        received(self.seat.ask(|done| Order::Join { socket, peer, peer_tag, done }).await).map(drop)
    }

    /// Waits until at most `left` messages have yet to be taken by the peer.
    fn poll_taken(&mut self, cx: &mut Context<'_>, left: usize) -> Poll<()> {
        while self.in_flight.len() > left {
            // A peer may take a message and end before its answer is here. So, as on a socket, only
            // the next write fails.
            if received(ready!(Pin::new(&mut self.in_flight[0]).poll(cx))).is_err() {
                self.ended = true;
            }
            self.in_flight.pop_front();
        }
        Poll::Ready(())
    }

    fn send(&mut self, buffer: Buffer) -> io::Result<()> {
        if self.ended {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.in_flight.push_back(self.seat.ask(|done| Order::Send(buffer, done)));
        Ok(())
    }

    fn end(&mut self) {
        let _ = self.send(Buffer::Heap(Vec::new()));
        self.ended = true;
    }

    /// Has UCX read the value straight from its segment.
    pub(crate) async fn lend(&mut self, lease: &Lease, patience: Option<Duration>) -> Result<(), Error> {
        for offset in (0..lease.size_bytes()).step_by(WINDOW_BYTES as usize) {
            within(patience, poll_fn(|cx| self.poll_taken(cx, MESSAGES_IN_FLIGHT - 1))).await?;
            let len = WINDOW_BYTES.min(lease.size_bytes() - offset) as usize;
            self.send(Buffer::Window(Window::to_read(lease, offset, len)?))?;
        }
        for left in (0..MESSAGES_IN_FLIGHT).rev() {
            within(patience, poll_fn(|cx| self.poll_taken(cx, left))).await?;
        }
        Ok(())
    }
}

impl AsyncWrite for Sending {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_taken(cx, MESSAGES_IN_FLIGHT - 1));
        let count = bytes.len().min(SMALL_BYTES);
        if count > 0 {
            self.send(Buffer::Heap(bytes[..count].into()))?;
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_taken(cx, 0).map(Ok)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end();
        self.poll_flush(cx)
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.end();
    }
}
