//! The daemon's end of the link: the [`Executor`] that the worker holds.
//!
//! Its methods write straight to the sockets, and leave to the driver only what does not fit.

mod driver;
mod ledger;
mod life;
mod pipes;

use std::{io, os::unix::net::UnixStream, sync::Arc};

use parking_lot::Mutex;
use tokio::{io::Interest, sync::Notify};
use whimbrel_protocol::{Blob, ClusterId, Digest};

use self::ledger::{Ledger, Request};
pub(super) use self::life::Life;
use super::{
    linux,
    region::Region,
    socket::{Outbox, Watched, watch},
    wire::{Control, Hello, Identity, RELEASE},
};
use crate::executor::{Event, Executor, Host, Job, Reply, Setup, Ticket, Value};

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    wake: Notify,
}

#[derive(Default)]
struct State {
    /// `None` once the executor has died.
    ledger: Option<Ledger>,
    ending: Option<Ending>,
    /// The driver reads the ring only when it is woken.
    asleep: bool,
    /// Jobs or reports have passed since the driver's last tick.
    active: bool,
}

impl State {
    /// Has the driver tick, so that the start of a job need not ring. Says whether it must be woken.
    fn stir(&mut self) -> bool {
        self.active = true;
        if let (true, Some(ledger)) = (self.asleep, &self.ledger) {
            ledger.region.set_asleep(false);
        }
        std::mem::take(&mut self.asleep)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Soon,
    Now,
}

impl Shared {
    /// Changes the ledger of an executor that lives, and sends what that queued.
    fn with_ledger<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> Option<T> {
        let mut state = self.state.lock();
        let ledger = state.ledger.as_mut()?;
        let was_empty = [ledger.work.is_empty(), ledger.control.is_empty()];
        let changed = change(ledger);
        // The driver is already waiting for room in a socket that was full.
        for (outbox, _) in [&mut ledger.work, &mut ledger.control].into_iter().zip(was_empty).filter(|o| o.1)
        {
            outbox.flush();
            if !outbox.is_empty() {
                self.wake.notify_one();
            }
        }
        Some(changed)
    }

    fn order(&self, order: Control) {
        self.with_ledger(|ledger| ledger.control.push(&order));
    }
}

struct Handle {
    shared: Arc<Shared>,
    host: Host,
    pid: Option<u32>,
}

/// Opens a link, and has `start` put an executor on the other end of its control socket.
pub(super) fn launch(
    setup: &Setup,
    host: Host,
    start: impl FnOnce(UnixStream) -> io::Result<Life>,
) -> Box<dyn Executor> {
    let shared = Arc::new(Shared::default());
    let pid = match open(setup).and_then(|(ledger, sources, control)| Ok((ledger, sources, start(control)?)))
    {
        Ok((ledger, (bell, pipes), life)) => {
            shared.state.lock().ledger = Some(ledger);
            let pid = life.pid();
            tokio::spawn(driver::drive(shared.clone(), host.clone(), bell, pipes, life));
            pid
        }
        Err(error) => {
            host.report(vec![Event::Died {
                cause: format!("could not start: {error}"),
                started: Vec::new(),
            }]);
            None
        }
    };
    Box::new(Handle { shared, host, pid })
}

fn open(setup: &Setup) -> io::Result<(Ledger, (Watched, pipes::Pipes), UnixStream)> {
    let ((control, their_control), (work, their_work)) = (UnixStream::pair()?, UnixStream::pair()?);
    let ((region, region_file), bell) = (Region::create()?, linux::bell()?);
    let (pipes, their_pipes) = pipes::Pipes::open()?;
    let mut control = Outbox::new(control);
    control.push(&Hello { release: RELEASE.into() });
    for descriptor in [region_file, bell.try_clone()?, their_work.into()]
        .into_iter()
        .chain(their_pipes)
        .chain(linux::own_pidfd())
    {
        control.attach(Arc::new(descriptor));
    }
    control.push(&Identity::from(setup));
    control.flush();
    let bell = watch(bell, Interest::READABLE)?;
    Ok((Ledger::new(region, Outbox::new(work), control), (bell, pipes), their_control))
}

impl Executor for Handle {
    fn send(&mut self, cluster: ClusterId, jobs: Vec<Job>) {
        let was_asleep = self.shared.state.lock().stir();
        let excess = self.shared.with_ledger(|ledger| ledger.send(cluster, jobs));
        if was_asleep {
            self.shared.wake.notify_one();
        }
        if let Some(excess) = excess.filter(|excess| !excess.is_empty()) {
            self.host.report(excess.into_iter().map(Event::Bounced).collect());
        }
    }

    fn withdraw(&mut self, ticket: Ticket) -> bool {
        self.shared.with_ledger(|ledger| ledger.withdraw(ticket.0)).unwrap_or(false)
    }

    fn interrupt(&mut self, ticket: Ticket) {
        self.shared.order(Control::Interrupt(ticket.0));
    }

    fn kill(&mut self) {
        self.shared.state.lock().ending = Some(Ending::Now);
        self.shared.wake.notify_one();
    }

    fn close(&mut self) {
        if self.pid.is_none() {
            return self.kill();
        }
        self.shared.order(Control::Close);
        self.shared.state.lock().ending.get_or_insert(Ending::Soon);
        self.shared.wake.notify_one();
    }

    fn forget(&mut self, function: Digest) {
        self.shared.with_ledger(|ledger| ledger.forget(function));
    }

    fn free(&mut self, resident: Ticket) {
        self.shared.order(Control::Free(resident.0));
    }

    fn serialise(&mut self, resident: Ticket, reply: Reply<Value>) {
        self.shared.with_ledger(|ledger| {
            let request = ledger.request(Request::Serialise(reply));
            ledger.control.push(&Control::Serialise { request, resident: resident.0 });
        });
    }

    fn call(&mut self, payload: Blob, reply: Reply<Blob>) {
        self.shared.with_ledger(|ledger| {
            let request = ledger.request(Request::Call(reply));
            ledger.control.push(&Control::Call { request, payload });
        });
    }

    fn stacks(&mut self, reply: Reply<Blob>) {
        self.shared.with_ledger(|ledger| {
            let request = ledger.request(Request::Call(reply));
            ledger.control.push(&Control::Stacks(request));
        });
    }

    fn pid(&self) -> Option<u32> {
        self.pid
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.kill();
    }
}
