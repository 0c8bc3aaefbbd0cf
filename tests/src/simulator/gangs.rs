//! Gangs: what clients submit, how ranks wait for one another, and the promises that they are held to.
//!
//! No rank ends before all of its attempt have started, so an attempt that the scheduler leaves
//! half started never ends. A rank's value is marked with its attempt, so a list that mixes two shows.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use whimbrel_protocol::{
    HoldId,
    message::{
        Booking, Failure, FailureKind, GPU, GangShape, GangToken, Op, Options, Rank, Runtime, ToWorker,
    },
};
use whimbrel_scheduler::machine::Instruction;

use super::{
    Check, World,
    executors::{Value, number_in},
    oracle::{Behaviour, Node, NodeId, Oracle},
    workers::RESOURCE,
};

pub(super) const ECHO: &str = "a peer has ended";

/// What the ranks of one attempt know of each other.
#[derive(Default)]
pub(super) struct Attempts(BTreeMap<GangToken, Attempt>);

#[derive(Default)]
struct Attempt {
    started: BTreeSet<u32>,
    /// Some rank has ended with no result.
    broken: bool,
}

/// What a rank does when its own work is done.
pub(super) enum Meeting {
    GoesOn,
    Waits,
    Echoes,
}

impl Attempts {
    pub(super) fn start(&mut self, rank: &Rank) {
        self.0.entry(rank.token).or_default().started.insert(rank.rank);
    }

    pub(super) fn abandon(&mut self, rank: &Rank) {
        self.0.entry(rank.token).or_default().broken = true;
    }

    /// The ranks of half of all attempts notice that a peer has ended.
    pub(super) fn meet(&self, rank: &Rank) -> Meeting {
        match &self.0[&rank.token] {
            Attempt { broken: true, .. } if rank.token.0.0.is_multiple_of(2) => Meeting::Echoes,
            Attempt { started, .. } if started.len() < rank.size as usize => Meeting::Waits,
            _ => Meeting::GoesOn,
        }
    }
}

pub(super) fn marked(value: Value, rank: Option<&Rank>) -> Value {
    Value { number: value.number ^ rank.map_or(0, |rank| rank.token.0.1), ..value }
}

impl Oracle {
    /// Makes up a rank for each list of inputs, and then their gang. One of them may misbehave. The
    /// first two machines together always have room for it.
    fn invent_gang(&mut self, rng: &mut Rng, ranks: Vec<Vec<NodeId>>, unruly: bool) -> NodeId {
        let runtime = if rng.u8(..3) == 0 { Runtime::Native } else { Runtime::Python };
        let misdeed = match (runtime, rng.u8(..12)) {
            (_, 0) => Behaviour::Raises,
            (_, 1..=2) => Behaviour::Stumbles,
            (Runtime::Python, 3) if unruly => Behaviour::Crashes,
            (Runtime::Python, 4) if unruly => Behaviour::Overruns,
            _ => Behaviour::Returns,
        };
        let resources = match rng.u8(..4) {
            0 => vec![(GPU.into(), 1.0)],
            1 if ranks.len() <= 2 => vec![(RESOURCE.into(), 1.0)],
            _ => Vec::new(),
        };
        let gang = Some(Arc::new(GangShape { spread: rng.bool(), ..GangShape::default() }));
        let listing = Options { gang, priority: rng.i32(-1..=1), ..Options::default() };
        let options = Arc::new(Options {
            booking: Booking { resources, ..Booking::default() },
            retries: (misdeed == Behaviour::Stumbles).into(),
            time_limit: (misdeed == Behaviour::Overruns).then_some(Duration::from_millis(100)),
            ..listing.clone()
        });
        let (first, size, culprit) = (self.nodes.len(), ranks.len(), rng.usize(..ranks.len()));
        for (rank, inputs) in ranks.into_iter().enumerate() {
            let node = self.invent(rng, inputs, false);
            let behaviour = if rank == culprit { misdeed } else { Behaviour::Returns };
            let node = &mut self[node];
            (node.runtime, node.behaviour, node.options) = (runtime, behaviour, options.clone());
            (node.pure, node.value.resident, node.let_go) = (false, false, misdeed != Behaviour::Returns);
            node.rank = Some((NodeId(first + size), rank as u32));
            if behaviour == Behaviour::Overruns {
                node.duration = Duration::from_secs(1000);
            }
        }
        let gang = self.invent(rng, (first..first + size).map(NodeId).collect(), false);
        let node = &mut self[gang];
        node.options = Arc::new(Options { booking: Booking { slots: 0, ..Booking::default() }, ..listing });
        (node.runtime, node.behaviour, node.pure, node.value.resident) =
            (Runtime::List, Behaviour::Returns, false, false);
        gang
    }

