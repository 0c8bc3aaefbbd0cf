//! A task's panic becomes its failure, and is not printed as well.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    cell::{Cell, RefCell},
    panic::{self, AssertUnwindSafe},
    sync::Once,
};

use whimbrel_protocol::message::{Failure, FailureKind};

thread_local! {
    static IN_TASK: Cell<bool> = const { Cell::new(false) };
    /// Where the last panic in a task on this thread happened.
    static PLACE: RefCell<String> = const { RefCell::new(String::new()) };
}

pub(super) fn catch<T>(name: &str, task: impl FnOnce() -> T) -> Result<T, Box<Failure>> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            // Nothing is caught where a panic aborts, so there it must be printed.
            if !IN_TASK.get() || cfg!(panic = "abort") {
                return earlier(info);
            }
            let location = info.location().map(|location| format!("panicked at {location}\n"));
            let stack =
                Some(Backtrace::capture()).filter(|stack| stack.status() == BacktraceStatus::Captured);
            PLACE.set(location.into_iter().chain(stack.map(|stack| stack.to_string())).collect());
        }));
    });
    IN_TASK.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(task));
    IN_TASK.set(false);
    outcome.map_err(|payload| {
        let text =
            payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let message = format!("{name} panicked: {}", text.unwrap_or("with a value that is not text"));
        Box::new(Failure { traceback: PLACE.take(), ..Failure::new(FailureKind::Raised, message) })
    })
}
