//! The communicator that a gang's ranks share: broadcast, allreduce, allgather and barrier.
//!
//! ```
//! use whimbrel_collective::{Communicator, Error, Op, RankSpec};
//!
//! fn mean(spec: &RankSpec, value: f64) -> Result<f64, Error> {
//!     let mut comm = Communicator::new(spec);
//!     let sums = comm.allreduce(&[value], Op::Sum)?;
//!     Ok(sums[0] / f64::from(comm.size()))
//! }
//! ```
//!
//! Every call opens with the same exchange, in which all ranks learn what each has called (`roll`). So
//! calls that differ cannot wait for each other, and small values need no more. Larger ones then go by a
//! tree or a ring (`bulk`).

mod bulk;
mod channel;
mod communicator;
mod connect;
mod error;
mod forward;
mod pace;
mod peers;
mod reduce;
mod roll;
mod shared;

pub use whimbrel_protocol::message::RankSpec;

#[doc(hidden)]
pub use self::forward::Forwarder;
pub use self::{
    communicator::Communicator,
    error::Error,
    reduce::{Element, Number, Op},
};
