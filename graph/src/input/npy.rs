//! A NumPy `.npy` file, mapped.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use memmap2::Mmap;
use npyz::{DType, NpyFile, NpyHeader, Order};

use crate::{Error, Rows};

/// A `.npy` file of a plain type. It must not be changed while it is open.
pub struct Npy {
    path: PathBuf,
    map: Mmap,
    /// Where the values begin.
    start: usize,
    header: NpyHeader,
    dtype: String,
}

impl Npy {
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let refuse =
            |why: String| Error::input(format!("{} {why}", path.display()), "write it with numpy.save");
        let file = File::open(path).map_err(Error::file(path))?;
        // SAFETY: the mapping is only read, and the type's docs ask that the file stay as it is.
        // Whimbrel itself replaces a folder by renaming, and never writes to a file that it has finished.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::file(path))?;
        let mut rest = &map[..];
        let header =
            NpyHeader::from_reader(&mut rest).map_err(|error| refuse(format!("is no .npy file: {error}")))?;
        let (dtype, item_bytes) = match header.dtype() {
            DType::Plain(dtype) if !dtype.uses_pickled_array() => (dtype.to_string(), dtype.num_bytes()),
            _ => return Err(refuse("holds objects or records, not numbers".into())),
        };
        let expected = header.len().saturating_mul(item_bytes.unwrap_or(usize::MAX) as u64);
        if expected != rest.len() as u64 {
            let state = if expected > rest.len() as u64 { "truncated" } else { "too long" };
            return Err(refuse(format!("is {state}: its values have {} of {expected} bytes", rest.len())));
        }
        Ok(Self { path: path.into(), start: map.len() - rest.len(), map, header, dtype })
    }

    /// The array as node or edge data. One in Fortran order is copied.
    pub fn rows(&self) -> Result<Rows<'_>, Error> {
        let shape = self.header.shape();
        let rows = match self.c_order() {
            None => Rows::from_bytes(self.bytes(), &self.dtype, shape),
            Some(order) => {
                let item_bytes = self.bytes().len() / self.header.len() as usize;
                let items = order.flat_map(|at| &self.bytes()[at * item_bytes..][..item_bytes]);
                Rows::from_bytes(items.copied().collect::<Vec<u8>>(), &self.dtype, shape)
            }
        };
        rows.map_err(|error| match error {
            Error::Input { cause, hint } => Error::input(format!("{}: {cause}", self.path.display()), hint),
            error => error,
        })
    }

    /// An array of one dimension, as node ids.
    pub fn ids(&self) -> Result<Vec<i64>, Error> {
        match self.header.shape() {
            [_] => self.integers(),
            _ => Err(self.wrong_shape("give ids as an array of one dimension")),
        }
    }

    /// The sources and destinations in an array of shape `(edges, 2)` or `(2, edges)`.
    pub fn edges(&self) -> Result<(Vec<i64>, Vec<i64>), Error> {
        match self.header.shape() {
            [2, 2] => {
                Err(self.wrong_shape("rows or columns could be the edges: give src and dst as two files"))
            }
            [_, 2] => Ok(self.integers()?.as_chunks().0.iter().map(|&[src, dst]| (src, dst)).unzip()),
            [2, _] => {
                let mut src = self.integers()?;
                let dst = src.split_off(src.len() / 2);
                Ok((src, dst))
            }
            _ => Err(self.wrong_shape("give edges of shape (n, 2) or (2, n), or src and dst as two files")),
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.map[self.start..]
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it can be used in place as an array of this type and shape.
    pub(crate) fn is(&self, dtype: &str, shape: &[u64]) -> bool {
        self.dtype == dtype
            && self.header.shape() == shape
            && self.header.order() == Order::C
            && self.start.is_multiple_of(16)
    }

    fn wrong_shape(&self, hint: &str) -> Error {
        Error::input(format!("{} has the shape {:?}", self.path.display(), self.header.shape()), hint)
    }

    /// Where each value lies in the file, in C order, unless that is the file's own order.
    fn c_order(&self) -> Option<impl Iterator<Item = usize>> {
        let axes = || self.header.shape().iter().zip(self.header.strides()).rev();
        let place = move |index: u64| {
            let step = |(rest, at), (length, stride)| (rest / length, at + rest % length * stride);
            axes().map(|(&length, &stride)| (length, stride)).fold((index, 0_u64), step).1 as usize
        };
        (self.header.order() == Order::Fortran && self.header.len() > 0)
            .then(|| (0..self.header.len()).map(place))
    }

    fn integers(&self) -> Result<Vec<i64>, Error> {
        macro_rules! widened {
            ($number:ty) => {{
                let values = NpyFile::with_header(self.header.clone(), self.bytes()).into_vec::<$number>();
                let widen = |value| i64::try_from(i128::from(value)).ok();
                values.map_err(Error::file(&self.path))?.into_iter().map(widen).collect()
            }};
        }
        let values: Option<Vec<i64>> = match &self.dtype[1..] {
            "i1" => widened!(i8),
            "i2" => widened!(i16),
            "i4" => widened!(i32),
            "i8" => widened!(i64),
            "u1" => widened!(u8),
            "u2" => widened!(u16),
            "u4" => widened!(u32),
            "u8" => widened!(u64),
            _ => None,
        };
        let values = values.ok_or_else(|| {
            let cause =
                format!("{} holds values of type {} that are no node ids", self.path.display(), self.dtype);
            Error::input(cause, "ids are integers that fit int64: save them with astype(\"int64\")")
        })?;
        Ok(match self.c_order() {
            Some(order) => order.map(|at| values[at]).collect(),
            None => values,
        })
    }
}
