//! A worker's shell: its link, its store and its transfers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use whimbrel_protocol::{
    Address, TaskId, WorkerId,
    message::{Contact, Failure, FailureKind, FromWorker, GPU, ToWorker, Usage, WorkerHello, WorkerSpec},
};
use whimbrel_scheduler::machine::{self as scheduler, LinkId};
use whimbrel_worker::machine::{Config, Event, FetchId, Instruction, Machine};

use super::{
    Action, Check, WorkerAction, World,
    executors::{Executors, Value},
    network::End,
};

/// The resource that the first two machines have one of each.
pub(super) const RESOURCE: &str = "licence";
const HEARTBEAT: Duration = Duration::from_secs(1);

pub(super) struct Worker {
    pub spec: WorkerSpec,
    /// Which machine it runs on. A worker that ends is followed by another of the same name.
    pub host: usize,
    /// `None` once it has ended.
    pub machine: Option<Machine>,
    pub link: Option<LinkId>,
    pub store: BTreeMap<TaskId, Value>,
    pub executors: Executors,
    pub frozen_until: Duration,
    pub cut_off_until: Duration,
    /// Until then it has no room for a large result.
    pub full_until: Duration,
    /// Its host went down with it, so nothing says that it is gone.
    pub vanished: bool,
    pub leaving: bool,
    welcomed: bool,
    fetches: BTreeSet<FetchId>,
    timer: Option<Duration>,
}

impl Worker {
    pub(super) fn id(&self) -> WorkerId {
        self.spec.contact.id
    }

    pub(super) fn refuses_connections(&self) -> bool {
        self.machine.is_none() && !self.vanished
    }

    pub(super) fn lacks_room(&self, now: Duration, value: Value) -> Option<Arc<Failure>> {
        (now < self.full_until && value.size_bytes > 8)
            .then(|| Failure::shared(FailureKind::DiskFull, "no room"))
    }

    fn answers(&self, now: Duration) -> bool {
        self.machine.is_some() && now >= self.frozen_until.max(self.cut_off_until)
    }

    pub(super) fn is_empty(&self) -> Check {
        match &self.machine {
            Some(machine) if !machine.is_empty() || !self.store.is_empty() => {
                Err(format!("worker {} still has {:?}", self.spec.name, machine.inventory()))
            }
            _ => Ok(()),
        }
    }
}

impl World {
    pub(super) fn start_worker(&mut self, host: usize) -> Check {
        let index = self.workers.len();
        let id = WorkerId(uuid::Uuid::from_u128(self.rng.u128(..)));
        let gpus = [2, 1, 0, 0][host];
        let spec = WorkerSpec {
            contact: Contact { id, address: Address::tcp(format!("host-{host}"), index as u16), local: None },
            name: format!("worker-{index}"),
            hostname: format!("host-{host}"),
            pid: 0,
            slots: [2, 1, 3, 1][host],
            memory_limit_bytes: None,
            resources: if host < 2 {
                vec![(RESOURCE.into(), 1.0), (GPU.into(), gpus.into())]
            } else {
                Vec::new()
            },
            runs_python: true,
            native_functions: vec!["native".into()],
            local_directory: String::new(),
            time_left: None,
        };
        let machine = Machine::new(Config { slots: spec.slots, runs_python: true, can_kill: true, gpus });
        let (store, executors, frozen_until, cut_off_until, fetches) = Default::default();
        self.workers.push(Worker {
            spec,
            host,
            machine: Some(machine),
            link: None,
            store,
            executors,
            frozen_until,
            cut_off_until,
            full_until: Duration::ZERO,
            vanished: false,
            leaving: false,
            welcomed: false,
            fetches,
            timer: None,
        });
        self.plan(Duration::ZERO, Action::Worker(index, WorkerAction::Dial));
        self.plan(HEARTBEAT, Action::Worker(index, WorkerAction::Heartbeat));
        self.tick_worker(index)
    }

    /// Ends a worker, and starts another on its machine a little later.
    pub(super) fn end_worker(&mut self, index: usize) {
        let worker = &mut self.workers[index];
        let Some(machine) = worker.machine.take() else { return };
        self.oracle.worker_lost(machine.inventory().attempts.iter().map(|(task, ..)| *task));
        worker.store.clear();
        worker.executors.ranks().for_each(|rank| self.oracle.attempts.abandon(rank));
        let (host, noticed) = (worker.host, Duration::from_millis(if worker.vanished { 60_000 } else { 10 }));
        if let Some(link) = worker.link {
            self.cut(link, noticed);
        }
        let downtime = self.up_to(Duration::from_secs(3));
        self.plan(downtime, Action::WorkerStart(host));
    }

