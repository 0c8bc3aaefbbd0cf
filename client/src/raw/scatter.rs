//! Puts the client's own values on workers, and tries elsewhere when a worker dies meanwhile.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use rustc_hash::FxHashMap;
use tokio::time::timeout;
use whimbrel_protocol::{
    Blob, Error as LinkError, TaskId, WorkerId,
    message::{Contact, Function, Reply, Request, Runtime, Target},
};

use super::{
    Core, FunctionHandle, Hold, Naming, Status, Until,
    fetch::{PARALLEL_LINKS, Trouble},
    link::Backoff,
    shared::Shared,
    wait,
};
use crate::Error;

/// How long a worker that has stored a value gets to tell the scheduler, before it is asked again.
const REPORT_PATIENCE: Duration = Duration::from_secs(2);

/// A value to scatter.
pub struct Scattered {
    /// What its key starts with, such as the name of its type.
    pub name: String,
    pub naming: Naming,
    pub value: Blob,
}

impl Core {
    /// Stores each value on one of `workers` (any, if empty), or on all of them.
    pub fn scatter(
        &self,
        values: Vec<Scattered>,
        workers: Vec<String>,
        broadcast: bool,
    ) -> impl Future<Output = Result<Vec<Hold>, Error>> + Send + use<> {
        let (shared, options) = (self.shared().clone(), Arc::default());
        let mut last: Option<FunctionHandle> = None;
        let mut submit = |Scattered { name, naming, value }| {
            last.take_if(|function| function.name() != name);
            let function = last.get_or_insert_with(|| {
                self.define(Function::new(Runtime::Scattered, name, Blob::default(), Blob::default()))
            });
            (shared.submit_placeholder(function, &options, naming, &value), value)
        };
        let mut placed: Vec<_> = values.into_iter().map(&mut submit).collect();
        let holds: Vec<_> = placed.iter().map(|(hold, _)| hold.clone()).collect();
        // Equal values share a hold, and are sent once.
        placed.sort_by_key(|(hold, _)| hold.id());
        placed.dedup_by_key(|(hold, _)| hold.id());
        async move {
            let placing = shared.run(shared.clone().place(placed, workers, broadcast));
            placing.await.map_err(|failure| Error::Disconnected(failure.message.clone()))??;
            Ok(holds)
        }
    }
}

impl Shared {
    async fn place(
        self: Arc<Self>,
        mut values: Vec<(Hold, Blob)>,
        workers: Vec<String>,
        broadcast: bool,
    ) -> Result<(), Error> {
        let all: Vec<_> = values.iter().map(|(hold, _)| hold.clone()).collect();
        let (mut backoff, mut trouble) = (Backoff::new(), None);
        while !values.is_empty() {
            if let Some(failure) = values.iter().find_map(|(hold, _)| hold.failure()) {
                return Err(failure.into());
            }
            let holds = values.iter().map(|(hold, _)| hold.id()).collect();
            let targets =
                match self.request(Request::Place { holds, workers: workers.clone(), broadcast }).await? {
                    Reply::Targets(targets) if targets.len() == values.len() => targets,
                    _ => return Err(Error::unexpected_reply()),
                };
            match self.put(&values, targets).await? {
                None => {
                    let reported = wait(values.iter().map(|(hold, _)| hold), Until::FirstFailure);
                    let _ = timeout(REPORT_PATIENCE, reported).await;
                }
                Some(error) if trouble.get_or_insert_with(Trouble::new).is_lasting(&self) => {
                    return Err(error.into());
                }
                Some(_) => backoff.pause().await,
            }
            values.retain(|(hold, _)| hold.status() != Status::Finished);
        }
        if broadcast && !all.is_empty() {
            // One replica finishes a hold. This waits for the others, and makes any that were missed.
            let holds = all.iter().map(Hold::id).collect();
            self.request(Request::Replicate { holds, replicas: None, workers, trim: false }).await?;
        }
        Ok(())
    }

    /// Returns the error of a link that broke, which is worth another try. A worker's refusal is not.
    async fn put(
        self: &Arc<Self>,
        values: &[(Hold, Blob)],
        targets: Vec<Target>,
    ) -> Result<Option<LinkError>, Error> {
        type Parcel = (Contact, Vec<(TaskId, Blob)>);
        let mut parcels: FxHashMap<WorkerId, Parcel> = FxHashMap::default();
        for ((_, value), Target { task, workers }) in values.iter().zip(targets) {
            for contact in workers {
                parcels.entry(contact.id).or_insert((contact, Vec::new())).1.push((task, value.clone()));
            }
        }
        let send = |(contact, values): Parcel| {
            let shared = self.clone();
            async move {
                let put = async { shared.dialer.dial(&contact).await?.put(&values).await };
                shared.unless_gone(&contact, put).await
            }
        };
        let mut sends = stream::iter(parcels.into_values()).map(send).buffer_unordered(PARALLEL_LINKS);
        let mut broken = None;
        while let Some(sent) = sends.next().await {
            match sent {
                Ok(stored) => stored?,
                Err(error) => broken = Some(error),
            }
        }
        Ok(broken)
    }
}
