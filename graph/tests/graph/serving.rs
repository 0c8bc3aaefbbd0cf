use std::path::Path;

use whimbrel_client::{Client, Secret};
use whimbrel_cluster::LocalCluster;
use whimbrel_graph::{
    Batch, Error, Fanout, Graph, Loader, LoaderOptions, PartitionOptions, Rows, Sampler, Schedule, partition,
    serve,
};
use whimbrel_worker::Registry;

use crate::random_edges;

const NODES: i64 = 200;

async fn start(registry: Registry, folder: &Path) -> (LocalCluster, Client) {
    let ((src, dst), ids) = (random_edges(NODES, 1500), Vec::from_iter(0..NODES));
    let graph = Graph::new(&src, &dst).node_data("id", Rows::new(&ids, &[NODES as u64]).unwrap());
    partition(&graph, folder, &PartitionOptions::new(3)).unwrap();
    let cluster =
        LocalCluster::builder(registry).workers(3).secret(Secret::new("test")).start().await.unwrap();
    let client = cluster.client().await.unwrap();
    (cluster, client)
}

/// Runs `between` after the first batch.
async fn epoch(sampler: &Sampler, between: impl Future<Output = ()>) -> Vec<Batch> {
    let (seeds, options) =
        (Vec::from_iter(0..NODES), LoaderOptions::default().batch_size(8).workers(2).seed(1));
    let mut loader = Loader::new(sampler, &seeds, &[Fanout::Count(2), Fanout::All], &options).await.unwrap();
    let mut epoch = loader.epoch().unwrap();
    let mut batches = vec![epoch.next().await.unwrap().unwrap()];
    between.await;
    while let Some(batch) = epoch.next().await.unwrap() {
        assert_eq!(batch.node_data["id"].values(), Some(&batch.nodes[..]));
        batches.push(batch);
    }
    batches
}

#[tokio::test]
async fn another_client_reads_the_same_batches_while_servers_are_lost() {
    let folder = tempfile::tempdir().unwrap();
    let (cluster, client) = start(whimbrel_graph::register(Registry::new()), folder.path()).await;
    let expected = epoch(serve(&client, &folder, true).await.unwrap().sampler(), async {}).await;
    assert_eq!(expected.iter().map(|batch| batch.seeds().len()).sum::<usize>(), NODES as usize);

    let served = serve(&client, &folder, false).await.unwrap();
    let other = Sampler::attach(&cluster.client().await.unwrap(), served.sampler().ticket().clone());
    let workers = cluster.workers();
    let batches = epoch(&other, async {
        workers[0].close().await;
        workers[1].close().await;
    });
    assert!(batches.await == expected);
    assert_eq!(served.workers(), vec![workers[2].address().clone(); 3]);

    served.close().await;
    assert!(matches!(other.sample_neighbors(&[0], Fanout::All, false, 0).await, Err(Error::Closed)));
}

#[tokio::test]
async fn workers_without_the_service_say_how_to_add_it() {
    let folder = tempfile::tempdir().unwrap();
    let (_cluster, client) = start(Registry::new(), folder.path()).await;
    let error = serve(&client, &folder, true).await.err().unwrap().to_string();
    assert!(
        error.contains("no service named \"graph\"") && error.contains("whimbrel_graph::register"),
        "{error}"
    );
}

#[test]
fn ranks_share_the_seeds_evenly_in_equally_many_batches() {
    for (count, size, batch_size) in (0..40).flat_map(|count| [(count, 2, 4), (count, 3, 1), (count, 5, 2)]) {
        let seeds = Vec::from_iter(0..count);
        let share = |rank, drop_last| {
            let options =
                LoaderOptions::default().batch_size(batch_size).drop_last(drop_last).share(rank, size);
            let schedule = Schedule::new(&seeds, &options).unwrap().for_epoch(0);
            Vec::from_iter((0..schedule.batches()).map(|index| schedule.batch(index).0.to_vec()))
        };
        let shares = Vec::from_iter((0..size).map(|rank| share(rank, false)));
        let mut all = shares.concat().concat();
        all.sort_unstable();
        assert_eq!(all, seeds);
        for (rank, batches) in shares.iter().enumerate() {
            let own = batches.concat().len();
            assert!(batches.len() == shares[0].len() && shares[0].concat().len() - own <= 1);
            assert!(batches.iter().all(|batch| batch.len() <= batch_size));
            assert!(own < batches.len() || batches.iter().all(|batch| !batch.is_empty()));
            let full = Vec::from_iter(share(rank, true).iter().map(Vec::len));
            assert_eq!(full, vec![batch_size; seeds.len() / size / batch_size]);
        }
    }
}
