//! Turns what arrives on the work socket into queued jobs.

use std::{io, os::fd::OwnedFd, sync::Arc};

use rustc_hash::FxHashMap;
use whimbrel_protocol::{ClusterId, Lease};

use super::queue::{Definition, Given, Pending, Queued, Started};
use crate::process::{
    socket::Inbox,
    wire::{Sent, SentInput, Work},
};

pub(super) struct Intake<T> {
    inbox: Inbox,
    cluster: Option<ClusterId>,
    definitions: FxHashMap<u64, Arc<Definition<T>>>,
    pub(super) jobs: Vec<Queued<T>>,
}

impl<T> Intake<T> {
    pub(super) fn new() -> Self {
        Self { inbox: Inbox::new(), cluster: None, definitions: FxHashMap::default(), jobs: Vec::new() }
    }

    /// Reads once without blocking, and says whether there was anything.
    pub(super) fn receive(&mut self, socket: &OwnedFd) -> io::Result<bool> {
        let any = self.inbox.receive(socket)?;
        while let Some(work) = self.inbox.next()? {
            match work {
                Work::Cluster(cluster) => self.cluster = Some(cluster),
                Work::Define(number, function) => {
                    self.definitions.insert(number, Arc::new(Definition { function, loaded: None.into() }));
                }
                Work::Forget(number) => drop(self.definitions.remove(&number)),
                Work::Job(sent) => {
                    let queued = self.accept(sent)?;
                    self.jobs.push(queued);
                }
            }
        }
        Ok(any)
    }

    fn accept(&mut self, sent: Sent) -> io::Result<Queued<T>> {
        let Sent { ticket, claim, task, key, function, arguments, inputs, actor } = sent;
        let (Some(cluster), Some(definition)) = (self.cluster, self.definitions.get(&function).cloned())
        else {
            return Err(io::Error::other("a job came before its function"));
        };
        let inputs = inputs.into_iter().map(|input| self.input(input)).collect::<io::Result<_>>()?;
        Ok(Queued {
            job: Started { ticket, definition, arguments, actor, claim, cluster, task, key },
            inputs,
        })
    }

    fn input(&mut self, input: SentInput) -> io::Result<Pending<T>> {
        Ok(Pending::Given(match input {
            SentInput::Bytes(bytes) => Given::Bytes(bytes),
            // Mapped at once, so that queued jobs hold no descriptors.
            SentInput::Lease { size_bytes } => Given::Mapped(
                Lease::received(self.inbox.descriptor()?, size_bytes).and_then(|lease| lease.map()),
            ),
            SentInput::Repeat(place) => Given::Repeat(place),
            SentInput::Resident(ticket) | SentInput::Prior(ticket) => return Ok(Pending::MadeBy(ticket)),
        }))
    }
}