    /// Puts the action off, if the worker is frozen.
    fn unless_frozen(&mut self, index: usize, action: Action) -> Option<Action> {
        let worker = &self.workers[index];
        worker.machine.as_ref()?;
        if self.now < worker.frozen_until {
            self.plan(worker.frozen_until - self.now, action);
            return None;
        }
        Some(action)
    }

    pub(super) fn worker_hears(&mut self, index: usize, link: LinkId, messages: Vec<ToWorker>) -> Check {
        let heard = self.unless_frozen(index, Action::ToWorker(link, index, messages));
        let Some(Action::ToWorker(.., messages)) = heard.filter(|_| self.workers[index].link == Some(link))
        else {
            return Ok(());
        };
        for message in messages {
            self.workers[index].welcomed |= matches!(message, ToWorker::Welcome { .. });
            self.feed(index, Event::Scheduler(message), None)?;
        }
        self.tick_worker(index)
    }

    pub(super) fn worker_acts(&mut self, index: usize, action: WorkerAction) -> Check {
        let Some(Action::Worker(_, action)) = self.unless_frozen(index, Action::Worker(index, action)) else {
            return Ok(());
        };
        let worker = &mut self.workers[index];
        match action {
            WorkerAction::Dial => self.dial(index)?,
            WorkerAction::LinkLost(link) if worker.link == Some(link) => {
                (worker.link, worker.welcomed) = (None, false);
                self.plan(Duration::ZERO, Action::Worker(index, WorkerAction::Dial));
                self.feed(index, Event::LinkLost, None)?;
            }
            WorkerAction::LinkLost(_) => {}
            WorkerAction::Heartbeat => {
                if worker.welcomed {
                    self.tell_scheduler(index, vec![FromWorker::Heartbeat(Usage::default())]);
                }
                self.plan(HEARTBEAT, Action::Worker(index, WorkerAction::Heartbeat));
                return Ok(());
            }
            WorkerAction::Timer => worker.timer = worker.timer.filter(|timer| *timer > self.now),
            WorkerAction::Launched(lane) => self.executor_ready(index, lane),
            WorkerAction::Closed(lane) => self.kill_executor(index, lane, false),
            WorkerAction::Evacuated(lane, task) => {
                let value = worker.store.get(&task).filter(|_| worker.executors.processes().contains(&lane));
                if let Some(value) = value.map(|value| Value { resident: false, ..*value }) {
                    let outcome = worker.lacks_room(self.now, value).map_or(Ok(value.info()), Err);
                    self.feed(index, Event::Evacuated { lane, task, outcome }, Some(value))?;
                }
            }
            WorkerAction::JobEnds(lane, ticket) => self.job_ends(index, lane, ticket)?,
            WorkerAction::ReadReports(lane) => self.read_reports(index, lane)?,
            WorkerAction::Fetched(fetch, peer, tasks) => self.fetched(index, fetch, peer, tasks)?,
            WorkerAction::Feed(event) => self.feed(index, event, None)?,
            WorkerAction::Put(task, number) if worker.welcomed && self.now >= worker.full_until => {
                let value = Value { number, size_bytes: 100_000, resident: false };
                self.feed(index, Event::Arrived { fetch: None, task, result: value.info() }, Some(value))?;
            }
            WorkerAction::Put(..) => {}
        }
        self.tick_worker(index)
    }

    fn dial(&mut self, index: usize) -> Check {
        let worker = &mut self.workers[index];
        let Some(machine) = worker
            .machine
            .as_ref()
            .filter(|_| self.scheduler.machine.is_some() && self.now >= worker.cut_off_until)
        else {
            self.plan(Duration::from_millis(200), Action::Worker(index, WorkerAction::Dial));
            return Ok(());
        };
        let hello = WorkerHello {
            spec: worker.spec.clone(),
            resumes: machine.cluster(),
            inventory: machine.inventory(),
        };
        let link = self.network.open(End::Worker(index));
        worker.link = Some(link);
        self.send(link, Action::ToScheduler(link, scheduler::Event::WorkerOpened(link, hello.into())));
        self.feed(index, Event::Dialled, None)
    }

