//! Pipes of one task's own, for the processes that it starts while other tasks share descriptors 1 and 2.

use std::{
    cell::RefCell,
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;
use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, poll},
    io::ioctl_fionread,
    pipe::{PipeFlags, pipe_with},
};
use whimbrel_protocol::message::Stream;

use super::{link::Link, output::write_plainly};

const STREAMS: [(RawFd, Stream); 2] = [(1, Stream::Stdout), (2, Stream::Stderr)];

thread_local! {
    /// Those of this thread's task, with their writing ends.
    static PIPES: RefCell<Option<(Arc<Pipes>, [OwnedFd; 2])>> = const { RefCell::new(None) };
}

struct Pipes {
    link: &'static Link,
    readers: [OwnedFd; 2],
    /// Locked while the pipes are read. `None` once the task has ended, which a process may outlive.
    ticket: Mutex<Option<u64>>,
}

impl Pipes {
    fn drain(&self, ticket: Option<u64>) {
        for (reader, (descriptor, stream)) in self.readers.iter().zip(STREAMS) {
            let mut bytes = Vec::with_capacity(ioctl_fionread(reader).unwrap_or(0) as usize);
            if bytes.capacity() > 0 && rustix::io::read(reader, spare_capacity(&mut bytes)).is_ok() {
                match ticket {
                    Some(_) => self.link.endpoint.write(ticket, stream, &bytes, false),
                    None => drop(write_plainly(descriptor, &bytes)),
                }
            }
        }
    }

    /// Returns once nobody can write to them any more.
    fn pump(&self) {
        let mut open = Vec::from_iter(&self.readers);
        while !open.is_empty() {
            let mut watched = Vec::from_iter(open.iter().map(|reader| PollFd::new(*reader, PollFlags::IN)));
            if poll(&mut watched, None).is_ok() {
                self.drain(*self.ticket.lock());
                let mut events = watched.iter().map(PollFd::revents);
                open.retain(|_| events.next().is_some_and(|it| it.is_empty() || it.contains(PollFlags::IN)));
            }
        }
    }
}

/// The task's writing end for that standard descriptor. It is closed when the task ends.
pub(super) fn writer(link: &'static Link, ticket: u64, stream: Stream) -> io::Result<RawFd> {
    PIPES.with_borrow_mut(|own| {
        if own.is_none() {
            let (out, err) = (pipe_with(PipeFlags::CLOEXEC)?, pipe_with(PipeFlags::CLOEXEC)?);
            let pipes = Arc::new(Pipes { link, readers: [out.0, err.0], ticket: Mutex::new(Some(ticket)) });
            let pumped = pipes.clone();
            thread::Builder::new().name("whimbrel-pipes".into()).spawn(move || pumped.pump())?;
            *own = Some((pipes, [out.1, err.1]));
        }
        Ok(own.as_ref().map_or(-1, |(_, writers)| writers[usize::from(stream != Stream::Stdout)].as_raw_fd()))
    })
}

pub(super) fn are_open() -> bool {
    PIPES.with_borrow(Option::is_some)
}

/// Reports what this thread's task's processes have written by now.
pub(super) fn catch_up() {
    if let Some(pipes) = PIPES.with_borrow(|own| own.as_ref().map(|(pipes, _)| pipes.clone())) {
        pipes.drain(*pipes.ticket.lock());
    }
}

/// Comes before this thread's task is reported as ended.
pub(super) fn close() {
    if let Some((pipes, _writers)) = PIPES.take() {
        let mut ticket = pipes.ticket.lock();
        pipes.drain(ticket.take());
    }
}
