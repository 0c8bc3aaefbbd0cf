//! Gangs: ranks that start together and fail together.
//!
//! Each rank is a task, and the gang itself is one more, which lists their results. So holds, inputs,
//! lineage and the journal treat a gang as they do any graph. What is particular is kept here: ranks
//! are assigned only all at once, and the ranks that run or have results are all of one attempt.

mod amounts;
mod attempts;
mod describe;
mod gather;
mod rejoin;
mod seating;
mod validate;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rustc_hash::{FxHashMap, FxHashSet};
use whimbrel_protocol::{
    ClusterId, Digest,
    message::{GangShape, GangToken, MAX_GANG_SIZE, Options, Runtime},
};

use self::attempts::Muster;
pub use self::describe::{GangInfo, GangStatus};
pub(super) use self::{amounts::Amounts, gather::Reservation};
use super::{
    Machine,
    load::{Worker, WorkerIndex},
    task::{State, Task, TaskIndex},
};

/// Who goes first, between a gang and anything else: by priority, then by order of submission.
/// Depth has no part in it, since deeper tasks could keep coming for ever.
type Turn = (u32, u64);

struct Gang {
    ranks: Vec<TaskIndex>,
    /// Those of each rank.
    options: Arc<Options>,
    shape: Arc<GangShape>,
    turn: Turn,
    attempt: Option<GangToken>,
    attempts: u32,
    retries_used: u32,
    /// The attempts that were lost with a worker.
    losses: u32,
    /// It has asked workers for the later tasks that they were given ahead.
    has_recalled: bool,
}

pub(super) struct Gangs {
    /// By the task that lists the results.
    all: BTreeMap<TaskIndex, Gang>,
    /// The gang of each rank. A rank is submitted before its gang, and waits for it.
    of_rank: FxHashMap<TaskIndex, TaskIndex>,
    /// Those whose ranks are all ready to start.
    waiting: BTreeSet<(Turn, TaskIndex)>,
    /// Those to look at again.
    touched: BTreeSet<TaskIndex>,
    musters: BTreeMap<GangToken, Muster>,
    /// How many attempts keep each input for a retry. Those that keep any add one to its `needed_by`.
    pins: FxHashMap<TaskIndex, u32>,
    has_reservations: bool,
    last_token: Digest,
}

impl Gangs {
    /// `fresh` is an id that no earlier scheduler had, so that none of its tokens is made again.
    pub(super) fn new(fresh: ClusterId) -> Self {
        let (all, of_rank, waiting, touched, musters, pins, has_reservations) = Default::default();
        let last_token = fresh.0.as_u128().into();
        Self { all, of_rank, waiting, touched, musters, pins, has_reservations, last_token }
    }

    /// The gang that this task is, or is a rank of.
    fn find(&self, task: TaskIndex) -> Option<TaskIndex> {
        self.of_rank.get(&task).copied().or_else(|| self.all.contains_key(&task).then_some(task))
    }

    /// Notes that a gang or a rank has changed its state.
    pub(super) fn touch(&mut self, task: TaskIndex) {
        self.touched.extend(self.find(task));
    }

    /// None, for a task that is no gang.
    pub(super) fn ranks_of(&self, task: TaskIndex) -> &[TaskIndex] {
        self.all.get(&task).map_or(&[], |gang| &gang.ranks)
    }

    pub(super) fn is_pinned(&self, task: TaskIndex) -> bool {
        self.pins.contains_key(&task)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty() && self.of_rank.is_empty() && self.musters.is_empty() && self.pins.is_empty()
    }
}

impl Task {
    /// Whether it is a gang or a rank.
    pub(super) fn is_of_gang(&self) -> bool {
        self.options.as_ref().is_some_and(|options| options.gang.is_some())
    }

    fn turn(&self) -> Turn {
        (self.precedence().0, self.order)
    }
}

impl Machine {
    fn is_rank(&self, task: TaskIndex) -> bool {
        let task = &self.tasks[task];
        task.is_of_gang()
            && !matches!(self.functions[task.function].function.runtime, Runtime::List | Runtime::Scattered)
    }

