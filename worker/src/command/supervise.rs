//! One running process tree: passing on what it writes, and seeing that all of it ends.

use std::{
    io,
    os::fd::OwnedFd,
    process::Child,
    time::{Duration, Instant},
};

use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, kill_process_group, pidfd_open, waitid},
};
use whimbrel_protocol::message::Stream;

use super::{Ended, keeper::Watch};
use crate::{TaskContext, lines::Lines, process::Family};

const LOOK_EVERY: Duration = Duration::from_millis(20);
const HUSH_PAUSE: Duration = Duration::from_millis(2);
/// How long processes have after SIGTERM, and how long those that the command left may write on.
const GRACE: Duration = Duration::from_secs(2);
const READ_BYTES: usize = 64 << 10;
/// What a pipe holds unless the system allows more.
const PIPE_BYTES: usize = 1 << 20;
const TAIL_BYTES: usize = 2 << 10;
const MOST_CAPTURED_BYTES: usize = 1 << 30;

pub(super) struct Tree<'a> {
    child: Child,
    watch: Watch<'a>,
    sink: Sink<'a>,
    pipes: [Pipe; 2],
}

struct Pipe {
    reader: Option<OwnedFd>,
    stream: Stream,
    lines: Lines,
    in_line: bool,
}

struct Sink<'a> {
    task: &'a TaskContext,
    prefix: &'a [u8],
    captured: Option<Vec<u8>>,
    stderr_tail: Vec<u8>,
}

impl<'a> Tree<'a> {
    pub(super) fn new(
        mut child: Child,
        watch: Watch<'a>,
        task: &'a TaskContext,
        prefix: &'a [u8],
        captures: bool,
    ) -> Self {
        let pipe = |reader, stream| Pipe { reader, stream, lines: Lines::default(), in_line: false };
        let stdout = pipe(child.stdout.take().map(OwnedFd::from), Stream::Stdout);
        let stderr = pipe(child.stderr.take().map(OwnedFd::from), Stream::Stderr);
        let sink = Sink { task, prefix, captured: captures.then(Vec::new), stderr_tail: Vec::new() };
        Self { child, watch, sink, pipes: [stdout, stderr] }
    }

    pub(super) fn supervise(mut self, stop: &mut dyn FnMut() -> bool) -> io::Result<Ended> {
        let marker = format!("{}={}", self.sink.task.keeper().marker(), self.watch.serial);
        let mut family = Family::new(self.child.id(), marker);
        let stopped = self.follow(&mut family, stop);
        if !matches!(stopped, Ok(false)) || self.is_writing() {
            family.kill();
        }
        // The leader is not reaped yet, so the number is still this group's.
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let drained = self.drain();
        let Self { mut child, watch, sink, .. } = self;
        drop(watch);
        let status = child.wait()?;
        let stderr_tail = String::from_utf8_lossy(&sink.stderr_tail).into_owned();
        Ok(Ended {
            status,
            stopped: drained.and(stopped)?,
            stderr_tail,
            captured: sink.captured.unwrap_or_default(),
        })
    }

    fn is_writing(&self) -> bool {
        self.pipes.iter().any(|pipe| pipe.reader.is_some())
    }

    /// Returns once the tree has ended or is to be killed, and says whether it was asked to stop.
    fn follow(&mut self, family: &mut Family, stop: &mut dyn FnMut() -> bool) -> io::Result<bool> {
        let pid = Pid::from_child(&self.child);
        // Without it the end is noticed at the next look.
        let mut exit = pidfd_open(pid, PidfdFlags::empty()).ok();
        let (mut exited, mut stopped, mut deadline) = (false, false, None);
        let mut next_look = Instant::now();
        loop {
            let hushed = self.sink.task.is_hushed();
            let blind = exit.is_none() && !exited && !self.is_writing();
            let may_have_exited =
                self.read(exit.as_ref(), hushed, if hushed || blind { HUSH_PAUSE } else { LOOK_EVERY })?;
            let now = Instant::now();
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            if !exited && may_have_exited && waitid(WaitId::Pid(pid), options)?.is_some() {
                (exited, exit) = (true, None);
            }
            if !stopped && stop() {
                (stopped, deadline) = (true, Some(now + GRACE));
                family.terminate();
            } else if exited && !stopped && (hushed || deadline.is_none()) {
                deadline = Some(now + GRACE);
            }
            let mut is_over = exited && !self.is_writing();
            if is_over && stopped {
                is_over = now >= next_look && family.is_gone();
                next_look = if now >= next_look { now + LOOK_EVERY } else { next_look };
            }
            if is_over || deadline.is_some_and(|deadline| now >= deadline) {
                return Ok(stopped);
            }
        }
    }

