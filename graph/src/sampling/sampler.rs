//! Samples a served graph with one request for each part and hop, and compacts what it gets into blocks.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::try_join_all;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use whimbrel_client::{Client, raw::Core};

use super::{Draw, Drawn, Fanout, copy_rows, derive};
use crate::{
    Array, Book, Error, Ticket,
    folder::{Manifest, Table},
    serving::{FetchRows, Reader},
};

/// The most nodes that one request may name.
const MAX_REQUEST_NODES: usize = 1 << 28;

/// The sampled neighbourhood of some seeds.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// The seeds, and then each other node once, in the order in which it was reached.
    pub nodes: Vec<i64>,
    /// The input layer first.
    pub blocks: Vec<Block>,
    /// One row for each of `nodes`.
    pub node_data: BTreeMap<String, Array>,
}

impl Batch {
    pub fn seeds(&self) -> &[i64] {
        &self.nodes[..self.blocks.last().map_or(self.nodes.len(), |block| block.dst_count)]
    }
}

/// The edges of one layer, from the first `src_count` of the batch's nodes to the first `dst_count`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Block {
    pub src_count: usize,
    pub dst_count: usize,
    /// Each edge's source, and then each edge's destination, as indices into the batch's nodes.
    pub edge_index: Vec<i64>,
    /// Each edge's index in the graph that was partitioned.
    pub edge_ids: Vec<i64>,
    /// One row for each edge.
    pub edge_data: BTreeMap<String, Array>,
}

impl Block {
    pub fn src(&self) -> &[i64] {
        &self.edge_index[..self.edge_ids.len()]
    }

    pub fn dst(&self) -> &[i64] {
        &self.edge_index[self.edge_ids.len()..]
    }
}

/// Those nodes of a request that one part has.
#[derive(Clone, Default)]
pub(crate) struct Share {
    pub(crate) positions: Vec<u32>,
    /// Their indices in the request.
    pub(crate) places: Vec<u32>,
}

pub(crate) struct ShareDraw<'a> {
    pub(crate) draw: Draw,
    pub(crate) share: &'a Share,
    pub(crate) edge_data: &'a [Table],
}

/// The edges of one hop, in the order of their destinations.
struct Hop {
    /// Positions.
    sources: Vec<u32>,
    /// Places in the request.
    destinations: Vec<u32>,
    edge_ids: Vec<i64>,
    edge_data: BTreeMap<String, Array>,
}

/// Reads a served graph. Clones share their links.
///
/// Its futures need a tokio runtime, and read mapped parts on the thread that polls them.
#[derive(Clone)]
pub struct Sampler(Arc<Reader>);

impl Sampler {
    /// Reads a graph that another client of this cluster serves.
    pub fn attach(client: &Client, ticket: Ticket) -> Self {
        Self::attach_raw(client.raw(), ticket)
    }

    #[doc(hidden)]
    pub fn attach_raw(core: &Core, ticket: Ticket) -> Self {
        Self(Reader::shared(core, ticket))
    }

    pub fn ticket(&self) -> &Ticket {
        &self.0.ticket
    }

    pub async fn book(&self) -> Result<Book, Error> {
        self.0.book().await
    }

    /// Draws in-edges of each node, and returns the ids of their sources and destinations.
    pub async fn sample_neighbors(
        &self,
        nodes: &[i64],
        fanout: Fanout,
        replace: bool,
        seed: u64,
    ) -> Result<(Vec<i64>, Vec<i64>), Error> {
        let (book, draw) = (self.book().await?, Draw { fanout, replace, key: seed, describes_edges: false });
        let hop = self.hop(&book, &book.positions_of(nodes)?, draw).await?;
        Ok((book.ids_at(&hop.sources), hop.destinations.iter().map(|&place| nodes[place as usize]).collect()))
    }

    /// The node data of that name, with one row for each node.
    pub async fn node_data(&self, name: &str, nodes: &[i64]) -> Result<Array, Error> {
        let tables = &self.manifest().node_data;
        let table = tables.iter().position(|table| table.name == name).ok_or_else(|| {
            let names: Vec<_> = tables.iter().map(|table| &table.name).collect();
            Error::input(format!("the graph has no node data {name:?}"), format!("it has {names:?}"))
        })?;
        let book = self.book().await?;
        self.rows(table, &self.shares(&book, &book.positions_of(nodes)?)?).await
    }

