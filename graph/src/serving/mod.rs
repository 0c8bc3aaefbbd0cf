//! Parts that live on workers.
//!
//! The client that serves a graph holds one link to the worker of each part, and the part lives as
//! long as that link. When it breaks, the client has another worker open the part, and readers find
//! it there by asking. The scheduler knows nothing of graphs.

mod keeper;
mod queries;
mod reader;
mod server;
mod threads;
mod wire;

pub use self::{
    keeper::{Served, Ticket, serve, serve_raw},
    server::register,
};
pub(crate) use self::{queries::FetchRows, reader::Reader};
