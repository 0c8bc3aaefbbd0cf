//! Every message of the protocol, and the promises that go with each.
//!
//! After the handshake, the side that dialled a scheduler sends one [`Hello`]. From then on each
//! frame holds a `Vec` of [`FromClient`], [`ToClient`], [`FromWorker`] or [`ToWorker`]. A link to a
//! worker's own port carries one [`DataRequest`] or [`DataReply`] per frame.
//!
//! Any change here needs a new [`crate::PROTOCOL_VERSION`].

mod cause;
mod client;
mod coordination;
mod data;
mod gang;
mod hub;
mod inspection;
mod job;
mod output;
mod query;
mod task;
mod worker;

use serde::{Deserialize, Serialize};

pub use self::{
    cause::*, client::*, coordination::*, data::*, gang::*, hub::*, inspection::*, job::*, output::*,
    query::*, task::*, worker::*,
};
use crate::WorkerId;

/// The first frame on a link to a scheduler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hello {
    Client(ClientHello),
    Worker(Box<WorkerHello>),
    /// Asks the scheduler to join this link to a worker's port. It answers with one
    /// `Result<(), String>`, and after `Ok` only copies bytes.
    Tunnel(WorkerId),
    /// Asks the hub to join this link to that of another rank. It answers with [`HubReply`].
    Hub(HubHello),
}
