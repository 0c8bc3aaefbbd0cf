//! Locks, queues and all else that clients share through the scheduler. Payloads are opaque.
//!
//! A call is sent again on a new link, and its reply can be lost, yet it takes effect once: the
//! scheduler keeps a receipt under the call's [`Ticket`] until the client settles it. Replies come in
//! the order that they were decided, and only once their effects are durable.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::Failure;
use crate::{Blob, ClientNumber, Key, TaskId};

/// How often a client that may hold leases sends [`Coordinate::Renew`].
pub const RENEW_EVERY: Duration = Duration::from_secs(5);

/// The most that the names, payloads and keys of one call may take.
pub const MAX_CALL_BYTES: usize = 256 << 20;

/// Names one call of one client, which never uses it twice. It also names the lease that it won.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ticket(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Coordinate {
    /// Answered with [`super::Reply::Answer`] once it can be carried out. The rest get `Done`.
    Call(Ticket, Ask),
    /// Has the call answered with [`Answer::Withdrawn`] if it still waits. With `undo`, the items or
    /// the lease that it took are given back.
    Withdraw { ticket: Ticket, undo: bool },
    /// Drops the receipt. It may be sent only once the call's reply has arrived.
    Settle(Ticket),
    /// Shows that the client's process is alive.
    Renew,
}

/// Each has names of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Shelf {
    Variable,
    Dataset,
    /// An event is set while it has an entry.
    Event,
    Metadata,
}

/// What a lease is held on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Resource {
    Semaphore(String),
    /// One of the names of a multi-lock.
    Part(String),
}

/// A value to keep. The tasks of `keys` are held for as long as it is kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub payload: Blob,
    pub keys: Vec<Key>,
}

/// A value that is kept. The receipt of a call that read it holds its tasks too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: Vec<String>,
    pub payload: Blob,
    pub tasks: Vec<TaskId>,
}

/// Unless it says otherwise, each is answered with [`Answer::Done`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ask {
    /// Stores all or none, each in place of what was at its path or below it. Without `replace`, a
    /// path that is taken is a `Conflict`.
    Store {
        shelf: Shelf,
        entries: Vec<(Vec<String>, Offer)>,
        replace: bool,
    },
    Remove {
        shelf: Shelf,
        names: Vec<String>,
    },
    /// `Entries`: those at each path, above it and below it, with those above first.
    Read {
        shelf: Shelf,
        paths: Vec<Vec<String>>,
    },
    /// `Entries`: the one of that name, once there is one.
    Await {
        shelf: Shelf,
        name: String,
    },
    /// `Names`.
    List(Shelf),

    /// The first to open a queue sets its capacity, where 0 is none. The last to close it drops it.
    Open {
        queue: String,
        capacity: u64,
    },
    Close {
        queue: String,
    },
    Put {
        queue: String,
        item: Offer,
    },
    /// `Entries`: exactly `count` once they are there, or for `None` whatever can be had at once.
    Take {
        queue: String,
        count: Option<u64>,
    },
    /// `Count`.
    Length {
        queue: String,
    },

    /// Sets how many leases a semaphore has. It is a `Conflict` if it has another number.
    Limit {
        semaphore: String,
        leases: u64,
    },
    /// Wins one lease on `count` of the resources at once, each of which has `leases` in all.
    Acquire {
        resources: Vec<Resource>,
        count: u64,
        leases: u64,
    },
    /// `Count`: 1 if the lease was still held, or else 0.
    Release(Ticket),
    /// `Count`: the leases that are held.
    Leases {
        semaphore: String,
    },
    /// Ends a semaphore's limit and leases, and refuses its waiters. `Count`: the leases ended.
    Dissolve {
        semaphore: String,
    },

    Log {
        topics: Vec<String>,
        payload: Blob,
    },
    /// `Events`: those that are kept, of one topic or of all.
    History(Option<String>),
    /// `Events`: those of the topic after that number, once there are any. For `None` it is a
    /// `Count`: the number of the latest event.
    Listen {
        topic: String,
        after: Option<u64>,
    },

    /// Adds a [`Preparation`] at the end, or in the place of the one of that name.
    Prepare {
        name: String,
        call: Blob,
        undo: Option<Blob>,
    },
    /// `Count`: 1 if there was one of that name, or else 0.
    Unprepare {
        name: String,
    },
    /// `Names`, in order.
    Preparations,
    /// `Prepared`, once every worker that runs Python has caught up with the list.
    Prepared {
        name: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    /// The call had no effect.
    Withdrawn,
    /// The call had no effect, because of what this name already stands for.
    Conflict(String),
    Count(u64),
    Names(Vec<String>),
    Entries(Vec<Entry>),
    /// The number, topic and payload of each, oldest first.
    Events(Vec<(u64, String, Blob)>),
    /// Each worker's address, and how the preparation failed there if it did.
    Prepared(Vec<(String, Option<Arc<Failure>>)>),
}

/// The call that added a preparation, which no other in the cluster shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PreparationId(pub ClientNumber, pub Ticket);

/// A call that every Python executor runs before its next job, such as the set-up of a plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preparation {
    pub id: PreparationId,
    pub name: String,
    pub call: Blob,
    /// What an executor that ran `call` runs when the preparation is removed or replaced.
    pub undo: Option<Blob>,
}

impl Ask {
    /// About what it takes on the wire, and once it is kept.
    pub fn size_bytes(&self) -> usize {
        const OVERHEAD_BYTES: usize = 32;
        let name = |name: &String| name.len() + OVERHEAD_BYTES;
        let names = |names: &Vec<String>| names.iter().map(name).sum::<usize>() + OVERHEAD_BYTES;
        let key = |(Key::Text(text) | Key::Literal(text)): &Key| text.len() + OVERHEAD_BYTES;
        let offer = |offer: &Offer| offer.payload.len() + offer.keys.iter().map(key).sum::<usize>();
        match self {
            Self::Store { entries, .. } => entries.iter().map(|(path, item)| names(path) + offer(item)).sum(),
            Self::Remove { names: all, .. } => names(all),
            Self::Read { paths, .. } => paths.iter().map(names).sum(),
            Self::Put { queue, item } => name(queue) + offer(item),
            Self::Acquire { resources, .. } => {
                resources.iter().map(|(Resource::Semaphore(one) | Resource::Part(one))| name(one)).sum()
            }
            Self::Log { topics, payload } => {
                names(topics).saturating_add(payload.len().saturating_mul(topics.len()))
            }
            Self::Prepare { name: one, call, undo } => {
                name(one) + call.len() + undo.as_ref().map_or(0, |undo| undo.len())
            }
            Self::Await { name: one, .. }
            | Self::Open { queue: one, .. }
            | Self::Close { queue: one }
            | Self::Take { queue: one, .. }
            | Self::Length { queue: one }
            | Self::Limit { semaphore: one, .. }
            | Self::Leases { semaphore: one }
            | Self::Dissolve { semaphore: one }
            | Self::History(Some(one))
            | Self::Listen { topic: one, .. }
            | Self::Unprepare { name: one }
            | Self::Prepared { name: one } => name(one),
            Self::List(_) | Self::Release(_) | Self::History(None) | Self::Preparations => OVERHEAD_BYTES,
        }
    }

    /// Says why the call is too large to be made, if it is.
    pub fn check_size(&self) -> Result<(), String> {
        match self.size_bytes() {
            ..=MAX_CALL_BYTES => Ok(()),
            bytes => Err(format!(
                "the scheduler takes {} MiB in one call, not {bytes} bytes\n\
                 hint: scatter a large value, and share its future instead",
                MAX_CALL_BYTES >> 20
            )),
        }
    }
}
