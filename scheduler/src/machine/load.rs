//! The workers, what each was given, and which have room for more.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::BuildHasherDefault,
    ops::{Index, IndexMut},
    sync::Arc,
    time::Duration,
};

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use slab::Slab;
use smallvec::SmallVec;
use whimbrel_protocol::{
    Attempt, SerialHasher, SerialSet, TaskId, WorkerId,
    message::{Booking, GangToken, Options, ToWorker, Usage, WorkerSpec},
};

use super::{
    Instruction, LinkId,
    functions::FunctionIndex,
    gangs::{Amounts, Reservation},
    task::TaskIndex,
};

/// How much work a slot is given ahead: enough to ride out a scheduler that shares its core.
pub(super) const AHEAD_US: u64 = 20_000;
/// How many bytes of results a slot may be about to make before it is given more ahead.
const AHEAD_BYTES: u64 = 4 << 20;
/// Sums of fractions of a resource are not exact.
pub(super) const RESOURCE_SLACK: f64 = 1e-9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct WorkerIndex(pub u32);

/// An attempt that a worker has not yet reported the end of. It may outlive its task.
#[derive(Clone, Debug)]
pub(super) struct Run {
    /// `None` once its task is forgotten or has moved on.
    pub task: Option<TaskIndex>,
    pub attempt: Attempt,
    pub cost_us: u64,
    pub result_bytes: u64,
    /// The first part of its precedence.
    pub priority_rank: u32,
    /// Present if it books more than one plain slot.
    pub booked: Option<Arc<Options>>,
    pub alone: bool,
    pub fetches: bool,
    /// Its inputs are still being made on the same worker.
    pub follows: bool,
    /// The priority rank of the first consumer that was sent after it.
    pub followed: Option<u32>,
    pub seceded: bool,
    pub started_at: Option<Duration>,
    /// The worker was asked to give it back.
    pub recalled: bool,
    /// The worker was asked to stop its code too.
    pub stopped: bool,
    /// The idle worker that it was recalled for.
    pub thief: Option<WorkerId>,
    /// Its gang's attempt, and its number there.
    pub rank: Option<(GangToken, u32)>,
}

/// The sums over a worker's runs.
#[derive(Clone, Debug, Default)]
pub(super) struct Load {
    /// Slots that its runs fill, or will as soon as some are free.
    pub occupied: u64,
    /// Slots that are known to be running something.
    pub running: u64,
    pub backlog_us: u64,
    pub result_bytes: u64,
    /// Runs that are recalled, and not known to have started.
    pub recalling: u64,
    pub booked_memory_bytes: u64,
    /// In the order of the worker's resources.
    pub booked_resources: Vec<f64>,
    /// What is held by ranks, and what runs that have seceded still hold.
    pub by_ranks: Amounts,
    pub by_seceded: Amounts,
    /// Each rank with how many runs have it, in order.
    pub priority_ranks: SmallVec<[(u32, u32); 2]>,
}

impl Load {
    pub(super) fn count(&mut self, spec: &WorkerSpec, run: &Run, sign: i64) {
        let add =
            |total: &mut u64, amount: u64| *total = total.wrapping_add(amount.wrapping_mul(sign as u64));
        let slots = match &run.booked {
            _ if run.follows || run.seceded => 0,
            _ if run.alone => spec.slots,
            Some(options) => options.booking.slots,
            None => 1,
        };
        add(&mut self.occupied, slots.into());
        add(&mut self.running, if run.started_at.is_some() { slots.into() } else { 0 });
        add(&mut self.recalling, (run.recalled && run.started_at.is_none()).into());
        if !run.seceded {
            add(&mut self.backlog_us, run.cost_us.saturating_mul(slots.max(1).into()).min(1 << 40));
            add(&mut self.result_bytes, run.result_bytes);
        }
        match self.priority_ranks.binary_search_by_key(&run.priority_rank, |(rank, _)| *rank) {
            Ok(at) if sign < 0 && self.priority_ranks[at].1 == 1 => drop(self.priority_ranks.remove(at)),
            Ok(at) => self.priority_ranks[at].1 = self.priority_ranks[at].1.wrapping_add_signed(sign as i32),
            Err(at) => self.priority_ranks.insert(at, (run.priority_rank, 1)),
        }
        if let Some(options) = &run.booked {
            if run.seceded {
                self.by_seceded.add(&Amounts::of(&options.booking, spec).without_slots(), sign as f64);
            } else if run.rank.is_some() {
                self.by_ranks.add(&Amounts::of(&options.booking, spec), sign as f64);
            }
            add(&mut self.booked_memory_bytes, options.booking.memory_bytes);
            self.booked_resources.resize(spec.resources.len(), 0.0);
            for ((name, _), booked) in spec.resources.iter().zip(&mut self.booked_resources) {
                *booked += sign as f64 * amount_of(&options.booking.resources, name);
            }
        }
    }
}

