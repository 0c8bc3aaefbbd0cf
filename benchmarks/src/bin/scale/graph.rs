//! The graphs, as layers of tasks whose inputs are in the two layers before.

use std::ops::Range;

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Shape {
    /// Independent tasks
    Map,
    /// A sum by pairs
    Tree,
    /// A hundred steps, in which each cell takes itself and its two neighbours
    Stencil,
    /// Whimbrel's shuffle between hosts: in each stage a block is joined from pieces that small tasks cut
    Shuffle,
}

const STENCIL_STEPS: u64 = 100;
/// As in the Python package.
const MOST_WAYS: u64 = 16;

pub(crate) struct Graph {
    pub shape: Shape,
    /// The numbers of each layer's tasks.
    pub layers: Vec<Range<u64>>,
    /// How many pieces a shuffle cuts a block into.
    ways: u64,
}

impl Graph {
    pub(crate) fn new(shape: Shape, tasks: u64) -> Self {
        let mut ways = 0;
        let sizes = match shape {
            Shape::Map => vec![tasks],
            Shape::Tree => {
                std::iter::successors(Some(tasks / 2), |size| (*size > 1).then(|| size.div_ceil(2))).collect()
            }
            Shape::Stencil => vec![tasks / STENCIL_STEPS; STENCIL_STEPS as usize],
            Shape::Shuffle => {
                let total =
                    |(ways, stages): (u64, u32)| ways.pow(stages) * (1 + u64::from(stages) * (ways + 1));
                let plans = (2..=MOST_WAYS).flat_map(|ways| (1..8).map(move |stages| (ways, stages)));
                let fewest_stages =
                    plans.filter(|(ways, stages)| ways.pow(*stages) > MOST_WAYS.pow(stages - 1));
                let plan =
                    fewest_stages.min_by_key(|plan| total(*plan).abs_diff(tasks)).expect("there are plans");
                let blocks = plan.0.pow(plan.1);
                ways = plan.0;
                [blocks].into_iter().chain([blocks * ways, blocks].repeat(plan.1 as usize)).collect()
            }
        };
        let layers =
            sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end)).collect();
        Self { shape, layers, ways }
    }

    pub(crate) fn len(&self) -> u64 {
        self.layers.last().map_or(0, |layer| layer.end)
    }

    /// The tasks on the critical path.
    pub(crate) fn depth(&self) -> u64 {
        self.layers.len() as u64
    }

    pub(crate) fn layer_of(&self, task: u64) -> usize {
        self.layers.partition_point(|layer| layer.end <= task)
    }

    pub(crate) fn inputs(&self, task: u64) -> Range<u64> {
        let layer = self.layer_of(task);
        let Some(before) = layer.checked_sub(1).map(|layer| &self.layers[layer]) else { return 0..0 };
        let (at, ways) = (task - self.layers[layer].start, self.ways);
        let (first, end) = match self.shape {
            Shape::Map | Shape::Tree => (2 * at, 2 * at + 2),
            Shape::Stencil => (at.saturating_sub(1), at + 2),
            Shape::Shuffle if layer.is_multiple_of(2) => (at * ways, (at + 1) * ways),
            // A block's pieces come from the blocks whose numbers differ from its own in this stage's digit.
            Shape::Shuffle => {
                let (block, piece, place) = (at / ways, at % ways, ways.pow(layer as u32 / 2));
                let source = block - block / place % ways * place + piece * place;
                (source, source + 1)
            }
        };
        before.start + first..before.end.min(before.start + end)
    }
}
