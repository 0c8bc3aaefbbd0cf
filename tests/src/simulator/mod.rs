//! A whole cluster in one thread and in virtual time, from a seed.
//!
//! The scheduler's and workers' real state machines run here. Links, the disk, executors and clients
//! are models. A run has a phase of work and faults, then one with no faults in which every future
//! must end rightly, then one in which every table must empty. Each machine's invariants are checked
//! after each of its steps.

mod clients;
mod executors;
mod faults;
mod gangs;
mod network;
mod oracle;
mod scheduler;
mod workers;

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use whimbrel_protocol::{
    TaskId, WorkerId,
    message::{ToClient, ToWorker},
};
use whimbrel_scheduler::machine::{Event, LinkId};
use whimbrel_worker::machine::{FetchId, Lane, Ticket};

use self::{
    clients::Client, faults::Faults, network::Network, oracle::Oracle, scheduler::Scheduler, workers::Worker,
};

const FAULT_PHASE: Duration = Duration::from_secs(4);
/// How long the cluster may take to converge, in virtual time.
const PATIENCE: Duration = Duration::from_secs(300);

type Check = Result<(), String>;

#[derive(Debug)]
enum Action {
    ToScheduler(LinkId, Event),
    ToWorker(LinkId, usize, Vec<ToWorker>),
    ToClient(LinkId, usize, Vec<ToClient>),
    /// Not over a link: for the scheduler of this life only.
    Scheduler(u32, Event),
    SchedulerFlush(u32),
    SchedulerSync(u32),
    SchedulerStart,
    Worker(usize, WorkerAction),
    WorkerStart(usize),
    ClientDial(usize),
    ClientLinkLost(usize, LinkId),
    ClientAct(usize),
    Fault,
}

#[derive(Debug)]
enum WorkerAction {
    Dial,
    LinkLost(LinkId),
    Heartbeat,
    Timer,
    Launched(Lane),
    Closed(Lane),
    Evacuated(Lane, TaskId),
    JobEnds(Lane, Ticket),
    ReadReports(Lane),
    Fetched(FetchId, WorkerId, Vec<TaskId>),
    Put(TaskId, u64),
    Feed(whimbrel_worker::machine::Event),
}

/// What happened in a run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    pub steps: u64,
    pub futures_checked: u64,
    pub gangs_started: u64,
    /// How often each kind of fault was injected.
    pub faults: BTreeMap<&'static str, u64>,
}

struct World {
    rng: Rng,
    now: Duration,
    /// By time, then in the order that they were planned.
    agenda: BTreeMap<(Duration, u64), Action>,
    planned: u64,
    network: Network,
    scheduler: Scheduler,
    /// Every worker that ever ran. Dead ones stay, so that an index never means another.
    workers: Vec<Worker>,
    clients: Vec<Client>,
    faults: Faults,
    oracle: Oracle,
    summary: Summary,
    trace: bool,
}

/// Runs one seed. The error names what went wrong, and the command that replays it.
pub fn simulate(seed: u64, trace: bool) -> Result<Summary, String> {
    let run = std::panic::catch_unwind(|| World::new(seed, trace).run());
    run.unwrap_or(Err("a machine panicked".into())).map_err(|fault| {
        format!("seed {seed}: {fault}\nreplay: cargo run -p whimbrel-tests --bin simulate -- --first {seed} --seeds 1 --trace")
    })
}

impl World {
    fn new(seed: u64, trace: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let faults = Faults::choose(&mut rng);
        let scheduler = Scheduler::new(faults.need_journal() || rng.bool());
        let (now, agenda, network, workers, clients, oracle, summary) = Default::default();
        Self {
            rng,
            now,
            agenda,
            planned: 0,
            network,
            scheduler,
            workers,
            clients,
            faults,
            oracle,
            summary,
            trace,
        }
    }

    fn run(mut self) -> Result<Summary, String> {
        self.plan(Duration::ZERO, Action::SchedulerStart);
        for machine in 0..self.rng.usize(2..=4) {
            let delay = if self.rng.u8(..4) == 0 { self.up_to(FAULT_PHASE) } else { Duration::ZERO };
            self.plan(delay, Action::WorkerStart(machine));
        }
        for client in 0..self.rng.usize(1..=2) {
            self.add_client(client);
        }
        self.plan(Duration::ZERO, Action::Fault);

        self.run_until(
            |world| if world.now > FAULT_PHASE { Ok(()) } else { Err("the agenda ran dry".into()) },
        )?;
        self.heal();
        self.run_until(Self::futures_have_ended)?;
        self.say_goodbye();
        self.run_until(Self::is_empty)?;
        Ok(self.summary)
    }

    /// Steps until `goal` holds. It is looked at every tenth of a second.
    fn run_until(&mut self, goal: fn(&mut Self) -> Check) -> Check {
        let (deadline, mut next_look) = (self.now + PATIENCE, self.now);
        let most_steps = self.summary.steps + 2_000_000;
        while let Some(((time, _), action)) = self.agenda.pop_first() {
            self.now = time;
            self.summary.steps += 1;
            if self.trace {
                println!("{time:>14.6?} {action:?}");
            }
            self.step(action).map_err(|fault| format!("at {time:?}, {fault}"))?;
            if time > deadline || self.summary.steps > most_steps {
                break;
            }
            if time >= next_look {
                next_look = time + Duration::from_millis(100);
                if goal(self).is_ok() {
                    break;
                }
            }
        }
        goal(self).map_err(|fault| format!("still at {:?}, {fault}", self.now))
    }

    fn step(&mut self, action: Action) -> Check {
        match action {
            Action::ToScheduler(link, event) if self.network.arrives(link, self.now) => {
                self.scheduler_handles(self.scheduler.life, event)
            }
            Action::ToWorker(link, worker, messages) if self.network.arrives(link, self.now) => {
                self.worker_hears(worker, link, messages)
            }
            Action::ToClient(link, client, messages) if self.network.arrives(link, self.now) => {
                self.client_hears(client, link, messages)
            }
            Action::ToScheduler(..) | Action::ToWorker(..) | Action::ToClient(..) => Ok(()),
            Action::Scheduler(life, event) => self.scheduler_handles(life, event),
            Action::SchedulerFlush(life) => self.scheduler_flushes(life),
            Action::SchedulerSync(life) => self.scheduler_syncs(life),
            Action::SchedulerStart => self.start_scheduler(),
            Action::Worker(worker, action) => self.worker_acts(worker, action),
            Action::WorkerStart(machine) => self.start_worker(machine),
            Action::ClientDial(client) => self.client_dials(client),
            Action::ClientLinkLost(client, link) => self.client_loses(client, link),
            Action::ClientAct(client) => self.client_acts(client),
            Action::Fault => self.inject_fault(),
        }
    }

    fn plan(&mut self, delay: Duration, action: Action) {
        self.planned += 1;
        self.agenda.insert((self.now + delay, self.planned), action);
    }

    /// A time that is as likely to be in any power of two below `most`, down to a ten-thousandth.
    fn up_to(&mut self, most: Duration) -> Duration {
        most.mul_f64(0.5_f64.powf(self.rng.f64() * 13.0))
    }

    fn is_empty(&mut self) -> Check {
        self.scheduler.machine.as_ref().ok_or("the scheduler is down")?.validate_empty()?;
        self.workers.iter().try_for_each(Worker::is_empty)
    }
}
