//! The executor's end of the link, for a runtime to drive from its threads.
//!
//! A slot thread calls [`Endpoint::take`] until that gives nothing, then [`Endpoint::wait`]. The first
//! thread to wait reads the work socket itself, so a job reaches the thread that runs it in one wake-up.

mod capture;
mod control;
mod intake;
mod outputs;
mod queue;
mod reporter;
mod tripwire;

use std::{
    collections::BTreeMap,
    io,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, poll};
use whimbrel_protocol::{
    Blob, Segment,
    message::{Failure, FailureKind},
};

use self::{
    control::Listener,
    intake::Intake,
    queue::{Inputs, Next, Queue},
    reporter::Reporter,
};
pub use self::{
    control::Order,
    queue::{Definition, Given, Started},
};
use super::{
    linux,
    region::Region,
    socket::Inbox,
    wire::{Hello, Identity, Made, RELEASE, Report},
};

/// A value as bytes.
pub enum Written {
    Bytes(Blob),
    /// As [`Endpoint::share`] returned it.
    Room(u64),
}

impl From<Written> for Made {
    fn from(written: Written) -> Self {
        match written {
            Written::Bytes(bytes) => Self::Bytes(bytes),
            Written::Room(room) => Self::Room(room),
        }
    }
}

/// What a job made.
pub enum Product<T> {
    Written(Written),
    Resident { object: T, size_bytes: u64 },
}

struct Slots<T> {
    queue: Queue<T>,
    free: u32,
    /// Jobs that have seceded and want a slot again. They go before the queue.
    rejoining: u32,
    /// Whether a thread waits on the work socket.
    reading: bool,
    closing: bool,
}

impl<T> Slots<T> {
    fn has_room(&self) -> bool {
        self.free > self.rejoining && !self.closing
    }
}

type StackHandler = Box<dyn Fn(u64) + Send>;
type Grant = Result<Segment, Arc<Failure>>;

/// `T` is an object of the runtime: a loaded function or a resident. It is dropped on any thread and
/// under locks, so dropping it must neither block nor run user code.
pub struct Endpoint<T> {
    pub identity: Identity,
    owns_process: bool,
    capture: Option<capture::Capture>,
    stack_handler: Mutex<Option<StackHandler>>,
    reporter: Reporter,
    work: OwnedFd,
    intake: Mutex<Intake<T>>,
    slots: Mutex<Slots<T>>,
    idle: Condvar,
    vacancy: Condvar,
    /// Calls the reading thread away from the socket.
    nudge: OwnedFd,
    grants: Mutex<FxHashMap<u64, SyncSender<Grant>>>,
    last_room: AtomicU64,
}

impl<T: Send + Sync + 'static> Endpoint<T> {
    /// Joins the daemon on the other end of `control`. The orders end when the link does.
    ///
    /// With `owns_process`, the end of the link or the daemon also ends this process and all below it.
    pub fn connect(control: OwnedFd, owns_process: bool) -> io::Result<(Arc<Self>, Receiver<Order<T>>)> {
        if owns_process {
            linux::become_executor();
        }
        let mut listener = Listener { socket: control, inbox: Inbox::new(), daemon: None, owns_process };
        let Hello { release } = listener.next()?;
        if release != RELEASE {
            return Err(io::Error::other(format!(
                "this interpreter has whimbrel {RELEASE}, and its worker is whimbrel {release}\n\
                 hint: install the same release for both"
            )));
        }
        let identity: Identity = listener.next()?;
        let region = Region::map(&listener.inbox.descriptor()?)?;
        let (bell, work) = (listener.inbox.descriptor()?, listener.inbox.descriptor()?);
        let mut pipe = || listener.inbox.descriptor();
        let pipes = [pipe()?, pipe()?, pipe()?, pipe()?];
        let capture = owns_process.then(|| capture::Capture::begin(pipes)).transpose()?;
        listener.daemon = listener.inbox.descriptor().ok();

        let slots =
            Slots { queue: Queue::new(), free: identity.slots, rejoining: 0, reading: false, closing: false };
        let endpoint = Arc::new(Self {
            identity,
            owns_process,
            capture,
            stack_handler: Mutex::default(),
            reporter: Reporter::new(region, bell),
            work,
            intake: Mutex::new(Intake::new()),
            slots: Mutex::new(slots),
            idle: Condvar::new(),
            vacancy: Condvar::new(),
            nudge: linux::bell()?,
            grants: Mutex::default(),
            last_room: AtomicU64::new(0),
        });
        let (orders, receiver) = mpsc::channel();
        let served = endpoint.clone();
        thread::Builder::new().name("whimbrel-link".into()).spawn(move || {
            let error = listener.serve(&served, &orders);
            served.lose_link(&error);
        })?;
        Ok((endpoint, receiver))
    }
}

