//! NumPy arrays of plain numbers, which most blocks are, with no pickle. NumPy is imported only to load one.
//!
//! The layout is that of a pickle with one buffer. In the pickle's place is MessagePack: whether the
//! array is writable, its type's character, its shape and its strides.

use pyo3::{
    buffer::PyUntypedBuffer,
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PySlice, PyTuple, PyType},
};

use super::{ARRAY, layout::Encoded, memory::Lent, read::Reader, write::Writer};

static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();

fn is_array(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (py, class) = (value.py(), value.get_type());
    if NDARRAY.get(py).is_none() && !(class.name()? == "ndarray" && class.module()? == "numpy") {
        return Ok(false);
    }
    Ok(class.is(NDARRAY.import(py, "numpy", "ndarray")?))
}

/// `None` for what takes a pickle: anything but a contiguous array, or a broadcast of one number.
pub(super) fn encode(value: &Bound<'_, PyAny>) -> PyResult<Option<Encoded>> {
    let py = value.py();
    if !is_array(value)? {
        return Ok(None);
    }
    let dtype = value.getattr(intern!(py, "dtype"))?;
    let character = dtype.getattr(intern!(py, "char"))?;
    if dtype.getattr(intern!(py, "isbuiltin"))?.extract::<u8>()? != 1
        || !"?bBhHiIlLqQefdFD".contains(character.extract::<&str>()?)
    {
        return Ok(None);
    }
    let Some(buffer) = PyUntypedBuffer::get(value).ok().filter(|buffer| buffer.len_bytes() > 0) else {
        return Ok(None);
    };
    let is_contiguous = buffer.is_c_contiguous() || buffer.is_fortran_contiguous();
    if !is_contiguous && buffer.strides().iter().any(|&stride| stride != 0) {
        return Ok(None);
    }
    let mut head = Writer::new();
    head.integer((is_contiguous || !buffer.readonly()).into());
    head.scalar(&character, 2);
    head.array(buffer.dimensions());
    buffer.shape().iter().for_each(|&length| head.integer(length as i64));
    head.array(buffer.dimensions());
    buffer.strides().iter().for_each(|&stride| head.integer(stride as i64));
    let data = match is_contiguous {
        true => Lent::of_buffer(buffer)?,
        false => Lent::of(&value.getattr(intern!(py, "flat"))?.get_item(PySlice::new(py, 0, 1, 1))?)?,
    };
    Ok(Some(Encoded::described(ARRAY, &head.finish()[1..], data)))
}

pub(super) struct Description<'py> {
    writable: bool,
    character: Bound<'py, PyAny>,
    shape: Bound<'py, PyTuple>,
    strides: Bound<'py, PyTuple>,
}

impl<'py> Description<'py> {
    pub(super) fn read(py: Python<'py>, head: &[u8]) -> PyResult<Self> {
        let mut reader = Reader::new(py, head, &[], 0);
        Ok(Self {
            writable: reader.object()?.is_truthy()?,
            character: reader.object()?,
            shape: PyTuple::new(py, reader.array()?)?,
            strides: PyTuple::new(py, reader.array()?)?,
        })
    }

    /// NumPy refuses a shape and strides that reach outside `data`.
    pub(super) fn over(self, data: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = data.py();
        let array = NDARRAY.import(py, "numpy", "ndarray")?.call1((
            self.shape,
            self.character,
            data,
            0,
            self.strides,
        ))?;
        if !self.writable {
            array.call_method1(intern!(py, "setflags"), (false,))?;
        }
        Ok(array)
    }
}
