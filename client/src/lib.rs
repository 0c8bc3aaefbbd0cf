//! Submits tasks to a Whimbrel cluster, and awaits their results.
//!
//! A [`Task`] names a function that the workers have registered. Submitting one returns a
//! [`TaskFuture`] at once, which can be awaited, or passed to further tasks in place of its value.
//! Values then go from worker to worker, and are freed when the last future is dropped.
//!
//! ```
//! use whimbrel_client::Task;
//! use whimbrel_cluster::LocalCluster;
//! use whimbrel_worker::Registry;
//!
//! const ADD: Task<(i64, i64), i64> = Task::new("add");
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let tasks = Registry::new().register(ADD, |(a, b)| Ok(a + b));
//! let cluster = LocalCluster::builder(tasks).workers(2)
//! #   .secret(whimbrel_client::Secret::new("example"))
//!     .start().await?;
//! let client = cluster.client().await?;
//!
//! let three = client.submit(ADD, (1, 2));
//! assert_eq!(client.submit(ADD, (&three, 4)).await?, 7);
//! # Ok(()) }
//! ```
//!
//! [`Client::connect`] joins a cluster that is already running.

mod arguments;
mod client;
mod command;
mod completed;
mod error;
mod future;
mod gang;
mod job;
mod job_builder;
mod manage;
mod options;
mod output;
#[doc(hidden)]
pub mod raw;
mod settings;
mod value;

pub use whimbrel_protocol::{
    Command, Key, Secret, Task,
    message::{
        AttemptLog, Cause, Example, Failure, FailureKind, Frame, JobInfo, LogPart, Piece, RowInfo, RowState,
        Stream, Topology, WorkerInfo, Writer,
    },
};

pub use self::{
    arguments::{Arg, Args},
    client::Client,
    completed::{AsCompleted, as_completed, progress, wait},
    error::Error,
    future::TaskFuture,
    job::Job,
    job_builder::JobBuilder,
    options::Submitter,
    raw::{Output, Status},
    settings::Settings,
};
