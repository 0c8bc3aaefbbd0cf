//! The untyped core under the Rust and Python clients. It is no part of the public surface.
//!
//! Submitting is synchronous and works on any thread. The link runs on the tokio runtime that
//! [`Core::connect`] was called on, and every other future here can be polled with no runtime.

mod block;
mod constants;
mod core;
mod events;
mod fetch;
mod fork;
mod functions;
mod gang;
mod hold;
mod inspect;
mod jobs;
mod link;
mod notices;
mod outbox;
mod output;
mod requests;
mod scatter;
mod services;
mod shared;
mod submit;
mod wait;

pub use self::{
    block::block_on,
    constants::LARGE_ARGUMENT_BYTES,
    core::Core,
    events::Event,
    fetch::{Value, fetch},
    functions::FunctionHandle,
    gang::check_gang,
    hold::{Hold, Status},
    jobs::{JobRow, NewJob},
    output::Output,
    scatter::Scattered,
    submit::{Naming, NewTask},
    wait::{Completions, Until, Wait, wait},
};
pub use crate::{Error, Settings, job::LoadedRow};
