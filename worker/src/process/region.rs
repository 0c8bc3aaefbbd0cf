//! The memory that a daemon shares with its executor: claim words, a ring of bytes, and the state of
//! the doorbell.
//!
//! User code can write anywhere in it, so no value read here is trusted as an index or a length.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    ptr,
    sync::atomic::{AtomicU64, Ordering::*},
};

use memmap2::MmapRaw;

use super::linux;
use crate::executor::MAX_JOBS;

pub(super) const RING_BYTES: usize = 1 << 20;
const REGION_BYTES: usize = size_of::<Header>() + RING_BYTES;

const QUEUED: u64 = 1;
const STARTED: u64 = 2;
const WITHDRAWN: u64 = 3;

#[repr(C)]
struct Header {
    /// How many bytes the executor has ever written to the ring.
    written: Line,
    /// How many of them the daemon has read.
    read: Line,
    /// Set while a ring of the doorbell is unanswered, when another would add nothing.
    rung: Line,
    /// Set while the daemon looks at the ring only if it is woken.
    asleep: Line,
    /// How many more jobs may end before the daemon wants to refill the queue.
    countdown: Line,
    /// Counts up as the daemon begins and ends each draining of the pipes, so it is odd meanwhile.
    drains: Line,
    /// Set while jobs are to wait before they write more.
    hushed: Line,
    /// A ticket, then two bits of state. With the ticket in it, a word can be reused at once.
    claims: [AtomicU64; MAX_JOBS],
}

#[repr(C, align(64))]
struct Line(AtomicU64);

pub(super) struct Region(MmapRaw);

impl Region {
    pub(super) fn create() -> io::Result<(Self, OwnedFd)> {
        let file = linux::fixed_memory(REGION_BYTES as u64)?;
        Ok((Self::map(&file)?, file))
    }

