//! The calls that a rank makes, and the choice of algorithm for each.

use std::fmt;

use serde::{Serialize, de::DeserializeOwned};
use tokio::runtime::{Builder, Runtime};
use whimbrel_protocol::message::RankSpec;

use crate::{
    Element, Error, Number, Op, bulk, connect::connect, error::Fault, pace::Pace, peers::Peers, roll::Roll,
};

/// How many bytes of values ride along with one roll call, from all ranks together.
const CARRIED_BYTES: usize = 16 << 10;

/// One rank's way to the others. All ranks must make the same calls in the same order.
///
/// Calls block, and must not be made from async code. They wait for as long as the other ranks live. Once
/// it is dropped, their calls fail.
pub struct Communicator {
    spec: RankSpec,
    /// Made by the first call, with the channels.
    runtime: Option<Runtime>,
    peers: Peers,
    roll: Roll,
    stop: Box<dyn Fn() -> bool + Send>,
    fault: Option<Fault>,
    qualifier: String,
}

impl Communicator {
    /// Opens nothing before the first call. A rank has one communicator.
    pub fn new(spec: &RankSpec) -> Self {
        Self {
            spec: spec.clone(),
            runtime: None,
            peers: Peers::new(spec.place.rank, spec.place.size),
            roll: Roll::default(),
            stop: Box::new(|| false),
            fault: None,
            qualifier: String::new(),
        }
    }

    /// Makes a call that waits fail with [`Error::Cancelled`] once `stop` is true. It must be quick.
    pub fn stop_when(&mut self, stop: impl Fn() -> bool + Send + 'static) {
        self.stop = Box::new(stop);
    }

    pub fn rank(&self) -> u32 {
        self.peers.rank
    }

    pub fn size(&self) -> u32 {
        self.peers.size
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.agree(format_args!("barrier"), &[], 0)
    }

