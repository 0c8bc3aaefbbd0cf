//! Turns calls and values into tasks. What will not pickle ends its own future, and no other.

use std::{collections::HashMap, mem, sync::Arc};

use pyo3::{
    exceptions::{PyException, PyTypeError, PyValueError},
    prelude::*,
    types::{PyDict, PyList, PyRange, PyTuple},
};
use rustc_hash::FxHashMap;
use whimbrel_client::raw::{FunctionHandle, Hold, Naming, NewTask, Scattered};
use whimbrel_protocol::{
    Blob, ClientId, Digest, Key,
    message::{Failure, Function, Runtime},
};

use super::{Connection, Future, Operation, Options, errors, key::to_key};
use crate::codec::{self, Arguments, Encoder, Input};

/// `map` hands its rows over in chunks, so that workers start while it encodes the rest. The first is
/// small, and they double from there.
const FIRST_CHUNK_ROWS: usize = 64;
const MAX_CHUNK_ROWS: usize = 2048;
const MAX_CHUNK_BYTES: usize = 1 << 20;

/// A Rust function that workers have registered under `name`, for `submit` and `map`.
#[pyclass(frozen, subclass, name = "native", module = "whimbrel")]
pub(super) struct Native(pub(super) Arc<Function>);

#[pymethods]
impl Native {
    #[new]
    fn new(name: &str) -> Self {
        Self(Arc::new(Function::new(Runtime::Native, name, Blob::default(), Blob::default())))
    }

    #[getter]
    fn __name__(&self) -> &str {
        &self.0.name
    }

    #[pyo3(signature = (*_args, **_kwargs))]
    fn __call__(&self, _args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
        let name = self.__repr__();
        Err(PyTypeError::new_err(format!(
            "{name} runs only on a worker\nhint: pass it to Client.submit or Client.map"
        )))
    }

    fn __getnewargs__(&self) -> (&str,) {
        (&self.0.name,)
    }

    fn __repr__(&self) -> String {
        format!("native({:?})", self.0.name)
    }
}

/// What the rows of one `submit` or `map` share.
pub(super) struct Call<'a, 'py> {
    pub(super) connection: &'a Connection,
    pub(super) function: &'a Bound<'py, PyAny>,
    pub(super) kwargs: Option<&'a Bound<'py, PyDict>>,
    pub(super) options: &'a Options,
    pub(super) pure: bool,
}

/// How the rows of a `map` are named.
pub(super) enum Keys<'py> {
    Automatic,
    Prefixed(String),
    Each(Bound<'py, PyList>),
}

