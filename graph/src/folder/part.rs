//! One part's files, mapped.

use std::{ops::Range, path::Path};

use super::{Book, Column, Folder, PartSize, Table};
use crate::{Error, Npy, Rows};

pub(crate) fn part_file(part: usize, name: &str) -> String {
    format!("part-{part}/{name}.npy")
}

/// Data is filed by number, since its name may be any text. `kind` is "node" or "edge".
pub(crate) fn data_file(part: usize, kind: &str, table: usize) -> String {
    part_file(part, &format!("{kind}-data-{table}"))
}

/// What sampling reads. Its rows are the part's own nodes, and then those of its halo.
pub(crate) struct PartFiles {
    path: Box<Path>,
    /// The position of its first node.
    start: u32,
    pub(crate) size: PartSize,
    halo: Column<u32>,
    /// Where the in-edges of each row begin, and then where the last end.
    offsets: Column<u64>,
    pub(crate) sources: Column<u32>,
    pub(crate) edge_ids: Column<i64>,
    /// Each with the size of its rows.
    pub(crate) node_data: Vec<(Npy, usize)>,
    pub(crate) edge_data: Vec<(Npy, usize)>,
}

impl PartFiles {
    pub(crate) fn open(folder: &Folder, part: usize) -> Result<Self, Error> {
        let manifest = &folder.manifest;
        let &size = manifest.parts.get(part).ok_or_else(|| {
            let cause = format!("{} has no part {part}", folder.path.display());
            Error::input(cause, format!("its parts are 0 to {}", manifest.parts.len() - 1))
        })?;
        let data = |kind, tables: &[Table], rows| {
            let map = |(number, table): (usize, &Table)| {
                Ok((folder.map(&data_file(part, kind, number), &table.row, rows)?, table.row.row_bytes()))
            };
            tables.iter().enumerate().map(map).collect::<Result<Vec<_>, Error>>()
        };
        let edges = size.edges + size.halo_edges;
        folder.unchanged(Self {
            path: folder.path.join(format!("part-{part}")).into(),
            start: manifest.starts()[part],
            size,
            halo: Column::map(folder, &part_file(part, "halo"), size.halo_nodes)?,
            offsets: Column::map(folder, &part_file(part, "offsets"), size.nodes + size.halo_nodes + 1)?,
            sources: Column::map(folder, &part_file(part, "sources"), edges)?,
            edge_ids: Column::map(folder, &part_file(part, "edge-ids"), edges)?,
            node_data: data("node", &manifest.node_data, size.nodes)?,
            edge_data: data("edge", &manifest.edge_data, size.edges)?,
        })
    }

    /// The rows of these nodes, which must be the part's own.
    pub(crate) fn rows(&self, positions: &[u32]) -> Result<Vec<usize>, Error> {
        let rows: Vec<_> =
            positions.iter().map(|position| position.wrapping_sub(self.start) as usize).collect();
        match rows.iter().all(|&row| row < self.size.nodes) {
            true => Ok(rows),
            false => {
                Err(Error::Serving(format!("{} was asked for a node of another part", self.path.display())))
            }
        }
    }

    /// The in-edges of each row. None of them may lie past `limit`.
    pub(crate) fn in_edges(
        &self,
        rows: impl Iterator<Item = usize>,
        limit: usize,
    ) -> Result<Vec<Range<usize>>, Error> {
        let offsets = &*self.offsets;
        let spans: Vec<_> = rows.map(|row| offsets[row] as usize..offsets[row + 1] as usize).collect();
        match spans.iter().all(|span| span.start <= span.end && span.end <= limit) {
            true => Ok(spans),
            false => Err(Error::damaged(&self.path.join("offsets.npy"), "its offsets are out of order")),
        }
    }
}

/// One part of a graph: its own nodes with their in-edges and data, and its halo.
pub struct Part {
    number: usize,
    book: Book,
    files: PartFiles,
    node_names: Vec<String>,
    edge_names: Vec<String>,
}

impl Part {
    pub(super) fn open(folder: &Folder, number: usize) -> Result<Self, Error> {
        let names = |tables: &[Table]| tables.iter().map(|table| table.name.clone()).collect();
        Ok(Self {
            number,
            files: PartFiles::open(folder, number)?,
            book: Book::open(folder)?,
            node_names: names(&folder.manifest.node_data),
            edge_names: names(&folder.manifest.edge_data),
        })
    }

    pub fn book(&self) -> &Book {
        &self.book
    }

    /// The ids of its own nodes, in ascending order.
    pub fn nodes(&self) -> &[i64] {
        self.book.nodes_of(self.number)
    }

    /// The ids of the other parts' nodes that reach its own within the halo's depth, nearest first.
    pub fn halo_nodes(&self) -> Result<Vec<i64>, Error> {
        self.book.check(&self.files.halo)?;
        Ok(self.book.ids_at(&self.files.halo))
    }

    /// The sources and destinations of its own edges, which end at its own nodes, and then of the halo's.
    pub fn edges(&self) -> Result<(Vec<i64>, Vec<i64>), Error> {
        let (rows, sources) = ([self.nodes(), &self.halo_nodes()?].concat(), &*self.files.sources);
        self.book.check(sources)?;
        let spans = self.files.in_edges(0..rows.len(), sources.len())?;
        let dst = spans.into_iter().zip(rows).flat_map(|(span, id)| span.map(move |_| id));
        Ok((self.book.ids_at(sources), dst.collect()))
    }

    /// The index of each of those edges in the graph that was partitioned.
    pub fn edge_ids(&self) -> &[i64] {
        &self.files.edge_ids
    }

    /// How many of those edges are its own.
    pub fn own_edges(&self) -> usize {
        self.files.size.edges
    }

    /// One row for each of its own nodes.
    pub fn node_data(&self, name: &str) -> Option<Rows<'_>> {
        self.files.node_data[self.node_names.iter().position(|known| known == name)?].0.rows().ok()
    }

    /// One row for each of its own edges.
    pub fn edge_data(&self, name: &str) -> Option<Rows<'_>> {
        self.files.edge_data[self.edge_names.iter().position(|known| known == name)?].0.rows().ok()
    }

    /// The name and `.npy` file of each array of node data.
    #[doc(hidden)]
    pub fn node_files(&self) -> impl Iterator<Item = (&str, &Path)> {
        self.node_names.iter().zip(&self.files.node_data).map(|(name, (file, _))| (&**name, file.path()))
    }

    /// The name and `.npy` file of each array of edge data.
    #[doc(hidden)]
    pub fn edge_files(&self) -> impl Iterator<Item = (&str, &Path)> {
        self.edge_names.iter().zip(&self.files.edge_data).map(|(name, (file, _))| (&**name, file.path()))
    }
}