impl<T> Endpoint<T> {
    fn lose_link(&self, error: &io::Error) {
        let expected = error.kind() == io::ErrorKind::UnexpectedEof;
        if !expected {
            let line = format!("error: an executor's link to its worker broke: {error}\n");
            let _ = io::Write::write_all(&mut io::stderr(), line.as_bytes());
        }
        // First, so that a task whose child is killed here reports nothing.
        self.reporter.closed.store(true, Relaxed);
        if self.owns_process {
            linux::end_process_tree(i32::from(!expected));
        }
        self.stack_handler.lock().take();
        self.grants.lock().clear();
        let mut slots = self.slots.lock();
        (slots.closing, slots.queue) = (true, Queue::new());
        self.idle.notify_all();
        self.vacancy.notify_all();
        linux::ring(&self.nudge);
    }

    /// Comes before the first job is taken.
    pub fn ready(&self, versions: BTreeMap<String, String>) {
        self.reporter.report(&Report::Ready(versions));
    }

    /// Starts a job in a free slot, if there are both. It does not wait.
    pub fn take(&self) -> Option<(Started<T>, Inputs<Given<T>>)> {
        let mut slots = self.slots.lock();
        while slots.has_room() {
            match slots.queue.next(&self.reporter.region)? {
                Next::Bounce(ticket) => self.reporter.report(&Report::Bounced(ticket)),
                Next::Run(job, inputs) => {
                    slots.free -= 1;
                    self.rouse(&slots);
                    drop(slots);
                    self.reporter.report(&Report::Started(job.ticket));
                    return Some((job, inputs));
                }
            }
        }
        None
    }

    /// Wakes a thread for a free slot, if there is a job for it or nobody reads the socket.
    fn rouse(&self, slots: &Slots<T>) {
        if !slots.has_room() || (slots.reading && slots.queue.ready.is_empty()) {
            return;
        }
        let woke_one = self.idle.notify_one();
        if !woke_one && slots.reading {
            linux::ring(&self.nudge);
        }
    }

    /// Waits until there may be a job to take. `false` means that there never will be.
    pub fn wait(&self) -> bool {
        let mut slots = self.slots.lock();
        if slots.closing {
            return false;
        }
        if !slots.has_room() || (slots.reading && slots.queue.ready.is_empty()) {
            self.reporter.ring();
            self.idle.wait(&mut slots);
        } else if slots.queue.ready.is_empty() {
            slots.reading = true;
            let mut intake = self.intake.lock();
            let read = MutexGuard::unlocked(&mut slots, || self.read(&mut intake));
            slots.reading = false;
            slots.queue.ready.extend(intake.jobs.drain(..));
            if let Err(error) = read {
                drop((intake, slots));
                self.lose_link(&error);
                return false;
            }
        }
        true
    }

    fn read(&self, intake: &mut Intake<T>) -> io::Result<()> {
        if intake.receive(&self.work)? {
            return Ok(());
        }
        self.reporter.ring();
        let mut watched = [PollFd::new(&self.work, PollFlags::IN), PollFd::new(&self.nudge, PollFlags::IN)];
        // After an error, such as a signal, the caller waits again.
        if poll(&mut watched, None).is_ok() && !watched[1].revents().is_empty() {
            linux::silence(&self.nudge);
        }
        intake.receive(&self.work).map(drop)
    }

