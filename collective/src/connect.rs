//! Opening the channels to a rank's neighbours.
//!
//! Each pair first meets at the hub. In a star that link is their channel. In a mesh the higher rank sends
//! its addresses over it, and the lower dials one: a socket that only the same host can reach, over which
//! it is given shared memory, or else a port.

use std::{io, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use whimbrel_protocol::{
    Address, Error, Incoming, Link, Listener,
    message::{Hello, HubHello, HubReply, Purpose, RankSpec, Topology},
};

use crate::{channel::Channel, error::Fault, peers::Peers, shared};

/// How long the hub may be away, as while its scheduler restarts.
const HUB_PATIENCE: Duration = Duration::from_secs(60);
/// How long the other end may be silent while it is known to be attending.
const PATIENCE: Duration = Duration::from_secs(30);
const REDIAL: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
struct Offer {
    local: Address,
    /// Or why there is no port, which matters only to a rank on another host.
    remote: Result<Address, String>,
}

/// Goes on after one pair has failed, so that the other neighbours can be told why.
pub(crate) async fn connect(spec: &RankSpec, peers: &mut Peers) -> Result<(), Fault> {
    let open = |peer| async move { Ok((peer, open(spec, peer).await?)) };
    let mut pairs: FuturesUnordered<_> = peers.neighbours().into_iter().map(open).collect();
    let mut outcome = Ok(());
    while let Some(opened) = pairs.next().await {
        match opened {
            Ok((peer, channel)) => peers.add(peer, channel),
            Err(fault) => outcome = outcome.and(Err(fault)),
        }
    }
    outcome
}

async fn open(spec: &RankSpec, peer: u32) -> Result<Channel, Fault> {
    let hello =
        HubHello { token: spec.place.token, purpose: Purpose::Collectives, rank: spec.place.rank, peer };
    let mut relay = meet(spec, hello).await?;
    let opened = match spec.place.topology {
        Topology::Star => return Ok(Channel::link(peer, relay)),
        Topology::Mesh if hello.rank < peer => dial(spec, hello, &mut relay).await,
        Topology::Mesh => listen(spec, hello, &mut relay).await,
    };
    if let Err(fault) = &opened {
        let _ = relay.writer.send(&Err::<Offer, _>(fault.retold(hello.rank))).await;
    }
    opened
}

/// Waits, for as long as it takes, until the peer has come to the hub too.
pub(crate) async fn meet(spec: &RankSpec, hello: HubHello) -> Result<Link, Fault> {
    let mut heard = Instant::now();
    loop {
        match visit_hub(spec, hello, &mut heard).await {
            Ok(met) => return met,
            Err(error) if error.is_transient() && heard.elapsed() < HUB_PATIENCE => sleep(REDIAL).await,
            Err(error) => return Err(Fault::Link(format!("cannot reach the scheduler's hub: {error}"))),
        }
    }
}

async fn visit_hub(
    spec: &RankSpec,
    hello: HubHello,
    heard: &mut Instant,
) -> Result<Result<Link, Fault>, Error> {
    let mut link = Link::connect(&spec.scheduler, &spec.secret).await?;
    link.writer.send(&Hello::Hub(hello)).await?;
    link.reader.set_patience(Some(PATIENCE));
    loop {
        let reason = match link.reader.recv().await? {
            HubReply::Waiting => {
                *heard = Instant::now();
                continue;
            }
            HubReply::Joined => return Ok(Ok(link)),
            HubReply::RankEnded(rank) => format!("rank {rank} has ended without making it"),
            HubReply::GangEnded => "the gang is being stopped".into(),
        };
        return Ok(Err(Fault::Peer(reason)));
    }
}

/// What the peer says through the hub: its offer, or why it has given up.
async fn hear(relay: &mut Link, peer: u32) -> Result<Offer, Fault> {
    relay.reader.recv().await.unwrap_or(Err(Fault::Lost(peer)))
}

async fn dial(spec: &RankSpec, hello: HubHello, relay: &mut Link) -> Result<Channel, Fault> {
    let peer = hello.peer;
    let Offer { local, remote } = hear(relay, peer).await?;
    let dialled = async {
        let mut link = match Link::connect(&local, &spec.secret).await {
            Ok(link) => link,
            Err(_) => Link::connect(&remote.map_err(io::Error::other)?, &spec.secret).await?,
        };
        link.reader.set_patience(Some(PATIENCE));
        link.writer.send(&hello).await?;
        link.reader.recv::<()>().await?;
        if !link.writer.passes_descriptors() {
            return Ok(Channel::link(peer, link));
        }
        let (writer, reader) =
            shared::attach(link.reader.take_descriptor()?, link.reader.take_descriptor()?)?;
        Ok(Channel::shared(peer, writer, reader))
    };
    dialled.await.map_err(|error: Error| match error {
        Error::Closed => Fault::Lost(peer),
        error => Fault::Link(format!(
            "cannot connect to rank {peer}: {error}\n\
             hint: where ranks cannot reach each other's ports, use the star topology"
        )),
    })
}

async fn listen(spec: &RankSpec, hello: HubHello, relay: &mut Link) -> Result<Channel, Fault> {
    let peer = hello.peer;
    let failed = |error: Error| match error {
        Error::Closed => Fault::Lost(peer),
        error => Fault::Link(format!("cannot take a connection from rank {peer}: {error}")),
    };
    let local = Listener::bind(&Address::fresh_unix()).await.map_err(failed)?;
    let remote = match spec.worker.host() {
        Some(_) => Listener::bind(&spec.worker.sibling()).await.map_err(|error| error.to_string()),
        None => Err("its worker listens on no network".into()),
    };
    let port = remote.as_ref().map(|port| port.address().clone()).map_err(Clone::clone);
    let offer = Offer { local: local.address().clone(), remote: port };
    relay.writer.send(&Ok::<_, Fault>(offer)).await.map_err(failed)?;

    let expected = HubHello { rank: peer, peer: hello.rank, ..hello };
    let mut link = tokio::select! {
        link = accept(spec, &local, expected) => link,
        Some(link) = async { Some(accept(spec, remote.as_ref().ok()?, expected).await) } => link,
        heard = hear(relay, peer) => return Err(heard.err().unwrap_or(Fault::out_of_step(peer))),
    };
    if !link.writer.passes_descriptors() {
        link.writer.send(&()).await.map_err(failed)?;
        return Ok(Channel::link(peer, link));
    }
    let (writer, reader, descriptors) = shared::create().map_err(|error| failed(error.into()))?;
    link.writer.send_with_descriptors(&(), descriptors).await.map_err(failed)?;
    Ok(Channel::shared(peer, writer, reader))
}

/// The first link that proves the secret and says `expected`. A stranger who stalls holds nobody up.
async fn accept(spec: &RankSpec, listener: &Listener, expected: HubHello) -> Link {
    let greet = |incoming: Incoming| async move {
        let mut link = incoming.authenticate(&spec.secret).await.ok()?;
        (link.reader.recv::<HubHello>().await.ok()? == expected).then_some(link)
    };
    let mut greetings = FuturesUnordered::new();
    loop {
        tokio::select! {
            incoming = listener.accept() => greetings.push(greet(incoming)),
            Some(greeted) = greetings.next() => if let Some(link) = greeted { return link },
        }
    }
}
