//! A machine, the events of a test in few words, and its instructions as short lines.

use std::{collections::HashMap, sync::Arc, time::Duration};

use whimbrel_protocol::{
    Address, Attempt, Blob, ClusterId, Digest, FunctionId, KeySpec, TaskId, WorkerId,
    message::{
        Assignment, Contact, Failure, FailureKind, FromWorker, Function, GangToken, Input, Options, Outcome,
        Precedence, Rank, ResultInfo, Runtime, Source, ToWorker,
    },
};
use whimbrel_worker::machine::{Config, Event, FetchId, Instruction, Lane, Machine, Report, Supply, Ticket};

const RUNTIMES: [Runtime; 3] = [Runtime::Python, Runtime::Native, Runtime::Constant];

pub(crate) struct Dialogue {
    pub(crate) machine: Machine,
    pub(crate) cluster: ClusterId,
    pub(crate) last_fetch: FetchId,
    now: Duration,
    jobs: HashMap<u64, (Lane, Ticket)>,
    lines: Vec<String>,
}

/// A Python task of unknown duration, whose precedence is its number.
pub(crate) fn task(number: u64) -> Task {
    Task(Assignment {
        task: TaskId(number),
        attempt: Attempt(0),
        key: KeySpec::Unique,
        function: FunctionId(0),
        arguments: Blob::default(),
        inputs: Vec::new(),
        precedence: Precedence(0, number),
        options: None,
        alone: false,
        expected_us: None,
        rank: None,
    })
}

pub(crate) struct Task(Assignment);

impl Task {
    pub(crate) fn taking_us(self, expected_us: u32) -> Self {
        Self(Assignment { expected_us: Some(expected_us), ..self.0 })
    }

    pub(crate) fn on(self, runtime: Runtime) -> Self {
        let function = FunctionId(RUNTIMES.iter().position(|other| *other == runtime).unwrap() as u32);
        Self(Assignment { function, ..self.0 })
    }

    pub(crate) fn in_gang(self) -> Self {
        let rank = Rank {
            token: GangToken(Digest(0, 0)),
            rank: 0,
            size: 1,
            local_rank: 0,
            local_size: 1,
            hosts: [Default::default()].into(),
            topology: Default::default(),
            framework: None,
        };
        Self(Assignment { rank: Some(rank.into()), ..self.0 })
    }

    pub(crate) fn alone(self) -> Self {
        Self(Assignment { alone: true, ..self.0 })
    }

    pub(crate) fn with(self, change: impl FnOnce(&mut Options)) -> Self {
        let mut options = Options::default();
        change(&mut options);
        Self(Assignment { options: Some(Arc::new(options)), ..self.0 })
    }

    pub(crate) fn after(mut self, input: u64) -> Self {
        self.0.inputs.push(Input { task: TaskId(input), source: Source::Local });
        self
    }

    pub(crate) fn fetching(mut self, input: u64, size_bytes: u64, holders: &[WorkerId]) -> Self {
        let source = Source::Remote { size_bytes, holders: holders.into() };
        self.0.inputs.push(Input { task: TaskId(input), source });
        self
    }
}

pub(crate) fn small() -> ResultInfo {
    ResultInfo { size_bytes: 8, resident: false, inline: None }
}

impl Dialogue {
    /// A welcomed worker whose executors are up.
    pub(crate) fn new(slots: u32) -> Self {
        let mut dialogue = Self {
            machine: Machine::new(Config { slots, runs_python: true, can_kill: true, gpus: 2 }),
            cluster: ClusterId::random(),
            last_fetch: FetchId(0),
            now: Duration::ZERO,
            jobs: HashMap::new(),
            lines: Vec::new(),
        };
        dialogue.feed([Event::Dialled]).expect(&["launch Python", "launch Native"]);
        dialogue.ready(Lane::Python).ready(Lane::Native);
        dialogue.welcome(dialogue.cluster).expect(&["versions", "heartbeat"]);
        dialogue
    }

    pub(crate) fn welcome(&mut self, cluster: ClusterId) -> &mut Self {
        let definitions = RUNTIMES.into_iter().zip(0..).map(|(runtime, id)| ToWorker::Define {
            id: FunctionId(id),
            function: Arc::new(Function::new(runtime, "f", Blob::default(), Blob::default())),
        });
        self.feed([ToWorker::Welcome { cluster }].into_iter().chain(definitions).map(Event::Scheduler))
    }

