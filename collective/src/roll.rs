//! The roll call that opens every collective: each rank learns what all have called.
//!
//! It takes the same rounds whatever the call, log2 of the size, and in each a rank passes on what it has
//! heard so far. A small value rides along.

use std::{fmt, io::Write, ops::Range};

use futures::future::try_join;

use crate::{Error, error::Fault, pace::Pace, peers::Peers};

/// An entry is three lengths (of the call's text, of the value, and of as much of it as rides along), then
/// the text and that much of the value.
const HEAD_BYTES: usize = 24;

struct Entry {
    call: Range<usize>,
    value_bytes: usize,
    carried: Range<usize>,
}

/// Kept between calls for its buffers.
#[derive(Default)]
pub(crate) struct Roll {
    bytes: Vec<u8>,
    incoming: Vec<u8>,
    /// While the roll is called, from this rank onwards. After it, by rank.
    entries: Vec<Entry>,
}

impl Roll {
    /// Begins a roll with this rank's own entry. Two calls match if their texts do.
    pub(crate) fn begin(&mut self, call: fmt::Arguments<'_>, value: &[u8], carry_bytes: usize) {
        let carried = if value.len() <= carry_bytes { value } else { &[] };
        self.entries.clear();
        self.bytes.clear();
        self.bytes.resize(HEAD_BYTES, 0);
        self.bytes.write_fmt(call).expect("a vector takes every write");
        let head = [self.bytes.len() - HEAD_BYTES, value.len(), carried.len()];
        self.bytes[..HEAD_BYTES].copy_from_slice(head.map(|len| (len as u64).to_le_bytes()).as_flattened());
        self.bytes.extend_from_slice(carried);
        self.index().expect("the entry was just written");
    }

    pub(crate) async fn call(&mut self, peers: &mut Peers, pace: &Pace) -> Result<(), Fault> {
        for stride in peers.strides() {
            let count = stride.min(peers.size - stride) as usize;
            let from = peers.after(stride);
            let (sender, receiver) = peers.pair(peers.before(stride), from);
            let heard = &self.bytes[..self.entries[count - 1].carried.end];
            self.incoming.clear();
            try_join(sender.send(heard, pace), receiver.append(&mut self.incoming, pace)).await?;
            self.bytes.extend_from_slice(&self.incoming);
            if self.index() != Some(stride as usize + count) {
                return Err(Fault::out_of_step(from));
            }
        }
        self.entries.rotate_right(peers.rank as usize);
        Ok(())
    }

    /// Finds the entries that are new, and returns how many there are in all.
    fn index(&mut self) -> Option<usize> {
        let mut at = self.entries.last().map_or(0, |entry| entry.carried.end);
        while at < self.bytes.len() {
            let head: [[u8; 8]; 3] = bytemuck::pod_read_unaligned(self.bytes.get(at..at + HEAD_BYTES)?);
            let [call_bytes, value_bytes, carried_bytes] = head.map(|len| u64::from_le_bytes(len) as usize);
            let call = at + HEAD_BYTES..(at + HEAD_BYTES).checked_add(call_bytes)?;
            at = call.end.checked_add(carried_bytes)?;
            self.entries.push(Entry { carried: call.end..at, call, value_bytes });
        }
        (at == self.bytes.len()).then_some(self.entries.len())
    }

    /// Gives every rank the same verdict.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let call = |rank: usize| &self.bytes[self.entries[rank].call.clone()];
        let Some(odd) = (1..self.entries.len()).find(|&rank| call(rank) != call(0)) else { return Ok(()) };
        let [first, other] = [0, odd].map(|rank| String::from_utf8_lossy(call(rank)));
        Err(Error::Mismatch(format!("rank 0 called {first}, and rank {odd} called {other}")))
    }

    pub(crate) fn value_bytes(&self, rank: u32) -> usize {
        self.entries[rank as usize].value_bytes
    }

    /// That rank's value, if it rode along.
    pub(crate) fn value(&self, rank: u32) -> Option<&[u8]> {
        let entry = &self.entries[rank as usize];
        (entry.carried.len() == entry.value_bytes).then(|| &self.bytes[entry.carried.clone()])
    }
}
