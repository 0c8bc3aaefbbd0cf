//! Submitting and scattering, with a say in how and where.

use std::{any::type_name, sync::Arc, time::Duration};

use serde::Serialize;
use whimbrel_protocol::{
    Key,
    message::{Failure, FailureKind, Options},
};

use crate::{
    Arg, Args, Client, Error, Task, TaskFuture,
    arguments::Encoder,
    gang::ONLY_FOR_GANGS,
    raw::{Hold, Naming, NewTask, Scattered},
    value,
};

/// How many rows of a map are encoded before they are sent off.
const MAP_CHUNK: usize = 1024;

/// Submits tasks with options. It is made by [`Client::options`], and can be used many times.
///
/// ```
/// # use std::time::Duration;
/// # use whimbrel_client::Task;
/// # const SQUARE: Task<(i64,), i64> = Task::new("square");
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let tasks = whimbrel_worker::Registry::new().register(SQUARE, |(x,)| Ok(x * x));
/// # let cluster = whimbrel_cluster::LocalCluster::builder(tasks).secret(whimbrel_client::Secret::new("example")).start().await?;
/// # let client = cluster.client().await?;
/// let urgent = client.options().priority(10).retries(2).time_limit(Duration::from_secs(30));
/// assert_eq!(urgent.submit(SQUARE, (7,)).await?, 49);
///
/// let pure = client.options().pure(true);
/// assert_eq!(pure.submit(SQUARE, (8,)).key(), pure.submit(SQUARE, (8,)).key());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "options do nothing until a task is submitted with them"]
pub struct Submitter {
    pub(crate) client: Client,
    pub(crate) options: Arc<Options>,
    key: Option<Box<str>>,
    pure: bool,
}

impl Submitter {
    pub(crate) fn new(client: Client, options: Arc<Options>) -> Self {
        Self { client, options, key: None, pure: false }
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(Arc::make_mut(&mut self.options));
        self
    }

    /// Tasks with a higher priority start first. The default is 0.
    pub fn priority(self, priority: i32) -> Self {
        self.with(|options| options.priority = priority)
    }

    /// How many more times to run a task that fails or passes its time limit. The default is 0.
    pub fn retries(self, retries: u32) -> Self {
        self.with(|options| options.retries = retries)
    }

    /// The addresses, names or hosts of the workers to use. A task waits while none is there.
    pub fn workers(self, workers: impl IntoIterator<Item = impl ToString>) -> Self {
        self.with(|options| options.workers = workers.into_iter().map(|worker| worker.to_string()).collect())
    }

    /// Whether any worker will do while none of [`Self::workers`] is there. The default is no.
    pub fn allow_other_workers(self, allow: bool) -> Self {
        self.with(|options| options.allow_other_workers = allow)
    }

    /// Books that much of a resource that workers declare, such as `GPU`, while a task runs.
    pub fn resource(self, name: impl Into<String>, amount: f64) -> Self {
        let name = name.into();
        self.with(|options| {
            options.booking.resources.retain(|(booked, _)| *booked != name);
            options.booking.resources.push((name, amount));
        })
    }

    /// Books that many of a worker's slots. The default is 1.
    pub fn cpus(self, cpus: u32) -> Self {
        self.with(|options| options.booking.slots = cpus)
    }

    /// Books that much of a worker's memory limit.
    pub fn memory(self, bytes: u64) -> Self {
        self.with(|options| options.booking.memory_bytes = bytes)
    }

    /// Fails a task that runs for longer, and asks its function to stop.
    pub fn time_limit(self, limit: Duration) -> Self {
        self.with(|options| options.time_limit = Some(limit))
    }

    /// How long a task is expected to take, which guides placement until it has been measured.
    pub fn time_request(self, expected: Duration) -> Self {
        self.with(|options| options.time_request = Some(expected))
    }

