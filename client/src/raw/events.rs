//! What the scheduler has to say beside notices and replies.

use std::{
    collections::{BTreeMap, VecDeque},
    pin::pin,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Core, shared::Shared};

/// Past this many unread events, the oldest are dropped.
const MAX_EVENTS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Warning(String),
    /// What a worker's runtime has installed. It is told again on each new link.
    Versions {
        worker: String,
        versions: BTreeMap<String, String>,
    },
}

#[derive(Default)]
pub(super) struct Events {
    unread: Mutex<VecDeque<Event>>,
    arrived: Notify,
}

impl Events {
    pub(super) fn push(&self, event: Event) {
        let mut unread = self.unread.lock();
        if unread.len() == MAX_EVENTS {
            unread.pop_front();
        }
        unread.push_back(event);
        drop(unread);
        self.arrived.notify_waiters();
    }

    fn take(&self) -> Vec<Event> {
        self.unread.lock().drain(..).collect()
    }
}

impl Shared {
    async fn next_events(&self) -> Vec<Event> {
        while self.forked().is_none() {
            let arrived = pin!(self.events.arrived.notified());
            let events = self.events.take();
            if !events.is_empty() || self.ended.is_cancelled() {
                return events;
            }
            self.ended.run_until_cancelled(arrived).await;
        }
        Vec::new()
    }
}

impl Core {
    pub fn take_events(&self) -> Vec<Event> {
        if self.shared().forked().is_some() { Vec::new() } else { self.shared().events.take() }
    }

    /// The unread events, once there are any. There are none only when the client has ended.
    pub fn next_events(&self) -> impl Future<Output = Vec<Event>> + Send + use<> {
        let shared = self.shared().clone();
        async move { shared.next_events().await }
    }

    /// Passes on every event until the client ends, without keeping it open.
    pub fn for_each_event(&self, handle: fn(Event)) -> impl Future<Output = ()> + Send + use<> {
        let shared = self.shared().clone();
        async move {
            while let events = shared.next_events().await
                && !events.is_empty()
            {
                events.into_iter().for_each(handle);
            }
        }
    }
}
