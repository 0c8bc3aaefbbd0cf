//! The core client behind one `whimbrel.Client`, and the calls that Python makes on it.

use std::{collections::VecDeque, path::PathBuf, sync::Arc, time::Duration};

use parking_lot::Mutex;
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyConnectionError, PyTypeError, PyValueError},
    prelude::*,
    types::{PyBytes, PyDict, PyList, PyTuple, PyWeakrefReference},
};
use tokio::time::{Instant, sleep};
use whimbrel_client::{
    Error,
    raw::{Core, Event, FunctionHandle, Hold, Settings},
};
use whimbrel_protocol::{
    Address, Blob, HoldId, SchedulerFile, Secret, WorkerId,
    message::{Contact, Function, Request, Selection},
};

use super::{
    Future, Operation, Options, errors, gather,
    key::to_key,
    options::duration,
    query::{WorkerContact, ask},
    secret,
    submit::{self, Call, Keys},
};
use crate::{
    credentials::Credentials,
    runtime::{self, Origin},
};

/// So many functions stay defined after their last use, so that a loop does not send them again.
const RECENT_FUNCTIONS: usize = 8;
const FILE_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[pyclass(frozen, module = "whimbrel._core")]
pub(crate) struct Connection {
    core: Core,
    /// Weak, since the client owns the connection.
    client: Py<PyWeakrefReference>,
    recent: Mutex<VecDeque<(Arc<Function>, FunctionHandle)>>,
    origin: Origin,
}

impl Connection {
    pub(crate) fn raw(&self) -> &Core {
        &self.core
    }

    pub(crate) fn client<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.client.bind(py).upgrade().ok_or_else(|| errors::closed(py, "the client is closed"))
    }

    /// The client, once it has room for more tasks. It fails if the client has ended.
    pub(crate) fn ready<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if let Some(failure) = self.core.ended() {
            return Err(errors::closed(py, &failure.message));
        }
        if !self.core.has_room() {
            runtime::block_on(py, self.core.room())?;
        }
        self.client(py)
    }

    /// A future of this connection's client. With no `key`, the hold's is spelled on demand.
    pub(crate) fn future<'py>(
        &self,
        py: Python<'py>,
        hold: Hold,
        key: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, Future>> {
        Future::create(&self.client(py)?, hold, key)
    }

    pub(crate) fn define(&self, function: Arc<Function>) -> FunctionHandle {
        let mut recent = self.recent.lock();
        if let Some((_, handle)) = recent.iter().find(|(known, _)| Arc::ptr_eq(known, &function)) {
            return handle.clone();
        }
        let handle = self.core.define(Function::clone(&function));
        recent.truncate(RECENT_FUNCTIONS - 1);
        recent.push_front((function, handle.clone()));
        handle
    }

    fn holds(&self, futures: &[Bound<'_, Future>]) -> PyResult<Vec<Hold>> {
        futures.iter().map(|future| Future::hold_through(future, Some(self))).collect()
    }

    fn hold_ids(&self, py: Python<'_>, futures: &[Bound<'_, Future>]) -> PyResult<Vec<HoldId>> {
        self.core.hold_ids(&self.holds(futures)?).map_err(|error| errors::raise(py, error))
    }

    fn opening(
        client: &Bound<'_, PyAny>,
        target: impl std::future::Future<Output = PyResult<Address>> + Send + 'static,
        secret: Secret,
        connect_timeout: Duration,
    ) -> PyResult<Operation> {
        let client = PyWeakrefReference::new(client)?.unbind();
        let connect = async move {
            let address = target.await?;
            PyResult::Ok(
                Core::connect(address, secret, Settings { connect_timeout, ..Settings::default() }).await,
            )
        };
        Ok(Operation::new(connect, move |py, core: PyResult<Result<Core, Error>>| {
            let core = core?.map_err(|error| PyConnectionError::new_err(error.to_string()))?;
            Self { core, client, recent: Mutex::default(), origin: Origin::here() }.into_py_any(py)
        }))
    }
}

#[pymethods]
impl Connection {
    /// Whether this process runs tasks for the scheduler there, and so has all that it takes to connect.
    #[staticmethod]
    fn works_for(py: Python<'_>, address: &str) -> bool {
        address.parse().is_ok_and(|address| secret::known(py, &address).is_some())
    }

