//! Keeps alive the tasks that queues, variables and datasets name, with one hold on each.
//!
//! The journal has no records of these holds: they follow from the entries.

use whimbrel_protocol::{ClientNumber, HoldId};

use super::Machine;
use crate::machine::task::{Hold, TaskIndex};

/// The number that those holds go by. No client is given it.
pub(in crate::machine) const KEEPER: ClientNumber = ClientNumber::MAX;

pub(super) fn pin_on(task: TaskIndex) -> HoldId {
    HoldId::new(KEEPER, task.0.into())
}

impl Machine {
    pub(super) fn update_pins(&mut self) -> Result<(), &'static str> {
        while let Some(id) = self.coordination.tables.repinned.pop() {
            let task = self.tasks.find(id).ok_or("a record names an unknown task")?;
            let holds = &mut self.tasks[task].holds;
            let is_held = holds.iter().any(|hold| hold.id == pin_on(task));
            match (self.coordination.tables.pins.contains_key(&id), is_held) {
                (true, false) => {
                    holds.push(Hold { id: pin_on(task), watched: false, brings: false });
                    self.agenda.wanted.push(task);
                }
                (false, true) => self.unhold(pin_on(task), task),
                _ => {}
            }
        }
        Ok(())
    }
}
