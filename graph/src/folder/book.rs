//! The partition book: which part has each node, and the way between ids and positions.

use std::{ops::Deref, path::Path, sync::Arc};

use super::{Folder, Manifest};
use crate::{Element, Error, Npy, rows::Layout};

/// Each node's id by position, and the positions in ascending order of id.
pub(crate) const BOOK_FILES: [&str; 2] = ["ids.npy", "positions.npy"];

pub(crate) enum Column<T> {
    Mapped(Npy),
    Owned(Vec<T>),
}

impl<T: Element> Column<T> {
    pub(super) fn map(folder: &Folder, name: &str, rows: usize) -> Result<Self, Error> {
        folder.map(name, &Layout::of::<T>(), rows).map(Self::Mapped)
    }
}

impl<T: Element> Deref for Column<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Mapped(array) => bytemuck::cast_slice(array.bytes()),
            Self::Owned(values) => values,
        }
    }
}

/// Which part has each node. Clones share their memory.
#[derive(Clone)]
pub struct Book(Arc<Pages>);

struct Pages {
    folder: Box<Path>,
    starts: Vec<u32>,
    edge_cut: u64,
    ids: Column<i64>,
    positions: Column<u32>,
}

impl Book {
    /// Maps the book of a partition folder.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open(&Folder::open(folder.as_ref())?)
    }

    pub(crate) fn open(folder: &Folder) -> Result<Self, Error> {
        let ([ids, positions], nodes) = (BOOK_FILES, folder.manifest.nodes());
        let (ids, positions) = (Column::map(folder, ids, nodes)?, Column::map(folder, positions, nodes)?);
        folder.unchanged(Self::new(&folder.path, &folder.manifest, ids, positions)?)
    }

    pub(crate) fn new(
        folder: &Path,
        manifest: &Manifest,
        ids: Column<i64>,
        positions: Column<u32>,
    ) -> Result<Self, Error> {
        if positions.iter().max().is_some_and(|&last| last as usize >= ids.len()) {
            return Err(Error::damaged(&folder.join(BOOK_FILES[1]), "it names a node that does not exist"));
        }
        let (starts, edge_cut) = (manifest.starts(), manifest.edge_cut);
        Ok(Self(Arc::new(Pages { folder: folder.into(), starts, edge_cut, ids, positions })))
    }

    pub fn parts(&self) -> usize {
        self.0.starts.len() - 1
    }

    /// How many edges have their ends in different parts.
    pub fn edge_cut(&self) -> u64 {
        self.0.edge_cut
    }

    /// The part that has this node, if there is such a node.
    pub fn owner(&self, id: i64) -> Option<usize> {
        self.position(id).map(|position| self.part_at(position))
    }

    /// Each node's id and part, in ascending order of id.
    pub fn owners(&self) -> impl ExactSizeIterator<Item = (i64, usize)> {
        let ids = self.ids();
        self.positions().iter().map(|&position| (ids[position as usize], self.part_at(position)))
    }

    /// The ids of a part's own nodes, in ascending order.
    ///
    /// # Panics
    /// If there is no such part.
    pub fn nodes_of(&self, part: usize) -> &[i64] {
        &self.ids()[self.0.starts[part] as usize..self.0.starts[part + 1] as usize]
    }

    pub(crate) fn ids(&self) -> &[i64] {
        &self.0.ids
    }

    pub(crate) fn positions(&self) -> &[u32] {
        &self.0.positions
    }

    pub(crate) fn part_at(&self, position: u32) -> usize {
        self.0.starts[1..].partition_point(|&end| end <= position)
    }

    fn position(&self, id: i64) -> Option<u32> {
        let (ids, positions) = (self.ids(), self.positions());
        // Where the ids are 0 to n-1, each is its own index.
        let guess = usize::try_from(id).ok().and_then(|at| positions.get(at));
        guess.copied().filter(|&position| ids[position as usize] == id).or_else(|| {
            let at = positions.binary_search_by_key(&id, |&position| ids[position as usize]);
            Some(positions[at.ok()?])
        })
    }

    pub(crate) fn positions_of(&self, ids: &[i64]) -> Result<Vec<u32>, Error> {
        ids.iter().map(|&id| self.position(id).ok_or(Error::UnknownNode(id))).collect()
    }

    /// Positions that come from a part's files are checked here, before any other use.
    pub(crate) fn check(&self, positions: &[u32]) -> Result<(), Error> {
        match positions.iter().max() {
            Some(&last) if last as usize >= self.ids().len() => {
                Err(Error::damaged(&self.0.folder, "a part names a node that does not exist"))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn ids_at(&self, positions: &[u32]) -> Vec<i64> {
        let ids = self.ids();
        positions.iter().map(|&position| ids[position as usize]).collect()
    }
}