    #[staticmethod]
    fn open(
        client: &Bound<'_, PyAny>,
        address: &str,
        timeout: f64,
        credentials: Option<&Credentials>,
    ) -> PyResult<Operation> {
        let address = address.parse::<Address>().map_err(|error| PyValueError::new_err(error.to_string()))?;
        let secret = secret::find(client.py(), Some(&address), credentials)?;
        Self::opening(client, async move { Ok(address) }, secret, duration(timeout)?)
    }

    /// Waits for the file too, since a scheduler may be starting at the same time.
    #[staticmethod]
    fn open_file(
        client: &Bound<'_, PyAny>,
        path: PathBuf,
        timeout: f64,
        credentials: Option<&Credentials>,
    ) -> PyResult<Operation> {
        let timeout = duration(timeout)?;
        let read = async move {
            let start = Instant::now();
            loop {
                match SchedulerFile::read(&path)
                    .map_err(|error| PyConnectionError::new_err(error.to_string()))?
                {
                    Some(address) => return Ok(address),
                    None if start.elapsed() < timeout => sleep(FILE_POLL_INTERVAL).await,
                    None => {
                        let (path, hint) =
                            (path.display(), "start a scheduler with --scheduler-file and that path");
                        return Err(PyConnectionError::new_err(format!(
                            "{path} did not appear within {timeout:?}\nhint: {hint}"
                        )));
                    }
                }
            }
        };
        Self::opening(client, read, secret::find(client.py(), None, credentials)?, timeout)
    }

