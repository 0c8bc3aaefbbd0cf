//! Memory that crosses between Rust and Python without a copy. All of the codec's `unsafe` is here.

use std::{
    ffi::c_int,
    ops::{Deref, DerefMut},
    ptr::NonNull,
};

use pyo3::{buffer::PyUntypedBuffer, exceptions::PyBufferError, ffi, prelude::*, types::PyMemoryView};

/// The bytes of a Python object, which can neither move nor be freed while this lives.
pub(crate) struct Lent(PyUntypedBuffer);

impl Lent {
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::of_buffer(PyUntypedBuffer::get(object)?)
    }

    pub(crate) fn of_buffer(buffer: PyUntypedBuffer) -> PyResult<Self> {
        if buffer.is_c_contiguous() || buffer.is_fortran_contiguous() {
            Ok(Self(buffer))
        } else {
            Err(PyBufferError::new_err("a buffer that is not contiguous cannot be serialised"))
        }
    }
}

impl Deref for Lent {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the exporter keeps that many contiguous bytes in place until the buffer is
            // released. They are only ever copied, so a write by another thread tears the copy, as
            // it would tear one made by `pickle`, and nothing else.
            len => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), len) },
        }
    }
}

/// Bytes that Python may read and write, until the last view of them is gone.
#[pyclass(frozen, module = "whimbrel._core")]
pub(crate) struct Memory {
    bytes: NonNull<[u8]>,
    owner: NonNull<dyn DerefMut<Target = [u8]> + Send>,
}

// SAFETY: the owner is `Send`, and is touched only to drop it. Rust never reads the bytes.
unsafe impl Send for Memory {}
// SAFETY: a shared reference gives nothing but the address and length of the bytes.
unsafe impl Sync for Memory {}

impl Memory {
    /// A writable `memoryview` that keeps `owner` alive.
    pub(crate) fn view<'py>(
        py: Python<'py>,
        owner: impl DerefMut<Target = [u8]> + Send + 'static,
    ) -> PyResult<Bound<'py, PyMemoryView>> {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the box was leaked just now, so nothing else refers to it.
        let bytes = NonNull::from(&mut **unsafe { owner.as_mut() });
        PyMemoryView::from(Bound::new(py, Self { bytes, owner })?.as_any())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it came from a leaked box, and each view holds a reference to this object, so none is left.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(slf: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let bytes = slf.get().bytes;
        // SAFETY: Python passes a valid view. The call makes it hold `slf`, which owns the bytes.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(view, slf.as_ptr(), bytes.as_ptr().cast(), bytes.len() as isize, 0, flags)
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(slf.py())) }
    }
}
