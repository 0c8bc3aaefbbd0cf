//! A scheduler that is killed, and started again.

use whimbrel_client::{FailureKind, wait};
use whimbrel_tests::tasks::*;

use crate::daemons::*;

#[tokio::test]
async fn futures_and_scattered_data_outlive_the_scheduler_and_nothing_runs_twice() {
    let mut cluster = Cluster::durable().await;
    let (client, _workers) = (cluster.client.clone(), [cluster.worker("a").await, cluster.worker("b").await]);
    let (log, gate) = (cluster.trace("log"), cluster.trace("gate"));
    let text = client.scatter(&"x".repeat(1 << 20)).await.unwrap();
    let finished = client.starmap(LOGGED, (0..100).map(|x| (&log.0, x)));
    wait(&finished).await;
    let running = gate.occupy(&client, 1_000).await;
    let waiting = client.submit(LOGGED, (&log.0, client.submit(ADD, (tree(&client, finished), running))));

    cluster.scheduler.kill();
    gate.open();
    let meanwhile = client.submit(ADD, (&waiting, client.submit(LENGTH, (&text,))));
    cluster.revive().await;

    assert_eq!(meanwhile.await.unwrap(), 4_950 + 1_000 + (1 << 20));
    assert_eq!((waiting.await.unwrap(), text.await.unwrap().len()), (5_950, 1 << 20));
    assert_eq!((log.runs().len(), gate.runs().len()), (101, 1));
    cluster.emptied().await;
}

#[tokio::test]
async fn a_graph_under_way_outlives_one_kill_after_another() {
    let mut cluster = Cluster::durable().await;
    let (client, _workers) = (cluster.client.clone(), [cluster.worker("a").await, cluster.worker("b").await]);
    let (log, mut totals) = (cluster.trace("log"), Vec::new());
    for round in 0..4 {
        totals.push(tree(&client, client.starmap(LOGGED, (0..1_000).map(|x| (&log.0, x)))));
        log.started(1_000 * round + 100).await;
        cluster.scheduler.kill();
        cluster.revive().await;
    }
    assert_eq!(client.gather(totals).await.unwrap(), [(0..1_000).sum::<i64>(); 4]);
    assert_eq!(log.runs().len(), 4_000);
    cluster.emptied().await;
}

#[tokio::test]
async fn a_detached_task_outlives_its_client_and_the_scheduler() {
    let mut cluster = Cluster::durable().await;
    let (client, log) = (cluster.another_client().await, cluster.trace("log"));
    client.submit(LOGGED, (&log.0, 0)).detach();
    client.close().await;
    cluster.scheduler.kill();
    cluster.revive().await;
    let _worker = cluster.worker("a").await;
    log.started(1).await;
}

#[tokio::test]
async fn futures_end_when_the_scheduler_comes_back_without_a_state_directory() {
    let mut cluster = Cluster::start().await;
    let pending = cluster.client.submit(INC, (1,));
    cluster.scheduler.kill();
    cluster.revive().await;
    assert_failed(pending.await, FailureKind::Disconnected, "state directory");
}
