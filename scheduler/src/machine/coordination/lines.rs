//! The calls that wait, in the order that they came, and which of them something has stirred.
//!
//! A call whose client is away keeps its place, but those behind it may pass: nothing is handed to
//! a process that may be dead.

use std::collections::{BTreeMap, BTreeSet};

use whimbrel_protocol::{
    ClientNumber, RequestId,
    message::{Ask, Resource, Shelf},
};

use super::{
    CallId, Change, calls_of,
    tables::{Tables, count},
};

/// What a call waits for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Entry(Shelf, String),
    Items(String),
    Room(String),
    Lease(Resource),
    Topic(String),
    Prepared,
}

impl Subject {
    fn of(ask: &Ask) -> Vec<Self> {
        match ask {
            Ask::Await { shelf, name } => vec![Self::Entry(*shelf, name.clone())],
            Ask::Take { queue, .. } => vec![Self::Items(queue.clone())],
            Ask::Put { queue, .. } => vec![Self::Room(queue.clone())],
            Ask::Acquire { resources, .. } => resources.iter().cloned().map(Self::Lease).collect(),
            Ask::Listen { topic, .. } => vec![Self::Topic(topic.clone())],
            Ask::Prepared { .. } => vec![Self::Prepared],
            _ => Vec::new(),
        }
    }

    /// Whether serving one call may leave nothing for the next.
    pub(super) fn takes_turns(&self) -> bool {
        matches!(self, Self::Items(_) | Self::Room(_) | Self::Lease(_))
    }
}

#[derive(Clone)]
pub(super) struct Waiter {
    pub call: CallId,
    /// `None` until the call has been sent again on a new link.
    pub request: Option<RequestId>,
    pub ask: Ask,
}

#[derive(Default)]
pub(super) struct Lines {
    waiters: BTreeMap<u64, Waiter>,
    places: BTreeMap<CallId, u64>,
    lines: BTreeMap<Subject, BTreeSet<u64>>,
    counts: BTreeMap<ClientNumber, usize>,
    stirred: BTreeSet<Subject>,
    last_place: u64,
    pub bytes: usize,
}

impl Lines {
    pub(super) fn next_place(&mut self) -> u64 {
        self.last_place += 1;
        self.last_place
    }

    pub(super) fn has(&self, place: u64) -> bool {
        self.waiters.contains_key(&place)
    }

    pub(super) fn count_of(&self, client: ClientNumber) -> usize {
        self.counts.get(&client).copied().unwrap_or(0)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &Waiter)> {
        self.waiters.iter().map(|(place, waiter)| (*place, waiter))
    }

    pub(super) fn insert(&mut self, place: u64, waiter: Waiter) {
        for subject in Subject::of(&waiter.ask) {
            self.lines.entry(subject).or_default().insert(place);
        }
        self.stir_around(&waiter.ask);
        self.bytes += waiter.ask.size_bytes();
        count(&mut self.counts, waiter.call.0, 1);
        self.places.insert(waiter.call, place);
        self.waiters.insert(place, waiter);
    }

    pub(super) fn remove(&mut self, call: CallId) -> Option<Waiter> {
        let place = self.places.remove(&call)?;
        let waiter = self.waiters.remove(&place)?;
        for subject in Subject::of(&waiter.ask) {
            if self.lines.get_mut(&subject).is_some_and(|line| line.remove(&place) && line.is_empty()) {
                self.lines.remove(&subject);
            }
        }
        self.stir_around(&waiter.ask);
        self.bytes -= waiter.ask.size_bytes();
        count(&mut self.counts, call.0, -1);
        Some(waiter)
    }

    fn calls_of(&self, client: ClientNumber) -> Vec<CallId> {
        self.places.range(calls_of(client)).map(|(call, _)| *call).collect()
    }

    pub(super) fn remove_all_of(&mut self, client: ClientNumber) {
        self.calls_of(client).into_iter().for_each(|call| drop(self.remove(call)));
    }

