//! The handle on one client. The client closes when the last one is dropped.

use std::sync::Arc;

use futures::future::try_join_all;
use whimbrel_protocol::{
    Address, ClientId, ClusterId, Secret,
    message::{Failure, Function},
};

use super::{FunctionHandle, Hold, link, shared::Shared};
use crate::{Error, Settings};

/// A connected client, with no knowledge of what its payloads mean.
#[derive(Clone)]
pub struct Core(Arc<CloseOnDrop>);

struct CloseOnDrop(Arc<Shared>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Runs of holds, each with the client that they belong to.
fn by_owner(holds: &[Hold]) -> impl Iterator<Item = (&Arc<Shared>, &[Hold])> {
    holds.chunk_by(|a, b| Arc::ptr_eq(a.shared(), b.shared())).map(|run| (run[0].shared(), run))
}

impl Core {
    /// Dials the scheduler, and keeps the link alive on the current tokio runtime.
    pub async fn connect(address: Address, secret: Secret, settings: Settings) -> Result<Self, Error> {
        Ok(Self(Arc::new(CloseOnDrop(link::connect(address, secret, settings).await?))))
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    pub fn id(&self) -> ClientId {
        self.shared().id
    }

    pub fn cluster(&self) -> ClusterId {
        self.shared().cluster
    }

    pub fn address(&self) -> &Address {
        &self.shared().address
    }

    pub fn dashboard_link(&self) -> Option<String> {
        self.shared().forked().is_none().then(|| self.shared().dashboard_link.lock().clone())?
    }

    /// Why the client takes no more work: it was closed, gave up, or this is a forked child.
    pub fn ended(&self) -> Option<Arc<Failure>> {
        self.shared().refusal()
    }

    /// Makes a function known to the scheduler, unless it is already.
    pub fn define(&self, function: Function) -> FunctionHandle {
        self.shared().define(Arc::new(function))
    }

    /// Whether what the scheduler has not confirmed yet is within [`Settings::backlog_bytes`].
    pub fn has_room(&self) -> bool {
        self.shared().has_room()
    }

    /// Waits for [`Self::has_room`].
    pub fn room(&self) -> impl Future<Output = ()> + Send + use<> {
        let shared = self.shared().clone();
        async move { shared.until(Shared::has_room).await }
    }

    /// Starts notices for holds that were submitted unwatched.
    pub fn watch(&self, holds: &[Hold]) {
        by_owner(holds).for_each(|(owner, holds)| owner.watch(holds));
    }

    /// Has the tasks run to their end, whoever holds them.
    pub fn keep(&self, holds: &[Hold]) {
        by_owner(holds).for_each(|(owner, holds)| owner.keep(holds));
    }

    /// Ends the holds at once, and has the scheduler end their tasks and unfinished consumers.
    pub fn cancel(&self, holds: &[Hold], force: bool) {
        by_owner(holds).for_each(|(owner, holds)| owner.cancel(holds, force));
    }

    /// Runs failed tasks again. Once the future ends, their holds no longer show the old failure.
    pub fn retry(&self, holds: &[Hold]) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let retry = |(owner, holds): (&Arc<Shared>, _)| {
            owner.retry(holds);
            owner.sync()
        };
        let seen = try_join_all(by_owner(holds).map(retry).collect::<Vec<_>>());
        async move { seen.await.map(drop) }
    }

    /// Starts to send what is left and to say goodbye. The future ends once the link has.
    pub fn close(&self) -> impl Future<Output = ()> + Send + use<> {
        let shared = self.shared().clone();
        shared.close();
        async move {
            if shared.forked().is_none() {
                shared.ended.cancelled().await;
            }
        }
    }
}
