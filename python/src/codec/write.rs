//! Writes plain Python data as MessagePack, with no call into Python.
//!
//! What MessagePack has no word for is written as an escape: the one byte that it leaves unused,
//! then an [`Escape`], then what that describes.

use pyo3::{
    intern,
    prelude::*,
    types::{
        PyBool, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PySlice, PyString, PyTuple,
    },
};
use rmp::encode::{self, ByteBuf};
use rustc_hash::FxHashSet;
pub(crate) use whimbrel_protocol::value::{ESCAPE, Escape};
use whimbrel_protocol::value::{INPUT_EXTENSION, MESSAGE_PACK};

use super::EXTENDED;

/// How deep containers may nest. Reading and writing recurse, so this bounds the stack.
pub(crate) const MAX_DEPTH: usize = 200;

/// A tag and the MessagePack behind it.
pub(crate) struct Writer {
    out: ByteBuf,
}

impl Default for Writer {
    fn default() -> Self {
        Self::new()
    }
}

impl Writer {
    pub(crate) fn new() -> Self {
        let mut out = ByteBuf::with_capacity(24);
        out.as_mut_vec().push(MESSAGE_PACK);
        Self { out }
    }

    pub(crate) fn finish(self) -> Vec<u8> {
        self.out.into_vec()
    }

    pub(crate) fn len(&self) -> usize {
        self.out.as_slice().len()
    }

    /// Appends what another writer finished with.
    pub(crate) fn append(&mut self, other: &[u8]) {
        let out = self.out.as_mut_vec();
        out[0] = out[0].max(other[0]);
        out.extend_from_slice(&other[1..]);
    }

    pub(crate) fn escape(&mut self, escape: Escape) {
        let out = self.out.as_mut_vec();
        out[0] = EXTENDED;
        out.extend_from_slice(&[ESCAPE, escape as u8]);
    }

    pub(super) fn integer(&mut self, number: i64) {
        let _infallible = encode::write_sint(&mut self.out, number);
    }

    pub(crate) fn array(&mut self, len: usize) {
        let _infallible = encode::write_array_len(&mut self.out, len as u32);
    }

    pub(crate) fn map(&mut self, len: usize) {
        let _infallible = encode::write_map_len(&mut self.out, len as u32);
    }

    pub(crate) fn binary_header(&mut self, len: usize) {
        let _infallible = encode::write_bin_len(&mut self.out, len as u32);
    }

    pub(crate) fn binary(&mut self, bytes: &[u8]) {
        self.binary_header(bytes.len());
        self.out.as_mut_vec().extend_from_slice(bytes);
    }

    pub(crate) fn input(&mut self, position: usize) {
        let [a, b, c, d] = (position as u32).to_be_bytes();
        let marker = rmp::Marker::FixExt4.to_u8();
        self.out.as_mut_vec().extend_from_slice(&[marker, INPUT_EXTENSION as u8, a, b, c, d]);
    }

    /// Writes an exact `None`, `bool`, `int` of 64 bits, `float`, or `str` or `bytes` of under
    /// `limit_bytes`. For all else it writes nothing and returns false.
    pub(crate) fn scalar(&mut self, object: &Bound<'_, PyAny>, limit_bytes: usize) -> bool {
        let out = &mut self.out;
        if object.is_exact_instance_of::<PyInt>() {
            match object.extract::<i64>() {
                Ok(number) => encode::write_sint(out, number).is_ok(),
                Err(_) => object.extract::<u64>().is_ok_and(|number| encode::write_uint(out, number).is_ok()),
            }
        } else if let Ok(text) = object.cast_exact::<PyString>() {
            text.to_str().is_ok_and(|text| text.len() < limit_bytes && encode::write_str(out, text).is_ok())
        } else if let Ok(number) = object.cast_exact::<PyFloat>() {
            encode::write_f64(out, number.value()).is_ok()
        } else if object.is_none() {
            encode::write_nil(out).is_ok()
        } else if let Ok(truth) = object.cast_exact::<PyBool>() {
            encode::write_bool(out, truth.is_true()).is_ok()
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            bytes.as_bytes().len() < limit_bytes && encode::write_bin(out, bytes.as_bytes()).is_ok()
        } else {
            false
        }
    }

