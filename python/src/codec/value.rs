//! Results and other whole values. An array arrives writable, and writing to it alters nothing stored.

use std::ops::{DerefMut, Range};

use pyo3::{
    prelude::*,
    sync::PyOnceLock,
    types::{PyBytes, PyList, PySlice},
};
use whimbrel_protocol::{
    Mapping,
    value::{LIST, MESSAGE_PACK, PICKLE, split_list},
};

use super::{
    ARRAY, BUFFERED_PICKLE, EXTENDED, array,
    layout::{Encoded, MIN_ALIGNMENT, take_apart},
    memory::{Lent, Memory},
    read::{Reader, malformed},
    write::{MAX_DEPTH, Writer},
};

const PICKLING: &str = "whimbrel._codec.pickling";

/// Larger plain data is pickled, which keeps one copy of each text that repeats.
const PLAIN_LIMIT_BYTES: usize = 1 << 20;

pub(crate) fn encode_value(value: &Bound<'_, PyAny>) -> PyResult<Encoded> {
    encode(value, false)
}

/// Like [`encode_value`], but fails for a value that holds memory of a GPU, which is to stay there.
pub(crate) fn encode_result(value: &Bound<'_, PyAny>) -> PyResult<Encoded> {
    encode(value, true)
}

fn encode(value: &Bound<'_, PyAny>, keeps_devices: bool) -> PyResult<Encoded> {
    let mut writer = Writer::new();
    if let Ok(bytes) = value.cast_exact::<PyBytes>()
        && (4096..u32::MAX as usize).contains(&bytes.as_bytes().len())
    {
        writer.binary_header(bytes.as_bytes().len());
        let mut encoded = Encoded::from(writer.finish());
        encoded.push(Lent::of(value)?);
        return Ok(encoded);
    }
    if writer.scalar(value, u32::MAX as usize) || writer.plain(value, PLAIN_LIMIT_BYTES) {
        return Ok(writer.finish().into());
    }
    array::encode(value)?.map_or_else(|| dump(value, keeps_devices), Ok)
}

pub(super) fn pickle(value: &Bound<'_, PyAny>) -> PyResult<Encoded> {
    dump(value, false)
}

fn dump(value: &Bound<'_, PyAny>, keeps_devices: bool) -> PyResult<Encoded> {
    static DUMP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (chunks, buffers): (Bound<PyList>, Bound<PyList>) =
        DUMP.import(value.py(), PICKLING, "dump")?.call1((value, keeps_devices))?.extract()?;
    let lend = |parts: Bound<PyList>| parts.iter().map(|part| Lent::of(&part)).collect::<PyResult<_>>();
    Ok(Encoded::pickle(lend(chunks)?, lend(buffers)?))
}

/// Copies what it needs of `bytes`.
pub(crate) fn decode_value<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    decode_at_depth(py, bytes, 0)
}

pub(super) fn decode_at_depth<'py>(
    py: Python<'py>,
    bytes: &[u8],
    depth: usize,
) -> PyResult<Bound<'py, PyAny>> {
    match bytes.split_first() {
        Some((&(MESSAGE_PACK | EXTENDED), rest)) => {
            let mut reader = Reader::new(py, rest, &[], depth);
            let value = reader.object()?;
            if reader.is_done() { Ok(value) } else { Err(malformed("bytes follow its end")) }
        }
        Some((&PICKLE, rest)) => unpickle(PyBytes::new(py, rest).into_any(), Vec::new()),
        Some((&(BUFFERED_PICKLE | ARRAY), _)) => {
            let mut copy = Vec::<u8>::with_capacity(bytes.len() + 64);
            let start = copy.as_ptr().addr().wrapping_neg() % 64;
            copy.resize(start, 0);
            copy.extend_from_slice(bytes);
            decode_in_place(py, copy, start..start + bytes.len())
        }
        Some((&LIST, rest)) => {
            let values = split_list(rest)
                .filter(|_| depth < MAX_DEPTH)
                .ok_or_else(|| malformed("its list does not fit in it"))?;
            let values = values.into_iter().map(|value| decode_at_depth(py, value, depth + 1));
            Ok(PyList::new(py, values.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        _ => Err(malformed("its format is unknown")),
    }
}

/// Makes no copy of the value's buffers. The mapping lives until the last of them is freed.
pub(crate) fn decode_mapping(
    py: Python<'_>,
    mapping: Mapping,
    size_bytes: u64,
) -> PyResult<Bound<'_, PyAny>> {
    let len = size_bytes as usize;
    let bytes = mapping.get(..len).ok_or_else(|| malformed("it ends too soon"))?;
    match bytes.first() {
        Some(&PICKLE) => decode_in_place(py, mapping, 0..len),
        Some(&(BUFFERED_PICKLE | ARRAY)) if bytes.as_ptr().addr().is_multiple_of(MIN_ALIGNMENT) => {
            decode_in_place(py, mapping, 0..len)
        }
        _ => decode_value(py, bytes),
    }
}

fn decode_in_place(
    py: Python<'_>,
    owner: impl DerefMut<Target = [u8]> + Send + 'static,
    value: Range<usize>,
) -> PyResult<Bound<'_, PyAny>> {
    let bytes = &owner[value.clone()];
    let (pickle, buffers) =
        if bytes[0] == PICKLE { (1..bytes.len(), Vec::new()) } else { take_apart(bytes)? };
    let array =
        (bytes[0] == ARRAY).then(|| array::Description::read(py, &bytes[pickle.clone()])).transpose()?;
    let view = Memory::view(py, owner)?;
    let slice = |part: Range<usize>| {
        let [start, end] = [part.start, part.end].map(|offset| (value.start + offset) as isize);
        view.get_item(PySlice::new(py, start, end, 1))
    };
    let mut buffers = buffers.into_iter().map(slice);
    match array {
        Some(array) => array.over(buffers.next().ok_or_else(|| malformed("an array has no buffer"))??),
        None => unpickle(slice(pickle)?, buffers.collect::<PyResult<_>>()?),
    }
}

fn unpickle<'py>(pickle: Bound<'py, PyAny>, buffers: Vec<Bound<'py, PyAny>>) -> PyResult<Bound<'py, PyAny>> {
    static LOAD: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    LOAD.import(pickle.py(), PICKLING, "load")?.call1((pickle, buffers))
}

/// About how much memory an object takes, for one that stays in its executor.
pub(crate) fn estimate_size(value: &Bound<'_, PyAny>) -> u64 {
    static ESTIMATE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let estimate = ESTIMATE.import(value.py(), "whimbrel._codec.sizes", "estimate_size");
    estimate.and_then(|estimate| estimate.call1((value,))?.extract()).unwrap_or(1024)
}