impl<'py> Call<'_, 'py> {
    pub(super) fn submit(
        &self,
        args: &Bound<'py, PyTuple>,
        key: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, Future>> {
        let (py, connection) = (args.py(), self.connection);
        let client = connection.ready(py)?;
        let naming = self.naming(key.as_ref())?;
        let encoded = self.prepare(None).and_then(|(function, mut encoder)| {
            Ok((function, encoder.encode(&args.iter().collect::<Vec<_>>())?))
        });
        let hold = match encoded {
            Ok((function, arguments)) => {
                let task = self.task(naming, arguments, &mut HashMap::new())?;
                connection.raw().submit(&function, &self.options.0, task)
            }
            Err(error) => self.refuse(naming, failure(py, error)?),
        };
        Future::create(&client, hold, key)
    }

    pub(super) fn map(
        &self,
        iterables: &Bound<'py, PyTuple>,
        keys: &Keys<'py>,
        batch_rows: Option<usize>,
    ) -> PyResult<Bound<'py, PyList>> {
        let (py, connection) = (iterables.py(), self.connection);
        let client = connection.ready(py)?;
        let mut columns = iterables.iter().map(|column| column.try_iter()).collect::<PyResult<Vec<_>>>()?;
        // Any other iterable runs code between its rows, which may refill one object.
        let is_lazy = !iterables.iter().all(|column| {
            column.is_exact_instance_of::<PyList>()
                || column.is_exact_instance_of::<PyTuple>()
                || column.is_exact_instance_of::<PyRange>()
        });
        let prefix = if let Keys::Prefixed(prefix) = keys { Some(prefix.as_str()) } else { None };
        let renames = prefix.filter(|_| self.function.is_instance_of::<Native>());
        let mut prepared = match self.prepare(prefix) {
            Ok(prepared) => Ok(prepared),
            Err(error) => Err(failure(py, error)?),
        };
        let function = prepared.as_ref().ok().map(|(function, _)| function.clone());

        let futures = PyList::empty(py);
        let hand_over = |tasks: &mut Vec<NewTask>| -> PyResult<()> {
            let Some(function) = function.as_ref().filter(|_| !tasks.is_empty()) else { return Ok(()) };
            connection.ready(py)?;
            for hold in connection.raw().submit_many(function, &self.options.0, mem::take(tasks)) {
                futures.append(Future::create(&client, hold, None)?)?;
            }
            py.check_signals()
        };

        let (mut tasks, mut args, mut constants) = (Vec::new(), Vec::new(), HashMap::new());
        let (mut chunk_rows, mut chunk_bytes) = (batch_rows.unwrap_or(FIRST_CHUNK_ROWS), 0);
        'rows: for row in 0.. {
            args.clear();
            for column in &mut columns {
                let Some(item) = column.next() else { break 'rows };
                args.push(item?);
            }
            let key = match keys {
                Keys::Each(keys) => Some(keys.get_item(row).map_err(|_| too_few_keys(row))?),
                _ => None,
            };
            let naming = self.naming(key.as_ref())?;
            let encoded = match &mut prepared {
                Ok((_, encoder)) => {
                    if is_lazy {
                        encoder.forget_constants();
                    }
                    encoder.encode(&args).map_err(|error| failure(py, error))
                }
                Err(failure) => Err(Ok(Arc::clone(failure))),
            };
            match encoded {
                Ok(arguments) => {
                    chunk_bytes += arguments.bytes.len();
                    let mut task = self.task(naming, arguments, &mut constants)?;
                    if let (Some(prefix), Some(function)) = (renames, &function) {
                        rename(&mut task, prefix, function);
                    }
                    tasks.push(task);
                }
                Err(failure) => {
                    hand_over(&mut tasks)?;
                    futures.append(Future::create(&client, self.refuse(naming, failure?), key)?)?;
                }
            }
            if tasks.len() >= chunk_rows || chunk_bytes >= MAX_CHUNK_BYTES {
                hand_over(&mut tasks)?;
                (chunk_rows, chunk_bytes) = (batch_rows.unwrap_or(MAX_CHUNK_ROWS.min(chunk_rows * 2)), 0);
            }
        }
        hand_over(&mut tasks)?;
        Ok(futures)
    }

    pub(super) fn prepare(&self, name: Option<&str>) -> PyResult<(FunctionHandle, Encoder<'py>)> {
        let function = match (self.function.cast::<Native>(), name) {
            (Ok(native), _) => Arc::clone(&native.get().0),
            (_, Some(name)) => codec::encode_function_as(self.function, name)?,
            (_, None) => codec::encode_function(self.function)?,
        };
        let kwargs = self.kwargs.filter(|kwargs| !kwargs.is_empty());
        let encoder = Encoder::new(self.function.py(), function.runtime, kwargs)?;
        Ok((self.connection.define(function), encoder))
    }

    fn naming(&self, key: Option<&Bound<'py, PyAny>>) -> PyResult<Naming> {
        Ok(match key {
            Some(key) => Naming::Given(to_key(key)?),
            None if self.pure => Naming::Pure,
            None => Naming::Unique,
        })
    }

    pub(super) fn task(
        &self,
        naming: Naming,
        arguments: Arguments<'py>,
        constants: &mut HashMap<(Digest, u32), Hold>,
    ) -> PyResult<NewTask> {
        // An input that repeats arrives as one object, so equal objects are numbered apart.
        let (mut copies, mut counts) = (FxHashMap::default(), FxHashMap::default());
        let inputs = arguments.inputs.iter().map(|input| match input {
            Input::Future(future) => Future::hold_through(future, Some(self.connection)),
            Input::Constant(constant) => {
                let copy = *copies.entry(Arc::as_ptr(constant)).or_insert_with(|| {
                    *counts.entry(constant.digest).and_modify(|count| *count += 1).or_insert(0)
                });
                let submit = || self.constant(constant.value.clone(), copy);
                Ok(constants.entry((constant.digest, copy)).or_insert_with(submit).clone())
            }
        });
        let inputs = inputs.collect::<PyResult<_>>()?;
        Ok(NewTask { naming, arguments: arguments.bytes.into(), inputs, watched: true })
    }

    /// Each `copy` of one value has a key of its own.
    fn constant(&self, value: Blob, copy: u32) -> Hold {
        let core = self.connection.raw();
        if copy == 0 {
            return core.constant(value);
        }
        let code = copy.to_le_bytes().to_vec().into();
        let function = core.define(Function::new(Runtime::Constant, "constant", code, Blob::default()));
        let task =
            NewTask { naming: Naming::Pure, arguments: value, inputs: Default::default(), watched: true };
        core.submit(&function, &Arc::default(), task)
    }

    /// A hold on a task that was never sent.
    pub(super) fn refuse(&self, naming: Naming, failure: Arc<Failure>) -> Hold {
        let name = self.function.getattr("__name__").and_then(|name| name.extract::<String>());
        let naming = if matches!(naming, Naming::Pure) { Naming::Unique } else { naming };
        self.connection.raw().failed(name.as_deref().unwrap_or("task"), naming, failure)
    }
}

