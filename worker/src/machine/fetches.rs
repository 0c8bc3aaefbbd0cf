//! Which results to fetch from which peers, and when to give up.
//!
//! Each peer has a queue in order of precedence, and one request in flight. A result that its peer
//! does not give moves to the queue of its next holder.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use whimbrel_protocol::{
    TaskId, WorkerId,
    message::{Contact, Failure, FailureKind, FromWorker, Outcome, Precedence, ResultInfo},
};

use super::{FetchId, Held, Instruction, Machine, Out};

const MOST_REQUESTS: usize = 16;
const MOST_TASKS_PER_REQUEST: usize = 512;
/// Both byte limits let one value of any size through.
const MOST_BYTES_PER_REQUEST: u64 = 32 << 20;
const MOST_BYTES_IN_FLIGHT: u64 = 256 << 20;
/// The pause before giving up, so that a scheduler that names the same holders again does not spin.
const GIVE_UP_AFTER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Fetches {
    wanted: FxHashMap<TaskId, Wanted>,
    peers: BTreeMap<WorkerId, Peer>,
    /// Peers that have a queue and no request in flight.
    due: BTreeSet<WorkerId>,
    requests: BTreeMap<FetchId, Request>,
    hopeless: BTreeSet<(Duration, TaskId)>,
    next_id: u64,
}

struct Wanted {
    size_bytes: u64,
    precedence: Precedence,
    untried: SmallVec<[WorkerId; 2]>,
    /// The scheduler asked for a replica, and waits for an answer.
    copy: bool,
    place: Place,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Queued(WorkerId),
    Requested(FetchId),
    Hopeless { until: Duration },
}

struct Peer {
    contact: Contact,
    queue: BTreeSet<(Precedence, TaskId)>,
    request: Option<FetchId>,
}

struct Request {
    peer: WorkerId,
    tasks: Vec<TaskId>,
    size_bytes: u64,
}

impl Fetches {
    pub(super) fn covers(&self, task: TaskId) -> bool {
        self.wanted.contains_key(&task)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.wanted.is_empty() && self.requests.is_empty()
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.hopeless.first().map(|(until, _)| *until)
    }

    pub(super) fn meet(&mut self, contact: Contact) {
        let fresh = || Peer { contact: contact.clone(), queue: BTreeSet::new(), request: None };
        self.peers.entry(contact.id).or_insert_with(fresh).contact = contact.clone();
    }

    pub(super) fn forget_idle_peers(&mut self) {
        self.peers.retain(|_, peer| peer.request.is_some() || !peer.queue.is_empty());
        self.due.retain(|peer| self.peers.contains_key(peer));
    }

    pub(super) fn want(
        &mut self,
        task: TaskId,
        size_bytes: u64,
        holders: &[WorkerId],
        precedence: Precedence,
        now: Duration,
    ) {
        if let Some(wanted) = self.wanted.get_mut(&task)
            && !matches!(wanted.place, Place::Hopeless { .. })
        {
            for holder in holders {
                if !wanted.untried.contains(holder) {
                    wanted.untried.push(*holder);
                }
            }
            return;
        }
        let copy = self.remove(task).is_some_and(|wanted| wanted.copy);
        let place = Place::Hopeless { until: now };
        self.place(task, Wanted { size_bytes, precedence, untried: holders.into(), copy, place }, now);
    }

    /// Queues the result with the least busy holder that has not been tried.
    fn place(&mut self, task: TaskId, mut wanted: Wanted, now: Duration) {
        wanted.untried.retain(|holder| self.peers.contains_key(holder));
        let busy =
            |holder: &WorkerId| self.peers.get(holder).map(|peer| (peer.queue.len(), peer.request.is_some()));
        let holder = wanted.untried.iter().copied().min_by_key(busy);
        wanted.place = match holder.and_then(|holder| self.peers.get_mut(&holder)) {
            Some(peer) => {
                let id = peer.contact.id;
                wanted.untried.retain(|holder| *holder != id);
                peer.queue.insert((wanted.precedence, task));
                if peer.request.is_none() {
                    self.due.insert(id);
                }
                Place::Queued(id)
            }
            None => {
                let until = now + GIVE_UP_AFTER;
                self.hopeless.insert((until, task));
                Place::Hopeless { until }
            }
        };
        self.wanted.insert(task, wanted);
    }

