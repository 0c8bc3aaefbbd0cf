//! The I/O around the machine, as one task that never blocks.
//!
//! Each turn takes all that is ready, ticks the machine once, and then makes one write to the
//! scheduler and one to each executor.

mod access;
mod dedicated;
mod gpus;
mod inspect;
mod jobs;
mod list;
mod memory;
mod outlet;
mod prepare;
mod profile;
mod server;
mod session;
mod transfer;
mod uplink;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use tokio::{
    sync::{mpsc, watch},
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until, timeout},
};
use whimbrel_protocol::{
    Address, ClusterId, Dialer, Link, Listener,
    message::{FromWorker, Usage, WorkerSpec},
};

pub(crate) use self::{
    access::{Access, Command},
    gpus::{Gpus, VARIABLE as GPU_VARIABLE},
    uplink::{Destination, Route},
};
use self::{jobs::Seat, memory::Watch, session::Session};
use crate::{
    Error, Registry, Worker,
    executor::{Launcher, Setup},
    machine::{Config, Event, FetchId, Instruction, Lane, Machine},
    store::{Form, Store, off_thread},
};

/// The most batches that one turn takes from one source, so that none starves the rest.
const BATCHES_PER_TURN: usize = 64;
const COMMANDS_PER_TURN: usize = 4096;
/// Stands until the first welcome.
const NO_CLUSTER: ClusterId = ClusterId(uuid::Uuid::nil());
const GOODBYE_PATIENCE: Duration = Duration::from_secs(1);
const EXECUTOR_PATIENCE: Duration = Duration::from_secs(5);

/// All that a worker starts with.
pub(crate) struct Plan {
    pub(crate) spec: WorkerSpec,
    pub(crate) setup: Setup,
    pub(crate) route: Route,
    /// When it first dialled.
    pub(crate) began: Instant,
    pub(crate) scheduler: Address,
    pub(crate) link: Link,
    pub(crate) listeners: Vec<Listener>,
    pub(crate) python: Option<Arc<dyn Launcher>>,
    pub(crate) registry: Registry,
    pub(crate) gpus: Gpus,
}

/// What the worker's handles can see.
#[derive(Default)]
pub(crate) struct Status {
    welcomed: bool,
    pub(crate) usage: Usage,
    pub(crate) end: Option<Result<(), Error>>,
}

struct Shell {
    spec: WorkerSpec,
    setup: Setup,
    launcher: Option<Arc<dyn Launcher>>,
    registry: Registry,
    access: Access,
    status: watch::Sender<Status>,

    machine: Machine,
    origin: Instant,
    /// When this turn began.
    now: Instant,
    instructions: Vec<Instruction>,
    /// Events that carrying out instructions gave rise to.
    echoes: VecDeque<Event>,

    session: Session,
    python: Seat,
    native: Seat,
    dedicated: dedicated::Dedicated,
    gpus: Gpus,
    /// Opened for the jobs of this turn.
    leases: u64,
    watch: Watch,
    outlet: outlet::Outlet,
    profile: profile::Profile,
    dialer: Dialer,
    fetches: FxHashMap<FetchId, AbortHandle>,
    end: Option<Result<(), Error>>,
}

/// Returns once the scheduler has welcomed the worker.
pub(crate) async fn start(plan: Plan) -> Result<Worker, Error> {
    let Plan { spec, setup, route, began, scheduler, link, listeners, python, registry, gpus } = plan;
    let (commands, inbox) = mpsc::unbounded_channel();
    let access = Access {
        store: Store::new(setup.memory_limit_bytes, setup.local_directory.clone()),
        commands,
        cluster: Arc::new(NO_CLUSTER.into()),
    };
    let mut servers = JoinSet::new();
    for listener in listeners {
        let secret = setup.secret.clone();
        servers.spawn(server::serve(listener, setup.worker, secret, access.clone(), registry.clone()));
    }
    let (status, mut seen) = watch::channel(Status::default());
    let worker = Worker::new(spec.clone(), access.clone(), seen.clone());

    let can_kill = python.as_ref().is_some_and(|launcher| launcher.can_kill());
    let mut shell = Shell {
        machine: Machine::new(Config {
            slots: spec.slots,
            runs_python: spec.runs_python,
            can_kill,
            gpus: gpus.devices.len() as u32,
        }),
        dialer: Dialer::new(scheduler.clone(), NO_CLUSTER, route.secret.clone()),
        outlet: outlet::Outlet::new(setup.worker),
        profile: Default::default(),
        session: Session::new(route, began),
        spec,
        setup,
        launcher: python,
        registry,
        access,
        status,
        origin: began,
        now: Instant::now(),
        instructions: Vec::new(),
        echoes: VecDeque::new(),
        python: Seat::default(),
        native: Seat::default(),
        dedicated: Default::default(),
        gpus,
        leases: 0,
        watch: Watch::new(),
        fetches: FxHashMap::default(),
        end: None,
    };
    shell.greet(scheduler, link);
    tokio::spawn(whimbrel_protocol::logbook::AUTHOR.scope(shell.setup.worker, shell.run(inbox, servers)));

    let welcomed =
        seen.wait_for(|status| status.welcomed || status.end.is_some()).await.is_ok_and(|s| s.welcomed);
    if welcomed {
        return Ok(worker);
    }
    worker.closed().await?;
    Err(Error::Refused("it is shutting down".into()))
}