    pub(crate) fn feed(&mut self, events: impl IntoIterator<Item = Event>) -> &mut Self {
        for event in events.into_iter().chain([Event::Tick]) {
            let mut out = Vec::new();
            self.machine.handle(self.now, event, &mut out);
            self.machine.validate().unwrap();
            let lines: Vec<_> = out.into_iter().map(|instruction| self.spell(instruction)).collect();
            self.lines.extend(lines);
        }
        assert!(
            self.machine.next_deadline().is_none_or(|deadline| deadline > self.now),
            "a timer would spin"
        );
        self
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, lines: &[&str]) -> &mut Self {
        assert_eq!(self.take(), lines);
        self
    }

    pub(crate) fn take(&mut self) -> Vec<String> {
        std::mem::take(&mut self.lines)
    }

    /// Lets time pass, ticking only at the deadlines that the machine names.
    pub(crate) fn wait_ms(&mut self, milliseconds: u64) -> &mut Self {
        let end = self.now + Duration::from_millis(milliseconds);
        while let Some(deadline) = self.machine.next_deadline().filter(|deadline| *deadline <= end) {
            self.now = deadline;
            self.feed([]);
        }
        self.now = end;
        self
    }

    /// For tests that are about something else than the reports of running tasks.
    pub(crate) fn skip_running(&mut self) -> &mut Self {
        self.lines.retain(|line| !line.starts_with("running"));
        self
    }

    pub(crate) fn say(&mut self, message: ToWorker) -> &mut Self {
        self.feed([Event::Scheduler(message)])
    }

    pub(crate) fn assign(&mut self, tasks: impl IntoIterator<Item = Task>) -> &mut Self {
        self.feed(tasks.into_iter().map(|task| Event::Scheduler(ToWorker::Assign(task.0))))
    }

    /// For so many tasks that checking the invariants after each would take long.
    pub(crate) fn assign_unchecked(&mut self, tasks: impl IntoIterator<Item = Task>) -> &mut Self {
        let mut out = Vec::new();
        for task in tasks {
            self.machine.handle(self.now, Event::Scheduler(ToWorker::Assign(task.0)), &mut out);
        }
        assert_eq!(out, []);
        self.feed([])
    }

    pub(crate) fn take_back(&mut self, task: u64) -> &mut Self {
        self.say(ToWorker::TakeBack { task: TaskId(task), attempt: Attempt(0) })
    }

    pub(crate) fn stop(&mut self, task: u64) -> &mut Self {
        self.say(ToWorker::Stop { task: TaskId(task), attempt: Attempt(0) })
    }

    pub(crate) fn peer(&mut self, name: &str) -> WorkerId {
        let id = WorkerId::random();
        self.say(ToWorker::Peer(Contact { id, address: Address::Inproc(name.into()), local: None }));
        id
    }

    pub(crate) fn arrive(&mut self, task: u64) -> &mut Self {
        self.feed([Event::Arrived { fetch: Some(self.last_fetch), task: TaskId(task), result: small() }])
    }

    pub(crate) fn end_fetch(&mut self) -> &mut Self {
        self.feed([Event::FetchEnded(self.last_fetch)])
    }

    pub(crate) fn ready(&mut self, lane: Lane) -> &mut Self {
        self.feed([Event::Executor(lane, Report::Ready { versions: Default::default() })])
    }

    /// One batch of reports, each on the task's latest job.
    pub(crate) fn report(&mut self, tasks: &[u64], report: impl Fn(Ticket) -> Report) -> &mut Self {
        let events: Vec<_> =
            tasks.iter().map(|task| Event::Executor(self.jobs[task].0, report(self.jobs[task].1))).collect();
        self.feed(events)
    }

    pub(crate) fn start(&mut self, task: u64) -> &mut Self {
        self.report(&[task], Report::Started)
    }

    pub(crate) fn finish_in(&mut self, task: u64, duration_us: u64) -> &mut Self {
        self.report(&[task], |ticket| Report::Finished { ticket, result: small(), duration_us })
    }

    /// It took long, so its function does not count as quick.
    pub(crate) fn finish(&mut self, task: u64) -> &mut Self {
        self.finish_in(task, 3_000)
    }

