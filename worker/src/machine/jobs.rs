//! Which attempt a job is, for those who know it by its ticket.

use whimbrel_protocol::{Key, message::Writer};

use super::{Lane, Machine, Ticket};

impl Machine {
    /// `None` once the job has ended, or was given up.
    pub fn writer(&self, ticket: Ticket) -> Option<Writer> {
        let task = *self.tickets.get(&ticket)?;
        let record = self.attempts.get(&task)?;
        let key = record.key.key(&record.function.name, self.cluster?, task);
        Some(Writer { task, attempt: record.attempt, key })
    }

    pub fn running_jobs(&self) -> Vec<(Lane, Ticket, Key)> {
        let job = |task| {
            let record = self.attempts.get(task)?;
            let ticket = record.flight()?.ticket;
            Some((record.lane, ticket, self.writer(ticket)?.key))
        };
        self.running.iter().filter_map(job).collect()
    }
}
