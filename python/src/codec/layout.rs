//! One run of bytes for a pickle and its buffers, made and taken apart without copying them.
//!
//! ```text
//! tag | buffer count | pickle length | each buffer's length | pickle | padding, buffer | ...
//! ```
//!
//! Counts and lengths are eight little-endian bytes. Each buffer is aligned from the tag.

use std::ops::Range;

use pyo3::prelude::*;
use whimbrel_protocol::value::PICKLE;

use super::{BUFFERED_PICKLE, memory::Lent, read::malformed};

/// Enough for any element type.
pub(super) const MIN_ALIGNMENT: usize = 16;

/// A shorter part is copied, since a write of its own would cost more.
const LEND_FROM_BYTES: usize = 32 << 10;

fn start_of_buffer(offset: usize, len: usize) -> Option<usize> {
    offset.checked_next_multiple_of(if len < 1024 { MIN_ALIGNMENT } else { 64 })
}

/// A value as bytes. It borrows the value's large buffers, so write it before the value changes.
pub(crate) struct Encoded {
    /// Runs of copied bytes, each followed by a lent one.
    lent: Vec<(Vec<u8>, Lent)>,
    tail: Vec<u8>,
    size: usize,
}

impl From<Vec<u8>> for Encoded {
    fn from(tail: Vec<u8>) -> Self {
        Self { lent: Vec::new(), size: tail.len(), tail }
    }
}

impl Encoded {
    pub(super) fn pickle(chunks: Vec<Lent>, buffers: Vec<Lent>) -> Self {
        let pickle_len: usize = chunks.iter().map(|chunk| chunk.len()).sum();
        let mut head = Vec::with_capacity(pickle_len.min(LEND_FROM_BYTES) + 64);
        if buffers.is_empty() {
            head.push(PICKLE);
        } else {
            head.push(BUFFERED_PICKLE);
            let lengths =
                [buffers.len(), pickle_len].into_iter().chain(buffers.iter().map(|buffer| buffer.len()));
            head.extend(lengths.flat_map(|len| (len as u64).to_le_bytes()));
        }
        let mut encoded = Self::from(head);
        chunks.into_iter().for_each(|chunk| encoded.push(chunk));
        buffers.into_iter().for_each(|buffer| encoded.push_aligned(buffer));
        encoded
    }

    /// One buffer, with `description` in place of a pickle.
    pub(super) fn described(tag: u8, description: &[u8], buffer: Lent) -> Self {
        let lengths = [1, description.len(), buffer.len()].map(|len| (len as u64).to_le_bytes());
        let mut encoded = Self::from([&[tag], lengths.as_flattened(), description].concat());
        encoded.push_aligned(buffer);
        encoded
    }

    fn push_aligned(&mut self, buffer: Lent) {
        let padding = start_of_buffer(self.size, buffer.len()).map_or(0, |start| start - self.size);
        self.tail.resize(self.tail.len() + padding, 0);
        self.size += padding;
        self.push(buffer);
    }

    pub(super) fn push(&mut self, part: Lent) {
        self.size += part.len();
        if part.len() < LEND_FROM_BYTES {
            self.tail.extend_from_slice(&part);
        } else {
            self.lent.push((std::mem::take(&mut self.tail), part));
        }
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.size as u64
    }

    /// Each part with its offset, in order and with no gaps. It needs no interpreter lock.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let parts =
            self.lent.iter().flat_map(|(copied, lent)| [&copied[..], &lent[..]]).chain([&self.tail[..]]);
        parts.filter(|part| !part.is_empty()).scan(0, |offset, part| {
            let start = *offset;
            *offset += part.len() as u64;
            Some((start, part))
        })
    }

    pub(crate) fn into_vec(self) -> Vec<u8> {
        if self.lent.is_empty() {
            return self.tail;
        }
        let mut bytes = Vec::with_capacity(self.size);
        self.parts().for_each(|(_, part)| bytes.extend_from_slice(part));
        bytes
    }
}

/// Where the pickle and its buffers lie in `bytes`, which start with the tag.
pub(super) fn take_apart(bytes: &[u8]) -> PyResult<(Range<usize>, Vec<Range<usize>>)> {
    let word = |index: usize| {
        let word = bytes.get(index.checked_mul(8)?.checked_add(1)?..)?.first_chunk()?;
        usize::try_from(u64::from_le_bytes(*word)).ok()
    };
    let span =
        |start: usize, len: usize| Some(start..start.checked_add(len).filter(|&end| end <= bytes.len())?);
    let parts = || {
        let count = word(0).filter(|&count| count < bytes.len())?;
        let pickle = span(1 + 8 * (count + 2), word(1)?)?;
        let mut end = pickle.end;
        let buffers = (0..count).map(|index| {
            let len = word(index + 2)?;
            span(start_of_buffer(end, len)?, len).inspect(|buffer| end = buffer.end)
        });
        Some((pickle, buffers.collect::<Option<_>>()?))
    };
    parts().ok_or_else(|| malformed("its buffers do not fit in it"))
}
