//! What a running Rust task can reach of its worker.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use whimbrel_protocol::message::Stream;

use super::{NO_TICKET, SEAT, Seat};
use crate::{
    command::Keeper,
    executor::{Event, Ticket, Wrote},
};

const PIECE_BYTES: usize = 256 << 10;
const HUSH_PAUSE: Duration = Duration::from_millis(2);

/// One attempt of a Rust task. Its clones work on any thread, for as long as the attempt runs.
#[derive(Clone)]
pub struct TaskContext {
    seat: Arc<Seat>,
    ticket: u64,
}

impl TaskContext {
    /// That of the task on this thread, if there is one.
    pub fn current() -> Option<Self> {
        let seat = SEAT.with(|seat| seat.get().cloned())?;
        let ticket = seat.running.load(Relaxed);
        (ticket != NO_TICKET).then_some(Self { seat, ticket })
    }

    /// Whether the attempt has been cancelled, has passed its time limit, or has ended.
    pub fn stop_requested(&self) -> bool {
        self.seat.stop.load(Relaxed) == self.ticket || self.seat.running.load(Relaxed) != self.ticket
    }

    /// Adds to the attempt's log, and to what its client is sent. It waits while that is far behind.
    pub fn write(&self, stream: Stream, bytes: &[u8]) {
        for bytes in bytes.chunks(PIECE_BYTES) {
            while self.is_hushed() && !self.stop_requested() {
                thread::sleep(HUSH_PAUSE);
            }
            self.write_now(stream, bytes.into());
        }
    }

    pub(crate) fn is_hushed(&self) -> bool {
        self.seat.shared.host.is_hushed()
    }

    pub(crate) fn write_now(&self, stream: Stream, bytes: Vec<u8>) {
        let wrote = Wrote { tickets: [Ticket(self.ticket)].into(), stream, bytes, to_everyone: false };
        self.seat.shared.host.report(vec![Event::Wrote(Box::new(wrote))]);
    }

    pub(crate) fn keeper(&self) -> &Keeper {
        &self.seat.shared.keeper
    }
}
