//! The scheduler's decisions, with no socket, clock, lock or random source.
//!
//! Feed [`Machine::handle`] every event that is at hand, then call [`Machine::flush`] once: it hands
//! out work, and gives at most one batch of messages per link. No event can make it panic.

mod agenda;
mod allowance;
mod arena;
mod cancel;
mod clients;
mod coordination;
mod demand;
mod describe;
mod functions;
mod gangs;
mod graph;
mod hand_over;
mod id_map;
mod jobs;
mod key_map;
mod line;
mod load;
mod membership;
pub mod observe;
mod output;
mod placement;
mod queue;
mod record;
mod recovery;
mod reports;
mod requests;
mod submit;
mod take_back;
mod task;
mod validate;
mod why;

use std::{collections::VecDeque, time::Duration};

use rustc_hash::FxHashMap;
use whimbrel_protocol::{
    Attempt, ClientNumber, ClusterId, TaskId, WorkerId,
    message::{ClientHello, Contact, FromClient, FromWorker, TaskStatus, ToClient, ToWorker, WorkerHello},
};

pub use self::jobs::{JobChange, Order, Place, Reading, Report, Saved, Saving, Ticket, Unsaved};
use self::{
    agenda::{Agenda, Steps},
    clients::Clients,
    functions::Functions,
    hand_over::Copies,
    load::Workers,
    queue::Classes,
    recovery::Recovery,
    requests::Goal,
    task::Tasks,
};
pub use self::{
    coordination::Change,
    gangs::{GangInfo, GangStatus},
    record::Record,
};

/// How often the machine wants [`Event::Tick`].
pub const TICK: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_secs(1);

/// One connection, numbered by the shell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// Numbers the writes to the journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(pub u64);

#[derive(Clone, Debug)]
pub struct Settings {
    /// How often a task may end its executor or worker, and still be tried again.
    pub allowed_failures: u32,
    /// How long a worker may be silent or away before its work is redone.
    pub worker_timeout: Duration,
    /// How long a client may be away before its holds are released.
    pub client_timeout: Duration,
    /// How long the cluster may have no work before it ends.
    pub idle_timeout: Option<Duration>,
    /// The most that small results take in the scheduler's memory.
    pub inline_budget_bytes: usize,
    /// The most that one client's tasks take in the scheduler's memory before its next are refused.
    pub client_memory_bytes: u64,
    /// How many tasks a turn may touch beyond those that its events name. See [`Machine::is_behind`].
    pub steps_per_turn: usize,
    pub journalled: bool,
    pub dashboard_link: Option<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            allowed_failures: 3,
            worker_timeout: Duration::from_secs(30),
            client_timeout: Duration::from_secs(60),
            idle_timeout: None,
            inline_budget_bytes: 64 << 20,
            client_memory_bytes: u64::MAX,
            steps_per_turn: 4096,
            journalled: false,
            dashboard_link: None,
        }
    }
}

#[derive(Debug)]
pub enum Event {
    ClientOpened(LinkId, ClientHello),
    WorkerOpened(LinkId, Box<WorkerHello>),
    FromClient(LinkId, Vec<FromClient>),
    FromWorker(LinkId, Vec<FromWorker>),
    Closed(LinkId),
    /// The answer to [`Instruction::Probe`], if the worker's host says that it is not there.
    WorkerDead(WorkerId),
    Durable(Mark),
    /// The journal cannot be written, for this reason, until the next [`Event::Durable`].
    JournalFailing(String),
    Archive(Report),
    Tick,
}

#[derive(Debug)]
pub enum Instruction {
    ToClient(LinkId, Vec<ToClient>),
    ToWorker(LinkId, Vec<ToWorker>),
    /// Close the link, after what was sent on it.
    Disconnect(LinkId),
    /// Find out whether a worker that is away has ended.
    Probe(Contact),
    /// Append these, all or none, and answer with [`Event::Durable`].
    Journal(Mark, Vec<Record>),
    Archive(Order),
    /// Answer with [`Machine::answer_inspection`].
    Inspect(ClientNumber, whimbrel_protocol::RequestId, String),
    /// The cluster is to end.
    Shutdown,
}

/// What must wait until all that was recorded before it is durable.
enum AfterCommit {
    Acknowledge(ClientNumber, u64),
    Welcome(ClientNumber),
    Admit(WorkerId),
    Settle(WorkerId, TaskId, Attempt),
    AnnounceScattered(TaskId),
    LetGo(TaskId),
    Job(jobs::Deferred),
}