    fn remove(&mut self, task: TaskId) -> Option<Wanted> {
        let wanted = self.wanted.remove(&task)?;
        match wanted.place {
            Place::Queued(peer) => {
                if let Some(peer) = self.peers.get_mut(&peer) {
                    peer.queue.remove(&(wanted.precedence, task));
                }
            }
            Place::Hopeless { until } => drop(self.hopeless.remove(&(until, task))),
            Place::Requested(_) => {}
        }
        Some(wanted)
    }

    fn is_requested(&self, task: TaskId, id: FetchId) -> bool {
        self.wanted.get(&task).is_some_and(|wanted| wanted.place == Place::Requested(id))
    }

    fn try_elsewhere(&mut self, task: TaskId, now: Duration) {
        if let Some(wanted) = self.remove(task) {
            self.place(task, wanted, now);
        }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        for (&task, wanted) in &self.wanted {
            let placed = match wanted.place {
                Place::Queued(id) => self.peers.get(&id).is_some_and(|peer| {
                    peer.queue.contains(&(wanted.precedence, task))
                        && (peer.request.is_some() || self.due.contains(&id))
                }),
                Place::Requested(id) => {
                    self.requests.get(&id).is_some_and(|request| request.tasks.contains(&task))
                }
                Place::Hopeless { until } => self.hopeless.contains(&(until, task)),
            };
            if !placed {
                return Err(format!("{task:?} is wanted, but nothing will fetch it or give up"));
            }
        }
        let listed = self.hopeless.len() + self.peers.values().map(|peer| peer.queue.len()).sum::<usize>();
        let unrequested = self.wanted.values().filter(|wanted| !matches!(wanted.place, Place::Requested(_)));
        if listed == unrequested.count() { Ok(()) } else { Err("a fetch queue has a stale entry".into()) }
    }
}

impl Machine {
    pub(super) fn copy(&mut self, task: TaskId, size_bytes: u64, holders: &[WorkerId]) {
        if !self.results.contains_key(&task) && !self.attempts.contains_key(&task) {
            self.fetches.want(task, size_bytes, holders, Precedence(u32::MAX, u64::MAX), self.now);
            if let Some(wanted) = self.fetches.wanted.get_mut(&task) {
                wanted.copy = true;
            }
        }
    }

    pub(super) fn start_fetches(&mut self, out: &mut Out) {
        let in_flight = |fetches: &Fetches| {
            fetches.requests.values().fold(0u64, |sum, request| sum.saturating_add(request.size_bytes))
        };
        while self.fetches.requests.len() < MOST_REQUESTS && in_flight(&self.fetches) < MOST_BYTES_IN_FLIGHT {
            let head =
                |id: &WorkerId| self.fetches.peers.get(id).and_then(|peer| peer.queue.first().copied());
            let Some(peer) = self.fetches.due.iter().copied().min_by_key(head) else { return };
            self.fetches.due.remove(&peer);
            self.request(peer, out);
        }
    }

