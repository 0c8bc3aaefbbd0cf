//! Requests to the scheduler, each kept until it is answered or nobody waits for it.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::oneshot;
use whimbrel_protocol::{
    HoldId, RequestId,
    message::{FromClient, Reply, Request, Selection},
};

use super::{Core, Hold, shared::Shared};
use crate::Error;

struct Asked {
    request: Request,
    /// The last batch that was made before it.
    after: u64,
    answer: oneshot::Sender<Result<Reply, String>>,
}

#[derive(Default)]
pub(super) struct Requests {
    unanswered: BTreeMap<RequestId, Asked>,
    next_id: u64,
    /// The first id that this link has not carried.
    unsent: u64,
    shutdown_sent: bool,
}

impl Requests {
    /// The next request that is due once the batches up to `sent` have gone.
    pub(super) fn next_unsent(&mut self, sent: u64) -> Option<FromClient> {
        let (&id, asked) = self.unanswered.range(RequestId(self.unsent)..).next()?;
        if asked.after > sent {
            return None;
        }
        self.unsent = id.0 + 1;
        self.shutdown_sent |= matches!(asked.request, Request::Shutdown);
        Some(FromClient::Request { id, request: asked.request.clone() })
    }

    pub(super) fn resume(&mut self) {
        self.unsent = 0;
    }

    pub(super) fn shutdown_sent(&self) -> bool {
        self.shutdown_sent
    }

    pub(super) fn end(self) {
        for asked in self.unanswered.into_values() {
            if self.shutdown_sent && matches!(asked.request, Request::Shutdown) {
                let _ = asked.answer.send(Ok(Reply::Done));
            }
        }
    }
}

/// Withdraws a request when its future is dropped.
struct Withdraw(Arc<Shared>, RequestId);

impl Drop for Withdraw {
    fn drop(&mut self) {
        // One that never left would be lost, though its caller was promised that it is sent at once.
        if let Ok(mut state) = self.0.open()
            && self.1.0 < state.requests.unsent
        {
            state.requests.unanswered.remove(&self.1);
        }
    }
}

impl Shared {
    pub(super) fn request(
        self: &Arc<Self>,
        request: Request,
    ) -> impl Future<Output = Result<Reply, Error>> + use<> {
        let asked = self.open().ok().map(|mut state| {
            if matches!(request, Request::Restart) {
                // Every task is about to be cancelled, so no later row may share a hold on one.
                state.keyed.clear();
            }
            let (answer, answered) = oneshot::channel();
            let (id, after) = (RequestId(state.requests.next_id), state.outbox.cut());
            state.requests.next_id += 1;
            state.requests.unanswered.insert(id, Asked { request, after, answer });
            self.send(state);
            (Withdraw(self.clone(), id), answered)
        });
        let shared = self.clone();
        async move {
            let disconnected = || Error::Disconnected(shared.disconnection().message.clone());
            let (_withdraw, answered) =
                asked.filter(|_| shared.forked().is_none()).ok_or_else(disconnected)?;
            answered.await.map_err(|_| disconnected())?.map_err(Error::Refused)
        }
    }

    pub(super) fn answer(&self, id: RequestId, reply: Result<Reply, String>) {
        let asked = self.state.lock().requests.unanswered.remove(&id);
        if let Some(asked) = asked {
            let _ = asked.answer.send(reply);
        }
    }

    pub(super) fn sync(self: &Arc<Self>) -> impl Future<Output = Result<(), Error>> + use<> {
        let reply = self.request(Request::Tasks(Selection::Keys(Vec::new())));
        async move { reply.await.map(drop) }
    }
}

impl Core {
    /// Sends the request at once, after all that was submitted before it.
    pub fn request(&self, request: Request) -> impl Future<Output = Result<Reply, Error>> + Send + use<> {
        self.shared().request(request)
    }

    /// Ends once the scheduler has seen all that was submitted so far.
    pub fn sync(&self) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        self.shared().sync()
    }

    /// The ids under which a request can name these holds.
    pub fn hold_ids(&self, holds: &[Hold]) -> Result<Vec<HoldId>, Error> {
        let id = |hold: &Hold| match hold.local_failure() {
            _ if !hold.belongs_to(self) => Err(Error::Refused(format!(
                "{} belongs to another client\nhint: ask the client that submitted it",
                hold.key()
            ))),
            Some(failure) => Err(Error::Task(failure)),
            None => Ok(hold.id()),
        };
        holds.iter().map(id).collect()
    }
}
