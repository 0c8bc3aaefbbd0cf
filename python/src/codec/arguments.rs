//! A task's arguments, with its futures and large constants taken out as inputs.
//!
//! Equal plain arguments give equal bytes in any process, and different ones never do.

use std::sync::Arc;

use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
    types::{PyByteArray, PyBytes, PyDict, PyFrozenSet, PyList, PySet, PyTuple},
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use whimbrel_protocol::{Blob, Digest, message::Runtime, value::MESSAGE_PACK};

use super::{
    EXTENDED, encode_value,
    read::{Reader, malformed},
    write::{Escape, MAX_DEPTH, Writer},
};
use crate::client::Future;

/// An argument of this size travels as an input of its own, so that it crosses each link once.
pub(crate) const CONSTANT_FROM_BYTES: usize = 64 << 10;

const MAX_REMEMBERED_CONSTANTS: usize = 64;

type Object<'py> = Bound<'py, PyAny>;

pub(crate) struct Arguments<'py> {
    pub(crate) bytes: Vec<u8>,
    /// `bytes` refers to these by position, and says nothing else about them.
    pub(crate) inputs: SmallVec<[Input<'py>; 2]>,
}

#[derive(Clone)]
pub(crate) enum Input<'py> {
    Future(Bound<'py, Future>),
    Constant(Arc<Constant>),
}

/// The arguments of a `Runtime::Constant` task, and their hash.
pub(crate) struct Constant {
    pub(crate) digest: Digest,
    pub(crate) value: Blob,
}

impl Constant {
    pub(crate) fn new(value: Vec<u8>) -> Arc<Self> {
        Arc::new(Self { digest: Digest::of(&value), value: value.into() })
    }
}

/// Encodes the calls of one `submit` or `map`. A large object that repeats is encoded once.
pub(crate) struct Encoder<'py> {
    native: bool,
    keywords: Option<Arguments<'py>>,
    /// By address. Holding each object keeps its address from being used again.
    constants: FxHashMap<usize, (Object<'py>, Arc<Constant>)>,
}

struct Draft<'py> {
    writer: Writer,
    inputs: SmallVec<[Input<'py>; 2]>,
}

impl<'py> Draft<'py> {
    fn input(&mut self, input: Input<'py>) {
        self.writer.input(self.inputs.len());
        self.inputs.push(input);
    }

    fn finish(self) -> Arguments<'py> {
        Arguments { bytes: self.writer.finish(), inputs: self.inputs }
    }
}