    #[getter(client)]
    fn owner<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.client(py)
    }

    #[getter]
    fn id(&self) -> String {
        self.core.id().to_string()
    }

    #[getter]
    fn cluster_id(&self) -> String {
        self.core.cluster().to_string()
    }

    #[getter]
    fn address(&self) -> String {
        self.core.address().to_string()
    }

    #[getter]
    fn dashboard_link(&self) -> Option<String> {
        self.core.dashboard_link()
    }

    fn write_scheduler_file(&self, path: PathBuf, address: String) -> PyResult<()> {
        let file = SchedulerFile { address, dashboard_link: self.core.dashboard_link() };
        file.write(&path).map_err(|error| match &error {
            whimbrel_protocol::Error::SchedulerFile { cause, .. } => {
                std::io::Error::new(cause.kind(), error.to_string()).into()
            }
            _ => PyConnectionError::new_err(error.to_string()),
        })
    }

    #[getter]
    fn is_open(&self) -> bool {
        self.origin.is_here() && self.core.ended().is_none()
    }

    fn submit<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
        key: Option<Bound<'py, PyAny>>,
        options: &Options,
        pure: bool,
    ) -> PyResult<Bound<'py, Future>> {
        Call { connection: self, function, kwargs, options, pure }.submit(args, key)
    }

    #[expect(clippy::too_many_arguments, reason = "they are those of Client.map")]
    fn map<'py>(
        &self,
        function: &Bound<'py, PyAny>,
        iterables: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
        key: Option<Bound<'py, PyAny>>,
        options: &Options,
        pure: bool,
        batch_size: Option<usize>,
    ) -> PyResult<Bound<'py, PyList>> {
        if iterables.is_empty() {
            return Err(PyTypeError::new_err("map needs at least one iterable"));
        }
        let keys = match key {
            None => Keys::Automatic,
            Some(key) if key.is_instance_of::<PyList>() => Keys::Each(key.cast_into()?),
            Some(prefix) => Keys::Prefixed(prefix.extract()?),
        };
        Call { connection: self, function, kwargs, options, pure }.map(iterables, &keys, batch_size)
    }

    fn scatter(
        slf: &Bound<'_, Self>,
        values: Vec<(Option<Bound<'_, PyAny>>, Bound<'_, PyAny>)>,
        hash: bool,
        workers: Vec<String>,
        broadcast: bool,
    ) -> PyResult<Operation> {
        submit::scatter(slf, values, hash, workers, broadcast)
    }

    /// The results of `items`, or None unless all of them are futures.
    fn gather(&self, items: Bound<'_, PyTuple>) -> PyResult<Option<Operation>> {
        gather::list(self, items)
    }

    fn cancel(&self, futures: Vec<Bound<'_, Future>>, force: bool) -> PyResult<()> {
        self.core.cancel(&self.holds(&futures)?, force);
        Ok(())
    }

    fn keep(&self, futures: Vec<Bound<'_, Future>>) -> PyResult<()> {
        self.core.keep(&self.holds(&futures)?);
        Ok(())
    }

    fn retry(&self, futures: Vec<Bound<'_, Future>>) -> PyResult<Operation> {
        Ok(Operation::done(self.core.retry(&self.holds(&futures)?)))
    }

    /// Ends once the scheduler has seen all that was sent before.
    fn flush(&self) -> Operation {
        Operation::done(self.core.sync())
    }

    fn workers(&self, at_least: u32) -> Operation {
        ask(&self.core, Request::Workers { at_least })
    }

    fn tasks(&self, keys: Option<Vec<Bound<'_, PyAny>>>) -> PyResult<Operation> {
        let selection = match keys {
            Some(keys) => Selection::Keys(keys.iter().map(to_key).collect::<PyResult<_>>()?),
            None => Selection::All,
        };
        Ok(ask(&self.core, Request::Tasks(selection)))
    }

    fn inspect(&self, target: String) -> Operation {
        ask(&self.core, Request::Inspect(target))
    }

    fn why(&self, key: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let (core, key) = (self.core.clone(), to_key(key)?);
        Ok(super::output::operation(async move { core.why(key).await }, |py, why| why.into_py_any(py)))
    }

    fn replicate(
        &self,
        py: Python<'_>,
        futures: Vec<Bound<'_, Future>>,
        replicas: Option<u32>,
        workers: Vec<String>,
        trim: bool,
    ) -> PyResult<Operation> {
        Ok(ask(
            &self.core,
            Request::Replicate { holds: self.hold_ids(py, &futures)?, replicas, workers, trim },
        ))
    }

    fn rebalance(
        &self,
        py: Python<'_>,
        futures: Option<Vec<Bound<'_, Future>>>,
        workers: Vec<String>,
    ) -> PyResult<Operation> {
        let holds = futures.map(|futures| self.hold_ids(py, &futures)).transpose()?;
        Ok(ask(&self.core, Request::Rebalance { holds, workers }))
    }

    fn retire(&self, workers: Vec<String>) -> Operation {
        ask(&self.core, Request::Retire { workers })
    }

    fn restart(&self) -> Operation {
        ask(&self.core, Request::Restart)
    }

    fn shutdown(&self) -> Operation {
        ask(&self.core, Request::Shutdown)
    }

    /// Sends `payload` to the main executor of each worker, all at once. For each, the value is
    /// `(bytes, None)` or `(None, exception)`.
    fn call(&self, workers: Vec<Bound<'_, WorkerContact>>, payload: &[u8]) -> Operation {
        let payload = Blob::from(payload);
        let calls: Vec<_> =
            workers.iter().map(|worker| self.core.call(worker.get().0.clone(), payload.clone())).collect();
        Operation::new(futures::future::join_all(calls), |py, outcomes| {
            let pair = |outcome: Result<Blob, Error>| match outcome {
                Ok(value) => (Some(PyBytes::new(py, &value)), None),
                Err(error) => (None, Some(errors::raise(py, error).into_value(py))),
            };
            outcomes.into_iter().map(pair).collect::<Vec<_>>().into_py_any(py)
        })
    }

    /// The contact under which `call` reaches the scheduler's own executor.
    #[getter]
    fn scheduler_contact(&self) -> WorkerContact {
        WorkerContact(Contact { id: WorkerId::SCHEDULER, address: self.core.address().clone(), local: None })
    }

    /// What arrived since the last call: `(warning, None)` or `(worker, versions)` for each.
    fn take_events(&self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        let events = self.core.take_events();
        let pair = |event| match event {
            Event::Warning(text) => (text, None),
            Event::Versions { worker, versions } => (worker, Some(versions)),
        };
        (!events.is_empty())
            .then(|| events.into_iter().map(pair).collect::<Vec<_>>().into_py_any(py))
            .transpose()
    }

    /// Starts at once.
    fn close(&self) -> Operation {
        let closing = self.core.close();
        Operation::done(async move {
            closing.await;
            Ok(())
        })
    }
}
