//! Links that break, fall silent, or reach only the scheduler.

use std::{thread, time::Duration};

use futures::FutureExt;
use rustix::thread::{UnshareFlags, unshare_unsafe};
use whimbrel_client::{Error, FailureKind, Settings, wait};
use whimbrel_tests::tasks::*;

use crate::{daemons::*, proxy::Proxy};

#[tokio::test]
async fn a_client_sends_again_what_a_broken_link_lost() {
    let cluster = Cluster::start().await;
    let (log, proxy, _worker) =
        (cluster.trace("log"), Proxy::to(&cluster.address).await, cluster.worker("a").await);
    let client = connect(&proxy.address, Settings::default()).await;
    let released = client.submit(INC, (0,));
    released.wait().await.unwrap();
    proxy.lose_upward();
    drop(released);
    let carried = proxy.carried_up_bytes();
    let futures = client.starmap(LOGGED, (0..100).map(|x| (&log.0, x)));
    let (workers, ()) = tokio::join!(client.workers(), async {
        until("the rows are lost", async || proxy.carried_up_bytes() > carried + 1_000).await;
        proxy.cut();
    });
    assert_eq!(workers.unwrap().len(), 1);
    assert_eq!(client.gather(futures).await.unwrap(), Vec::from_iter(0..100));
    assert_eq!(log.runs().len(), 100);
    cluster.emptied().await;
}

#[tokio::test]
async fn a_client_hears_again_what_a_silent_link_lost() {
    let cluster = Cluster::start().await;
    let (log, proxy, _worker) =
        (cluster.trace("log"), Proxy::to(&cluster.address).await, cluster.worker("a").await);
    let client =
        connect(&proxy.address, Settings { silence_timeout: Duration::from_secs(2), ..Settings::default() })
            .await;
    proxy.lose_downward();
    let (large, failed) = (client.submit(REPEAT, ("x", 100_000)), client.submit(FAIL, ("no",)));
    let futures = client.starmap(LOGGED, (0..100).map(|x| (&log.0, x)));
    assert_eq!(client.gather(futures).await.unwrap(), Vec::from_iter(0..100));
    assert_eq!((large.await.unwrap().len(), log.runs().len()), (100_000, 100));
    assert_failed(failed.await, FailureKind::Raised, "no");
}

#[tokio::test]
async fn a_worker_resumes_with_its_results_and_running_task() {
    let cluster = Cluster::start().await;
    let (client, proxy) = (&cluster.client, Proxy::to(&cluster.address).await);
    let (log, gate, _worker) =
        (cluster.trace("log"), cluster.trace("gate"), cluster.worker_with(&proxy.address, "a", &[]).await);
    let (scattered, stored) = (client.scatter(&1).await.unwrap(), client.submit(LOGGED, (&log.0, 2)));
    stored.wait().await.unwrap();
    let running = gate.occupy(client, 3).await;
    proxy.lose_upward();
    proxy.lose_downward();
    let total = client.submit(SUM, ([&scattered, &stored, &running, &client.submit(LOGGED, (&log.0, 4))],));
    client.workers().await.unwrap();
    gate.open();
    proxy.cut();
    assert_eq!(total.await.unwrap(), 10);
    assert_eq!((log.runs().len(), gate.runs().len()), (2, 1));
}

#[tokio::test]
async fn a_graph_runs_each_task_once_while_every_link_keeps_breaking() {
    let cluster = Cluster::start().await;
    let (log, proxy) = (cluster.trace("log"), Proxy::to(&cluster.address).await);
    let _first = cluster.worker_with(&proxy.address, "a", &[]).await;
    let _second = cluster.worker_with(&proxy.address, "b", &[]).await;
    let client = connect(&proxy.address, Settings::default()).await;
    let mut totals = Vec::new();
    for round in 0..10 {
        totals.push(tree(&client, client.starmap(LOGGED, (0..300).map(|x| (&log.0, x)))));
        log.started(300 * round + 1).await;
        proxy.cut();
    }
    assert_eq!(client.gather(totals).await.unwrap(), [(0..300).sum::<i64>(); 10]);
    assert_eq!(log.runs().len(), 3_000);
    cluster.emptied().await;
}

#[tokio::test]
async fn a_full_backlog_holds_the_submitter_until_the_link_is_back() {
    let cluster = Cluster::start().await;
    let (proxy, _worker) = (Proxy::to(&cluster.address).await, cluster.worker("a").await);
    let client = connect(&proxy.address, Settings { backlog_bytes: 10_000, ..Settings::default() }).await;
    proxy.refuse(true);
    proxy.cut();
    let futures = client.map(INC, 0..1_000);
    assert!(client.ready().now_or_never().is_none());
    proxy.refuse(false);
    client.ready().await;
    assert!(client.raw().has_room());
    assert_eq!(client.gather(futures).await.unwrap(), Vec::from_iter(1..=1_000));
}

#[tokio::test]
async fn closing_waits_for_the_link_to_deliver_a_detached_task() {
    let cluster = Cluster::start().await;
    let (log, proxy, _worker) =
        (cluster.trace("log"), Proxy::to(&cluster.address).await, cluster.worker("a").await);
    let client = connect(&proxy.address, Settings::default()).await;
    proxy.lose_upward();
    proxy.cut();
    client.submit(LOGGED, (&log.0, 0)).detach();
    client.close().await;
    log.started(1).await;
}

#[tokio::test]
async fn every_future_ends_when_the_scheduler_stays_away() {
    let mut cluster = Cluster::start().await;
    let settings = Settings { reconnect_timeout: Duration::from_millis(100), ..Settings::default() };
    let (client, _worker) = (connect(&cluster.address, settings).await, cluster.worker("a").await);
    let (finished, pending) = (client.submit(INC, (1,)), client.options().workers(["b"]).submit(INC, (1,)));
    wait([&finished]).await;
    cluster.scheduler.kill();
    assert!(matches!(client.wait_for_workers(2).await, Err(Error::Disconnected(_))));
    assert_failed(pending.await, FailureKind::Disconnected, "lost the scheduler");
    assert_eq!(finished.await.unwrap(), 2);
}

#[tokio::test]
async fn a_client_that_reaches_only_the_scheduler_can_do_everything() {
    let cluster = Cluster::start().await;
    let _workers = [cluster.worker("a").await, cluster.worker("b").await];
    let proxy = Proxy::at_path(&cluster.trace("tunnel").0, &cluster.address);
    let (address, (done, ended)) = (proxy.address.clone(), tokio::sync::oneshot::channel::<()>());
    let isolated = thread::spawn(move || {
        let _done = done;
        // SAFETY: a network namespace leaves the table of descriptors shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let (client, text) = (connect(&address, Settings::default()).await, "xy".repeat(2 << 20));
            let everywhere = client.broadcast(&text).await.unwrap();
            assert!(client.submit(REPEAT, (&everywhere, 3)).await.unwrap() == text.repeat(3));
            assert!(everywhere.await.unwrap() == text);
            client.close().await;
        });
        std::io::Result::Ok(())
    });
    let _ = ended.await;
    if let Err(error) = isolated.join().unwrap() {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "cannot make a network namespace: {error}");
        return eprintln!("skipped: cannot make a network namespace: {error}");
    }
    assert!(proxy.accepted() >= 3, "each worker was reached by a tunnel");
    cluster.emptied().await;
}
