//! The pipes behind an executor's standard output and error.
//!
//! The daemon is their only reader, so what an executor wrote before it crashed is still there.

use std::{io, os::fd::OwnedFd, time::Duration};

use rustix::{
    buffer::spare_capacity,
    io::{ioctl_fionbio, ioctl_fionread},
    pipe::{PipeFlags, pipe_with},
};
use tokio::{
    io::{AsyncWriteExt, Interest, Stderr, Stdout},
    time::timeout,
};
use whimbrel_protocol::message::Stream;

use crate::{
    executor::{Event, Ticket, Wrote},
    process::socket::{Watched, watch},
};

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
/// How long a worker waits for its own standard streams to take something.
const RELAY_PATIENCE: Duration = Duration::from_secs(1);

pub(super) type Chunks = Vec<(Stream, Vec<u8>)>;

pub(super) struct Pipes {
    readers: [Option<Watched>; 2],
    own: (Stdout, Stderr),
}

impl Pipes {
    /// With the executor's descriptors: both ends of one pipe, then of the other.
    pub(super) fn open() -> io::Result<(Self, [OwnedFd; 4])> {
        let ((out, out_writer), (err, err_writer)) =
            (pipe_with(PipeFlags::CLOEXEC)?, pipe_with(PipeFlags::CLOEXEC)?);
        let watched = |reader: &OwnedFd| {
            ioctl_fionbio(reader, true)?;
            watch(reader.try_clone()?, Interest::READABLE).map(Some)
        };
        let (readers, own) = ([watched(&out)?, watched(&err)?], (tokio::io::stdout(), tokio::io::stderr()));
        Ok((Self { readers, own }, [out, out_writer, err, err_writer]))
    }

    /// Waits until [`Self::read`] is due.
    pub(super) async fn written(&mut self) {
        async fn ready(slot: &mut Option<Watched>) {
            let Some(reader) = slot else { return std::future::pending().await };
            let is_open = reader.readable().await.is_ok_and(|mut ready| {
                // Clearing empties the guard, though the pipe stays ready for ever once it is closed.
                let is_closed = ready.ready().is_read_closed();
                ready.clear_ready();
                !is_closed || ioctl_fionread(&*reader).is_ok_and(|bytes| bytes > 0)
            });
            slot.take_if(|_| !is_open);
        }
        let [out, err] = &mut self.readers;
        tokio::select! { () = ready(out) => {}, () = ready(err) => {} }
    }

    /// All that is in them now.
    pub(super) fn read(&self) -> Chunks {
        let read = |(reader, stream): (&Option<Watched>, Stream)| {
            let reader = reader.as_ref()?;
            let mut bytes =
                Vec::with_capacity(ioctl_fionread(reader).ok().filter(|bytes| *bytes > 0)? as usize);
            rustix::io::read(reader, spare_capacity(&mut bytes)).ok()?;
            Some((stream, bytes))
        };
        self.readers.iter().zip(STREAMS).filter_map(read).collect()
    }

    /// Gives the chunks to the jobs that were running, or with none to the worker's own streams.
    pub(super) fn attribute(chunks: &mut Chunks, running: &[Ticket], events: &mut Vec<Event>) {
        let wrote = |(stream, bytes)| Wrote { tickets: running.into(), stream, bytes, to_everyone: false };
        if !running.is_empty() {
            events.extend(chunks.drain(..).map(|chunk| Event::Wrote(Box::new(wrote(chunk)))));
        }
    }

    pub(super) async fn relay(&mut self, chunks: Chunks) {
        async fn write(own: &mut (impl AsyncWriteExt + Unpin), bytes: &[u8]) -> io::Result<()> {
            own.write_all(bytes).await?;
            own.flush().await
        }
        for (stream, bytes) in chunks {
            // With nobody to read it, there is nobody to tell either.
            let _ = match stream {
                Stream::Stdout => timeout(RELAY_PATIENCE, write(&mut self.own.0, &bytes)).await,
                _ => timeout(RELAY_PATIENCE, write(&mut self.own.1, &bytes)).await,
            };
        }
    }
}
