//! The typed client on a cluster where nothing goes wrong.

use std::{collections::BTreeSet, thread};

use whimbrel_client::{FailureKind, Settings, Status, as_completed, wait};
use whimbrel_protocol::message::TaskStatus;
use whimbrel_tests::tasks::*;

use crate::{daemons::*, proxy::Proxy};

#[tokio::test]
async fn values_and_futures_are_both_arguments() {
    let cluster = Cluster::start().await;
    let (client, _workers) = (&cluster.client, [cluster.worker("a").await, cluster.worker("b").await]);
    let three = client.submit(ADD, (1, 2));
    assert_eq!(client.submit(ADD, (&three, &three)).await.unwrap(), 6);
    assert_eq!(client.submit(SUM, ([&three, &client.submit(INC, (9,))],)).await.unwrap(), 13);
    assert_eq!(client.submit(SUM, (&[1, 2, 3][..],)).await.unwrap(), 6);
    assert_eq!(client.gather(client.starmap(ADD, (0..3).map(|x| (x, &three)))).await.unwrap(), [3, 4, 5]);
    let bird = Bird { name: "curlew".into(), wingspan_cm: Some(82.5) };
    let renamed = client.submit(RENAME, (&bird, "whimbrel")).await.unwrap();
    assert_eq!(renamed, Bird { name: "whimbrel".into(), ..bird });
}

#[tokio::test]
async fn a_large_map_keeps_its_order_and_leaves_nothing_behind() {
    let cluster = Cluster::start().await;
    let (client, _workers) = (&cluster.client, [cluster.worker("a").await, cluster.worker("b").await]);
    let futures = client.map(INC, 0..10_000);
    assert_eq!(client.gather(&futures).await.unwrap(), Vec::from_iter(1..=10_000));
    assert_eq!(tree(client, futures).await.unwrap(), (1..=10_000).sum::<i64>());
    cluster.emptied().await;
}

#[tokio::test]
async fn threads_submit_through_one_client() {
    let cluster = Cluster::start().await;
    let (client, _worker) = (&cluster.client, cluster.worker("a").await);
    let chain =
        |start: i64| (0..500).fold(client.submit(INC, (start,)), |last, _| client.submit(INC, (last,)));
    let ends = thread::scope(|scope| {
        [0, 1, 2, 3].map(|start| scope.spawn(move || chain(start))).map(|t| t.join().unwrap())
    });
    assert_eq!(client.gather(ends).await.unwrap(), [501, 502, 503, 504]);
    cluster.emptied().await;
}

#[tokio::test]
async fn results_of_every_size_reach_workers_and_the_client() {
    let cluster = Cluster::start().await;
    let (client, _workers) = (&cluster.client, [cluster.worker("a").await, cluster.worker("b").await]);
    let sizes = [0, 2_000, 2_100, 20_000, 200_000, 10_000_000];
    let made = client.options().workers(["a"]).starmap(REPEAT, sizes.map(|size| ("ab", size)));
    let lengths = client.options().workers(["b"]).map(LENGTH, &made);
    assert_eq!(client.gather(lengths).await.unwrap(), sizes.map(|size| 2 * size as i64));
    assert!(client.gather(&made).await.unwrap() == sizes.map(|size| "ab".repeat(size)));
    let many = client.starmap(REPEAT, (0..100).map(|n| (format!("{n:02}"), 200_000)));
    let expected: Vec<_> = (0..100).map(|n| format!("{n:02}").repeat(200_000)).collect();
    assert!(client.gather(many).await.unwrap() == expected);
}

#[tokio::test]
async fn small_results_past_the_budget_are_fetched() {
    let cluster = Cluster::start().await;
    let _worker = cluster.worker("a").await;
    let client =
        connect(&cluster.address, Settings { inline_budget_bytes: 100, ..Settings::default() }).await;
    let futures = client.map(INC, 0..5_000);
    assert_eq!(client.gather(&futures).await.unwrap(), Vec::from_iter(1..=5_000));
    assert!(futures.iter().filter(|future| future.raw().peek().is_some()).count() <= 100);
}

