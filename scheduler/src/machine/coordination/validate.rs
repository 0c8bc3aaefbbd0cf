//! Coordination's invariants, recomputed from scratch.

use super::{Coordination, KEEPER, Machine, pins::pin_on, tables::Tables};

impl Machine {
    pub(in crate::machine) fn validate_coordination(&self) -> Result<(), &'static str> {
        let Coordination { tables, lines, deadlines, .. } = &self.coordination;
        let ensure = |holds: bool, fault| if holds { Ok(()) } else { Err(fault) };

        let mut fresh = Tables::default();
        tables.snapshot().into_iter().try_for_each(|change| fresh.apply(change))?;
        fresh.repinned.clear();
        ensure(fresh == *tables, "the tables of coordination differ from their snapshot")?;
        ensure(lines.is_consistent(), "the lines differ from their waiters")?;

        let waiting = lines.iter().map(|(_, waiter)| &waiter.call.0);
        let mut clients = tables.open_calls.keys().chain(deadlines.keys()).chain(waiting);
        ensure(clients.all(|client| self.clients.get(*client).is_some()), "a call has outlived its client")?;
        let mut holders = tables.holders.iter();
        ensure(
            holders.all(|(resource, holders)| holders.len() as u64 <= self.limit_of(resource)),
            "a lock has too many holders",
        )?;
        // Those that wait for workers are looked at again on each tick.
        let is_settled = |ask: &_| !matches!(ask, whimbrel_protocol::message::Ask::Prepared { .. });
        let mut present =
            lines.iter().filter(|(_, waiter)| waiter.request.is_some() && is_settled(&waiter.ask));
        ensure(
            present.all(|(place, waiter)| self.must_wait(place, &waiter.ask)),
            "a call waits for nothing",
        )?;

        let mut pinned = 0;
        for (index, task) in self.tasks.iter() {
            let pins: Vec<_> = task
                .holds
                .iter()
                .map(|hold| hold.id)
                .filter(|id| id.client() == KEEPER && *id != crate::machine::jobs::PIN)
                .collect();
            let due = tables.pins.contains_key(&task.id).then(|| pin_on(index));
            ensure(pins == due.as_slice(), "a task's hold disagrees with the entries that name it")?;
            pinned += pins.len();
        }
        ensure(pinned == tables.pins.len(), "an entry names a task that is gone")
    }
}