    /// Waits for output or the end, passes on what came, and says whether the end may have.
    fn read(&mut self, exit: Option<&OwnedFd>, hushed: bool, patience: Duration) -> io::Result<bool> {
        let reader = |pipe: &'_ usize| self.pipes[*pipe].reader.as_ref().filter(|_| !hushed);
        let sources = [reader(&0), reader(&1), exit];
        let mut watched: Vec<_> = sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        match poll(&mut watched, Timespec::try_from(patience).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let mut events = watched.iter().map(PollFd::revents);
        let events = sources.map(|source| source.and_then(|_| events.next()).unwrap_or(PollFlags::empty()));
        let now = Instant::now();
        for (pipe, events) in self.pipes.iter_mut().zip(events) {
            if events.contains(PollFlags::IN) {
                pipe.read(&mut self.sink, now)?;
            } else if !events.is_empty() {
                pipe.reader = None;
            }
            if pipe.reader.is_none() || (!hushed && pipe.lines.deadline().is_some_and(|due| due <= now)) {
                pipe.flush(&mut self.sink);
            }
        }
        Ok(exit.is_none() || !events[2].is_empty())
    }

    /// Takes what a killed tree had written.
    fn drain(&mut self) -> io::Result<()> {
        for _ in 0..PIPE_BYTES / READ_BYTES {
            if self.is_writing() {
                self.read(None, false, Duration::ZERO)?;
            }
        }
        self.pipes.iter_mut().for_each(|pipe| pipe.flush(&mut self.sink));
        Ok(())
    }
}

impl Pipe {
    fn read(&mut self, sink: &mut Sink<'_>, now: Instant) -> io::Result<()> {
        let Some(reader) = &self.reader else { return Ok(()) };
        let mut bytes = Vec::with_capacity(READ_BYTES);
        if rustix::io::retry_on_intr(|| rustix::io::read(reader, spare_capacity(&mut bytes)))? == 0 {
            self.reader = None;
            return Ok(());
        }
        bytes.shrink_to_fit();
        if self.stream == Stream::Stderr {
            sink.stderr_tail.extend(&bytes);
            sink.stderr_tail.drain(..sink.stderr_tail.len().saturating_sub(TAIL_BYTES));
        } else if let Some(captured) = &mut sink.captured {
            captured.extend(bytes);
            let excess = || io::Error::other("it wrote more than the 1 GiB that can be captured");
            return if captured.len() > MOST_CAPTURED_BYTES { Err(excess()) } else { Ok(()) };
        }
        if let Some(lines) = self.lines.push(bytes, now) {
            self.pass_on(lines, sink);
        }
        Ok(())
    }

    fn flush(&mut self, sink: &mut Sink<'_>) {
        if let Some(rest) = self.lines.take() {
            self.pass_on(rest, sink);
        }
    }

    fn pass_on(&mut self, mut bytes: Vec<u8>, sink: &mut Sink<'_>) {
        if !sink.prefix.is_empty() {
            for line in std::mem::take(&mut bytes).split_inclusive(|byte| *byte == b'\n') {
                if !std::mem::replace(&mut self.in_line, !line.ends_with(b"\n")) {
                    bytes.extend(sink.prefix);
                }
                bytes.extend(line);
            }
        }
        sink.task.write_now(self.stream, bytes);
    }
}