impl Shell {
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Command>, mut servers: JoinSet<()>) {
        let mut alarm = std::pin::pin!(sleep_until(self.now));
        let end = loop {
            self.finish_turn();
            if let Some(end) = self.end.take() {
                break end;
            }
            // An alarm that rings early costs less than setting it anew in every turn.
            let deadline = self.next_deadline();
            if deadline < alarm.deadline() || alarm.is_elapsed() {
                alarm.as_mut().reset(deadline);
            }
            if self.python.has_events() || self.native.has_events() || !inbox.is_empty() {
                tokio::task::yield_now().await;
            }
            tokio::select! {
                biased;
                () = &mut alarm => self.now = Instant::now(),
                frame = self.session.next_frame() => self.woken().read(frame),
                events = self.python.next_events() => self.woken().hear(Lane::Python, events),
                events = self.native.next_events() => self.woken().hear(Lane::Native, events),
                (lane, events) = self.dedicated.next_events() => self.woken().hear(lane, events),
                Some(command) = inbox.recv() => self.woken().obey(command),
            }
            self.take_what_is_ready(&mut inbox);
        };

        drop(inbox);
        self.fetches.values().for_each(AbortHandle::abort);
        let goodbye = timeout(GOODBYE_PATIENCE, self.session.close());
        let executors = timeout(EXECUTOR_PATIENCE, async {
            tokio::join!(self.python.close(), self.native.close(), self.dedicated.close())
        });
        let _ = tokio::join!(goodbye, executors, servers.shutdown());
        let Self { status, access, python, native, dedicated, gpus, dialer, .. } = self;
        drop((python, native, dedicated, gpus, dialer));
        off_thread(move || access.store.clear()).await;
        status.send_modify(|status| (status.end, status.usage) = (Some(end), Usage::default()));
    }

    fn woken(&mut self) -> &mut Self {
        self.now = Instant::now();
        self
    }

    fn take_what_is_ready(&mut self, inbox: &mut mpsc::UnboundedReceiver<Command>) {
        for _ in 0..BATCHES_PER_TURN {
            let Some(events) = self.python.ready_events() else { break };
            self.hear(Lane::Python, events);
        }
        for _ in 0..BATCHES_PER_TURN {
            let Some(events) = self.native.ready_events() else { break };
            self.hear(Lane::Native, events);
        }
        for lane in self.dedicated.lanes() {
            for _ in 0..BATCHES_PER_TURN {
                let Some(events) = self.seat(lane).ready_events() else { break };
                self.hear(lane, events);
            }
        }
        for _ in 0..BATCHES_PER_TURN {
            let Some(frame) = self.session.ready_frame() else { break };
            self.read(frame);
        }
        for _ in 0..COMMANDS_PER_TURN {
            let Ok(command) = inbox.try_recv() else { break };
            self.obey(command);
        }
    }

    fn finish_turn(&mut self) {
        if self.end.is_none() {
            self.watch_memory();
            // What a tick takes back or fails frees slots, which takes another tick to fill.
            while self.feed(Event::Tick) {}
            self.prepare();
            self.executor(Lane::Python);
            self.executor(Lane::Native);
            for lane in self.dedicated.lanes() {
                self.executor(lane);
            }
            self.leases = 0;
            self.tend_output();
            self.tend_session();
        }
        self.session.flush();
    }

    fn next_deadline(&self) -> Instant {
        let machine = self.machine.next_deadline().and_then(|deadline| self.origin.checked_add(deadline));
        let own = self.next_look().min(self.session.next_heartbeat());
        let own = self.outlet.deadline().map_or(own, |due| due.min(own));
        machine.map_or(own, |machine| machine.min(own))
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Leave => self.leave(),
            Command::Close => self.say_goodbye(),
            Command::Dialled(Ok(dialled)) => self.greet(dialled.0, dialled.1),
            Command::Dialled(Err(error)) => self.give_up(error),
            Command::Event(event) => {
                if let Event::FetchEnded(id) = &event {
                    self.fetches.remove(id);
                }
                self.feed(event);
            }
            Command::WithValue(event, form) => drop(self.feed_with(event, form)),
            Command::DedicatedPrepared(lane) => self.prepare_dedicated(lane),
            Command::Fetched { fetch, task, form } => {
                // The scheduler has had the value from its maker, if it was small enough.
                let result = whimbrel_protocol::message::ResultInfo { inline: None, ..jobs::describe(&form) };
                self.feed_with(Event::Arrived { fetch: Some(fetch), task, result }, Some(form));
            }
            Command::Inspect(inspection, reply) => self.inspect(inspection, reply),
            Command::Put(put) => self.put(put),
            Command::Constant { ticket, form } => self.made(Lane::Constant, ticket, form, Duration::ZERO),
            Command::Staged { lane, ticket, job } => self.staged(lane, ticket, job),
            Command::Prepared { life, failure } => self.prepared(life, failure),
            Command::Call { payload, reply } => self.call(payload, reply),
            Command::Serialise { resident, reply } => {
                if let Some(executor) = self.executor_of(resident.lane, resident.life) {
                    executor.serialise(resident.ticket, reply);
                }
            }
            Command::FreeResident { lane, life, ticket } => {
                if let Some(executor) = self.executor_of(lane, life) {
                    executor.free(ticket);
                }
            }
        }
    }

    /// Returns whether the event gave rise to others.
    fn feed(&mut self, event: Event) -> bool {
        self.feed_with(event, None)
    }

    /// `form` is the value that comes with the event.
    fn feed_with(&mut self, event: Event, mut form: Option<Form>) -> bool {
        let mut instructions = std::mem::take(&mut self.instructions);
        let (mut next, mut fed) = (Some(event), 0);
        while let Some(event) = next {
            self.machine.handle(self.now - self.origin, event, &mut instructions);
            for instruction in instructions.drain(..) {
                self.carry_out(instruction, &mut form);
            }
            (next, fed) = (self.echoes.pop_front(), fed + 1);
        }
        self.instructions = instructions;
        fed > 1
    }

    fn carry_out(&mut self, instruction: Instruction, form: &mut Option<Form>) {
        match instruction {
            Instruction::Tell(FromWorker::Heartbeat(_)) => self.beat(),
            Instruction::Tell(message) => self.session.tell(message),
            Instruction::Keep(task) => {
                form.take().into_iter().for_each(|form| self.access.store.keep(task, form))
            }
            Instruction::Drop(task) => self.access.store.remove(task),
            Instruction::Launch(lane) => self.launch(lane),
            Instruction::Dedicate { lane, grant, preparations } => self.dedicate(lane, grant, preparations),
            Instruction::Evacuate(lane, task) => self.evacuate(lane, task),
            Instruction::Close(lane) => self.close(lane),
            Instruction::Send(dispatch) => self.dispatch(dispatch),
            Instruction::Withdraw(lane, ticket) => self.withdraw(lane, ticket),
            Instruction::Interrupt(lane, ticket) => {
                self.executor(lane).into_iter().for_each(|executor| executor.interrupt(ticket));
            }
            Instruction::Kill(lane) => self.kill(lane),
            Instruction::Forget(function) => {
                for lane in self.dedicated.lanes().into_iter().chain([Lane::Python]) {
                    self.executor(lane).into_iter().for_each(|executor| executor.forget(function));
                }
            }
            Instruction::Fetch { id, peer, tasks } => {
                let fetching = transfer::fetch(self.access.clone(), self.dialer.clone(), id, peer, tasks);
                self.fetches.insert(id, tokio::spawn(fetching).abort_handle());
            }
            Instruction::AbortFetch(id) => self.fetches.remove(&id).iter().for_each(AbortHandle::abort),
            Instruction::End { reason, refused } => self.closed_by_scheduler(reason, refused),
        }
    }
}
