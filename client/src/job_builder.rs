//! Starting jobs and finding them again, and the causes of failures.

use std::sync::Arc;

use whimbrel_protocol::{
    Digest, brief,
    message::{Cause, Causes, Example, JobAsk, JobInfo, Options},
};

use crate::{
    Arg, Args, Client, Error, Job, Task, TaskFuture,
    arguments::Encoder,
    job,
    raw::{FunctionHandle, JobRow, NewJob},
};

/// A job that lacks its rows. It is made by [`Client::job`] or [`crate::Submitter::job`].
#[derive(Clone, Debug)]
#[must_use = "a job starts only when it is given its rows"]
pub struct JobBuilder {
    client: Client,
    options: Arc<Options>,
    name: String,
    version: String,
    max_fails: Option<u64>,
    is_named: bool,
}

impl JobBuilder {
    pub(crate) fn new(client: Client, options: Arc<Options>, name: String, is_named: bool) -> Self {
        Self { client, options, name, version: String::new(), max_fails: None, is_named }
    }

    /// Cancels the unfinished rows once more than this many have failed. By default none are.
    pub fn max_fails(self, max_fails: impl Into<Option<u64>>) -> Self {
        Self { max_fails: max_fails.into(), ..self }
    }

    /// Says which version of the task this is, since a Rust task is known only by its name. A job
    /// refuses rows of another task or version.
    pub fn version(self, version: impl Into<String>) -> Self {
        Self { version: version.into(), ..self }
    }

    /// Runs a task of one parameter on each item that the job has no result for.
    pub async fn map<A, R>(
        self,
        task: Task<(A,), R>,
        items: impl IntoIterator<Item = impl Arg<A>>,
    ) -> Result<Job, Error> {
        self.starmap(task, items.into_iter().map(|item| (item,))).await
    }

    /// Runs a task on each tuple of arguments that the job has no result for.
    pub async fn starmap<A, R>(
        self,
        task: Task<A, R>,
        calls: impl IntoIterator<Item = impl Args<A>>,
    ) -> Result<Job, Error> {
        self.start(task, calls.into_iter().map(|args| (None, args)))?.await
    }

    /// Like [`Self::starmap`], but each row is shown as its label, and is known again by that alone.
    pub async fn labelled<A, R>(
        self,
        task: Task<A, R>,
        calls: impl IntoIterator<Item = (String, impl Args<A>)>,
    ) -> Result<Job, Error> {
        self.start(task, calls.into_iter().map(|(label, args)| (Some(label), args)))?.await
    }

    /// Runs a program on each item that it has not succeeded on. See [`Client::command`].
    pub async fn commands(
        self,
        command: &crate::Command,
        items: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>,
    ) -> Result<Job, Error> {
        let rows = items.into_iter().map(|item| crate::command::row(item.as_ref())).collect();
        let function = self.client.raw().define(command.function());
        self.send(function, rows)?.await
    }

    fn start<A, R, P: Args<A>, I: Iterator<Item = (Option<String>, P)>>(
        self,
        task: Task<A, R>,
        calls: I,
    ) -> Result<impl Future<Output = Result<Job, Error>> + use<A, R, P, I>, Error> {
        let mut encoder = Encoder::new(self.client.raw());
        let rows = calls.map(|(label, args)| {
            let (arguments, inputs) = encoder.call(args).map_err(Error::Encode)?;
            let (identity, text) = match label {
                Some(label) => (Digest::of(label.as_bytes()), label),
                None => {
                    let keys = inputs.iter().map(|input| input.key_digest());
                    (keys.fold(Digest::of(&arguments), Digest::then), brief::describe(&arguments))
                }
            };
            Ok(JobRow { identity, text, arguments, inputs })
        });
        let rows = rows.collect::<Result<_, Error>>()?;
        let function = self.client.function(task.name());
        self.send(function, rows)
    }

    fn send(
        self,
        function: FunctionHandle,
        rows: Vec<JobRow>,
    ) -> Result<impl Future<Output = Result<Job, Error>> + use<>, Error> {
        let Self { client, options, name, version, max_fails, is_named } = self;
        if options.gang.is_some() {
            return Err(Error::Refused(crate::gang::ONLY_FOR_GANGS.into()));
        }
        if is_named {
            return Err(Error::Refused(
                "a job names its rows itself, so it takes neither key nor pure".into(),
            ));
        }
        let identity = function.digest().then(Digest::of(version.as_bytes()));
        Ok(client.raw().start_job(NewJob { name, function, identity, options, max_fails }, rows))
    }
}

impl Client {
    /// Starts to describe a job: a named map that runs on after this client has gone.
    ///
    /// The scheduler saves each result, in its state directory if it has one. Starting the job again
    /// runs only the rows that have none.
    ///
    /// ```
    /// # use whimbrel_client::Task;
    /// const INVERT: Task<(i64,), i64> = Task::new("invert");
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let tasks = whimbrel_worker::Registry::new()
    /// #     .register(INVERT, |(x,)| Ok(12_i64.checked_div(x).ok_or("division by zero")?));
    /// # let cluster = whimbrel_cluster::LocalCluster::builder(tasks).secret(whimbrel_client::Secret::new("example")).start().await?;
    /// # let client = cluster.client().await?;
    /// let job = client.job("twelfths").map(INVERT, 0..4).await?;
    /// assert_eq!(job.wait().await?.failed, 1);
    /// assert_eq!(job.results().await?, [None, Some(12), Some(6), Some(4)]);
    /// assert_eq!(job.errors().await?[0].examples[0].arguments, "0");
    /// # Ok(()) }
    /// ```
    pub fn job(&self, name: impl Into<String>) -> JobBuilder {
        self.options().job(name)
    }

    /// Every job that has not been forgotten, oldest first.
    pub async fn jobs(&self) -> Result<Vec<JobInfo>, Error> {
        job::jobs(self.raw().ask_job(JobAsk::List).await?)
    }

    /// The job of that name, whoever started it.
    pub async fn find_job(&self, name: &str) -> Result<Job, Error> {
        let unknown =
            || format!("there is no job named {name:?}\nhint: \"whimbrel jobs\" lists those that there are");
        Job::find(self.raw().clone(), name.into()).await?.ok_or_else(|| Error::Refused(unknown()))
    }

    /// Why those of the futures failed that have so far: one entry for each cause, the most frequent first.
    pub fn errors<'a, T: 'a>(&self, futures: impl IntoIterator<Item = &'a TaskFuture<T>>) -> Vec<Cause> {
        let mut causes = Causes::default();
        for future in futures {
            if let Some(failure) = future.raw().failure() {
                causes.add(&failure, || Example::of(&failure, || future.key()));
            }
        }
        causes.finish()
    }

    /// Like [`Self::errors`], for every failed task that the scheduler has.
    pub async fn all_errors(&self) -> Result<Vec<Cause>, Error> {
        job::causes(self.raw().ask_job(JobAsk::Errors(None)).await?)
    }
}
