//! Reads the stacks of Python threads while native code holds the interpreter lock.
//!
//! `faulthandler` can, from a signal handler. But a signal would cut short a task's system call, and
//! frames that change under the reader can crash it. So the signal goes to a process of its own
//! that shares this one's memory: it disturbs no thread, and if it crashes, it alone does.

use std::{
    collections::HashMap,
    ffi::{c_int, c_void},
    fs::File,
    io::{self, Read, Seek},
    os::fd::AsRawFd,
};

use pyo3::prelude::*;
use rustix::fs::{MemfdFlags, memfd_create};
use whimbrel_protocol::message::Frame;

use super::sampler::SLOT_FUNCTION;

const STACK_BYTES: usize = 256 << 10;

fn dump_signal() -> c_int {
    libc::SIGRTMAX() - 3
}

/// The file that `faulthandler` writes to.
pub(super) struct Dump(File);

impl Dump {
    pub(super) fn prepare(py: Python<'_>) -> PyResult<Self> {
        let file = File::from(memfd_create("whimbrel-stacks", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
        py.import("faulthandler")?.call_method1("register", (dump_signal(), file.as_raw_fd(), true))?;
        Ok(Self(file))
    }

    /// The frames of each thread by its identifier, outermost first.
    pub(super) fn threads(&mut self) -> io::Result<HashMap<u64, Vec<Frame>>> {
        self.0.set_len(0)?;
        self.0.rewind()?;
        signal_a_twin()?;
        let mut text = String::new();
        self.0.rewind()?;
        self.0.read_to_string(&mut text)?;
        Ok(text.split("\n\n").filter_map(parse_thread).collect())
    }
}

fn signal_a_twin() -> io::Result<()> {
    extern "C" fn give_up(_: c_int) {
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(1) }
    }
    extern "C" fn twin(_: *mut c_void) -> c_int {
        // SAFETY: these are bare system calls, and the twin has signal handlers of its own.
        unsafe {
            for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT] {
                libc::signal(fault, give_up as *const () as usize);
            }
            libc::kill(libc::syscall(libc::SYS_getpid) as libc::pid_t, dump_signal())
        }
    }
    let mut stack = vec![0u128; STACK_BYTES / size_of::<u128>()];
    let (top, flags) =
        (stack.as_mut_ptr_range().end.cast(), libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES);
    // SAFETY: this thread sleeps until the twin has ended, so the stack and its thread-local storage
    // are the twin's alone meanwhile.
    let pid = unsafe { libc::clone(twin, top, flags, std::ptr::null_mut()) };
    // With no signal for its end, no `wait` of user code sees it.
    // SAFETY: it is given no memory to write to.
    if pid < 0 || unsafe { libc::waitpid(pid, std::ptr::null_mut(), libc::__WCLONE) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// `Thread 0x00007f… (most recent call first):`, then `  File "a.py", line 3 in f` for each frame.
fn parse_thread(text: &str) -> Option<(u64, Vec<Frame>)> {
    let (heading, frames) = text.split_once('\n')?;
    let ident = u64::from_str_radix(heading.split_once("0x")?.1.split(' ').next()?, 16).ok()?;
    let parse_frame = |text: &str| {
        let (file, rest) = text.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let (line, function) = rest.split_once(" in ")?;
        Some(Frame {
            function: unescape(function),
            file: unescape(file),
            line: line.parse().unwrap_or(0),
            first_line: 0,
        })
    };
    let frames = frames.lines().filter_map(parse_frame).take_while(|frame| frame.function != SLOT_FUNCTION);
    let mut frames: Vec<_> = frames.collect();
    frames.reverse();
    Some((ident, frames))
}

/// `faulthandler` writes what is not ASCII as Python's escapes, and a backslash as it is.
fn unescape(text: &str) -> String {
    let escaped = |part: &str| {
        let (_, digits) = [('x', 2), ('u', 4), ('U', 8)].into_iter().find(|it| part.starts_with(it.0))?;
        let letter = char::from_u32(u32::from_str_radix(part.get(1..=digits)?, 16).ok()?)?;
        Some(format!("{letter}{}", &part[1 + digits..]))
    };
    let mut parts = text.split('\\');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| text + &escaped(part).unwrap_or_else(|| format!("\\{part}")))
}