    /// Ends a job that was taken. The caller's next step is to take another.
    pub fn end(
        &self,
        ticket: u64,
        seceded: bool,
        outcome: Result<Product<T>, Arc<Failure>>,
        duration: Duration,
    ) {
        let finished = |made| Report::Finished { ticket, made, duration_ns: duration.as_nanos() as u64 };
        // The report is written under the lock, so that it comes before that of any follower.
        let mut slots = self.slots.lock();
        self.reporter.report(&match outcome {
            Ok(Product::Written(written)) => {
                if let Written::Bytes(bytes) = &written {
                    slots.queue.remember(ticket, bytes.clone());
                }
                finished(written.into())
            }
            Ok(Product::Resident { object, size_bytes }) => {
                slots.queue.residents.insert(ticket, Arc::new(object));
                finished(Made::Resident { size_bytes })
            }
            Err(failure) => Report::Failed { ticket, failure },
        });
        slots.queue.end(ticket);
        if seceded {
            self.rouse(&slots);
        } else {
            self.vacate(&mut slots);
        }
    }

    fn vacate(&self, slots: &mut Slots<T>) {
        slots.free += 1;
        if slots.rejoining > 0 {
            self.vacancy.notify_one();
        }
    }

    /// Gives up a running job's slot. The runtime must have a thread to fill it.
    pub fn secede(&self, ticket: u64) {
        self.reporter.report(&Report::Seceded { ticket, seceded: true });
        let mut slots = self.slots.lock();
        self.vacate(&mut slots);
        self.rouse(&slots);
    }

    /// Waits for a slot for a job that has seceded. It gives up, with `false`, soon after `stop` holds.
    pub fn rejoin(&self, ticket: u64, stop: impl Fn() -> bool) -> bool {
        let mut slots = self.slots.lock();
        slots.rejoining += 1;
        while slots.free == 0 && !slots.closing && !stop() {
            self.vacancy.wait_for(&mut slots, Duration::from_millis(50));
        }
        slots.rejoining -= 1;
        let rejoined = slots.free > 0;
        if rejoined {
            slots.free -= 1;
            self.reporter.report(&Report::Seceded { ticket, seceded: false });
        }
        rejoined
    }

    /// Writes a large value, as parts with their offsets, into room that the daemon grants. It blocks,
    /// and what it returns must be reported.
    pub fn share<'a>(
        &self,
        size_bytes: u64,
        mut parts: impl Iterator<Item = (u64, &'a [u8])>,
    ) -> Result<Written, Arc<Failure>> {
        let gone = || Failure::shared(FailureKind::Cancelled, "the worker has closed");
        let (room, (sender, grant)) = (self.last_room.fetch_add(1, Relaxed), mpsc::sync_channel(1));
        self.grants.lock().insert(room, sender);
        if self.reporter.closed.load(Relaxed) {
            return Err(gone());
        }
        self.reporter.report(&Report::NeedRoom { room, size_bytes });
        let segment = grant.recv().map_err(|_| gone())??;
        let Err(error) = parts.try_for_each(|(offset, bytes)| segment.write_at(bytes, offset)) else {
            return Ok(Written::Room(room));
        };
        self.reporter.report(&Report::AbandonRoom(room));
        let full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        let folder = self.identity.local_directory.display();
        Err(Failure::shared(
            if full { FailureKind::DiskFull } else { FailureKind::Memory },
            format!("cannot store a result of {size_bytes} bytes in memory or in {folder}: {error}"),
        ))
    }

    /// Answers an [`Order`]. A large answer blocks until the daemon has read most of it.
    pub fn answer(&self, request: u64, answer: Result<Written, Arc<Failure>>) {
        self.reporter.report(&Report::Answer { request, answer: answer.map(Made::from) });
    }
}