#[derive(Clone, Copy)]
enum Peer {
    Client(ClientNumber),
    Worker(load::WorkerIndex),
}

pub struct Machine {
    settings: Settings,
    cluster: ClusterId,
    now: Duration,
    next_heartbeat: Duration,
    /// When there last was work, and the last attempt by then.
    last_busy: (Duration, Attempt),
    tasks: Tasks,
    functions: Functions,
    classes: Classes,
    clients: Clients,
    workers: Workers,
    links: FxHashMap<LinkId, Peer>,
    agenda: Agenda,
    copies: Copies,
    gangs: gangs::Gangs,
    coordination: coordination::Coordination,
    jobs: jobs::Jobs,
    observer: observe::Observer,
    output: output::Output,
    goals: Vec<Goal>,
    goals_stale: bool,
    recovery: Option<Recovery>,
    last_attempt: Attempt,
    records: Vec<Record>,
    last_mark: Mark,
    durable: Mark,
    after_commit: VecDeque<(Mark, AfterCommit)>,
    journal_fault: Option<String>,
    instructions: Vec<Instruction>,
}

impl Machine {
    /// A machine with no history. `cluster` stands unless one is [restored](Self::restore).
    pub fn new(settings: Settings, cluster: ClusterId) -> Self {
        Self {
            agenda: Agenda { steps: Steps::each(settings.steps_per_turn), ..Agenda::default() },
            settings,
            cluster,
            now: Duration::ZERO,
            next_heartbeat: HEARTBEAT,
            last_busy: (Duration::ZERO, Attempt(0)),
            tasks: Tasks::default(),
            functions: Functions::default(),
            classes: Classes::default(),
            clients: Clients::default(),
            workers: Workers::default(),
            links: FxHashMap::default(),
            copies: Copies::default(),
            gangs: gangs::Gangs::new(cluster),
            coordination: Default::default(),
            jobs: Default::default(),
            observer: Default::default(),
            output: Default::default(),
            goals: Vec::new(),
            goals_stale: false,
            recovery: None,
            last_attempt: Attempt(0),
            records: Vec::new(),
            last_mark: Mark(0),
            durable: Mark(0),
            after_commit: VecDeque::new(),
            journal_fault: None,
            instructions: Vec::new(),
        }
    }

    pub fn cluster(&self) -> ClusterId {
        self.cluster
    }

    pub fn set_dashboard_link(&mut self, link: String) {
        self.settings.dashboard_link = Some(link);
    }

    /// `now` counts from the machine's start, and never goes back.
    pub fn handle(&mut self, now: Duration, event: Event) {
        self.now = now;
        match event {
            Event::ClientOpened(link, hello) => self.open_client(link, hello),
            Event::WorkerOpened(link, hello) => self.open_worker(link, *hello),
            Event::FromClient(link, messages) => {
                for message in messages {
                    let Some(&Peer::Client(client)) = self.links.get(&link) else { break };
                    self.on_client_message(client, message);
                }
            }
            Event::FromWorker(link, messages) => {
                if let Some(&Peer::Worker(worker)) = self.links.get(&link) {
                    self.on_reports(worker, messages);
                }
            }
            Event::Closed(link) => match self.links.remove(&link) {
                Some(Peer::Client(client)) => self.client_away(client),
                Some(Peer::Worker(worker)) => self.worker_away(worker),
                None => {}
            },
            Event::WorkerDead(id) => self.worker_dead(id),
            Event::Durable(mark) => {
                self.set_journal_fault(None);
                self.durable = self.durable.max(mark);
                self.goals_stale |= self.goals.iter().any(Goal::awaits_journal);
            }
            Event::JournalFailing(reason) => self.set_journal_fault(Some(reason)),
            Event::Archive(report) => self.on_archive(report),
            Event::Tick => self.tick(),
        }
        self.settle();
    }

    pub fn flush(&mut self, out: &mut Vec<Instruction>) {
        self.finish_recovery_if_due();
        self.write_off_lost_workers();
        self.settle();
        self.run_committed();
        self.flush_coordination();
        if self.recovery.is_none() {
            self.flush_jobs();
            // What needs no commit is due already.
            self.run_committed();
            self.pursue_goals();
            self.dispatch_with_gangs();
            self.feed_idle_workers();
        }
        self.agenda.steps = Steps::each(self.settings.steps_per_turn);
        if !self.records.is_empty() {
            self.last_mark.0 += 1;
            out.push(Instruction::Journal(self.last_mark, std::mem::take(&mut self.records)));
        }
        out.append(&mut self.instructions);
        self.workers.drain_outboxes(out);
        self.clients.drain_outboxes(out);
    }

