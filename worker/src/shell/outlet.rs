//! What tasks write, from the executors to the scheduler: cut into lines, numbered, and kept until
//! the scheduler has taken it.
//!
//! While much is kept, writers wait. Once the scheduler has been away for long they run on instead,
//! and what they write is counted and dropped.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use smallvec::SmallVec;
use tokio::time::Instant;
use whimbrel_protocol::{
    ClusterId, WorkerId,
    message::{FromWorker, Piece, PieceId, Stream, Writer},
};

use super::Shell;
use crate::{
    executor::{Ticket, Wrote},
    lines::Lines,
};

const KEPT_BYTES: usize = 8 << 20;
const SCHEDULER_PATIENCE: Duration = Duration::from_secs(10);

type Tickets = SmallVec<[Ticket; 1]>;
type Writers = SmallVec<[Writer; 1]>;

pub(super) struct Outlet {
    worker: WorkerId,
    /// Tells writers to wait.
    pub(super) hushed: Arc<AtomicBool>,
    open: BTreeMap<(Tickets, Stream, bool), Open>,
    kept: VecDeque<Piece>,
    kept_bytes: usize,
    /// How many of the kept pieces, from the newest, this link has not carried.
    unsent: usize,
    last_number: u64,
    dropping: bool,
}

/// One stream of one attempt, or of several that share it.
struct Open {
    writers: Writers,
    lines: Lines,
    dropped_bytes: u64,
}

impl Outlet {
    pub(super) fn new(worker: WorkerId) -> Self {
        let (hushed, open, kept) = Default::default();
        Self { worker, hushed, open, kept, kept_bytes: 0, unsent: 0, last_number: 0, dropping: false }
    }

    /// All that the scheduler may lack, for the hello of a new link.
    pub(super) fn repeat(&mut self) -> Vec<Piece> {
        self.unsent = 0;
        self.kept.iter().cloned().collect()
    }

    pub(super) fn taken(&mut self, number: u64) {
        while let Some(piece) = self.kept.pop_front_if(|piece| piece.id.number <= number) {
            self.kept_bytes -= piece.cost_bytes();
        }
        self.unsent = self.unsent.min(self.kept.len());
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.open.values().filter_map(|open| open.lines.deadline()).min().map(Instant::from)
    }

    fn keep(&mut self, writers: Writers, stream: Stream, bytes: Vec<u8>, to_everyone: bool) {
        self.last_number += 1;
        let id = PieceId { worker: self.worker, number: self.last_number };
        let piece = Piece { id, writers, stream, bytes: bytes.into(), to_everyone };
        (self.kept_bytes, self.unsent) = (self.kept_bytes + piece.cost_bytes(), self.unsent + 1);
        self.kept.push_back(piece);
        self.hushed.store(self.kept_bytes >= KEPT_BYTES && !self.dropping, Relaxed);
    }

    /// Passes on all that waits in the streams that `is_due` picks, and closes them.
    fn close_where(&mut self, mut is_due: impl FnMut(&Tickets, &Open) -> bool) {
        let due: Vec<_> = self.open.extract_if(.., |(tickets, ..), open| is_due(tickets, open)).collect();
        for ((_, stream, to_everyone), Open { writers, mut lines, dropped_bytes }) in due {
            if let Some(rest) = lines.take() {
                self.keep(writers.clone(), stream, rest, to_everyone);
            }
            if dropped_bytes > 0 {
                let note = format!("[{dropped_bytes} bytes are left out: the scheduler was away]\n");
                self.keep(writers, Stream::Skipped, note.into_bytes(), to_everyone);
            }
        }
    }
}

impl Shell {
    pub(super) fn wrote(&mut self, Wrote { tickets, stream, bytes, to_everyone }: Wrote) {
        let (outlet, machine) = (&mut self.outlet, &self.machine);
        let writers = || tickets.iter().filter_map(|ticket| machine.writer(*ticket)).collect::<Writers>();
        let is_dropped = outlet.dropping && outlet.kept_bytes >= KEPT_BYTES;
        let name = (tickets.clone(), stream, to_everyone);
        let fresh = || Open { writers: writers(), lines: Lines::default(), dropped_bytes: 0 };
        let mut open = outlet.open.remove(&name).unwrap_or_else(fresh);
        if open.writers.is_empty() && !to_everyone {
            return;
        }
        if is_dropped {
            open.dropped_bytes += bytes.len() as u64;
        } else if stream == Stream::Event {
            outlet.keep(open.writers.clone(), stream, bytes, to_everyone);
        } else {
            // The start of a line that came another way must not be overtaken.
            let overlaps = |others: &Tickets| others.iter().any(|other| tickets.contains(other));
            outlet.close_where(|others, _| overlaps(others));
            if let Some(lines) = open.lines.push(bytes, self.now.into()) {
                outlet.keep(open.writers.clone(), stream, lines, to_everyone);
            }
        }
        if open.dropped_bytes > 0 || open.lines.deadline().is_some() {
            outlet.open.insert(name, open);
        }
    }

    /// Comes before the machine hears that a job, or with `None` any job, has ended.
    pub(super) fn end_output(&mut self, ticket: Option<Ticket>) {
        if !self.outlet.open.is_empty() {
            self.outlet.close_where(|tickets, _| ticket.is_none_or(|ticket| tickets.contains(&ticket)));
        }
        self.send_output();
    }

    pub(super) fn tend_output(&mut self) {
        let (outlet, now) = (&mut self.outlet, self.now);
        let dropping = self.session.away_since.is_some_and(|since| now >= since + SCHEDULER_PATIENCE);
        outlet.dropping = dropping;
        if !outlet.open.is_empty() {
            let is_late =
                |open: &Open| open.lines.deadline().is_some_and(|deadline| deadline <= now.into_std());
            outlet.close_where(|_, open| is_late(open) || (open.dropped_bytes > 0 && !dropping));
        }
        outlet.hushed.store(outlet.kept_bytes >= KEPT_BYTES && !dropping, Relaxed);
        self.send_output();
    }

    /// What was written since the hello goes before the ends that the machine has kept for the welcome.
    pub(super) fn resume_output(&mut self, cluster: ClusterId) {
        if self.machine.cluster() != Some(cluster) {
            self.outlet.open.clear();
            self.outlet.taken(u64::MAX);
        }
        self.session.away_since = None;
        self.send_output();
    }

    pub(super) fn send_output(&mut self) {
        if self.outlet.unsent > 0 && self.session.away_since.is_none() {
            let first = self.outlet.kept.len() - std::mem::take(&mut self.outlet.unsent);
            self.session.tell(FromWorker::Output(self.outlet.kept.range(first..).cloned().collect()));
        }
    }
}
