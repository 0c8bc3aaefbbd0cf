//! A graph as its user gives it, and the files that it may be read from.

mod edge_list;
mod npy;
mod numbering;

use std::collections::BTreeMap;

pub(crate) use self::numbering::{MAX_NODES, Numbered};
pub use self::{edge_list::read_edge_list, npy::Npy};
use crate::{Error, Rows};

/// Directed edges from `src[i]` to `dst[i]`, between nodes with any integer ids, and their data.
///
/// Unless [`Self::nodes`] or [`Self::node_count`] names them, the nodes are `0..n` if node data
/// has `n` rows and every id is among those, and otherwise the ids in the edges, in ascending order.
#[derive(Clone)]
#[must_use]
pub struct Graph<'a> {
    src: &'a [i64],
    dst: &'a [i64],
    nodes: Nodes<'a>,
    pub(crate) node_data: BTreeMap<String, Rows<'a>>,
    pub(crate) edge_data: BTreeMap<String, Rows<'a>>,
}

#[derive(Clone, Copy)]
enum Nodes<'a> {
    Implied,
    Count(usize),
    Listed(&'a [i64]),
}

impl<'a> Graph<'a> {
    pub fn new(src: &'a [i64], dst: &'a [i64]) -> Self {
        Self { src, dst, nodes: Nodes::Implied, node_data: BTreeMap::new(), edge_data: BTreeMap::new() }
    }

    /// The ids of all nodes, in the order of the rows of node data.
    pub fn nodes(self, ids: &'a [i64]) -> Self {
        Self { nodes: Nodes::Listed(ids), ..self }
    }

    /// The nodes are `0..count`.
    pub fn node_count(self, count: usize) -> Self {
        Self { nodes: Nodes::Count(count), ..self }
    }

    pub fn node_data(mut self, name: impl Into<String>, rows: Rows<'a>) -> Self {
        self.node_data.insert(name.into(), rows);
        self
    }

    pub fn edge_data(mut self, name: impl Into<String>, rows: Rows<'a>) -> Self {
        self.edge_data.insert(name.into(), rows);
        self
    }

    /// Returns the number of nodes, or what partitioning would find wrong with the graph.
    pub fn check(&self) -> Result<usize, Error> {
        Ok(Numbered::new(self)?.ids.len())
    }
}
