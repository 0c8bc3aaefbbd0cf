//! One run in virtual time: a client, the links and the workers around a real machine, with a
//! stopwatch on that alone.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use whimbrel_protocol::{message::*, *};
use whimbrel_scheduler::machine::{
    Event, Instruction, LinkId, Machine, Settings, TICK,
    observe::{Scan, TaskFilter},
};

use crate::{
    graph::{Graph, Shape},
    worker::{Model, Worker},
};

pub(crate) const LATENCY_US: u64 = 100;
const CLIENT: LinkId = LinkId(u64::MAX);
/// As a client cuts its batches.
const BATCH_ROWS: u64 = 4096;
const ROW_BYTES: u64 = 64;
/// How many events that are due at once the machine handles before it is flushed.
const TURN_EVENTS: usize = 256;

/// At 1 GB/s.
pub(crate) fn transfer_us(size_bytes: u64) -> u64 {
    size_bytes / 1000
}

pub(crate) struct Figures {
    /// The time in the machine, from the first submit to the last release.
    pub busy: Duration,
    /// `None` if the client left before the end.
    pub makespan_us: Option<u64>,
    pub longest_turns: BTreeMap<&'static str, Duration>,
}

/// What is due at one instant.
#[derive(Default)]
struct Due {
    submits: bool,
    ticks: bool,
    events: Vec<Event>,
    workers: Vec<(usize, Vec<ToWorker>)>,
}

pub(crate) struct World<'a> {
    graph: &'a Graph,
    machine: Machine,
    model: Model,
    workers: Vec<Worker>,
    /// When each worker is due to be woken.
    alarms: Vec<u64>,
    now: u64,
    agenda: BTreeMap<u64, Due>,
    instructions: Vec<Instruction>,
    batches: u64,
    submitted: u64,
    released: u64,
    /// The outputs that the client has yet to hear of.
    awaited: u64,
    ended: u64,
    phase: &'static str,
    figures: Figures,
}

fn hello(number: u32) -> WorkerHello {
    let address = Address::tcp(format!("host-{number}"), 1);
    let spec = WorkerSpec {
        contact: Contact { id: WorkerId::random(), address, local: None },
        name: number.to_string(),
        hostname: format!("host-{number}"),
        pid: 1,
        slots: 1,
        memory_limit_bytes: Some(8 << 30),
        resources: Vec::new(),
        runs_python: true,
        native_functions: Vec::new(),
        local_directory: String::new(),
        time_left: None,
    };
    WorkerHello { spec, resumes: None, inventory: Inventory::default() }
}

impl<'a> World<'a> {
    pub(crate) fn new(graph: &'a Graph, workers: u32, task_us: u64, result_bytes: usize) -> Self {
        let inline = (result_bytes <= INLINE_RESULT_BYTES).then(|| vec![0; result_bytes].into());
        let result = ResultInfo { size_bytes: result_bytes as u64, resident: false, inline };
        let outputs = graph.layers.last().map_or(0, |layer| layer.end - layer.start);
        Self {
            graph,
            machine: Machine::new(Settings::default(), ClusterId::random()),
            model: Model { task_us, result, lost: None },
            workers: (0..workers).map(|_| Worker::default()).collect(),
            alarms: vec![0; workers as usize],
            now: 0,
            agenda: BTreeMap::new(),
            instructions: Vec::new(),
            batches: 0,
            submitted: 0,
            released: 0,
            awaited: outputs,
            ended: 0,
            phase: "join",
            figures: Figures { busy: Duration::ZERO, makespan_us: None, longest_turns: BTreeMap::new() },
        }
    }

    pub(crate) fn run(mut self, upset: bool) -> Figures {
        let victim = self.join();
        self.phase = "submit";
        self.figures.busy = Duration::ZERO;
        self.due(0).submits = true;
        self.due(0).ticks = true;
        if upset {
            let tasks = self.graph.len();
            self.run_until(|world| world.ended >= tasks / 2);
            self.query();
            self.phase = "lost_worker";
            self.model.lost = Some(victim);
            self.turn([Event::Closed(LinkId(0)), Event::WorkerDead(victim)]);
            self.run_until(|world| !world.machine.is_behind());
        } else {
            self.run_until(|world| world.awaited == 0);
            self.figures.makespan_us = Some(self.now);
            self.phase = "release";
            while self.released < self.graph.len() {
                let release = self.release(self.graph.len());
                let batch = self.batch(release.into_iter().collect());
                self.turn([batch]);
            }
        }
        self.phase = "release";
        self.turn([Event::FromClient(CLIENT, vec![FromClient::Goodbye])]);
        while self.machine.is_behind() {
            self.turn([]);
        }
        assert_eq!(self.machine.survey().counts, [0; 6], "tasks are left");
        self.figures
    }