    /// Writes a scalar, or exact built-in containers of scalars, if that takes under about
    /// `limit_bytes` and loses nothing. Otherwise it writes nothing and returns false.
    pub(crate) fn plain(&mut self, object: &Bound<'_, PyAny>, limit_bytes: usize) -> bool {
        let (tag, start) = (self.out.as_slice()[0], self.len());
        let written =
            Walk { writer: self, end: start + limit_bytes, seen: FxHashSet::default() }.item(object, 0);
        if !written {
            let out = self.out.as_mut_vec();
            out.truncate(start);
            out[0] = tag;
        }
        written
    }
}

struct Walk<'a> {
    writer: &'a mut Writer,
    end: usize,
    /// Mutable containers below the top. One that appears twice must arrive as one, which takes pickle.
    seen: FxHashSet<usize>,
}

impl Walk<'_> {
    /// Plain data may lie at any depth of the arguments, so it leaves room.
    const MAX_DEPTH: usize = 32;

    fn item(&mut self, object: &Bound<'_, PyAny>, depth: usize) -> bool {
        let Some(room) = self.end.checked_sub(self.writer.len()) else { return false };
        if self.writer.scalar(object, room) {
            return true;
        }
        if depth == Self::MAX_DEPTH {
            return false;
        }
        if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            self.writer.escape(Escape::Tuple);
            self.writer.array(tuple.len());
            tuple.len() < room && tuple.iter_borrowed().all(|item| self.item(&item, depth + 1))
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            self.writer.array(list.len());
            list.len() < room
                && self.first_sight(object, depth)
                && list.iter().all(|item| self.item(&item, depth + 1))
        } else if let Ok(dict) = object.cast_exact::<PyDict>() {
            self.writer.map(dict.len());
            dict.len() < room
                && self.first_sight(object, depth)
                && dict.iter().all(|(key, value)| self.item(&key, depth + 1) && self.item(&value, depth + 1))
        } else if let Ok(set) = object.cast_exact::<PySet>() {
            self.first_sight(object, depth) && self.sorted(Escape::Set, set.iter(), depth)
        } else if let Ok(set) = object.cast_exact::<PyFrozenSet>() {
            self.sorted(Escape::FrozenSet, set.iter(), depth)
        } else if object.is_exact_instance_of::<PySlice>() {
            let py = object.py();
            self.writer.escape(Escape::Slice);
            let parts = [intern!(py, "start"), intern!(py, "stop"), intern!(py, "step")];
            parts.into_iter().all(|part| object.getattr(part).is_ok_and(|part| self.item(&part, depth + 1)))
        } else {
            false
        }
    }

    fn first_sight(&mut self, object: &Bound<'_, PyAny>, depth: usize) -> bool {
        depth == 0 || self.seen.insert(object.as_ptr().addr())
    }

    /// A set's order differs from process to process, and a pure task's key must not.
    fn sorted<'py>(
        &mut self,
        kind: Escape,
        items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
        depth: usize,
    ) -> bool {
        self.writer.escape(kind);
        self.writer.array(items.len());
        let start = self.writer.len();
        let mut spans = Vec::new();
        for item in items {
            let from = self.writer.len();
            if !self.item(&item, depth + 1) {
                return false;
            }
            spans.push(from - start..self.writer.len() - start);
        }
        let out = self.writer.out.as_mut_vec();
        let unsorted = out.split_off(start);
        spans.sort_unstable_by_key(|span| &unsorted[span.clone()]);
        spans.into_iter().for_each(|span| out.extend_from_slice(&unsorted[span]));
        true
    }
}
