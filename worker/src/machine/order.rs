//! A set of attempts by precedence. Most join at its end and leave at its front, and skip the tree.

use std::collections::{BTreeSet, VecDeque};

use whimbrel_protocol::{TaskId, message::Precedence};

type Entry = (Precedence, TaskId);

/// Bounds the cost of taking one out of the middle.
const MOST_IN_LINE: usize = 8192;

#[derive(Default)]
pub(super) struct Order {
    /// Sorted.
    line: VecDeque<Entry>,
    others: BTreeSet<Entry>,
}

impl Order {
    pub(super) fn first(&self) -> Option<&Entry> {
        match (self.line.front(), self.others.first()) {
            (Some(one), Some(other)) => Some(one.min(other)),
            (one, other) => one.or(other),
        }
    }

    /// The entry must not be in it.
    pub(super) fn insert(&mut self, entry: Entry) {
        if self.line.len() < MOST_IN_LINE && self.line.back().is_none_or(|last| *last < entry) {
            self.line.push_back(entry);
        } else {
            self.others.insert(entry);
        }
    }

    pub(super) fn remove(&mut self, entry: &Entry) {
        if self.line.pop_front_if(|first| first == entry).is_none()
            && !self.others.remove(entry)
            && let Ok(position) = self.line.binary_search(entry)
        {
            self.line.remove(position);
        }
    }

    pub(super) fn holds_just(&self, entries: &BTreeSet<Entry>) -> bool {
        let mut all: Vec<_> = self.line.iter().chain(&self.others).collect();
        all.sort_unstable();
        self.line.iter().is_sorted() && all.into_iter().eq(entries)
    }
}