    /// Tells every peer that the cluster has ended.
    pub fn close(&mut self, reason: &str) {
        self.recovery = None;
        for client in self.clients.numbers() {
            self.remove_client(client, Some(reason));
        }
        for worker in self.workers.indices() {
            self.close_worker(worker, reason);
        }
    }

    fn tick(&mut self) {
        self.tasks.shrink();
        self.lift_refusals();
        self.tick_output();
        self.tick_coordination();
        self.goals_stale = true;
        if self.now >= self.next_heartbeat {
            self.next_heartbeat = self.now + HEARTBEAT;
            for peer in self.links.values() {
                match *peer {
                    Peer::Client(client) => self.clients.send(client, ToClient::Heartbeat),
                    Peer::Worker(worker) => self.workers.send(worker, ToWorker::Heartbeat),
                }
            }
            self.expire_workers();
            self.count_down_workers();
            self.expire_clients();
            self.end_if_idle();
        }
    }

    fn end_if_idle(&mut self) {
        let Some(timeout) = self.settings.idle_timeout else { return };
        let under_way = [TaskStatus::Waiting, TaskStatus::Queued, TaskStatus::Processing];
        let busy =
            self.recovery.is_some() || under_way.into_iter().any(|status| self.count_tasks(Some(status)) > 0);
        if busy || self.last_attempt != self.last_busy.1 {
            self.last_busy = (self.now, self.last_attempt);
        } else if self.now - self.last_busy.0 >= timeout {
            self.instructions.push(Instruction::Shutdown);
        }
    }

    fn set_journal_fault(&mut self, fault: Option<String>) {
        if self.journal_fault != fault {
            self.journal_fault = fault;
            self.clients.numbers().into_iter().for_each(|client| self.tell_refusal(client));
        }
    }

    fn record(&mut self, record: impl FnOnce(&Self) -> Record) {
        if self.settings.journalled {
            let record = record(self);
            self.records.push(record);
        }
    }

    fn mark_of_all_so_far(&self) -> Mark {
        Mark(self.last_mark.0 + u64::from(!self.records.is_empty()))
    }

    fn after_commit(&mut self, action: AfterCommit) {
        self.after_commit.push_back((self.mark_of_all_so_far(), action));
    }

    fn run_committed(&mut self) {
        while let Some((_, action)) = self.after_commit.pop_front_if(|(mark, _)| *mark <= self.durable) {
            self.run_after_commit(action);
        }
        // While the disk is full, only what lets a peer forget something keeps waiting for it.
        if let Some(fault) = self.journal_fault.clone() {
            for (mark, action) in std::mem::take(&mut self.after_commit) {
                match action {
                    AfterCommit::Acknowledge(..)
                    | AfterCommit::LetGo(_)
                    | AfterCommit::Settle(..)
                    | AfterCommit::Job(jobs::Deferred::Delete(_)) => {
                        self.after_commit.push_back((mark, action));
                    }
                    AfterCommit::Welcome(client) => self.remove_client(client, Some(&fault)),
                    action => self.run_after_commit(action),
                }
            }
        }
    }

    fn run_after_commit(&mut self, action: AfterCommit) {
        match action {
            AfterCommit::Acknowledge(client, batch) => self.acknowledge(client, batch),
            AfterCommit::Welcome(client) => self.welcome_client(client),
            AfterCommit::Job(deferred) => self.run_deferred(deferred),
            AfterCommit::Admit(id) => self.admit_worker(id),
            AfterCommit::Settle(id, task, attempt) => {
                if let Some(worker) = self.workers.find(id) {
                    self.workers.send(worker, ToWorker::Settled { task, attempt });
                }
            }
            AfterCommit::LetGo(id) => {
                if let Some(task) = self.tasks.find(id) {
                    self.tasks[task].lingering = false;
                    self.agenda.unwanted.push(task);
                    self.settle();
                }
            }
            AfterCommit::AnnounceScattered(id) => {
                if let Some(task) = self.tasks.find(id) {
                    self.tasks[task].unannounced = false;
                    self.announce(task);
                }
            }
        }
    }

    /// Closes a link, sending `last` on it first.
    fn hang_up(&mut self, link: LinkId, last: Option<Instruction>) {
        self.links.remove(&link);
        self.instructions.extend(last);
        self.instructions.push(Instruction::Disconnect(link));
    }
}
