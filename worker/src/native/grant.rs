//! What the Rust task on this thread was given beside its arguments.

use std::{cell::RefCell, sync::Arc};

use whimbrel_protocol::message::RankSpec;

use crate::executor::Grant;

thread_local! {
    static GRANT: RefCell<Option<Box<Grant>>> = const { RefCell::new(None) };
}

/// Called before each job.
pub(super) fn set(grant: Option<Box<Grant>>) {
    GRANT.set(grant);
}

/// The place in its gang of the Rust task that runs on this thread, or `None` if it is no rank.
pub fn current_rank() -> Option<Arc<RankSpec>> {
    GRANT.with_borrow(|grant| grant.as_ref()?.rank.clone())
}

/// The GPUs of the Rust task that runs on this thread, as the entries of `CUDA_VISIBLE_DEVICES`, or
/// `None` if it booked none.
///
/// It shares its environment with the whole worker, so it must choose these devices itself, or set
/// the variable for a process that it starts.
pub fn visible_devices() -> Option<Vec<String>> {
    GRANT.with_borrow(|grant| Some(grant.as_ref()?.devices.clone()).filter(|devices| !devices.is_empty()))
}
