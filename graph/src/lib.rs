//! Graphs too big for one worker: partitions them, serves the parts on a cluster, and samples
//! batches from them for training graph neural networks.
//!
//! ```
//! use whimbrel_graph::{Fanout, Graph, Loader, LoaderOptions, PartitionOptions, Rows};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let scratch = tempfile::tempdir()?;
//! # let folder = scratch.path().join("ring");
//! let (src, dst) = ([0, 1, 2, 3], [1, 2, 3, 0]);
//! let x = [0.0_f32, 0.5, 1.0, 1.5];
//! let graph = Graph::new(&src, &dst).node_data("x", Rows::new(&x, &[4])?);
//! whimbrel_graph::partition(&graph, &folder, &PartitionOptions::new(2))?;
//!
//! let registry = whimbrel_graph::register(whimbrel_worker::Registry::new());
//! let cluster = whimbrel_cluster::LocalCluster::builder(registry).workers(2)
//! #   .secret(whimbrel_client::Secret::new("example"))
//!     .start().await?;
//! let served = whimbrel_graph::serve(&cluster.client().await?, &folder, true).await?;
//!
//! let options = LoaderOptions::default().shuffle(false);
//! let mut loader = Loader::new(served.sampler(), &[2], &[Fanout::All], &options).await?;
//! let mut epoch = loader.epoch()?;
//! while let Some(batch) = epoch.next().await? {
//!     assert_eq!(batch.nodes, [2, 1]);
//!     assert_eq!(batch.node_data["x"].values::<f32>(), Some(&[1.0, 0.5][..]));
//! }
//! served.close().await;
//! # Ok(()) }
//! ```

mod error;
mod folder;
mod input;
mod partition;
mod rows;
mod sampling;
mod serving;

pub use self::{
    error::Error,
    folder::{Book, FORMAT_VERSION, Part, load},
    input::Graph,
    partition::{Method, PartitionOptions, Stage, partition, partition_with_progress},
    rows::{Array, Element, Rows},
    sampling::{Batch, Block, Epoch, Fanout, Loader, LoaderOptions, Sampler},
    serving::{Served, Ticket, register, serve},
};
// For the `whimbrel` command and the Python package.
#[doc(hidden)]
pub use self::{
    input::{Npy, read_edge_list},
    sampling::Schedule,
    serving::serve_raw,
};
