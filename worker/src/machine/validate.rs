//! The machine's invariants, worked out afresh from its records.

use std::collections::BTreeSet;

use whimbrel_protocol::TaskId;

use super::{
    Lane, Machine,
    attempts::{Record, Stage},
    dispatch::Load,
};

macro_rules! ensure {
    ($holds:expr, $($why:tt)+) => {
        if !$holds {
            return Err(format!($($why)+));
        }
    };
}

impl Machine {
    /// Checks every invariant, and names the first that is broken. It takes time in proportion to
    /// the whole state.
    pub fn validate(&self) -> Result<(), String> {
        let (mut load, mut edges) = (Load::default(), BTreeSet::new());
        let (mut ready, mut followers, mut running) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        let mut flights = 0;
        for (&task, record) in &self.attempts {
            self.validate_attempt(task, record)?;
            load.count(record, 1);
            edges.extend(record.needs().map(|input| (input, task)));
            match &record.stage {
                Stage::Waiting | Stage::Berthless => {}
                Stage::Following => drop(followers.insert((record.precedence, task))),
                Stage::Ready => drop(ready.insert((record.precedence, task))),
                Stage::Sent(flight) => {
                    ensure!(
                        self.tickets.get(&flight.ticket) == Some(&task),
                        "{task:?} has an unlisted ticket"
                    );
                    flights += 1;
                    running.extend(flight.run.map(|_| task));
                }
            }
        }
        ensure!(load == self.load, "the load is {:?}, but adds up to {load:?}", self.load);
        ensure!(edges == self.edges, "the edges are not those of the attempts");
        let queues = [(ready, &self.ready), (followers, &self.followers)];
        ensure!(queues.iter().all(|(due, queue)| queue.holds_just(due)), "a queue differs from its attempts");
        ensure!(running == self.running, "the running attempts are listed wrongly");
        ensure!(flights == self.tickets.len(), "a ticket has no flight");
        ensure!(self.functions.attempt_count() == self.attempts.len(), "functions miscount their attempts");

        let residents = self.results.values().filter(|held| held.resident).count();
        let actors = self.results.values().filter(|held| held.actor).count();
        ensure!(
            (residents, actors) == (self.residents as usize, self.actors as usize),
            "residents are miscounted"
        );
        self.validate_berths()?;
        ensure!(
            self.main_residents() == 0 || self.python.may_have_jobs(),
            "a resident has outlived its executor"
        );
        for &task in self.results.keys() {
            ensure!(!self.fetches.covers(task), "{task:?} is stored and being fetched");
        }
        self.fetches.check()
    }

    fn validate_attempt(&self, task: TaskId, record: &Record) -> Result<(), String> {
        ensure!(!self.results.contains_key(&task), "{task:?} is stored and being made");
        ensure!(!self.fetches.covers(task), "{task:?} is being made and fetched");
        let missing: BTreeSet<_> = record.needs().filter(|input| !self.results.contains_key(input)).collect();
        let leads = |input| {
            self.attempts.get(input).and_then(|record| record.flight()).is_some_and(|flight| flight.leads)
        };
        let unled = missing.iter().filter(|input| !leads(input)).count();
        ensure!(
            (missing.len(), unled) == (record.missing as usize, record.unled as usize),
            "{task:?} miscounts its missing inputs"
        );
        let follows = unled == 0 && record.may_follow;
        let staged_rightly = match record.stage {
            Stage::Ready | Stage::Berthless => missing.is_empty(),
            Stage::Following => !missing.is_empty() && follows,
            Stage::Waiting => !missing.is_empty() && !follows,
            Stage::Sent(_) => match record.lane {
                Lane::Python => self.python.may_have_jobs(),
                Lane::Native => self.native.may_have_jobs(),
                Lane::Constant => true,
                Lane::Dedicated(id) => record.berth == Some(id),
            },
        };
        ensure!(staged_rightly, "{task:?} is at the wrong stage");
        let waits_in_vain = record.flight().is_none() && missing.iter().any(|input| !self.has_source(*input));
        ensure!(!waits_in_vain, "{task:?} waits for an input that is not coming");
        Ok(())
    }
}
