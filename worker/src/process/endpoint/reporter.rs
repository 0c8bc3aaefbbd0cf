//! Writes an executor's reports to the ring, and decides when they are worth waking the daemon.

use std::{
    os::fd::OwnedFd,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use crate::process::{
    linux,
    region::{RING_BYTES, Region},
    wire::{self, KEPT_BUFFER_BYTES, Report},
};

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Reporter {
    pub(super) region: Region,
    /// Set once the link has ended. Nothing is reported after that.
    pub(super) closed: AtomicBool,
    bell: OwnedFd,
    frame: Mutex<Vec<u8>>,
}

impl Reporter {
    pub(super) fn new(region: Region, bell: OwnedFd) -> Self {
        Self { region, closed: AtomicBool::new(false), bell, frame: Mutex::default() }
    }

    /// A report of any size streams through the ring. This waits only while the ring is full.
    pub(super) fn report(&self, report: &Report) {
        if self.closed.load(Relaxed) {
            return;
        }
        let mut frame = self.frame.lock();
        wire::encode(report, &mut frame);
        let (mut written, mut pause) = (self.region.write(&frame), FIRST_PAUSE);
        while written < frame.len() && !self.closed.load(Relaxed) {
            self.ring();
            thread::sleep(pause);
            let more = self.region.write(&frame[written..]);
            written += more;
            pause = if more > 0 { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
        }
        frame.clear();
        frame.shrink_to(KEPT_BUFFER_BYTES);
        drop(frame);

        let urgent = match report {
            Report::Started(_) | Report::Wrote { .. } => false,
            Report::Finished { .. } | Report::Failed { .. } | Report::Bounced(_) => self.region.count_down(),
            _ => true,
        };
        if urgent || self.region.is_asleep() || self.region.unread_bytes() > RING_BYTES / 2 {
            self.ring();
        }
    }

    /// Wakes the daemon if there is anything for it to read.
    pub(super) fn ring(&self) {
        if self.region.unread_bytes() > 0 && self.region.take_turn_to_ring() {
            linux::ring(&self.bell);
        }
    }
}
