//! Large values between a link and shared memory, with no buffer in between.
//!
//! On `tcp://` the kernel is lent the sender's pages, and the one copy is into the receiver's. On `ucx://`
//! UCX is given a mapping at each end.

use std::{ops::Range, time::Duration};

use tokio::{io::Interest, net::TcpStream, task::yield_now};

use super::{Reader, Writer, progress};
use crate::{
    Error, Lease, Segment,
    linux::{Splicer, is_in_memory, send_file},
    transport::{Sink, Source},
};

/// The work between two turns for other links.
const STEP_BYTES: u64 = 1 << 20;

impl Reader {
    /// Reads that many raw bytes to the start of `segment`, which has room for them. False if the
    /// transport or the segment has no such way, and then nothing was read.
    pub async fn try_read_into(&mut self, segment: &Segment, size_bytes: u64) -> Result<bool, Error> {
        if !is_in_memory(segment.file()) {
            return Ok(false);
        }
        let mut store_buffered = || {
            let buffered = self.buffer.split_to(self.buffer.len().min(size_bytes as usize));
            segment.write_at(&buffered, 0).map(|()| buffered.len() as u64..size_bytes)
        };
        match &mut self.source {
            Source::Other(_) => return Ok(false),
            Source::Tcp(half) => {
                // It takes two descriptors, which a full store may not have.
                let Ok(splicer) = Splicer::new(STEP_BYTES as usize) else { return Ok(false) };
                splice(&splicer, half.as_ref(), segment, store_buffered()?, self.patience).await?;
            }
            Source::Ucx(half) => half.fill(segment, store_buffered()?, self.patience).await?,
        }
        Ok(true)
    }
}

impl Writer {
    /// Writes the value as raw bytes. False if the transport or the lease has no such way, and then
    /// nothing was written.
    ///
    /// The pages may be read after this returns. Keep the lease until the peer says that it has read them.
    pub async fn try_lend(&mut self, lease: &Lease) -> Result<bool, Error> {
        match &mut self.sink {
            _ if !is_in_memory(lease.file()) => return Ok(false),
            Sink::Other(_) => return Ok(false),
            Sink::Tcp(half) => lend(half.as_ref(), lease, self.patience).await?,
            Sink::Ucx(half) => half.lend(lease, self.patience).await?,
        }
        Ok(true)
    }
}

async fn lend(socket: &TcpStream, lease: &Lease, patience: Option<Duration>) -> Result<(), Error> {
    let mut offset = 0;
    while offset < lease.size_bytes() {
        let len = STEP_BYTES.min(lease.size_bytes() - offset) as usize;
        let sending = socket.async_io(Interest::WRITABLE, || send_file(socket, lease.file(), offset, len));
        offset += progress(patience, sending).await? as u64;
        yield_now().await;
    }
    Ok(())
}

async fn splice(
    splicer: &Splicer,
    socket: &TcpStream,
    segment: &Segment,
    Range { start: mut offset, end }: Range<u64>,
    patience: Option<Duration>,
) -> Result<(), Error> {
    while offset < end {
        let len = STEP_BYTES.min(end - offset) as usize;
        segment.expect(offset..offset + len as u64);
        let moving = || splicer.copy(socket, segment.file(), offset, len);
        offset += progress(patience, socket.async_io(Interest::READABLE, moving)).await? as u64;
        yield_now().await;
    }
    Ok(())
}
