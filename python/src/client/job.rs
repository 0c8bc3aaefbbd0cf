//! The bindings under `whimbrel.Job`, and the causes of failures as plain Python data.

use std::{collections::HashMap, sync::Arc, time::UNIX_EPOCH};

use pyo3::{
    IntoPyObjectExt,
    exceptions::PyException,
    prelude::*,
    types::{PyDict, PyList},
};
use whimbrel_client::{
    Error, Job,
    raw::{JobRow, LoadedRow, Naming, NewJob},
};
use whimbrel_protocol::{
    Digest,
    message::{Cause, Causes, Example, Function, JobAsk, JobInfo, JobReply},
};

use super::{
    Connection, Future, Operation, Options, errors,
    key::from_key,
    submit::{Call, Native},
};
use crate::codec::{self, CONSTANT_FROM_BYTES, Encoder, write::Writer};

#[pyclass(frozen, name = "Job", module = "whimbrel._core")]
pub(super) struct JobHandle(Job);

fn operation<T: Send + 'static>(
    work: impl std::future::Future<Output = Result<T, Error>> + Send + 'static,
    convert: impl FnOnce(Python<'_>, T) -> PyResult<Py<PyAny>> + Send + 'static,
) -> Operation {
    Operation::new(work, |py, outcome| convert(py, outcome.map_err(|error| errors::raise(py, error))?))
}

fn function_of(function: &Bound<'_, PyAny>) -> PyResult<Arc<Function>> {
    function
        .cast::<Native>()
        .map_or_else(|_| codec::encode_function(function), |native| Ok(native.get().0.clone()))
}

/// A Rust function has the identity that the Rust client gives it, so either can go on with its job.
fn identity_of(function: &Bound<'_, PyAny>) -> PyResult<Digest> {
    if let Ok(native) = function.cast::<Native>() {
        return Ok(native.get().0.digest.then(Digest::of(b"")));
    }
    let identity =
        function.py().import("whimbrel._jobs.identity")?.call_method1("of_function", (function,))?;
    Ok(Digest::of(identity.extract()?))
}

#[pymethods]
impl JobHandle {
    /// Encodes every row before it sends any. `identify` is asked about those that are not plain data.
    #[staticmethod]
    fn start<'py>(
        connection: &Connection,
        name: String,
        function: &Bound<'py, PyAny>,
        rows: &Bound<'py, PyAny>,
        identify: &Bound<'py, PyAny>,
        options: &Options,
        max_fails: Option<u64>,
    ) -> PyResult<Operation> {
        let py = function.py();
        connection.ready(py)?;
        let (encoded, identity) = (function_of(function)?, identity_of(function)?);
        let call = Call { connection, function, kwargs: None, options, pure: false };
        let brief = py.import("whimbrel._codec.brief")?.getattr("brief")?;
        let (mut encoder, mut constants) = (Encoder::new(py, encoded.runtime, None)?, HashMap::new());
        let mut encode = |row: Bound<'py, PyAny>| -> PyResult<JobRow> {
            // Any other iterable runs code between its rows, which may refill one object.
            if !rows.is_exact_instance_of::<PyList>() {
                encoder.forget_constants();
            }
            let task =
                call.task(Naming::Unique, encoder.encode(std::slice::from_ref(&row))?, &mut constants)?;
            let identity = match Writer::new().plain(&row, CONSTANT_FROM_BYTES) && task.inputs.is_empty() {
                true => Digest::of(&task.arguments),
                false => Digest::of(identify.call1((&row,))?.extract()?),
            };
            let text = brief.call1((row,))?.extract()?;
            Ok(JobRow { identity, text, arguments: task.arguments, inputs: task.inputs })
        };
        let rows = rows.try_iter()?.map(|row| encode(row?)).collect::<PyResult<_>>()?;
        let (function, options) = (connection.define(encoded), options.0.clone());
        let started =
            connection.raw().start_job(NewJob { name, function, identity, options, max_fails }, rows);
        Ok(operation(started, |py, job| Self(job).into_py_any(py)))
    }

    #[staticmethod]
    fn find(connection: &Connection, name: String) -> Operation {
        operation(Job::find(connection.raw().clone(), name), |py, job| job.map(Self).into_py_any(py))
    }

    #[staticmethod]
    fn names(connection: &Connection) -> Operation {
        operation(connection.raw().ask_job(JobAsk::List), |py, reply| {
            let jobs = if let JobReply::Jobs(jobs) = reply { jobs } else { Vec::new() };
            Vec::from_iter(jobs.into_iter().map(|job| job.name)).into_py_any(py)
        })
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    fn info(&self, wait: bool) -> Operation {
        let job = self.0.clone();
        operation(async move { if wait { job.wait().await } else { job.info().await } }, info)
    }

    fn futures<'py>(&self, py: Python<'py>, connection: &Connection) -> PyResult<Vec<Bound<'py, Future>>> {
        let client = connection.ready(py)?;
        self.0.holds().into_iter().map(|hold| Future::create(&client, hold, None)).collect()
    }

    /// For each row: its key, arguments, state, result, error, duration and worker.
    fn rows(&self) -> Operation {
        let job = self.0.clone();
        operation(async move { job.load(true).await }, |py, rows| {
            rows.into_iter().map(|loaded| row(py, loaded)).collect::<PyResult<Vec<_>>>()?.into_py_any(py)
        })
    }

    fn errors(&self) -> Operation {
        let job = self.0.clone();
        operation(async move { job.errors().await }, causes)
    }

    fn retry(&self, connection: &Connection, function: Option<Bound<'_, PyAny>>) -> PyResult<Operation> {
        let define =
            |function| PyResult::Ok((connection.define(function_of(&function)?), identity_of(&function)?));
        let (job, function) = (self.0.clone(), function.map(define).transpose()?);
        Ok(Operation::done(async move { job.retry_with(function).await.map(drop) }))
    }

    fn cancel(&self) -> Operation {
        let job = self.0.clone();
        Operation::done(async move { job.cancel().await.map(drop) })
    }

    fn forget(&self) -> Operation {
        let job = self.0.clone();
        Operation::done(async move { job.forget().await })
    }
}

