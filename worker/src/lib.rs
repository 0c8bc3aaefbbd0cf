//! A Whimbrel worker: it runs tasks, stores their results, and serves them to peers and clients.
//!
//! [`Worker::builder`] starts one on the current tokio runtime, and [`main`] is a whole program with
//! the flags of `whimbrel worker`. Either offers the Rust functions of a [`Registry`].

mod allocation;
mod args;
mod builder;
pub mod command;
mod error;
#[doc(hidden)]
pub mod executor;
mod handle;
mod lines;
mod linux;
#[doc(hidden)]
pub mod machine;
mod native;
#[doc(hidden)]
pub mod process;
mod quantities;
mod shell;
mod signals;
mod store;

pub use whimbrel_protocol::{
    Task,
    message::{RankSpec, Stream},
};

pub use self::{
    args::main,
    builder::Builder,
    error::Error,
    handle::Worker,
    native::{Registry, TaskContext, TaskError, current_rank, stop_requested, visible_devices},
};
#[doc(hidden)]
pub use self::{
    args::{Args, interface_host},
    linux::{available_memory_bytes, available_slots},
    quantities::parse_memory_limit,
};
