//! Applies what the scheduler says to holds, peers, batches and requests.

use std::sync::{Arc, Weak};

use tokio_util::sync::CancellationToken;
use whimbrel_protocol::{
    HoldId,
    message::{Contact, Failure, FailureKind, ToClient},
};

use super::{
    Event, Hold,
    hold::Phase,
    shared::{Peer, Shared},
    wait::Wakers,
};

/// How many holds are looked up before submitters get their turn at the lock.
const NOTICES_PER_LOCK: usize = 256;

fn subject(message: &ToClient) -> Option<HoldId> {
    match message {
        ToClient::Finished { hold, .. } | ToClient::Failed { hold, .. } | ToClient::Pending(hold) => {
            Some(*hold)
        }
        _ => None,
    }
}

impl Shared {
    /// Applies one frame, in order. If it closes the link, returns the reason.
    pub(super) fn receive(self: &Arc<Self>, frame: Vec<ToClient>) -> Result<(), String> {
        let mut wakers = Wakers::default();
        let mut messages = frame.into_iter();
        let mut holds = Vec::with_capacity(messages.len().min(NOTICES_PER_LOCK));
        while messages.len() > 0 {
            let state = self.state.lock();
            let find = |message| state.watched.get(&subject(message)?).and_then(Weak::upgrade).map(Hold);
            holds.extend(messages.as_slice().iter().take(NOTICES_PER_LOCK).map(find));
            drop(state);
            for (hold, message) in holds.drain(..).zip(&mut messages) {
                self.apply(message, hold, &mut wakers)?;
            }
        }
        Ok(())
    }

    fn apply(
        self: &Arc<Self>,
        message: ToClient,
        hold: Option<Hold>,
        wakers: &mut Wakers,
    ) -> Result<(), String> {
        match (message, hold) {
            (ToClient::Finished { task, worker, result, .. }, Some(hold)) => {
                hold.finish(task, worker, result, wakers)
            }
            (ToClient::Failed { failure, .. }, Some(hold)) => {
                use FailureKind::{Cancelled, DataLost, Refused, UnknownKey};
                if matches!(failure.kind, Cancelled | DataLost | Refused | UnknownKey) {
                    // The same row deserves a new try.
                    self.state.lock().forget_key(&hold.0, hold.0.shared_key());
                }
                hold.enter(Phase::Failed(failure), false, wakers);
            }
            (ToClient::Pending(_), Some(hold)) => hold.enter(Phase::Pending, false, wakers),
            (ToClient::Finished { .. } | ToClient::Failed { .. } | ToClient::Pending(_), None) => {}
            (ToClient::Durable(number), _) => self.confirm(number),
            (ToClient::Peer(contact), _) => self.meet(contact),
            (ToClient::PeerGone(worker), _) => {
                let peer = self.peers.lock().remove(&worker);
                peer.inspect(|peer| peer.gone.cancel());
                self.dialer.forget(worker);
            }
            (ToClient::Reply { id, reply }, _) => self.answer(id, reply),
            (ToClient::Versions { worker, versions }, _) => {
                self.events.push(Event::Versions { worker, versions })
            }
            (ToClient::Warning(warning), _) => self.events.push(Event::Warning(warning)),
            (ToClient::Output(piece), _) => self.deliver(*piece),
            (ToClient::Refusing(reason), _) => self.set_refusing(reason),
            (ToClient::Heartbeat, _) => self.confirm_output(),
            (ToClient::Welcome { .. }, _) => {}
            (ToClient::Close { reason }, _) => return Err(reason),
        }
        Ok(())
    }

    pub(super) fn set_refusing(&self, reason: Option<String>) {
        let mut state = self.state.lock();
        state.refusing = reason.map(|reason| Failure::shared(FailureKind::Refused, reason));
        self.measure_backlog(&state);
        drop(state);
        self.confirmed.notify_waiters();
    }

    fn confirm(&self, number: u64) {
        let mut state = self.state.lock();
        let batches = state.outbox.confirm(number);
        self.measure_backlog(&state);
        drop(state);
        self.confirmed.notify_waiters();
        if self.refusal().is_some() {
            // The goodbye may have been waiting for this.
            self.wake_writer.notify_one();
        }
        drop(batches);
    }

    fn meet(&self, contact: Contact) {
        let mut peers = self.peers.lock();
        let gone = peers.remove(&contact.id).map_or_else(CancellationToken::new, |known| known.gone);
        peers.insert(contact.id, Peer { contact, gone });
    }
}
