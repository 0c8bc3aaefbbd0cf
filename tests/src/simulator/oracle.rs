//! What each task should give, worked out with no help from the machines, and which failures the
//! faults so far can excuse.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Index, IndexMut},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use whimbrel_protocol::{
    TaskId,
    message::{Failure, FailureKind, GPU, Options, Runtime},
};

use super::{Check, executors::Value, gangs::Attempts, scheduler::ALLOWED_FAILURES, workers::RESOURCE};

/// A computation. Several tasks may stand for one, when its key is submitted anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Behaviour {
    Returns,
    Raises,
    /// Raises the first time, and has a retry.
    Stumbles,
    Crashes,
    /// Outlasts its time limit.
    Overruns,
}

pub(super) struct Node {
    pub runtime: Runtime,
    pub pure: bool,
    pub inputs: Vec<NodeId>,
    pub options: Arc<Options>,
    pub duration: Duration,
    pub behaviour: Behaviour,
    pub cancelled: bool,
    pub kept: bool,
    /// It was released or retried, so running again is no fault.
    pub let_go: bool,
    pub value: Value,
    /// Its gang, and its number there.
    pub rank: Option<(NodeId, u32)>,
}

#[derive(Default)]
pub(super) struct Oracle {
    pub nodes: Vec<Node>,
    /// Whether results may have been lost by accident.
    pub lossy: bool,
    /// Whether a worker may have had nobody to hand its results to.
    pub retired: bool,
    pub refusing: bool,
    /// Whether some worker has had no room for results.
    pub out_of_room: bool,
    /// How often an executor has passed its memory limit.
    pub outgrown: u32,
    pub restarted: bool,
    pub rebalanced: bool,
    pub attempts: Attempts,
    stumbled: BTreeSet<NodeId>,
    ended: BTreeSet<TaskId>,
    /// How often each task was under way when its executor or worker was lost.
    accidents: BTreeMap<TaskId, u32>,
}

fn mix(node: NodeId, inputs: &[u64]) -> u64 {
    inputs
        .iter()
        .fold(Rng::with_seed(node.0 as u64).u64(..), |sum, input| Rng::with_seed(sum ^ input).u64(..))
}

impl Oracle {
    /// Makes up a computation on `inputs`. `unruly` allows it to crash or overrun.
    pub(super) fn invent(&mut self, rng: &mut Rng, inputs: Vec<NodeId>, unruly: bool) -> NodeId {
        let runtime = match rng.u8(..12) {
            0 if inputs.is_empty() => Runtime::Scattered,
            1 if inputs.is_empty() => Runtime::Constant,
            0..=3 => Runtime::Native,
            _ => Runtime::Python,
        };
        let behaviour = match (runtime, rng.u8(..50)) {
            (Runtime::Scattered | Runtime::Constant, _) => Behaviour::Returns,
            (_, 0) => Behaviour::Raises,
            (_, 1..=3) => Behaviour::Stumbles,
            (Runtime::Python, 4) if unruly => Behaviour::Crashes,
            (Runtime::Python, 5) if unruly => Behaviour::Overruns,
            _ => Behaviour::Returns,
        };
        let mut options =
            Options { retries: (behaviour == Behaviour::Stumbles).into(), ..Options::default() };
        match rng.u8(..16) {
            _ if matches!(runtime, Runtime::Scattered | Runtime::Constant) => {}
            0 => options.priority = rng.i32(-2..=2),
            1 => options.workers = vec![format!("host-{}", rng.u8(..2))],
            2 => options.booking.resources = vec![(RESOURCE.into(), 1.0)],
            3 => options.booking.slots = 2,
            4..=5 => options.booking.resources = vec![(GPU.into(), [0.5, 1.0, 1.0, 2.0][rng.usize(..4)])],
            _ => {}
        }
        let mut duration =
            Duration::from_micros(if rng.u8(..10) == 0 { rng.u64(..400_000) } else { rng.u64(..300) });
        if behaviour == Behaviour::Overruns {
            (options.time_limit, duration) = (Some(Duration::from_millis(100)), Duration::from_secs(1000));
        }
        let id = NodeId(self.nodes.len());
        let value = Value {
            number: mix(id, &inputs.iter().map(|&input| self[input].value.number).collect::<Vec<_>>()),
            size_bytes: [8, 8, 100_000, 50_000_000][rng.usize(..4)],
            resident: runtime == Runtime::Python
                && rng.u8(..if options.booking.resources.is_empty() { 12 } else { 2 }) == 0,
        };
        let (pure, options) = (rng.bool(), options.into());
        self.nodes.push(Node {
            runtime,
            pure,
            inputs,
            options,
            duration,
            behaviour,
            cancelled: false,
            kept: false,
            let_go: false,
            value,
            rank: None,
        });
        id
    }

