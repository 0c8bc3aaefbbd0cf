//! Executors: a queue, threads that take from it, and reports that are read late.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use whimbrel_protocol::{
    TaskId,
    message::{Failure, FailureKind, ResultInfo},
};
use whimbrel_worker::machine::{Dispatch, Event, Lane, Report, Supply, Ticket};

use super::{
    Action, Check, WorkerAction, World,
    oracle::{Behaviour, NodeId},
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
}

#[derive(Default)]
struct Executor {
    ready: bool,
    queue: VecDeque<Job>,
    running: Vec<Job>,
    outputs: BTreeMap<Ticket, u64>,
    reports: VecDeque<(Report, Option<Value>)>,
}

#[derive(Default)]
pub(super) struct Executors(BTreeMap<Lane, Executor>);

impl Executors {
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

    pub(super) fn executor_ready(&mut self, worker: usize, lane: Lane) {
        self.executor(worker, lane).ready = true;
        self.report(worker, lane, Report::Ready { versions: BTreeMap::new() }, None);
        self.start_jobs(worker, lane);
    }

    pub(super) fn send_job(&mut self, worker: usize, dispatch: Dispatch) -> Check {
        let Dispatch { lane, ticket, task, arguments, inputs, .. } = dispatch;
        let node = NodeId(number_in(&arguments)? as usize);
        if lane == Lane::Constant {
            let value = self.oracle.run(node, &[]);
            self.report(
                worker,
                lane,
                Report::Finished { ticket, result: value.info(), duration_us: 0 },
                Some(value),
            );
            return Ok(());
        }
        let stored =
            |input: TaskId| self.workers[worker].store.get(&input).ok_or("a job's input is not in the store");
        let resolve = |(input, supply)| match supply {
            Supply::Stored => Ok(Ok(stored(input)?.number)),
            Supply::Inline(bytes) => number_in(&bytes).map(Ok),
            Supply::Prior(ticket) => Ok(Err(ticket)),
        };
        let inputs = inputs.into_iter().map(resolve).collect::<Result<_, String>>()?;
        self.executor(worker, lane).queue.push_back(Job { ticket, task, node, inputs });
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
            executor.running.push(job);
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
        let licences = running().filter(|options| !options.booking.resources.is_empty()).count();
        let misplaced =
            running().any(|options| options.workers.iter().any(|host| *host != worker.spec.hostname));
        if slots > worker.spec.slots || licences > worker.spec.resources.len() || misplaced {
            return Err(format!("{} runs {:?}", worker.spec.name, running().collect::<Vec<_>>()));
        }
        Ok(())
    }

    pub(super) fn job_ends(&mut self, worker: usize, lane: Lane, ticket: Ticket) -> Check {
        let running = &self.workers[worker].executors.0[&lane].running;
        let Some(position) = running.iter().position(|job| job.ticket == ticket) else { return Ok(()) };
        let (task, node) = (running[position].task, running[position].node);
        let behaviour = self.oracle.behaviour(node, task)?;
        if behaviour == Behaviour::Crashes {
            self.kill_executor(worker, lane, true);
            return Ok(());
        }
        let job = self.executor(worker, lane).running.remove(position);
        if behaviour == Behaviour::Raises {
            self.report(
                worker,
                lane,
                Report::Failed { ticket, failure: Failure::shared(FailureKind::Raised, "it raised") },
                None,
            );
        } else if let Some(failure) = self.workers[worker].lacks_room(self.now, self.oracle[node].value) {
            self.report(worker, lane, Report::Failed { ticket, failure }, None);
        } else {
            let value = self.oracle.run(node, &job.inputs.into_iter().flatten().collect::<Vec<_>>());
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
        if let Some(position) = running.iter().position(|job| job.ticket == ticket).filter(|_| heeds) {
            running.remove(position);
            self.report(
                worker,
                lane,
                Report::Failed { ticket, failure: Failure::shared(FailureKind::Raised, "interrupted") },
                None,
            );
            self.start_jobs(worker, lane);
        }
        self.check_bookings(worker)
    }

    /// `by_accident` says that the worker did not ask for it.
    pub(super) fn kill_executor(&mut self, worker: usize, lane: Lane, by_accident: bool) {
        let executor = self.executor(worker, lane);
        if by_accident && !executor.ready {
            return;
        }
        let Executor { running, reports, .. } = std::mem::take(executor);
        executor.reports = reports;
        self.oracle.executor_lost(running.iter().map(|job| job.task).filter(|_| by_accident));
        let is_its_launch = |action: &Action| matches!(action, Action::Worker(at, WorkerAction::Launched(of)) if (*at, *of) == (worker, lane));
        self.agenda.retain(|_, action| !is_its_launch(action));
        let started = running.iter().map(|job| job.ticket).collect();
        self.report(worker, lane, Report::Died { cause: "was killed by SIGKILL".into(), started }, None);
    }
}