pub(super) fn amount_of(resources: &[(String, f64)], name: &str) -> f64 {
    resources.iter().filter(|(other, _)| other == name).fold(0.0, |sum, (_, amount)| sum + amount)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Retiring {
    /// It stays if its results have nowhere to go.
    Asked,
    /// It ends whatever becomes of them.
    Leaving,
}

pub(super) struct Worker {
    pub spec: WorkerSpec,
    pub link: Option<LinkId>,
    pub last_heard: Duration,
    pub leaves_at: Option<Duration>,
    /// The journal knows of it, so a restarted scheduler will wait for its results.
    pub admitted: bool,
    pub retiring: Option<Retiring>,
    pub restarting: bool,
    pub runs: IndexMap<TaskId, Run, BuildHasherDefault<SerialHasher>>,
    pub load: Load,
    pub reservations: Vec<Reservation>,
    pub replicas: SerialSet<TaskIndex>,
    pub replica_bytes: u64,
    pub finished: u64,
    /// The copies to it that have failed since one last did not.
    pub copy_failures: u64,
    pub usage: Usage,
    pub versions: BTreeMap<String, String>,
    pub known_functions: FxHashSet<FunctionIndex>,
    pub known_peers: FxHashSet<WorkerIndex>,
    /// No search for runs to take back is made before this.
    pub next_search: Duration,
    pub outbox: Vec<ToWorker>,
}

impl Worker {
    pub(super) fn new(spec: WorkerSpec) -> Self {
        Self {
            spec,
            link: None,
            last_heard: Duration::ZERO,
            leaves_at: None,
            admitted: false,
            retiring: None,
            restarting: false,
            runs: IndexMap::default(),
            load: Load::default(),
            reservations: Vec::new(),
            replicas: SerialSet::default(),
            replica_bytes: 0,
            finished: 0,
            copy_failures: 0,
            usage: Usage::default(),
            versions: BTreeMap::new(),
            known_functions: FxHashSet::default(),
            known_peers: FxHashSet::default(),
            next_search: Duration::ZERO,
            outbox: Vec::new(),
        }
    }

    pub(super) fn id(&self) -> WorkerId {
        self.spec.contact.id
    }

    pub(super) fn address(&self) -> String {
        self.spec.contact.address.to_string()
    }

    pub(super) fn slots(&self) -> u64 {
        self.spec.slots.into()
    }

    pub(super) fn takes_work(&self) -> bool {
        self.link.is_some() && self.admitted && self.retiring.is_none() && !self.restarting
    }

    pub(super) fn has_free_slot(&self) -> bool {
        self.load.occupied < self.slots()
    }

    pub(super) fn has_room(&self) -> bool {
        let (load, slots) = (&self.load, self.slots());
        self.has_free_slot()
            || (load.backlog_us < slots * AHEAD_US && load.result_bytes < slots * AHEAD_BYTES)
    }

    /// How long a new task would wait for a slot.
    pub(super) fn wait_us(&self) -> u64 {
        if self.has_free_slot() { 0 } else { self.load.backlog_us / self.slots() }
    }

    /// Whether the booking would fit if nothing else ran here.
    pub(super) fn could_book(&self, booking: &Booking) -> bool {
        booking.slots <= self.spec.slots && self.fits(booking, &Load::default())
    }

    pub(super) fn can_book(&self, booking: &Booking) -> bool {
        self.fits(booking, &self.load)
    }

    fn fits(&self, booking: &Booking, load: &Load) -> bool {
        let free = |name: &str| {
            let position = self.spec.resources.iter().position(|(other, _)| other == name)?;
            Some(self.spec.resources[position].1 - load.booked_resources.get(position).unwrap_or(&0.0))
        };
        let memory_bytes = load.booked_memory_bytes.saturating_add(booking.memory_bytes);
        (booking.memory_bytes == 0 || self.spec.memory_limit_bytes.is_none_or(|limit| memory_bytes <= limit))
            && booking.resources.iter().all(|(name, amount)| {
                free(name).is_some_and(|free| *amount <= free + RESOURCE_SLACK * amount.max(1.0))
            })
    }

    /// Whether a restriction names this worker, by its name, address or host.
    pub(super) fn answers_to(&self, name: &str) -> bool {
        let address = &self.spec.contact.address;
        let local = name.replacen("localhost", "127.0.0.1", 1);
        name == self.spec.name
            || name == self.spec.hostname
            || address.host() == Some(&local)
            || local.parse().is_ok_and(|parsed| *address == parsed)
    }
}

type WorkerSet = IndexSet<WorkerIndex, FxBuildHasher>;

#[derive(Default)]
pub(super) struct Workers {
    slab: Slab<Worker>,
    by_id: FxHashMap<WorkerId, WorkerIndex>,
    /// Those that take work and have a free slot.
    pub idle: WorkerSet,
    /// Those that take work, have no free slot, and can be given more ahead.
    pub hungry: WorkerSet,
    /// Those that were given more than their slots.
    pub crowded: WorkerSet,
    /// Where the next search of the crowded begins.
    pub next_victim: usize,
    pub total_slots: u64,
    /// No run has ever had a worse priority, so a task of this one outranks none.
    pub worst_priority_rank: u32,
    /// Changes whenever a worker comes, goes or retires.
    pub epoch: u64,
    /// Every Rust function that some worker has offered.
    pub native_functions: BTreeSet<String>,
    /// Bit 0: idle, bit 1: hungry, bit 2: crowded. It saves looking in the sets.
    memberships: Vec<u8>,
    unsent: Vec<WorkerIndex>,
}

impl Workers {
    pub(super) fn len(&self) -> usize {
        self.slab.len()
    }

    pub(super) fn find(&self, id: WorkerId) -> Option<WorkerIndex> {
        self.by_id.get(&id).copied()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (WorkerIndex, &Worker)> {
        self.slab.iter().map(|(index, worker)| (WorkerIndex(index as u32), worker))
    }

    pub(super) fn indices(&self) -> Vec<WorkerIndex> {
        self.iter().map(|(index, _)| index).collect()
    }

    /// The workers that these names pick, or all for no names.
    pub(super) fn named(&self, names: &[String]) -> impl Iterator<Item = (WorkerIndex, &Worker)> {
        self.iter()
            .filter(move |(_, worker)| names.is_empty() || names.iter().any(|name| worker.answers_to(name)))
    }

    pub(super) fn insert(&mut self, worker: Worker) -> WorkerIndex {
        self.epoch += 1;
        self.total_slots += worker.slots();
        self.native_functions.extend(worker.spec.native_functions.iter().cloned());
        let id = worker.id();
        let index = WorkerIndex(self.slab.insert(worker) as u32);
        self.by_id.insert(id, index);
        self.memberships.resize(self.slab.capacity(), 0);
        index
    }

    /// Removes a worker that has no link.
    pub(super) fn remove(&mut self, index: WorkerIndex) {
        self.reclassify(index);
        let worker = self.slab.remove(index.0 as usize);
        self.epoch += 1;
        self.total_slots -= worker.slots();
        self.by_id.remove(&worker.id());
    }

    /// Puts the worker in the sets that it now belongs to.
    pub(super) fn reclassify(&mut self, index: WorkerIndex) {
        let worker = &self[index];
        let (open, free) = (worker.takes_work(), worker.has_free_slot());
        let crowded = worker.link.is_some() && worker.load.occupied > worker.slots();
        let now = u8::from(open && free)
            | u8::from(open && !free && worker.has_room()) << 1
            | u8::from(crowded) << 2;
        let changed = now ^ std::mem::replace(&mut self.memberships[index.0 as usize], now);
        for (bit, set) in [(1, &mut self.idle), (2, &mut self.hungry), (4, &mut self.crowded)] {
            if changed & now & bit != 0 {
                set.insert(index);
            } else if changed & bit != 0 {
                set.swap_remove(&index);
            }
        }
    }

    pub(super) fn add_run(&mut self, index: WorkerIndex, id: TaskId, run: Run) {
        self.worst_priority_rank = self.worst_priority_rank.max(run.priority_rank);
        let worker = &mut self[index];
        worker.load.count(&worker.spec, &run, 1);
        worker.runs.insert(id, run);
        self.reclassify(index);
    }

    pub(super) fn remove_run(&mut self, index: WorkerIndex, id: TaskId) -> Option<Run> {
        let worker = &mut self[index];
        let run = worker.runs.swap_remove(&id)?;
        worker.load.count(&worker.spec, &run, -1);
        if worker.runs.is_empty() {
            worker.load.booked_resources.clear();
            (worker.load.by_ranks, worker.load.by_seceded) = Default::default();
        }
        self.reclassify(index);
        Some(run)
    }

    pub(super) fn update_run<T>(
        &mut self,
        index: WorkerIndex,
        id: TaskId,
        change: impl FnOnce(&mut Run) -> T,
    ) -> Option<T> {
        let worker = &mut self[index];
        let run = worker.runs.get_mut(&id)?;
        worker.load.count(&worker.spec, run, -1);
        let changed = change(run);
        worker.load.count(&worker.spec, run, 1);
        self.reclassify(index);
        Some(changed)
    }

    /// A message for a worker that is away is dropped: its inventory will mend that.
    pub(super) fn send(&mut self, index: WorkerIndex, message: ToWorker) {
        let worker = &mut self.slab[index.0 as usize];
        if worker.link.is_some() {
            if worker.outbox.is_empty() {
                self.unsent.push(index);
            }
            worker.outbox.push(message);
        }
    }

    pub(super) fn free(&mut self, index: WorkerIndex, task: TaskId) {
        match self[index].outbox.last_mut() {
            Some(ToWorker::Free(tasks)) => tasks.push(task),
            _ => self.send(index, ToWorker::Free(vec![task])),
        }
    }

    /// The ids of `holders`, each made known to `index` first.
    pub(super) fn introduce(&mut self, index: WorkerIndex, holders: &[WorkerIndex]) -> Vec<WorkerId> {
        for &holder in holders {
            if self[index].known_peers.insert(holder) {
                self.send(index, ToWorker::Peer(self[holder].spec.contact.clone()));
            }
        }
        holders.iter().map(|&holder| self[holder].id()).collect()
    }

    pub(super) fn drain_outboxes(&mut self, out: &mut Vec<Instruction>) {
        for index in self.unsent.drain(..) {
            if let Some(Worker { link: Some(link), outbox, .. }) = self.slab.get_mut(index.0 as usize)
                && !outbox.is_empty()
            {
                out.push(Instruction::ToWorker(*link, std::mem::take(outbox)));
            }
        }
    }
}

impl Index<WorkerIndex> for Workers {
    type Output = Worker;

    fn index(&self, index: WorkerIndex) -> &Worker {
        &self.slab[index.0 as usize]
    }
}

impl IndexMut<WorkerIndex> for Workers {
    fn index_mut(&mut self, index: WorkerIndex) -> &mut Worker {
        &mut self.slab[index.0 as usize]
    }
}
