//! Writes a folder under a hidden name beside its place, and renames it once all is on disk.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufWriter, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use npyz::{DType, WriteOptions, WriterBuilder};
use tempfile::TempDir;
use xxhash_rust::xxh3::Xxh3;

use super::{
    FORMAT_VERSION, Folder, Manifest, PartSize, Table,
    manifest::{FORMAT, MANIFEST_FILE},
};
use crate::{Element, Error, rows::Layout};

/// Dropping it removes what it wrote.
pub(crate) struct Writer {
    target: PathBuf,
    overwrite: bool,
    /// Holds the new folder, and for a moment the one that it replaces.
    scratch: TempDir,
    files: BTreeMap<String, u64>,
    hash: Xxh3,
}

impl Writer {
    pub(crate) fn new(target: &Path, overwrite: bool) -> Result<Self, Error> {
        // Through a link, it is the folder that is replaced and not the link.
        let target =
            fs::canonicalize(target).or_else(|_| std::path::absolute(target)).map_err(Error::file(target))?;
        must_replace(&target, overwrite)?;
        let parent = target.parent().unwrap_or(&target);
        let device = |path| fs::metadata(path).map(|found| found.dev()).ok();
        if device(&*target).is_some_and(|own| Some(own) != device(parent)) {
            let cause = format!("{} is a mount point, so no folder can take its place", target.display());
            return Err(Error::input(cause, "give a new folder inside it"));
        }
        let scratch = fs::create_dir_all(parent)
            .and_then(|()| tempfile::Builder::new().prefix(".whimbrel-partial-").tempdir_in(parent))
            .map_err(Error::file(parent))?;
        Ok(Self { target, overwrite, scratch, files: BTreeMap::new(), hash: Xxh3::new() })
    }

    pub(crate) fn column<T: Element>(&mut self, name: &str, values: &[T]) -> Result<(), Error> {
        self.array(name, &Layout::of::<T>(), values.len(), [bytemuck::cast_slice(values)])
    }

    /// `pieces` are the bytes of that many rows.
    pub(crate) fn array<'a>(
        &mut self,
        name: &str,
        row: &Layout,
        rows: usize,
        pieces: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<(), Error> {
        let dtype = DType::Plain(row.dtype.parse().expect("a layout is checked where it comes in"));
        let options = WriteOptions::new_header_only().dtype(dtype).shape(&row.shape_of(rows));
        let header = options.writer(Vec::new()).write_header_only().map_err(Error::file(&self.target))?;
        let size_bytes = header.len() + rows * row.row_bytes();
        self.files.insert(name.into(), size_bytes as u64);
        self.file(name, &header, pieces)
    }

    fn file<'a>(
        &mut self,
        name: &str,
        head: &[u8],
        rest: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<(), Error> {
        let path = self.scratch.path().join("new").join(name);
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            let mut file = BufWriter::with_capacity(1 << 20, File::create(&path)?);
            let mut put = |bytes: &[u8]| {
                self.hash.update(bytes);
                file.write_all(bytes)
            };
            put(head)?;
            rest.into_iter().try_for_each(put)?;
            file.into_inner()?.sync_all()?;
            File::open(path.parent().unwrap_or(&path))?.sync_all()
        };
        write().map_err(Error::file(&self.target.join(name)))
    }

    pub(crate) fn finish(
        mut self,
        (halo, edge_cut): (u32, u64),
        parts: Vec<PartSize>,
        [node_data, edge_data]: [Vec<Table>; 2],
    ) -> Result<PathBuf, Error> {
        node_data.iter().chain(&edge_data).for_each(|table| self.hash.update(table.name.as_bytes()));
        let manifest = Manifest {
            format: FORMAT.into(),
            version: FORMAT_VERSION,
            fingerprint: format!("{:032x}", self.hash.digest128()),
            halo,
            edge_cut,
            parts,
            node_data,
            edge_data,
            files: std::mem::take(&mut self.files),
        };
        let text = serde_json::to_vec_pretty(&manifest).expect("a manifest has only text for keys");
        self.file(MANIFEST_FILE, &text, [&b"\n"[..]])?;

        let replaces = must_replace(&self.target, self.overwrite)?;
        let (new, old) = (self.scratch.path().join("new"), self.scratch.path().join("old"));
        let place = || {
            if replaces {
                fs::rename(&self.target, &old)?;
            }
            fs::rename(&new, &self.target).inspect_err(|_| drop(fs::rename(&old, &self.target)))?;
            File::open(self.target.parent().unwrap_or(&self.target))?.sync_all()
        };
        place().map_err(Error::file(&self.target))?;
        Ok(self.target)
    }
}

/// Whether a partition folder is in the way. Nothing else is ever replaced, but for an empty folder.
fn must_replace(target: &Path, overwrite: bool) -> Result<bool, Error> {
    let exists = |hint| Err(Error::Exists { path: target.into(), hint });
    match fs::read_dir(target).map(|mut entries| entries.next().is_none()) {
        Ok(true) => Ok(false),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        _ if !Folder::is_ours(target) => {
            exists("choose another place: only a partition folder is ever replaced")
        }
        _ if overwrite => Ok(true),
        _ => exists("choose another place, or replace it with overwrite=True or --overwrite"),
    }
}
