//! The worker's decisions, with no socket, clock, lock or random source.
//!
//! Events and the time go in, and instructions come out. The time is a `Duration` from any origin.
//! Values never enter: the machine knows a result by its task and size.

mod attempts;
mod berths;
mod dispatch;
mod event;
mod fetches;
mod flights;
mod functions;
mod jobs;
mod lanes;
mod link;
mod order;
mod prepare;
mod validate;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use whimbrel_protocol::{
    Attempt, ClusterId, SerialMap, TaskId,
    message::{GangToken, Outcome},
};

pub use self::event::{Dispatch, Event, FetchId, Grant, Instruction, Lane, Report, Supply};
use self::{
    attempts::Record, dispatch::Load, fetches::Fetches, functions::Functions, lanes::Life, link::LinkState,
    order::Order,
};
pub use crate::executor::Ticket;

type Out = Vec<Instruction>;

/// What the machine must know of its worker.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub slots: u32,
    pub runs_python: bool,
    /// Whether the Python executor is a process of its own, which can be killed.
    pub can_kill: bool,
    /// How many GPUs it has to give out.
    pub gpus: u32,
}

/// A replica on this worker.
#[derive(Clone, Copy, Debug)]
struct Held {
    size_bytes: u64,
    resident: bool,
    actor: bool,
}

/// One worker's state.
pub struct Machine {
    config: Config,
    now: Duration,
    link: LinkState,
    cluster: Option<ClusterId>,
    leaving: bool,
    restarting: bool,
    versions: Option<BTreeMap<String, String>>,
    functions: Functions,

    results: SerialMap<TaskId, Held>,
    residents: u32,
    actors: u32,
    unsettled: BTreeMap<(TaskId, Attempt), Outcome>,
    fetches: Fetches,

    attempts: SerialMap<TaskId, Box<Record>>,
    /// `(input, consumer)` for each attempt and each of its inputs that did not come inline.
    edges: BTreeSet<(TaskId, TaskId)>,
    ready: Order,
    /// Attempts whose missing inputs are all being made by quick jobs in the Python executor.
    followers: Order,

    tickets: SerialMap<Ticket, TaskId>,
    next_ticket: u64,
    /// Attempts that are known to have started.
    running: BTreeSet<TaskId>,
    load: Load,
    python: Life,
    native: Life,
    berths: BTreeMap<u32, berths::Berth>,
    next_berth: u32,
    /// Ready attempts that found no berth in the last tick. Some may have ended since.
    berthless: Vec<TaskId>,
    /// The attempts that are ranks, and the results that those made.
    ranks: BTreeMap<TaskId, GangToken>,
    preparations: prepare::Preparations,
    congested: bool,
}

impl Machine {
    pub fn new(config: Config) -> Self {
        Self {
            config: Config { slots: config.slots.max(1), ..config },
            now: Duration::ZERO,
            link: LinkState::Down,
            cluster: None,
            leaving: false,
            restarting: false,
            versions: None,
            functions: Functions::default(),
            results: SerialMap::default(),
            residents: 0,
            actors: 0,
            unsettled: BTreeMap::new(),
            fetches: Fetches::default(),
            attempts: SerialMap::default(),
            edges: BTreeSet::new(),
            ready: Order::default(),
            followers: Order::default(),
            tickets: SerialMap::default(),
            next_ticket: 0,
            running: BTreeSet::new(),
            load: Load::default(),
            python: Life::new(config.runs_python),
            native: Life::new(true),
            berths: BTreeMap::new(),
            next_berth: 0,
            berthless: Vec::new(),
            ranks: BTreeMap::new(),
            preparations: Default::default(),
            congested: false,
        }
    }

    /// The one entry point. Instructions are appended to `out`.
    pub fn handle(&mut self, now: Duration, event: Event, out: &mut Vec<Instruction>) {
        self.now = self.now.max(now);
        match event {
            Event::Tick => {
                self.watch_running(out);
                self.give_up_fetches(out);
                self.tend_lanes(out);
                self.tend_preparations(out);
                self.tend_berths(out);
                self.dispatch(out);
                self.start_fetches(out);
            }
            Event::Dialled => self.link = LinkState::Dialled(Vec::new()),
            Event::Scheduler(message) => self.obey(message, out),
            Event::LinkLost => self.link = LinkState::Down,
            Event::Leave => self.leave(out),
            Event::Executor(lane, report) => self.hear(lane, report, out),
            Event::Arrived { fetch, task, result } => self.arrived(fetch, task, result, out),
            Event::Unfetchable { fetch, task, failure } => self.unfetchable(fetch, task, &failure, out),
            Event::FetchEnded(fetch) => self.fetch_ended(fetch),
            Event::Unreadable(task) => self.lose(vec![task], out),
            Event::Congested(congested) => self.congested = congested,
            Event::Heavy(heavy) => self.weigh(heavy, out),
            Event::OverLimit(failure) => self.over_limit(failure, out),
            Event::DedicatedOverLimit(lane, failure) => self.kill(lane, Some(failure), out),
            Event::Evacuated { lane, task, outcome } => self.evacuated(lane, task, outcome, out),
            Event::Prepared(failure) => self.preparations.ended(failure),
            Event::PythonWanted => self.want_python(out),
        }
    }

    /// When the next [`Event::Tick`] is due, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Duration> {
        [self.running_deadline(), self.fetches.deadline(), self.lane_deadline()].into_iter().flatten().min()
    }

    /// The cluster that last welcomed this worker.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.cluster
    }

    /// Whether it has no attempt, result, fetch or unsettled failure.
    pub fn is_empty(&self) -> bool {
        self.attempts.is_empty()
            && self.results.is_empty()
            && self.unsettled.is_empty()
            && self.fetches.is_empty()
    }
}
