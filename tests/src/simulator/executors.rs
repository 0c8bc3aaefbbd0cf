//! Executors: a queue, threads that take from it, and reports that are read late.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use whimbrel_protocol::{
    TaskId,
    message::{Failure, FailureKind, GPU, Rank, ResultInfo, Runtime},
};
use whimbrel_worker::machine::{Dispatch, Event, Grant, Lane, Report, Supply, Ticket};

use super::{
    Action, Check, WorkerAction, World,
    gangs::{ECHO, Meeting, marked},
    oracle::{Behaviour, NodeId},
    workers::RESOURCE,
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Value {
    pub number: u64,
    pub size_bytes: u64,
    pub resident: bool,
}

impl Value {
    pub(super) fn info(self) -> ResultInfo {
        let inline = self.is_small().then(|| self.number.to_le_bytes()[..].into());
        ResultInfo { size_bytes: self.size_bytes, resident: self.resident, inline }
    }

    fn is_small(self) -> bool {
        self.size_bytes == 8 && !self.resident
    }
}

pub(super) fn number_in(bytes: &[u8]) -> Result<u64, String> {
    bytes.try_into().map(u64::from_le_bytes).map_err(|_| "a payload is not what was sent".into())
}

struct Job {
    ticket: Ticket,
    task: TaskId,
    node: NodeId,
    /// Each a value, or the job that makes it.
    inputs: Vec<Result<u64, Ticket>>,
    grant: Option<Grant>,
    interrupted: bool,
}

impl Job {
    fn rank(&self) -> Option<&Rank> {
        self.grant.as_ref()?.rank.as_deref()
    }
}

#[derive(Default)]
struct Executor {
    ready: bool,
    /// Present for as long as a dedicated executor lives.
    grant: Option<Grant>,
    queue: VecDeque<Job>,
    running: Vec<Job>,
    outputs: BTreeMap<Ticket, u64>,
    reports: VecDeque<(Report, Option<Value>)>,
}

#[derive(Default)]
pub(super) struct Executors(BTreeMap<Lane, Executor>);

impl Executors {
    /// Those that live and can be killed.
    pub(super) fn processes(&self) -> Vec<Lane> {
        let live =
            self.0.iter().filter(|(lane, executor)| **lane == Lane::Python || executor.grant.is_some());
        live.map(|(lane, _)| *lane).collect()
    }

    pub(super) fn ranks(&self) -> impl Iterator<Item = &Rank> {
        self.0.values().flat_map(|executor| &executor.running).filter_map(Job::rank)
    }

    /// A device goes to another executor only once the last on it has ended.
    fn check_devices(&self) -> Check {
        let mut owners = BTreeMap::new();
        for (lane, executor) in &self.0 {
            let grants = executor.grant.iter().chain(executor.running.iter().flat_map(|job| &job.grant));
            for device in grants.flat_map(|grant| &grant.devices) {
                if owners.insert(device, lane).is_some_and(|other| other != lane) {
                    return Err(format!("two executors have device {device}"));
                }
            }
        }
        Ok(())
    }

    /// All that was sent and has not been reported on, since any of it may start at any moment.
    pub(super) fn tasks(&self) -> impl Iterator<Item = TaskId> {
        self.0
            .values()
            .flat_map(|executor| executor.running.iter().chain(&executor.queue))
            .map(|job| job.task)
    }
}

impl World {
    fn executor(&mut self, worker: usize, lane: Lane) -> &mut Executor {
        self.workers[worker].executors.0.entry(lane).or_default()
    }

    fn report(&mut self, worker: usize, lane: Lane, report: Report, value: Option<Value>) {
        let reports = &mut self.executor(worker, lane).reports;
        reports.push_back((report, value));
        if reports.len() == 1 {
            let delay = self.up_to(Duration::from_millis(5));
            self.plan(delay, Action::Worker(worker, WorkerAction::ReadReports(lane)));
        }
    }

    pub(super) fn read_reports(&mut self, worker: usize, lane: Lane) -> Check {
        for (report, value) in std::mem::take(&mut self.executor(worker, lane).reports) {
            self.feed(worker, Event::Executor(lane, report), value)?;
        }
        Ok(())
    }

    pub(super) fn launch(&mut self, worker: usize, lane: Lane) {
        // What was sent to the last one, before its death was known, went nowhere.
        self.executor(worker, lane).queue.clear();
        let delay = self.up_to(Duration::from_millis(200));
        self.plan(delay, Action::Worker(worker, WorkerAction::Launched(lane)));
    }

    pub(super) fn dedicate(&mut self, worker: usize, lane: Lane, grant: Grant) -> Check {
        self.launch(worker, lane);
        self.executor(worker, lane).grant = Some(grant);
        self.workers[worker].executors.check_devices()
    }

    pub(super) fn executor_ready(&mut self, worker: usize, lane: Lane) {
        self.executor(worker, lane).ready = true;
        self.report(worker, lane, Report::Ready { versions: BTreeMap::new() }, None);
        self.start_jobs(worker, lane);
    }

    pub(super) fn send_job(&mut self, worker: usize, dispatch: Dispatch) -> Check {
        let Dispatch { lane, ticket, task, arguments, inputs, grant, .. } = dispatch;
        let node = NodeId(number_in(&arguments)? as usize);
        let stored =
            |input: TaskId| self.workers[worker].store.get(&input).ok_or("a job's input is not in the store");
        let resolve = |(input, supply)| match supply {
            Supply::Stored => Ok(Ok(stored(input)?.number)),
            Supply::Inline(bytes) => number_in(&bytes).map(Ok),
            Supply::Prior(ticket) => Ok(Err(ticket)),
        };
        let inputs: Vec<_> = inputs.into_iter().map(resolve).collect::<Result<_, String>>()?;
        if lane == Lane::Constant {
            let value = match self.oracle[node].runtime {
                Runtime::List => self.oracle.list(node, &Vec::from_iter(inputs.into_iter().flatten()))?,
                _ => self.oracle.run(node, &[]),
            };
            self.report(
                worker,
                lane,
                Report::Finished { ticket, result: value.info(), duration_us: 0 },
                Some(value),
            );
            return Ok(());
        }
        let executor = self.executor(worker, lane);
        let grant = grant.map(|grant| *grant).or(executor.grant.clone());
        executor.queue.push_back(Job { ticket, task, node, inputs, grant, interrupted: false });
        self.start_jobs(worker, lane);
        self.check_bookings(worker)
    }

    fn start_jobs(&mut self, worker: usize, lane: Lane) {
        let threads = self.workers[worker].spec.slots as usize;
        loop {
            let executor = self.executor(worker, lane);
            let is_pending = |prior: &Ticket| {
                executor.running.iter().chain(&executor.queue).any(|job| job.ticket == *prior)
            };
            let is_parked = |job: &Job| job.inputs.iter().any(|input| input.as_ref().is_err_and(is_pending));
            let next = executor.queue.iter().position(|job| !is_parked(job));
            let Some(mut job) = next
                .filter(|_| executor.ready && executor.running.len() < threads)
                .and_then(|at| executor.queue.remove(at))
            else {
                return;
            };
            for input in &mut job.inputs {
                *input = input.or_else(|prior| executor.outputs.get(&prior).copied().ok_or(prior));
            }
            let (ticket, node) = (job.ticket, job.node);
            if job.inputs.iter().any(Result::is_err) {
                self.report(worker, lane, Report::Bounced(ticket), None);
                continue;
            }
            let rank = job.rank().cloned();
            executor.running.push(job);
            rank.iter().for_each(|rank| self.oracle.attempts.start(rank));
            self.report(worker, lane, Report::Started(ticket), None);
            self.plan(
                self.oracle[node].duration,
                Action::Worker(worker, WorkerAction::JobEnds(lane, ticket)),
            );
        }
    }

    /// No worker may run more than it offers, or what is restricted to another.
    fn check_bookings(&self, worker: usize) -> Check {
        let worker = &self.workers[worker];
        let running = || {
            worker
                .executors
                .0
                .values()
                .flat_map(|executor| &executor.running)
                .map(|job| &self.oracle[job.node].options)
        };
        let slots: u32 = running().map(|options| options.booking.slots).sum();
        let amount = |resources: &[(String, f64)], name| -> f64 {
            resources.iter().filter(|(other, _)| other == name).map(|(_, amount)| amount).sum()
        };
        let is_overbooked = |name| {
            running().map(|options| amount(&options.booking.resources, name)).sum::<f64>()
                > amount(&worker.spec.resources, name)
        };
        for job in worker.executors.0.values().flat_map(|executor| &executor.running) {
            let gpus = amount(&self.oracle[job.node].options.booking.resources, GPU);
            if gpus > 0.0
                && job.grant.as_ref().is_none_or(|grant| grant.devices.len() != gpus.ceil() as usize)
            {
                return Err(format!("task {} booked GPU={gpus}, and has {:?}", job.task.0, job.grant));
            }
        }
        worker.executors.check_devices()?;
        let misplaced =
            running().any(|options| options.workers.iter().any(|host| *host != worker.spec.hostname));
        if slots > worker.spec.slots || is_overbooked(RESOURCE) || is_overbooked(GPU) || misplaced {
            return Err(format!("{} runs {:?}", worker.spec.name, running().collect::<Vec<_>>()));
        }
        Ok(())
    }

    pub(super) fn job_ends(&mut self, worker: usize, lane: Lane, ticket: Ticket) -> Check {
        let running = &self.workers[worker].executors.0[&lane].running;
        let Some(position) = running.iter().position(|job| job.ticket == ticket) else { return Ok(()) };
        let (task, node) = (running[position].task, running[position].node);
        match running[position].rank().map_or(Meeting::GoesOn, |rank| self.oracle.attempts.meet(rank)) {
            Meeting::GoesOn => {}
            // Nothing can kill a Rust function, so one that waits looks whether it is to stop.
            Meeting::Waits if running[position].interrupted && lane == Lane::Native => {
                return self.job_fails(worker, lane, position, FailureKind::Raised, "interrupted");
            }
            Meeting::Waits => {
                self.plan(
                    Duration::from_millis(100),
                    Action::Worker(worker, WorkerAction::JobEnds(lane, ticket)),
                );
                return Ok(());
            }
            Meeting::Echoes => return self.job_fails(worker, lane, position, FailureKind::Echo, ECHO),
        }
        let behaviour = self.oracle.behaviour(node, task)?;
        if behaviour == Behaviour::Crashes {
            self.kill_executor(worker, lane, true);
            return Ok(());
        }
        if behaviour == Behaviour::Raises {
            return self.job_fails(worker, lane, position, FailureKind::Raised, "it raised");
        }
        let job = self.executor(worker, lane).running.remove(position);
        if let Some(failure) = self.workers[worker].lacks_room(self.now, self.oracle[node].value) {
            self.report(worker, lane, Report::Failed { ticket, failure }, None);
        } else {
            let value = self.oracle.run(node, &job.inputs.iter().flatten().copied().collect::<Vec<_>>());
            let value = marked(value, job.rank());
            if value.is_small() {
                self.executor(worker, lane).outputs.insert(ticket, value.number);
            }
            let duration_us = self.oracle[node].duration.as_micros() as u64;
            self.report(
                worker,
                lane,
                Report::Finished { ticket, result: value.info(), duration_us },
                Some(value),
            );
        }
        self.start_jobs(worker, lane);
        self.check_bookings(worker)
    }

    fn job_fails(
        &mut self,
        worker: usize,
        lane: Lane,
        position: usize,
        kind: FailureKind,
        message: &str,
    ) -> Check {
        let job = self.executor(worker, lane).running.remove(position);
        job.rank().into_iter().for_each(|rank| self.oracle.attempts.abandon(rank));
        self.report(
            worker,
            lane,
            Report::Failed { ticket: job.ticket, failure: Failure::shared(kind, message) },
            None,
        );
        self.start_jobs(worker, lane);
        self.check_bookings(worker)
    }

    pub(super) fn withdraw(&mut self, worker: usize, lane: Lane, ticket: Ticket) -> Option<Event> {
        let queue = &mut self.executor(worker, lane).queue;
        queue.remove(queue.iter().position(|job| job.ticket == ticket)?);
        self.start_jobs(worker, lane);
        Some(Event::Executor(lane, Report::Withdrawn(ticket)))
    }

    /// Half of the time the code takes no notice.
    pub(super) fn interrupt(&mut self, worker: usize, lane: Lane, ticket: Ticket) -> Check {
        let heeds = self.rng.bool();
        let running = &mut self.executor(worker, lane).running;
        let Some(position) = running.iter().position(|job| job.ticket == ticket) else { return Ok(()) };
        running[position].interrupted = true;
        if heeds {
            self.job_fails(worker, lane, position, FailureKind::Raised, "interrupted")
        } else {
            Ok(())
        }
    }

    /// `by_accident` says that the worker did not ask for it.
    pub(super) fn kill_executor(&mut self, worker: usize, lane: Lane, by_accident: bool) {
        let executor = self.executor(worker, lane);
        if by_accident && !executor.ready {
            return;
        }
        let Executor { running, reports, .. } = std::mem::take(executor);
        executor.reports = reports;
        running.iter().filter_map(Job::rank).for_each(|rank| self.oracle.attempts.abandon(rank));
        self.oracle.executor_lost(running.iter().map(|job| job.task).filter(|_| by_accident));
        let is_its_launch = |action: &Action| matches!(action, Action::Worker(at, WorkerAction::Launched(of)) if (*at, *of) == (worker, lane));
        self.agenda.retain(|_, action| !is_its_launch(action));
        let started = running.iter().map(|job| job.ticket).collect();
        self.report(worker, lane, Report::Died { cause: "was killed by SIGKILL".into(), started }, None);
    }
}
