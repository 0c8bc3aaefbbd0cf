//! What each training framework needs from whoever starts its processes.
//!
//! `whimbrel launch` sends a [`Launch`], and perhaps a [packed source](source::pack), to a gang whose
//! ranks each call [`run_rank`]. What a rank needs of its worker comes through the trait [`Worker`].

mod error;
mod hosts;
mod hyperparameters;
mod interpreter;
mod linux;
mod modes;
mod preflight;
mod processes;
mod rank;
mod request;
pub mod source;
mod watch;
mod worker;

pub use self::{
    error::{Error, exit_code},
    hyperparameters::read_hyperparameters,
    rank::run_rank,
    request::{Launch, Mode},
    worker::{Peers, Process, Program, Worker},
};
