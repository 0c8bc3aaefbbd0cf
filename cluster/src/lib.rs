//! Starts clusters.
//!
//! A [`LocalCluster`] is a scheduler and its workers on the tokio runtime of the calling process:
//!
//! ```
//! use whimbrel_cluster::{LocalCluster, Registry, Task};
//!
//! const ADD: Task<(i64, i64), i64> = Task::new("add");
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cluster = LocalCluster::start(Registry::new().register(ADD, |(a, b)| Ok(a + b))).await?;
//! let client = cluster.client().await?;
//!
//! let three = client.submit(ADD, (1, 2));
//! assert_eq!(client.submit(ADD, (&three, 4)).await?, 7);
//! # Ok(())
//! # }
//! ```

mod builder;
mod error;
mod local;
#[doc(hidden)]
pub mod managed;

pub use whimbrel_client::{Client, Task};
pub use whimbrel_worker::Registry;

pub use self::{builder::Builder, error::Error, local::LocalCluster};