    /// Gives the id of the first worker.
    fn join(&mut self) -> WorkerId {
        let hellos: Vec<_> = (0..self.workers.len() as u32).map(hello).collect();
        let first = hellos[0].spec.contact.id;
        for (link, hello) in (0..).zip(hellos) {
            self.turn([Event::WorkerOpened(LinkId(link), hello.into())]);
        }
        self.machine.take_sightings(Duration::ZERO);
        self.turn([Event::ClientOpened(CLIENT, ClientHello { id: ClientId::random(), resumes: None })]);
        let function = Arc::new(Function::new(Runtime::Python, "f", Blob::default(), Blob::default()));
        let define = self.batch(vec![Op::Define { id: FunctionId(0), function }]);
        self.turn([define]);
        first
    }

    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            let (now, due) = self.agenda.pop_first().expect("there is always a next tick");
            self.now = now;
            if due.submits {
                self.submit();
            }
            if due.ticks {
                self.tick();
            }
            let mut events = due.events.into_iter();
            while events.len() > 0 {
                self.turn(events.by_ref().take(TURN_EVENTS));
            }
            if self.machine.is_behind() {
                self.turn([]);
                self.due(1);
            }
            due.workers.into_iter().for_each(|(worker, messages)| self.wake(worker, messages));
        }
    }

    fn due(&mut self, delay_us: u64) -> &mut Due {
        self.agenda.entry(self.now + delay_us).or_default()
    }

    fn timed<T>(&mut self, work: impl FnOnce(&mut Machine) -> T) -> T {
        let began = Instant::now();
        let outcome = work(&mut self.machine);
        let took = began.elapsed();
        self.figures.busy += took;
        let longest = self.figures.longest_turns.entry(self.phase).or_default();
        *longest = took.max(*longest);
        outcome
    }

    fn turn(&mut self, events: impl IntoIterator<Item = Event>) {
        let (now, mut instructions) =
            (Duration::from_micros(self.now), std::mem::take(&mut self.instructions));
        self.timed(|machine| {
            events.into_iter().for_each(|event| machine.handle(now, event));
            machine.flush(&mut instructions);
        });
        for instruction in instructions.drain(..) {
            match instruction {
                Instruction::ToWorker(link, messages) => {
                    self.due(LATENCY_US).workers.push((link.0 as usize, messages))
                }
                Instruction::ToClient(_, messages) => messages.iter().for_each(|message| match message {
                    ToClient::Finished { .. } => self.awaited = self.awaited.saturating_sub(1),
                    ToClient::Failed { failure, .. } => panic!("a task failed: {failure}"),
                    _ => {}
                }),
                _ => {}
            }
        }
        self.instructions = instructions;
    }

    fn tick(&mut self) {
        let now = Duration::from_micros(self.now);
        self.turn([Event::Tick]);
        drop(self.timed(|machine| machine.take_sightings(now)));
        if self.now.is_multiple_of(1_000_000) {
            for link in u64::from(self.model.lost.is_some())..self.workers.len() as u64 {
                let beat = vec![FromWorker::Heartbeat(Usage::default())];
                self.due(LATENCY_US).events.push(Event::FromWorker(LinkId(link), beat));
            }
        }
        self.due(TICK.as_micros() as u64).ticks = true;
    }

    fn wake(&mut self, number: usize, messages: Vec<ToWorker>) {
        if number == 0 && self.model.lost.is_some() {
            return;
        }
        let (worker, now) = (&mut self.workers[number], self.now);
        messages.into_iter().for_each(|message| worker.hear(now, &self.model, message));
        let (next, reports) = (worker.work(now, &self.model), worker.reports(now));
        if let Some(next) = next.filter(|next| std::mem::replace(&mut self.alarms[number], *next) != *next) {
            self.due(next - now).workers.push((number, Vec::new()));
        }
        if let Some(reports) = reports {
            let is_end =
                |report: &&_| matches!(report, FromWorker::Ended { outcome: Outcome::Finished { .. }, .. });
            let ended = reports.iter().filter(is_end).count() as u64;
            self.ended += ended;
            let delay_us = LATENCY_US
                + transfer_us(ended * self.model.result.inline.as_deref().map_or(0, <[_]>::len) as u64);
            self.due(delay_us).events.push(Event::FromWorker(LinkId(number as u64), reports));
        }
    }

    fn batch(&mut self, ops: Vec<Op>) -> Event {
        self.batches += 1;
        Event::FromClient(CLIENT, vec![FromClient::Batch { number: self.batches, ops }])
    }

    /// Lets go of the next holds below that number.
    fn release(&mut self, below: u64) -> Option<Op> {
        let end = below.min(self.released + 4 * BATCH_ROWS).max(self.released);
        let holds: Vec<_> = (std::mem::replace(&mut self.released, end)..end).map(HoldId).collect();
        (!holds.is_empty()).then_some(Op::Release(holds))
    }

    /// As a client does, it watches only the outputs, and holds an inner task until its consumers are sent.
    fn submit(&mut self) {
        let graph = self.graph;
        let tasks = self.submitted..graph.len().min(self.submitted + BATCH_ROWS);
        self.submitted = tasks.end;
        let row = |task: u64| Row {
            hold: HoldId(task),
            key: match graph.shape {
                Shape::Map => KeySpec::Unique,
                _ => KeySpec::Token(Digest::of(&task.to_le_bytes())),
            },
            function: FunctionId(0),
            arguments: task.to_le_bytes()[..].into(),
            inputs: graph.inputs(task).map(HoldId).collect(),
            watched: graph.layer_of(task) + 1 == graph.layers.len(),
        };
        let submit = Op::Submit { options: Arc::default(), rows: tasks.map(row).collect() };
        let first_needed = graph.layers[graph.layer_of(self.submitted).saturating_sub(1)].start;
        let ops: Vec<_> = [submit].into_iter().chain(self.release(first_needed)).collect();
        let batch = self.batch(ops);
        self.turn([batch]);
        if self.submitted < graph.len() || self.released < first_needed {
            self.due(transfer_us(BATCH_ROWS * ROW_BYTES)).submits = true;
        } else if self.phase == "submit" {
            self.phase = "run";
        }
    }

    /// What an open page asks, and a search that finds nothing.
    fn query(&mut self) {
        self.phase = "dashboard";
        self.timed(|machine| (machine.survey(), machine.function_edges()));
        let last = TaskId(self.submitted - 1);
        self.timed(|machine| machine.task_detail(last));
        let mut scan =
            Scan::new(TaskFilter { search: Some("absent".into()), ..TaskFilter::default() }, 0, 100);
        while !scan.done {
            self.timed(|machine| machine.scan(&mut scan));
        }
    }
}
