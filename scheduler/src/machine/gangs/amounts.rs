//! Slots, memory and resources as one vector, so that a gang's needs can be set against a worker's room.

use smallvec::SmallVec;
use whimbrel_protocol::message::{Booking, WorkerSpec};

use crate::machine::load::{RESOURCE_SLACK, Worker, amount_of};

/// Slots, bytes of memory, then each of one worker's resources in its order. What is left out is zero.
#[derive(Clone, Debug, Default)]
pub(in crate::machine) struct Amounts(SmallVec<[f64; 4]>);

impl Amounts {
    pub(in crate::machine) fn of(booking: &Booking, spec: &WorkerSpec) -> Self {
        let resources = spec.resources.iter().map(|(name, _)| amount_of(&booking.resources, name));
        Self(
            [booking.slots.max(1).into(), booking.memory_bytes as f64].into_iter().chain(resources).collect(),
        )
    }

    pub(super) fn offered(spec: &WorkerSpec) -> Self {
        let memory_bytes = spec.memory_limit_bytes.map_or(f64::INFINITY, |bytes| bytes as f64);
        let resources = spec.resources.iter().map(|(_, amount)| *amount);
        Self([spec.slots.into(), memory_bytes].into_iter().chain(resources).collect())
    }

    /// What none of its runs has taken.
    pub(super) fn free(worker: &Worker) -> Self {
        let load = &worker.load;
        let booked = [load.occupied as f64, load.booked_memory_bytes as f64];
        let booked = Self(booked.into_iter().chain(load.booked_resources.iter().copied()).collect());
        Self::offered(&worker.spec).less(&booked)
    }

    pub(in crate::machine) fn add(&mut self, other: &Self, times: f64) {
        self.0.resize(self.0.len().max(other.0.len()), 0.0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own += times * other);
    }

    pub(super) fn less(mut self, other: &Self) -> Self {
        self.add(other, -1.0);
        self
    }

    pub(in crate::machine) fn without_slots(mut self) -> Self {
        self.0.iter_mut().take(1).for_each(|slots| *slots = 0.0);
        self
    }

    /// The same, in only those parts of which `other` has any.
    pub(super) fn within(mut self, other: &Self) -> Self {
        self.0.truncate(other.0.len());
        self.0.iter_mut().zip(&other.0).filter(|(_, other)| **other <= 0.0).for_each(|(own, _)| *own = 0.0);
        self
    }

    /// How many times `each` fits in this.
    pub(super) fn fits(&self, each: &Self) -> u32 {
        let parts = self.0.iter().zip(&each.0).filter(|(_, each)| **each > 0.0);
        parts.map(|(room, each)| (room / each + RESOURCE_SLACK) as u32).min().unwrap_or(u32::MAX)
    }
}
