//! The typed name that a Rust worker and its clients share.

use std::{fmt, marker::PhantomData};

/// Names a Rust function that takes the tuple `A` and returns `R`.
///
/// ```
/// # use whimbrel_protocol::Task;
/// const ADD: Task<(i64, i64), i64> = Task::new("add");
/// assert_eq!(ADD.name(), "add");
/// ```
pub struct Task<A, R> {
    name: &'static str,
    signature: PhantomData<fn(A) -> R>,
}

impl<A, R> Task<A, R> {
    pub const fn new(name: &'static str) -> Self {
        Self { name, signature: PhantomData }
    }

    pub const fn name(&self) -> &'static str {
        self.name
    }
}

impl<A, R> Clone for Task<A, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R> Copy for Task<A, R> {}

impl<A, R> fmt::Debug for Task<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.name).finish()
    }
}
