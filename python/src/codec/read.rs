//! Reads MessagePack, and the escapes of `write`, into Python objects. No input makes it panic.

use pyo3::{
    IntoPyObjectExt,
    exceptions::PyValueError,
    intern,
    prelude::*,
    types::{PyBytes, PyDict, PyFrozenSet, PyList, PySet, PySlice, PyString, PyTuple},
};
use rmp::Marker;
use smallvec::SmallVec;
use whimbrel_protocol::value::INPUT_EXTENSION;

use super::{
    value::decode_at_depth,
    write::{Escape, MAX_DEPTH},
};

type Object<'py> = Bound<'py, PyAny>;

pub(super) fn malformed(what: &str) -> PyErr {
    PyValueError::new_err(format!("a serialised value is malformed: {what}"))
}

pub(super) struct Reader<'a, 'py> {
    py: Python<'py>,
    rest: &'a [u8],
    inputs: &'a [Object<'py>],
    depth: usize,
    /// Within a map's key an array becomes a tuple, since a list cannot be hashed.
    in_key: bool,
}

impl<'a, 'py> Reader<'a, 'py> {
    pub(super) fn new(py: Python<'py>, rest: &'a [u8], inputs: &'a [Object<'py>], depth: usize) -> Self {
        Self { py, rest, inputs, depth, in_key: false }
    }

    pub(super) fn is_done(&self) -> bool {
        self.rest.is_empty()
    }

    pub(super) fn object(&mut self) -> PyResult<Object<'py>> {
        let py = self.py;
        match self.marker()? {
            Marker::FixPos(number) => number.into_bound_py_any(py),
            Marker::FixNeg(number) => number.into_bound_py_any(py),
            Marker::Null => Ok(py.None().into_bound(py)),
            Marker::True => true.into_bound_py_any(py),
            Marker::False => false.into_bound_py_any(py),
            Marker::U8 => u8::from_be_bytes(self.fixed()?).into_bound_py_any(py),
            Marker::U16 => u16::from_be_bytes(self.fixed()?).into_bound_py_any(py),
            Marker::U32 => u32::from_be_bytes(self.fixed()?).into_bound_py_any(py),
            Marker::U64 => u64::from_be_bytes(self.fixed()?).into_bound_py_any(py),
            Marker::I8 => i8::from_be_bytes(self.fixed()?).into_bound_py_any(py),
            Marker::I16 => i16::from_be_bytes(self.fixed()?).into_bound_py_any(py),
            Marker::I32 => i32::from_be_bytes(self.fixed()?).into_bound_py_any(py),
            Marker::I64 => i64::from_be_bytes(self.fixed()?).into_bound_py_any(py),
            Marker::F32 => f32::from_be_bytes(self.fixed()?).into_bound_py_any(py),
            Marker::F64 => f64::from_be_bytes(self.fixed()?).into_bound_py_any(py),
            marker @ (Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32) => {
                Ok(PyString::from_bytes(py, self.sized(marker)?)?.into_any())
            }
            marker @ (Marker::Bin8 | Marker::Bin16 | Marker::Bin32) => {
                Ok(PyBytes::new(py, self.sized(marker)?).into_any())
            }
            marker @ (Marker::FixArray(_) | Marker::Array16 | Marker::Array32) => {
                let items = self.items(marker)?;
                if self.in_key {
                    PyTuple::new(py, items)?.into_bound_py_any(py)
                } else {
                    Ok(PyList::new(py, items)?.into_any())
                }
            }
            marker @ (Marker::FixMap(_) | Marker::Map16 | Marker::Map32) => self.map(marker),
            Marker::FixExt4 if self.fixed()? == [INPUT_EXTENSION as u8] => {
                let position = u32::from_be_bytes(self.fixed()?) as usize;
                self.inputs
                    .get(position)
                    .cloned()
                    .ok_or_else(|| malformed("it names an input that is absent"))
            }
            Marker::Reserved => self.nested(Self::escaped),
            _ => Err(malformed("it has a MessagePack extension with no meaning in Python")),
        }
    }

    pub(super) fn array(&mut self) -> PyResult<SmallVec<[Object<'py>; 4]>> {
        match self.marker()? {
            marker @ (Marker::FixArray(_) | Marker::Array16 | Marker::Array32) => self.items(marker),
            // What a Rust client sends for `()`.
            Marker::Null => Ok(SmallVec::new()),
            _ => Err(malformed("an array was expected")),
        }
    }

    fn escaped(&mut self) -> PyResult<Object<'py>> {
        let py = self.py;
        let [byte] = self.fixed()?;
        match Escape::from_byte(byte).ok_or_else(|| malformed("it has an unknown escape"))? {
            Escape::Tuple => Ok(PyTuple::new(py, self.array()?)?.into_any()),
            Escape::Set => Ok(PySet::new(py, self.array()?)?.into_any()),
            Escape::FrozenSet => Ok(PyFrozenSet::new(py, self.array()?)?.into_any()),
            Escape::NamedTuple => {
                let class = self.object()?;
                class.call_method1(intern!(py, "_make"), (PyTuple::new(py, self.array()?)?,))
            }
            Escape::Slice => py.get_type::<PySlice>().call1((self.object()?, self.object()?, self.object()?)),
            Escape::Value => {
                let marker = self.marker()?;
                decode_at_depth(py, self.sized(marker)?, self.depth)
            }
        }
    }

    fn items(&mut self, marker: Marker) -> PyResult<SmallVec<[Object<'py>; 4]>> {
        let len = self.length(marker)?;
        self.nested(|reader| {
            let mut items = SmallVec::with_capacity(len.min(1 << 16));
            for _ in 0..len {
                items.push(reader.object()?);
            }
            Ok(items)
        })
    }

    fn map(&mut self, marker: Marker) -> PyResult<Object<'py>> {
        let len = self.length(marker)?;
        self.nested(|reader| {
            let dict = PyDict::new(reader.py);
            for _ in 0..len {
                let outer = std::mem::replace(&mut reader.in_key, true);
                let key = reader.object()?;
                reader.in_key = outer;
                dict.set_item(key, reader.object()?)?;
            }
            Ok(dict.into_any())
        })
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> PyResult<T>) -> PyResult<T> {
        // An escaped container takes two levels, and plain data may lie below the deepest future.
        if self.depth > 3 * MAX_DEPTH {
            return Err(malformed("it is nested too deeply"));
        }
        self.depth += 1;
        let read = read(self);
        self.depth -= 1;
        read
    }

    fn length(&mut self, marker: Marker) -> PyResult<usize> {
        Ok(match marker {
            Marker::FixStr(len) | Marker::FixArray(len) | Marker::FixMap(len) => len.into(),
            Marker::Str8 | Marker::Bin8 => u8::from_be_bytes(self.fixed()?).into(),
            Marker::Str16 | Marker::Bin16 | Marker::Array16 | Marker::Map16 => {
                u16::from_be_bytes(self.fixed()?).into()
            }
            Marker::Str32 | Marker::Bin32 | Marker::Array32 | Marker::Map32 => {
                u32::from_be_bytes(self.fixed()?) as usize
            }
            _ => return Err(malformed("a length was expected")),
        })
    }

    fn sized(&mut self, marker: Marker) -> PyResult<&'a [u8]> {
        let len = self.length(marker)?;
        self.rest.split_off(..len).ok_or_else(|| malformed("it ends too soon"))
    }

    fn marker(&mut self) -> PyResult<Marker> {
        self.fixed().map(|[byte]| Marker::from_u8(byte))
    }

    fn fixed<const N: usize>(&mut self) -> PyResult<[u8; N]> {
        let (first, rest) = self.rest.split_first_chunk().ok_or_else(|| malformed("it ends too soon"))?;
        self.rest = rest;
        Ok(*first)
    }
}
