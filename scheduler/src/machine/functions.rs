//! The functions in use, what was measured of each, and counts of tasks by function name.

use std::{
    ops::{Index, IndexMut},
    sync::Arc,
};

use rustc_hash::FxHashMap;
use slab::Slab;
use whimbrel_protocol::{
    Digest, FunctionId,
    message::{FailureKind, Function, TaskStatus, ToWorker},
};

use super::{Machine, Record, task::State};

/// Groups that no function uses are kept, for their measurements, up to this many groups in all.
const KEPT_GROUPS: usize = 1024;
/// How many other groups one is known to take inputs from.
const GROUP_INPUTS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct FunctionIndex(pub u32);

impl From<FunctionIndex> for FunctionId {
    fn from(index: FunctionIndex) -> Self {
        Self(index.0)
    }
}

/// Moving averages over a function's attempts.
#[derive(Clone, Copy, Default)]
pub(super) struct Measured {
    pub duration_us: Option<u64>,
    pub result_bytes: u64,
}

pub(super) struct Entry {
    pub function: Arc<Function>,
    pub measured: Measured,
    /// The tasks and client definitions that use it.
    pub users: u64,
    group: usize,
}

/// All functions of one name.
#[derive(Default)]
pub(super) struct Group {
    pub name: Arc<str>,
    /// By [`TaskStatus`].
    pub counts: [u64; 6],
    pub finished: u64,
    /// What `finished` was when the group last had no tasks.
    pub finished_before: u64,
    pub failed: u64,
    /// Since it last had no tasks, those that are failed or cancelled, or were when they were let go.
    pub errors: u64,
    pub cancelled: u64,
    /// The groups that its tasks take inputs from, and how many from each.
    pub inputs: Vec<(Arc<str>, u64)>,
    /// The first guess for a new function, such as another closure of the same code.
    measured: Measured,
    functions: usize,
}

#[derive(Default)]
pub(super) struct Functions {
    entries: Slab<Entry>,
    by_digest: FxHashMap<Digest, FunctionIndex>,
    groups: Slab<Group>,
    by_name: FxHashMap<Arc<str>, usize>,
    /// Every attempt that gave a result.
    pub finished: u64,
    pub code_bytes: u64,
}

impl Functions {
    pub(super) fn find(&self, digest: Digest) -> Option<FunctionIndex> {
        self.by_digest.get(&digest).copied()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (FunctionIndex, &Entry)> {
        self.entries.iter().map(|(index, entry)| (FunctionIndex(index as u32), entry))
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().map(|(_, group)| group)
    }

    pub(super) fn group(&self, function: FunctionIndex) -> &Group {
        &self.groups[self[function].group]
    }

    pub(super) fn group_mut(&mut self, function: FunctionIndex) -> &mut Group {
        &mut self.groups[self.entries[function.0 as usize].group]
    }

    pub(super) fn count_input(&mut self, consumer: FunctionIndex, input: FunctionIndex) {
        let (name, inputs) = (&self.group(input).name, &self.group(consumer).inputs);
        match inputs.iter().position(|(known, _)| Arc::ptr_eq(known, name)) {
            Some(position) => self.group_mut(consumer).inputs[position].1 += 1,
            None if inputs.len() < GROUP_INPUTS => {
                let name = name.clone();
                self.group_mut(consumer).inputs.push((name, 1));
            }
            None => {}
        }
    }

    pub(super) fn count(
        &mut self,
        function: FunctionIndex,
        from: Option<TaskStatus>,
        to: Option<TaskStatus>,
    ) {
        let Group { counts, finished, finished_before, errors, cancelled, .. } = self.group_mut(function);
        match from {
            Some(from) => counts[from as usize] -= 1,
            None if *counts == [0; 6] => (*finished_before, *errors, *cancelled) = (*finished, 0, 0),
            None => {}
        }
        if let Some(to) = to {
            counts[to as usize] += 1;
        }
    }

    /// Does nothing unless the state is a failure.
    pub(super) fn count_failure(&mut self, function: FunctionIndex, state: &State, change: i64) {
        let State::Failed(failure) = state else { return };
        let Group { errors, cancelled, .. } = self.group_mut(function);
        let count = if failure.kind == FailureKind::Cancelled { cancelled } else { errors };
        *count = count.saturating_add_signed(change);
    }

    pub(super) fn measure(&mut self, function: FunctionIndex, duration_us: u64, result_bytes: u64) {
        let entry = &mut self.entries[function.0 as usize];
        let blend = |old: u64, new: u64| (old * 7 + new) / 8;
        entry.measured = match entry.measured.duration_us {
            None => Measured { duration_us: Some(duration_us), result_bytes },
            Some(old) => Measured {
                duration_us: Some(blend(old, duration_us)),
                // Guessing too little fills memory, and guessing too much only costs a round trip.
                result_bytes: blend(entry.measured.result_bytes, result_bytes).max(result_bytes),
            },
        };
        let group = &mut self.groups[entry.group];
        group.measured = entry.measured;
        group.finished += 1;
        self.finished += 1;
    }

    fn insert(&mut self, function: Arc<Function>) -> FunctionIndex {
        let name = Arc::<str>::from(function.name.as_str());
        let group = *self
            .by_name
            .entry(name.clone())
            .or_insert_with(|| self.groups.insert(Group { name: name.clone(), ..Group::default() }));
        self.groups[group].functions += 1;
        self.code_bytes += (function.code.len() + function.context.len()) as u64;
        let (digest, measured) = (function.digest, self.groups[group].measured);
        let index = FunctionIndex(self.entries.insert(Entry { function, measured, users: 0, group }) as u32);
        self.by_digest.insert(digest, index);
        index
    }

    fn remove(&mut self, function: FunctionIndex) {
        let Entry { function, group, .. } = self.entries.remove(function.0 as usize);
        self.by_digest.remove(&function.digest);
        self.code_bytes -= (function.code.len() + function.context.len()) as u64;
        self.groups[group].functions -= 1;
        if self.groups[group].functions == 0 && self.groups.len() > KEPT_GROUPS {
            self.by_name.remove(&self.groups.remove(group).name);
        }
    }
}

impl Index<FunctionIndex> for Functions {
    type Output = Entry;

    fn index(&self, index: FunctionIndex) -> &Entry {
        &self.entries[index.0 as usize]
    }
}

impl IndexMut<FunctionIndex> for Functions {
    fn index_mut(&mut self, index: FunctionIndex) -> &mut Entry {
        &mut self.entries[index.0 as usize]
    }
}

impl Machine {
    /// The caller must add a user.
    pub(super) fn intern_function(&mut self, function: Arc<Function>) -> FunctionIndex {
        self.functions.find(function.digest).unwrap_or_else(|| {
            self.record(|_| Record::Function(function.clone()));
            self.functions.insert(function)
        })
    }

    pub(super) fn release_function(&mut self, function: FunctionIndex) {
        self.functions[function].users -= 1;
        if self.functions[function].users == 0 {
            self.functions.remove(function);
            for worker in self.workers.indices() {
                if self.workers[worker].known_functions.remove(&function) {
                    self.workers.send(worker, ToWorker::Undefine(function.into()));
                }
            }
        }
    }
}
