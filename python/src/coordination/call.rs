//! One call to the scheduler, seen through to its end whatever becomes of its caller.
//!
//! A caller that has made use of the answer accepts it. For one that has not, because of a timeout,
//! Ctrl-C, a cancelled coroutine or a value that will not load, what the call took is given back.

use std::{
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyTuple};
use tokio::time::{sleep, timeout};
use whimbrel_client::{Error, raw::Core};
use whimbrel_protocol::message::{Answer, Ask, Coordinate, RENEW_EVERY, Reply, Request, Ticket};

use super::convert;
use crate::{
    client::{Connection, Operation, errors},
    runtime::{self, Origin},
};

/// How long past its timeout a call that can be undone waits for the scheduler's word.
const OVERTIME: Duration = Duration::from_secs(5);
/// How long a lease outlasts the object that could have released it.
const ORPHAN_GRACE: Duration = Duration::from_secs(30);

struct Line {
    core: Core,
    next_ticket: AtomicU64,
    renewing: Once,
    origin: Origin,
}

impl Line {
    /// Sends it at once, and again on each link until it is answered.
    fn post(&self, message: Coordinate) {
        if self.core.ended().is_none() {
            runtime::handle().spawn(self.core.request(Request::Coordinate(message)));
        }
    }

    fn call(self: &Arc<Self>, ask: Ask) -> Call {
        let ticket = Ticket(self.next_ticket.fetch_add(1, Relaxed));
        let (leases, puts) = (matches!(ask, Ask::Acquire { .. }), matches!(ask, Ask::Put { .. }));
        if leases && self.origin.is_here() {
            self.renewing.call_once(|| self.keep_renewing());
        }
        let reply = self.core.request(Request::Coordinate(Coordinate::Call(ticket, ask))).boxed().shared();
        let (ended, holds_lease) = Default::default();
        Call { line: self.clone(), ticket, reply: Some(reply), leases, puts, ended, holds_lease }
    }

    /// It needs no interpreter lock, so code that holds that does not lose its leases.
    fn keep_renewing(self: &Arc<Self>) {
        let line = Arc::downgrade(self);
        runtime::handle().spawn(async move {
            let renew =
                || line.upgrade().map(|line| line.core.request(Request::Coordinate(Coordinate::Renew)));
            loop {
                sleep(RENEW_EVERY).await;
                let Some(renewal) = renew() else { return };
                if renewal.await.is_err() {
                    return;
                }
            }
        });
    }

    fn settle(&self, ticket: Ticket, reply: &Result<Reply, Error>) {
        if let Ok(Reply::Answer { receipt: true, .. }) = reply {
            self.post(Coordinate::Settle(ticket));
        }
    }
}

/// Makes the calls of one client, which must have only one of these.
#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct Coordinator(Arc<Line>);

#[pymethods]
impl Coordinator {
    #[new]
    fn new(connection: &Connection) -> Self {
        let (core, origin) = (connection.raw().clone(), Origin::here());
        Self(Arc::new(Line { core, next_ticket: AtomicU64::new(0), renewing: Once::new(), origin }))
    }

    /// Sends the call at once.
    #[pyo3(signature = (verb, *args))]
    fn call(&self, verb: &str, args: &Bound<'_, PyTuple>) -> PyResult<Call> {
        let ask = convert::ask(verb, args)?;
        ask.check_size().map_err(PyValueError::new_err)?;
        Ok(self.0.call(ask))
    }
}

/// Dropping it abandons it. Once accepted, that of an acquire stands for the lease.
#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct Call {
    line: Arc<Line>,
    ticket: Ticket,
    /// Present until it is dropped.
    reply: Option<Pending>,
    leases: bool,
    puts: bool,
    ended: AtomicBool,
    holds_lease: AtomicBool,
}

type Pending = Shared<BoxFuture<'static, Result<Reply, Error>>>;

impl Call {
    fn reply(&self) -> Pending {
        self.reply.clone().expect("only a dropped call has none")
    }
}

#[pymethods]
impl Call {
    /// The answer, or `None` if the call was still waiting after `seconds` and has had no effect.
    #[pyo3(signature = (seconds=None))]
    fn answer(&self, seconds: Option<f64>) -> Operation {
        let limit = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let (line, ticket, puts, reply) = (self.line.clone(), self.ticket, self.puts, self.reply());
        let answer = async move {
            let Some(limit) = limit else { return Some(reply.await) };
            if !limit.is_zero()
                && let Ok(reply) = timeout(limit, reply.clone()).await
            {
                return Some(reply);
            }
            line.post(Coordinate::Withdraw { ticket, undo: false });
            // A put cannot be undone, so only the scheduler can say whether it happened.
            if puts { Some(reply.await) } else { timeout(OVERTIME, reply).await.ok() }
        };
        Operation::new(answer, |py, reply| {
            match reply.transpose().map_err(|error| errors::raise(py, error))? {
                Some(Reply::Answer { answer, .. }) => convert::answer(py, answer),
                _ => Ok(py.None()),
            }
        })
    }

    /// Makes final the answer that has arrived.
    fn accept(&self, py: Python<'_>) -> PyResult<()> {
        let reply = self.reply();
        let Some(arrived) = reply.now_or_never() else { return Ok(()) };
        // The goodbye gives back the items that were not settled before it.
        if let (Ok(Reply::Answer { answer: Answer::Entries(_), receipt: true }), Some(failure)) =
            (&arrived, self.line.core.ended())
        {
            return Err(errors::closed(py, &failure.message));
        }
        if !self.ended.swap(true, Relaxed) {
            self.holds_lease.store(self.leases, Relaxed);
            self.line.settle(self.ticket, &arrived);
        }
        Ok(())
    }

    /// Unless it was accepted, ends its wait and gives back what it took. A call that never waits
    /// takes effect all the same.
    fn abandon(&self) {
        if !self.line.origin.is_here() || self.ended.swap(true, Relaxed) {
            return;
        }
        let (line, ticket, reply) = (self.line.clone(), self.ticket, self.reply());
        line.post(Coordinate::Withdraw { ticket, undo: true });
        runtime::handle().spawn(async move { line.settle(ticket, &reply.await) });
    }

    /// Ends the lease that this call won. The answer is 1 if it was still held.
    fn release(&self) -> Self {
        self.holds_lease.store(false, Relaxed);
        self.line.call(Ask::Release(self.ticket))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self.line.origin.is_here() {
            // Its locks may have been taken at the moment of the fork.
            return std::mem::forget(self.reply.take());
        }
        self.abandon();
        if *self.holds_lease.get_mut() {
            let (line, ticket) = (Arc::downgrade(&self.line), self.ticket);
            runtime::handle().spawn(async move {
                sleep(ORPHAN_GRACE).await;
                line.upgrade().inspect(|line| line.post(Coordinate::Withdraw { ticket, undo: true }));
            });
        }
    }
}
