//! The worker: state machine, result store, executors and transfers.

pub mod executor;
mod linux;
#[doc(hidden)]
pub mod machine;
pub mod process;
mod store;
