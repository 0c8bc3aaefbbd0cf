//! Following many futures: as they end, until all have, or on a progress bar.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
    vec,
};

use futures::Stream;
use indicatif::{ProgressBar, ProgressStyle};
use slab::Slab;

use crate::{
    TaskFuture,
    future::holds,
    raw::{self, Completions, Until},
};

/// A stream of futures in the order in which they end. See [`as_completed`].
pub struct AsCompleted<T> {
    futures: Slab<TaskFuture<T>>,
    completions: Completions,
    ended: vec::IntoIter<u64>,
}

/// Yields each future once it has finished, failed or been cancelled. More can be added on the way.
///
/// ```
/// # use whimbrel_client::{Task, as_completed};
/// # const HALVE: Task<(u32,), u32> = Task::new("halve");
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let tasks = whimbrel_worker::Registry::new().register(HALVE, |(x,)| Ok(x / 2));
/// # let cluster = whimbrel_cluster::LocalCluster::builder(tasks).secret(whimbrel_client::Secret::new("example")).start().await?;
/// # let client = cluster.client().await?;
/// let mut running = as_completed(client.map(HALVE, [8, 32]));
/// let mut steps = 0;
/// while let Some(future) = running.next().await {
///     steps += 1;
///     if future.result().await? > 1 {
///         running.push(client.submit(HALVE, (future,)));
///     }
/// }
/// assert_eq!(steps, 3 + 5);
/// # Ok(()) }
/// ```
pub fn as_completed<T>(futures: impl IntoIterator<Item = TaskFuture<T>>) -> AsCompleted<T> {
    let mut stream =
        AsCompleted { futures: Slab::new(), completions: Completions::default(), ended: Default::default() };
    stream.extend(futures);
    stream
}

impl<T> AsCompleted<T> {
    /// Adds a future, even after the stream has run empty.
    pub fn push(&mut self, future: TaskFuture<T>) {
        let entry = self.futures.vacant_entry();
        self.completions.add(future.raw(), entry.key() as u64);
        entry.insert(future);
    }

    /// The next future to end, or `None` if none is left. Dropping the call loses no future.
    pub async fn next(&mut self) -> Option<TaskFuture<T>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// How many futures have not been yielded yet.
    pub fn len(&self) -> usize {
        self.futures.len()
    }

    /// Whether every future has been yielded.
    pub fn is_empty(&self) -> bool {
        self.futures.is_empty()
    }
}

impl<T> Extend<TaskFuture<T>> for AsCompleted<T> {
    fn extend<I: IntoIterator<Item = TaskFuture<T>>>(&mut self, futures: I) {
        futures.into_iter().for_each(|future| self.push(future));
    }
}

impl<T> Stream for AsCompleted<T> {
    type Item = TaskFuture<T>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while !self.is_empty() {
            match self.ended.next() {
                Some(tag) => return Poll::Ready(Some(self.futures.remove(tag as usize))),
                None => self.ended = ready!(self.completions.poll_next(context)).into_iter(),
            }
        }
        Poll::Ready(None)
    }
}

/// Waits until every task has finished, failed or been cancelled. It fetches no value.
pub async fn wait<'a, T: 'a>(futures: impl IntoIterator<Item = &'a TaskFuture<T>>) {
    raw::wait(futures.into_iter().map(TaskFuture::raw), Until::All).await;
}

/// Like [`wait`], with a progress bar on standard error if that is a terminal.
pub async fn progress<'a, T: 'a>(futures: impl IntoIterator<Item = &'a TaskFuture<T>>) {
    let (holds, completions) = (holds(futures), Completions::default());
    holds.iter().for_each(|hold| completions.add(hold, 0));
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} tasks, {elapsed}");
    let bar = ProgressBar::new(holds.len() as u64).with_style(style.expect("the template is valid"));
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(500));
    }
    while bar.position() < holds.len() as u64 {
        bar.inc(completions.next().await.len() as u64);
    }
    bar.finish();
}
