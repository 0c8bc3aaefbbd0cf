//! Brings results from workers, and calls them. A fetch outlives the loss of any worker.

use std::{
    ops::Deref,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use rustc_hash::FxHashMap;
use whimbrel_protocol::{
    Blob, Error as LinkError, Mapping, Received, TaskId, WorkerId,
    message::{Contact, Failure, FailureKind},
};

use super::{
    Core, Hold, Until,
    hold::Phase,
    link::Backoff,
    shared::{Peer, Shared},
    wait,
};
use crate::Error;

/// How many workers are talked to at once.
pub(super) const PARALLEL_LINKS: usize = 16;
const RESULTS_PER_REQUEST: usize = 4096;
/// A large result may take a descriptor until the whole request is answered.
const LARGE_RESULTS_PER_REQUEST: usize = 32;
const LARGE_RESULT_BYTES: u64 = 16 << 10;

/// The bytes of a result.
#[derive(Debug)]
pub enum Value {
    Bytes(Blob),
    /// Private and writable.
    Mapped(Mapping),
}

impl Deref for Value {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Mapped(mapping) => mapping,
        }
    }
}

type Outcome = Result<Value, Arc<Failure>>;

/// Waits for the tasks to end, and returns their values or failures in order.
pub async fn fetch(holds: Vec<Hold>) -> Vec<Outcome> {
    wait(&holds, Until::All).await;
    let mut outcomes: Vec<_> = holds.iter().map(at_hand).collect();
    let mut missing: Vec<_> =
        holds.into_iter().enumerate().filter(|(at, _)| outcomes[*at].is_none()).collect();
    while let Some(owner) = missing.first().map(|(_, hold)| hold.shared().clone()) {
        let (places, own): (Vec<_>, Vec<_>) =
            missing.extract_if(.., |(_, hold)| Arc::ptr_eq(hold.shared(), &owner)).unzip();
        match owner.run(owner.clone().fetch(own)).await {
            Ok(fetched) => places.into_iter().zip(fetched).for_each(|(at, outcome)| outcomes[at] = outcome),
            Err(failure) => places.into_iter().for_each(|at| outcomes[at] = Some(Err(failure.clone()))),
        }
    }
    outcomes.into_iter().map(|outcome| outcome.expect("a fetch ends only with every outcome")).collect()
}

fn at_hand(hold: &Hold) -> Option<Outcome> {
    Some(hold.peek()?.map(Value::Bytes))
}

/// A result to ask a worker for, and where its outcome goes.
struct Wanted {
    at: usize,
    task: TaskId,
    large: bool,
}

/// A worker that the scheduler vouches for, and that still gives no answer.
pub(super) struct Trouble {
    since: Instant,
}

impl Trouble {
    pub(super) fn new() -> Self {
        Self { since: Instant::now() }
    }

    /// Whether the scheduler would have dropped the worker by now, had it the same trouble.
    pub(super) fn is_lasting(&self, shared: &Shared) -> bool {
        let patience = shared.settings.silence_timeout.saturating_add(shared.settings.reconnect_timeout);
        self.since.elapsed() > patience.max(Duration::from_secs(60))
    }
}

impl Shared {
    async fn fetch(self: Arc<Self>, holds: Vec<Hold>) -> Vec<Option<Outcome>> {
        let mut outcomes: Vec<_> = holds.iter().map(|_| None).collect();
        let mut missing: Vec<_> = (0..holds.len()).collect();
        let mut troubles: FxHashMap<WorkerId, Trouble> = FxHashMap::default();
        let mut backoff = Backoff::new();
        loop {
            let mut by_worker: FxHashMap<WorkerId, Vec<Wanted>> = FxHashMap::default();
            for &at in &missing {
                match holds[at].read(Phase::clone) {
                    Phase::Pending => {}
                    Phase::Failed(failure) => outcomes[at] = Some(Err(failure)),
                    Phase::Finished { inline: Some(value), .. } => {
                        outcomes[at] = Some(Ok(Value::Bytes(value)))
                    }
                    Phase::Finished { task, worker, size_bytes, .. } => {
                        let large = size_bytes >= LARGE_RESULT_BYTES;
                        by_worker.entry(worker).or_default().push(Wanted { at, task, large });
                    }
                }
            }
            troubles.retain(|worker, _| by_worker.contains_key(worker));
            let ask = |(worker, wanted): (WorkerId, Vec<Wanted>)| {
                let shared = self.clone();
                async move {
                    let mut got = Vec::new();
                    let problem = shared.get(worker, &wanted, &mut got).await.err();
                    (worker, wanted, got, problem)
                }
            };
            let mut answers = stream::iter(by_worker).map(ask).buffer_unordered(PARALLEL_LINKS);
            while let Some((worker, wanted, got, problem)) = answers.next().await {
                if !got.is_empty() {
                    troubles.remove(&worker);
                }
                got.into_iter().for_each(|(at, outcome)| outcomes[at] = Some(outcome));
                if let Some(problem) = problem
                    && troubles.entry(worker).or_insert_with(Trouble::new).is_lasting(&self)
                {
                    for Wanted { at, .. } in wanted {
                        let message = format!("cannot fetch the result of {}: {problem}", holds[at].key());
                        outcomes[at].get_or_insert(Err(Failure::shared(FailureKind::Disconnected, message)));
                    }
                }
            }
            missing.retain(|&at| outcomes[at].is_none());
            if missing.is_empty() {
                return outcomes;
            }
            backoff.pause().await;
            let remade = wait(missing.iter().map(|&at| &holds[at]), Until::All);
            remade.await;
        }
    }

