//! Which secret a client proves. Inside a task it is the worker's own, however the worker got it.

use parking_lot::Mutex;
use pyo3::{exceptions::PyConnectionError, prelude::*};
use whimbrel_protocol::{Address, Secret};

use crate::credentials::Credentials;

const MAX_KNOWN: usize = 16;

/// The schedulers of this process's executors, newest first. It is locked only with the interpreter
/// lock held, so a fork never copies it locked.
static KNOWN: Mutex<Vec<(Address, Secret)>> = Mutex::new(Vec::new());

pub(crate) fn remember(_: Python<'_>, scheduler: &Address, secret: &Secret) {
    let mut known = KNOWN.lock();
    known.retain(|(address, _)| address != scheduler);
    known.truncate(MAX_KNOWN - 1);
    known.insert(0, (scheduler.clone(), secret.clone()));
}

pub(super) fn known(_: Python<'_>, scheduler: &Address) -> Option<Secret> {
    KNOWN.lock().iter().find(|(address, _)| address == scheduler).map(|(_, secret)| secret.clone())
}

/// With no `credentials`, a known secret keeps its own.
pub(super) fn find(
    py: Python<'_>,
    scheduler: Option<&Address>,
    credentials: Option<&Credentials>,
) -> PyResult<Secret> {
    let secret = scheduler.and_then(|scheduler| known(py, scheduler)).map_or_else(Secret::load, Ok);
    let secret = secret.map_err(|error| PyConnectionError::new_err(error.to_string()))?;
    Ok(credentials.into_iter().fold(secret, |secret, credentials| credentials.add_to(secret)))
}
