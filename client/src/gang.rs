//! Gangs: one function run as several ranks, which start together and fail together.

use std::sync::Arc;

use whimbrel_protocol::message::{Failure, FailureKind, GangShape, MAX_GANG_SIZE, Topology};

use crate::{
    Args, Client, Submitter, Task, TaskFuture,
    arguments::{Call, Encoder},
    raw::{Naming, check_gang},
};

pub(crate) const ONLY_FOR_GANGS: &str = "the options spread, topology and framework are only for a gang";

impl Client {
    /// Runs a task as `size` ranks, all at once or not at all. The result lists theirs, by rank.
    ///
    /// A rank learns its place from `whimbrel_worker::current_rank`. When one fails the others are
    /// asked to stop, and the gang fails with that first cause, whose [`Failure::rank`] names it.
    ///
    /// ```
    /// # use whimbrel_client::Task;
    /// const SHARE: Task<(u32,), u32> = Task::new("share");
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let tasks = whimbrel_worker::Registry::new().register(SHARE, |(step,)| {
    ///     let spec = whimbrel_worker::current_rank().ok_or("it runs only in a gang")?;
    ///     Ok(step * spec.place.rank)
    /// });
    /// # let cluster = whimbrel_cluster::LocalCluster::builder(tasks).slots(3).secret(whimbrel_client::Secret::new("example")).start().await?;
    /// # let client = cluster.client().await?;
    /// assert_eq!(client.gang(SHARE, (10,), 3).await?, [0, 10, 20]);
    /// # Ok(()) }
    /// ```
    pub fn gang<A, R>(&self, task: Task<A, R>, args: impl Args<A>, size: usize) -> TaskFuture<Vec<R>> {
        self.options().gang(task, args, size)
    }
}

impl Submitter {
    fn with_shape(self, change: impl FnOnce(&mut GangShape)) -> Self {
        self.with(|options| change(Arc::make_mut(options.gang.get_or_insert_default())))
    }

    /// For a gang: whether its ranks go to as many workers and hosts as there are. The default is
    /// as few hosts as can be.
    pub fn spread(self, spread: bool) -> Self {
        self.with_shape(|shape| shape.spread = spread)
    }

    /// For a gang: whom its ranks may connect to. The default is one another.
    pub fn topology(self, topology: Topology) -> Self {
        self.with_shape(|shape| shape.topology = topology)
    }

    /// For a gang: a name that its ranks are told, for what they are to set up.
    pub fn framework(self, framework: impl Into<String>) -> Self {
        self.with_shape(|shape| shape.framework = Some(framework.into()))
    }

    /// Like [`Client::gang`]. Bookings and the time limit are each rank's, and a retry restarts all.
    /// A gang takes neither `key` nor `pure`.
    pub fn gang<A, R>(&self, task: Task<A, R>, args: impl Args<A>, size: usize) -> TaskFuture<Vec<R>> {
        let ranks = check_gang(size, &self.options).and_then(|()| Encoder::new(self.client.raw()).call(args));
        self.submit_ranks(task, ranks.map(|call| vec![call; size]))
    }

    /// A gang with one rank for each tuple of arguments. A future draws its rank to its value.
    pub fn gang_each<A, R>(
        &self,
        task: Task<A, R>,
        ranks: impl IntoIterator<Item = impl Args<A>>,
    ) -> TaskFuture<Vec<R>> {
        let mut encoder = Encoder::new(self.client.raw());
        let ranks = ranks.into_iter().take(MAX_GANG_SIZE as usize + 1);
        self.submit_ranks(task, ranks.map(|args| encoder.call(args)).collect())
    }

    fn submit_ranks<A, R>(&self, task: Task<A, R>, ranks: Result<Vec<Call>, String>) -> TaskFuture<Vec<R>> {
        let core = self.client.raw();
        let named = || Err("a gang is never shared, so it takes neither of the options key and pure".into());
        let hold = match if self.naming(None) == Naming::Unique { ranks } else { named() } {
            Ok(ranks) => core.submit_gang(&self.client.function(task.name()), &self.options, ranks),
            Err(cause) => {
                let message = format!("the gang of {}: {cause}", task.name());
                core.failed(task.name(), Naming::Unique, Failure::shared(FailureKind::Refused, message))
            }
        };
        TaskFuture::new(core, hold)
    }
}
