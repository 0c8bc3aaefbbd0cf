//! Two pipes in shared memory, one each way, between two ranks on one host.
//!
//! Moving bytes takes no system call. A socket beside the pipes wakes a rank that sleeps, and its end
//! tells that the other rank is gone. All of the crate's `unsafe` is here.

use std::{
    future::poll_fn,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream as StdUnixStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll, ready},
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::net::{SendFlags, Shutdown};
use tokio::net::UnixStream;
use whimbrel_protocol::Segment;

use crate::pace::Pace;

const PIPE_BYTES: usize = 1 << 20;
/// The reader may start on this much while the writer copies the rest.
const SLICE_BYTES: usize = 64 << 10;
/// Each write is padded to a multiple of this, so that the end of a pipe never cuts a number in two.
const GRAIN_BYTES: usize = 16;
const WORDS_BYTES: usize = 4096;
const REGION_BYTES: usize = WORDS_BYTES + 2 * PIPE_BYTES;

/// The other rank has closed its end.
pub(crate) struct Closed;

/// Each side has one of each, and each has cache lines of its own.
#[derive(Clone, Copy)]
enum Word {
    Written,
    Read,
    Asleep,
}

struct Region {
    memory: MmapRaw,
    bell: UnixStream,
    side: usize,
}

/// Makes the pipes, and the descriptors with which the other rank can [`attach`].
pub(crate) fn create() -> io::Result<(Writer, Reader, Vec<OwnedFd>)> {
    let segment = Segment::create()?;
    segment.resize(REGION_BYTES as u64)?;
    let (ours, theirs) = StdUnixStream::pair()?;
    let (writer, reader) = open(&segment, ours, 0)?;
    Ok((writer, reader, vec![segment.file().try_clone()?.into(), theirs.into()]))
}

pub(crate) fn attach(memory: OwnedFd, bell: OwnedFd) -> io::Result<(Writer, Reader)> {
    open(&memory.into(), bell.into(), 1)
}

fn open(segment: &Segment, bell: StdUnixStream, side: usize) -> io::Result<(Writer, Reader)> {
    if segment.file().metadata()?.len() != REGION_BYTES as u64 {
        return Err(io::Error::other("the shared memory has the wrong size"));
    }
    bell.set_nonblocking(true)?;
    let memory = MmapOptions::new().len(REGION_BYTES).map_raw(segment.file())?;
    let bell = UnixStream::from_std(bell)?;
    let region = Arc::new(Region { memory, bell, side });
    Ok((Writer { region: region.clone(), written: 0, read: 0 }, Reader { region, written: 0, read: 0 }))
}

impl Region {
    fn word(&self, side: usize, word: Word) -> &AtomicU64 {
        // SAFETY: the offset is aligned, lies in the first page of the mapping, and is only ever
        // reached atomically.
        unsafe { AtomicU64::from_ptr(self.memory.as_mut_ptr().add((side * 3 + word as usize) * 128).cast()) }
    }

    fn theirs(&self, word: Word) -> u64 {
        self.word(1 - self.side, word).load(SeqCst)
    }

    /// The place of that byte in the pipe that `side` writes, and how many follow it in one piece.
    fn place(&self, side: usize, position: u64) -> (*mut u8, usize) {
        let at = (position % PIPE_BYTES as u64) as usize;
        (self.memory.as_mut_ptr().wrapping_add(WORDS_BYTES + side * PIPE_BYTES + at), PIPE_BYTES - at)
    }

    fn publish(&self, word: Word, position: u64, pace: &Pace) {
        pace.note_progress();
        self.word(self.side, word).store(position, SeqCst);
        if self.theirs(Word::Asleep) != 0 && self.word(1 - self.side, Word::Asleep).swap(0, SeqCst) != 0 {
            // A full socket will wake its reader too, and a closed one has none.
            let _ = rustix::net::send(&self.bell, &[0], SendFlags::NOSIGNAL);
        }
    }

    /// Waits until the other side's `word` is no longer `seen`, and returns it.
    async fn change(&self, word: Word, seen: u64, pace: &Pace) -> Result<u64, Closed> {
        let changed = || Some(self.theirs(word)).filter(|&now| now != seen);
        poll_fn(|context| {
            // Said before the last look, so that a change after that look rings the bell.
            if pace.is_sleepy() {
                self.word(self.side, Word::Asleep).store(1, SeqCst);
            }
            match changed() {
                Some(now) => Poll::Ready(Ok(now)),
                None if pace.is_sleepy() => self.poll_closed(context).map(|()| changed().ok_or(Closed)),
                None => Poll::Pending,
            }
        })
        .await
    }

    fn poll_closed(&self, context: &mut Context<'_>) -> Poll<()> {
        while ready!(self.bell.poll_read_ready(context)).is_ok() {
            match self.bell.try_read(&mut [0; 64]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => break,
                // The bell may have rung for the other pipe, so both must look again.
                Ok(_) => context.waker().wake_by_ref(),
            }
        }
        Poll::Ready(())
    }
}

impl Drop for Region {
    /// Ends the socket even if a forked child still has it.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.bell, Shutdown::Both);
    }
}

pub(crate) struct Writer {
    region: Arc<Region>,
    written: u64,
    /// As last seen.
    read: u64,
}

impl Writer {
    /// The reader must ask for these very lengths.
    pub(crate) async fn write(&mut self, parts: [&[u8]; 2], pace: &Pace) -> Result<(), Closed> {
        let region = &*self.region;
        for mut bytes in parts {
            while !bytes.is_empty() {
                let room = (self.read + PIPE_BYTES as u64).saturating_sub(self.written) as usize;
                if room == 0 {
                    region.publish(Word::Written, self.written, pace);
                    self.read = region.change(Word::Read, self.read, pace).await?;
                    continue;
                }
                let (place, unbroken) = region.place(region.side, self.written);
                let (now, later) = bytes.split_at(bytes.len().min(room).min(unbroken).min(SLICE_BYTES));
                // SAFETY: the range lies in our pipe, and the reader has published that it is done with it.
                unsafe { place.copy_from_nonoverlapping(now.as_ptr(), now.len()) };
                self.written += now.len().next_multiple_of(GRAIN_BYTES) as u64;
                bytes = later;
                if !bytes.is_empty() {
                    region.publish(Word::Written, self.written, pace);
                }
            }
        }
        region.publish(Word::Written, self.written, pace);
        Ok(())
    }
}

pub(crate) struct Reader {
    region: Arc<Region>,
    /// As last seen.
    written: u64,
    read: u64,
}

impl Reader {
    /// Shows `take` the next `len` bytes where they lie, piece by piece, each with its offset.
    pub(crate) async fn read(
        &mut self,
        len: usize,
        pace: &Pace,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<(), Closed> {
        let region = &*self.region;
        let mut offset = 0;
        while offset < len {
            if self.written == self.read {
                self.written = region.change(Word::Written, self.written, pace).await?;
            }
            let (place, unbroken) = region.place(1 - region.side, self.read);
            let count =
                (len - offset).min((self.written - self.read) as usize).min(unbroken).min(SLICE_BYTES);
            // SAFETY: the range lies in the other side's pipe, which leaves it alone until we publish
            // that we have read it.
            take(offset, unsafe { std::slice::from_raw_parts(place, count) });
            offset += count;
            self.read += count.next_multiple_of(GRAIN_BYTES) as u64;
            region.publish(Word::Read, self.read, pace);
        }
        Ok(())
    }
}
