//! The Rust functions and services that a worker offers, by name.

use std::{collections::BTreeMap, fmt, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use serde::{Serialize, de::DeserializeOwned};
use whimbrel_protocol::{
    Error, Link, Task, WorkerId,
    message::{Failure, FailureKind, PeerFailed},
    value::MESSAGE_PACK,
};

/// Any error can end a task. Its message reaches the caller, followed by those of its sources.
pub type TaskError = Box<dyn std::error::Error + Send + Sync>;

/// Takes a MessagePack array, and returns a tagged value.
pub(super) type Erased = dyn Fn(&[u8]) -> Result<Vec<u8>, Arc<Failure>> + Send + Sync;

type Service = dyn Fn(WorkerId, Link) -> BoxFuture<'static, Result<(), Error>> + Send + Sync;

/// Rust functions that a worker can run.
///
/// ```
/// use whimbrel_worker::{Registry, Task};
///
/// const PARSE: Task<(String,), i64> = Task::new("parse");
/// let registry = Registry::new().register(PARSE, |(text,)| Ok(text.parse()?));
/// assert_eq!(registry.names().collect::<Vec<_>>(), ["parse"]);
/// ```
#[derive(Clone, Default)]
pub struct Registry {
    functions: BTreeMap<&'static str, Arc<Erased>>,
    services: BTreeMap<&'static str, Arc<Service>>,
}

impl Registry {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a function, in place of any earlier one of that name. It runs on a thread of its own,
    /// so it may block.
    #[must_use]
    pub fn register<A, R, F>(mut self, task: Task<A, R>, function: F) -> Self
    where
        A: DeserializeOwned,
        R: Serialize,
        F: Fn(A) -> Result<R, TaskError> + Send + Sync + 'static,
    {
        let name = task.name();
        let erased = move |arguments: &[u8]| {
            let arguments = decode(arguments).map_err(|error| {
                raised(format!("the arguments of {name} are not {}: {error}", std::any::type_name::<A>()))
            })?;
            let result = function(arguments).map_err(|error| failure_of(&*error))?;
            let mut value = Vec::with_capacity(24);
            value.push(MESSAGE_PACK);
            rmp_serde::encode::write_named(&mut value, &result)
                .map_err(|error| raised(format!("the result of {name} will not serialise: {error}")))?;
            Ok(value)
        };
        self.functions.insert(name, Arc::new(erased));
        self
    }

    /// Adds a service on the worker's own port. It takes no slot, and is given each authenticated link
    /// that asks for it by name. Its futures must not block, and are dropped when the worker ends.
    #[doc(hidden)]
    #[must_use]
    pub fn service<F, S>(mut self, name: &'static str, serve: F) -> Self
    where
        F: Fn(WorkerId, Link) -> S + Send + Sync + 'static,
        S: Future<Output = Result<(), Error>> + Send + 'static,
    {
        self.services.insert(name, Arc::new(move |worker, link| serve(worker, link).boxed()));
        self
    }

    pub(crate) fn find_service(&self, name: &str) -> Option<&Service> {
        self.services.get(name).map(|service| &**service)
    }

    /// In alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.functions.keys().copied()
    }

    pub(crate) fn extend(&mut self, other: Self) {
        self.functions.extend(other.functions);
        self.services.extend(other.services);
    }

    pub(super) fn get(&self, name: &str) -> Option<&Erased> {
        self.functions.get(name).map(|function| &**function)
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.names()).finish()
    }
}

fn decode<A: DeserializeOwned>(arguments: &[u8]) -> Result<A, rmp_serde::decode::Error> {
    const EMPTY_ARRAY: &[u8] = &[0x90];
    const NIL: &[u8] = &[0xc0];
    // Serde writes `()` as nil, where Python sends no arguments.
    rmp_serde::from_slice(arguments).or_else(|error| {
        if arguments == EMPTY_ARRAY { rmp_serde::from_slice(NIL).or(Err(error)) } else { Err(error) }
    })
}

pub(super) fn raised(message: String) -> Arc<Failure> {
    Failure::shared(FailureKind::Raised, message)
}

fn failure_of(error: &(dyn std::error::Error + 'static)) -> Arc<Failure> {
    let chain = || std::iter::successors(Some(error), |error| error.source());
    let is_echo = super::current_rank().is_some() && chain().any(|error| error.is::<PeerFailed>());
    let message = chain().map(ToString::to_string).collect::<Vec<_>>().join(": ");
    Failure::shared(if is_echo { FailureKind::Echo } else { FailureKind::Raised }, message)
}
