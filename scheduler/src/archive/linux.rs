//! What only Linux has.

use std::fs::File;

use rustix::fs::{FallocateFlags, fallocate};

/// Gives a part of a file back to its disk, if the file system can.
pub(super) fn give_back(file: &File, offset: u64, size_bytes: u64) {
    let _ = fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, size_bytes);
}
