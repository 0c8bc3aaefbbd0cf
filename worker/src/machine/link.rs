//! The dialogue with the scheduler: its messages, and what each new link must be told.

use whimbrel_protocol::{
    ClusterId,
    message::{Booking, FromWorker, Inventory, Outcome, ToWorker, Usage},
};

use super::{Instruction, Machine, Out};

pub(super) enum LinkState {
    /// Reports are dropped, since the next inventory covers them.
    Down,
    /// The inventory has left. Later reports wait here until the welcome names the cluster.
    Dialled(Vec<FromWorker>),
    Up,
}

impl Machine {
    /// What the hello of a new link must carry.
    pub fn inventory(&self) -> Inventory {
        let booking = |options: Option<&Booking>| options.cloned().unwrap_or_default();
        Inventory {
            output: Vec::new(),
            results: self.results.iter().map(|(task, held)| (*task, held.info())).collect(),
            attempts: (self.attempts.iter())
                .map(|(task, record)| {
                    (*task, record.attempt, booking(record.options.as_ref().map(|o| &o.booking)))
                })
                .collect(),
            ranks: self.ranks.iter().map(|(task, token)| (*task, *token)).collect(),
            unsettled: (self.unsettled.iter())
                .map(|(&(task, attempt), outcome)| (task, attempt, outcome.clone()))
                .collect(),
        }
    }

    pub(super) fn tell(&mut self, message: FromWorker, out: &mut Out) {
        match &mut self.link {
            LinkState::Down => {}
            LinkState::Dialled(waiting) => waiting.push(message),
            LinkState::Up => out.push(Instruction::Tell(message)),
        }
    }

    /// For what each welcome says anew, and so need not wait for one.
    pub(super) fn tell_if_up(&self, message: FromWorker, out: &mut Out) {
        if matches!(self.link, LinkState::Up) {
            out.push(Instruction::Tell(message));
        }
    }

    pub(super) fn obey(&mut self, message: ToWorker, out: &mut Out) {
        match message {
            ToWorker::Welcome { cluster } => self.welcome(cluster, out),
            ToWorker::Define { id, function } => self.functions.define(id, function, out),
            ToWorker::Undefine(id) => self.functions.undefine(id, out),
            ToWorker::Peer(contact) => self.fetches.meet(contact),
            ToWorker::PeerGone(peer) => self.peer_gone(peer, out),
            ToWorker::Assign(assignment) => self.assign(assignment, out),
            ToWorker::TakeBack { task, attempt } => self.take_back(task, attempt, false, out),
            ToWorker::Stop { task, attempt } => self.take_back(task, attempt, true, out),
            ToWorker::Settled { task, attempt } => drop(self.unsettled.remove(&(task, attempt))),
            ToWorker::Free(tasks) => self.free(tasks, out),
            ToWorker::Copy { task, size_bytes, holders } => self.copy(task, size_bytes, &holders),
            ToWorker::Preparations { order, new } => self.preparations.update(&order, new),
            ToWorker::Restart => {
                self.restarting = true;
                self.start_afresh(out);
            }
            ToWorker::Heartbeat | ToWorker::OutputTaken(_) => {}
            ToWorker::Close { reason, refused } => out.push(Instruction::End { reason, refused }),
        }
    }

    pub(super) fn leave(&mut self, out: &mut Out) {
        if !std::mem::replace(&mut self.leaving, true) {
            self.tell_if_up(FromWorker::Leaving, out);
        }
    }

    fn welcome(&mut self, cluster: ClusterId, out: &mut Out) {
        let before = std::mem::replace(&mut self.link, LinkState::Down);
        self.preparations.welcomed(self.cluster == Some(cluster));
        if self.cluster.replace(cluster).is_some_and(|old| old != cluster) {
            // The new cluster will use the same task ids for other things.
            self.start_afresh(out);
            self.abort_fetches(out);
            self.free(self.results.keys().copied().collect(), out);
            self.unsettled.clear();
            self.restarting = false;
        } else if let LinkState::Dialled(waiting) = before {
            out.extend(waiting.into_iter().map(Instruction::Tell));
        }
        self.link = LinkState::Up;
        self.functions.undefine_all(out);
        self.fetches.forget_idle_peers();

        if let Some(versions) = self.versions.clone() {
            self.tell(FromWorker::Versions(versions), out);
        }
        self.report_running_anew(out);
        if self.leaving {
            self.tell(FromWorker::Leaving, out);
        }
        self.tell(FromWorker::Heartbeat(Usage::default()), out);
    }

    /// Returns every attempt, and replaces every executor.
    fn start_afresh(&mut self, out: &mut Out) {
        self.replace_executors(out);
        let mut tasks: Vec<_> = self.attempts.keys().copied().collect();
        tasks.sort_unstable();
        for task in tasks {
            self.close(task, Outcome::Returned, out);
        }
        self.clear_berths(out);
        self.lose_residents(out);
    }
}
