//! The identities that cross the wire.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub Uuid);

        impl $name {
            pub fn random() -> Self {
                Self(Uuid::new_v4())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

random_id! {
    /// One history of tasks. It outlives a scheduler process only through a state directory.
    ClusterId
}
random_id! {
    /// One worker daemon, across all of its links.
    WorkerId
}

impl WorkerId {
    /// No worker's: a tunnel to it ends at the scheduler's own executor.
    pub const SCHEDULER: Self = Self(uuid::Uuid::nil());
}

random_id! {
    /// One client, across all of its links.
    ClientId
}

/// The number that the scheduler gives a client, never given twice in one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClientNumber(pub u32);

impl ClientNumber {
    pub const MAX: Self = Self((1 << (64 - SERIAL_BITS)) - 1);
}

const SERIAL_BITS: u32 = 40;

/// A client's claim on a task: one for each row that it submits, numbered by the client itself.
///
/// No number is used twice, so it is also the generation of a key: a late release or notice can
/// never touch a newer task of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HoldId(pub u64);

impl HoldId {
    pub const MAX_SERIAL: u64 = (1 << SERIAL_BITS) - 1;

    pub fn new(client: ClientNumber, serial: u64) -> Self {
        Self(u64::from(client.0) << SERIAL_BITS | (serial & Self::MAX_SERIAL))
    }

    pub fn client(self) -> ClientNumber {
        ClientNumber((self.0 >> SERIAL_BITS) as u32)
    }
}

/// A task and its result. It is the number of the hold that created the task, so a row that is
/// sent again to a restarted scheduler names the result that a worker already has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskId(pub u64);

impl From<HoldId> for TaskId {
    fn from(hold: HoldId) -> Self {
        Self(hold.0)
    }
}

/// One try at running a task on one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Attempt(pub u32);

/// The short name of a function, chosen by the side that defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FunctionId(pub u32);

/// Pairs a client's request with its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// A 128-bit content hash, as its high and low halves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub u64, pub u64);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        xxhash_rust::xxh3::xxh3_128(bytes).into()
    }

    /// The hash of this one followed by `next`.
    pub fn then(self, next: Self) -> Self {
        Self::of([self.0, self.1, next.0, next.1].map(u64::to_le_bytes).as_flattened())
    }
}

impl From<u128> for Digest {
    fn from(bits: u128) -> Self {
        Self((bits >> 64) as u64, bits as u64)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.0, self.1)
    }
}
