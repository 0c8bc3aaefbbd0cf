//! All of coordination that is durable, and the changes to it.
//!
//! A [`Change`] is applied in the same way when it is made and when it is read from the journal, so
//! it is a stored format.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use whimbrel_protocol::{
    Blob, ClientNumber, TaskId,
    message::{Answer, Entry, Preparation, Resource, Shelf},
};

use super::{CallId, log::Log};

/// About what a row of a table takes, beside its names and payload.
const ROW_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Stored(Shelf, Entry),
    Removed(Shelf, Vec<String>),
    /// Makes the queue if there is none.
    Queue {
        queue: String,
        capacity: u64,
        users: u64,
    },
    QueueDropped(String),
    Pushed {
        queue: String,
        item: Entry,
        front: bool,
    },
    Popped {
        queue: String,
        count: u64,
    },
    Limit(String, Option<u64>),
    Lease(CallId, Option<Vec<Resource>>),
    Receipt(CallId, Option<Receipt>),
    Logged {
        number: u64,
        topic: String,
        payload: Blob,
    },
    Prepared(Preparation),
    Unprepared(String),
}

/// The answer to a call, kept until its client has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub(super) answer: Answer,
    /// The queue that its entries go back to if the call is undone.
    pub(super) taken_from: Option<String>,
}

impl Receipt {
    fn entries(&self) -> &[Entry] {
        if let Answer::Entries(entries) = &self.answer { entries } else { &[] }
    }
}

#[derive(Default, PartialEq)]
pub(super) struct Queue {
    pub items: VecDeque<Entry>,
    pub capacity: u64,
    pub users: u64,
}

#[derive(Default, PartialEq)]
pub(super) struct Tables {
    pub shelves: BTreeMap<(Shelf, Vec<String>), Entry>,
    pub queues: BTreeMap<String, Queue>,
    /// The semaphores that have more than one lease.
    pub limits: BTreeMap<String, u64>,
    pub leases: BTreeMap<CallId, Vec<Resource>>,
    pub receipts: BTreeMap<CallId, Receipt>,
    pub log: Log,
    pub preparations: Vec<Preparation>,

    // The rest follows from those.
    pub holders: BTreeMap<Resource, BTreeSet<CallId>>,
    /// How many leases and receipts each client has.
    pub open_calls: BTreeMap<ClientNumber, usize>,
    /// How many entries name each task.
    pub pins: BTreeMap<TaskId, usize>,
    /// The tasks that have entered or left `pins`, until the machine has seen to their holds.
    pub repinned: Vec<TaskId>,
    pub bytes: usize,
}

/// Adds `sign` to a count, and keeps no count of 0. Says whether the key came or went.
pub(super) fn count<K: Ord + Copy>(counts: &mut BTreeMap<K, usize>, key: K, sign: isize) -> bool {
    let count = counts.entry(key).or_default();
    let was_absent = *count == 0;
    *count = count.saturating_add_signed(sign);
    was_absent | (*count == 0 && counts.remove(&key).is_some())
}

