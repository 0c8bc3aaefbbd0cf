//! Hands items back in the order in which their futures end.

use std::{collections::HashMap, mem, sync::Arc};

use parking_lot::Mutex;
use pyo3::prelude::*;
use whimbrel_client::raw::{Completions, Hold};

use super::{Future, Operation};

/// Wakes a waiter, and stands for no item.
const NUDGE: u64 = 0;

#[pyclass(frozen, generic, module = "whimbrel._core")]
#[derive(Default)]
pub(super) struct Watcher {
    completions: Completions,
    /// Tags that a wait took from `completions`. They outlive a wait that is given up.
    arrived: Arc<Mutex<Vec<u64>>>,
    watched: Mutex<Watched>,
}

#[derive(Default)]
struct Watched {
    last_tag: u64,
    items: HashMap<u64, (Hold, Py<PyAny>)>,
}

#[pymethods]
impl Watcher {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// `take` returns `item` once `future` has ended.
    fn add(&self, future: &Bound<'_, Future>, item: Py<PyAny>) -> PyResult<()> {
        let hold = Future::hold(future)?;
        let mut watched = self.watched.lock();
        watched.last_tag += 1;
        let tag = watched.last_tag;
        self.completions.add(&hold, tag);
        watched.items.insert(tag, (hold, item));
        Ok(())
    }

    /// The items whose futures have ended since the last call.
    fn take(&self) -> Vec<Py<PyAny>> {
        let mut tags = mem::take(&mut *self.arrived.lock());
        tags.extend(self.completions.take());
        let mut watched = self.watched.lock();
        tags.iter().filter_map(|tag| watched.items.remove(tag)).map(|(_, item)| item).collect()
    }

    /// Ends when `take` may have something, or on `nudge`.
    fn changed(&self) -> Operation {
        let (completions, arrived) = (self.completions.clone(), Arc::clone(&self.arrived));
        Operation::done(async move {
            if arrived.lock().is_empty() {
                let tags = completions.next().await;
                arrived.lock().extend(tags);
            }
            Ok(())
        })
    }

    fn nudge(&self) {
        self.completions.push(NUDGE);
    }

    fn clear(&self) {
        let _items = mem::take(&mut self.watched.lock().items);
        self.nudge();
    }

    fn __len__(&self) -> usize {
        self.watched.lock().items.len()
    }
}
