//! Node and edge data: arrays of any plain NumPy type, which are only ever copied row by row.

use std::{
    borrow::Cow,
    ops::{Deref, DerefMut},
};

use bytemuck::Pod;
use npyz::TypeStr;
use serde::{Deserialize, Serialize};

use crate::Error;

/// A number that data can be made of.
pub trait Element: Pod {
    /// Its name in NumPy's array interface.
    const DTYPE: &'static str;
}

macro_rules! elements {
    ($($number:ty: $dtype:literal),*) => {
        $(impl Element for $number { const DTYPE: &'static str = $dtype; })*
    };
}
elements!(i8: "|i1", i16: "<i2", i32: "<i4", i64: "<i8", f32: "<f4", f64: "<f8");
elements!(u8: "|u1", u16: "<u2", u32: "<u4", u64: "<u8");

const _: () = assert!(cfg!(target_endian = "little"), "arrays are mapped as they are stored");

/// The type and shape of one row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub(crate) dtype: String,
    pub(crate) shape: Vec<u64>,
}

impl Layout {
    pub(crate) fn of<T: Element>() -> Self {
        Self { dtype: T::DTYPE.into(), shape: Vec::new() }
    }

    /// `None` for a type that is not plain, and for rows that are empty or absurdly large.
    pub(crate) fn checked_row_bytes(&self) -> Option<usize> {
        let dtype: TypeStr = self.dtype.parse().ok()?;
        let item_bytes = dtype.num_bytes().filter(|_| !dtype.uses_pickled_array())? as u64;
        let bytes = self.shape.iter().try_fold(item_bytes, |bytes, &length| bytes.checked_mul(length))?;
        (1..=u32::MAX.into()).contains(&bytes).then_some(bytes as usize)
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.checked_row_bytes().expect("a layout is checked where it comes in")
    }

    pub(crate) fn shape_of(&self, rows: usize) -> Vec<u64> {
        [&[rows as u64], &self.shape[..]].concat()
    }
}

/// An array in C order, with one row for each node or edge.
#[derive(Clone)]
pub struct Rows<'a> {
    pub(crate) layout: Layout,
    pub(crate) count: usize,
    pub(crate) bytes: Cow<'a, [u8]>,
}

impl<'a> Rows<'a> {
    /// The first length in `shape` is the number of rows.
    pub fn new<T: Element>(values: &'a [T], shape: &[u64]) -> Result<Self, Error> {
        Self::from_bytes(bytemuck::cast_slice::<T, u8>(values), T::DTYPE, shape)
    }

    /// `dtype` is a type string of NumPy's array interface, such as `<f2`.
    pub fn from_bytes(bytes: impl Into<Cow<'a, [u8]>>, dtype: &str, shape: &[u64]) -> Result<Self, Error> {
        let refuse = |why: &str| {
            let cause = format!("an array of type {dtype} and shape {shape:?} {why}");
            Error::input(cause, "give an array of numbers, with one row for each node or edge")
        };
        let (&count, row) = shape.split_first().ok_or_else(|| refuse("has no rows"))?;
        let (layout, bytes) = (Layout { dtype: dtype.into(), shape: row.into() }, bytes.into());
        let row_bytes = layout.checked_row_bytes().ok_or_else(|| refuse("cannot be stored"))?;
        if count.checked_mul(row_bytes as u64) != Some(bytes.len() as u64) {
            return Err(refuse(&format!("cannot have {} bytes", bytes.len())));
        }
        Ok(Self { layout, count: count as usize, bytes })
    }

    pub fn dtype(&self) -> &str {
        &self.layout.dtype
    }

    pub fn shape(&self) -> Vec<u64> {
        self.layout.shape_of(self.count)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// All of the values, row after row, if they are of this type.
    pub fn values<T: Element>(&self) -> Option<&[T]> {
        bytemuck::try_cast_slice(&self.bytes).ok().filter(|_| self.dtype() == T::DTYPE)
    }
}

/// Rows that were fetched for a batch. It dereferences to their bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    layout: Layout,
    size_bytes: usize,
    /// Wide words, so that the bytes are aligned for every type.
    words: Vec<u128>,
}

impl Array {
    pub(crate) fn zeroed(layout: &Layout, rows: usize) -> Self {
        let size_bytes = rows * layout.row_bytes();
        Self { layout: layout.clone(), size_bytes, words: vec![0; size_bytes.div_ceil(size_of::<u128>())] }
    }

    pub fn dtype(&self) -> &str {
        &self.layout.dtype
    }

    pub fn shape(&self) -> Vec<u64> {
        self.layout.shape_of(self.size_bytes / self.layout.row_bytes())
    }

    /// All of the values, row after row, if they are of this type.
    pub fn values<T: Element>(&self) -> Option<&[T]> {
        (self.dtype() == T::DTYPE).then(|| bytemuck::cast_slice(self))
    }
}

impl Deref for Array {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.size_bytes]
    }
}

impl DerefMut for Array {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.size_bytes]
    }
}
