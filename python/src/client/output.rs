//! What a client can see of its tasks: their output, logs, stacks and profile.

use pyo3::{IntoPyObjectExt, exceptions::PyValueError, prelude::*, types::PyBytes};
use whimbrel_client::{Error, Output, raw::Core};
use whimbrel_protocol::message::{
    Frame, Inspected, Inspection, LogLine, LogSubject, OutputRequest, ProfileQuery, Reply, Request, Stream,
};

use super::{
    Connection, Operation, errors,
    key::{from_key, to_key},
    query::WorkerContact,
};

/// What one call takes at most, so that a flood of output holds up no waiting caller.
const TAKEN_BYTES: usize = 32 << 20;

/// The output of a connection's tasks. It does not keep the connection open.
#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct OutputFeed(Output);

/// Its worker and number, its descriptor (0 for an event), its bytes, and whether all clients get it.
type Taken<'py> = ((u128, u64), u8, Bound<'py, PyBytes>, bool);

fn descriptor(stream: Stream) -> u8 {
    match stream {
        Stream::Event => 0,
        Stream::Stdout => 1,
        Stream::Stderr | Stream::Skipped => 2,
    }
}

#[pymethods]
impl OutputFeed {
    #[new]
    fn new(connection: &Connection) -> Self {
        Self(connection.raw().output())
    }

    fn has_unread(&self) -> bool {
        self.0.has_unread()
    }

    /// Waits until there may be something to take. `False` says that no more will come.
    fn wait(&self, py: Python<'_>) -> bool {
        py.detach(|| whimbrel_client::raw::block_on(std::pin::pin!(self.0.arrival()), None)) == Some(true)
    }

    fn take<'py>(&self, py: Python<'py>) -> Vec<Taken<'py>> {
        let (mut taken, mut size_bytes) = (Vec::new(), 0);
        while size_bytes < TAKEN_BYTES
            && let Some(piece) = self.0.try_next()
        {
            size_bytes += piece.cost_bytes();
            let id = (piece.id.worker.0.as_u128(), piece.id.number);
            taken.push((id, descriptor(piece.stream), PyBytes::new(py, &piece.bytes), piece.to_everyone));
        }
        taken
    }
}

/// Asks a connection's scheduler and workers.
#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct Inspector(Core);

fn frames(frames: Vec<Frame>) -> Vec<(String, String, u32, u32)> {
    frames.into_iter().map(|frame| (frame.function, frame.file, frame.line, frame.first_line)).collect()
}

fn lines(lines: Vec<LogLine>) -> Vec<(f64, String, String)> {
    lines.into_iter().map(|line| (line.time_s, line.level, line.message)).collect()
}

pub(super) fn operation<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
    convert: impl FnOnce(Python<'_>, T) -> PyResult<Py<PyAny>> + Send + 'static,
) -> Operation {
    Operation::new(work, |py, outcome| convert(py, outcome.map_err(|error| errors::raise(py, error))?))
}

fn unfitting() -> PyErr {
    PyValueError::new_err("the answer does not fit the question")
}

impl Inspector {
    /// The answer of each worker, or `None` for one that gave none.
    fn ask_each(&self, workers: Vec<Bound<'_, WorkerContact>>, inspection: Inspection) -> Operation {
        let (core, workers): (_, Vec<_>) =
            (self.0.clone(), workers.iter().map(|each| each.get().0.clone()).collect());
        let asking = async move {
            futures::future::join_all(workers.into_iter().map(|each| core.inspect(each, inspection.clone())))
                .await
        };
        Operation::new(asking, |py, answers| {
            let convert = |answer| match answer {
                Ok(Inspected::Log(log)) => lines(log).into_py_any(py),
                Ok(Inspected::Profile(samples)) => {
                    let samples =
                        samples.into_iter().map(|each| (each.function, frames(each.frames), each.count));
                    samples.collect::<Vec<_>>().into_py_any(py)
                }
                _ => Ok(py.None()),
            };
            answers.into_iter().map(convert).collect::<PyResult<Vec<_>>>()?.into_py_any(py)
        })
    }
}

#[pymethods]
impl Inspector {
    #[new]
    fn new(connection: &Connection) -> Self {
        Self(connection.raw().clone())
    }

    /// For each attempt that wrote: its worker, and its parts as descriptor and bytes.
    fn logs(&self, key: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let (core, subject) = (self.0.clone(), LogSubject::Task(to_key(key)?));
        Ok(operation(async move { core.logs(subject, false).await }, |py, logs| {
            let attempts = logs.attempts.into_iter().map(|log| {
                let parts = log.parts.iter().map(|part| match part.stream {
                    Stream::Skipped => (0, PyBytes::new(py, &part.bytes)),
                    stream => (descriptor(stream), PyBytes::new(py, &part.bytes)),
                });
                (log.worker, parts.collect::<Vec<_>>())
            });
            attempts.collect::<Vec<_>>().into_py_any(py)
        }))
    }

    fn stacks(&self, keys: Option<Vec<Bound<'_, PyAny>>>) -> PyResult<Operation> {
        let keys = keys.map(|keys| keys.iter().map(to_key).collect::<PyResult<_>>()).transpose()?;
        let core = self.0.clone();
        Ok(operation(async move { core.stacks(keys).await }, |py, stacks| {
            let stacks =
                stacks.into_iter().map(|(worker, key, all)| Ok((worker, from_key(py, &key)?, frames(all))));
            stacks.collect::<PyResult<Vec<_>>>()?.into_py_any(py)
        }))
    }

    fn profiles(
        &self,
        workers: Vec<Bound<'_, WorkerContact>>,
        start: Option<f64>,
        stop: Option<f64>,
    ) -> Operation {
        self.ask_each(
            workers,
            Inspection::Profile(ProfileQuery { function: None, start_s: start, stop_s: stop }),
        )
    }

    fn worker_logs(&self, workers: Vec<Bound<'_, WorkerContact>>) -> Operation {
        self.ask_each(workers, Inspection::Log)
    }

    fn scheduler_log(&self) -> Operation {
        operation(self.0.request(Request::Output(OutputRequest::SchedulerLog)), |py, reply| match reply {
            Reply::LogLines(log) => lines(log).into_py_any(py),
            _ => Err(unfitting()),
        })
    }
}
