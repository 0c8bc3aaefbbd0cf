//! A scheduler with one client and some workers, played by the test.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use whimbrel_protocol::{message::*, *};
use whimbrel_scheduler::machine::{Event, Instruction, LinkId, Machine, Mark, Settings};

pub(crate) const CLIENT: LinkId = LinkId(1000);

pub(crate) struct Dialogue {
    pub machine: Machine,
    pub now: Duration,
    pub to_client: Vec<ToClient>,
    to_workers: BTreeMap<u64, Vec<ToWorker>>,
    attempts: BTreeMap<u64, Attempt>,
    batches: u64,
}

pub(crate) fn worker_id(worker: u64) -> WorkerId {
    WorkerId(uuid::Uuid::from_u64_pair(0, worker))
}

pub(crate) fn worker_hello(worker: u64, slots: u32, resources: &[(&str, f64)]) -> WorkerHello {
    let spec = WorkerSpec {
        contact: Contact { id: worker_id(worker), address: Address::tcp("host", worker as u16), local: None },
        name: format!("w{worker}"),
        hostname: "host".into(),
        pid: 0,
        slots,
        memory_limit_bytes: Some(1 << 30),
        resources: resources.iter().map(|(name, amount)| (name.to_string(), *amount)).collect(),
        runs_python: true,
        native_functions: Vec::new(),
        local_directory: String::new(),
        time_left: None,
    };
    WorkerHello { spec, resumes: None, inventory: Inventory::default() }
}

impl Dialogue {
    /// With one worker for each count of slots, numbered from 0.
    pub(crate) fn new(slots: &[u32]) -> Self {
        Self::with(Settings::default(), slots)
    }

    pub(crate) fn with(settings: Settings, slots: &[u32]) -> Self {
        let is_journalled = settings.journalled;
        let machine = Machine::new(settings, ClusterId::random());
        let (now, to_client, to_workers, attempts, batches) = Default::default();
        let mut this = Self { machine, now, to_client, to_workers, attempts, batches };
        this.event(Event::ClientOpened(CLIENT, ClientHello { id: ClientId::random(), resumes: None }));
        this.event(Event::Durable(Mark(is_journalled.into())));
        let function = Arc::new(Function::new(Runtime::Python, "f", Blob::default(), Blob::default()));
        this.ops(vec![Op::Define { id: FunctionId(0), function }]);
        (0..).zip(slots).for_each(|(worker, slots)| this.join(worker, *slots, &[]));
        this
    }

    pub(crate) fn join(&mut self, worker: u64, slots: u32, resources: &[(&str, f64)]) {
        self.event(Event::WorkerOpened(LinkId(worker), worker_hello(worker, slots, resources).into()));
    }

    pub(crate) fn event(&mut self, event: Event) {
        let mut out = Vec::new();
        self.machine.handle(self.now, event);
        self.machine.flush(&mut out);
        self.machine.validate().unwrap();
        for instruction in out {
            match instruction {
                Instruction::ToClient(_, messages) => self.to_client.extend(messages),
                Instruction::ToWorker(link, messages) => {
                    self.to_workers.entry(link.0).or_default().extend(messages)
                }
                _ => {}
            }
        }
    }

    pub(crate) fn ops(&mut self, ops: Vec<Op>) {
        self.batches += 1;
        self.event(Event::FromClient(CLIENT, vec![FromClient::Batch { number: self.batches, ops }]));
    }

    /// Submits each task with its inputs, under the key `t<number>`.
    pub(crate) fn submit(&mut self, options: Options, tasks: impl IntoIterator<Item = (u64, Vec<u64>)>) {
        let row = |(task, inputs): (u64, Vec<u64>)| Row {
            hold: HoldId(task),
            key: KeySpec::Given(format!("t{task}").as_str().into()),
            function: FunctionId(0),
            arguments: Blob::default(),
            inputs: inputs.into_iter().map(HoldId).collect(),
            watched: true,
        };
        self.ops(vec![Op::Submit { options: options.into(), rows: tasks.into_iter().map(row).collect() }]);
    }

    pub(crate) fn roots(&mut self, tasks: impl IntoIterator<Item = u64>) {
        self.submit(Options::default(), tasks.into_iter().map(|task| (task, Vec::new())));
    }

    /// Takes the worker's messages that `pick` chooses.
    pub(crate) fn take<T>(&mut self, worker: u64, mut pick: impl FnMut(&ToWorker) -> Option<T>) -> Vec<T> {
        let mut picked = Vec::new();
        self.to_workers
            .entry(worker)
            .or_default()
            .retain(|message| pick(message).map(|one| picked.push(one)).is_none());
        picked
    }

    pub(crate) fn assignments(&mut self, worker: u64) -> Vec<Assignment> {
        let all =
            self.take(
                worker,
                |message| if let ToWorker::Assign(one) = message { Some(one.clone()) } else { None },
            );
        self.attempts.extend(all.iter().map(|one| (one.task.0, one.attempt)));
        all
    }

    pub(crate) fn assigned(&mut self, worker: u64) -> Vec<u64> {
        self.assignments(worker).iter().map(|one| one.task.0).collect()
    }

    pub(crate) fn taken_back(&mut self, worker: u64) -> Vec<u64> {
        self.take(
            worker,
            |message| if let ToWorker::TakeBack { task, .. } = message { Some(task.0) } else { None },
        )
    }

    pub(crate) fn freed(&mut self, worker: u64) -> Vec<u64> {
        let lists =
            self.take(
                worker,
                |message| if let ToWorker::Free(tasks) = message { Some(tasks.clone()) } else { None },
            );
        lists.into_iter().flatten().map(|task| task.0).collect()
    }

    pub(crate) fn end(&mut self, worker: u64, task: u64, outcome: Outcome) {
        let ended = FromWorker::Ended { task: TaskId(task), attempt: self.attempts[&task], outcome };
        self.event(Event::FromWorker(LinkId(worker), vec![ended]));
    }

    pub(crate) fn finish(&mut self, worker: u64, task: u64, duration_us: u64, size_bytes: u64) {
        let inline = (size_bytes < 100).then(Blob::default);
        self.end(
            worker,
            task,
            Outcome::Finished { result: ResultInfo { size_bytes, resident: false, inline }, duration_us },
        );
    }

    /// Runs a task of its own on worker 0, so that the function has been measured.
    pub(crate) fn run_first(&mut self, task: u64, duration_us: u64, size_bytes: u64) {
        self.submit(Options { workers: vec!["w0".into()], ..Options::default() }, [(task, Vec::new())]);
        assert_eq!(self.assigned(0), [task]);
        self.finish(0, task, duration_us, size_bytes);
    }

    pub(crate) fn running(&mut self, worker: u64, task: u64, elapsed: Duration) {
        self.now += elapsed;
        let running = FromWorker::Running { task: TaskId(task), attempt: self.attempts[&task], elapsed };
        self.event(Event::FromWorker(LinkId(worker), vec![running]));
    }

    pub(crate) fn kill(&mut self, worker: u64) {
        self.event(Event::Closed(LinkId(worker)));
        self.event(Event::WorkerDead(worker_id(worker)));
    }

    pub(crate) fn failure(&self, task: u64) -> Option<&Failure> {
        self.to_client.iter().rev().find_map(|message| match message {
            ToClient::Failed { hold, failure } if hold.0 == task => Some(&**failure),
            _ => None,
        })
    }

    pub(crate) fn why(&self, task: u64) -> String {
        self.machine.why(&format!("t{task}").as_str().into())
    }
}
