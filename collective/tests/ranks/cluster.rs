//! Rust functions as the ranks of a real gang.

use whimbrel_cluster::{LocalCluster, Registry, Task};
use whimbrel_collective::{Communicator, Op};
use whimbrel_protocol::Secret;

/// Takes the rank that is to fail, if any.
const SUM: Task<(Option<u32>,), u32> = Task::new("sum");

#[tokio::test]
async fn ranks_reduce_and_a_failure_is_reported_in_place_of_its_echoes() {
    let registry = Registry::new().register(SUM, |(failing,)| {
        let spec = whimbrel_worker::current_rank().ok_or("not a rank")?;
        let mut comm = Communicator::new(&spec);
        comm.stop_when(whimbrel_worker::stop_requested);
        comm.barrier()?;
        if failing == Some(comm.rank()) {
            return Err("the first cause".into());
        }
        Ok(comm.allreduce(&[comm.rank()], Op::Sum)?[0])
    });
    let builder = LocalCluster::builder(registry).secret(Secret::new("test")).workers(2).slots(2);
    let cluster = builder.start().await.unwrap();
    let client = cluster.client().await.unwrap();

    assert_eq!(client.gang(SUM, (None::<u32>,), 4).await.unwrap(), [6; 4]);
    for rank in 0..4 {
        let error = client.gang(SUM, (Some(rank),), 4).await.unwrap_err().to_string();
        assert!(error.contains(&format!("rank {rank} of 4: the first cause")), "{error}");
    }
}
