//! Freed segments, kept because filling fresh pages takes several times longer than refilling them.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use whimbrel_protocol::Segment;

use super::budget::Descriptor;

/// A segment that nobody has reused for this long is closed.
const KEPT_FOR: Duration = Duration::from_secs(3);
/// Each look at a candidate costs a system call.
const MOST_CANDIDATES: usize = 8;

/// A segment, and its place in the descriptor budget.
pub(super) struct Counted {
    pub(super) segment: Segment,
    _descriptor: Descriptor,
}

impl From<Segment> for Counted {
    fn from(segment: Segment) -> Self {
        Self { segment, _descriptor: Descriptor::count() }
    }
}

/// Some of its segments may still be leased.
#[derive(Default)]
pub(super) struct Pool {
    /// By size, then serial number.
    by_size: BTreeMap<(u64, u64), Counted>,
    by_age: BTreeMap<u64, (u64, Instant)>,
    next_serial: u64,
    size_bytes: u64,
}

impl Pool {
    pub(super) fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub(super) fn put(&mut self, segment: Counted, size_bytes: u64) {
        self.by_size.insert((size_bytes, self.next_serial), segment);
        self.by_age.insert(self.next_serial, (size_bytes, Instant::now()));
        self.next_serial += 1;
        self.size_bytes += size_bytes;
    }

    /// An unleased segment of about this size, and the size that it has.
    pub(super) fn take(&mut self, size_bytes: u64) -> Option<(Counted, u64)> {
        let larger =
            self.by_size.range((size_bytes, 0)..=(size_bytes.saturating_add(size_bytes / 2), u64::MAX));
        let smaller = self.by_size.range((size_bytes / 2, 0)..(size_bytes, 0)).rev();
        let mut candidates = larger.take(MOST_CANDIDATES).chain(smaller.take(MOST_CANDIDATES));
        let (&key, _) = candidates.find(|(_, counted)| !counted.segment.is_leased())?;
        Some((self.remove(key)?, key.0))
    }

    /// Takes out the oldest segments: those kept too long, and at least `excess_bytes`.
    pub(super) fn trim(&mut self, excess_bytes: u64) -> Vec<Counted> {
        let (now, most_bytes) = (Instant::now(), self.size_bytes.saturating_sub(excess_bytes));
        let mut trimmed = Vec::new();
        while let Some((&serial, &(size_bytes, since))) = self.by_age.first_key_value()
            && (self.size_bytes > most_bytes || since + KEPT_FOR <= now)
        {
            trimmed.extend(self.remove((size_bytes, serial)));
        }
        trimmed
    }

    pub(super) fn next_expiry(&self) -> Option<Instant> {
        self.by_age.first_key_value().map(|(_, (_, since))| *since + KEPT_FOR)
    }

    fn remove(&mut self, key: (u64, u64)) -> Option<Counted> {
        self.by_age.remove(&key.1);
        self.size_bytes -= key.0;
        self.by_size.remove(&key)
    }
}
