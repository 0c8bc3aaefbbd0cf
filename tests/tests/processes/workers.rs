//! Workers that are killed, frozen, retired or late.

use rustix::process::Signal;
use whimbrel_client::{FailureKind, wait};
use whimbrel_tests::tasks::*;

use crate::daemons::*;

/// Strikes one of two workers while both hold results and run a task, and checks the graph's answer.
async fn strike_in_mid_graph(cluster: &Cluster, signal: Signal) -> [Daemon; 2] {
    let (client, gate) = (&cluster.client, cluster.trace("gate"));
    let workers = [cluster.worker("a").await, cluster.worker("b").await];
    let on = |worker| client.options().workers([worker]).allow_other_workers(true);
    let mut leaves = on("a").map(INC, 0..100);
    leaves.extend(on("b").map(INC, 100..200));
    wait(&leaves).await;
    let middle = client.starmap(GATED, leaves.into_iter().map(|leaf| (&gate.0, leaf)));
    let total = tree(client, middle);
    gate.started(2).await;
    workers[0].signal(signal);
    gate.open();
    assert_eq!(total.await.unwrap(), (1..=200).sum::<i64>());
    workers
}

#[tokio::test]
async fn a_graph_outlives_a_killed_worker() {
    let cluster = Cluster::impatient().await;
    let _workers = strike_in_mid_graph(&cluster, Signal::KILL).await;
    cluster.emptied().await;
}

#[tokio::test]
async fn a_graph_outlives_a_frozen_worker_that_later_wakes() {
    let cluster = Cluster::impatient().await;
    let workers = strike_in_mid_graph(&cluster, Signal::STOP).await;
    until("the frozen worker is dropped", async || cluster.find("a").await.is_none()).await;
    workers[0].signal(Signal::CONT);
    assert_eq!(tree(&cluster.client, cluster.client.map(INC, 0..100)).await.unwrap(), 5050);
    cluster.emptied().await;
}

#[tokio::test]
async fn a_graph_outlives_a_worker_that_is_told_to_leave() {
    let cluster = Cluster::start().await;
    let mut workers = strike_in_mid_graph(&cluster, Signal::TERM).await;
    assert!(workers[0].exit().await.success());
    cluster.emptied().await;
}

async fn fetch_from_struck_worker(signal: Signal) {
    let cluster = Cluster::impatient().await;
    let first = cluster.worker("a").await;
    let large = cluster.client.submit(REPEAT, ("x", 1 << 20));
    large.wait().await.unwrap();
    let _second = cluster.worker("b").await;
    first.signal(signal);
    assert_eq!(large.await.unwrap().len(), 1 << 20);
}

#[tokio::test]
async fn a_fetch_outlives_a_killed_worker() {
    fetch_from_struck_worker(Signal::KILL).await;
}

#[tokio::test]
async fn a_fetch_outlives_a_frozen_worker() {
    fetch_from_struck_worker(Signal::STOP).await;
}

#[tokio::test]
async fn a_scatter_outlives_a_frozen_worker() {
    let cluster = Cluster::impatient().await;
    let workers = [cluster.worker("a").await, cluster.worker("b").await];
    workers[0].signal(Signal::STOP);
    let numbers = cluster.client.scatter_all(&Vec::from_iter(0..10)).await.unwrap();
    assert_eq!(cluster.client.submit(SUM, (numbers,)).await.unwrap(), 45);
}

#[tokio::test]
async fn scattered_data_that_dies_with_its_worker_is_reported_lost() {
    let cluster = Cluster::impatient().await;
    let (client, mut first) = (&cluster.client, cluster.worker("a").await);
    let text = client.scatter(&"x".repeat(100_000)).await.unwrap();
    let _second = cluster.worker("b").await;
    first.kill();
    let consumer = client.submit(LENGTH, (&text,));
    let key = text.key().to_string();
    assert_failed(text.await, FailureKind::DataLost, &key);
    assert_failed(consumer.await, FailureKind::DataLost, &key);
}

