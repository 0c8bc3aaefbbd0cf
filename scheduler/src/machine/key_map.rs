//! From the digests of keys to tasks, in many tables, so that growing one never takes long.

use rustc_hash::FxHashMap;
use whimbrel_protocol::Digest;

use super::task::TaskIndex;

const TABLES: usize = 256;

pub(super) struct KeyMap(Box<[FxHashMap<Digest, TaskIndex>; TABLES]>);

impl Default for KeyMap {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| FxHashMap::default())))
    }
}

fn table(digest: Digest) -> usize {
    digest.0 as usize % TABLES
}

impl KeyMap {
    pub(super) fn get(&self, digest: Digest) -> Option<TaskIndex> {
        self.0[table(digest)].get(&digest).copied()
    }

    pub(super) fn insert(&mut self, digest: Digest, task: TaskIndex) {
        self.0[table(digest)].insert(digest, task);
    }

    pub(super) fn remove(&mut self, digest: Digest) {
        self.0[table(digest)].remove(&digest);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.iter().all(FxHashMap::is_empty)
    }
}
