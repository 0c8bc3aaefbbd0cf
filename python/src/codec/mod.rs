//! Python objects to bytes and back: values, arguments, functions and exceptions.
//!
//! Plain data is written here with no call into Python. All else goes through `whimbrel._codec`,
//! which is imported on first use.

mod arguments;
mod array;
mod carried;
mod failure;
mod function;
mod layout;
mod memory;
mod read;
mod value;
mod witness;
pub(crate) mod write;

use pyo3::{prelude::*, types::PyBytes};

pub(crate) use self::{
    arguments::{Arguments, CONSTANT_FROM_BYTES, Encoder, Input, decode_arguments},
    failure::{decode_exception, encode_exception},
    function::{
        code_version, encode_function, encode_function_as, encode_shared, encode_stateless, extend_path,
        is_reusable, load_function,
    },
    layout::Encoded,
    memory::{Lent, Memory},
    value::{decode_mapping, decode_value, encode_result, encode_value, estimate_size},
};

/// The first byte of a pickle with buffers beside it. `layout` describes the rest.
const BUFFERED_PICKLE: u8 = whimbrel_protocol::value::PYTHON_ONLY;

/// The first byte of MessagePack that has escapes in it. `write` describes them.
const EXTENDED: u8 = whimbrel_protocol::value::ESCAPED;

/// The first byte of an array that needs no pickle. `array` describes the rest.
const ARRAY: u8 = EXTENDED + 1;

#[pyfunction]
fn dumps<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    let encoded = encode_value(value)?;
    PyBytes::new_with(value.py(), encoded.size_bytes() as usize, |out| {
        for (offset, part) in encoded.parts() {
            out[offset as usize..][..part.len()].copy_from_slice(part);
        }
        Ok(())
    })
}

#[pyfunction]
fn loads<'py>(py: Python<'py>, data: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    decode_value(py, data)
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(dumps, module)?)?;
    module.add_function(wrap_pyfunction!(loads, module)?)?;
    module.add_function(wrap_pyfunction!(arguments::dump_arguments, module)?)?;
    module.add_function(wrap_pyfunction!(arguments::load_arguments, module)?)?;
    module.add_function(wrap_pyfunction!(carried::carry, module)?)?;
    module.add_function(wrap_pyfunction!(function::forget_functions, module)?)?;
    module.add_function(wrap_pyfunction!(failure::dump_exception, module)?)?;
    module.add_function(wrap_pyfunction!(failure::load_exception, module)?)?;
    module.add_function(wrap_pyfunction!(function::dump_function, module)?)?;
    module.add_function(wrap_pyfunction!(function::load_code, module)?)
}