    pub(super) fn map(file: &OwnedFd) -> io::Result<Self> {
        let memory = MmapRaw::map_raw(&file.as_fd())?;
        if memory.len() != REGION_BYTES {
            return Err(io::Error::other("the shared region has the wrong size"));
        }
        Ok(Self(memory))
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned, long enough and sealed against shrinking. A header is
        // all atomics, for which any bits are valid whoever writes them.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The one or two runs of the ring that hold `length` bytes from `position`.
    fn runs(&self, position: u64, length: usize) -> [(*mut u8, usize); 2] {
        assert!(length <= RING_BYTES);
        let ring = self.0.as_mut_ptr().wrapping_add(size_of::<Header>());
        let start = position as usize % RING_BYTES;
        let first = length.min(RING_BYTES - start);
        [(ring.wrapping_add(start), first), (ring, length - first)]
    }

    fn claim_word(&self, claim: u32) -> &AtomicU64 {
        &self.header().claims[claim as usize % MAX_JOBS]
    }

    pub(super) fn queue(&self, claim: u32, ticket: u64) {
        self.claim_word(claim).store(ticket << 2 | QUEUED, Release);
    }

    pub(super) fn is_queued(&self, claim: u32, ticket: u64) -> bool {
        self.claim_word(claim).load(Acquire) == ticket << 2 | QUEUED
    }

    /// Of this and [`Self::withdraw`], exactly one succeeds for a job.
    pub(super) fn start(&self, claim: u32, ticket: u64) -> bool {
        self.settle(claim, ticket, STARTED)
    }

    pub(super) fn withdraw(&self, claim: u32, ticket: u64) -> bool {
        self.settle(claim, ticket, WITHDRAWN)
    }

    fn settle(&self, claim: u32, ticket: u64, state: u64) -> bool {
        let word = self.claim_word(claim);
        word.compare_exchange(ticket << 2 | QUEUED, ticket << 2 | state, AcqRel, Acquire).is_ok()
    }

    /// Writes as much as fits, and says how much that was. One thread writes at a time.
    pub(super) fn write(&self, bytes: &[u8]) -> usize {
        let written = self.header().written.0.load(Relaxed);
        let length = bytes.len().min(RING_BYTES.saturating_sub(self.unread_bytes()));
        let mut source = bytes.as_ptr();
        for (run, run_length) in self.runs(written, length) {
            // SAFETY: the run lies in the mapping, to which no reference is ever made, and the two
            // runs together are no longer than `bytes`.
            unsafe { ptr::copy_nonoverlapping(source, run, run_length) };
            source = source.wrapping_add(run_length);
        }
        self.header().written.0.store(written.wrapping_add(length as u64), SeqCst);
        length
    }

    pub(super) fn unread_bytes(&self) -> usize {
        let header = self.header();
        header.written.0.load(SeqCst).wrapping_sub(header.read.0.load(SeqCst)) as usize
    }

    /// Appends all that was written since `position`, which the reader keeps in its own memory, and
    /// says how much that was. It answers the doorbell.
    pub(super) fn read(&self, position: &mut u64, out: &mut Vec<u8>) -> io::Result<usize> {
        let header = self.header();
        // Cleared first, so that whatever this read misses can ring again.
        header.rung.0.store(0, SeqCst);
        let written = header.written.0.load(SeqCst);
        let length = written.wrapping_sub(*position) as usize;
        if length > RING_BYTES {
            return Err(io::Error::other("the ring's position is out of range"));
        }
        out.reserve(length);
        for (run, run_length) in self.runs(*position, length) {
            // SAFETY: the run lies in the mapping, and `out` has room for both runs. They are copied
            // before they are looked at, so a writer that races with us can only garble them.
            unsafe {
                ptr::copy_nonoverlapping(run, out.as_mut_ptr().add(out.len()), run_length);
                out.set_len(out.len() + run_length);
            }
        }
        *position = written;
        header.read.0.store(written, SeqCst);
        Ok(length)
    }

    /// Whether the caller should ring the doorbell, because nobody has since the last read.
    pub(super) fn take_turn_to_ring(&self) -> bool {
        let rung = &self.header().rung.0;
        rung.load(SeqCst) == 0 && rung.swap(1, SeqCst) == 0
    }

    /// The daemon must read once more after falling asleep.
    pub(super) fn set_asleep(&self, asleep: bool) {
        self.header().asleep.0.store(asleep.into(), SeqCst);
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.header().asleep.0.load(SeqCst) != 0
    }

    pub(super) fn count_drain(&self) {
        self.header().drains.0.fetch_add(1, SeqCst);
    }

    pub(super) fn drains(&self) -> u64 {
        self.header().drains.0.load(SeqCst)
    }

    pub(super) fn set_hushed(&self, hushed: bool) {
        if hushed != self.is_hushed() {
            self.header().hushed.0.store(hushed.into(), Relaxed);
        }
    }

    pub(super) fn is_hushed(&self) -> bool {
        self.header().hushed.0.load(Relaxed) != 0
    }

    pub(super) fn set_countdown(&self, jobs: u64) {
        self.header().countdown.0.store(jobs, Relaxed);
    }

    /// Counts the end of a job, and says whether the daemon was waiting for it.
    pub(super) fn count_down(&self) -> bool {
        self.header().countdown.0.fetch_sub(1, Relaxed) == 1
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn both_ends() -> (Region, Region) {
        let (daemon, file) = Region::create().unwrap();
        (daemon, Region::map(&file).unwrap())
    }

    #[test]
    fn a_job_is_started_or_withdrawn_and_never_both() {
        let (daemon, executor) = both_ends();
        let claims = 0..MAX_JOBS as u32;
        claims.clone().for_each(|claim| daemon.queue(claim, claim.into()));
        let (started, withdrawn): (Vec<_>, Vec<_>) = thread::scope(|scope| {
            let starter = scope.spawn(|| claims.clone().map(|c| executor.start(c, c.into())).collect());
            let withdrawn = claims.clone().map(|c| daemon.withdraw(c, c.into())).collect();
            (starter.join().unwrap(), withdrawn)
        });
        assert!(started.iter().zip(withdrawn).all(|(started, withdrawn)| *started != withdrawn));
    }

    #[test]
    fn a_withdrawn_job_cannot_start_on_its_reused_word() {
        let (daemon, executor) = both_ends();
        daemon.queue(7, 1);
        assert!(daemon.withdraw(7, 1));
        daemon.queue(7, 2);
        assert!(!executor.start(7, 1));
        assert!(executor.start(7, 2));
    }

    #[test]
    fn bytes_cross_the_ring_in_order_whatever_their_size() {
        let (daemon, executor) = both_ends();
        let sent: Vec<u8> = (0..3 * RING_BYTES + 17).map(|i| (i % 251) as u8).collect();
        let (mut position, mut received) = (0, Vec::new());
        thread::scope(|scope| {
            scope.spawn(|| {
                let (mut rest, mut sizes) = (&sent[..], [1, 4093, 2 * RING_BYTES].into_iter().cycle());
                while !rest.is_empty() {
                    rest = &rest[executor.write(&rest[..rest.len().min(sizes.next().unwrap())])..];
                    thread::yield_now();
                }
            });
            while received.len() < sent.len() {
                daemon.read(&mut position, &mut received).unwrap();
                thread::yield_now();
            }
        });
        assert!(received == sent);
    }

    #[test]
    fn a_scribbled_position_is_an_error() {
        let (daemon, executor) = both_ends();
        executor.header().written.0.store(u64::MAX / 2, SeqCst);
        assert!(daemon.read(&mut 0, &mut Vec::new()).is_err());
    }

    #[test]
    fn the_doorbell_rings_once_between_reads() {
        let (daemon, executor) = both_ends();
        assert!(executor.take_turn_to_ring());
        assert!(!executor.take_turn_to_ring());
        daemon.read(&mut 0, &mut Vec::new()).unwrap();
        assert!(executor.take_turn_to_ring());
    }
}