#[tokio::test]
async fn a_large_argument_crosses_the_link_once() {
    let cluster = Cluster::start().await;
    let (_worker, proxy) = (cluster.worker("a").await, Proxy::to(&cluster.address).await);
    let (client, text) = (connect(&proxy.address, Settings::default()).await, "x".repeat(1 << 20));
    let lengths = client.map(LENGTH, [&text; 20]);
    assert_eq!(client.gather(lengths).await.unwrap(), [1 << 20; 20]);
    assert!(proxy.carried_up_bytes() < 2 << 20, "{} bytes", proxy.carried_up_bytes());
    cluster.emptied().await;
}

#[tokio::test]
async fn equal_pure_calls_run_once_across_clients() {
    let cluster = Cluster::start().await;
    let (log, other, _worker) =
        (cluster.trace("log"), cluster.another_client().await, cluster.worker("a").await);
    let pure = cluster.client.options().pure(true);
    let futures =
        [&pure, &pure, &other.options().pure(true)].map(|options| options.submit(LOGGED, (&log.0, 5)));
    assert_eq!(other.gather(&futures).await.unwrap(), [5; 3]);
    assert_eq!(log.runs().len(), 1);
    assert_eq!(cluster.client.submit(LOGGED, (&log.0, 5)).await.unwrap(), 5);
    assert_eq!(log.runs().len(), 2);
    let consumers = pure.map(INC, [pure.submit(INC, (1,)), pure.submit(INC, (2,))]);
    assert_eq!(other.gather(consumers).await.unwrap(), [3, 4]);
}

#[tokio::test]
async fn a_released_key_names_a_new_task() {
    let cluster = Cluster::start().await;
    let (named, _worker) = (cluster.client.options().key("x"), cluster.worker("a").await);
    for x in 0..100 {
        drop(named.submit(INC, (-1,)));
        assert_eq!(named.submit(INC, (x,)).await.unwrap(), x + 1);
    }
}

#[tokio::test]
async fn clients_pass_futures_to_each_other() {
    let cluster = Cluster::start().await;
    let (clients, _worker) =
        ([cluster.client.clone(), cluster.another_client().await], cluster.worker("a").await);
    let end = (1..50).fold(clients[0].submit(INC, (0,)), |last, turn| clients[turn % 2].submit(INC, (last,)));
    assert_eq!(end.result().await.unwrap(), 50);
    assert_eq!(clients[0].future::<i64>(end.key()).await.unwrap(), 50);
    drop(end);
    cluster.emptied().await;
}

#[tokio::test]
async fn completions_come_in_the_order_of_their_end() {
    let cluster = Cluster::start().await;
    let (client, _workers) = (&cluster.client, [cluster.worker("a").await, cluster.worker("b").await]);
    let gate = cluster.trace("gate");
    let mut stream = as_completed([gate.occupy(client, 1).await, client.submit(INC, (1,))]);
    assert_eq!(stream.next().await.unwrap().await.unwrap(), 2);
    stream.push(client.submit(FAIL, ("no",)));
    assert_eq!(stream.next().await.unwrap().status(), Status::Failed);
    gate.open();
    assert_eq!(stream.next().await.unwrap().await.unwrap(), 1);
    assert!(stream.next().await.is_none());
}

#[tokio::test]
async fn a_higher_priority_starts_first() {
    let cluster = Cluster::start().await;
    let (client, log) = (&cluster.client, cluster.trace("log"));
    let places = [0, 2, 1].map(|priority| client.options().priority(priority).submit(FLAKY, (&log.0, 0)));
    let _worker = cluster.worker("a").await;
    assert_eq!(client.gather(places).await.unwrap(), [3, 1, 2]);
}

#[tokio::test]
async fn scattered_values_are_spread_copied_and_freed() {
    let cluster = Cluster::start().await;
    let (client, _workers) = (&cluster.client, [cluster.worker("a").await, cluster.worker("b").await]);
    let numbers = client.scatter_all(&Vec::from_iter(0..10)).await.unwrap();
    let mut homes = BTreeSet::new();
    for number in &numbers {
        homes.extend(client.who_has(number).await.unwrap());
    }
    assert_eq!(homes.len(), 2);
    assert_eq!(client.submit(SUM, (numbers,)).await.unwrap(), 45);

    let text = "x".repeat(3 << 20);
    let everywhere = client.broadcast(&text).await.unwrap();
    assert_eq!(client.who_has(&everywhere).await.unwrap().len(), 2);
    client.replicate([&everywhere], Some(1)).await.unwrap();
    assert_eq!(client.who_has(&everywhere).await.unwrap().len(), 1);
    assert!(everywhere.await.unwrap() == text);

    let twins = client.options().pure(true).scatter_all(&[7, 7]).await.unwrap();
    assert_eq!(twins[0].key(), twins[1].key());
    assert_eq!(client.gather(twins).await.unwrap(), [7, 7]);
    cluster.emptied().await;
}