    /// Names the task. While one of that name exists, it is used instead, whatever it computes.
    ///
    /// A map, or a scatter of many values, adds `-0`, `-1` and so on.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into().into()), ..self }
    }

    /// Whether equal calls are one task, for as long as some client holds it. The default is no.
    pub fn pure(self, pure: bool) -> Self {
        Self { pure, ..self }
    }

    pub(crate) fn naming(&self, index: Option<usize>) -> Naming {
        match (&self.key, index) {
            (Some(key), None) => Naming::Given(Key::Text(key.clone())),
            (Some(key), Some(index)) => Naming::Given(Key::Text(format!("{key}-{index}").into())),
            (None, _) if self.pure => Naming::Pure,
            (None, _) => Naming::Unique,
        }
    }

    /// Like [`Client::submit`].
    pub fn submit<A, R>(&self, task: Task<A, R>, args: impl Args<A>) -> TaskFuture<R> {
        submit(&self.client, task, &self.options, self.naming(None), args)
    }

    /// Like [`Client::map`].
    pub fn map<A, R>(
        &self,
        task: Task<(A,), R>,
        items: impl IntoIterator<Item = impl Arg<A>>,
    ) -> Vec<TaskFuture<R>> {
        self.starmap(task, items.into_iter().map(|item| (item,)))
    }

    /// Like [`Client::starmap`].
    pub fn starmap<A, R>(
        &self,
        task: Task<A, R>,
        calls: impl IntoIterator<Item = impl Args<A>>,
    ) -> Vec<TaskFuture<R>> {
        let (core, function, calls) =
            (self.client.raw(), self.client.function(task.name()), calls.into_iter());
        let (mut futures, mut chunk) = (Vec::with_capacity(calls.size_hint().0), Vec::new());
        let flush = |chunk: &mut Vec<NewTask>, futures: &mut Vec<TaskFuture<R>>| {
            let holds = core.submit_many(&function, &self.options, chunk.split_off(0));
            futures.extend(holds.into_iter().map(|hold| TaskFuture::new(core, hold)));
        };
        let mut encoder = Encoder::new(core);
        for (index, args) in calls.enumerate() {
            match new_task(&self.client, &mut encoder, task, &self.options, self.naming(Some(index)), args) {
                Ok(task) => chunk.push(task),
                Err(failed) => {
                    flush(&mut chunk, &mut futures);
                    futures.push(TaskFuture::new(core, failed));
                }
            }
            if chunk.len() == MAP_CHUNK {
                flush(&mut chunk, &mut futures);
            }
        }
        flush(&mut chunk, &mut futures);
        futures
    }

    /// Like [`Client::job`]. A job names its rows itself, so `key` and `pure` must not be set.
    pub fn job(&self, name: impl Into<String>) -> crate::JobBuilder {
        let is_named = self.key.is_some() || self.pure;
        crate::JobBuilder::new(self.client.clone(), self.options.clone(), name.into(), is_named)
    }

    /// Like [`Client::scatter`]. Of the options, only `workers`, `key` and `pure` may be set.
    pub async fn scatter<T: Serialize>(&self, value: &T) -> Result<TaskFuture<T>, Error> {
        let value = self.scattered(value, None)?;
        Ok(self.place(vec![value], false).await?.remove(0))
    }

    /// Like [`Client::scatter_all`]. Of the options, only `workers`, `key` and `pure` may be set.
    pub async fn scatter_all<T: Serialize>(&self, values: &[T]) -> Result<Vec<TaskFuture<T>>, Error> {
        let values = values.iter().enumerate().map(|(index, value)| self.scattered(value, Some(index)));
        let values = values.collect::<Result<_, _>>()?;
        self.place(values, false).await
    }

    /// Like [`Client::broadcast`]. Of the options, only `workers`, `key` and `pure` may be set.
    pub async fn broadcast<T: Serialize>(&self, value: &T) -> Result<TaskFuture<T>, Error> {
        let value = self.scattered(value, None)?;
        Ok(self.place(vec![value], true).await?.remove(0))
    }

    fn scattered<T: Serialize>(&self, value: &T, index: Option<usize>) -> Result<Scattered, Error> {
        let path = type_name::<T>().split('<').next().unwrap_or_default();
        let name = path.rsplit("::").next().unwrap_or_default().into();
        Ok(Scattered { name, naming: self.naming(index), value: value::encode(value)?.into() })
    }

    async fn place<T>(&self, values: Vec<Scattered>, broadcast: bool) -> Result<Vec<TaskFuture<T>>, Error> {
        let (core, workers) = (self.client.raw(), self.options.workers.clone());
        if *self.options != (Options { workers: workers.clone(), ..Options::default() }) {
            let message = "a scattered value is not run, so it takes only the options workers, key and pure";
            return Err(Error::Refused(message.into()));
        }
        core.room().await;
        let holds = core.scatter(values, workers, broadcast).await?;
        Ok(holds.into_iter().map(|hold| TaskFuture::new(core, hold)).collect())
    }
}

pub(crate) fn submit<A, R>(
    client: &Client,
    task: Task<A, R>,
    options: &Arc<Options>,
    naming: Naming,
    args: impl Args<A>,
) -> TaskFuture<R> {
    let core = client.raw();
    let hold = match new_task(client, &mut Encoder::new(core), task, options, naming, args) {
        Ok(call) => core.submit(&client.function(task.name()), options, call),
        Err(failed) => failed,
    };
    TaskFuture::new(core, hold)
}

/// The call, or a failed hold if it cannot be made.
fn new_task<A, R>(
    client: &Client,
    encoder: &mut Encoder<'_>,
    task: Task<A, R>,
    options: &Options,
    naming: Naming,
    args: impl Args<A>,
) -> Result<NewTask, Hold> {
    if options.gang.is_some() {
        return Err(client.raw().failed(
            task.name(),
            naming,
            Failure::shared(FailureKind::Refused, ONLY_FOR_GANGS),
        ));
    }
    match encoder.call(args) {
        Ok((arguments, inputs)) => Ok(NewTask { naming, arguments, inputs, watched: true }),
        Err(cause) => {
            let failure =
                Failure::shared(FailureKind::Refused, format!("an argument of {}: {cause}", task.name()));
            Err(client.raw().failed(task.name(), naming, failure))
        }
    }
}
