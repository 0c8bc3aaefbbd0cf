//! The hub: joins the links of two ranks of a gang, and copies bytes between them.
//!
//! Ranks in a mesh use it to learn each other's addresses, and ranks in a star for everything. It keeps
//! nothing but open links, each with one buffer, and a full buffer pushes back on the sender.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};
use whimbrel_protocol::{
    Error, Link,
    message::{HubHello, HubReply},
};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Hub {
    /// The ranks that came first, each with the way to hand it the link of its peer.
    waiting: Mutex<HashMap<HubHello, oneshot::Sender<Link>>>,
}

impl Hub {
    /// `ended` gives the ranks of the gang that have ended, or `None` once its attempt is over. A rank
    /// that returns without a collective call never dials the hub, so nothing else would tell of it.
    pub async fn serve<F: Future<Output = Option<Vec<u32>>>>(
        &self,
        link: Link,
        hello: HubHello,
        ended: impl Fn() -> F,
    ) -> Result<(), Error> {
        let Some((mut link, arrival)) = self.arrive(link, hello) else { return Ok(()) };
        let found = wait(&mut link, arrival, ended).await;
        self.forget(hello);
        let Some(mut other) = found? else { return Ok(()) };
        link.writer.send(&HubReply::Joined).await?;
        other.writer.send(&HubReply::Joined).await?;
        link.join(other).await
    }

    /// Hands the link to a peer that waits, or else gives it back to wait with.
    fn arrive(&self, mut link: Link, hello: HubHello) -> Option<(Link, oneshot::Receiver<Link>)> {
        let mut waiting = self.waiting.lock();
        if let Some(first) = waiting.remove(&HubHello { rank: hello.peer, peer: hello.rank, ..hello }) {
            link = first.send(link).err()?;
        }
        let (sender, arrival) = oneshot::channel();
        waiting.insert(hello, sender);
        Some((link, arrival))
    }

    /// Leaves the entry of a rank that has dialled again.
    fn forget(&self, hello: HubHello) {
        let mut waiting = self.waiting.lock();
        if waiting.get(&hello).is_some_and(oneshot::Sender::is_closed) {
            waiting.remove(&hello);
        }
    }
}

async fn wait<F: Future<Output = Option<Vec<u32>>>>(
    link: &mut Link,
    mut arrival: oneshot::Receiver<Link>,
    ended: impl Fn() -> F,
) -> Result<Option<Link>, Error> {
    let mut pause = FIRST_PAUSE;
    loop {
        if let Ok(other) = timeout(pause, &mut arrival).await {
            return Ok(other.ok());
        }
        let reply = match ended().await.as_deref() {
            Some([]) => HubReply::Waiting,
            Some([rank, ..]) => HubReply::RankEnded(*rank),
            None => HubReply::GangEnded,
        };
        link.writer.send(&reply).await?;
        if reply != HubReply::Waiting {
            return Ok(None);
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
