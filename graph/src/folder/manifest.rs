//! `graph.json`, and the checks that a folder passes before any of it is used.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{Error, Npy, input::MAX_NODES, rows::Layout};

/// The version of the folder's format that this program writes. It reads every earlier one.
pub const FORMAT_VERSION: u64 = 1;
pub(super) const FORMAT: &str = "whimbrel-graph";
pub(super) const MANIFEST_FILE: &str = "graph.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) format: String,
    pub(crate) version: u64,
    /// A hash of all the other files, by which two folders are known to be copies.
    pub(crate) fingerprint: String,
    pub(crate) halo: u32,
    pub(crate) edge_cut: u64,
    pub(crate) parts: Vec<PartSize>,
    pub(crate) node_data: Vec<Table>,
    pub(crate) edge_data: Vec<Table>,
    /// The size of each of the other files.
    pub(crate) files: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct PartSize {
    pub(crate) nodes: usize,
    pub(crate) edges: usize,
    pub(crate) halo_nodes: usize,
    pub(crate) halo_edges: usize,
}

/// One named array of node or edge data.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Table {
    pub(crate) name: String,
    pub(crate) row: Layout,
}

impl Manifest {
    /// The first position of each part, and then the number of nodes.
    pub(crate) fn starts(&self) -> Vec<u32> {
        let ends = self.parts.iter().scan(0, |end, part| {
            *end += part.nodes as u32;
            Some(*end)
        });
        [0].into_iter().chain(ends).collect()
    }

    pub(crate) fn nodes(&self) -> usize {
        self.parts.iter().map(|part| part.nodes).sum()
    }

    fn read(folder: &Path) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Head {
            format: String,
            version: u64,
        }

        let path = folder.join(MANIFEST_FILE);
        fs::metadata(folder).map_err(Error::file(folder))?;
        let text = fs::read(&path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Error::NotPartitioned(folder.into()),
            _ => Error::file(&path)(cause),
        })?;
        let unreadable = |error: serde_json::Error| match error.is_eof() {
            true => Error::damaged(&path, "it is truncated"),
            false => Error::damaged(&path, error),
        };
        let Head { format, version } = serde_json::from_slice(&text).map_err(unreadable)?;
        if format != FORMAT {
            return Err(Error::damaged(&path, format!("its format is {format:?}, not {FORMAT:?}")));
        }
        if version > FORMAT_VERSION {
            return Err(Error::Newer { path: folder.into(), version });
        }
        let manifest: Self = serde_json::from_slice(&text).map_err(unreadable)?;
        if manifest.is_possible() {
            Ok(manifest)
        } else {
            Err(Error::damaged(&path, "its sizes are impossible"))
        }
    }

    fn is_possible(&self) -> bool {
        let total = |size: fn(&PartSize) -> usize| self.parts.iter().map(size).fold(0, usize::saturating_add);
        (1..=MAX_NODES).contains(&total(|part| part.nodes))
            && total(|part| part.edges.saturating_add(part.halo_edges).saturating_add(part.halo_nodes))
                < 1 << 60
            && self
                .node_data
                .iter()
                .chain(&self.edge_data)
                .all(|table| table.row.checked_row_bytes().is_some())
    }
}

/// A folder that has all of its files, at their full sizes.
pub(crate) struct Folder {
    pub(crate) path: PathBuf,
    pub(crate) manifest: Manifest,
}

impl Folder {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let manifest = Manifest::read(path)?;
        for (name, &expected) in &manifest.files {
            let path = path.join(name);
            let found = fs::metadata(&path).map_err(|cause| match cause.kind() {
                io::ErrorKind::NotFound => Error::damaged(&path, "it is missing"),
                _ => Error::file(&path)(cause),
            })?;
            if found.len() != expected {
                let state = if found.len() < expected { "truncated" } else { "too long" };
                return Err(Error::damaged(
                    &path,
                    format!("it is {state}, with {} of {expected} bytes", found.len()),
                ));
            }
        }
        Ok(Self { path: path.into(), manifest })
    }

    /// Opens it only if it holds that very partition.
    pub(crate) fn open_copy(path: &Path, fingerprint: &str) -> Result<Self, Error> {
        let folder = Self::open(path)?;
        if folder.manifest.fingerprint == fingerprint { Ok(folder) } else { Err(folder.replaced()) }
    }

    /// Whether the folder was written by Whimbrel, in whatever version and state.
    pub(crate) fn is_ours(path: &Path) -> bool {
        let text = fs::read(path.join(MANIFEST_FILE)).unwrap_or_default();
        serde_json::from_slice(&text).is_ok_and(|json: serde_json::Value| json["format"] == FORMAT)
    }

    pub(super) fn map(&self, name: &str, row: &Layout, rows: usize) -> Result<Npy, Error> {
        let (path, shape) = (self.path.join(name), row.shape_of(rows));
        match Npy::open(&path) {
            Ok(array) if array.is(&row.dtype, &shape) => Ok(array),
            Err(error @ Error::File { .. }) => Err(error),
            _ => Err(Error::damaged(
                &path,
                format!("it is no array of type {} and shape {shape:?}", row.dtype),
            )),
        }
    }

    /// Passes on what was mapped, unless another partition took the folder's place meanwhile.
    pub(super) fn unchanged<T>(&self, mapped: T) -> Result<T, Error> {
        let is_same = Manifest::read(&self.path)?.fingerprint == self.manifest.fingerprint;
        if is_same { Ok(mapped) } else { Err(self.replaced()) }
    }

    fn replaced(&self) -> Error {
        let cause = format!("{} now holds another partition", self.path.display());
        Error::input(cause, "leave a folder as it is while it is in use, and give every host the same one")
    }
}
