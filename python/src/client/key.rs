//! Python's keys (text, numbers, and tuples of those) to and from the protocol's.

use std::fmt::Write;

use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    sync::PyOnceLock,
    types::{PyFloat, PyString, PyTuple},
};
use whimbrel_protocol::Key;

const MAX_DEPTH: usize = 32;

pub(crate) fn to_key(key: &Bound<'_, PyAny>) -> PyResult<Key> {
    if let Ok(text) = key.cast::<PyString>() {
        return Ok(Key::Text(text.to_str()?.into()));
    }
    let mut literal = String::new();
    spell(key, 0, &mut literal)?;
    Ok(Key::Literal(literal.into()))
}

pub(crate) fn from_key<'py>(py: Python<'py>, key: &Key) -> PyResult<Bound<'py, PyAny>> {
    static LITERAL_EVAL: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    match key {
        Key::Text(text) => Ok(PyString::new(py, text).into_any()),
        Key::Literal(literal) => LITERAL_EVAL.import(py, "ast", "literal_eval")?.call1((&**literal,)),
    }
}

/// Writes the `repr` of the plain value that `part` equals, so that NumPy's scalars name the same task.
fn spell(part: &Bound<'_, PyAny>, depth: usize, out: &mut String) -> PyResult<()> {
    let py = part.py();
    if let Ok(text) = part.cast::<PyString>() {
        let text = text.to_str()?;
        if text.bytes().all(|byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'\'' | b'\\')) {
            out.extend(["'", text, "'"]);
        } else {
            out.push_str(PyString::new(py, text).repr()?.to_str()?);
        }
    } else if let Ok(tuple) = part.cast::<PyTuple>()
        && depth < MAX_DEPTH
    {
        out.push('(');
        for (position, item) in tuple.iter().enumerate() {
            if position > 0 {
                out.push_str(", ");
            }
            spell(&item, depth + 1, out)?;
        }
        out.push_str(if tuple.len() == 1 { ",)" } else { ")" });
    } else if let Ok(float) = part.cast::<PyFloat>()
        && float.value().is_finite()
    {
        out.push_str(PyFloat::new(py, float.value()).repr()?.to_str()?);
    } else if let Ok(integer) = part.extract::<i64>() {
        write!(out, "{integer}").expect("a string takes any text");
    } else if let Ok(integer) = part.call_method0("__index__") {
        out.push_str(integer.repr()?.to_str()?);
    } else {
        let found = part.repr()?;
        return Err(PyTypeError::new_err(format!(
            "a key is text, a finite number or a tuple of those, not {found}"
        )));
    }
    Ok(())
}
