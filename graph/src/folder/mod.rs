//! The partition folder, whose format `docs/graph.md` describes.
//!
//! Inside it a node is known by its *position*: the nodes of part 0 come first, in ascending order
//! of id, then those of part 1, and so on. So a position tells its part and its row there.

mod book;
mod manifest;
mod part;
mod writer;

use std::path::Path;

pub use self::{book::Book, manifest::FORMAT_VERSION, part::Part};
pub(crate) use self::{
    book::{BOOK_FILES, Column},
    manifest::{Folder, Manifest, PartSize, Table},
    part::{PartFiles, data_file, part_file},
    writer::Writer,
};
use crate::Error;

/// Maps one part of a partition folder.
pub fn load(folder: impl AsRef<Path>, part: usize) -> Result<Part, Error> {
    Part::open(&Folder::open(folder.as_ref())?, part)
}
