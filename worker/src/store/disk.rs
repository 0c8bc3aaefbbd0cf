//! Spill files. They have no names, so nothing is left of them however the worker ends.
//!
//! A large value gets a file to itself, which readers map. Small values, and large ones once
//! descriptors run short, are appended in chunks to one sparse file, and a chunk's blocks are given
//! back when its last value is freed.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, Weak},
};

use whimbrel_protocol::Blob;

use crate::linux;

const BLOCK_BYTES: u64 = 4096;
/// File systems limit the length of a file, holes included.
const MOST_PACK_BYTES: u64 = 1 << 40;

/// A file whose blocks are allocated, so that writing it cannot run out of space.
pub(super) fn reserved_file(directory: &Path, size_bytes: u64) -> io::Result<File> {
    let file = unnamed_file(directory)?;
    linux::allocate(&file, size_bytes)?;
    Ok(file)
}

fn unnamed_file(directory: &Path) -> io::Result<File> {
    fs::create_dir_all(directory)?;
    tempfile::tempfile_in(directory)
}

/// Where the next chunk goes.
#[derive(Default)]
pub(super) struct Disk {
    pack: Weak<File>,
    end: u64,
}

impl Disk {
    /// Appends a chunk, which `fill` writes into the file from the offset that it is given.
    pub(super) fn append(
        &mut self,
        directory: &Path,
        size_bytes: u64,
        fill: impl FnOnce(&File, u64) -> io::Result<()>,
    ) -> io::Result<Arc<Chunk>> {
        let pack = match self.pack.upgrade().filter(|_| self.end < MOST_PACK_BYTES) {
            Some(pack) => pack,
            None => {
                let pack = Arc::new(unnamed_file(directory)?);
                *self = Self { pack: Arc::downgrade(&pack), end: 0 };
                pack
            }
        };
        let chunk = Chunk { pack, offset: self.end, size_bytes: size_bytes.next_multiple_of(BLOCK_BYTES) };
        fill(&chunk.pack, chunk.offset)?;
        self.end += chunk.size_bytes;
        Ok(Arc::new(chunk))
    }
}

/// The values that were spilled in one write.
pub(super) struct Chunk {
    pack: Arc<File>,
    offset: u64,
    size_bytes: u64,
}

#[cfg(test)]
impl Chunk {
    pub(super) fn file(&self) -> &File {
        &self.pack
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // Where holes cannot be made, the space comes back when the whole file is closed.
        let _ = linux::punch_hole(&self.pack, self.offset, self.size_bytes);
    }
}

/// One value in a chunk.
#[derive(Clone)]
pub(crate) struct Packed {
    pub(super) chunk: Arc<Chunk>,
    pub(super) offset: u64,
    pub(super) size_bytes: u64,
}

impl Packed {
    pub(crate) fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub(super) fn read(&self) -> io::Result<Blob> {
        read(&self.chunk.pack, self.chunk.offset + self.offset, self.size_bytes)
    }
}

pub(super) fn read(file: &File, offset: u64, size_bytes: u64) -> io::Result<Blob> {
    let mut bytes = vec![0; size_bytes as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes.into())
}

pub(super) fn free_bytes(directory: &Path) -> u64 {
    rustix::fs::statvfs(directory).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// For a folder that only the first spill will make.
pub(super) fn free_bytes_above(directory: &Path) -> u64 {
    free_bytes(directory.ancestors().find(|place| place.exists()).unwrap_or(Path::new(".")))
}

/// Copies the start of one file to an offset in another. Neither file's position moves.
pub(super) fn copy(from: &File, to: &File, offset: u64, size_bytes: u64) -> io::Result<()> {
    const STEP_BYTES: u64 = 512 << 10;
    let mut buffer = vec![0; size_bytes.min(STEP_BYTES) as usize];
    for done in (0..size_bytes).step_by(STEP_BYTES as usize) {
        let part = &mut buffer[..(size_bytes - done).min(STEP_BYTES) as usize];
        from.read_exact_at(part, done)?;
        to.write_all_at(part, offset + done)?;
    }
    Ok(())
}
