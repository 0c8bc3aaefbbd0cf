//! Neighbour sampling, from the draw within one part up to the loader.
//!
//! Every draw is a function of a key and of the node's place in its request, and of nothing else.
//! So batches do not depend on who draws them, in what order, or on how the graph was split.

mod copy;
mod draw;
mod loader;
mod sampler;
mod schedule;

pub(crate) use self::{
    copy::copy_rows,
    draw::{Draw, Drawn, MAX_EDGES},
    sampler::{Share, ShareDraw},
};
pub use self::{
    draw::Fanout,
    loader::{Epoch, Loader},
    sampler::{Batch, Block, Sampler},
    schedule::{LoaderOptions, Schedule},
};

/// A key of its own for each `index`.
fn derive(key: u64, index: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&[key, index]))
}
