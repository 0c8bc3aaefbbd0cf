//! Chooses the part of each node.

use metis::option::{NCuts, Seed, UFactor};

use super::{Method, PartitionOptions, balance, grouped::Grouped, isolate::isolated};
use crate::{Error, input::Numbered};

/// METIS takes its best of several tries, as many as fit in about the time of one on this many links.
const TRIES_LINKS: usize = 1 << 20;
/// What a part costs it, in links.
const LINKS_PER_PART: usize = 1 << 14;
const MOST_TRIES: usize = 16;
/// With fewer nodes to a part METIS runs out of them, and complains on standard output.
const LEAST_NODES_PER_PART: usize = 4;

/// The graph with no directions, self-loops or repeats. A link weighs as many edges as it stands for.
pub(super) struct Links {
    offsets: Vec<i32>,
    neighbours: Vec<i32>,
    weights: Vec<i32>,
}

impl Links {
    fn new(graph: &Numbered) -> Result<Self, Error> {
        let edges = graph.src.iter().copied().zip(graph.dst.iter().copied()).filter(|(src, dst)| src != dst);
        // METIS counts in 32 bits, and sums the weights of both directions.
        let limit = i32::MAX as usize / 2;
        if graph.src.len() > limit {
            let cause = format!("METIS takes at most {limit} edges, and the graph has {}", graph.src.len());
            return Err(Error::input(cause, "choose the method \"random\""));
        }
        let both_ways = edges.flat_map(|(src, dst)| [(src, dst), (dst, src)]);
        let Grouped { offsets, mut values } = Grouped::new(graph.ids.len(), both_ways);
        let mut links = Self { offsets: vec![0], neighbours: Vec::new(), weights: Vec::new() };
        for span in offsets.windows(2) {
            let neighbours = &mut values[span[0]..span[1]];
            neighbours.sort_unstable();
            for repeats in neighbours.chunk_by(u32::eq) {
                links.neighbours.push(repeats[0] as i32);
                links.weights.push(repeats.len() as i32);
            }
            links.offsets.push(links.neighbours.len() as i32);
        }
        Ok(links)
    }

    /// Each neighbour, with the weight of the link to it.
    pub(super) fn of(&self, node: usize) -> impl Iterator<Item = (usize, i64)> {
        let span = self.offsets[node] as usize..self.offsets[node + 1] as usize;
        span.map(|link| (self.neighbours[link] as usize, self.weights[link].into()))
    }
}

pub(super) fn assign(graph: &Numbered, options: &PartitionOptions) -> Result<Vec<u32>, Error> {
    let (nodes, parts) = (graph.ids.len(), options.parts);
    let mut owner: Vec<u32> = (0..nodes).map(|node| (node * parts / nodes) as u32).collect();
    if options.method == Method::Random {
        fastrand::Rng::with_seed(options.seed).shuffle(&mut owner);
    } else if parts > 1 {
        let links = Links::new(graph)?;
        if !links.neighbours.is_empty() {
            let most_parts = (nodes / LEAST_NODES_PER_PART).max(2);
            metis(&links, parts.min(most_parts), options.seed, bytemuck::cast_slice_mut(&mut owner))?;
            balance::balance(&links, parts, &mut owner);
        }
    }
    Ok(owner)
}

fn metis(links: &Links, parts: usize, seed: u64, owner: &mut [i32]) -> Result<(), Error> {
    let tries = (TRIES_LINKS / (links.neighbours.len() + parts * LINKS_PER_PART)).clamp(1, MOST_TRIES);
    let graph = metis::Graph::new(1, parts as i32, &links.offsets, &links.neighbours)
        .expect("the links are well formed and within the limit")
        .set_adjwgt(&links.weights)
        .set_option(UFactor(balance::SLACK_PER_THOUSAND as i32))
        .set_option(NCuts(tries as i32))
        .set_option(Seed((seed % i32::MAX as u64) as i32));
    isolated(|| graph.part_kway(owner)).map(drop).map_err(|error| {
        Error::input(
            format!("METIS failed: {error}"),
            "use a machine with more memory, or the method \"random\"",
        )
    })
}
