//! Bringing rows' results to the archive.
//!
//! Each job has one order under way for its small results, and one for each worker that holds larger
//! ones. What finishes meanwhile shares the next order, and so the next sync.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use whimbrel_protocol::{
    WorkerId,
    message::{Failure, JobId},
};

use super::{Machine, Order, Pinned, Place, Saving, Ticket, Unsaved, restoring::stand_in};
use crate::machine::{
    AfterCommit, TICK,
    task::{Stored, TaskIndex},
};

const ORDER_ROWS: usize = 8192;
/// No row waits for much more than this to be written before it counts as finished.
const ORDER_BYTES: u64 = 32 << 20;

#[derive(Default)]
pub(super) struct Saves {
    /// Results that are in no lane.
    pub fresh: Vec<Ticket>,
    lanes: BTreeMap<(JobId, Option<WorkerId>), Lane>,
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<Ticket>,
    busy: bool,
    not_before: Duration,
}

impl Machine {
    /// The ticket's row and result, unless that was lost or its job was forgotten.
    fn unsaved(&self, Ticket(task, result): Ticket) -> Option<(Pinned, &Stored)> {
        let pin = self.jobs.pinned.get(&task).filter(|pin| pin.result == result)?;
        Some((*pin, self.tasks[task].stored()?))
    }

    fn source_of(&self, stored: &Stored) -> Option<WorkerId> {
        stored.inline.is_none().then(|| self.workers[stored.replicas[0]].id())
    }

    pub(super) fn order_saves(&mut self) {
        let mut lanes = std::mem::take(&mut self.jobs.saves.lanes);
        for ticket in std::mem::take(&mut self.jobs.saves.fresh) {
            if let Some((pin, stored)) = self.unsaved(ticket) {
                lanes.entry((pin.job, self.source_of(stored))).or_default().waiting.push_back(ticket);
            }
        }
        for (&(job, source), lane) in &mut lanes {
            if !lane.busy && self.now >= lane.not_before {
                let rows = self.next_rows(source, &mut lane.waiting);
                lane.busy = !rows.is_empty();
                if lane.busy {
                    self.order(Order::Save {
                        job,
                        source: source.and_then(|worker| self.contact(worker)),
                        rows,
                    });
                }
            }
        }
        lanes.retain(|_, lane| lane.busy || self.now < lane.not_before);
        self.jobs.saves.lanes = lanes;
    }

    fn next_rows(&mut self, source: Option<WorkerId>, waiting: &mut VecDeque<Ticket>) -> Vec<Unsaved> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while rows.len() < ORDER_ROWS
            && bytes < ORDER_BYTES
            && let Some(ticket) = waiting.pop_front()
        {
            let Some((pin, stored)) = self.unsaved(ticket) else { continue };
            if self.source_of(stored) != source {
                self.jobs.saves.fresh.push(ticket);
                continue;
            }
            let task = &self.tasks[ticket.0];
            let arguments = if task.inputs.is_empty() { task.arguments.clone() } else { Default::default() };
            bytes += stored.size_bytes + arguments.len() as u64;
            rows.push(Unsaved {
                ticket,
                row: pin.row,
                task: task.id,
                arguments,
                value: self.tasks.inline(stored),
            });
        }
        rows
    }

    pub(super) fn on_saved(&mut self, job: JobId, source: Option<WorkerId>, rows: Vec<(Ticket, Saving)>) {
        let mut not_before = self.now;
        for (ticket, saving) in rows {
            let Some((pin, _)) = self.unsaved(ticket) else { continue };
            match saving {
                Saving::Durable(place) => self.finish_row(ticket.0, pin, place),
                Saving::Missed => {
                    not_before = self.now + TICK;
                    self.jobs.saves.fresh.push(ticket);
                }
                Saving::Failed(failure) => self.fail_unsaved(ticket.0, failure),
            }
        }
        if let Some(lane) = self.jobs.saves.lanes.get_mut(&(job, source)) {
            (lane.busy, lane.not_before) = (false, not_before);
        }
    }

    fn finish_row(&mut self, task: TaskIndex, pin: Pinned, place: Place) {
        // A result that was found on a worker after a restart came with no report.
        let holder = self.tasks[task].stored().map(|stored| stored.replicas[0]);
        let is_unplaced = self.jobs.all[&pin.job].row(pin.row).is_some_and(|(row, _)| row.worker.is_none());
        let holder = holder.filter(|_| is_unplaced).map(|holder| self.workers[holder].address().into());
        self.change_row(pin.job, pin.row, |row| {
            (row.place, row.worker) = (Some(place), holder.or(row.worker.take()))
        });
        let function =
            self.intern_function(stand_in(&self.functions[self.tasks[task].function].function.name));
        self.recast(task, function);
        self.linger(task);
        self.after_commit(AfterCommit::AnnounceScattered(self.tasks[task].id));
    }

    fn fail_unsaved(&mut self, task: TaskIndex, failure: Arc<Failure>) {
        let holders = self.tasks[task].stored().map(|stored| stored.replicas.clone()).unwrap_or_default();
        for worker in holders {
            self.workers.free(worker, self.tasks[task].id);
            self.remove_replica(task, worker);
        }
        self.fail(task, failure);
    }
}