impl<'py> Encoder<'py> {
    pub(crate) fn new(
        _: Python<'py>,
        runtime: Runtime,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Self> {
        Self::with_keywords(runtime, kwargs)
    }

    fn with_keywords(runtime: Runtime, kwargs: Option<&Bound<'py, PyDict>>) -> PyResult<Self> {
        let mut encoder = Self {
            native: matches!(runtime, Runtime::Native | Runtime::Command),
            keywords: None,
            constants: FxHashMap::default(),
        };
        if let Some(kwargs) = kwargs.filter(|kwargs| !kwargs.is_empty()) {
            if encoder.native {
                let names = kwargs.keys();
                return Err(PyTypeError::new_err(format!(
                    "a Rust function takes no keyword arguments: {names}"
                )));
            }
            let mut draft = Draft { writer: Writer::new(), inputs: SmallVec::new() };
            encoder.map(&mut draft, kwargs, 0)?;
            encoder.keywords = Some(draft.finish());
        }
        Ok(encoder)
    }

    pub(crate) fn encode(&mut self, args: &[Object<'py>]) -> PyResult<Arguments<'py>> {
        // The keywords' inputs come first, so that their bytes are the same in each call.
        let inputs = self.keywords.as_ref().map(|keywords| keywords.inputs.clone()).unwrap_or_default();
        let mut draft = Draft { writer: Writer::new(), inputs };
        self.array(&mut draft, args, 0)?;
        if let Some(keywords) = &self.keywords {
            draft.writer.append(&keywords.bytes);
        }
        Ok(draft.finish())
    }

    /// For a caller that cannot promise that the objects of earlier calls are unchanged.
    pub(crate) fn forget_constants(&mut self) {
        self.constants.clear();
    }

    fn array(&mut self, draft: &mut Draft<'py>, items: &[Object<'py>], depth: usize) -> PyResult<()> {
        draft.writer.array(items.len());
        items.iter().try_for_each(|item| self.item(draft, item, depth))
    }

    fn map(&mut self, draft: &mut Draft<'py>, dict: &Bound<'py, PyDict>, depth: usize) -> PyResult<()> {
        // Pickling runs user code, which may change the dict.
        let items: SmallVec<[_; 4]> = dict.iter().collect();
        draft.writer.map(items.len());
        for (key, value) in items {
            if self.native {
                self.item(draft, &key, depth)?;
            } else if !draft.writer.plain(&key, CONSTANT_FROM_BYTES) {
                self.whole(draft, &key)?;
            }
            self.item(draft, &value, depth)?;
        }
        Ok(())
    }

    fn item(&mut self, draft: &mut Draft<'py>, object: &Object<'py>, depth: usize) -> PyResult<()> {
        if draft.writer.scalar(object, CONSTANT_FROM_BYTES) {
            return Ok(());
        }
        if let Ok(future) = object.cast::<Future>() {
            draft.input(Input::Future(future.clone()));
        } else if let Some((_, constant)) = self.constants.get(&object.as_ptr().addr()) {
            draft.input(Input::Constant(constant.clone()));
        } else if depth > MAX_DEPTH {
            return Err(PyValueError::new_err(format!(
                "an argument contains itself, or is nested more than {MAX_DEPTH} deep"
            )));
        } else if self.native {
            self.native_item(draft, object, depth)?;
        } else if !draft.writer.plain(object, CONSTANT_FROM_BYTES) {
            if holds_future(object) {
                self.container(draft, object, depth)?
            } else {
                self.whole(draft, object)?
            }
        }
        Ok(())
    }

    /// As in Dask, a subclass that holds futures arrives as its built-in base, but for a named tuple.
    fn container(&mut self, draft: &mut Draft<'py>, object: &Object<'py>, depth: usize) -> PyResult<()> {
        let py = object.py();
        if let Ok(dict) = object.cast::<PyDict>() {
            // An `OrderedDict` keeps its order apart from the `dict` beneath it.
            let ordered = py.get_type::<PyDict>().call1((dict,))?.cast_into()?;
            return self.map(draft, &ordered, depth + 1);
        }
        let mut items = object.try_iter()?.collect::<PyResult<Vec<_>>>()?;
        if object.is_instance_of::<PyTuple>() {
            if !object.is_exact_instance_of::<PyTuple>() && object.hasattr(intern!(py, "_make"))? {
                draft.writer.escape(Escape::NamedTuple);
                self.whole(draft, object.get_type().as_any())?;
            } else {
                draft.writer.escape(Escape::Tuple);
            }
        } else if !object.is_instance_of::<PyList>() {
            draft.writer.escape(if object.is_instance_of::<PySet>() {
                Escape::Set
            } else {
                Escape::FrozenSet
            });
            items.sort_by_cached_key(|item| {
                let name =
                    if item.is_instance_of::<Future>() { item.getattr("key") } else { Ok(item.clone()) };
                name.and_then(|name| name.repr()).map(|name| name.to_string()).ok()
            });
        }
        self.array(draft, &items, depth + 1)
    }

    fn whole(&mut self, draft: &mut Draft<'py>, object: &Object<'py>) -> PyResult<()> {
        let (value, carried) = super::carried::during(|| encode_value(object));
        draft.inputs.extend(carried.into_iter().map(|future| Input::Future(future.into_bound(object.py()))));
        let value = value?.into_vec();
        if value.len() < CONSTANT_FROM_BYTES {
            draft.writer.escape(Escape::Value);
            draft.writer.binary(&value);
        } else {
            self.constant(draft, object, value);
        }
        Ok(())
    }

    fn constant(&mut self, draft: &mut Draft<'py>, object: &Object<'py>, value: Vec<u8>) {
        if self.constants.len() == MAX_REMEMBERED_CONSTANTS {
            self.constants.clear();
        }
        let constant = Constant::new(value);
        self.constants.insert(object.as_ptr().addr(), (object.clone(), constant.clone()));
        draft.input(Input::Constant(constant));
    }

    fn native_item(&mut self, draft: &mut Draft<'py>, object: &Object<'py>, depth: usize) -> PyResult<()> {
        if depth == 0 && !holds_future(object) {
            let mut apart = Draft { writer: Writer::new(), inputs: SmallVec::new() };
            self.native_item(&mut apart, object, 1)?;
            // With inputs of its own, its positions would be wrong here.
            if apart.inputs.is_empty() {
                let value = apart.writer.finish();
                if value.len() < CONSTANT_FROM_BYTES {
                    draft.writer.append(&value);
                } else {
                    self.constant(draft, object, value);
                }
                return Ok(());
            }
        }
        if draft.writer.scalar(object, u32::MAX as usize) {
            Ok(())
        } else if let Ok(bytes) = object.cast::<PyByteArray>() {
            draft.writer.binary(&bytes.to_vec());
            Ok(())
        } else if let Ok(dict) = object.cast::<PyDict>() {
            self.map(draft, dict, depth + 1)
        } else if is_collection(object) {
            self.array(draft, &object.try_iter()?.collect::<PyResult<Vec<_>>>()?, depth + 1)
        } else {
            let simpler =
                object.py().import("whimbrel._codec.native")?.call_method1("simplify", (object,))?;
            self.item(draft, &simpler, depth + 1)
        }
    }
}

fn is_collection(object: &Object<'_>) -> bool {
    object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PySet>()
        || object.is_instance_of::<PyFrozenSet>()
}

/// Whether a future lies within lists, tuples, sets and the values of dicts.
fn holds_future(object: &Object<'_>) -> bool {
    let is_container = |object: &Object<'_>| object.is_instance_of::<PyDict>() || is_collection(object);
    if !is_container(object) {
        return false;
    }
    let mut seen = FxHashSet::default();
    let mut stack = vec![object.clone()];
    while let Some(container) = stack.pop() {
        let mut is_future = |item| {
            if is_container(&item) {
                if seen.insert(item.as_ptr().addr()) {
                    stack.push(item);
                }
                return false;
            }
            item.is_instance_of::<Future>()
        };
        let found = if let Ok(list) = container.cast::<PyList>() {
            list.iter().any(is_future)
        } else if let Ok(tuple) = container.cast::<PyTuple>() {
            tuple.iter().any(is_future)
        } else if let Ok(dict) = container.cast::<PyDict>() {
            dict.iter().any(|(_, value)| is_future(value))
        } else {
            container.try_iter().is_ok_and(|items| items.map_while(Result::ok).any(is_future))
        };
        if found {
            return true;
        }
    }
    false
}

pub(crate) fn decode_arguments<'py>(
    py: Python<'py>,
    bytes: &[u8],
    inputs: &[Object<'py>],
) -> PyResult<(Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>)> {
    let Some((&(MESSAGE_PACK | EXTENDED), rest)) = bytes.split_first() else {
        return Err(malformed("the format of the arguments is unknown"));
    };
    let mut reader = Reader::new(py, rest, inputs, 0);
    let args = PyTuple::new(py, reader.array()?)?;
    let kwargs = if reader.is_done() { None } else { Some(reader.object()?.cast_into()?) };
    Ok((args, kwargs))
}

/// The bytes of a call, and its inputs: futures, and the bytes of constants.
#[pyfunction]
#[pyo3(signature = (args, kwargs = None, native = false))]
pub(super) fn dump_arguments<'py>(
    py: Python<'py>,
    args: Vec<Object<'py>>,
    kwargs: Option<Bound<'py, PyDict>>,
    native: bool,
) -> PyResult<(Vec<u8>, Vec<Object<'py>>)> {
    let runtime = if native { Runtime::Native } else { Runtime::Python };
    let Arguments { bytes, inputs } = Encoder::new(py, runtime, kwargs.as_ref())?.encode(&args)?;
    let inputs = inputs.into_iter().map(|input| match input {
        Input::Future(future) => future.into_any(),
        Input::Constant(constant) => PyBytes::new(py, &constant.value).into_any(),
    });
    Ok((bytes, inputs.collect()))
}

#[pyfunction]
pub(super) fn load_arguments<'py>(
    py: Python<'py>,
    data: &[u8],
    inputs: Vec<Object<'py>>,
) -> PyResult<Object<'py>> {
    decode_arguments(py, data, &inputs)?.into_bound_py_any(py)
}