/// Ctrl-C is the caller's, and never a row's failure.
pub(super) fn failure(py: Python<'_>, error: PyErr) -> PyResult<Arc<Failure>> {
    if error.is_instance_of::<PyException>(py) {
        Ok(Arc::new(codec::encode_exception(py, &error)))
    } else {
        Err(error)
    }
}

fn too_few_keys(count: usize) -> PyErr {
    PyValueError::new_err(format!("key= lists {count} keys, and there are more rows than that"))
}

/// Spells out a key with another prefix, since workers find a Rust function by its own name.
fn rename(task: &mut NewTask, prefix: &str, function: &FunctionHandle) {
    let token = if matches!(task.naming, Naming::Pure) {
        let call = function.digest().then(Digest::of(&task.arguments));
        task.inputs.iter().fold(call, |token, input| token.then(input.key_digest()))
    } else {
        ClientId::random().0.as_u128().into()
    };
    task.naming = Naming::Given(Key::Text(format!("{prefix}-{token}").into()));
}

/// Puts `values` on workers, and gives the list of their futures.
pub(super) fn scatter(
    connection: &Bound<'_, Connection>,
    values: Vec<(Option<Bound<'_, PyAny>>, Bound<'_, PyAny>)>,
    hash: bool,
    workers: Vec<String>,
    broadcast: bool,
) -> PyResult<Operation> {
    let client = connection.get().ready(connection.py())?.unbind();
    let encode = |(key, value): (Option<Bound<'_, PyAny>>, Bound<'_, PyAny>)| {
        let naming = match key {
            Some(key) => Naming::Given(to_key(&key)?),
            None if hash => Naming::Pure,
            None => Naming::Unique,
        };
        let name = value.get_type().name()?.to_string();
        Ok(Scattered { name, naming, value: codec::encode_value(&value)?.into_vec().into() })
    };
    let values = values.into_iter().map(encode).collect::<PyResult<_>>()?;
    Ok(Operation::new(connection.get().raw().scatter(values, workers, broadcast), move |py, holds| {
        let holds = holds.map_err(|error| errors::raise(py, error))?;
        let futures = holds.into_iter().map(|hold| Future::create(client.bind(py), hold, None));
        Ok(PyList::new(py, futures.collect::<PyResult<Vec<_>>>()?)?.into_any().unbind())
    }))
}
