//! The bindings under `whimbrel.graph`. Arrays cross as plain buffers, so nothing here needs NumPy.

mod folder;
mod loader;
mod served;

use std::{
    io,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
};

use pyo3::{
    exceptions::{PyFileExistsError, PyRuntimeError, PyValueError},
    prelude::*,
    types::PyMemoryView,
};
use whimbrel_graph::{Array, Element, Error, Fanout};

use crate::{
    client::errors,
    codec::{Lent, Memory},
    runtime::Origin,
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<folder::GraphBook>()?;
    module.add_class::<folder::GraphInput>()?;
    module.add_class::<folder::GraphPart>()?;
    module.add_class::<loader::GraphEpoch>()?;
    module.add_class::<loader::GraphLoader>()?;
    module.add_class::<loader::GraphSchedule>()?;
    module.add_class::<served::GraphSampler>()
}

fn raise(py: Python<'_>, error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Client(error) => errors::raise(py, error),
        Error::File { cause, .. } => io::Error::new(cause.kind(), message).into(),
        Error::Exists { .. } => PyFileExistsError::new_err(message),
        Error::Closed | Error::Serving(_) => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

fn wait<T: Send>(py: Python<'_>, work: impl Future<Output = Result<T, Error>> + Send) -> PyResult<T> {
    crate::runtime::block_on(py, work)?.map_err(|error| raise(py, error))
}

/// The package has made the buffer an aligned array of `int64`.
fn as_ids(buffer: &Lent) -> PyResult<&[i64]> {
    match buffer.is_empty() {
        true => Ok(&[]),
        false => bytemuck::try_cast_slice(buffer).map_err(|_| PyValueError::new_err("ids are not aligned")),
    }
}

fn copy_ids(array: &Bound<'_, PyAny>) -> PyResult<Vec<i64>> {
    Ok(as_ids(&Lent::of(array)?)?.to_vec())
}

fn fanout(count: Option<u32>) -> Fanout {
    count.map_or(Fanout::All, Fanout::Count)
}

type View<'py> = Bound<'py, PyMemoryView>;
/// Its bytes, type and shape.
type Described<'py> = (View<'py>, String, Vec<u64>);

fn view<T: Element + Send>(py: Python<'_>, numbers: Vec<T>) -> PyResult<View<'_>> {
    struct Numbers<T>(Vec<T>);

    impl<T: Element> Deref for Numbers<T> {
        type Target = [u8];

        fn deref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }

    impl<T: Element> DerefMut for Numbers<T> {
        fn deref_mut(&mut self) -> &mut [u8] {
            bytemuck::cast_slice_mut(&mut self.0)
        }
    }

    Memory::view(py, Numbers(numbers))
}

fn described(py: Python<'_>, array: Array) -> PyResult<Described<'_>> {
    let (dtype, shape) = (array.dtype().to_owned(), array.shape());
    Ok((Memory::view(py, array)?, dtype, shape))
}

/// Something that lives on the runtime, which a forked child may neither use nor drop.
struct Unforked<T>(Option<T>, Origin);

impl<T> Unforked<T> {
    fn new(value: T) -> Self {
        Self(Some(value), Origin::here())
    }

    fn get(&self) -> PyResult<&T> {
        self.0.as_ref().filter(|_| self.1.is_here()).ok_or_else(forked)
    }

    fn get_mut(&mut self) -> PyResult<&mut T> {
        self.0.as_mut().filter(|_| self.1.is_here()).ok_or_else(forked)
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        if !self.1.is_here() {
            let _ = ManuallyDrop::new(self.0.take());
        }
    }
}

fn forked() -> PyErr {
    PyRuntimeError::new_err("this was made before the process forked\nhint: make the loader in the child")
}