    fn request(&mut self, peer_id: WorkerId, out: &mut Out) {
        let id = FetchId(self.fetches.next_id);
        let mut request = Request { peer: peer_id, tasks: Vec::new(), size_bytes: 0 };
        while request.tasks.len() < MOST_TASKS_PER_REQUEST
            && let Some(&(_, task)) = self.fetches.peers.get(&peer_id).and_then(|peer| peer.queue.first())
            && let Some(wanted) = self.fetches.wanted.get(&task)
        {
            let size_bytes = request.size_bytes.saturating_add(wanted.size_bytes);
            if size_bytes > MOST_BYTES_PER_REQUEST && !request.tasks.is_empty() {
                break;
            }
            let needed = wanted.copy || self.consumers(task).next().is_some();
            if let Some(wanted) = self.fetches.remove(task).filter(|_| needed) {
                self.fetches.wanted.insert(task, Wanted { place: Place::Requested(id), ..wanted });
                request.tasks.push(task);
                request.size_bytes = size_bytes;
            }
        }
        if let Some(peer) = self.fetches.peers.get_mut(&peer_id).filter(|_| !request.tasks.is_empty()) {
            peer.request = Some(id);
            out.push(Instruction::Fetch { id, peer: peer.contact.clone(), tasks: request.tasks.clone() });
            self.fetches.requests.insert(id, request);
            self.fetches.next_id += 1;
        }
    }

    pub(super) fn arrived(
        &mut self,
        fetch: Option<FetchId>,
        task: TaskId,
        result: ResultInfo,
        out: &mut Out,
    ) {
        let expected = fetch.is_none_or(|id| self.fetches.is_requested(task, id));
        if expected && !self.results.contains_key(&task) && !self.attempts.contains_key(&task) {
            self.fetches.remove(task);
            self.keep(task, Held { size_bytes: result.size_bytes, resident: false, actor: false }, out);
            self.tell(FromWorker::Copied { task, result }, out);
        }
    }

    pub(super) fn unfetchable(
        &mut self,
        fetch: FetchId,
        task: TaskId,
        failure: &Arc<Failure>,
        out: &mut Out,
    ) {
        if !self.fetches.is_requested(task, fetch) {
            return;
        }
        if self.fetches.remove(task).is_some_and(|wanted| wanted.copy) {
            // A want of room is this worker's own, and another may have some.
            let lasting = !matches!(failure.kind, FailureKind::DiskFull | FailureKind::Memory);
            self.tell(FromWorker::CopyFailed { task, lasting }, out);
        }
        for consumer in self.consumers(task).collect::<Vec<_>>() {
            if self.attempts.get(&consumer).is_some_and(|record| record.flight().is_none()) {
                self.end(consumer, Outcome::Failed(failure.clone()), out);
            }
        }
    }

    pub(super) fn fetch_ended(&mut self, id: FetchId) {
        let fetches = &mut self.fetches;
        let Some(request) = fetches.requests.remove(&id) else { return };
        if let Some(peer) = fetches.peers.get_mut(&request.peer) {
            peer.request = None;
            if !peer.queue.is_empty() {
                fetches.due.insert(request.peer);
            }
        }
        for task in request.tasks {
            if fetches.is_requested(task, id) {
                fetches.try_elsewhere(task, self.now);
            }
        }
    }

    pub(super) fn peer_gone(&mut self, id: WorkerId, out: &mut Out) {
        let Some(peer) = self.fetches.peers.remove(&id) else { return };
        self.fetches.due.remove(&id);
        if let Some(request) = peer.request {
            out.push(Instruction::AbortFetch(request));
            self.fetch_ended(request);
        }
        for (_, task) in peer.queue {
            self.fetches.try_elsewhere(task, self.now);
        }
    }

    pub(super) fn give_up_fetches(&mut self, out: &mut Out) {
        while let Some(&(_, task)) = self.fetches.hopeless.first().filter(|(until, _)| *until <= self.now) {
            self.stop_fetching(task, out);
            self.return_consumers(task, out);
        }
    }

    /// Whoever waits for the result is the caller's concern.
    pub(super) fn stop_fetching(&mut self, task: TaskId, out: &mut Out) {
        if !self.fetches.wanted.is_empty() && self.fetches.remove(task).is_some_and(|wanted| wanted.copy) {
            self.tell(FromWorker::CopyFailed { task, lasting: false }, out);
        }
    }

    pub(super) fn abort_fetches(&mut self, out: &mut Out) {
        out.extend(self.fetches.requests.keys().map(|id| Instruction::AbortFetch(*id)));
        self.fetches = Fetches { next_id: self.fetches.next_id, ..Fetches::default() };
    }
}
