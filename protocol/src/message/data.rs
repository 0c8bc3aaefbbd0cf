//! On a worker's own port: values in and out, and calls that are not tasks.
//!
//! A link carries one request at a time. While a worker prepares an answer it sends
//! [`DataReply::Wait`] every second, so that silence means a broken link.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Failure;
use crate::{Blob, ClusterId, TaskId, WorkerId};

/// A stream of this size in an answer may be sent from the store's own pages, which the network reads for
/// as long as it likes. So its reader says `()` once it has all of it, and the worker answers `()` to
/// vouch that it kept the pages unchanged until then.
pub const LENT_STREAM_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DataRequest {
    /// Answered with `Identity`. It opens every link, since another worker may have the port by now.
    Identify,
    /// Answered with `Values` frames that cover the tasks in order. A worker outlives a cluster, and
    /// the next uses the same task ids, so what is asked for another cluster is absent.
    Get(ClusterId, Vec<TaskId>),
    /// Stores scattered values. Answered with `Stored` or `Failed`.
    Put(ClusterId, Vec<(TaskId, Body)>),
    /// Has no answer. The link goes on through a tunnel, which descriptors cannot pass.
    Tunnelled,
    /// Runs in the main executor, outside any slot. Answered with `Returned` or `Failed`.
    Call(Blob),
    /// Answered with `Inspected`.
    Inspect(super::Inspection),
    /// Hands the link to the worker's service of that name, for good. Answered with `Serving` or `Failed`.
    Service(String),
}

/// How one value travels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    Bytes(Blob),
    /// That many raw bytes follow the frame, in the order of the frame's streams.
    Stream {
        size_bytes: u64,
    },
    /// A [`crate::Lease`] came with the frame, in the order of the frame's descriptors.
    Shared {
        size_bytes: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fetched {
    Value(Body),
    Absent,
    /// The value is there, but cannot become bytes. The failure goes to the one who asked.
    Failed(Arc<Failure>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DataReply {
    Identity(WorkerId),
    Wait,
    Values(Vec<Fetched>),
    Stored,
    Returned(Blob),
    Inspected(super::Inspected),
    Failed(Arc<Failure>),
    Serving,
}
