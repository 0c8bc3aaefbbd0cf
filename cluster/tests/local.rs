//! A local cluster, as a Rust program uses it.

use std::{
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::time::{sleep, timeout};
use whimbrel_cluster::{Builder, Error, LocalCluster, Registry, Task};
use whimbrel_protocol::{Address, Secret};

const SQUARE: Task<(u64,), u64> = Task::new("square");

/// A cluster's description, and the count of the tasks that it has run.
fn squaring() -> (Builder, Arc<AtomicUsize>) {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&runs);
    let registry = Registry::new().register(SQUARE, move |(n,)| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(n * n)
    });
    (LocalCluster::builder(registry).secret(Secret::new("test")).slots(1), runs)
}

fn names(cluster: &LocalCluster) -> Vec<String> {
    cluster.workers().iter().map(|worker| worker.name().into()).collect()
}

#[tokio::test]
async fn scaling_down_hands_results_over_and_runs_nothing_again() {
    let (builder, runs) = squaring();
    let cluster = builder.workers(3).start().await.unwrap();
    let client = cluster.client().await.unwrap();
    let futures: Vec<_> = (0..60_u64).map(|n| client.submit(SQUARE, (n,))).collect();
    for future in &futures {
        future.clone().await.unwrap();
    }
    assert!(cluster.workers()[1..].iter().any(|worker| !worker.stored().is_empty()));

    cluster.scale(1).await.unwrap();

    assert_eq!(names(&cluster), ["0"]);
    assert_eq!(cluster.workers()[0].stored().len(), 60);
    assert_eq!(client.submit(SQUARE, (&futures[59],)).await.unwrap(), 59_u64.pow(4));
    assert_eq!(runs.load(Ordering::Relaxed), 61);
}

#[tokio::test]
async fn a_task_waits_until_an_empty_cluster_scales_up() {
    let cluster = squaring().0.workers(0).start().await.unwrap();
    let client = cluster.client().await.unwrap();
    let nine = client.submit(SQUARE, (3_u64,));
    cluster.scale(2).await.unwrap();
    assert_eq!(nine.await.unwrap(), 9);
}

#[tokio::test]
async fn a_worker_that_ended_is_replaced_under_a_new_name() {
    let cluster = squaring().0.workers(2).start().await.unwrap();
    cluster.workers()[0].close().await;
    cluster.scale(2).await.unwrap();
    assert_eq!(names(&cluster), ["1", "2"]);
}

#[tokio::test]
async fn closing_ends_pending_futures_and_refuses_to_scale() {
    let cluster = squaring().0.workers(0).start().await.unwrap();
    let client = cluster.client().await.unwrap();
    let never = client.submit(SQUARE, (3_u64,));
    cluster.close().await;
    assert!(never.await.is_err());
    assert!(matches!(cluster.scale(1).await, Err(Error::Closed)));
}

#[tokio::test]
async fn dropping_it_frees_every_port() {
    let cluster = squaring().0.start().await.unwrap();
    let addresses = [cluster.address().clone(), cluster.workers()[0].address().clone()];
    let answers = |address: &Address| TcpStream::connect(&address.to_string()["tcp://".len()..]).is_ok();
    assert!(addresses.iter().all(answers));
    drop(cluster);
    let freed = async {
        while addresses.iter().any(answers) {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(Duration::from_secs(30), freed).await.unwrap();
}

#[tokio::test]
async fn a_port_in_use_is_named_with_a_hint() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = Address::from(taken.local_addr().unwrap());
    let message = format!("{address} is already in use");
    let error = squaring().0.scheduler(|config| config.address = address).start().await.err().unwrap();
    assert_eq!(error.to_string(), message);
    assert!(error.hint().unwrap().contains("another port"));
}