#[tokio::test]
async fn leaving_workers_hand_over_results_and_scattered_data() {
    let cluster = Cluster::start().await;
    let (client, log, mut first) = (&cluster.client, cluster.trace("log"), cluster.worker("a").await);
    let text = client.scatter(&"x".repeat(1 << 20)).await.unwrap();
    let number = client.submit(LOGGED, (&log.0, 1));
    number.wait().await.unwrap();
    assert!(client.retire_workers(["a"]).await.unwrap().is_empty(), "its results had nowhere to go");

    let mut second = cluster.worker("b").await;
    first.signal(Signal::TERM);
    assert!(first.exit().await.success());
    let _third = cluster.worker("c").await;
    assert_eq!(client.retire_workers(["b"]).await.unwrap()[0].spec.name, "b");
    assert!(second.exit().await.success());

    assert_eq!(client.submit(ADD, (client.submit(LENGTH, (&text,)), number)).await.unwrap(), (1 << 20) + 1);
    assert_eq!((text.await.unwrap().len(), log.runs().len()), (1 << 20, 1));
}

#[tokio::test]
async fn a_task_that_keeps_ending_its_worker_is_given_up() {
    // Two workers are lost before the task is suspected, and the third is charged to it.
    let cluster = Cluster::with_flag("--allowed-failures=0").await;
    let (fatal, mut workers) = (cluster.client.submit(EXIT, ()), Vec::new());
    for name in ["a", "b", "c", "d"] {
        workers.push(cluster.start_worker(&cluster.address, name, &[]));
    }
    assert_eq!(fatal.await.unwrap_err().kind(), Some(FailureKind::Crashed));
    assert_eq!(cluster.client.submit(INC, (1,)).await.unwrap(), 2);
}

async fn late_worker_shares_the_backlog(flags: &[&str], licences: Option<f64>) {
    let cluster = Cluster::start().await;
    let (gate, plain) = (cluster.trace("gate"), cluster.client.options());
    let options = licences.into_iter().fold(plain, |options, amount| options.resource("licence", amount));
    let first = cluster.worker_with(&cluster.address, "a", flags).await;
    let backlog = options.starmap(GATED, (0..20).map(|x| (&gate.0, x)));
    gate.started(1).await;
    let second = cluster.worker_with(&cluster.address, "b", flags).await;
    gate.started(2).await;
    assert_eq!(gate.runs(), [first.pid(), second.pid()]);
    gate.open();
    assert_eq!(cluster.client.gather(backlog).await.unwrap(), Vec::from_iter(0..20));
    assert_eq!(gate.runs().len(), 20);
}

#[tokio::test]
async fn a_late_worker_shares_the_backlog() {
    late_worker_shares_the_backlog(&[], None).await;
}

#[tokio::test]
async fn a_late_worker_shares_a_backlog_that_needs_resources() {
    late_worker_shares_the_backlog(&["--resources", "licence=1"], Some(1.0)).await;
}

#[tokio::test]
async fn a_task_that_fits_no_worker_holds_up_no_other() {
    let cluster = Cluster::start().await;
    let (client, plain) = (&cluster.client, cluster.worker("a").await);
    let licensed = client.options().priority(1).resource("licence", 1.0).submit(PID, ());
    assert_eq!(client.submit(PID, ()).await.unwrap(), plain.pid());
    let fitting = cluster.worker_with(&cluster.address, "b", &["--resources", "licence=1"]).await;
    assert_eq!(licensed.await.unwrap(), fitting.pid());
}

#[tokio::test]
async fn quick_tasks_do_not_stay_behind_a_slow_one() {
    let cluster = Cluster::start().await;
    let (client, _workers) = (&cluster.client, [cluster.worker("a").await, cluster.worker("b").await]);
    let (quick, slow) = (cluster.trace("quick"), cluster.trace("slow"));
    quick.open();
    // The function is known to be quick, so that many of its tasks are sent ahead.
    wait(&client.starmap(GATED, (0..200).map(|x| (&quick.0, x)))).await;
    let mut futures = client.starmap(GATED, (0..500).map(|x| (if x == 10 { &slow.0 } else { &quick.0 }, x)));
    let stuck = futures.remove(10);
    assert_eq!(client.gather(futures).await.unwrap().len(), 499);
    slow.open();
    assert_eq!((stuck.await.unwrap(), quick.runs().len()), (10, 699));
}

#[tokio::test]
async fn a_worker_holds_four_times_its_memory_limit() {
    let cluster = Cluster::start().await;
    let _worker = cluster.worker_with(&cluster.address, "a", &["--memory-limit=64MiB"]).await;
    let letters = (0..64).map(|n| format!("{n:04}"));
    let blocks = cluster.client.starmap(REPEAT, letters.clone().map(|text| (text, 1 << 20)));
    wait(&blocks).await;
    for (block, text) in blocks.into_iter().zip(letters) {
        assert!(block.await.unwrap() == text.repeat(1 << 20));
    }
}
