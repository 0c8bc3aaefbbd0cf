//! The loop of a slot thread, and what a task can ask about itself.
//!
//! The loop keeps the interpreter lock from one job to the next, and lets go of it only to wait.

use std::{
    cell::{Cell, RefCell},
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use pyo3::{
    create_exception,
    exceptions::{PyException, PyRuntimeError, PySystemExit, PyValueError},
    prelude::*,
};
use whimbrel_protocol::{
    Key,
    message::{Failure, FailureKind},
};
use whimbrel_worker::process::{Given, Started};

use super::{
    child_pipes,
    held::Held,
    interrupt::{Target, raise_pending},
    job::{self, Returned},
    link::Link,
};
use crate::{codec, gang};

create_exception!(
    whimbrel._core,
    Reschedule,
    PyException,
    "Raise it in a task to have that run again, on another worker if one may run it."
);

/// What the thread's own task can reach.
struct Current {
    link: Py<Link>,
    target: Arc<Target>,
    job: RefCell<Option<Started<Held>>>,
    seceded: Cell<bool>,
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<Current>>> = const { RefCell::new(None) };
}

struct Slot<'a, 'py> {
    py: Python<'py>,
    link: &'a Link,
    current: Rc<Current>,
    coroutine: Bound<'py, PyAny>,
    run_coroutine: Bound<'py, PyAny>,
}

/// Runs jobs until the link ends.
pub(super) fn run<'py>(link: &Bound<'py, Link>, run_coroutine: Bound<'py, PyAny>) -> PyResult<()> {
    let py = link.py();
    let coroutine = py.import("types")?.getattr("CoroutineType")?;
    let target = Arc::new(Target::here(py)?);
    link.get().targets.lock().push(target.clone());
    let current =
        Rc::new(Current { link: link.clone().unbind(), target, job: None.into(), seceded: false.into() });
    CURRENT.set(Some(current.clone()));

    let link = link.get();
    let slot = Slot { py, link, current, coroutine, run_coroutine };
    loop {
        link.bin.empty(py);
        match link.endpoint.take() {
            Some((job, inputs)) => slot.run(job, inputs),
            None if py.detach(|| link.endpoint.wait()) => {}
            None => break,
        }
    }
    CURRENT.take();
    Ok(())
}

impl<'py> Slot<'_, 'py> {
    fn run(&self, job: Started<Held>, inputs: impl IntoIterator<Item = Given<Held>>) {
        let (py, link, current, ticket) = (self.py, self.link, &*self.current, job.ticket);
        // The interpreter lock has been held since the claim, so no interrupt can have missed the job.
        current.target.arm(py, ticket, &job.definition.function.name);
        current.job.replace(Some(job));
        let (mut start, mut arguments) = (None, String::new());
        let returned = catch_unwind(AssertUnwindSafe(|| self.attempt(inputs, &mut start, &mut arguments)))
            .unwrap_or_else(|_| Err(PyRuntimeError::new_err("Whimbrel's extension panicked in this task")));
        current.target.disarm(py);
        current.job.take();

        let (outcome, value) = match returned {
            Ok(mut returned) => (returned.product(link), Some(returned.value)),
            Err(error) if error.is_instance_of::<Reschedule>(py) => {
                (Err(Failure::shared(FailureKind::Rescheduled, "the task asked to be rescheduled")), None)
            }
            Err(error) if link.endpoint.identity.rank.is_some() && gang::rank::is_echo(py, &error) => (
                Err(Arc::new(Failure { kind: FailureKind::Echo, ..codec::encode_exception(py, &error) })),
                None,
            ),
            Err(error) => (Err(Arc::new(codec::encode_exception(py, &error))), None),
        };
        super::linux::flush_c_output(py);
        if child_pipes::are_open() || !link.endpoint.is_output_settled() {
            py.detach(|| {
                child_pipes::close();
                link.endpoint.settle_output();
            });
        }
        let seceded = current.seceded.take();
        if seceded {
            link.spare_threads.fetch_add(1, Relaxed);
        }
        let duration = start.map(|start| start.elapsed()).unwrap_or_default();
        let duration_us = Some(duration.as_micros() as u64);
        let outcome = outcome
            .map_err(|failure| Failure { arguments, duration_us, ..Arc::unwrap_or_clone(failure) }.into());
        link.endpoint.end(ticket, seceded, outcome, duration);
        // Freeing a large value takes a while, for which nobody should wait.
        drop(value);
    }

    fn attempt(
        &self,
        inputs: impl IntoIterator<Item = Given<Held>>,
        start: &mut Option<Instant>,
        shown: &mut String,
    ) -> PyResult<Returned<'py>> {
        let job = self.current.job.borrow();
        let job = job.as_ref().expect("the job was just put there");
        let value = job::call(self.py, self.link, job, inputs, start, shown);
        if !self.link.origin.is_here() {
            self.end_forked_child(value.err());
        }
        let mut value = value?;
        if value.is_exact_instance(&self.coroutine) {
            value = self.run_coroutine.call1((value,))?;
        }
        if self.link.endpoint.identity.rank.is_some() {
            return Returned::as_bytes(value);
        }
        if job.actor {
            let house = self.py.import("whimbrel._executor.actors")?.getattr("house")?;
            value = house.call1((value, job.cluster().to_string()))?;
        }
        Returned::encode(value, job.actor)
    }

    /// A child that a task forked has come back from that task. It ends as a script would.
    fn end_forked_child(&self, error: Option<PyErr>) -> ! {
        let code = error.map_or(0, |error| {
            if !error.is_instance_of::<PySystemExit>(self.py) {
                error.display(self.py);
                return 1;
            }
            let code = error.value(self.py).getattr("code").and_then(|code| code.extract::<Option<i32>>());
            code.map_or(1, Option::unwrap_or_default)
        });
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(code) }
    }
}

