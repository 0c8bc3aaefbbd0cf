//! Cancelling, time limits and restarts.

use std::time::Duration;

use whimbrel_client::{FailureKind::*, Status};
use whimbrel_tests::tasks::*;

use crate::daemons::*;

#[tokio::test]
async fn cancelling_stops_a_running_task_and_ends_its_consumers() {
    let cluster = Cluster::start().await;
    let (client, gate, _worker) = (&cluster.client, cluster.trace("gate"), cluster.worker("a").await);
    let running = gate.occupy(client, 1).await;
    let consumer = client.submit(INC, (&running,));
    running.cancel();
    assert_eq!(running.status(), Status::Cancelled);
    assert_failed(client.submit(INC, (&running,)).await, Cancelled, &running.key().to_string());
    assert_failed(consumer.await, Cancelled, "cancelled");
    gate.stopped().await;
    assert_eq!(client.submit(INC, (1,)).await.unwrap(), 2);
    cluster.emptied().await;
}

#[tokio::test]
async fn cancelling_a_waiting_task_leaves_its_input_running() {
    let cluster = Cluster::start().await;
    let (client, gate, _worker) = (&cluster.client, cluster.trace("gate"), cluster.worker("a").await);
    let input = gate.occupy(client, 1).await;
    let waiting = client.submit(INC, (&input,));
    let (outcome, ()) = tokio::join!(waiting.result(), async { waiting.cancel() });
    assert_failed(outcome, Cancelled, "cancelled");
    client.workers().await.unwrap();
    gate.open();
    assert_eq!((input.await.unwrap(), gate.runs().len()), (1, 1));
}

#[tokio::test]
async fn a_pure_graph_that_was_cancelled_can_be_submitted_again_at_once() {
    let cluster = Cluster::start().await;
    let pure = cluster.client.options().pure(true);
    let input = pure.submit(INC, (1,));
    let consumer = pure.submit(INC, (&input,));
    input.cancel();
    let again = pure.submit(INC, (pure.submit(INC, (1,)),));
    assert_eq!(again.key(), consumer.key());
    let _worker = cluster.worker("a").await;
    assert_eq!(again.await.unwrap(), 3);
    assert_failed(consumer.await, Cancelled, "cancelled");
}

#[tokio::test]
async fn a_task_that_another_client_holds_survives_a_cancel() {
    let cluster = Cluster::start().await;
    let (other, gate, _worker) =
        (cluster.another_client().await, cluster.trace("gate"), cluster.worker("a").await);
    let mine = gate.occupy(&cluster.client, 1).await;
    let theirs = other.future::<i64>(mine.key());
    other.workers().await.unwrap();
    mine.cancel();
    cluster.client.workers().await.unwrap();
    gate.open();
    assert_eq!((theirs.await.unwrap(), gate.runs().len()), (1, 1));
}

#[tokio::test]
async fn a_time_limit_fails_the_task_and_frees_its_slot() {
    let cluster = Cluster::start().await;
    let (client, gate, _worker) = (&cluster.client, cluster.trace("gate"), cluster.worker("a").await);
    let limited = client.options().time_limit(Duration::from_millis(100)).submit(GATED, (&gate.0, 1));
    assert_failed(limited.await, TimeLimit, "time limit");
    gate.stopped().await;
    assert_eq!(client.submit(INC, (1,)).await.unwrap(), 2);
}

#[tokio::test]
async fn a_restart_cancels_everything_and_the_cluster_goes_on() {
    let cluster = Cluster::start().await;
    let (client, gate, _worker) = (&cluster.client, cluster.trace("gate"), cluster.worker("a").await);
    let finished = client.options().pure(true).submit(INC, (1,));
    finished.wait().await.unwrap();
    let running = gate.occupy(client, 1).await;
    client.restart().await.unwrap();
    assert_eq!([finished.status(), running.status()], [Status::Cancelled; 2]);
    assert_eq!(client.options().pure(true).submit(INC, (1,)).await.unwrap(), 2);
    gate.stopped().await;
    drop((finished, running));
    cluster.emptied().await;
}
