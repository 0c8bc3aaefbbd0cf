//! The manual's Rust snippets, with what each takes for granted. `test_manual.py` keeps the two alike.

use std::{fs, os::unix::fs::symlink};

use whimbrel_client::{Client, Command, Secret, Task};
use whimbrel_cluster::{LocalCluster, Registry};
use whimbrel_collective::Op;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

async fn start(tasks: Registry) -> Outcome<(LocalCluster, Client)> {
    let cluster = LocalCluster::builder(tasks).slots(4).secret(Secret::new("manual")).start().await?;
    let client = cluster.client().await?;
    Ok((cluster, client))
}

#[rustfmt::skip]
#[tokio::test]
async fn readme() -> Outcome {
    use whimbrel_cluster::{LocalCluster, Registry, Task};

    const ADD: Task<(i64, i64), i64> = Task::new("add");

    let cluster = LocalCluster::start(Registry::new().register(ADD, |(a, b)| Ok(a + b))).await?;
    let client = cluster.client().await?;
    let three = client.submit(ADD, (1, 2));
    assert_eq!(client.submit(ADD, (&three, 4)).await?, 7);
    Ok(())
}

#[rustfmt::skip]
#[tokio::test]
async fn collectives() -> Outcome {
    use whimbrel_collective::{Communicator, Op};

    const MEAN: Task<(f64,), f64> = Task::new("mean");

    let registry = Registry::new().register(MEAN, |(value,)| {
        let spec = whimbrel_worker::current_rank().ok_or("not a rank")?;
        let mut comm = Communicator::new(&spec);
        comm.stop_when(whimbrel_worker::stop_requested);
        Ok(comm.allreduce(&[value], Op::Sum)?[0] / f64::from(comm.size()))
    });
    let (_cluster, client) = start(registry).await?;
    assert_eq!(client.options().gang_each(MEAN, [(1.0,), (3.0,)]).await?, [2.0, 2.0]);
    Ok(())
}

#[rustfmt::skip]
#[tokio::test]
async fn commands() -> Outcome {
    let folder = tempfile::tempdir()?;
    symlink("/bin/true", folder.path().join("fit"))?;
    let before = std::env::current_dir()?;
    std::env::set_current_dir(fs::canonicalize(folder.path())?)?;
    let (_cluster, client) = start(Registry::new()).await?;
    let fit = Command::new(["./fit", "--seed", "{}"]);
    client.command(&fit, "7").await?;
    client.options().retries(2).job("fits").commands(&fit, ["1", "2"]).await?.wait().await?;
    assert!(client.all_errors().await?.is_empty());
    Ok(std::env::set_current_dir(before)?)
}

#[rustfmt::skip]
#[tokio::test]
#[expect(unused_variables, reason = "the snippet shows two ways to get the sums")]
async fn gangs() -> Outcome {
    const TRAIN: Task<(Vec<f64>,), f64> = Task::new("train");

    let tasks = Registry::new().register(TRAIN, |(part,)| {
        let spec = whimbrel_worker::current_rank().ok_or("train runs only in a gang")?;
        let mut comm = whimbrel_collective::Communicator::new(&spec);
        Ok(comm.allreduce(&[part.iter().sum()], Op::Sum)?[0])
    });

    let (_cluster, client) = start(tasks).await?;
    let data = client.scatter(&vec![1.0, 2.0]).await?;
    let parts = client.scatter_all(&[vec![1.0], vec![2.0, 3.0]]).await?;
    let sums: Vec<f64> = client.gang(TRAIN, (&data,), 4).await?;
    let sums = client.options().retries(1).spread(true).gang_each(TRAIN, parts.iter().map(|part| (part,))).await?;
    assert_eq!(sums, [6.0, 6.0]);
    Ok(())
}

#[rustfmt::skip]
#[tokio::test]
async fn jobs() -> Outcome {
    const FIT: Task<(f64, f64), f64> = Task::new("fit");
    let (_cluster, client) = start(Registry::new().register(FIT, |(a, b)| Ok(a * b))).await?;
    let rows = [(2.0, 3.0), (4.0, 5.0)];
    let job = client.options().retries(2).job("sweep").max_fails(10).version("2").starmap(FIT, rows).await?;
    job.wait().await?;
    let scores: Vec<Option<f64>> = job.results().await?;
    assert_eq!(scores, [Some(6.0), Some(20.0)]);
    Ok(())
}
