//! What Whimbrel's processes say to one another, and how it travels.

mod address;
mod blob;
#[doc(hidden)]
pub mod brief;
pub mod comm;
mod command;
mod data_link;
mod error;
#[doc(hidden)]
pub mod frame;
mod handshake;
mod ids;
mod key;
mod link;
mod linux;
#[doc(hidden)]
pub mod logbook;
#[doc(hidden)]
pub mod message;
mod scheduler_file;
mod secret;
mod serial_map;
mod task_handle;
mod transport;
#[doc(hidden)]
pub mod value;

#[doc(hidden)]
pub use self::serial_map::{SerialHasher, SerialMap, SerialSet};
pub use self::{
    address::Address,
    command::Command,
    error::Error,
    key::Key,
    secret::Secret,
    task_handle::Task,
    transport::{Certificates, Pem},
};
#[doc(hidden)]
pub use self::{
    blob::Blob,
    data_link::{DataLink, Dialer, Fetch, Received},
    handshake::PROTOCOL_VERSION,
    ids::*,
    key::KeySpec,
    link::{Incoming, Link, Listener, MAX_DESCRIPTORS, Reader, Writer},
    linux::{Lease, Mapping, Segment, raise_descriptor_limit},
    scheduler_file::SchedulerFile,
    transport::TlsFlags,
};
