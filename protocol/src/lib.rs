//! What Whimbrel's processes say to one another, and how it travels.

mod address;
mod blob;
pub mod brief;
pub mod comm;
mod command;
mod data_link;
mod error;
pub mod frame;
mod handshake;
mod ids;
mod key;
mod link;
mod linux;
#[doc(hidden)]
pub mod logbook;
pub mod message;
mod scheduler_file;
mod secret;
mod task_handle;
mod transport;
pub mod value;

pub use self::{
    address::Address,
    blob::Blob,
    command::Command,
    data_link::{DataLink, Dialer, Fetch, Received},
    error::Error,
    handshake::PROTOCOL_VERSION,
    ids::*,
    key::{Key, KeySpec},
    link::{Incoming, Link, Listener, MAX_DESCRIPTORS, Reader, Writer},
    linux::{Lease, Mapping, Segment, raise_descriptor_limit},
    scheduler_file::SchedulerFile,
    secret::Secret,
    task_handle::Task,
    transport::{Certificates, Pem, TlsFlags},
};
