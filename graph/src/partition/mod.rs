//! Splits a graph's nodes into parts, and writes the folder.

mod assign;
mod balance;
mod grouped;
mod isolate;
mod layout;

use std::{fmt, ops::ControlFlow, path::Path, str::FromStr};

use crate::{Book, Error, Graph, folder::Writer, input::Numbered};

/// How nodes are given to parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// So that few edges are cut.
    Metis,
    Random,
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.to_ascii_lowercase().as_str() {
            "metis" => Ok(Self::Metis),
            "random" => Ok(Self::Random),
            _ => {
                Err(Error::input(format!("{text:?} is no method of partitioning"), "choose metis or random"))
            }
        }
    }
}

#[derive(Clone, Debug)]
#[must_use]
pub struct PartitionOptions {
    parts: usize,
    halo: u32,
    method: Method,
    seed: u64,
    overwrite: bool,
}

impl PartitionOptions {
    pub fn new(parts: usize) -> Self {
        Self { parts, halo: 1, method: Method::Metis, seed: 0, overwrite: false }
    }

    /// How many steps against the edges each part reaches beyond its own nodes. The default is 1.
    pub fn halo(self, halo: u32) -> Self {
        Self { halo, ..self }
    }

    /// The default is [`Method::Metis`].
    pub fn method(self, method: Method) -> Self {
        Self { method, ..self }
    }

    /// The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether a partition folder that is in the way is replaced. The default is false.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }
}

/// What partitioning is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    Numbering,
    Assigning { nodes: usize, edges: usize },
    Writing { part: usize, parts: usize },
    Finishing,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Numbering => write!(f, "numbering the nodes"),
            Self::Assigning { nodes, edges } => write!(f, "splitting {nodes} nodes and {edges} edges"),
            Self::Writing { part, parts } => write!(f, "writing part {} of {parts}", part + 1),
            Self::Finishing => write!(f, "finishing the folder"),
        }
    }
}

/// Writes the parts to `folder`, which appears whole or not at all.
pub fn partition(
    graph: &Graph<'_>,
    folder: impl AsRef<Path>,
    options: &PartitionOptions,
) -> Result<Book, Error> {
    partition_with_progress(graph, folder, options, |_| ControlFlow::Continue(()))
}

/// Like [`partition`], but tells `progress` of each stage, and stops if that breaks.
pub fn partition_with_progress(
    graph: &Graph<'_>,
    folder: impl AsRef<Path>,
    options: &PartitionOptions,
    mut progress: impl FnMut(Stage) -> ControlFlow<()>,
) -> Result<Book, Error> {
    let mut begin = |stage| progress(stage).continue_value().ok_or(Error::Stopped);
    begin(Stage::Numbering)?;
    let numbered = Numbered::new(graph)?;
    let (nodes, edges, parts) = (numbered.ids.len(), numbered.src.len(), options.parts);
    if parts == 0 {
        return Err(Error::input("a graph cannot have 0 parts", "ask for 1 or more"));
    }
    if parts > nodes {
        let cause = format!("there are more parts than nodes: {parts} parts for {nodes} nodes");
        return Err(Error::input(cause, "each part needs at least one node"));
    }
    let mut writer = Writer::new(folder.as_ref(), options.overwrite)?;

    begin(Stage::Assigning { nodes, edges })?;
    let owner = assign::assign(&numbered, options)?;
    let is_cut = |&(&src, &dst): &(&u32, &u32)| owner[src as usize] != owner[dst as usize];
    let edge_cut = numbered.src.iter().zip(&numbered.dst).filter(is_cut).count() as u64;

    let arranged = layout::Arranged::new(graph, numbered, &owner, parts);
    arranged.write_book(&mut writer)?;
    let write = |part| {
        begin(Stage::Writing { part, parts })?;
        arranged.write_part(&mut writer, part, options.halo)
    };
    let sizes = (0..parts).map(write).collect::<Result<_, _>>()?;
    begin(Stage::Finishing)?;
    Book::load(writer.finish((options.halo, edge_cut), sizes, arranged.tables())?)
}
