//! The scheduler: the one process that knows every task, and decides where each runs.
//!
//! ```
//! # use whimbrel_protocol::{Address, Secret};
//! # use whimbrel_scheduler::{Config, Scheduler};
//! # #[tokio::main] async fn main() -> Result<(), whimbrel_scheduler::Error> {
//! let scheduler = Scheduler::start(Config::new(Address::tcp("127.0.0.1", 0), Secret::new("ours"))).await?;
//! assert_eq!(scheduler.address().host(), Some("127.0.0.1"));
//! scheduler.close().await;
//! # Ok(()) }
//! ```

mod archive;
mod args;
mod config;
mod dashboard;
mod driver;
mod error;
#[doc(hidden)]
pub mod executor;
#[doc(hidden)]
pub mod history;
#[doc(hidden)]
pub mod hub;
mod inspect;
#[doc(hidden)]
pub mod journal;
mod links;
#[doc(hidden)]
pub mod machine;
mod server;
mod watch;

#[doc(hidden)]
pub use self::{args::Args, watch::report::Report};
pub use self::{config::Config, error::Error, server::Scheduler};
