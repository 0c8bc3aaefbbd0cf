//! The typed client: connecting, submitting and gathering.

use std::{borrow::Borrow, fmt, sync::Arc};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Serialize, de::DeserializeOwned};
use whimbrel_protocol::{
    Blob, Key, Secret,
    message::{Function, Options, Runtime},
};

use crate::{
    Arg, Args, Error, Settings, Submitter, Task, TaskFuture,
    future::holds,
    options,
    raw::{self, Core, Event, FunctionHandle, Naming, Until},
};

/// A connection to a cluster. Clones share it, and can be used from any thread.
///
/// A link that breaks is dialled again, with nothing lost. The client closes when it and all its
/// futures have been dropped. A program that is about to exit calls [`Client::close`], or else the
/// scheduler keeps its results until it has given up waiting for it.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    core: Core,
    functions: Mutex<FxHashMap<&'static str, FunctionHandle>>,
    plain: Arc<Options>,
}

impl Client {
    /// Connects to the scheduler at an address such as `tcp://127.0.0.1:8786`.
    ///
    /// The secret is `WHIMBREL_SECRET`, or else the one in the user's config folder. The link runs
    /// on the current tokio runtime, and ends with it.
    pub async fn connect(address: impl ToString) -> Result<Self, Error> {
        Self::connect_with(address, Secret::load()?, Settings::default()).await
    }

    /// Like [`Self::connect`], with a given secret and settings.
    pub async fn connect_with(
        address: impl ToString,
        secret: Secret,
        settings: Settings,
    ) -> Result<Self, Error> {
        let address = address.to_string().parse()?;
        let core = Core::connect(address, secret, settings).await?;
        tokio::spawn(core.for_each_event(|event| {
            if let Event::Warning(warning) = event {
                tracing::warn!("{warning}");
            }
        }));
        Ok(Self(Arc::new(Inner { core, functions: Mutex::default(), plain: Arc::default() })))
    }

    #[doc(hidden)]
    pub fn raw(&self) -> &Core {
        &self.0.core
    }

    pub(crate) fn function(&self, name: &'static str) -> FunctionHandle {
        let define =
            || self.raw().define(Function::new(Runtime::Native, name, Blob::default(), Blob::default()));
        self.0.functions.lock().entry(name).or_insert_with(define).clone()
    }

    /// The dashboard's address with its token, if the scheduler serves one.
    pub fn dashboard_link(&self) -> Option<String> {
        self.raw().dashboard_link()
    }

    /// Runs a task on the cluster. Each argument is a value or a future: see [`Arg`].
    ///
    /// It never waits and never fails: whatever goes wrong is the outcome of the future.
    pub fn submit<A, R>(&self, task: Task<A, R>, args: impl Args<A>) -> TaskFuture<R> {
        options::submit(self, task, &self.0.plain, Naming::Unique, args)
    }

    /// Runs a task of one parameter on each item. The first ones start while the rest are encoded.
    ///
    /// ```
    /// # use whimbrel_client::Task;
    /// const SQUARE: Task<(i64,), i64> = Task::new("square");
    /// const SUM: Task<(Vec<i64>,), i64> = Task::new("sum");
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let tasks = whimbrel_worker::Registry::new().register(SQUARE, |(x,)| Ok(x * x))
    /// #     .register(SUM, |(all,)| Ok(all.iter().sum()));
    /// # let cluster = whimbrel_cluster::LocalCluster::builder(tasks).secret(whimbrel_client::Secret::new("example")).start().await?;
    /// # let client = cluster.client().await?;
    /// let squares = client.map(SQUARE, 1..=4);
    /// assert_eq!(client.submit(SUM, (&squares,)).await?, 30);
    /// assert_eq!(client.gather(&squares).await?, [1, 4, 9, 16]);
    /// # Ok(()) }
    /// ```
    pub fn map<A, R>(
        &self,
        task: Task<(A,), R>,
        items: impl IntoIterator<Item = impl Arg<A>>,
    ) -> Vec<TaskFuture<R>> {
        self.options().map(task, items)
    }

    /// Runs a task on each tuple of arguments.
    pub fn starmap<A, R>(
        &self,
        task: Task<A, R>,
        calls: impl IntoIterator<Item = impl Args<A>>,
    ) -> Vec<TaskFuture<R>> {
        self.options().starmap(task, calls)
    }

