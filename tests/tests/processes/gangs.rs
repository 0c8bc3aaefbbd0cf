//! Gangs of Rust functions.

use whimbrel_client::{Error, FailureKind};
use whimbrel_tests::tasks::*;

use crate::daemons::*;

#[tokio::test]
async fn ranks_know_their_places_and_go_to_their_data() {
    let cluster = Cluster::start().await;
    let (client, _workers) = (&cluster.client, [cluster.worker("a").await, cluster.worker("b").await]);
    let ten = client.submit(INC, (9,));
    let seen = client.gang(PLACE, (&ten,), 2).await.unwrap();
    assert_eq!(Vec::from_iter(seen.iter().map(|(text, _)| text)), ["0 of 2 has 10", "1 of 2 has 10"]);

    let parts = ["b", "a"].map(|name| client.options().workers([name]).submit(INC, (name.len() as i64,)));
    let seen = client.options().gang_each(PLACE, parts.iter().map(|part| (part,))).await.unwrap();
    let workers = client.workers().await.unwrap();
    let name_at = |address: &String| {
        &workers.iter().find(|worker| worker.spec.contact.address.to_string() == *address).unwrap().spec.name
    };
    assert_eq!(Vec::from_iter(seen.iter().map(|(_, address)| name_at(address))), ["b", "a"]);
    drop((ten, parts));
    cluster.emptied().await;
}

#[tokio::test]
async fn a_failed_rank_is_named_and_its_peer_is_asked_to_stop() {
    let cluster = Cluster::start().await;
    let (client, _workers) = (&cluster.client, [cluster.worker("a").await, cluster.worker("b").await]);
    let Err(Error::Task(failure)) = client.options().retries(1).gang(DESERT, (1,), 2).await else { panic!() };
    assert_eq!((failure.rank, failure.message.as_str()), (Some(1), "rank 1 of 2: it deserts"));
    cluster.emptied().await;
}

#[tokio::test]
async fn what_makes_no_sense_for_a_gang_or_without_one_is_refused() {
    let cluster = Cluster::start().await;
    let options = || cluster.client.options();
    for gang in [
        options().gang(INC, (1,), 0),
        options().gang(INC, (1,), usize::MAX),
        options().key("k").gang(INC, (1,), 1),
        options().resource("GPU", 0.5).gang(INC, (1,), 1),
    ] {
        assert_eq!(gang.await.unwrap_err().kind(), Some(FailureKind::Refused));
    }
    let lone = options().spread(true).submit(INC, (1,)).await.unwrap_err();
    assert!(lone.to_string().contains("only for a gang"), "{lone}");
}
