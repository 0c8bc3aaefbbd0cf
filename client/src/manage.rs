//! Looking at a cluster, and moving its results and workers.

use whimbrel_protocol::message::{Reply, Request, Selection, TaskStatus, WorkerInfo};

use crate::{Client, Error, TaskFuture, future::holds};

impl Client {
    /// A sentence on what the task waits for, or how it ended. A running Python task's stack follows.
    ///
    /// ```
    /// # use whimbrel_client::Task;
    /// # const TRAIN: Task<(), ()> = Task::new("train");
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let tasks = whimbrel_worker::Registry::new().register(TRAIN, |()| Ok(()));
    /// # let cluster = whimbrel_cluster::LocalCluster::builder(tasks).secret(whimbrel_client::Secret::new("example")).start().await?;
    /// # let client = cluster.client().await?;
    /// let stuck = client.options().resource("licence", 1.0).submit(TRAIN, ());
    /// assert!(client.why(&stuck).await?.contains("licence"));
    /// # Ok(()) }
    /// ```
    pub async fn why<T>(&self, future: &TaskFuture<T>) -> Result<String, Error> {
        if let Some(failure) = future.raw().local_failure() {
            return Ok(failure.message.clone());
        }
        self.raw().why(future.key()).await
    }

    /// The addresses of the workers that hold the task's result. There are none until it exists.
    pub async fn who_has<T>(&self, future: &TaskFuture<T>) -> Result<Vec<String>, Error> {
        match self.raw().request(Request::Tasks(Selection::Keys(vec![future.key()]))).await? {
            Reply::Tasks(tasks) => {
                let stored = tasks.into_iter().filter(|task| task.status == TaskStatus::Memory);
                Ok(stored.flat_map(|task| task.workers).collect())
            }
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// The workers that are there now.
    pub async fn workers(&self) -> Result<Vec<WorkerInfo>, Error> {
        self.wait_for_workers(0).await
    }

    /// The workers, once there are at least that many.
    pub async fn wait_for_workers(&self, at_least: u32) -> Result<Vec<WorkerInfo>, Error> {
        self.ask_for_workers(Request::Workers { at_least }).await
    }

    /// Copies or drops results until that many workers have each, or all of them for `None`.
    pub async fn replicate<'a, T: 'a>(
        &self,
        futures: impl IntoIterator<Item = &'a TaskFuture<T>>,
        replicas: Option<u32>,
    ) -> Result<(), Error> {
        let held = holds(futures);
        let holds = self.raw().hold_ids(&held)?;
        self.raw()
            .request(Request::Replicate { holds, replicas, workers: Vec::new(), trim: true })
            .await
            .map(drop)
    }

    /// Moves results until the workers hold about equal shares.
    pub async fn rebalance(&self) -> Result<(), Error> {
        self.raw().request(Request::Rebalance { holds: None, workers: Vec::new() }).await.map(drop)
    }

    /// Has the workers of these addresses or names hand over their results and end.
    ///
    /// Returns those that did. One whose results have nowhere to go stays.
    pub async fn retire_workers(
        &self,
        workers: impl IntoIterator<Item = impl ToString>,
    ) -> Result<Vec<WorkerInfo>, Error> {
        let workers = workers.into_iter().map(|worker| worker.to_string()).collect();
        self.ask_for_workers(Request::Retire { workers }).await
    }

    /// Cancels the tasks of every client, frees all results, and replaces every Python executor.
    pub async fn restart(&self) -> Result<(), Error> {
        self.raw().request(Request::Restart).await.map(drop)
    }

    /// Ends the workers, the scheduler and this client.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.raw().request(Request::Shutdown).await.map(drop)
    }

    async fn ask_for_workers(&self, request: Request) -> Result<Vec<WorkerInfo>, Error> {
        match self.raw().request(request).await? {
            Reply::Workers(workers) => Ok(workers),
            _ => Err(Error::unexpected_reply()),
        }
    }
}