/// The causes of these futures' failures, or for `None` of all that the scheduler knows.
#[pyfunction]
pub(super) fn find_causes(
    connection: &Connection,
    futures: Option<Vec<Bound<'_, Future>>>,
) -> PyResult<Operation> {
    let Some(futures) = futures else {
        return Ok(operation(connection.raw().ask_job(JobAsk::Errors(None)), |py, reply| {
            causes(py, if let JobReply::Causes(all) = reply { all } else { Vec::new() })
        }));
    };
    let holds = futures.iter().map(|future| Future::hold_through(future, Some(connection)));
    let holds = holds.collect::<PyResult<Vec<_>>>()?;
    // A future that was attached just now has yet to hear how it stands.
    let heard = connection.raw().sync();
    let find = async move {
        heard.await?;
        let mut found = Causes::default();
        for (hold, failure) in holds.iter().filter_map(|hold| Some((hold, hold.failure()?))) {
            found.add(&failure, || Example::of(&failure, || hold.key()));
        }
        Ok(found.finish())
    };
    Ok(operation(find, causes))
}

/// For each: its count, message, example arguments, their keys, and its traceback.
fn causes(py: Python<'_>, causes: Vec<Cause>) -> PyResult<Py<PyAny>> {
    let fields = |Cause { count, failure, examples }| {
        let keys = examples.iter().map(|example| from_key(py, &example.key)).collect::<PyResult<Vec<_>>>()?;
        let arguments = Vec::from_iter(examples.into_iter().map(|example| example.arguments));
        (count, &failure.message, arguments, keys, &failure.traceback).into_py_any(py)
    };
    causes.into_iter().map(fields).collect::<PyResult<Vec<_>>>()?.into_py_any(py)
}

fn row(py: Python<'_>, loaded: LoadedRow) -> PyResult<Py<PyAny>> {
    let arguments = match codec::decode_arguments(py, loaded.arguments(), &[]) {
        Ok((args, _)) if args.len() == 1 => args.get_item(0)?,
        Ok((args, _)) => args.into_any(),
        Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
        // They held a future or a large object, or need a package that this process lacks.
        Err(_) => loaded.info.arguments.as_str().into_bound_py_any(py)?,
    };
    let result = loaded.value().map(|value| codec::decode_value(py, value)).transpose()?;
    let info = loaded.info;
    let error = info.failure.as_ref().map(|failure| &failure.message);
    let duration = info.duration.map(|duration| duration.as_secs_f64());
    (info.key.to_string(), arguments, info.state.as_str(), result, error, duration, info.worker)
        .into_py_any(py)
}

fn info(py: Python<'_>, info: JobInfo) -> PyResult<Py<PyAny>> {
    let fields = PyDict::new(py);
    fields.set_item("name", &info.name)?;
    fields.set_item("function", &info.function)?;
    fields.set_item("state", info.state().as_str())?;
    fields.set_item("rows", info.rows())?;
    fields.set_item("pending", info.pending)?;
    fields.set_item("running", info.running)?;
    fields.set_item("finished", info.finished)?;
    fields.set_item("failed", info.failed)?;
    fields.set_item("cancelled", info.cancelled)?;
    fields.set_item("max_fails", info.max_fails)?;
    fields.set_item("halted", info.halted)?;
    fields.set_item("created", info.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64())?;
    fields.into_py_any(py)
}
