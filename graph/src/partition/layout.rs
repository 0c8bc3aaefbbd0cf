//! Arranges a graph by part, and writes each part's arrays.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::grouped::Grouped;
use crate::{
    Error, Graph, Rows,
    folder::{BOOK_FILES, PartSize, Table, Writer, data_file, part_file},
    input::Numbered,
};

pub(super) struct Arranged<'a> {
    graph: &'a Graph<'a>,
    /// The numbers of each part's nodes. End to end, they are in order of position.
    members: Grouped<u32>,
    /// By number, as are the next two.
    positions: Vec<u32>,
    ids: Vec<i64>,
    rows: Vec<u32>,
    /// The position of each edge's source.
    sources: Vec<u32>,
    /// The edges that end at each position.
    in_edges: Grouped<i64>,
}

impl<'a> Arranged<'a> {
    pub(super) fn new(graph: &'a Graph<'a>, numbered: Numbered, owner: &[u32], parts: usize) -> Self {
        let Numbered { ids, rows, src: mut sources, dst } = numbered;
        let members = Grouped::new(parts, owner.iter().copied().zip(0_u32..));
        let mut positions = vec![0; ids.len()];
        members.values.iter().zip(0..).for_each(|(&node, position)| positions[node as usize] = position);
        sources.iter_mut().for_each(|node| *node = positions[*node as usize]);
        let in_edges = Grouped::new(ids.len(), dst.iter().map(|&node| positions[node as usize]).zip(0..));
        Self { graph, members, positions, ids, rows, sources, in_edges }
    }

    pub(super) fn tables(&self) -> [Vec<Table>; 2] {
        let table =
            |(name, rows): (&String, &Rows<'_>)| Table { name: name.clone(), row: rows.layout.clone() };
        [&self.graph.node_data, &self.graph.edge_data].map(|data| data.iter().map(table).collect())
    }

    pub(super) fn write_book(&self, writer: &mut Writer) -> Result<(), Error> {
        let ids: Vec<_> = self.members.values.iter().map(|&node| self.ids[node as usize]).collect();
        writer.column(BOOK_FILES[0], &ids)?;
        writer.column(BOOK_FILES[1], &self.positions)
    }

    pub(super) fn write_part(&self, writer: &mut Writer, part: usize, depth: u32) -> Result<PartSize, Error> {
        let own = self.members.offsets[part] as u32..self.members.offsets[part + 1] as u32;
        let (mut offsets, mut sources, mut edge_ids) = (vec![0_u64], Vec::new(), Vec::new());
        let (mut halo, mut in_halo) = (Vec::new(), FxHashSet::default());
        // Each step stores the in-edges of one ring of nodes, whose new sources are the next ring.
        let mut ring: Vec<u32> = own.clone().collect();
        for step in 0..depth.max(1) {
            let first = sources.len();
            for position in ring.drain(..) {
                let edges = self.in_edges.of(position as usize);
                sources.extend(edges.iter().map(|&edge| self.sources[edge as usize]));
                edge_ids.extend_from_slice(edges);
                offsets.push(sources.len() as u64);
            }
            if step < depth {
                ring.extend(
                    sources[first..]
                        .iter()
                        .filter(|&source| !own.contains(source) && in_halo.insert(*source)),
                );
            }
            if ring.is_empty() {
                break;
            }
            ring.sort_unstable();
            halo.extend_from_slice(&ring);
        }
        offsets.resize(own.len() + halo.len() + 1, sources.len() as u64);

        writer.column(&part_file(part, "halo"), &halo)?;
        writer.column(&part_file(part, "offsets"), &offsets)?;
        writer.column(&part_file(part, "sources"), &sources)?;
        writer.column(&part_file(part, "edge-ids"), &edge_ids)?;
        let edges = offsets[own.len()] as usize;
        let node_rows = self.members.of(part).iter().map(|&node| self.rows[node as usize] as usize);
        write_data(writer, part, "node", &self.graph.node_data, node_rows)?;
        write_data(
            writer,
            part,
            "edge",
            &self.graph.edge_data,
            edge_ids[..edges].iter().map(|&edge| edge as usize),
        )?;
        Ok(PartSize { nodes: own.len(), edges, halo_nodes: halo.len(), halo_edges: sources.len() - edges })
    }
}

fn write_data(
    writer: &mut Writer,
    part: usize,
    kind: &str,
    data: &BTreeMap<String, Rows<'_>>,
    rows: impl ExactSizeIterator<Item = usize> + Clone,
) -> Result<(), Error> {
    data.values().enumerate().try_for_each(|(table, data)| {
        let (bytes, row_bytes) = (data.bytes(), data.layout.row_bytes());
        let pieces = rows.clone().map(|row| &bytes[row * row_bytes..][..row_bytes]);
        writer.array(&data_file(part, kind, table), &data.layout, rows.len(), pieces)
    })
}
