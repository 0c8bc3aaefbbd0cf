//! The executors that are dedicated to a rank or to some GPUs, and what those are told.

use std::{collections::BTreeMap, future::poll_fn, sync::Arc, task::Poll};

use tokio::sync::oneshot;
use whimbrel_protocol::{Blob, TaskId, message::RankSpec};

use super::{
    Command, Shell, gpus,
    jobs::{Seat, describe},
};
use crate::{
    executor::{self, Host, Setup, Value},
    machine::{Event, Grant, Lane},
    store::{Form, Stored},
};

#[derive(Default)]
pub(super) struct Dedicated {
    pub(super) seats: BTreeMap<Lane, Seat>,
    /// Stands in for one that has died, when news of it comes late.
    pub(super) vacant: Seat,
}

impl Dedicated {
    pub(super) async fn next_events(&mut self) -> (Lane, Vec<executor::Event>) {
        poll_fn(|context| {
            let mut polled = self
                .seats
                .iter_mut()
                .map(|(lane, seat)| seat.poll_events(context).map(|events| (*lane, events)));
            polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await
    }

    pub(super) fn lanes(&self) -> Vec<Lane> {
        self.seats.keys().copied().collect()
    }

    pub(super) async fn close(&mut self) {
        futures::future::join_all(self.seats.values_mut().map(Seat::close)).await;
    }
}

impl Shell {
    /// A grant as user code gets it.
    pub(super) fn spell_out(&self, grant: Grant) -> executor::Grant {
        let devices: Vec<_> =
            grant.devices.iter().map(|device| self.gpus.devices[*device as usize].clone()).collect();
        let rank = grant.rank.map(|place| {
            Arc::new(RankSpec {
                place: Arc::unwrap_or_clone(place),
                devices: devices.clone(),
                worker: self.setup.address.clone(),
                scheduler: self.setup.scheduler.clone(),
                secret: self.setup.secret.clone(),
            })
        });
        executor::Grant { rank, devices }
    }

    pub(super) fn dedicate(&mut self, lane: Lane, grant: Grant, preparations: Vec<Blob>) {
        let Some(launcher) = &self.launcher else { return };
        let executor::Grant { rank, devices } = self.spell_out(grant);
        let mut environment = self.setup.environment.clone();
        if self.gpus.any_here {
            environment.push((gpus::VARIABLE.into(), devices.join(",")));
        }
        if let Some(place) = rank.as_ref().map(|spec| &spec.place) {
            let numbers = [("RANK", place.rank), ("SIZE", place.size), ("LOCAL_RANK", place.local_rank)];
            environment
                .extend(numbers.map(|(name, number)| (format!("WHIMBREL_{name}"), number.to_string())));
        }
        let slots = if rank.is_some() { 1 } else { self.setup.slots };
        let (host, events) = Host::new(self.access.store.clone(), self.outlet.hushed.clone());
        let executor = launcher.launch(&Setup { environment, slots, rank, ..self.setup.clone() }, host);
        self.dedicated.seats.insert(lane, Seat::dedicated(executor, events, preparations));
        self.prepare_dedicated(lane);
    }

    /// Gives the executor its next preparation. After the last, its jobs follow.
    pub(super) fn prepare_dedicated(&mut self, lane: Lane) {
        let Some(seat) = self.dedicated.seats.get_mut(&lane) else { return };
        let Some(payload) = seat.preparations.as_mut().and_then(Iterator::next) else {
            seat.preparations = None;
            return;
        };
        let (reply, answer) = oneshot::channel();
        if let Some(executor) = self.executor(lane) {
            executor.call(payload, reply);
        }
        let access = self.access.clone();
        tokio::spawn(async move {
            let Ok(outcome) = answer.await else { return };
            if let Err(failure) = outcome {
                tracing::warn!("a worker plugin or an upload failed in a dedicated executor: {failure}");
            }
            access.command(Command::DedicatedPrepared(lane));
        });
    }

    pub(super) fn evacuate(&mut self, lane: Lane, task: TaskId) {
        let Some(Stored::Resident(resident)) = self.access.store.get(task, false) else { return };
        let (access, (reply, answer)) = (self.access.clone(), oneshot::channel());
        access.command(Command::Serialise { resident: resident.clone(), reply });
        tokio::spawn(async move {
            // With no answer the executor has died, and the machine hears of that.
            let Ok(value) = answer.await else { return };
            drop(resident);
            let form = value.and_then(|value| match value {
                Value::Bytes(bytes) => access.store.admit(bytes.len() as u64).map(|()| Form::Heap(bytes)),
                Value::Shared(room) => Ok(Form::Room(Arc::new(room))),
            });
            let outcome = form.as_ref().map(describe).map_err(Arc::clone);
            access.command(Command::WithValue(Event::Evacuated { lane, task, outcome }, form.ok()));
        });
    }
}
