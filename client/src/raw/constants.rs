//! Large arguments as tasks of their own, so that one passed again and again crosses the link once.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use whimbrel_protocol::{
    Blob,
    message::{Function, Runtime},
};

use super::{Core, Hold, Naming, NewTask, shared::Shared};

/// An argument larger than this should be passed as a [`Core::constant`].
pub const LARGE_ARGUMENT_BYTES: usize = 64 << 10;

const RECENT_COUNT: usize = 16;
const RECENT_BYTES: usize = 256 << 20;
const RECENT_FOR: Duration = Duration::from_secs(1);

struct Recent {
    hold: Hold,
    bytes: usize,
    used: Instant,
}

/// The constants that are held in case they are passed again, least recently used first.
#[derive(Default)]
pub(super) struct RecentConstants(VecDeque<Recent>);

impl RecentConstants {
    /// The newest stays whatever its size, since sending it again would cost the most.
    fn add(&mut self, hold: &Hold, bytes: usize) -> Vec<Recent> {
        self.0.retain(|recent| recent.hold != *hold);
        self.0.push_back(Recent { hold: hold.clone(), bytes, used: Instant::now() });
        let mut evicted = Vec::new();
        while self.0.len() > RECENT_COUNT
            || (self.0.len() > 1 && self.0.iter().map(|recent| recent.bytes).sum::<usize>() > RECENT_BYTES)
        {
            evicted.extend(self.0.pop_front());
        }
        evicted
    }
}

impl Core {
    /// A task whose result is `value`, with a key made from its content.
    pub fn constant(&self, value: Blob) -> Hold {
        let (shared, bytes) = (self.shared(), value.len());
        let function =
            self.define(Function::new(Runtime::Constant, "constant", Blob::default(), Blob::default()));
        let task =
            NewTask { naming: Naming::Pure, arguments: value, inputs: Default::default(), watched: true };
        let hold = self.submit(&function, &Arc::default(), task);
        if hold.is_live() {
            let mut constants = shared.constants.lock();
            let evicted = if shared.refusal().is_none() { constants.add(&hold, bytes) } else { Vec::new() };
            drop(constants);
            drop(evicted);
        }
        hold
    }
}

impl Shared {
    pub(super) fn release_idle_constants(&self) {
        let mut constants = self.constants.lock();
        let idle = constants.0.partition_point(|recent| recent.used.elapsed() >= RECENT_FOR);
        let idle: Vec<_> = constants.0.drain(..idle).collect();
        drop(constants);
        drop(idle);
    }
}