    /// Adds to `got` what the worker gives. The error says why that is not everything.
    async fn get(
        &self,
        worker: WorkerId,
        wanted: &[Wanted],
        got: &mut Vec<(usize, Outcome)>,
    ) -> Result<(), String> {
        let peer = self.peers.lock().get(&worker).cloned();
        let Peer { contact, gone } = peer.ok_or("its worker has left the cluster")?;
        let (mut rest, mut outcome) = (wanted, Ok(()));
        while !rest.is_empty() {
            let large = rest.iter().enumerate().take(RESULTS_PER_REQUEST).filter(|(_, wanted)| wanted.large);
            let count =
                large.map(|(index, _)| index).nth(LARGE_RESULTS_PER_REQUEST).unwrap_or(RESULTS_PER_REQUEST);
            let now;
            (now, rest) = rest.split_at(count.min(rest.len()));
            let tasks: Vec<_> = now.iter().map(|wanted| wanted.task).collect();
            let transfer = async { self.dialer.dial(&contact).await?.get(&tasks).await };
            let answers =
                gone.run_until_cancelled(transfer).await.ok_or("its worker has left the cluster")?;
            for (wanted, answer) in now.iter().zip(answers.map_err(|error| error.to_string())?) {
                let value = match answer {
                    Received::Bytes(bytes) => Ok(Value::Bytes(bytes)),
                    Received::Memory(mapping) => Ok(Value::Mapped(mapping)),
                    Received::Shared(lease) => lease.map().map(Value::Mapped).map_err(|error| {
                        let message = format!("cannot map a result of {} bytes: {error}", lease.size_bytes());
                        Failure::shared(FailureKind::Memory, message)
                    }),
                    Received::Failed(failure) => Err(failure),
                    Received::Absent => {
                        outcome = Err(format!("the worker at {} does not have it", contact.address));
                        continue;
                    }
                };
                got.push((wanted.at, value));
            }
        }
        outcome
    }

    /// Runs an exchange with a worker, until the scheduler says that the worker is gone.
    pub(super) async fn unless_gone<T>(
        &self,
        contact: &Contact,
        exchange: impl Future<Output = Result<T, LinkError>>,
    ) -> Result<T, LinkError> {
        let gone = self.peers.lock().get(&contact.id).map(|peer| peer.gone.clone()).unwrap_or_default();
        gone.run_until_cancelled(exchange).await.unwrap_or_else(|| {
            let (address, reason) = (contact.address.clone(), "it has left the cluster".into());
            Err(LinkError::WorkerUnreachable { address, reason })
        })
    }
}

impl Core {
    /// Runs a call in the worker's main executor, at most once.
    pub fn call(
        &self,
        worker: Contact,
        payload: Blob,
    ) -> impl Future<Output = Result<Blob, Error>> + Send + use<> {
        let (shared, caller) = (self.shared().clone(), self.shared().clone());
        let call = async move {
            let call = async { shared.dialer.dial(&worker).await?.call(payload).await };
            match shared.unless_gone(&worker, call).await {
                Ok(returned) => Ok(returned?),
                Err(LinkError::Closed) => {
                    let (address, reason) = (worker.address, "it closed the link during the call".into());
                    Err(LinkError::WorkerUnreachable { address, reason }.into())
                }
                Err(error) => Err(error.into()),
            }
        };
        async move { caller.run(call).await.map_err(|failure| Error::Disconnected(failure.message.clone()))? }
    }
}
