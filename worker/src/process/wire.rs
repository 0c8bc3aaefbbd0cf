//! The messages between a daemon and its executor, and their frames.
//!
//! A frame is a length in eight little-endian bytes, then that much MessagePack. A message takes its
//! descriptors from those that have arrived on its socket, oldest first.

use std::{collections::BTreeMap, io, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use smallvec::SmallVec;
use whimbrel_protocol::{
    Address, Blob, ClusterId, KeySpec, Secret, TaskId, WorkerId,
    message::{Failure, Function, RankSpec, Sampled, Stream},
};

use crate::executor::Setup;

const LENGTH_BYTES: usize = 8;
/// No report holds more than one large blob, and MessagePack has none larger.
pub(super) const MAX_REPORT_BYTES: u64 = u32::MAX as u64;
/// A buffer that one large message has grown is given back down to this.
pub(super) const KEPT_BUFFER_BYTES: usize = 1 << 20;

/// What an executor knows of its worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub worker: WorkerId,
    pub name: String,
    pub address: Address,
    pub scheduler: Address,
    pub secret: Secret,
    pub slots: u32,
    pub memory_limit_bytes: Option<u64>,
    pub resources: Vec<(String, f64)>,
    pub local_directory: PathBuf,
    pub rank: Option<Arc<RankSpec>>,
}

impl From<&Setup> for Identity {
    fn from(setup: &Setup) -> Self {
        let Setup { worker, name, address, scheduler, secret, slots, memory_limit_bytes, resources, .. } =
            setup.clone();
        let local_directory = setup.local_directory.to_string_lossy().into_owned().into();
        Self {
            worker,
            name,
            address,
            scheduler,
            secret,
            slots,
            memory_limit_bytes,
            resources,
            local_directory,
            rank: setup.rank.clone(),
        }
    }
}

/// The first frame on the control socket, which every release can read. An [`Identity`] follows, with
/// the region, the doorbell, the work socket, the pipes for output and, where the kernel has one, the
/// daemon's pidfd.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) release: String,
}

pub(super) const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Serialize, Deserialize)]
pub(super) enum Work {
    /// What the keys of later jobs are spelled with.
    Cluster(ClusterId),
    Define(u64, Arc<Function>),
    Forget(u64),
    Job(Sent),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Sent {
    pub(super) ticket: u64,
    pub(super) claim: u32,
    pub(super) task: TaskId,
    pub(super) key: KeySpec,
    pub(super) function: u64,
    pub(super) arguments: Blob,
    pub(super) inputs: SmallVec<[SentInput; 2]>,
    pub(super) actor: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum SentInput {
    Bytes(Blob),
    /// Comes with a descriptor.
    Lease {
        size_bytes: u64,
    },
    Resident(u64),
    Prior(u64),
    /// The same as the input at this earlier position.
    Repeat(usize),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Control {
    Interrupt(u64),
    Free(u64),
    Serialise {
        request: u64,
        resident: u64,
    },
    Call {
        request: u64,
        payload: Blob,
    },
    /// Answers [`Report::NeedRoom`]. `Ok` comes with a descriptor.
    Grant {
        room: u64,
        granted: Result<(), Arc<Failure>>,
    },
    Stacks(u64),
    Close,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Ready(BTreeMap<String, String>),
    Started(u64),
    Finished { ticket: u64, made: Made, duration_ns: u64 },
    Failed { ticket: u64, failure: Arc<Failure> },
    Bounced(u64),
    Seceded { ticket: u64, seceded: bool },
    NeedRoom { room: u64, size_bytes: u64 },
    Wrote { ticket: Option<u64>, stream: Stream, bytes: Blob, to_everyone: bool },
    Sampled(Vec<Sampled>),
    AbandonRoom(u64),
    Answer { request: u64, answer: Result<Made, Arc<Failure>> },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Made {
    Bytes(Blob),
    Room(u64),
    Resident { size_bytes: u64 },
}

/// Appends one frame.
pub(super) fn encode(message: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; LENGTH_BYTES]);
    rmp_serde::encode::write(out, message).expect("these messages always serialise");
    let length = (out.len() - start - LENGTH_BYTES) as u64;
    out[start..start + LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
}

/// Bytes that have arrived, of which the last frame may be incomplete.
#[derive(Default)]
pub(super) struct Frames {
    pub(super) bytes: Vec<u8>,
    start: usize,
}

impl Frames {
    pub(super) fn next<T: DeserializeOwned>(&mut self, limit_bytes: u64) -> io::Result<Option<T>> {
        if let Some((length, rest)) = self.bytes[self.start..].split_first_chunk() {
            let length = u64::from_le_bytes(*length);
            if length > limit_bytes {
                return Err(io::Error::other(format!("a message of {length} bytes is too long")));
            }
            if let Some(frame) = rest.get(..length as usize) {
                self.start += LENGTH_BYTES + frame.len();
                return rmp_serde::from_slice(frame).map(Some).map_err(io::Error::other);
            }
        }
        if self.start > 0 {
            self.bytes.drain(..std::mem::take(&mut self.start));
            self.bytes.shrink_to(KEPT_BUFFER_BYTES);
        }
        Ok(None)
    }
}
