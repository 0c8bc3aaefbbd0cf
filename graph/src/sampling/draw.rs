//! Draws in-edges from one part's files.

use std::ops::Range;

use fastrand::Rng;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::{copy_rows, derive};
use crate::{
    Error,
    folder::{PartFiles, Table},
};

/// The most edges that one request may draw from one part.
pub(crate) const MAX_EDGES: usize = 1 << 27;
/// Up to this many, what has been drawn is searched faster than it is hashed.
const FEW_EDGES: usize = 64;

/// How many in-edges to draw for each node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fanout {
    /// Each of them, once.
    All,
    /// Without replacement, a node that has fewer gives all that it has.
    Count(u32),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Draw {
    pub(crate) fanout: Fanout,
    pub(crate) replace: bool,
    pub(crate) key: u64,
    /// Whether edge ids and edge data are wanted too.
    pub(crate) describes_edges: bool,
}

/// The edges of each node follow those of the one before.
pub(crate) struct Drawn {
    pub(crate) counts: Vec<u32>,
    /// Positions.
    pub(crate) sources: Vec<u32>,
    pub(crate) edge_ids: Vec<i64>,
    pub(crate) edge_data: Vec<Vec<u8>>,
}

impl Drawn {
    pub(crate) fn zeroed(draw: Draw, nodes: usize, edges: usize, edge_data: &[Table]) -> Self {
        let (described, tables) = if draw.describes_edges { (edges, edge_data) } else { (0, &[][..]) };
        Self {
            counts: vec![0; nodes],
            sources: vec![0; edges],
            edge_ids: vec![0; described],
            edge_data: tables.iter().map(|table| vec![0; edges * table.row.row_bytes()]).collect(),
        }
    }

    /// All that it holds of those edges, in the order in which that travels after the counts.
    pub(crate) fn arrays(&mut self, edges: Range<usize>) -> Vec<&mut [u8]> {
        let total = self.sources.len().max(1);
        let fixed =
            [bytemuck::cast_slice_mut(&mut self.sources), bytemuck::cast_slice_mut(&mut self.edge_ids)];
        let arrays = fixed.into_iter().chain(self.edge_data.iter_mut().map(Vec::as_mut_slice));
        arrays
            .map(|array| {
                let row_bytes = array.len() / total;
                &mut array[edges.start * row_bytes..edges.end * row_bytes]
            })
            .collect()
    }
}

impl Draw {
    /// `places` are those of the nodes in the whole request, of which this part has a share.
    pub(crate) fn within(self, files: &PartFiles, positions: &[u32], places: &[u32]) -> Result<Drawn, Error> {
        // Each step is a short loop of its own, so that its misses in the cache overlap.
        let spans = own_in_edges(files, positions)?;
        let total = within_limit(spans.iter().map(|span| self.count(span.len())).sum())?;
        let counts = spans.iter().map(|span| self.count(span.len()) as u32).collect();
        let mut edges = Vec::with_capacity(total);
        for (span, &place) in spans.into_iter().zip(places) {
            self.pick(span, Rng::with_seed(derive(self.key, place.into())), &mut edges);
        }

        let (sources, edge_ids) = (&*files.sources, &*files.edge_ids);
        let sources = edges.iter().map(|&edge| sources[edge]).collect();
        let mut drawn = Drawn { counts, sources, edge_ids: Vec::new(), edge_data: Vec::new() };
        if self.describes_edges {
            drawn.edge_ids = edges.iter().map(|&edge| edge_ids[edge]).collect();
            for (data, row_bytes) in &files.edge_data {
                let mut rows = vec![0; edges.len() * row_bytes];
                copy_rows(data.bytes(), &mut rows, *row_bytes, edges.iter().copied().zip(0..));
                drawn.edge_data.push(rows);
            }
        }
        Ok(drawn)
    }

    /// How many edges it draws for all of these nodes, or why it cannot.
    pub(crate) fn total(
        self,
        files: &PartFiles,
        pieces: impl Iterator<Item = Vec<u32>>,
    ) -> Result<usize, Error> {
        let mut total = 0;
        for positions in pieces {
            total +=
                own_in_edges(files, &positions)?.iter().map(|span| self.count(span.len())).sum::<usize>();
        }
        within_limit(total)
    }

    fn count(self, degree: usize) -> usize {
        match self.fanout {
            Fanout::Count(count) if self.replace && degree > 0 => count as usize,
            Fanout::Count(count) => degree.min(count as usize),
            Fanout::All => degree,
        }
    }

    fn pick(self, span: Range<usize>, mut rng: Rng, edges: &mut Vec<usize>) {
        let count = self.count(span.len());
        if self.replace && self.fanout != Fanout::All {
            edges.extend((0..count).map(|_| rng.usize(span.clone())));
        } else if count == span.len() {
            edges.extend(span);
        } else {
            // Floyd's method, by which every subset is equally likely.
            let (first, mut taken) = (edges.len(), FxHashSet::default());
            for last in span.end - count..span.end {
                let edge = rng.usize(span.start..=last);
                let is_taken =
                    if count <= FEW_EDGES { edges[first..].contains(&edge) } else { taken.contains(&edge) };
                edges.push(if is_taken { last } else { edge });
                if count > FEW_EDGES {
                    taken.insert(edges[edges.len() - 1]);
                }
            }
        }
    }
}

fn own_in_edges(files: &PartFiles, positions: &[u32]) -> Result<Vec<Range<usize>>, Error> {
    files.in_edges(files.rows(positions)?.into_iter(), files.size.edges)
}

fn within_limit(edges: usize) -> Result<usize, Error> {
    if edges > MAX_EDGES {
        let cause = format!("one hop would draw {edges} edges from one part, and the limit is {MAX_EDGES}");
        return Err(Error::input(cause, "ask for fewer nodes at once, or for a smaller fanout"));
    }
    Ok(edges)
}
