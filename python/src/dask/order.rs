//! The order in which to submit a graph, so that results are consumed soon after they are made.
//!
//! Going depth first from each output is not enough. With `(u * u).mean()` and `(u * v).mean()` it
//! would make all of `u` before any of `v`. So each task that is placed makes goals of its consumers,
//! and the goal with the least work left before it goes next.

use std::{cmp::Reverse, collections::BinaryHeap};

use smallvec::SmallVec;

/// A result with more consumers than this makes no goals: it says nothing of what belongs together.
const WIDELY_SHARED: usize = 16;

/// Work is counted as if the graph were a tree, which can grow exponentially.
const MAX_WORK: u64 = 1 << 30;

/// A graph with nothing but its edges.
#[derive(Default)]
pub(super) struct Shape {
    pub(super) inputs: Vec<SmallVec<[u32; 4]>>,
    /// Where each node's block lies, which decides among equals.
    pub(super) places: Vec<[u32; 3]>,
    pub(super) outputs: Vec<u32>,
}

/// What the outputs need, with inputs before their consumers, or else the nodes of a cycle.
pub(super) fn post_order(shape: &Shape) -> Result<Vec<u32>, Vec<u32>> {
    #[derive(Clone, Copy)]
    enum Visit {
        Not,
        Open,
        Done,
    }
    let mut visits = vec![Visit::Not; shape.inputs.len()];
    let mut sorted = Vec::with_capacity(visits.len());
    let mut path = vec![(None, shape.outputs.iter())];
    while let Some((node, inputs)) = path.last_mut() {
        let Some(&input) = inputs.next() else {
            if let Some(node) = *node {
                visits[node as usize] = Visit::Done;
                sorted.push(node);
            }
            path.pop();
            continue;
        };
        match visits[input as usize] {
            Visit::Done => {}
            Visit::Open => {
                return Err(path.iter().filter_map(|step| step.0).skip_while(|&n| n != input).collect());
            }
            Visit::Not => {
                visits[input as usize] = Visit::Open;
                path.push((Some(input), shape.inputs[input as usize].iter()));
            }
        }
    }
    Ok(sorted)
}

#[derive(Clone, Default)]
struct Progress {
    consumers: SmallVec<[u32; 4]>,
    work: u64,
    /// The work of the inputs that are not placed yet.
    left: u64,
    /// Its place in plain depth-first order.
    rank: u32,
    /// All inputs before this one are placed.
    next_input: u32,
    is_goal: bool,
    is_placed: bool,
}

/// The least goes first: by work left, then the most recently helped, then by rank. The node is last.
type Goal = (u64, Reverse<usize>, u32, u32);

#[derive(Default)]
struct Goals(BinaryHeap<Reverse<Goal>>);

impl Goals {
    fn add(&mut self, node: u32, progress: &mut Progress, now: usize) {
        progress.is_goal = true;
        // Where work is too great to compare, rank alone keeps inputs ahead of their consumers, and
        // so no path is walked twice.
        let now = if progress.left < MAX_WORK { now } else { 0 };
        self.0.push(Reverse((progress.left.min(MAX_WORK), Reverse(now), progress.rank, node)));
    }
}

/// The shape must have no cycle. It takes time `E log E` in its edges.
pub(super) fn order(shape: &mut Shape) -> Vec<u32> {
    let mut nodes = vec![Progress::default(); shape.inputs.len()];
    for node in post_order(shape).unwrap_or_default() {
        let inputs = &mut shape.inputs[node as usize];
        inputs.sort_by_key(|&input| (Reverse(nodes[input as usize].work), shape.places[input as usize]));
        inputs.iter().for_each(|&input| nodes[input as usize].consumers.push(node));
        let left: u64 = inputs.iter().map(|&input| nodes[input as usize].work).sum();
        (nodes[node as usize].left, nodes[node as usize].work) = (left, (left + 1).min(MAX_WORK));
    }
    let depth_first = post_order(shape).unwrap_or_default();
    for (rank, &node) in (0..).zip(&depth_first) {
        nodes[node as usize].rank = rank;
    }

    let mut placed = Vec::with_capacity(depth_first.len());
    let mut goals = Goals::default();
    let mut outputs = shape.outputs.iter().copied();
    while let Some(goal) = goals.0.pop().map(|Reverse((.., node))| node).or_else(|| outputs.next()) {
        if nodes[goal as usize].is_placed {
            continue;
        }
        let mut node = goal;
        while let Some(input) = first_unplaced(&mut nodes, node, &shape.inputs[node as usize]) {
            if node == goal || !nodes[node as usize].is_goal {
                goals.add(node, &mut nodes[node as usize], placed.len());
            }
            node = input;
        }
        placed.push(node);
        let progress = &mut nodes[node as usize];
        progress.is_placed = true;
        let (work, consumers) = (progress.work, std::mem::take(&mut progress.consumers));
        for &consumer in &consumers {
            let progress = &mut nodes[consumer as usize];
            progress.left -= work;
            if progress.is_goal || consumers.len() <= WIDELY_SHARED {
                goals.add(consumer, progress, placed.len());
            }
        }
    }
    placed
}

fn first_unplaced(nodes: &mut [Progress], node: u32, inputs: &[u32]) -> Option<u32> {
    loop {
        let input = *inputs.get(nodes[node as usize].next_input as usize)?;
        if !nodes[input as usize].is_placed {
            return Some(input);
        }
        nodes[node as usize].next_input += 1;
    }
}
