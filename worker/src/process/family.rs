//! All the processes of one command: its descendants, its group, and whatever inherited its marker.

use std::collections::HashMap;

use rustix::process::Signal;

use super::linux::{Status, has_variable, numbered_entries, signal, sweep, tree};

pub(crate) struct Family {
    /// It leads the group, and is not reaped while this is in use.
    root: u32,
    /// How an entry in their environments begins.
    marker: String,
    /// The birth of each member that was ever seen, since one may lose every other mark.
    seen: HashMap<u32, u64>,
}

impl Family {
    pub(crate) fn new(root: u32, marker: String) -> Self {
        Self { root, marker, seen: HashMap::new() }
    }

    pub(crate) fn terminate(&mut self) {
        sweep(|| self.living(), Signal::TERM, 1);
        // One that was stopped, as for reading the terminal, would not hear it.
        self.seen.keys().for_each(|pid| signal(*pid, Signal::CONT));
    }

    pub(crate) fn kill(&mut self) {
        sweep(|| self.living(), Signal::KILL, usize::MAX);
    }

    pub(crate) fn is_gone(&mut self) -> bool {
        self.living().is_empty()
    }

    fn living(&mut self) -> Vec<u32> {
        let Some(root) = Status::of(self.root) else { return Vec::new() };
        let is_member = |pid: &u32| {
            Status::of(*pid).is_some_and(|status| {
                status.born >= root.born
                    && (status.group == self.root
                        || self.seen.get(pid) == Some(&status.born)
                        || has_variable(*pid, &self.marker))
            })
        };
        let members: Vec<_> = numbered_entries("/proc").filter(is_member).flat_map(tree).collect();
        let living =
            members.into_iter().filter_map(|pid| Some((pid, Status::of(pid).filter(|s| !s.zombie)?.born)));
        self.seen = living.collect();
        self.seen.keys().copied().collect()
    }
}
