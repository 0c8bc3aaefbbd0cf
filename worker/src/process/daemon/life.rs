//! The process of an executor: starting it, learning how it ended, and leaving nothing of it.

use std::{
    io,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::Command,
};

use tokio::{
    io::Interest,
    process::Child,
    task::spawn_blocking,
    time::{Instant, sleep_until},
};
use whimbrel_protocol::WorkerId;

use crate::{
    process::{linux, socket::watch},
    signals::SIGNAL_SPREAD,
};

pub(in crate::process) enum Life {
    Process(Box<Process>),
    /// Threads of this process, which can only be abandoned.
    Threads,
}

pub(in crate::process) struct Process {
    child: Child,
    pid: u32,
    born: u64,
    /// The name of a variable that all its descendants inherit, wherever they move.
    marker: String,
    swept: bool,
    excused_until: Option<Instant>,
}

impl Life {
    /// The control socket goes in as standard input, so that no code of ours runs between fork and
    /// exec, and the host's memory is not copied.
    pub(in crate::process) fn spawn(mut command: Command, control: UnixStream) -> io::Result<Self> {
        let marker = format!("WHIMBREL_EXECUTOR_{}", WorkerId::random().0.simple());
        command.env(&marker, "1").stdin(OwnedFd::from(control));
        let program = command.get_program().display().to_string();
        let child = tokio::process::Command::from(command)
            .spawn()
            .map_err(|error| io::Error::new(error.kind(), format!("{program}: {error}")))?;
        let pid = child.id().ok_or_else(|| io::Error::other("it has no process id"))?;
        Ok(Self::Process(Box::new(Process {
            child,
            pid,
            born: linux::birth(pid),
            marker,
            swept: false,
            excused_until: None,
        })))
    }

    pub(super) fn pid(&self) -> Option<u32> {
        match self {
            Self::Process(process) => Some(process.pid),
            Self::Threads => None,
        }
    }

    /// Waits for it to end by itself, and says how it did.
    pub(super) async fn ended(&mut self, control: &OwnedFd) -> String {
        let Self::Process(process) = self else {
            hung_up(control).await;
            return "stopped".into();
        };
        let status = process.child.wait().await.map(|status| (status.signal(), status.code()));
        if matches!(status, Ok((Some(libc::SIGTERM), _))) {
            sleep_until(*process.excused_until.get_or_insert_with(|| Instant::now() + SIGNAL_SPREAD)).await;
        }
        match status {
            Ok((Some(signal), _)) => format!("was killed by {}", linux::signal_name(signal)),
            Ok((_, Some(code))) => format!("exited with code {code}"),
            // Other code in this process has taken the status.
            _ => "ended".into(),
        }
    }

    /// Ends it if it has not ended, with all that it started.
    pub(super) async fn end(&mut self) {
        let Self::Process(process) = self else { return };
        if let Some(pid) = process.child.id() {
            let _ = spawn_blocking(move || linux::kill_tree(pid)).await;
            let _ = process.child.wait().await;
        }
        let (pid, born, marker) = (process.pid, process.born, process.marker.clone());
        process.swept = spawn_blocking(move || linux::kill_strays(pid, born, &marker)).await.is_ok();
    }
}

/// For a runtime that ends with the executor still there.
impl Drop for Process {
    fn drop(&mut self) {
        if let Some(pid) = self.child.id() {
            linux::kill_tree(pid);
        }
        if !self.swept {
            linux::kill_strays(self.pid, self.born, &self.marker);
        }
    }
}

/// Waits until the other end is closed. Nothing is ever written from there.
pub(super) async fn hung_up(socket: &OwnedFd) {
    match socket.try_clone().and_then(|socket| watch(socket, Interest::READABLE)) {
        Ok(socket) => drop(socket.readable().await),
        Err(_) => std::future::pending().await,
    }
}
