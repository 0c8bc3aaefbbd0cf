//! What the Rust task on this thread was given beside its arguments.

use std::{cell::RefCell, sync::Arc};

use whimbrel_protocol::message::RankSpec;

thread_local! {
    static RANK: RefCell<Option<Arc<RankSpec>>> = const { RefCell::new(None) };
}

/// The place in its gang of the Rust task that runs on this thread, or `None` if it is no rank.
pub fn current_rank() -> Option<Arc<RankSpec>> {
    RANK.with_borrow(Clone::clone)
}
