//! From hold and task ids to tasks. Ids come in runs, so neighbours share a page: a few bytes an
//! entry, and few cache misses.

use whimbrel_protocol::SerialMap;

use super::task::TaskIndex;

const PAGE: u64 = 32;

pub(super) type IntoIter = Box<dyn Iterator<Item = (u64, TaskIndex)> + Send + Sync>;

#[derive(Default)]
pub(super) struct IdMap(SerialMap<u64, Box<Page>>);

#[derive(Default)]
struct Page {
    present: u32,
    tasks: [u32; PAGE as usize],
}

impl Page {
    fn get(&self, slot: u64) -> Option<TaskIndex> {
        (self.present >> slot & 1 == 1).then(|| TaskIndex(self.tasks[slot as usize]))
    }
}

impl IdMap {
    pub(super) fn get(&self, id: u64) -> Option<TaskIndex> {
        self.0.get(&(id / PAGE))?.get(id % PAGE)
    }

    pub(super) fn insert(&mut self, id: u64, task: TaskIndex) {
        let page = self.0.entry(id / PAGE).or_default();
        page.present |= 1 << (id % PAGE);
        page.tasks[(id % PAGE) as usize] = task.0;
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<TaskIndex> {
        let page = self.0.get_mut(&(id / PAGE))?;
        let task = page.get(id % PAGE)?;
        page.present &= !(1 << (id % PAGE));
        if page.present == 0 {
            self.0.remove(&(id / PAGE));
        }
        Some(task)
    }

    /// Gives up its memory as it goes.
    pub(super) fn drain(self) -> IntoIter {
        Box::new(self.0.into_iter().flat_map(|(number, page)| {
            (0..PAGE).filter_map(move |slot| Some((number * PAGE + slot, page.get(slot)?)))
        }))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, TaskIndex)> {
        self.0.iter().flat_map(|(number, page)| {
            (0..PAGE).filter_map(move |slot| Some((number * PAGE + slot, page.get(slot)?)))
        })
    }
}
