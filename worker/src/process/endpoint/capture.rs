//! An executor process's standard output and error, which are pipes that its daemon reads.
//!
//! The daemon gives what it finds there to the jobs that are running. So a job must not end while
//! there is something in a pipe, or while the daemon is deciding whose it was.

use std::{
    fs::File,
    io::{self, Write},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::{
    event::{Timespec, epoll},
    fs::fstat,
    io::fcntl_dupfd_cloexec,
};
use whimbrel_protocol::{
    Blob,
    message::{Sampled, Stream},
};

use super::{Endpoint, tripwire::Tripwire};
use crate::process::wire::Report;

const PIECE_BYTES: usize = 64 << 10;
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);
/// How often the poller is asked before a tripwire is made, and before one that was tripped is set again.
const ASKS_PER_SETTING: u32 = 256;

pub(super) struct Capture {
    /// Ready while a pipe holds something. Asking it is the cheapest system call that tells.
    poller: OwnedFd,
    streams: [Captured; 2],
    shortcut: Mutex<Shortcut>,
}

/// Saves asking the poller. `asks` counts how often it was asked since the last setting.
enum Shortcut {
    Unmade { asks: u32 },
    Made { wire: Tripwire, asks: u32 },
    Unavailable,
}

impl Shortcut {
    fn set(self, pipes: [BorrowedFd<'_>; 2]) -> io::Result<Self> {
        let mut wire = match self {
            Self::Made { wire, .. } => wire,
            Self::Unmade { .. } | Self::Unavailable => Tripwire::new()?,
        };
        wire.set(pipes)?;
        Ok(Self::Made { wire, asks: 0 })
    }
}

struct Captured {
    reader: OwnedFd,
    inode: (u64, u64),
    /// What the descriptor was before: the worker's own stream.
    original: Option<File>,
}

fn standard(stream: Stream) -> BorrowedFd<'static> {
    // SAFETY: it is only passed to calls that fail harmlessly if user code has closed it.
    unsafe { BorrowedFd::borrow_raw(if stream == Stream::Stdout { 1 } else { 2 }) }
}

fn inode(descriptor: BorrowedFd<'_>) -> io::Result<(u64, u64)> {
    Ok(fstat(descriptor).map(|status| (status.st_dev, status.st_ino))?)
}

impl Capture {
    /// Puts the pipes in place of descriptors 1 and 2.
    pub(super) fn begin([out, out_writer, err, err_writer]: [OwnedFd; 4]) -> io::Result<Self> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let replace = |stream, reader: OwnedFd, writer: OwnedFd| {
            epoll::add(&poller, &reader, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            let original = fcntl_dupfd_cloexec(standard(stream), 3).ok().map(File::from);
            // SAFETY: no Rust value owns the standard descriptors.
            if unsafe { libc::dup2(writer.as_raw_fd(), standard(stream).as_raw_fd()) } < 0 {
                return Err(io::Error::last_os_error());
            }
            Ok((Captured { reader, inode: inode(standard(stream))?, original }, writer))
        };
        let (out, err) =
            (replace(Stream::Stdout, out, out_writer)?, replace(Stream::Stderr, err, err_writer)?);
        // With a writer that is never closed, a pipe is ready only when it holds something.
        std::mem::forget((out.1, err.1));
        Ok(Self { poller, streams: [out.0, err.0], shortcut: Mutex::new(Shortcut::Unmade { asks: 0 }) })
    }

    fn is_untouched(&self) -> bool {
        let Some(mut shortcut) = self.shortcut.try_lock() else { return false };
        let asks = match &mut *shortcut {
            Shortcut::Made { wire, .. } if wire.is_intact() => return true,
            Shortcut::Made { asks, .. } | Shortcut::Unmade { asks } => asks,
            Shortcut::Unavailable => return false,
        };
        *asks += 1;
        if *asks == ASKS_PER_SETTING {
            let pipes = self.streams.each_ref().map(|captured| captured.reader.as_fd());
            let old = std::mem::replace(&mut *shortcut, Shortcut::Unavailable);
            *shortcut = old.set(pipes).unwrap_or(Shortcut::Unavailable);
        }
        false
    }

    fn is_empty(&self) -> bool {
        if self.is_untouched() {
            return true;
        }
        let mut events = [MaybeUninit::uninit()];
        !epoll::wait(&self.poller, &mut events, Some(&Timespec::default()))
            .is_ok_and(|(ready, _)| !ready.is_empty())
    }

    fn stream(&self, stream: Stream) -> &Captured {
        &self.streams[usize::from(stream != Stream::Stdout)]
    }
}

impl<T> Endpoint<T> {
    /// Whether the stream's descriptor is the daemon's pipe: user code may have sent it elsewhere.
    pub fn captures(&self, stream: Stream) -> bool {
        let capture = self.capture.as_ref().map(|capture| capture.stream(stream));
        capture.is_some_and(|captured| inode(standard(stream)).is_ok_and(|now| now == captured.inode))
    }

    /// Whether a job may end without [`Self::settle_output`].
    pub fn is_output_settled(&self) -> bool {
        let settled =
            |capture: &Capture| capture.is_empty() && self.reporter.region.drains().is_multiple_of(2);
        self.capture.as_ref().is_none_or(settled)
    }

    /// Waits until the daemon has dealt with what is in the pipes now.
    pub fn settle_output(&self) {
        // Whatever drain is under way, the one after it began after this call.
        let enough = self.reporter.region.drains().wrapping_add(4) & !1;
        self.pause_while(|| !self.is_output_settled() && self.reporter.region.drains() < enough);
    }

    fn pause_while(&self, condition: impl Fn() -> bool) {
        let mut pause = FIRST_PAUSE;
        while condition() && !self.reporter.closed.load(Relaxed) {
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Reports output that is known to be this job's, after all that was written before it.
    pub fn write(&self, ticket: Option<u64>, stream: Stream, bytes: &[u8], to_everyone: bool) {
        for bytes in bytes.chunks(if stream == Stream::Event { usize::MAX } else { PIECE_BYTES }) {
            self.pause_while(|| self.reporter.region.is_hushed());
            self.settle_output();
            self.reporter.report(&Report::Wrote { ticket, stream, bytes: Blob::from(bytes), to_everyone });
        }
    }

    /// Writes what is no job's to the worker's own stream.
    pub fn write_as_worker(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        self.settle_output();
        let original = self.capture.as_ref().and_then(|capture| capture.stream(stream).original.as_ref());
        original.map_or(Ok(()), |mut original| original.write_all(bytes))
    }

    pub fn report_samples(&self, samples: Vec<Sampled>) {
        self.reporter.report(&Report::Sampled(samples));
    }

    /// Sets what is called, on the thread that reads orders, with each request for stacks. That is
    /// to be answered with [`crate::executor::Stacks`] as MessagePack, and must not block.
    pub fn on_stack_request(&self, handle: impl Fn(u64) + Send + 'static) {
        *self.stack_handler.lock() = Some(Box::new(handle));
    }

    pub fn is_closed(&self) -> bool {
        self.reporter.closed.load(Relaxed)
    }
}
