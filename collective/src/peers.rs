//! A rank's channels to its neighbours: the ranks that lie a power of two before or after it.
//!
//! Those are all that the roll call, a binomial tree with any root, and a ring need.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join_all;
use tokio::time::timeout;

use crate::{
    channel::{Channel, Receiver, Sender},
    error::Fault,
    pace::Pace,
};

/// How long the reason for an end may take to send or to read.
const FAREWELL: Duration = Duration::from_millis(200);

pub(crate) struct Peers {
    pub rank: u32,
    pub size: u32,
    senders: BTreeMap<u32, Sender>,
    receivers: BTreeMap<u32, Receiver>,
    has_links: bool,
}

impl Peers {
    pub(crate) fn new(rank: u32, size: u32) -> Self {
        Self { rank, size, senders: BTreeMap::new(), receivers: BTreeMap::new(), has_links: false }
    }

    /// 1, 2, 4 and so on, below the size.
    pub(crate) fn strides(&self) -> impl DoubleEndedIterator<Item = u32> + use<> {
        (0..self.size.next_power_of_two().ilog2()).map(|power| 1 << power)
    }

    pub(crate) fn after(&self, distance: u32) -> u32 {
        (self.rank + distance) % self.size
    }

    pub(crate) fn before(&self, distance: u32) -> u32 {
        (self.rank + self.size - distance) % self.size
    }

    pub(crate) fn neighbours(&self) -> BTreeSet<u32> {
        self.strides().flat_map(|stride| [self.after(stride), self.before(stride)]).collect()
    }

    pub(crate) fn add(&mut self, peer: u32, channel: Channel) {
        self.has_links |= channel.is_link();
        self.senders.insert(peer, channel.0);
        self.receivers.insert(peer, channel.1);
    }

    pub(crate) fn has_links(&self) -> bool {
        self.has_links
    }

    pub(crate) fn pair(&mut self, to: u32, from: u32) -> (&mut Sender, &mut Receiver) {
        let pair = self.senders.get_mut(&to).zip(self.receivers.get_mut(&from));
        pair.expect("every algorithm keeps to neighbours")
    }

    pub(crate) fn to(&mut self, peer: u32) -> &mut Sender {
        self.pair(peer, peer).0
    }

    pub(crate) fn from(&mut self, peer: u32) -> &mut Receiver {
        self.pair(peer, peer).1
    }

    /// Tells every neighbour of `fault` and closes the channels. Returns it, or its cause if one is found.
    pub(crate) async fn close(&mut self, mut fault: Fault, pace: &Pace) -> Fault {
        if let Fault::Lost(peer) = fault
            && let Some(receiver) = self.receivers.get_mut(&peer)
        {
            fault = timeout(FAREWELL, receiver.last_word(pace)).await.unwrap_or(fault);
        }
        let retold = fault.retold(self.rank);
        let farewells = std::mem::take(&mut self.senders).into_values().map(|to| to.close(&retold, pace));
        let _ = timeout(FAREWELL, join_all(farewells)).await;
        self.receivers.clear();
        fault
    }
}
