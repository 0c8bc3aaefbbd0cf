//! Checks a graph, and numbers its nodes from 0 in the order of their ids.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Graph, Nodes};
use crate::Error;

pub(crate) const MAX_NODES: usize = i32::MAX as usize;

pub(crate) struct Numbered {
    /// Ascending. A node's number is its index here.
    pub(crate) ids: Vec<i64>,
    /// Each node's row in the node data that was given.
    pub(crate) rows: Vec<u32>,
    pub(crate) src: Vec<u32>,
    pub(crate) dst: Vec<u32>,
}

impl Numbered {
    pub(crate) fn new(graph: &Graph<'_>) -> Result<Self, Error> {
        let edges = graph.src.len();
        if graph.dst.len() != edges {
            return Err(Error::input(
                format!("src and dst differ in length: {edges} and {}", graph.dst.len()),
                "edge i goes from src[i] to dst[i]",
            ));
        }
        if let Some((name, data)) = graph.edge_data.iter().find(|(_, data)| data.count != edges) {
            return Err(Error::input(
                format!("edge data {name:?} has {} rows, but the graph has {edges} edges", data.count),
                "give one row for each edge, in the order of src and dst",
            ));
        }
        let (ids, rows) = nodes(graph)?;
        if let Some((name, data)) = graph.node_data.iter().find(|(_, data)| data.count != ids.len()) {
            return Err(Error::input(
                format!("node data {name:?} has {} rows, but the graph has {} nodes", data.count, ids.len()),
                "give one row for each node, in ascending order of id, or list the nodes in the order of the rows",
            ));
        }

        let is_dense = ids.first() == Some(&0) && ids.last() == Some(&(ids.len() as i64 - 1));
        let numbers: FxHashMap<i64, u32> =
            if is_dense { FxHashMap::default() } else { ids.iter().copied().zip(0..).collect() };
        let number = |(edge, &id): (usize, &i64)| {
            let found = match is_dense {
                true => (0..ids.len() as i64).contains(&id).then_some(id as u32),
                false => numbers.get(&id).copied(),
            };
            found.ok_or_else(|| {
                let cause =
                    format!("edge {edge} has an end at {id}, which is not among the {} nodes", ids.len());
                Error::input(cause, "list every node that has an edge")
            })
        };
        let ends = |ids: &[i64]| ids.iter().enumerate().map(number).collect::<Result<Vec<_>, _>>();
        Ok(Self { src: ends(graph.src)?, dst: ends(graph.dst)?, ids, rows })
    }
}

fn nodes(graph: &Graph<'_>) -> Result<(Vec<i64>, Vec<u32>), Error> {
    let ends = || graph.src.iter().chain(graph.dst).copied();
    let count = match graph.nodes {
        Nodes::Listed(ids) => return listed(ids),
        Nodes::Count(count) => Some(count),
        Nodes::Implied => {
            let rows = graph.node_data.values().map(|data| data.count).max();
            rows.filter(|&rows| ends().all(|id| (0..rows as i64).contains(&id)))
        }
    };
    let ids: Vec<i64> = match count {
        Some(count) => (0..within_limit(count)?.into()).collect(),
        None => {
            let mut ids: Vec<_> = ends().collect::<FxHashSet<_>>().into_iter().collect();
            ids.sort_unstable();
            ids
        }
    };
    let rows = (0..within_limit(ids.len())?).collect();
    Ok((ids, rows))
}

fn listed(ids: &[i64]) -> Result<(Vec<i64>, Vec<u32>), Error> {
    let mut sorted: Vec<_> = ids.iter().copied().zip(0..within_limit(ids.len())?).collect();
    sorted.sort_unstable();
    match sorted.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(pair) => Err(Error::input(format!("node {} is listed twice", pair[0].0), "list each node once")),
        None => Ok(sorted.into_iter().unzip()),
    }
}

fn within_limit(nodes: usize) -> Result<u32, Error> {
    if nodes > MAX_NODES {
        let cause = format!("the graph has {nodes} nodes, and the limit is {MAX_NODES}");
        return Err(Error::input(cause, "if its ids are sparse, list them instead of counting them"));
    }
    Ok(nodes as u32)
}
