//! The jobs that an executor has received, and what it keeps of those that have ended.
//!
//! A job that names an earlier one waits here, parked, until that has ended.

use std::{collections::VecDeque, io, sync::Arc};

use parking_lot::Mutex;
use smallvec::SmallVec;
use whimbrel_protocol::{Blob, ClusterId, Key, KeySpec, Mapping, SerialMap, TaskId, message::Function};

use super::outputs::Outputs;
use crate::process::region::Region;

/// A function, and the place for what the runtime loads from it.
pub struct Definition<T> {
    pub function: Arc<Function>,
    /// With a number that tells the runtime whether it is still good.
    pub loaded: Mutex<Option<(u64, T)>>,
}

/// An input, as a job gets it.
pub enum Given<T> {
    Bytes(Blob),
    Mapped(io::Result<Mapping>),
    Resident(Arc<T>),
    /// The same as the input at this earlier position.
    Repeat(usize),
}

pub(super) enum Pending<T> {
    Given(Given<T>),
    /// The output or the resident of this job.
    MadeBy(u64),
}

/// A job, but for its inputs.
pub struct Started<T> {
    pub ticket: u64,
    pub definition: Arc<Definition<T>>,
    pub arguments: Blob,
    pub actor: bool,
    pub(super) claim: u32,
    pub(super) cluster: ClusterId,
    pub(super) task: TaskId,
    pub(super) key: KeySpec,
}

impl<T> Started<T> {
    pub fn cluster(&self) -> ClusterId {
        self.cluster
    }

    pub fn key(&self) -> Key {
        self.key.key(&self.definition.function.name, self.cluster, self.task)
    }
}

pub(super) type Inputs<I> = SmallVec<[I; 2]>;

pub(super) struct Queued<T> {
    pub(super) job: Started<T>,
    pub(super) inputs: Inputs<Pending<T>>,
}

pub(super) enum Next<T> {
    Run(Started<T>, Inputs<Given<T>>),
    Bounce(u64),
}

pub(super) struct Queue<T> {
    pub(super) ready: VecDeque<Queued<T>>,
    /// Each job that runs or is parked, with those that are parked behind it.
    open: SerialMap<u64, Vec<Queued<T>>>,
    outputs: Outputs,
    pub(super) residents: SerialMap<u64, Arc<T>>,
}

impl<T> Queue<T> {
    pub(super) fn new() -> Self {
        let (ready, open, outputs, residents) = Default::default();
        Self { ready, open, outputs, residents }
    }

    /// Claims the first job that can run, or names one that never can.
    pub(super) fn next(&mut self, region: &Region) -> Option<Next<T>> {
        while let Some(mut queued) = self.ready.pop_front() {
            let Started { ticket, claim, .. } = queued.job;
            if !region.is_queued(claim, ticket) {
                self.end(ticket);
                continue;
            }
            match self.resolve(&mut queued.inputs) {
                Ok(()) if region.start(claim, ticket) => {
                    self.open.entry(ticket).or_default();
                    let given = queued.inputs.into_iter().filter_map(|input| match input {
                        Pending::Given(given) => Some(given),
                        Pending::MadeBy(_) => None,
                    });
                    return Some(Next::Run(queued.job, given.collect()));
                }
                Ok(()) => self.end(ticket),
                Err(prior) => {
                    let Some(parked) = self.open.get_mut(&prior) else {
                        self.end(ticket);
                        return Some(Next::Bounce(ticket));
                    };
                    parked.push(queued);
                    self.open.entry(ticket).or_default();
                }
            }
        }
        None
    }

    /// Fills in what earlier jobs made, up to the first whose output is not here.
    fn resolve(&self, inputs: &mut [Pending<T>]) -> Result<(), u64> {
        for input in inputs {
            if let Pending::MadeBy(prior) = *input {
                let output = self.outputs.get(prior).cloned().map(Given::Bytes);
                let given = output.or_else(|| self.residents.get(&prior).cloned().map(Given::Resident));
                *input = Pending::Given(given.ok_or(prior)?);
            }
        }
        Ok(())
    }

    /// Lets the jobs that are parked behind this one go first.
    pub(super) fn end(&mut self, ticket: u64) {
        for follower in self.open.remove(&ticket).into_iter().flatten().rev() {
            self.ready.push_front(follower);
        }
    }

    pub(super) fn remember(&mut self, ticket: u64, output: Blob) {
        self.outputs.insert(ticket, output);
    }
}
