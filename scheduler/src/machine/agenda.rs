//! What follows from changes to tasks, and how much of it one turn works off.
//!
//! Nothing recurses: what follows from a change is put here, and [`Machine::settle`] works it off.
//! One release or lost worker can reach millions of tasks, so a turn takes only so many steps beyond
//! what its own events account for, and leaves the rest to the next. Each entry says only that a task
//! is worth a look, so it does no harm however stale it is. Tasks are woken before any is released,
//! so a result is never freed just before it turns out to be needed.

use std::collections::VecDeque;

use whimbrel_protocol::{HoldId, WorkerId};

use super::{
    Machine, id_map,
    task::{State, TaskIndex},
};

#[derive(Default)]
pub(super) struct Agenda {
    /// Tasks that may be needed, though released.
    pub wanted: Vec<TaskIndex>,
    /// Tasks that may no longer be needed.
    pub unwanted: Vec<TaskIndex>,
    /// Tasks, each with an input that may have failed.
    pub doomed: Vec<(TaskIndex, TaskIndex)>,
    /// Waiting tasks that may be ready, or able to follow their inputs to a worker.
    pub placeable: VecDeque<TaskIndex>,
    /// The holds of clients that have gone.
    pub orphans: Vec<id_map::IntoIter>,
    /// Workers to be dropped once their replicas are written off, each with its fault.
    pub lost: Vec<(WorkerId, String)>,
    /// The queues had tasks for workers with room, and the turn no steps left.
    pub undrawn: bool,
    pub steps: Steps,
}

/// What is left of this turn. Each kind of work has its own count, so that none starves another.
#[derive(Default)]
pub(super) struct Steps {
    changes: usize,
    pub placements: usize,
    pub draws: usize,
}

impl Steps {
    pub(super) fn each(count: usize) -> Self {
        Self { changes: count, placements: count, draws: count }
    }

    /// Allows for what that many rows, releases or reports usually lead to.
    pub(super) fn allow_for(&mut self, events: usize) {
        self.changes += events;
        self.placements += events;
        self.draws += events;
    }
}

/// Takes one of the steps, if any is left.
pub(super) fn take_step(left: &mut usize) -> bool {
    left.checked_sub(1).map(|rest| *left = rest).is_some()
}

impl Agenda {
    fn has_changes(&self) -> bool {
        !(self.wanted.is_empty()
            && self.doomed.is_empty()
            && self.unwanted.is_empty()
            && self.orphans.is_empty())
    }
}

impl Machine {
    /// Whether work is left over from the last flush, so that another is due even if no event comes.
    pub fn is_behind(&self) -> bool {
        let agenda = &self.agenda;
        self.recovery.is_none()
            && (agenda.has_changes()
                || agenda.undrawn
                || !agenda.placeable.is_empty()
                || !agenda.lost.is_empty())
    }

    pub(super) fn settle(&mut self) {
        if self.recovery.is_some() {
            return self.settle_holds_only();
        }
        while self.agenda.has_changes() && take_step(&mut self.agenda.steps.changes) {
            if self.spread_one() {
            } else if let Some(task) = self.agenda.unwanted.pop() {
                self.release_if_unneeded(task);
            } else {
                self.drop_an_orphan();
            }
        }
        self.place_all();
    }

    /// Wakes and fails all that is due to be, for what must know which tasks are under way.
    pub(super) fn spread_all(&mut self) {
        while self.recovery.is_none() && self.spread_one() {}
    }

    fn spread_one(&mut self) -> bool {
        if let Some(task) = self.agenda.wanted.pop() {
            self.wake(task);
        } else if let Some((index, input)) = self.agenda.doomed.pop() {
            if let (Some(task), Some(State::Failed(failure))) =
                (self.tasks.get(index), self.tasks.get(input).map(|input| &input.state))
                && matches!(task.state, State::Waiting { .. })
                && task.inputs.iter().any(|edge| edge.task == input)
            {
                self.fail_with(index, failure.clone());
            }
        } else {
            return false;
        }
        true
    }

    pub(super) fn drop_an_orphan(&mut self) {
        match self.agenda.orphans.last_mut().and_then(Iterator::next) {
            Some((hold, task)) if self.tasks.get(task).is_some() => self.unhold(HoldId(hold), task),
            Some(_) => {}
            None => drop(self.agenda.orphans.pop()),
        }
    }

    /// Brings forward the release of one task, for a row that is about to meet it under its key.
    pub(super) fn catch_up_on(&mut self, task: TaskIndex) {
        if self.recovery.is_some() || (self.agenda.unwanted.is_empty() && self.agenda.orphans.is_empty()) {
            return;
        }
        let holds = self.tasks[task].holds.iter().map(|hold| hold.id);
        for hold in holds.filter(|hold| self.is_orphan(*hold)).collect::<Vec<_>>() {
            self.unhold(hold, task);
        }
        if !self.tasks[task].is_needed() {
            self.spread_all();
            self.release_if_unneeded(task);
        }
    }

    /// Whether its client has gone, so that it is about to be dropped.
    pub(super) fn is_orphan(&self, hold: HoldId) -> bool {
        hold.client() != super::coordination::KEEPER && self.clients.get(hold.client()).is_none()
    }

    /// While workers rejoin, nothing is started or freed, but what nobody can name is forgotten.
    fn settle_holds_only(&mut self) {
        self.agenda.wanted.clear();
        while let Some(task) = self.agenda.unwanted.pop() {
            if self.tasks.get(task).is_some_and(|task| !task.is_needed() && task.consumers.is_empty()) {
                self.forget(task);
            }
        }
    }
}