    /// The `value` of `root`. Those of other ranks are dropped.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&mut self, value: T, root: u32) -> Result<T, Error> {
        let bytes = if root == self.rank() { self.encode("broadcast", &value)? } else { Vec::new() };
        self.broadcast_bytes(&bytes, root)?.map_or(Ok(value), |bytes| decode(&bytes, root))
    }

    /// The `bytes` of `root`, which itself gets `None`.
    pub fn broadcast_bytes(&mut self, bytes: &[u8], root: u32) -> Result<Option<Vec<u8>>, Error> {
        let (size, is_root) = (self.size(), root == self.rank());
        if root >= size {
            return Err(
                self.refuse("broadcast", format!("a gang of {size} has no rank {root} to be the root"))
            );
        }
        self.agree(
            format_args!("broadcast from rank {root}"),
            if is_root { bytes } else { &[] },
            CARRIED_BYTES,
        )?;
        match self.roll.value(root) {
            _ if size == 1 => Ok(None),
            Some(bytes) => Ok((!is_root).then(|| bytes.to_vec())),
            None if is_root => {
                self.run(async |peers, _, pace| bulk::send_broadcast(peers, bytes, pace).await).map(|()| None)
            }
            None => {
                let mut bytes = vec![0; self.roll.value_bytes(root)];
                self.run(async |peers, _, pace| {
                    bulk::receive_broadcast(peers, root, &mut bytes, pace).await
                })?;
                Ok(Some(bytes))
            }
        }
    }

    /// The `value` of each rank, by rank.
    pub fn allgather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>, Error> {
        let bytes = self.encode("allgather", value)?;
        self.allgather_bytes(&bytes)?.iter().zip(0..).map(|(bytes, rank)| decode(bytes, rank)).collect()
    }

    /// The `bytes` of each rank, by rank. Their lengths may differ.
    pub fn allgather_bytes(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.agree(format_args!("allgather"), bytes, self.share_bytes())?;
        let missing: Vec<_> = (0..self.size()).map(|rank| self.roll.value(rank).is_none()).collect();
        let known = |rank| if rank == self.rank() { Some(bytes) } else { self.roll.value(rank) };
        let mut values: Vec<_> = (0..self.size())
            .map(|rank| known(rank).map_or_else(|| vec![0; self.roll.value_bytes(rank)], <[u8]>::to_vec))
            .collect();
        if self.size() > 1 && missing.contains(&true) {
            self.run(async |peers, _, pace| bulk::allgather(peers, &mut values, &missing, pace).await)?;
        }
        Ok(values)
    }

    /// Reduces the ranks' `values`, element by element. Every rank gets the same bits.
    pub fn allreduce<T: Element>(&mut self, values: &[T], op: Op) -> Result<Vec<T>, Error> {
        let mut reduced = vec![T::zeroed(); values.len()];
        self.allreduce_bytes(
            bytemuck::cast_slice(values),
            bytemuck::cast_slice_mut(&mut reduced),
            T::NUMBER,
            op,
        )?;
        Ok(reduced)
    }

    /// [`allreduce`](Self::allreduce) for a type that is known only at run time, into the caller's memory.
    pub fn allreduce_bytes(
        &mut self,
        input: &[u8],
        output: &mut [u8],
        number: Number,
        op: Op,
    ) -> Result<(), Error> {
        let (op_name, type_name, count) = (op.name(), number.name(), input.len() / number.size_bytes());
        let Some(kernel) = number.kernel(op) else {
            return Err(
                self.refuse("allreduce", format!("the op {op_name:?} has no meaning for {type_name}"))
            );
        };
        if count * number.size_bytes() != input.len() || output.len() != input.len() {
            let reason = format!("the input and the output must hold the same whole number of {type_name}");
            return Err(self.refuse("allreduce", reason));
        }
        self.agree(format_args!("allreduce({op_name}) of {count} {type_name}"), input, self.share_bytes())?;
        if self.size() == 1 {
            output.copy_from_slice(input);
        } else if let Some(first) = self.roll.value(0) {
            output.copy_from_slice(first);
            (1..self.size())
                .filter_map(|rank| self.roll.value(rank))
                .for_each(|next| kernel(output, None, next));
        } else {
            self.run(async |peers, _, pace| bulk::allreduce(peers, input, output, kernel, pace).await)?;
        }
        Ok(())
    }

    /// Adds `text` to what the ranks must agree on in the next call.
    #[doc(hidden)]
    pub fn qualify(&mut self, text: &str) {
        text.clone_into(&mut self.qualifier);
    }

    /// Stands in for a `call` that cannot be made, so that the other ranks fail too and stay in step.
    #[doc(hidden)]
    pub fn refuse(&mut self, call: &str, reason: String) -> Error {
        self.qualifier.clear();
        match self.agree(format_args!("{call} in vain ({reason})"), &[], 0) {
            Err(Error::Cancelled) => Error::Cancelled,
            _ => Error::Invalid(reason),
        }
    }

    fn share_bytes(&self) -> usize {
        CARRIED_BYTES / self.size() as usize
    }

    fn encode(&mut self, call: &str, value: &impl Serialize) -> Result<Vec<u8>, Error> {
        rmp_serde::to_vec_named(value)
            .map_err(|error| self.refuse(call, format!("the value will not serialise: {error}")))
    }

    fn agree(&mut self, call: fmt::Arguments<'_>, value: &[u8], carry_bytes: usize) -> Result<(), Error> {
        self.roll.begin(format_args!("{call}{}", self.qualifier), value, carry_bytes);
        self.qualifier.clear();
        if self.size() > 1 {
            self.run(async |peers, roll, pace| roll.call(peers, pace).await)?;
        }
        self.roll.check()
    }

    /// Any failure here leaves the channels in the middle of a call, so it closes them.
    fn run(
        &mut self,
        work: impl AsyncFnOnce(&mut Peers, &mut Roll, &Pace) -> Result<(), Fault>,
    ) -> Result<(), Error> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone().into());
        }
        let done = self.open().and_then(|()| {
            let (runtime, pace) = (self.runtime.as_ref().expect("it was just opened"), Pace::default());
            pace.run(
                runtime,
                self.peers.has_links(),
                &self.stop,
                work(&mut self.peers, &mut self.roll, &pace),
            )
        });
        done.map_err(|fault| self.close(fault).into())
    }

    fn open(&mut self) -> Result<(), Fault> {
        if self.runtime.is_some() {
            return Ok(());
        }
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Fault::Link(format!("cannot wait for sockets: {error}")))?;
        Pace::default().run(
            self.runtime.insert(runtime),
            true,
            &self.stop,
            connect(&self.spec, &mut self.peers),
        )
    }

    fn close(&mut self, mut fault: Fault) -> Fault {
        if let Some(runtime) = self.runtime.take() {
            // A communicator may be dropped in async code, where its runtime must not be entered.
            if tokio::runtime::Handle::try_current().is_ok() {
                let (peers, told) = (&mut self.peers, fault.clone());
                let closed =
                    std::thread::scope(|scope| scope.spawn(|| farewell(&runtime, peers, told)).join());
                fault = closed.unwrap_or(fault);
            } else {
                fault = farewell(&runtime, &mut self.peers, fault);
            }
            runtime.shutdown_background();
        }
        self.fault.insert(fault).clone()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.close(Fault::Peer(format!("rank {} has ended without making it", self.rank())));
    }
}

fn farewell(runtime: &Runtime, peers: &mut Peers, fault: Fault) -> Fault {
    let pace = Pace::default();
    let closed = pace.run(runtime, true, &|| false, async { Ok(peers.close(fault, &pace).await) });
    closed.unwrap_or_else(|fault| fault)
}

fn decode<T: DeserializeOwned>(bytes: &[u8], rank: u32) -> Result<T, Error> {
    rmp_serde::from_slice(bytes).map_err(|error| Error::Value { rank, reason: error.to_string() })
}
