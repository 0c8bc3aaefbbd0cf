//! Tasks that must outlive a pickled argument, such as the actor behind a handle in it.

use std::cell::RefCell;

use pyo3::prelude::*;

use crate::client::Future;

thread_local! {
    static CARRIED: RefCell<Option<Vec<Py<Future>>>> = const { RefCell::new(None) };
}

/// Runs `pickle`, and returns with its result what the pickled objects gave to [`carry`].
pub(super) fn during<T>(pickle: impl FnOnce() -> T) -> (T, Vec<Py<Future>>) {
    let outer = CARRIED.replace(Some(Vec::new()));
    let pickled = pickle();
    (pickled, CARRIED.replace(outer).unwrap_or_default())
}

/// Makes the future an input of the task whose argument this thread is pickling, if there is one.
#[pyfunction]
pub(super) fn carry(future: Py<Future>) {
    let _unwanted = CARRIED.with_borrow_mut(|carried| match carried {
        Some(carried) => {
            carried.push(future);
            None
        }
        None => Some(future),
    });
}
