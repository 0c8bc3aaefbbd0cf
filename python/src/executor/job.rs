//! One job, from its bytes to its product.

use std::{sync::Arc, time::Instant};

use pyo3::{
    exceptions::{PyException, PyMemoryError},
    prelude::*,
};
use smallvec::SmallVec;
use whimbrel_protocol::{brief, message::Failure};
use whimbrel_worker::{
    executor::SHARED_VALUE_BYTES,
    process::{Definition, Given, Product, Started, Written},
};

use super::{held::Held, link::Link};
use crate::{
    codec::{self, Encoded},
    gang,
};

type Object<'py> = Bound<'py, PyAny>;

/// A job's value, as far as it can be prepared while it may still be interrupted.
pub(super) struct Returned<'py> {
    pub(super) value: Object<'py>,
    /// `None` for a value that stays resident.
    encoded: Option<Encoded>,
    actor: bool,
}

/// Calls the job's function. `start` leaves out the loading of that, since its imports say nothing of
/// the next task. The inputs are let go on return, so that their segments can be reused once the job
/// is reported. If it raises, `shown` is its arguments as text.
pub(super) fn call<'py>(
    py: Python<'py>,
    link: &Link,
    job: &Started<Held>,
    inputs: impl IntoIterator<Item = Given<Held>>,
    start: &mut Option<Instant>,
    shown: &mut String,
) -> PyResult<Object<'py>> {
    let (definition, version) = (&*job.definition, codec::code_version());
    let kept = definition.loaded.lock().as_ref().filter(|(then, _)| *then == version).map(|(_, f)| f.get(py));
    let mut inputs = inputs.into_iter().peekable();
    if kept.is_none() && inputs.peek().is_some() {
        codec::extend_path(py, &definition.function)?;
    }
    let began = *start.insert(Instant::now());
    // A script's class takes the state that was loaded last, and an input's is older than the function's.
    let objects = decode_inputs(py, inputs)?;
    let function = match kept {
        Some(function) => function,
        None => {
            *start = None;
            let loading = Instant::now();
            let function = load(py, link, definition, version)?;
            *start = Some(began + loading.elapsed());
            function
        }
    };
    let (args, kwargs) = codec::decode_arguments(py, &job.arguments, &objects)?;
    let value = match &link.endpoint.identity.rank {
        Some(spec) => gang::rank::call(spec, &function, args),
        None => function.call(args, kwargs.as_ref()),
    };
    value.inspect_err(|_| *shown = describe(py, &job.arguments, &objects).unwrap_or_default())
}

/// The arguments are decoded anew, since the function may have changed those that it was given.
fn describe<'py>(py: Python<'py>, arguments: &[u8], inputs: &[Object<'py>]) -> PyResult<String> {
    let call = codec::decode_arguments(py, arguments, inputs)?;
    Ok(brief::shorten(py.import("whimbrel._codec.brief")?.call_method1("brief_call", call)?.extract()?))
}

fn load<'py>(
    py: Python<'py>,
    link: &Link,
    definition: &Definition<Held>,
    version: u64,
) -> PyResult<Object<'py>> {
    let function = codec::load_function(py, &definition.function)?;
    if codec::is_reusable(&definition.function) {
        *definition.loaded.lock() = Some((version, link.bin.hold(function.clone())));
    }
    Ok(function)
}

fn decode_inputs<'py>(
    py: Python<'py>,
    inputs: impl Iterator<Item = Given<Held>>,
) -> PyResult<SmallVec<[Object<'py>; 4]>> {
    let mut objects = SmallVec::<[Object<'py>; 4]>::new();
    for input in inputs {
        let object = match input {
            Given::Bytes(bytes) => codec::decode_value(py, &bytes)?,
            Given::Mapped(mapping) => {
                let mapping = mapping?;
                let size_bytes = mapping.len() as u64;
                codec::decode_mapping(py, mapping, size_bytes)?
            }
            Given::Resident(resident) => resident.as_others_see_it(py)?,
            Given::Repeat(place) => objects[place].clone(),
        };
        objects.push(object);
    }
    Ok(objects)
}

impl<'py> Returned<'py> {
    /// What is on a GPU stays resident. So does what will not serialise, which fails only whoever asks for
    /// it from elsewhere.
    pub(super) fn encode(value: Object<'py>, actor: bool) -> PyResult<Self> {
        let py = value.py();
        let encoded = match (!actor).then(|| codec::encode_result(&value)).transpose() {
            Err(error)
                if error.is_instance_of::<PyException>(py) && !error.is_instance_of::<PyMemoryError>(py) =>
            {
                None
            }
            other => other?,
        };
        Ok(Self { value, encoded, actor })
    }

    /// For a value whose executor ends with its job.
    pub(super) fn as_bytes(value: Object<'py>) -> PyResult<Self> {
        Ok(Self { encoded: Some(codec::encode_value(&value)?), value, actor: false })
    }

    pub(super) fn product(&mut self, link: &Link) -> Result<Product<Held>, Arc<Failure>> {
        match self.encoded.take() {
            Some(encoded) => write(self.value.py(), link, encoded).map(Product::Written),
            None => {
                let size_bytes = codec::estimate_size(&self.value);
                Ok(Product::Resident {
                    object: link.bin.hold(self.value.clone()).actor(self.actor),
                    size_bytes,
                })
            }
        }
    }
}

pub(super) fn write(py: Python<'_>, link: &Link, encoded: Encoded) -> Result<Written, Arc<Failure>> {
    if encoded.size_bytes() < SHARED_VALUE_BYTES {
        return Ok(Written::Bytes(encoded.into_vec().into()));
    }
    py.detach(|| link.endpoint.share(encoded.size_bytes(), encoded.parts()))
}