impl Tables {
    pub(super) fn apply(&mut self, change: Change) -> Result<(), &'static str> {
        const NO_QUEUE: &str = "a record names an unknown queue";
        match change {
            Change::Stored(shelf, entry) => {
                self.count_entries([&entry], 1);
                let old = self.shelves.insert((shelf, entry.path.clone()), entry);
                self.count_entries(&old, -1);
            }
            Change::Removed(shelf, path) => {
                let old = self.shelves.remove(&(shelf, path));
                self.count_entries(&old, -1);
            }
            Change::Queue { queue, capacity, users } => {
                self.count_row(queue.len(), (!self.queues.contains_key(&queue)).into());
                let queue = self.queues.entry(queue).or_default();
                (queue.capacity, queue.users) = (capacity, users);
            }
            Change::QueueDropped(name) => {
                let queue = self.queues.remove(&name).ok_or(NO_QUEUE)?;
                self.count_row(name.len(), -1);
                self.count_entries(&queue.items, -1);
            }
            Change::Pushed { queue, item, front } => {
                self.count_entries([&item], 1);
                let items = &mut self.queues.get_mut(&queue).ok_or(NO_QUEUE)?.items;
                if front { items.push_front(item) } else { items.push_back(item) }
            }
            Change::Popped { queue, count } => {
                let items = &mut self.queues.get_mut(&queue).ok_or(NO_QUEUE)?.items;
                let popped: Vec<_> = items.drain(..items.len().min(count as usize)).collect();
                self.count_entries(&popped, -1);
            }
            Change::Limit(name, leases) => {
                let had = self.limits.remove(&name).is_some();
                self.count_row(name.len(), isize::from(leases.is_some()) - isize::from(had));
                self.limits.extend(leases.map(|leases| (name, leases)));
            }
            Change::Lease(call, resources) => {
                if let Some(old) = self.leases.remove(&call) {
                    self.count_lease(call, &old, -1);
                }
                if let Some(resources) = resources {
                    self.count_lease(call, &resources, 1);
                    self.leases.insert(call, resources);
                }
            }
            Change::Receipt(call, receipt) => {
                if let Some(old) = self.receipts.remove(&call) {
                    self.count_entries(old.entries(), -1);
                    count(&mut self.open_calls, call.0, -1);
                }
                if let Some(receipt) = receipt {
                    self.count_entries(receipt.entries(), 1);
                    count(&mut self.open_calls, call.0, 1);
                    self.receipts.insert(call, receipt);
                }
            }
            Change::Logged { number, topic, payload } => self.log.push(number, topic, payload)?,
            Change::Prepared(preparation) => {
                self.count_preparation(&preparation, 1);
                match self.preparations.iter_mut().find(|old| old.name == preparation.name) {
                    Some(old) => {
                        let old = std::mem::replace(old, preparation);
                        self.count_preparation(&old, -1);
                    }
                    None => self.preparations.push(preparation),
                }
            }
            Change::Unprepared(name) => {
                if let Some(position) = self.preparations.iter().position(|old| old.name == name) {
                    let old = self.preparations.remove(position);
                    self.count_preparation(&old, -1);
                }
            }
        }
        Ok(())
    }

    fn count_row(&mut self, bytes: usize, sign: isize) {
        self.bytes = self.bytes.saturating_add_signed(sign * (ROW_BYTES + bytes) as isize);
    }

    fn count_entries<'a>(&mut self, entries: impl IntoIterator<Item = &'a Entry>, sign: isize) {
        for Entry { path, payload, tasks } in entries {
            let path_bytes: usize = path.iter().map(|name| 2 * (size_of::<String>() + name.len())).sum();
            self.count_row(path_bytes + payload.len() + size_of_val(&tasks[..]), sign);
            for &task in tasks {
                if count(&mut self.pins, task, sign) {
                    self.repinned.push(task);
                }
            }
        }
    }

    fn count_lease(&mut self, call: CallId, resources: &[Resource], sign: isize) {
        count(&mut self.open_calls, call.0, sign);
        for resource @ (Resource::Semaphore(name) | Resource::Part(name)) in resources {
            self.count_row(name.len(), sign);
            let holders = self.holders.entry(resource.clone()).or_default();
            if sign > 0 {
                holders.insert(call);
            } else if holders.take(&call).is_none() | holders.is_empty() {
                self.holders.remove(resource);
            }
        }
    }

    fn count_preparation(&mut self, Preparation { name, call, undo, .. }: &Preparation, sign: isize) {
        self.count_row(name.len() + call.len() + undo.as_ref().map_or(0, |undo| undo.len()), sign);
    }

    /// The entries at `path` and below it.
    pub(super) fn below<'a>(&'a self, shelf: Shelf, path: &'a [String]) -> impl Iterator<Item = &'a Entry> {
        let from = self.shelves.range((shelf, path.to_vec())..);
        from.take_while(move |(key, _)| key.0 == shelf && key.1.starts_with(path)).map(|(_, entry)| entry)
    }

    /// The entries that `path` leads through.
    pub(super) fn above<'a>(&'a self, shelf: Shelf, path: &'a [String]) -> impl Iterator<Item = &'a Entry> {
        (0..path.len()).filter_map(move |length| self.shelves.get(&(shelf, path[..length].to_vec())))
    }

    /// The fewest changes that make these tables from empty ones.
    pub(super) fn snapshot(&self) -> Vec<Change> {
        let mut changes = Vec::new();
        changes.extend(self.shelves.iter().map(|((shelf, _), entry)| Change::Stored(*shelf, entry.clone())));
        for (queue, &Queue { ref items, capacity, users }) in &self.queues {
            changes.push(Change::Queue { queue: queue.clone(), capacity, users });
            let pushed =
                |item: &Entry| Change::Pushed { queue: queue.clone(), item: item.clone(), front: false };
            changes.extend(items.iter().map(pushed));
        }
        changes.extend(self.limits.iter().map(|(name, leases)| Change::Limit(name.clone(), Some(*leases))));
        changes.extend(self.leases.iter().map(|(call, held)| Change::Lease(*call, Some(held.clone()))));
        changes.extend(
            self.receipts.iter().map(|(call, receipt)| Change::Receipt(*call, Some(receipt.clone()))),
        );
        changes.extend(self.log.all().map(|(number, topic, payload)| Change::Logged {
            number,
            topic,
            payload,
        }));
        changes.extend(self.preparations.iter().cloned().map(Change::Prepared));
        changes
    }
}
