//! The bytes of two arrays, for the length of one call.
//!
//! PyO3's own buffers ask for a format, which NumPy takes longer to write than a small allreduce takes.

use std::mem::MaybeUninit;

use pyo3::{exceptions::PyValueError, ffi, prelude::*};

/// Lives only while the interpreter lock is held at both its ends.
pub(super) struct Buffer<'a>(&'a mut ffi::Py_buffer);

impl<'a> Buffer<'a> {
    /// Shows `work` the bytes of `input`, and those of `output`, which no other thread may have.
    pub(super) fn lend<T>(
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        work: impl FnOnce(&[u8], &mut [u8]) -> T,
    ) -> PyResult<T> {
        let (mut first, mut second) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        let input = Buffer::of(input, &mut first, ffi::PyBUF_SIMPLE)?;
        let output = Buffer::of(output, &mut second, ffi::PyBUF_WRITABLE)?;
        let [(from, from_len), (into, into_len)] = [input.span(), output.span()];
        if from_len == 0 || into_len == 0 {
            return Ok(work(&[], &mut []));
        }
        if from.addr() < into.addr() + into_len && into.addr() < from.addr() + from_len {
            return Err(PyValueError::new_err("the input and the output overlap"));
        }
        // SAFETY: each exporter keeps that many contiguous bytes in place until its buffer is released,
        // and they do not overlap. A write to the input by another thread tears the numbers that are read
        // from it, as it would in NumPy, and nothing else.
        let (from, into) = unsafe {
            (std::slice::from_raw_parts(from, from_len), std::slice::from_raw_parts_mut(into, into_len))
        };
        Ok(work(from, into))
    }

    fn of(
        object: &Bound<'_, PyAny>,
        view: &'a mut MaybeUninit<ffi::Py_buffer>,
        flags: i32,
    ) -> PyResult<Self> {
        // SAFETY: we hold the interpreter lock, and the view is filled in if the call succeeds.
        unsafe {
            match ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) {
                0 => Ok(Self(view.assume_init_mut())),
                _ => Err(PyErr::fetch(object.py())),
            }
        }
    }

    fn span(&self) -> (*mut u8, usize) {
        (self.0.buf.cast(), self.0.len as usize)
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // SAFETY: the view was filled in, and `lend` holds the interpreter lock when it drops it.
        unsafe { ffi::PyBuffer_Release(self.0) }
    }
}