    pub(crate) fn finish_resident(&mut self, task: u64) -> &mut Self {
        let result = || ResultInfo { resident: true, ..small() };
        self.report(&[task], |ticket| Report::Finished { ticket, result: result(), duration_us: 3_000 })
    }

    pub(crate) fn fail(&mut self, task: u64) -> &mut Self {
        self.report(&[task], |ticket| Report::Failed {
            ticket,
            failure: Failure::shared(FailureKind::Raised, ""),
        })
    }

    pub(crate) fn die(&mut self, lane: Lane, started: &[u64]) -> &mut Self {
        let started = started.iter().map(|task| self.jobs[task].1).collect();
        self.feed([Event::Executor(lane, Report::Died { cause: "was killed by SIGSEGV".into(), started })])
    }

    fn task_of(&self, ticket: Ticket) -> u64 {
        *self.jobs.iter().find(|(_, job)| job.1 == ticket).expect("an unknown ticket").0
    }

    fn spell(&mut self, instruction: Instruction) -> String {
        let numbers =
            |tasks: Vec<TaskId>| format!("{:?}", tasks.iter().map(|task| task.0).collect::<Vec<_>>());
        match instruction {
            Instruction::Send(job) => {
                self.jobs.insert(job.task.0, (job.lane, job.ticket));
                let priors = job.inputs.iter().filter_map(|(_, supply)| match supply {
                    Supply::Prior(ticket) => Some(format!(" behind {}", self.task_of(*ticket))),
                    _ => None,
                });
                format!("send {}{}", job.task.0, priors.collect::<String>())
            }
            Instruction::Keep(task) => format!("keep {}", task.0),
            Instruction::Drop(task) => format!("drop {}", task.0),
            Instruction::Launch(lane) => format!("launch {lane:?}"),
            Instruction::Dedicate { lane, grant, .. } => format!("launch {lane:?} on {:?}", grant.devices),
            Instruction::Evacuate(_, task) => format!("evacuate {}", task.0),
            Instruction::Close(lane) => format!("close {lane:?}"),
            Instruction::Kill(lane) => format!("kill {lane:?}"),
            Instruction::Withdraw(_, ticket) => format!("withdraw {}", self.task_of(ticket)),
            Instruction::Interrupt(_, ticket) => format!("interrupt {}", self.task_of(ticket)),
            Instruction::Forget(_) => "forget".into(),
            Instruction::Fetch { id, peer, tasks } => {
                self.last_fetch = id;
                format!("fetch {} from {}", numbers(tasks), peer.address)
            }
            Instruction::AbortFetch(_) => "abort".into(),
            Instruction::End { reason, .. } => format!("end: {reason}"),
            Instruction::Tell(FromWorker::Ended { task, outcome, .. }) => match outcome {
                Outcome::Finished { .. } => format!("finished {}", task.0),
                Outcome::Failed(failure) => format!("failed {} {:?}", task.0, failure.kind),
                Outcome::Crashed { failure, alone: true } => format!("crashed {} alone: {failure}", task.0),
                Outcome::Crashed { .. } => format!("crashed {}", task.0),
                Outcome::Returned => format!("returned {}", task.0),
            },
            Instruction::Tell(FromWorker::Running { task, elapsed, .. }) => {
                format!("running {} {elapsed:?}", task.0)
            }
            Instruction::Tell(FromWorker::Seceded { task, seceded, .. }) => {
                format!("seceded {} {seceded}", task.0)
            }
            Instruction::Tell(FromWorker::Copied { task, .. }) => format!("copied {}", task.0),
            Instruction::Tell(FromWorker::CopyFailed { task, lasting }) => {
                format!("not copied {} {lasting}", task.0)
            }
            Instruction::Tell(FromWorker::Lost(tasks)) => format!("lost {}", numbers(tasks)),
            Instruction::Tell(FromWorker::Heartbeat(_)) => "heartbeat".into(),
            Instruction::Tell(FromWorker::Versions(_)) => "versions".into(),
            Instruction::Tell(other) => format!("{other:?}").to_lowercase(),
        }
    }
}

impl Drop for Dialogue {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.lines.is_empty(), "not expected: {:?}", self.lines);
    }
}
