//! Clusters whose workers another system starts: SSH, Slurm or Kubernetes.
//!
//! Workers come and go in groups: those of one SSH session, one Slurm job or one pod.

mod advisor;
mod fleet;
mod kubernetes;
mod planner;
mod slurm;
mod ssh;

use whimbrel_client::raw::Core;
use whimbrel_protocol::message::{Demand, Reply, Request, WorkerInfo};

pub(crate) use self::planner::{Group, Planner};
pub use self::{
    advisor::{Advice, Advisor},
    fleet::{Fleet, Provider, Status},
    kubernetes::Deployment,
    planner::Sizing,
    slurm::Slurm,
    ssh::{Login, Session, Ssh},
};

/// The workers that the scheduler has, and the work that it has for them.
pub(crate) async fn survey(scheduler: &Core) -> Result<(Vec<WorkerInfo>, Demand), whimbrel_client::Error> {
    let workers = scheduler.request(Request::Workers { at_least: 0 }).await?;
    match (workers, scheduler.request(Request::Demand).await?) {
        (Reply::Workers(workers), Reply::Demand(demand)) => Ok((workers, demand)),
        _ => Err(whimbrel_client::Error::unexpected_reply()),
    }
}

/// Has the groups' workers hand over their results, and gives the names of the groups that are now empty.
pub(crate) async fn retire(
    scheduler: &Core,
    groups: &[&Group<'_>],
) -> Result<Vec<String>, whimbrel_client::Error> {
    let addresses = |group: &&Group<'_>| -> Vec<String> {
        group.workers.iter().map(|worker| worker.spec.contact.address.to_string()).collect()
    };
    let Reply::Workers(retired) =
        scheduler.request(Request::Retire { workers: groups.iter().flat_map(addresses).collect() }).await?
    else {
        return Err(whimbrel_client::Error::unexpected_reply());
    };
    let is_gone =
        |worker: &&WorkerInfo| retired.iter().any(|other| other.spec.contact == worker.spec.contact);
    Ok(groups
        .iter()
        .filter(|group| group.workers.iter().all(is_gone))
        .map(|group| group.name.clone())
        .collect())
}