    /// Starts to choose how tasks are run.
    pub fn options(&self) -> Submitter {
        Submitter::new(self.clone(), self.0.plain.clone())
    }

    /// Waits while more than [`Settings::backlog_bytes`] is on its way to the scheduler.
    ///
    /// Submitting never waits, so a loop that could outrun the link calls this on each turn.
    pub async fn ready(&self) {
        if !self.raw().has_room() {
            self.raw().room().await;
        }
    }

    /// The results in order, or an error as soon as any of the tasks has failed.
    pub async fn gather<T: DeserializeOwned>(
        &self,
        futures: impl IntoIterator<Item = impl Borrow<TaskFuture<T>>>,
    ) -> Result<Vec<T>, Error> {
        let futures: Vec<_> = futures.into_iter().collect();
        let ended = raw::wait(futures.iter().map(|future| future.borrow().raw()), Until::FirstFailure);
        ended.await;
        let (mut values, mut elsewhere) = (Vec::with_capacity(futures.len()), Vec::new());
        for future in futures.iter().map(Borrow::borrow) {
            let at_hand = future.raw().peek().transpose()?;
            elsewhere.extend(at_hand.is_none().then(|| future.raw().clone()));
            values.push(at_hand);
        }
        let mut fetched = raw::fetch(elsewhere).await.into_iter();
        let decode = |(future, at_hand): (&TaskFuture<T>, Option<Blob>)| match at_hand {
            Some(bytes) => future.decode(&bytes),
            None => future.decode(&fetched.next().expect("one outcome for each hold")?),
        };
        futures.iter().map(Borrow::borrow).zip(values).map(decode).collect()
    }

    /// Stores a value on a worker, waiting for one if there is none.
    ///
    /// It cannot be made again, so it is lost if every worker that has it is killed.
    ///
    /// ```
    /// # use whimbrel_client::Task;
    /// const PICK: Task<(Vec<String>, usize), String> = Task::new("pick");
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let tasks = whimbrel_worker::Registry::new().register(PICK, |(all, at)| Ok(all[at].clone()));
    /// # let cluster = whimbrel_cluster::LocalCluster::builder(tasks).secret(whimbrel_client::Secret::new("example")).start().await?;
    /// # let client = cluster.client().await?;
    /// let birds = client.scatter(&vec!["curlew".to_owned(), "godwit".to_owned()]).await?;
    /// assert_eq!(client.submit(PICK, (&birds, 1)).await?, "godwit");
    /// # Ok(()) }
    /// ```
    pub async fn scatter<T: Serialize>(&self, value: &T) -> Result<TaskFuture<T>, Error> {
        self.options().scatter(value).await
    }

    /// Spreads values over the workers.
    pub async fn scatter_all<T: Serialize>(&self, values: &[T]) -> Result<Vec<TaskFuture<T>>, Error> {
        self.options().scatter_all(values).await
    }

    /// Stores a value on every worker.
    pub async fn broadcast<T: Serialize>(&self, value: &T) -> Result<TaskFuture<T>, Error> {
        self.options().broadcast(value).await
    }

    /// The future of a task that exists already, such as one that another client submitted.
    ///
    /// It fails with [`crate::FailureKind::UnknownKey`] if there is none.
    pub fn future<T>(&self, key: impl Into<Key>) -> TaskFuture<T> {
        TaskFuture::new(self.raw(), self.raw().attach(key.into()))
    }

    /// Like [`TaskFuture::cancel`] on each.
    pub fn cancel<'a, T: 'a>(&self, futures: impl IntoIterator<Item = &'a TaskFuture<T>>) {
        self.raw().cancel(&holds(futures), false);
    }

    /// Runs failed tasks again, with the failed inputs behind them. Await the futures afterwards.
    pub async fn retry<'a, T: 'a>(
        &self,
        futures: impl IntoIterator<Item = &'a TaskFuture<T>>,
    ) -> Result<(), Error> {
        self.raw().retry(&holds(futures)).await
    }

    /// Sends what is left, and releases all that this client holds. Pending futures end as
    /// [`crate::FailureKind::Disconnected`], and [detached](TaskFuture::detach) tasks run on.
    pub async fn close(&self) {
        self.raw().close().await;
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({})", self.raw().address())
    }
}
