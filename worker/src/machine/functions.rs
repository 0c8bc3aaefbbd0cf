//! The functions that the scheduler has defined, and what each has cost on this worker.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use whimbrel_protocol::{
    Digest, FunctionId,
    message::{Function, Runtime},
};

use super::{Instruction, Out};

#[derive(Default)]
pub(super) struct Functions {
    defined: FxHashMap<FunctionId, Arc<Function>>,
    known: FxHashMap<Digest, Known>,
}

#[derive(Default)]
struct Known {
    /// Definitions and attempts.
    users: usize,
    cost_us: Option<u64>,
}

impl Functions {
    pub(super) fn define(&mut self, id: FunctionId, function: Arc<Function>, out: &mut Out) {
        self.acquire(&function);
        if let Some(old) = self.defined.insert(id, function) {
            self.release(&old, out);
        }
    }

    pub(super) fn undefine(&mut self, id: FunctionId, out: &mut Out) {
        if let Some(function) = self.defined.remove(&id) {
            self.release(&function, out);
        }
    }

    pub(super) fn undefine_all(&mut self, out: &mut Out) {
        for function in std::mem::take(&mut self.defined).into_values() {
            self.release(&function, out);
        }
    }

    pub(super) fn get(&self, id: FunctionId) -> Option<&Arc<Function>> {
        self.defined.get(&id)
    }

    pub(super) fn acquire(&mut self, function: &Function) {
        self.known.entry(function.digest).or_default().users += 1;
    }

    pub(super) fn release(&mut self, function: &Function, out: &mut Out) {
        let Some(known) = self.known.get_mut(&function.digest) else { return };
        known.users -= 1;
        if known.users == 0 {
            self.known.remove(&function.digest);
            if function.runtime == Runtime::Python {
                out.push(Instruction::Forget(function.digest));
            }
        }
    }

    pub(super) fn cost_us(&self, function: &Function) -> Option<u64> {
        self.known.get(&function.digest)?.cost_us
    }

    /// Adds one run to the moving average, and returns that. A result's bytes count as time, at a
    /// nanosecond each, so that what fills memory quickly is not sent far ahead.
    pub(super) fn measure(&mut self, function: &Function, duration_us: u64, size_bytes: u64) -> u64 {
        let sample = duration_us.saturating_add(size_bytes / 1000).min(u64::from(u32::MAX));
        let Some(known) = self.known.get_mut(&function.digest) else { return sample };
        // A first run pays for imports and cold caches, so the average falls faster than it rises.
        let cost = match known.cost_us {
            None => sample,
            Some(cost) if sample < cost => (cost + sample) / 2,
            Some(cost) => (7 * cost + sample).div_ceil(8),
        };
        known.cost_us = Some(cost);
        cost
    }

    pub(super) fn attempt_count(&self) -> usize {
        self.known.values().map(|known| known.users).sum::<usize>() - self.defined.len()
    }
}