    /// One block for each fanout. The first is the input layer's, so the seeds draw with the last.
    pub async fn sample(
        &self,
        seeds: &[i64],
        fanouts: &[Fanout],
        replace: bool,
        seed: u64,
    ) -> Result<Batch, Error> {
        let book = self.book().await?;
        let mut nodes = book.positions_of(seeds)?;
        // A repeated seed keeps each of its places, and edges leave from the first.
        let mut places: FxHashMap<u32, u32> =
            (0..nodes.len()).rev().map(|at| (nodes[at], at as u32)).collect();
        let mut blocks = Vec::with_capacity(fanouts.len());
        for (depth, &fanout) in fanouts.iter().rev().enumerate() {
            let draw = Draw { fanout, replace, key: derive(seed, depth as u64), describes_edges: true };
            let Hop { sources, destinations, edge_ids, edge_data } = self.hop(&book, &nodes, draw).await?;
            let (dst_count, mut edge_index) = (nodes.len(), Vec::with_capacity(2 * sources.len()));
            places.reserve(sources.len().min(book.ids().len()));
            edge_index.extend(sources.into_iter().map(|source| {
                i64::from(*places.entry(source).or_insert_with(|| {
                    nodes.push(source);
                    nodes.len() as u32 - 1
                }))
            }));
            edge_index.extend(destinations.into_iter().map(i64::from));
            blocks.push(Block { src_count: nodes.len(), dst_count, edge_index, edge_ids, edge_data });
        }
        blocks.reverse();

        let (shares, mut node_data) = (self.shares(&book, &nodes)?, BTreeMap::new());
        for (table, Table { name, .. }) in self.manifest().node_data.iter().enumerate() {
            node_data.insert(name.clone(), self.rows(table, &shares).await?);
        }
        Ok(Batch { nodes: book.ids_at(&nodes), blocks, node_data })
    }

    pub(crate) fn reader(&self) -> &Reader {
        &self.0
    }

    fn manifest(&self) -> &Manifest {
        &self.0.ticket.manifest
    }

    /// The parts that have any of the nodes. Those that are mapped come last, so that the others'
    /// servers work while they are read.
    fn shares(&self, book: &Book, positions: &[u32]) -> Result<Vec<(usize, Share)>, Error> {
        if positions.len() > MAX_REQUEST_NODES {
            let cause =
                format!("a request names {} nodes, and the limit is {MAX_REQUEST_NODES}", positions.len());
            return Err(Error::input(cause, "ask for fewer nodes at once"));
        }
        let mut shares = vec![Share::default(); book.parts()];
        for (&position, place) in positions.iter().zip(0..) {
            let share = &mut shares[book.part_at(position)];
            share.positions.push(position);
            share.places.push(place);
        }
        let mut shares: Vec<_> =
            shares.into_iter().enumerate().filter(|(_, share)| !share.places.is_empty()).collect();
        shares.sort_by_cached_key(|(part, _)| self.0.maps(*part));
        Ok(shares)
    }

    async fn hop(&self, book: &Book, positions: &[u32], draw: Draw) -> Result<Hop, Error> {
        let (shares, edge_data) = (self.shares(book, positions)?, &self.manifest().edge_data[..]);
        let asked: Vec<_> = shares
            .iter()
            .map(|(part, share)| self.0.ask(*part, ShareDraw { draw, share, edge_data }))
            .collect();
        let answers = try_join_all(asked).await?;
        let hop = merge(positions.len(), &shares, &answers, draw.describes_edges.then_some(edge_data));
        book.check(&hop.sources).map(|()| hop)
    }

    async fn rows(&self, table: usize, shares: &[(usize, Share)]) -> Result<Array, Error> {
        let row = &self.manifest().node_data[table].row;
        let (count, row_bytes) = (shares.iter().map(|(_, share)| share.places.len()).sum(), row.row_bytes());
        let into = Mutex::new(Array::zeroed(row, count));
        let asked: Vec<_> = shares
            .iter()
            .map(|(part, share)| self.0.ask(*part, FetchRows { table, row_bytes, share, into: &into }))
            .collect();
        try_join_all(asked).await?;
        Ok(into.into_inner())
    }
}

/// Puts the parts' answers in the order of the request. `described` is the edge data, if they describe edges.
fn merge(nodes: usize, shares: &[(usize, Share)], answers: &[Drawn], described: Option<&[Table]>) -> Hop {
    let mut offsets = vec![0; nodes + 1];
    for ((_, share), drawn) in shares.iter().zip(answers) {
        for (&place, &count) in share.places.iter().zip(&drawn.counts) {
            offsets[place as usize + 1] = count as usize;
        }
    }
    let mut destinations = Vec::with_capacity(offsets.iter().sum());
    for place in 0..nodes {
        offsets[place + 1] += offsets[place];
        destinations.resize(offsets[place + 1], place as u32);
    }

    let (edges, tables) = (destinations.len(), described.unwrap_or_default());
    let (mut sources, mut edge_ids) = (vec![0; edges], vec![0; described.map_or(0, |_| edges)]);
    let mut arrays: Vec<_> = tables.iter().map(|table| Array::zeroed(&table.row, edges)).collect();
    for ((_, share), drawn) in shares.iter().zip(answers) {
        let mut targets = Vec::with_capacity(drawn.sources.len());
        for &place in &share.places {
            targets.extend(offsets[place as usize]..offsets[place as usize + 1]);
        }
        targets.iter().zip(&drawn.sources).for_each(|(&edge, &source)| sources[edge] = source);
        targets.iter().zip(&drawn.edge_ids).for_each(|(&edge, &id)| edge_ids[edge] = id);
        for ((table, array), rows) in tables.iter().zip(&mut arrays).zip(&drawn.edge_data) {
            copy_rows(rows, array, table.row.row_bytes(), targets.iter().copied().enumerate());
        }
    }
    let edge_data = tables.iter().map(|table| table.name.clone()).zip(arrays).collect();
    Hop { sources, destinations, edge_ids, edge_data }
}