    pub(super) fn suspend(&mut self, client: ClientNumber) {
        for call in self.calls_of(client) {
            self.set_request(call, None);
        }
    }

    /// Says whether the call was waiting already.
    pub(super) fn resume(&mut self, call: CallId, id: RequestId) -> bool {
        self.set_request(call, Some(id))
    }

    fn set_request(&mut self, call: CallId, request: Option<RequestId>) -> bool {
        let Some(waiter) = self.places.get(&call).and_then(|place| self.waiters.get_mut(place)) else {
            return false;
        };
        waiter.request = request;
        let ask = waiter.ask.clone();
        self.stir_around(&ask);
        true
    }

    pub(super) fn line(&self, subject: &Subject, from: u64) -> impl Iterator<Item = (u64, &Waiter)> {
        let places = self.lines.get(subject).into_iter().flat_map(move |line| line.range(from..));
        places.map(|place| (*place, &self.waiters[place]))
    }

    /// The first in line whose client is here.
    pub(super) fn first(&self, subject: &Subject) -> Option<(u64, &Waiter)> {
        self.line(subject, 0).find(|(_, waiter)| waiter.request.is_some())
    }

    pub(super) fn is_turn_of(&self, place: u64, subject: &Subject) -> bool {
        self.first(subject).is_none_or(|(first, _)| first >= place)
    }

    /// An entry may be gone again before a client is back, so its waiters are served all the same.
    pub(super) fn next_to_serve(&self, subject: &Subject, from: u64) -> Option<(u64, Waiter)> {
        let is_due = |waiter: &Waiter| waiter.request.is_some() || matches!(subject, Subject::Entry(..));
        self.line(subject, from)
            .find(|(_, waiter)| is_due(waiter))
            .map(|(place, waiter)| (place, waiter.clone()))
    }

    pub(super) fn stir(&mut self, subject: Subject) {
        if self.lines.contains_key(&subject) {
            self.stirred.insert(subject);
        }
    }

    /// For when a call joins or leaves its lines.
    fn stir_around(&mut self, ask: &Ask) {
        Subject::of(ask).into_iter().for_each(|subject| self.stir(subject));
        if let Ask::Take { queue, .. } = ask {
            self.stir(Subject::Room(queue.clone()));
        }
    }

    /// Stirs those whom the change, which is yet to be applied, may let go on.
    pub(super) fn stir_for(&mut self, change: &Change, tables: &Tables) {
        match change {
            Change::Stored(shelf, entry) => {
                entry
                    .path
                    .first()
                    .into_iter()
                    .for_each(|name| self.stir(Subject::Entry(*shelf, name.clone())));
            }
            Change::Pushed { queue, .. } => self.stir(Subject::Items(queue.clone())),
            Change::Popped { queue, .. } | Change::Queue { queue, .. } | Change::QueueDropped(queue) => {
                self.stir(Subject::Room(queue.clone()));
            }
            Change::Lease(call, None) => {
                let resources = tables.leases.get(call).into_iter().flatten();
                resources.for_each(|resource| self.stir(Subject::Lease(resource.clone())));
            }
            Change::Logged { topic, .. } => self.stir(Subject::Topic(topic.clone())),
            Change::Prepared(_) | Change::Unprepared(_) => self.stir(Subject::Prepared),
            Change::Removed(..) | Change::Limit(..) | Change::Lease(_, Some(_)) | Change::Receipt(..) => {}
        }
    }

    pub(super) fn is_stirred(&self) -> bool {
        !self.stirred.is_empty()
    }

    pub(super) fn next_stirred(&mut self) -> Option<Subject> {
        self.stirred.pop_first()
    }

    /// Whether all that is worked out from the waiters agrees with them.
    pub(super) fn is_consistent(&self) -> bool {
        let mut fresh = Self::default();
        self.iter().for_each(|(place, waiter)| fresh.insert(place, waiter.clone()));
        (&fresh.places, &fresh.lines, &fresh.counts, fresh.bytes)
            == (&self.places, &self.lines, &self.counts, self.bytes)
    }
}