#[tokio::test]
async fn rebalancing_spreads_results() {
    let cluster = Cluster::start().await;
    let (client, _first) = (&cluster.client, cluster.worker("a").await);
    let texts = client.starmap(REPEAT, [("x", 100_000); 10]);
    wait(&texts).await;
    let _second = cluster.worker("b").await;
    client.rebalance().await.unwrap();
    let shares: Vec<_> = client.workers().await.unwrap().iter().map(|worker| worker.replicas).collect();
    assert_eq!(shares, [5, 5]);
    assert!(client.gather(texts).await.unwrap().iter().all(|text| text.len() == 100_000));
}

#[tokio::test]
async fn why_names_what_a_task_waits_for() {
    let cluster = Cluster::start().await;
    let (client, _worker) = (&cluster.client, cluster.worker("a").await);
    let stuck = client.options().key("stuck").resource("licence", 2.0).submit(INC, (1,));
    let consumer = client.submit(INC, (&stuck,));
    let why = client.why(&consumer).await.unwrap();
    assert!(why.contains("stuck") && why.contains("licence"), "{why}");
    assert!(client.who_has(&stuck).await.unwrap().is_empty());
    let failed = client.submit(FAIL, ("bad row",));
    wait([&failed]).await;
    assert!(client.why(&failed).await.unwrap().contains("bad row"));
    stuck.cancel();
    assert!(client.why(&stuck).await.unwrap().contains("cancelled"));
}

#[tokio::test]
async fn closing_ends_pending_futures_and_only_detached_tasks_run_on() {
    let cluster = Cluster::start().await;
    let (client, kept, dropped) =
        (cluster.another_client().await, cluster.trace("kept"), cluster.trace("dropped"));
    let pending = client.submit(LOGGED, (&dropped.0, 0));
    client.submit(LOGGED, (&kept.0, client.submit(INC, (1,)))).detach();
    client.close().await;
    assert_failed(pending.await, FailureKind::Disconnected, "closed");
    assert_failed(client.submit(INC, (1,)).await, FailureKind::Disconnected, "closed");
    assert!(client.workers().await.is_err());
    let live =
        async || cluster.tasks().await.iter().filter(|task| task.status != TaskStatus::Released).count();
    until("only the detached task and its input are left", async || live().await == 2).await;
    let _worker = cluster.worker("a").await;
    cluster.emptied().await;
    assert_eq!((kept.runs().len(), dropped.runs().len()), (1, 0));
}

#[tokio::test]
async fn a_future_keeps_its_client_open_until_it_is_dropped() {
    let cluster = Cluster::start().await;
    let future = cluster.another_client().await.submit(INC, (1,));
    let _worker = cluster.worker("a").await;
    assert_eq!(future.await.unwrap(), 2);
    cluster.emptied().await;
}

#[tokio::test]
async fn functions_stay_usable_while_thousands_come_and_go() {
    use whimbrel_protocol::message::{Function, Runtime};

    let cluster = Cluster::start().await;
    let (client, _worker) = (&cluster.client, cluster.worker("a").await);
    for round in 0..3 {
        assert_eq!(client.submit(INC, (round,)).await.unwrap(), round + 1);
        assert_eq!(client.scatter(&round).await.unwrap().await.unwrap(), round);
        for number in 0..1_500 {
            let (code, context) = Default::default();
            client.raw().define(Function::new(Runtime::Native, format!("f{number}"), code, context));
        }
    }
}

#[tokio::test]
async fn shutting_down_ends_every_daemon() {
    let mut cluster = Cluster::start().await;
    let mut worker = cluster.worker("a").await;
    cluster.client.shutdown().await.unwrap();
    assert!(worker.exit().await.success() && cluster.scheduler.exit().await.success());
}
