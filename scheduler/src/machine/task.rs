//! A task, its states, and the tables that find it.

use std::{
    ops::{Index, IndexMut},
    sync::Arc,
};

use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;
use whimbrel_protocol::{
    Blob, ClientNumber, Digest, HoldId, Key, KeySpec, TaskId,
    message::{Failure, Options, Precedence, ResultInfo, TaskStatus},
};

use super::{
    Machine, arena::Arena, functions::FunctionIndex, id_map::IdMap, key_map::KeyMap, load::WorkerIndex,
    queue::ClassIndex,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct TaskIndex(pub u32);

/// One end of an edge. `back` is the position of the other end in that task's list, so that an edge
/// is removed in constant time however many consumers an input has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Edge {
    pub task: TaskIndex,
    pub back: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Hold {
    pub id: HoldId,
    pub watched: bool,
    /// If the task awaits scattered data, this hold's client may be bringing it.
    pub brings: bool,
}

#[derive(Debug)]
pub(super) enum State {
    /// Nothing needs its result.
    Released,
    /// Scattered, and not yet on a worker.
    AwaitingData,
    /// `missing` counts the edges to inputs that are not done.
    Waiting {
        missing: u32,
    },
    Queued,
    Assigned {
        worker: WorkerIndex,
    },
    Done(Stored),
    Failed(Arc<Failure>),
}

#[derive(Debug)]
pub(super) struct Stored {
    /// Never empty. Clients are told of the first.
    pub replicas: SmallVec<[WorkerIndex; 4]>,
    pub size_bytes: u64,
    /// Its place among the inline values.
    pub inline: Option<u32>,
    pub resident: bool,
    pub copy_failures: u8,
}

impl State {
    /// Whether the task is on its way to run, and so needs its inputs.
    pub(super) fn is_active(&self) -> bool {
        matches!(self, Self::Waiting { .. } | Self::Queued | Self::Assigned { .. })
    }

    pub(super) fn status(&self) -> TaskStatus {
        match self {
            Self::Released => TaskStatus::Released,
            Self::AwaitingData | Self::Waiting { .. } => TaskStatus::Waiting,
            Self::Queued => TaskStatus::Queued,
            Self::Assigned { .. } => TaskStatus::Processing,
            Self::Done(_) => TaskStatus::Memory,
            Self::Failed(_) => TaskStatus::Erred,
        }
    }
}

pub(super) struct Task {
    pub id: TaskId,
    pub key: KeySpec,
    pub function: FunctionIndex,
    pub class: ClassIndex,
    /// `None` for the defaults.
    pub options: Option<Arc<Options>>,
    pub arguments: Blob,
    pub inputs: SmallVec<[Edge; 2]>,
    pub consumers: SmallVec<[Edge; 2]>,
    pub holds: SmallVec<[Hold; 1]>,
    pub state: State,
    /// Its place in line. Inputs always come earlier, and so do its client's earlier tasks.
    pub order: u64,
    /// The edges from active consumers.
    pub needed_by: u32,
    pub retries_used: u32,
    /// The crashes that it was charged with.
    pub crashes: u32,
    /// The workers that were lost while they had it.
    pub losses: u8,
    /// How far it stands from a root. Deeper tasks go first, which frees memory soonest.
    pub depth: u8,
    /// It may have caused a crash, and runs alone.
    pub suspect: bool,
    /// It runs to its end even if nobody holds it.
    pub kept: bool,
    /// It was kept and has ended. Until the journal says so, its result is the only proof of that.
    pub lingering: bool,
    /// Its key finds it. A cancelled task gives up its key to whatever is submitted next.
    pub keyed: bool,
    /// Its scattered value has arrived, but the journal does not say so yet.
    pub unannounced: bool,
}

const _: () = assert!(size_of::<Task>() <= 240);

impl Task {
    pub(super) fn is_actor(&self) -> bool {
        self.options.as_ref().is_some_and(|options| options.actor)
    }

    pub(super) fn is_needed(&self) -> bool {
        !self.holds.is_empty()
            || self.needed_by > 0
            || self.kept
            || (self.lingering && self.stored().is_some())
    }

    pub(super) fn stored(&self) -> Option<&Stored> {
        if let State::Done(stored) = &self.state { Some(stored) } else { None }
    }

    pub(super) fn precedence(&self) -> Precedence {
        let priority = self.options.as_ref().map_or(0, |options| options.priority);
        Precedence(i32::MAX.abs_diff(priority), u64::from(u8::MAX - self.depth) << 56 | self.order)
    }
}

#[derive(Default)]
pub(super) struct Tasks {
    arena: Arena<Task>,
    by_id: IdMap,
    /// Tasks with a unique key are not here: their digest holds their id.
    pub by_key: KeyMap,
    pub last_order: u64,
    /// How far the line has moved: the order of the latest root that was drawn from a queue. It never goes back.
    pub front: u64,
    /// About what the tasks that each client created take.
    bytes_by_client: FxHashMap<ClientNumber, u64>,
    /// The size of all arguments.
    pub argument_bytes: u64,
    inline: Slab<Blob>,
    inline_bytes: usize,
}

impl Tasks {
    pub(super) fn len(&self) -> usize {
        self.arena.len()
    }

    /// Every index is below this.
    pub(super) fn places(&self) -> u32 {
        self.arena.places()
    }

    pub(super) fn get(&self, index: TaskIndex) -> Option<&Task> {
        self.arena.get(index.0)
    }

    pub(super) fn find(&self, id: TaskId) -> Option<TaskIndex> {
        self.by_id.get(id.0)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (TaskIndex, &Task)> {
        self.arena.iter().map(|(index, task)| (TaskIndex(index), task))
    }

    pub(super) fn inputs(&self, task: TaskIndex) -> impl Iterator<Item = &Task> {
        self[task].inputs.iter().map(|edge| &self[edge.task])
    }

    pub(super) fn insert(&mut self, task: Task, inputs: &[TaskIndex]) -> TaskIndex {
        let id = task.id;
        self.weigh(id, weight(&task, inputs.len()), task.arguments.len(), u64::wrapping_add);
        let index = TaskIndex(self.arena.insert(task));
        self.by_id.insert(id.0, index);
        for (position, &input) in (0..).zip(inputs) {
            let back = self[input].consumers.len() as u32;
            self[input].consumers.push(Edge { task: index, back: position });
            self[index].inputs.push(Edge { task: input, back });
        }
        index
    }

    /// Leaves a task that is not under way with no inputs and no arguments.
    pub(super) fn cut_inputs(&mut self, index: TaskIndex) {
        self.leave_inputs(index);
        let task = &mut self[index];
        let (id, before) = (task.id, weight(task, task.inputs.len()));
        let (_, arguments) = (std::mem::take(&mut task.inputs), std::mem::take(&mut task.arguments));
        self.weigh(id, before - weight(&self[index], 0), arguments.len(), u64::wrapping_sub);
    }

    fn weigh(&mut self, task: TaskId, bytes: u64, argument_bytes: usize, apply: impl Fn(u64, u64) -> u64) {
        self.argument_bytes = apply(self.argument_bytes, argument_bytes as u64);
        let client = HoldId(task.0).client();
        let total = self.bytes_by_client.entry(client).or_default();
        *total = apply(*total, bytes);
        if *total == 0 {
            self.bytes_by_client.remove(&client);
        }
    }

    pub(super) fn bytes_of(&self, client: ClientNumber) -> u64 {
        self.bytes_by_client.get(&client).copied().unwrap_or(0)
    }

    /// Gives back some of the memory that is no longer in use.
    pub(super) fn shrink(&mut self) {
        self.arena.shrink();
    }

    fn leave_inputs(&mut self, index: TaskIndex) {
        for position in 0..self[index].inputs.len() {
            let Edge { task: input, back } = self[index].inputs[position];
            self[input].consumers.swap_remove(back as usize);
            if let Some(&moved) = self[input].consumers.get(back as usize) {
                self[moved.task].inputs[moved.back as usize].back = back;
            }
        }
    }

    /// Removes a task that has no consumers.
    pub(super) fn remove(&mut self, index: TaskIndex) -> Task {
        self.leave_inputs(index);
        let task = self.arena.remove(index.0).expect("the task exists");
        self.by_id.remove(task.id.0);
        self.weigh(task.id, weight(&task, task.inputs.len()), task.arguments.len(), u64::wrapping_sub);
        task
    }

    /// Keeps a small value, if the budget has room for it.
    pub(super) fn keep_inline(&mut self, value: &Blob, budget_bytes: usize) -> Option<u32> {
        (self.inline_bytes + inline_cost(value) <= budget_bytes).then(|| {
            self.inline_bytes += inline_cost(value);
            self.inline.insert(value.clone()) as u32
        })
    }

    pub(super) fn drop_inline(&mut self, place: u32) {
        self.inline_bytes -= inline_cost(&self.inline.remove(place as usize));
    }

    pub(super) fn inline_count(&self) -> usize {
        self.inline.len()
    }

    pub(super) fn inline(&self, stored: &Stored) -> Option<Blob> {
        stored.inline.map(|place| self.inline[place as usize].clone())
    }

    pub(super) fn result_info(&self, stored: &Stored) -> ResultInfo {
        ResultInfo { size_bytes: stored.size_bytes, resident: stored.resident, inline: self.inline(stored) }
    }
}

/// About what a task takes, with its entries in all tables.
fn weight(task: &Task, inputs: usize) -> u64 {
    (350 + task.arguments.len() + 2 * inputs * size_of::<Edge>()) as u64
}

fn inline_cost(value: &Blob) -> usize {
    value.len() + size_of::<Blob>()
}

impl Index<TaskIndex> for Tasks {
    type Output = Task;

    fn index(&self, index: TaskIndex) -> &Task {
        self.arena.get(index.0).expect("the task exists")
    }
}

impl IndexMut<TaskIndex> for Tasks {
    fn index_mut(&mut self, index: TaskIndex) -> &mut Task {
        self.arena.get_mut(index.0).expect("the task exists")
    }
}

impl Machine {
    pub(super) fn key_of(&self, task: TaskIndex) -> Key {
        let task = &self.tasks[task];
        task.key.key(&self.functions[task.function].function.name, self.cluster, task.id)
    }

    pub(super) fn digest_of(&self, task: TaskIndex) -> Digest {
        let task = &self.tasks[task];
        task.key.digest(&self.functions[task.function].function.name, self.cluster, task.id)
    }

    pub(super) fn find_by_digest(&self, digest: Digest) -> Option<TaskIndex> {
        self.tasks.by_key.get(digest).or_else(|| {
            let task = self.tasks.find(TaskId(digest.1))?;
            (self.tasks[task].keyed && self.digest_of(task) == digest).then_some(task)
        })
    }

    /// Makes the task's key stop finding it.
    pub(super) fn unkey(&mut self, task: TaskIndex) {
        if std::mem::take(&mut self.tasks[task].keyed) && self.tasks[task].key != KeySpec::Unique {
            let digest = self.digest_of(task);
            self.tasks.by_key.remove(digest);
        }
    }
}
