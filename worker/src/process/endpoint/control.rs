//! The thread that reads the control socket and watches the daemon. It needs nothing of the
//! runtime, so no user code can hold it up.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, mpsc::Sender},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};
use serde::de::DeserializeOwned;
use whimbrel_protocol::{Blob, Segment};

use super::Endpoint;
use crate::process::{linux, socket::Inbox, wire::Control};

const REAPING_INTERVAL: Duration = Duration::from_secs(10);

/// What the daemon wants of the runtime, beside jobs.
pub enum Order<T> {
    Interrupt(u64),
    /// The queue's own reference to a resident that is freed.
    Free(Arc<T>),
    /// To be answered. There is no resident if it was freed first.
    Serialise {
        request: u64,
        resident: Option<Arc<T>>,
    },
    /// To be answered with bytes.
    Call {
        request: u64,
        payload: Blob,
    },
    /// The worker ends, and leaves the executor a moment to exit.
    Close,
}

pub(super) struct Listener {
    pub(super) socket: OwnedFd,
    pub(super) inbox: Inbox,
    /// Readable once the daemon's process has ended.
    pub(super) daemon: Option<OwnedFd>,
    pub(super) owns_process: bool,
}

impl Listener {
    /// Waits for the next message. The end of the daemon is `UnexpectedEof`.
    pub(super) fn next<M: DeserializeOwned>(&mut self) -> io::Result<M> {
        let timeout = Timespec::try_from(REAPING_INTERVAL).ok().filter(|_| self.owns_process);
        loop {
            if let Some(message) = self.inbox.next()? {
                return Ok(message);
            }
            let watched = [Some(&self.socket), self.daemon.as_ref()].into_iter().flatten();
            let mut watched: Vec<_> = watched.map(|watched| PollFd::new(watched, PollFlags::IN)).collect();
            match poll(&mut watched, timeout.as_ref()) {
                Ok(0) => linux::reap_orphans(),
                Ok(_) if watched.get(1).is_some_and(|daemon| !daemon.revents().is_empty()) => {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                Ok(_) => drop(self.inbox.receive(&self.socket)?),
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Returns only when the link has ended.
    pub(super) fn serve<T>(&mut self, endpoint: &Endpoint<T>, orders: &Sender<Order<T>>) -> io::Error {
        loop {
            match self.next().and_then(|message| self.handle(message, endpoint)) {
                Ok(Some(order)) => drop(orders.send(order)),
                Ok(None) => {}
                Err(error) => return error,
            }
        }
    }

    fn handle<T>(&mut self, message: Control, endpoint: &Endpoint<T>) -> io::Result<Option<Order<T>>> {
        Ok(match message {
            Control::Interrupt(ticket) => Some(Order::Interrupt(ticket)),
            Control::Free(ticket) => endpoint.slots.lock().queue.residents.remove(&ticket).map(Order::Free),
            Control::Serialise { request, resident } => {
                let resident = endpoint.slots.lock().queue.residents.get(&resident).cloned();
                Some(Order::Serialise { request, resident })
            }
            Control::Call { request, payload } => Some(Order::Call { request, payload }),
            Control::Grant { room, granted } => {
                let segment = match granted {
                    Ok(()) => Ok(Segment::from(self.inbox.descriptor()?)),
                    Err(failure) => Err(failure),
                };
                if let Some(waiting) = endpoint.grants.lock().remove(&room) {
                    let _ = waiting.send(segment);
                }
                None
            }
            Control::Stacks(request) => {
                match &*endpoint.stack_handler.lock() {
                    Some(handle) => handle(request),
                    None => endpoint.answer(request, Ok(super::Written::Bytes(Blob::default()))),
                }
                None
            }
            Control::Close => {
                endpoint.slots.lock().closing = true;
                Some(Order::Close)
            }
        })
    }
}
