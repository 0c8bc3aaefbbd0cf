//! Python objects in the keeping of the link.
//!
//! The link drops them under its locks, where a destructor that let go of the interpreter lock would
//! deadlock. So dropping one only puts it in a bin, which a thread with no lock empties.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use pyo3::prelude::*;

#[derive(Default)]
pub(super) struct Bin {
    objects: Mutex<Vec<Py<PyAny>>>,
    filled: AtomicBool,
}

impl Bin {
    pub(super) fn hold(self: &Arc<Self>, object: Bound<'_, PyAny>) -> Held {
        Held { object: Some(object.unbind()), bin: self.clone(), actor: false }
    }

    pub(super) fn empty(&self, py: Python<'_>) {
        if self.filled.load(Relaxed) {
            self.filled.store(false, Relaxed);
            let objects = std::mem::take(&mut *self.objects.lock());
            objects.into_iter().for_each(|object| object.drop_ref(py));
        }
    }
}

pub(super) struct Held {
    /// `None` only while it is dropped.
    object: Option<Py<PyAny>>,
    bin: Arc<Bin>,
    /// The object houses an actor.
    actor: bool,
}

impl Held {
    pub(super) fn actor(mut self, actor: bool) -> Self {
        self.actor = actor;
        self
    }

    /// The object, or for an actor, a handle to it.
    pub(super) fn as_others_see_it<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if self.actor { self.get(py).call_method0("handle") } else { Ok(self.get(py)) }
    }

    pub(super) fn get<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        self.object.as_ref().map_or_else(|| py.None(), |object| object.clone_ref(py)).into_bound(py)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut objects = self.bin.objects.lock();
        objects.extend(self.object.take());
        self.bin.filled.store(true, Relaxed);
    }
}