    /// What a job gives from the inputs that it really got.
    pub(super) fn run(&self, node: NodeId, inputs: &[u64]) -> Value {
        Value { number: mix(node, inputs), ..self[node].value }
    }

    /// How this attempt ends. It is a fault for a task to end twice with no cause.
    pub(super) fn behaviour(&mut self, node: NodeId, task: TaskId) -> Result<Behaviour, String> {
        let held = &self.nodes[self[node].rank.map_or(node, |(gang, _)| gang).0];
        let let_go = self[node].let_go || held.let_go || held.cancelled;
        // A restarted scheduler cannot vouch for a rank's result that has moved, or that is on a worker
        // which a full journal never recorded.
        let unproven = self[node].rank.is_some() && (self.rebalanced || self.refusing);
        match self.nodes[node.0].behaviour {
            Behaviour::Stumbles if self.stumbled.insert(node) => Ok(Behaviour::Raises),
            Behaviour::Crashes => Ok(Behaviour::Crashes),
            _ if !self.ended.insert(task) && !self.lossy && !self.retired && !let_go && !unproven => {
                Err(format!("task {} ran again, though nothing was lost", task.0))
            }
            behaviour => Ok(behaviour),
        }
    }

    pub(super) fn executor_lost(&mut self, running: impl Iterator<Item = TaskId>) {
        self.lossy = true;
        running.for_each(|task| *self.accidents.entry(task).or_default() += 1);
    }

    pub(super) fn worker_lost(&mut self, attempts: impl Iterator<Item = TaskId>) {
        attempts.for_each(|task| *self.accidents.entry(task).or_default() += 1);
    }

    fn lineage(&self, node: NodeId) -> impl Iterator<Item = &Node> {
        let (mut seen, mut next) = (BTreeSet::from([node]), vec![node]);
        while let Some(node) = next.pop() {
            next.extend(self[node].inputs.iter().filter(|input| seen.insert(**input)));
        }
        seen.into_iter().map(|node| &self[node])
    }

    pub(super) fn check_value(&self, node: NodeId, number: u64) -> Check {
        if number == self[node].value.number { Ok(()) } else { Err(format!("{node:?} has a wrong value")) }
    }

    pub(super) fn check_failure(&self, node: NodeId, failure: &Failure, workers_dropped: bool) -> Check {
        let any = |test: &dyn Fn(&Node) -> bool| self.lineage(node).any(test);
        let excused = match failure.kind {
            _ if failure.rank.is_some() => any(&|node| self.excuses_rank(node, failure, workers_dropped)),
            // A full disk can use up the retry that a stumble needs.
            FailureKind::Raised => any(&|node| {
                node.behaviour == Behaviour::Raises
                    || (node.behaviour == Behaviour::Stumbles && self.out_of_room)
            }),
            FailureKind::TimeLimit => any(&|node| node.behaviour == Behaviour::Overruns),
            FailureKind::Crashed if failure.message.contains("the worker at") => workers_dropped,
            FailureKind::Crashed => self.accidents.values().any(|count| *count > ALLOWED_FAILURES),
            FailureKind::Cancelled => self.restarted || any(&|node| node.cancelled),
            FailureKind::DataLost => any(&|node| {
                node.runtime == Runtime::Scattered
                    && (workers_dropped || self.retired || self.restarted || self.out_of_room || node.let_go)
            }),
            FailureKind::Refused => self.refusing,
            FailureKind::DiskFull => self.out_of_room,
            FailureKind::Memory if failure.message.contains("cannot start") => self.outgrown >= 3,
            FailureKind::Memory => self.accidents.values().any(|count| *count > ALLOWED_FAILURES),
            _ => false,
        };
        if excused { Ok(()) } else { Err(format!("{node:?} failed with no excuse: {failure:?}")) }
    }
}

impl Index<NodeId> for Oracle {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.nodes[node.0]
    }
}

impl IndexMut<NodeId> for Oracle {
    fn index_mut(&mut self, node: NodeId) -> &mut Node {
        &mut self.nodes[node.0]
    }
}
