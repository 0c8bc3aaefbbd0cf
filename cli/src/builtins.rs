//! The one list of the Rust functions that Whimbrel's own features run on workers.

use whimbrel_worker::Registry;

use crate::launch::rank;

/// The functions that every worker started by the `whimbrel` command or from Python offers.
///
/// A worker program of your own adds them to its registry to take part in `whimbrel launch`.
pub fn builtins() -> Registry {
    whimbrel_graph::register(Registry::new()).register(rank::RANK, rank::run)
}