    /// Makes a gang of a new task, if that lists ranks that are alike and have no gang yet.
    pub(super) fn form_gang(&mut self, index: TaskIndex) {
        let task = &self.tasks[index];
        let ranks: Vec<_> = task.inputs.iter().map(|edge| edge.task).collect();
        let Some(first) = ranks.first().map(|rank| &self.tasks[*rank]) else { return };
        let Some(options) = first.options.clone() else { return };
        let Some(shape) = options.gang.clone() else { return };
        let is_free_rank = |rank: &TaskIndex| {
            self.is_rank(*rank)
                && self.tasks[*rank].class == first.class
                && self.tasks[*rank].consumers.len() == 1
                && matches!(
                    self.tasks[*rank].state,
                    State::Released | State::Waiting { .. } | State::Queued | State::Failed(_)
                )
        };
        if self.functions[task.function].function.runtime != Runtime::List
            || ranks.len() > MAX_GANG_SIZE as usize
            || !ranks.iter().all(is_free_rank)
        {
            return;
        }
        let turn = first.turn();
        // No client's later tasks may go before it.
        self.tasks.front = self.tasks.front.max(turn.1);
        self.gangs.of_rank.extend(ranks.iter().map(|rank| (*rank, index)));
        let (attempt, attempts, retries_used, losses, has_recalled) = Default::default();
        let gang =
            Gang { ranks, options, shape, turn, attempt, attempts, retries_used, losses, has_recalled };
        self.gangs.all.insert(index, gang);
    }

    /// Called as a task is forgotten. Dropping a future kills nothing, so a sound attempt runs on.
    pub(super) fn dissolve_gang(&mut self, index: TaskIndex) {
        let Some(gang) = self.gangs.all.remove(&index) else { return };
        self.gangs.waiting.remove(&(gang.turn, index));
        self.gangs.touched.remove(&index);
        for rank in &gang.ranks {
            self.gangs.of_rank.remove(rank);
        }
        if let Some(token) = gang.attempt {
            self.orphan_attempt(token);
        }
    }

    /// Acts on what has happened to gangs since the last look.
    pub(super) fn review_gangs(&mut self) {
        let mut again = Vec::new();
        while let Some(index) = self.gangs.touched.pop_first() {
            if !self.review_gang(index) {
                again.push(index);
            }
            self.settle();
        }
        again.into_iter().for_each(|index| self.gangs.touch(index));
    }

    /// Says whether that settles it until something else changes.
    fn review_gang(&mut self, index: TaskIndex) -> bool {
        let Some(gang) = self.gangs.all.get(&index) else { return true };
        let entry = (gang.turn, index);
        self.gangs.waiting.remove(&entry);
        match (&self.tasks[index].state, gang.attempt) {
            (State::Queued, _) => return self.place_list(index),
            // It may have all the results already, though one has been lost since.
            (State::Assigned { .. }, _) => {}
            (_, Some(token)) => return self.review_attempt(index, token),
            (_, None) => {
                if gang.ranks.iter().all(|rank| matches!(self.tasks[*rank].state, State::Queued)) {
                    self.gangs.waiting.insert(entry);
                }
            }
        }
        true
    }

    /// Has the results listed where most of them are. That takes no slot, so it waits for none.
    fn place_list(&mut self, index: TaskIndex) -> bool {
        let holders: FxHashSet<WorkerIndex> =
            self.tasks.inputs(index).filter_map(Task::stored).map(|stored| stored.replicas[0]).collect();
        let is_open = |(_, worker): &(WorkerIndex, &Worker)| {
            worker.takes_work() && !worker.runs.contains_key(&self.tasks[index].id)
        };
        let open = self.workers.iter().filter(is_open).map(|(at, _)| at);
        let best = open.min_by_key(|at| match holders.contains(at) {
            true => self.transfer_us(index, *at),
            false => u64::MAX,
        });
        best.inspect(|worker| self.assign(index, *worker)).is_some()
    }
}
