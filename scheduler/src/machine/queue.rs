//! Ready tasks that no worker has room for yet.
//!
//! Tasks that fit the same workers form a class with a queue of its own, so that a request that fits
//! nowhere holds up no other.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    ops::{Index, IndexMut},
    time::Duration,
};

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use slab::Slab;
use whimbrel_protocol::{
    Digest,
    message::{Booking, Function, Options, Precedence, Runtime},
};

use super::{
    line::Line,
    load::{Worker, WorkerIndex, Workers},
    task::{State, TaskIndex, Tasks},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ClassIndex(u32);

/// What a task asks of a worker.
#[derive(Debug, serde::Serialize)]
pub(super) struct Needs {
    pub python: bool,
    pub native_function: Option<String>,
    pub workers: Vec<String>,
    pub allow_other_workers: bool,
    /// Gangs and their ranks wait in a queue, but are never drawn from it.
    pub gang: bool,
    /// `None` for one plain slot, outside a gang.
    pub booking: Option<Booking>,
    /// See [`round_up`].
    pub time_request: Option<Duration>,
}

impl Needs {
    fn of(function: &Function, options: Option<&Options>) -> Self {
        let gang = options.is_some_and(|options| options.gang.is_some());
        Self {
            gang,
            python: function.runtime == Runtime::Python,
            native_function: (function.runtime == Runtime::Native).then(|| function.name.clone()),
            workers: options.map(|options| options.workers.clone()).unwrap_or_default(),
            allow_other_workers: options.is_some_and(|options| options.allow_other_workers),
            booking: options
                .map(|options| options.booking.clone())
                .filter(|booking| gang || *booking != Booking::default()),
            time_request: options.and_then(|options| options.time_request).map(round_up),
        }
    }

    pub(super) fn has_runtime(&self, worker: &Worker) -> bool {
        (worker.spec.runs_python || !self.python)
            && self.native_function.as_ref().is_none_or(|name| worker.spec.native_functions.contains(name))
    }

    /// Whether the worker could run such a task, given the time.
    pub(super) fn suits(&self, worker: &Worker) -> bool {
        self.has_runtime(worker) && self.booking.as_ref().is_none_or(|booking| worker.could_book(booking))
    }

    pub(super) fn has_time(&self, worker: &Worker) -> bool {
        self.time_request.zip(worker.spec.time_left).is_none_or(|(request, left)| request <= left)
    }

    /// Such a task fits the worker's time only if it starts at once, so it is never sent ahead.
    pub(super) fn is_pressed(&self, worker: &Worker) -> bool {
        self.time_request.is_some() && worker.leaves_at.is_some()
    }

    pub(super) fn eligible(&self, workers: &Workers) -> Vec<WorkerIndex> {
        let among = |names: &[String]| -> Vec<WorkerIndex> {
            let fits =
                |worker: &Worker| worker.retiring.is_none() && self.suits(worker) && self.has_time(worker);
            workers.named(names).filter(|(_, worker)| fits(worker)).map(|(index, _)| index).collect()
        };
        let named = among(&self.workers);
        if named.is_empty() && self.allow_other_workers { among(&[]) } else { named }
    }
}

/// Each dispatch looks at every class, so similar requests must share one. This leaves a few hundred, and
/// keeps the times that people type as they are.
fn round_up(time: Duration) -> Duration {
    let seconds = time.as_secs().saturating_add((time.subsec_nanos() > 0).into());
    let step = match seconds {
        0..=60 => 1,
        61..=600 => 10,
        601..=3600 => 60,
        3601..=43_200 => 300,
        _ => 1800,
    };
    Duration::from_secs(seconds.div_ceil(step).saturating_mul(step))
}

type Entry = (Precedence, TaskIndex);

pub(super) struct Class {
    pub needs: Needs,
    /// The tasks in the state `Queued`. Entries of others stay until they surface.
    pub queued: usize,
    /// Most tasks arrive in order, and skip the heap.
    in_order: Line<Entry>,
    out_of_order: BinaryHeap<Reverse<Entry>>,
    /// Sorted, as of `epoch`.
    eligible: Vec<WorkerIndex>,
    /// Whether that is every worker.
    fits_all: bool,
    epoch: Option<u64>,
    index: ClassIndex,
    digest: Digest,
    tasks: u64,
}

impl Class {
    pub(super) fn refresh(&mut self, workers: &Workers) {
        if self.epoch.replace(workers.epoch) != Some(workers.epoch) {
            self.eligible = self.needs.eligible(workers);
            self.fits_all = self.eligible.len() == workers.len();
        }
    }

    /// The workers that could ever run these tasks, as of the last [`Self::refresh`].
    pub(super) fn eligible(&self) -> &[WorkerIndex] {
        &self.eligible
    }

    /// Whether the worker could take one now, if it had room.
    pub(super) fn admits(&self, index: WorkerIndex, worker: &Worker) -> bool {
        worker.takes_work()
            && (self.fits_all || self.eligible.binary_search(&index).is_ok())
            && self.needs.booking.as_ref().is_none_or(|booking| worker.can_book(booking))
            && (!self.needs.is_pressed(worker) || worker.has_free_slot())
    }

    /// The queued task that goes first.
    pub(super) fn head(&mut self, tasks: &Tasks) -> Option<Entry> {
        while self.in_order.pop_front_if(|entry| !is_live(entry, self.index, tasks)).is_some() {}
        while self.out_of_order.peek().is_some_and(|entry| !is_live(&entry.0, self.index, tasks)) {
            self.out_of_order.pop();
        }
        self.in_order.front().into_iter().chain(self.out_of_order.peek().map(|entry| &entry.0)).min().copied()
    }

    /// Drops the entries of tasks that are no longer queued.
    pub(super) fn tidy(&mut self, tasks: &Tasks) {
        let mut live: Vec<_> = self.entries(tasks).collect();
        live.sort_unstable();
        live.dedup();
        (self.in_order, self.out_of_order) = Default::default();
        live.into_iter().for_each(|entry| self.in_order.push_back(entry));
    }

    /// How many queued tasks go before that precedence. In a queue of over `most`, the error is an estimate.
    pub(super) fn few_ahead(
        &self,
        precedence: Precedence,
        tasks: &Tasks,
        most: usize,
    ) -> Result<usize, usize> {
        let entries = self.in_order.len() + self.out_of_order.len();
        if entries <= 2 * most {
            let ahead = self.entries(tasks).filter(|(other, _)| *other < precedence);
            return Ok(ahead.collect::<rustc_hash::FxHashSet<_>>().len());
        }
        let step = self.out_of_order.len() / most + 1;
        let sampled =
            self.out_of_order.as_slice().iter().step_by(step).filter(|entry| entry.0.0 < precedence).count();
        let ahead = self.in_order.partition_point(|(other, _)| *other < precedence) + sampled * step;
        Err((ahead * self.queued / entries).min(self.queued - 1))
    }

    /// The queued tasks, in no order. One that was queued again may come twice.
    pub(super) fn entries<'a>(&'a self, tasks: &'a Tasks) -> impl Iterator<Item = Entry> + 'a {
        let all = self.in_order.iter().chain(self.out_of_order.iter().map(|entry| &entry.0));
        all.filter(|entry| is_live(entry, self.index, tasks)).copied()
    }
}

fn is_live(&(precedence, task): &Entry, class: ClassIndex, tasks: &Tasks) -> bool {
    tasks.get(task).is_some_and(|task| {
        matches!(task.state, State::Queued) && task.class == class && task.precedence() == precedence
    })
}

#[derive(Default)]
pub(super) struct Classes {
    slab: Slab<Class>,
    by_digest: FxHashMap<Digest, ClassIndex>,
    /// Those with queued tasks.
    pub waiting: IndexSet<ClassIndex, FxBuildHasher>,
    /// The class of the last task with default options, by its function. It is nearly always next.
    last_plain: Option<(Digest, ClassIndex)>,
    /// One class is kept when its last task goes, since tasks often come one at a time.
    spare: Option<ClassIndex>,
}

impl Classes {
    pub(super) fn in_use(&self) -> usize {
        self.slab.iter().filter(|(_, class)| class.tasks > 0).count()
    }

    /// The class of a new task.
    pub(super) fn join(&mut self, function: &Function, options: Option<&Options>) -> ClassIndex {
        let plain = options.is_none_or(|options| {
            options.workers.is_empty()
                && options.gang.is_none()
                && options.booking == Booking::default()
                && options.time_request.is_none()
        });
        let index = match self.last_plain {
            Some((digest, index)) if plain && digest == function.digest => index,
            _ => self.intern(Needs::of(function, options)),
        };
        if plain {
            self.last_plain = Some((function.digest, index));
        }
        self[index].tasks += 1;
        index
    }

    pub(super) fn leave(&mut self, index: ClassIndex) {
        self[index].tasks -= 1;
        if self[index].tasks == 0
            && let Some(old) = self.spare.replace(index).filter(|&old| old != index && self[old].tasks == 0)
        {
            self.by_digest.remove(&self.slab.remove(old.0 as usize).digest);
            self.last_plain = None;
        }
    }

    /// Adds a task that has just become `Queued`.
    pub(super) fn push(&mut self, index: ClassIndex, entry: Entry, tasks: &Tasks) {
        let class = &mut self.slab[index.0 as usize];
        if class.in_order.len() + class.out_of_order.len() > 2 * class.queued + 1024 {
            class.tidy(tasks);
        }
        if class.in_order.back().is_none_or(|last| *last < entry) {
            class.in_order.push_back(entry);
        } else {
            class.out_of_order.push(Reverse(entry));
        }
        class.queued += 1;
        if class.queued == 1 {
            self.waiting.insert(index);
        }
    }

    /// Notes that a task is no longer `Queued`.
    pub(super) fn left_queue(&mut self, index: ClassIndex) {
        let class = &mut self[index];
        class.queued -= 1;
        if class.queued == 0 {
            class.in_order.clear();
            class.out_of_order.clear();
            class.out_of_order.shrink_to(4096);
            self.waiting.swap_remove(&index);
        }
    }

    fn intern(&mut self, needs: Needs) -> ClassIndex {
        let digest = Digest::of(&rmp_serde::to_vec(&needs).expect("needs are plain data"));
        *self.by_digest.entry(digest).or_insert_with(|| {
            let (in_order, out_of_order, eligible, fits_all, epoch, queued, tasks) = Default::default();
            let index = ClassIndex(self.slab.vacant_key() as u32);
            self.slab.insert(Class {
                needs,
                queued,
                in_order,
                out_of_order,
                eligible,
                fits_all,
                epoch,
                index,
                digest,
                tasks,
            });
            index
        })
    }
}

impl Index<ClassIndex> for Classes {
    type Output = Class;

    fn index(&self, index: ClassIndex) -> &Class {
        &self.slab[index.0 as usize]
    }
}

impl IndexMut<ClassIndex> for Classes {
    fn index_mut(&mut self, index: ClassIndex) -> &mut Class {
        &mut self.slab[index.0 as usize]
    }
}