    /// The value of a gang, from those of its ranks.
    pub(super) fn list(&self, gang: NodeId, numbers: &[u64]) -> Result<Value, String> {
        let ranks = self[gang].inputs.iter().zip(numbers);
        let marks: BTreeSet<_> = ranks.map(|(rank, number)| self[*rank].value.number ^ number).collect();
        let is_a_mark = |mark: &u64| self.attempts.0.keys().any(|token| token.0.1 == *mark);
        if marks.len() == 1 && marks.iter().all(is_a_mark) {
            Ok(self[gang].value)
        } else {
            Err(format!("{gang:?} lists wrong results, or those of several attempts"))
        }
    }

    /// Whether this rank of some gang in the lineage may be the first cause of such a failure.
    pub(super) fn excuses_rank(&self, node: &Node, failure: &Failure, workers_dropped: bool) -> bool {
        node.rank.map(|(_, rank)| rank) == failure.rank
            && match failure.kind {
                // The true cause can be late only on a worker that is frozen or cut off.
                FailureKind::Raised if failure.message.ends_with(ECHO) => workers_dropped,
                // An accident can use up the retry that a stumble needs.
                FailureKind::Raised => {
                    node.behaviour == Behaviour::Raises
                        || (node.behaviour == Behaviour::Stumbles && self.lossy)
                }
                FailureKind::TimeLimit => node.options.time_limit.is_some(),
                FailureKind::Crashed if failure.message.contains("the worker at") => workers_dropped,
                FailureKind::Crashed => node.behaviour == Behaviour::Crashes || self.lossy,
                FailureKind::DiskFull => self.out_of_room,
                FailureKind::Memory => self.outgrown > 0,
                _ => false,
            }
    }
}

impl World {
    /// The rows of the ranks, that of their gang, and the release of the ranks.
    pub(super) fn invent_gang(&mut self, client: usize) -> Option<Vec<Op>> {
        let shared = self.pick_hold(client).filter(|_| self.rng.u8(..3) == 0);
        let mut inputs: Vec<(Vec<HoldId>, Vec<NodeId>)> = Vec::new();
        for _ in 0..self.rng.usize(1..=3) {
            let own = self.pick_hold(client).filter(|_| self.rng.u8(..3) == 0);
            inputs.push(shared.into_iter().chain(own).unzip());
        }
        let (holds, nodes): (Vec<_>, _) = inputs.into_iter().unzip();
        let gang = self.oracle.invent_gang(&mut self.rng, nodes, self.faults.unruly_tasks);
        let (mut ops, mut ranks) = (Vec::new(), Vec::new());
        for (rank, inputs) in self.oracle[gang].inputs.clone().into_iter().zip(holds) {
            let (hold, op) = self.submission(client, rank, inputs)?;
            ranks.push(hold);
            ops.push(op);
        }
        ops.extend([self.submission(client, gang, ranks.clone())?.1, Op::Release(ranks)]);
        Some(ops)
    }

    /// All ranks of an attempt are assigned in one flush, and only once those of the last have ended.
    pub(super) fn check_gangs_start_whole(&mut self, instructions: &[Instruction]) -> Check {
        let mut assigned = BTreeMap::<GangToken, (u32, Vec<u32>)>::new();
        for instruction in instructions {
            let Instruction::ToWorker(_, messages) = instruction else { continue };
            for message in messages {
                let ToWorker::Assign(assignment) = message else { continue };
                let node = &self.oracle[NodeId(number_in(&assignment.arguments)? as usize)];
                if node.rank.map(|(_, rank)| rank) != assignment.rank.as_ref().map(|rank| rank.rank) {
                    return Err(format!("task {} was assigned as the wrong rank", assignment.task.0));
                }
                let Some(rank) = &assignment.rank else { continue };
                assigned.entry(rank.token).or_insert((rank.size, Vec::new())).1.push(rank.rank);
                let mut live = self.workers.iter().filter(|worker| worker.machine.is_some());
                let still_runs =
                    live.any(|worker| worker.executors.tasks().any(|task| task == assignment.task));
                if still_runs && !self.oracle.lossy && !self.oracle.retired {
                    return Err(format!(
                        "rank {} was assigned while its last attempt runs",
                        assignment.task.0
                    ));
                }
            }
        }
        for (token, (size, mut ranks)) in assigned {
            ranks.sort_unstable();
            if !ranks.iter().copied().eq(0..size)
                || self.oracle.attempts.0.insert(token, Attempt::default()).is_some()
            {
                return Err(format!(
                    "of {size} ranks, {ranks:?} were assigned together under the token {token}"
                ));
            }
            self.summary.gangs_started += 1;
        }
        Ok(())
    }
}
