//! Huge pages for segments, which fill, map and free several times faster than small ones.
//!
//! Linux gives shared memory none by default, but from 6.1 on it makes them when asked to collapse a
//! mapping. It maps one whole only at an address that is a multiple of its size.

use std::{
    fs::File,
    io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    ptr::{NonNull, null_mut},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rustix::{
    mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap},
    param::page_size,
};

pub(super) const HUGE_BYTES: u64 = 2 << 20;
const MADV_COLLAPSE: libc::c_int = 25;
/// A kernel that has no huge page to give may have searched for long, so this many requests are left out.
const REST: u32 = 256;

static RESTING: AtomicU32 = AtomicU32::new(0);

/// Asks for the huge pages that begin in a part of the file that is about to be written. A file is
/// written from its start, so what it has allocated already is left as it is.
pub(super) fn request(file: &File, to_write: Range<u64>) {
    let start = to_write.start.next_multiple_of(HUGE_BYTES);
    if start >= to_write.end {
        return;
    }
    let Ok(status) = file.metadata() else { return };
    let rounded_down = |bytes: u64| bytes - bytes % HUGE_BYTES;
    let start = start.max(rounded_down(status.blocks() * 512));
    let end = to_write.end.next_multiple_of(HUGE_BYTES).min(rounded_down(status.len()));
    if start < end
        && RESTING.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err()
        && collapse(file, start..end).is_err()
    {
        RESTING.store(REST, Relaxed);
    }
}

fn collapse(file: &File, range: Range<u64>) -> io::Result<()> {
    // Linux passes over a span with no page in it.
    range.clone().step_by(HUGE_BYTES as usize).try_for_each(|offset| file.write_all_at(&[0], offset))?;
    let memory = Aligned::map(file, range, MapFlags::SHARED)?;
    // SAFETY: the span is this mapping's own, and collapsing it changes no byte.
    match unsafe { libc::madvise(memory.0.as_ptr().cast(), memory.0.len(), MADV_COLLAPSE) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A readable and writable mapping of a file, at an address that suits huge pages.
#[derive(Debug)]
pub(super) struct Aligned(pub(super) NonNull<[u8]>);

// SAFETY: it owns its pages, as a box does, and gives only their address.
unsafe impl Send for Aligned {}
// SAFETY: as above.
unsafe impl Sync for Aligned {}

impl Aligned {
    /// The range is not empty.
    pub(super) fn map(file: &File, range: Range<u64>, flags: MapFlags) -> io::Result<Self> {
        let (len, slack) = ((range.end - range.start) as usize, HUGE_BYTES as usize);
        let whole_pages = len.next_multiple_of(page_size());
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, flags | MapFlags::NORESERVE);
        // SAFETY: the first call reserves fresh addresses, and the others stay within those.
        unsafe {
            let reserved =
                mmap_anonymous(null_mut(), whole_pages + slack, ProtFlags::empty(), MapFlags::PRIVATE)?;
            let before = reserved.addr().next_multiple_of(slack) - reserved.addr();
            let start = reserved.byte_add(before);
            let mapped = mmap(start, len, access, flags | MapFlags::FIXED, file, range.start);
            for (spare, len) in [(reserved, before), (start.byte_add(whole_pages), slack - before)] {
                let _empty = munmap(spare, len);
            }
            // A failure may have freed its addresses, which another thread may have taken since.
            mapped?;
            Ok(Self(NonNull::slice_from_raw_parts(NonNull::new_unchecked(start.cast()), len)))
        }
    }
}

impl Drop for Aligned {
    fn drop(&mut self) {
        // SAFETY: the span is this mapping's own, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Segment;

    #[test]
    fn asking_for_huge_pages_changes_no_byte_in_whatever_order_a_segment_is_written() {
        let value: Vec<u8> = (0..3 * HUGE_BYTES + 17).map(|at| (at % 251 + 1) as u8).collect();
        let pieces: Vec<_> = (0..).step_by(700_001).zip(value.chunks(700_001)).collect();
        for pieces in [pieces.clone(), pieces.into_iter().rev().collect()] {
            let segment = Segment::create().unwrap();
            segment.resize(value.len() as u64).unwrap();
            pieces.iter().for_each(|(offset, piece)| segment.write_at(piece, *offset).unwrap());
            let lease = segment.lease(value.len() as u64).unwrap();
            let mut first = lease.map().unwrap();
            assert!(*first == *value && first.as_ptr().addr().is_multiple_of(HUGE_BYTES as usize));
            first.fill(0);
            assert!(*lease.map().unwrap() == *value);
            drop(lease);
            assert!(segment.is_leased());
            drop(first);
            assert!(!segment.is_leased());
        }
    }
}