    fn fetched(&mut self, index: usize, fetch: FetchId, peer: WorkerId, tasks: Vec<TaskId>) -> Check {
        let source = self.workers.iter().position(|other| other.id() == peer && other.answers(self.now));
        for task in tasks {
            let found = source.and_then(|source| self.workers[source].store.get(&task));
            if let Some(value) = found.map(|value| Value { resident: false, ..*value })
                && self.workers[index].fetches.contains(&fetch)
                && self.workers[index].answers(self.now)
            {
                let event = match self.workers[index].lacks_room(self.now, value) {
                    Some(failure) => Event::Unfetchable { fetch, task, failure },
                    None => Event::Arrived { fetch: Some(fetch), task, result: value.info() },
                };
                self.feed(index, event, Some(value))?;
            }
        }
        if self.workers[index].fetches.remove(&fetch) {
            self.feed(index, Event::FetchEnded(fetch), None)
        } else {
            Ok(())
        }
    }

    pub(super) fn tick_worker(&mut self, index: usize) -> Check {
        self.feed(index, Event::Tick, None)?;
        let worker = &mut self.workers[index];
        let Some(machine) = &worker.machine else { return Ok(()) };
        machine.validate().map_err(|fault| format!("in {}, {fault}", worker.spec.name))?;
        if let Some(deadline) =
            machine.next_deadline().filter(|deadline| worker.timer.is_none_or(|timer| *deadline < timer))
        {
            worker.timer = Some(deadline);
            let delay = deadline.saturating_sub(self.now).max(Duration::from_micros(10));
            self.plan(delay, Action::Worker(index, WorkerAction::Timer));
        }
        Ok(())
    }

    /// Gives the machine an event, with the value that comes with it, and carries out what it says.
    pub(super) fn feed(&mut self, index: usize, event: Event, value: Option<Value>) -> Check {
        let Some(machine) = &mut self.workers[index].machine else { return Ok(()) };
        let (mut instructions, mut reports, mut answers) = (Vec::new(), Vec::new(), Vec::new());
        machine.handle(self.now, event, &mut instructions);
        for instruction in instructions {
            if self.trace && !matches!(instruction, Instruction::Tell(_)) {
                println!("{:>14} worker {index}: {instruction:?}", "");
            }
            let worker = &mut self.workers[index];
            match instruction {
                Instruction::Tell(report) => reports.push(report),
                Instruction::Keep(task) => drop(
                    worker.store.insert(task, value.ok_or("a worker kept a value that it was not given")?),
                ),
                Instruction::Drop(task) => drop(worker.store.remove(&task)),
                Instruction::Launch(lane) => self.launch(index, lane),
                Instruction::Send(dispatch) => self.send_job(index, dispatch)?,
                Instruction::Withdraw(lane, ticket) => answers.extend(self.withdraw(index, lane, ticket)),
                Instruction::Interrupt(lane, ticket) => self.interrupt(index, lane, ticket)?,
                Instruction::Kill(lane) => self.kill_executor(index, lane, false),
                Instruction::Forget(_) => {}
                Instruction::Dedicate { lane, grant, .. } => self.dedicate(index, lane, grant)?,
                Instruction::Evacuate(lane, task) => {
                    let delay = self.up_to(Duration::from_millis(100));
                    self.plan(delay, Action::Worker(index, WorkerAction::Evacuated(lane, task)));
                }
                Instruction::Close(lane) => {
                    let delay = self.up_to(Duration::from_millis(500));
                    self.plan(delay, Action::Worker(index, WorkerAction::Closed(lane)));
                }
                Instruction::Fetch { id, peer, tasks } => {
                    worker.fetches.insert(id);
                    let delay = self.up_to(2 * self.faults.longest_delay);
                    self.plan(delay, Action::Worker(index, WorkerAction::Fetched(id, peer.id, tasks)));
                }
                Instruction::AbortFetch(id) => drop(worker.fetches.remove(&id)),
                Instruction::End { reason, refused: true } => {
                    return Err(format!("a worker was refused: {reason}"));
                }
                Instruction::End { .. } => self.end_worker(index),
            }
        }
        self.tell_scheduler(index, reports);
        answers.into_iter().try_for_each(|answer| self.feed(index, answer, None))
    }

    fn tell_scheduler(&mut self, index: usize, reports: Vec<FromWorker>) {
        if let Some(link) = self.workers[index].link.filter(|_| !reports.is_empty()) {
            self.send(link, Action::ToScheduler(link, scheduler::Event::FromWorker(link, reports)));
        }
    }
}
