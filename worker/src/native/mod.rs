//! The executor for Rust functions: threads of the daemon that share one queue.
//!
//! Waking the worker costs more than a small task, so events gather until half of the queue is
//! done or a millisecond has passed.

mod arguments;
mod context;
mod grant;
mod panics;
mod registry;

use std::{
    cell::OnceCell,
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use whimbrel_protocol::{
    Blob, ClusterId, Digest,
    message::{Failure, FailureKind, Runtime},
};

pub use self::context::TaskContext;
pub use self::{
    grant::{current_rank, visible_devices},
    registry::{Registry, TaskError},
};
use crate::command::{self, Keeper};
use crate::executor::{Event, Executor, Host, Job, Output, Reply, SHARED_VALUE_BYTES, Ticket, Value};

const REPORT_EVERY: Duration = Duration::from_millis(1);
const STACK_BYTES: usize = 8 << 20;
const NO_TICKET: u64 = u64::MAX;

thread_local! {
    static SEAT: OnceCell<Arc<Seat>> = const { OnceCell::new() };
}

/// Whether the Rust task that runs on this thread has been cancelled or has passed its time limit.
///
/// Nothing can stop a Rust function from outside, so one that may run for long should look now and
/// then, and return. What it returns after that is dropped. Outside a task this is `false`.
pub fn stop_requested() -> bool {
    SEAT.with(|seat| seat.get().is_some_and(|seat| seat.stop.load(Relaxed) == seat.running.load(Relaxed)))
}

/// One thread. Both numbers are tickets, and are written only while the queue is locked.
struct Seat {
    shared: Arc<Shared>,
    running: AtomicU64,
    stop: AtomicU64,
}

pub(crate) struct Threads {
    shared: Arc<Shared>,
    slots: usize,
    seats: Vec<Arc<Seat>>,
}

struct Shared {
    registry: Registry,
    host: Host,
    keeper: Keeper,
    queue: Mutex<Queue>,
    work: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    events: Vec<Event>,
    idle_threads: usize,
    ticking: bool,
    dead: bool,
}

impl Threads {
    pub(crate) fn launch(registry: Registry, slots: u32, host: Host) -> Self {
        host.report(vec![Event::Ready { versions: Default::default() }]);
        let shared =
            Shared { registry, host, keeper: Keeper::new(), queue: Mutex::default(), work: Condvar::new() };
        Self { shared: Arc::new(shared), slots: slots as usize, seats: Vec::new() }
    }

    fn add_thread(&mut self) -> std::io::Result<()> {
        let seat = Arc::new(Seat {
            shared: self.shared.clone(),
            running: NO_TICKET.into(),
            stop: (NO_TICKET - 1).into(),
        });
        let (shared, own_seat) = (self.shared.clone(), seat.clone());
        let thread = std::thread::Builder::new().name("whimbrel-task".into()).stack_size(STACK_BYTES);
        thread.spawn(move || shared.serve(own_seat))?;
        self.seats.push(seat);
        Ok(())
    }

    fn die(&mut self, cause: String) {
        let mut queue = self.shared.queue.lock();
        if queue.dead {
            return;
        }
        let running = self.seats.iter().map(|seat| {
            let ticket = seat.running.load(Relaxed);
            seat.stop.store(ticket, Relaxed);
            ticket
        });
        let started = running.filter(|ticket| *ticket != NO_TICKET).map(Ticket).collect();
        self.shared.keeper.dismiss();
        queue.events.push(Event::Died { cause, started });
        self.shared.flush(&mut queue);
        queue.dead = true;
        queue.jobs.clear();
        self.shared.work.notify_all();
    }
}

impl Executor for Threads {
    fn send(&mut self, _: ClusterId, jobs: Vec<Job>) {
        let mut queue = self.shared.queue.lock();
        if queue.dead {
            return;
        }
        queue.jobs.extend(jobs);
        let (waiting, idle) = (queue.jobs.len(), queue.idle_threads);
        if !std::mem::replace(&mut queue.ticking, true) {
            tokio::spawn(self.shared.clone().tick());
        }
        drop(queue);
        for _ in 0..waiting.min(idle) {
            self.shared.work.notify_one();
        }
        for _ in 0..waiting.saturating_sub(idle).min(self.slots - self.seats.len()) {
            match self.add_thread() {
                Err(error) if self.seats.is_empty() => {
                    return self.die(format!("could not start a thread: {error}"));
                }
                Err(_) => break,
                Ok(()) => {}
            }
        }
    }

    fn withdraw(&mut self, ticket: Ticket) -> bool {
        let mut queue = self.shared.queue.lock();
        let position = queue.jobs.iter().rposition(|job| job.ticket == ticket);
        position.and_then(|position| queue.jobs.remove(position)).is_some()
    }

    fn interrupt(&mut self, ticket: Ticket) {
        let _queue = self.shared.queue.lock();
        for seat in self.seats.iter().filter(|seat| seat.running.load(Relaxed) == ticket.0) {
            seat.stop.store(ticket.0, Relaxed);
        }
    }

    fn kill(&mut self) {
        self.die("was replaced".into());
    }

    fn forget(&mut self, _: Digest) {}

    fn free(&mut self, _: Ticket) {}

    fn serialise(&mut self, _: Ticket, reply: Reply<Value>) {
        let _ = reply.send(Err(Failure::shared(FailureKind::Refused, "Rust functions leave no residents")));
    }

    fn call(&mut self, _: Blob, reply: Reply<Blob>) {
        let _ = reply.send(Err(Failure::shared(FailureKind::Refused, "Rust functions run only as tasks")));
    }

    fn pid(&self) -> Option<u32> {
        None
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Shared {
    fn flush(&self, queue: &mut Queue) {
        if !queue.events.is_empty() && !queue.dead {
            self.host.report(std::mem::take(&mut queue.events));
        }
    }

    /// Reports what a slow job would hold up. With the queue empty, each job reports its own end.
    async fn tick(self: Arc<Self>) {
        loop {
            tokio::time::sleep(REPORT_EVERY).await;
            let mut queue = self.queue.lock();
            self.flush(&mut queue);
            if queue.jobs.is_empty() {
                queue.ticking = false;
                return;
            }
        }
    }

    fn serve(&self, seat: Arc<Seat>) {
        SEAT.with(|own| drop(own.set(seat.clone())));
        let mut queue = self.queue.lock();
        while !queue.dead {
            let Some(job) = queue.jobs.pop_front() else {
                queue.idle_threads += 1;
                self.work.wait(&mut queue);
                queue.idle_threads -= 1;
                continue;
            };
            let ticket = job.ticket;
            seat.running.store(ticket.0, Relaxed);
            queue.events.push(Event::Started(ticket));
            let end = MutexGuard::unlocked(&mut queue, || self.run(job));
            seat.running.store(NO_TICKET, Relaxed);
            queue.events.pop_if(|event| matches!(event, Event::Started(started) if *started == ticket));
            queue.events.push(end);
            if queue.events.len() >= queue.jobs.len() {
                self.flush(&mut queue);
            }
        }
    }

    fn run(&self, mut job: Job) -> Event {
        grant::set(job.grant.take());
        let (ticket, began) = (job.ticket, Instant::now());
        match self.compute(&job).and_then(|bytes| self.place(bytes)) {
            Ok(value) => Event::Finished { ticket, output: Output::Value(value), duration: began.elapsed() },
            Err(mut failure) => {
                Arc::make_mut(&mut failure).duration_us = Some(began.elapsed().as_micros() as u64);
                Event::Failed { ticket, failure }
            }
        }
    }

    fn compute(&self, job: &Job) -> Result<Vec<u8>, Arc<Failure>> {
        let name = &job.function.name;
        if job.function.runtime == Runtime::Command && !job.actor {
            let unreadable =
                |error| Failure::shared(FailureKind::Raised, format!("{name} cannot be run: {error}"));
            let arguments = arguments::assemble(&job.arguments, &job.inputs).map_err(unreadable)?;
            return command::task::run(&job.function, &arguments);
        }
        let Some(function) = self.registry.get(name) else {
            let offered = match self.registry.names().collect::<Vec<_>>().join(", ") {
                names if names.is_empty() => "it has none, so start a worker that registers it".into(),
                names => format!("it has {names}"),
            };
            let message = format!("this worker has no Rust function named {name:?}; {offered}");
            return Err(Failure::shared(FailureKind::UnknownFunction, message));
        };
        if job.actor {
            return Err(Failure::shared(
                FailureKind::Refused,
                format!("the Rust function {name} cannot be an actor"),
            ));
        }
        let outcome = panics::catch(name, || {
            let arguments = arguments::assemble(&job.arguments, &job.inputs);
            function(
                &arguments.map_err(|error| registry::raised(format!("{name} cannot be called: {error}")))?,
            )
        });
        outcome?
    }

    fn place(&self, mut bytes: Vec<u8>) -> Result<Value, Arc<Failure>> {
        if (bytes.len() as u64) < SHARED_VALUE_BYTES {
            if bytes.len() > 64 {
                bytes.shrink_to_fit();
            }
            return Ok(Value::Bytes(bytes.into()));
        }
        let room = self.host.room_blocking(bytes.len() as u64)?;
        room.fill(&bytes, 0)?;
        Ok(Value::Shared(room))
    }
}
