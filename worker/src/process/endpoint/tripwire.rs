//! Tells with no system call that nothing has been written to some pipes.
//!
//! Linux's asynchronous I/O can wait for a pipe, and notes the event in a ring that this process maps.
//! It does so within the writer's own call, which is tried before it is relied on.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    ptr::{from_ref, null},
    sync::atomic::{AtomicU32, Ordering::Acquire},
};

use libc::c_long;

const POLL: u16 = 5;
const RING_MAGIC: u32 = 0xa10a_10a1;
const PIPES: usize = 2;

/// The start of the kernel's `aio_ring`.
#[repr(C)]
struct Ring {
    _id_and_size: [u32; 2],
    head: AtomicU32,
    tail: AtomicU32,
    magic: u32,
}

/// The kernel's `iocb`.
#[repr(C)]
#[derive(Default)]
struct Request {
    data: u64,
    _key_and_flags: u64,
    operation: u16,
    _priority: i16,
    descriptor: i32,
    events: u64,
    _rest: [u64; 4],
}

/// It lasts as long as the process, whose end it delays by some milliseconds.
pub(super) struct Tripwire {
    ring: &'static Ring,
    is_set: [bool; PIPES],
}

fn checked(outcome: c_long) -> io::Result<usize> {
    usize::try_from(outcome).map_err(|_| io::Error::last_os_error())
}

impl Tripwire {
    /// Fails where the kernel or a sandbox has no such thing.
    pub(super) fn new() -> io::Result<Self> {
        let mut ring = null::<Ring>();
        // SAFETY: on success the call stores the address of a ring, which stays mapped since it is never destroyed.
        let ring = unsafe {
            checked(libc::syscall(libc::SYS_io_setup, PIPES as c_long, &raw mut ring))?;
            &*ring
        };
        if ring.magic != RING_MAGIC {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let (mut wire, (reader, mut writer)) = (Self { ring, is_set: [false; PIPES] }, io::pipe()?);
        wire.watch(0, reader.as_fd())?;
        let was_quiet = wire.is_quiet();
        io::Write::write_all(&mut writer, b"!")?;
        if was_quiet && !wire.is_quiet() { Ok(wire) } else { Err(io::ErrorKind::Unsupported.into()) }
    }

    fn is_quiet(&self) -> bool {
        self.ring.head.load(Acquire) == self.ring.tail.load(Acquire)
    }

    /// Whether the pipes were empty when it was last set, and have not been written since.
    pub(super) fn is_intact(&self) -> bool {
        self.is_set == [true; PIPES] && self.is_quiet()
    }

    /// The pipes must be the same each time.
    pub(super) fn set(&mut self, pipes: [BorrowedFd<'_>; PIPES]) -> io::Result<()> {
        let (mut events, at_once) = ([[0u64; 4]; PIPES], [0i64; 2]);
        let (ring, least, most) = (from_ref(self.ring), 0 as c_long, PIPES as c_long);
        // SAFETY: there is room for that many `io_event`s, and the zeroes are a `timespec`.
        let count = unsafe {
            libc::syscall(libc::SYS_io_getevents, ring, least, most, &raw mut events, &raw const at_once)
        };
        events[..checked(count)?].iter().for_each(|[number, ..]| self.is_set[*number as usize] = false);
        (0..PIPES).try_for_each(
            |number| if self.is_set[number] { Ok(()) } else { self.watch(number, pipes[number]) },
        )
    }

    fn watch(&mut self, number: usize, pipe: BorrowedFd<'_>) -> io::Result<()> {
        let mut request = Request {
            data: number as u64,
            operation: POLL,
            descriptor: pipe.as_raw_fd(),
            events: libc::POLLIN as u64,
            ..Request::default()
        };
        let list = [&raw mut request];
        // SAFETY: the list holds one valid request, which the kernel uses only during the call.
        checked(unsafe {
            libc::syscall(libc::SYS_io_submit, from_ref(self.ring), 1 as c_long, &raw const list)
        })?;
        self.is_set[number] = true;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn any_write_trips_it_until_the_pipes_are_empty_and_it_is_set_again() {
        let (mut wire, mut pipes) = (Tripwire::new().unwrap(), [io::pipe().unwrap(), io::pipe().unwrap()]);
        assert!(!wire.is_intact());
        for round in 0..1000 {
            wire.set([pipes[0].0.as_fd(), pipes[1].0.as_fd()]).unwrap();
            assert!(wire.is_intact());
            pipes[round % 2].1.write_all(b"x").unwrap();
            assert!(!wire.is_intact());
            wire.set([pipes[0].0.as_fd(), pipes[1].0.as_fd()]).unwrap();
            assert!(!wire.is_intact());
            pipes[round % 2].0.read_exact(&mut [0]).unwrap();
        }
    }
}