/// `None` outside a task, and in a child that one forked.
fn current() -> Option<Rc<Current>> {
    let current = CURRENT.try_with(|current| current.borrow().clone()).ok()??;
    (current.link.get().origin.is_here() && current.target.ticket().is_some()).then_some(current)
}

pub(super) fn current_target() -> Option<Arc<Target>> {
    current().map(|current| current.target.clone())
}

pub(super) fn current_link(py: Python<'_>) -> Option<Py<Link>> {
    current().map(|current| current.link.clone_ref(py))
}

fn current_job() -> PyResult<(Rc<Current>, u64)> {
    let job = current().and_then(|current| current.target.ticket().map(|ticket| (current, ticket)));
    job.ok_or_else(no_task)
}

fn no_task() -> PyErr {
    PyValueError::new_err("this thread is not running a task")
}

/// The key of this thread's task as text, and whether that is the `repr` of a number or tuple.
#[pyfunction]
pub(super) fn current_task_key() -> PyResult<(String, bool)> {
    let key = current().and_then(|current| current.job.borrow().as_ref().map(Started::key));
    key.map(|key| (key.to_string(), matches!(key, Key::Literal(_)))).ok_or_else(no_task)
}

/// Whether this thread runs a task that has not seceded.
#[pyfunction]
pub(super) fn holds_slot() -> bool {
    current().is_some_and(|current| !current.seceded.get())
}

/// Gives up the slot of this thread's task, calling `add_thread` if no thread is spare to fill it.
#[pyfunction]
pub(super) fn secede(add_thread: &Bound<'_, PyAny>) -> PyResult<()> {
    let (current, ticket) = current_job()?;
    if current.seceded.get() {
        return Ok(());
    }
    let link = current.link.get();
    if link.spare_threads.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(1)).is_err() {
        add_thread.call0()?;
    }
    current.seceded.set(true);
    link.endpoint.secede(ticket);
    Ok(())
}

/// Waits for a slot, if this thread's task has given up its own.
#[pyfunction]
pub(super) fn rejoin(py: Python<'_>) -> PyResult<()> {
    let (current, ticket) = current_job()?;
    let (link, target) = (current.link.get(), &*current.target);
    let before = target.interrupts();
    if current.seceded.get() && py.detach(|| link.endpoint.rejoin(ticket, || target.interrupts() != before)) {
        current.seceded.set(false);
        link.spare_threads.fetch_add(1, Relaxed);
    }
    if target.interrupts() == before { Ok(()) } else { raise_pending(py) }
}
