//! A scheduler with one job, among models of its client, workers, journal and archive.
//!
//! Every attempt gives a value of its own, so a row that was run twice cannot pass for one that was not.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use whimbrel_protocol::{message::*, *};
use whimbrel_scheduler::machine::{
    Event, Instruction, LinkId, Machine, Mark, Order, Place, Reading, Record, Report, Saved, Saving, Settings,
};

use crate::dialogue::{CLIENT, worker_hello, worker_id};

pub(crate) const ROWS: u8 = 12;
const NAME: &str = "job";

#[derive(Default)]
struct Worker {
    results: BTreeMap<TaskId, Blob>,
    /// With the argument, and whether it was told to stop.
    attempts: BTreeMap<TaskId, (Attempt, u8, bool)>,
    unsettled: Vec<(TaskId, Attempt, Outcome)>,
}

pub(crate) struct World {
    pub machine: Machine,
    pub random: fastrand::Rng,
    pub faulty: bool,
    pub job: JobId,
    /// The value of each row that the client was told has finished.
    pub told: BTreeMap<u8, Blob>,
    /// The row of each future, and whether it has ended.
    pub holds: BTreeMap<HoldId, (u8, bool)>,
    /// By offset.
    pub archive: BTreeMap<u64, Blob>,
    now: Duration,
    workers: BTreeMap<u64, Worker>,
    orders: Vec<Order>,
    journal: Vec<Record>,
    unsynced: Vec<(Mark, Vec<Record>)>,
    batches: Vec<Vec<Op>>,
    version: u64,
    serial: u64,
}

fn machine() -> Machine {
    Machine::new(Settings { journalled: true, ..Settings::default() }, ClusterId(uuid::Uuid::nil()))
}

fn info(value: &Blob) -> ResultInfo {
    // Odd rows stand for results that are too large to ride along.
    ResultInfo { size_bytes: 9, resident: false, inline: value[0].is_multiple_of(2).then(|| value.clone()) }
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let (told, holds, archive, now, workers, orders, unsynced, batches, version, serial) =
            Default::default();
        let (machine, journal, random) = (machine(), machine().snapshot(), fastrand::Rng::with_seed(seed));
        let (faulty, job) = (true, JobId(1));
        let mut world = Self {
            machine,
            random,
            faulty,
            job,
            told,
            holds,
            archive,
            now,
            workers,
            orders,
            journal,
            unsynced,
            batches,
            version,
            serial,
        };
        world.link_client();
        world.commit();
        world.add_worker();
        world.add_worker();
        world.define();
        world
    }

    fn fresh(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        self.random.choice(Vec::from_iter(items))
    }

    fn one_in(&mut self, times: u32) -> bool {
        self.faulty && self.random.u32(..times) == 0
    }

    fn event(&mut self, event: Event) {
        let mut out = Vec::new();
        self.machine.handle(self.now, event);
        self.machine.flush(&mut out);
        self.machine.validate().unwrap();
        for instruction in out {
            match instruction {
                Instruction::ToClient(_, messages) => messages.into_iter().for_each(|one| self.hear(one)),
                Instruction::ToWorker(link, messages) => {
                    messages.into_iter().for_each(|one| self.obey(link.0, one))
                }
                Instruction::Journal(mark, records) => self.unsynced.push((mark, records)),
                Instruction::Archive(order) => self.orders.push(order),
                _ => {}
            }
        }
    }

    pub(crate) fn tick(&mut self) {
        self.now += Duration::from_millis(300);
        for id in Vec::from_iter(self.workers.keys().copied()) {
            self.report(id, FromWorker::Heartbeat(Usage::default()));
        }
        self.event(Event::Tick);
    }

    pub(crate) fn has_work(&self) -> bool {
        let is_busy = |worker: &Worker| !worker.attempts.is_empty();
        !self.orders.is_empty() || !self.unsynced.is_empty() || self.workers.values().any(is_busy)
    }

    pub(crate) fn stored(&self) -> usize {
        self.workers.values().map(|worker| worker.results.len()).sum()
    }

    // The journal.

    pub(crate) fn commit(&mut self) {
        let count = if self.faulty { self.random.usize(1..8) } else { usize::MAX };
        for (mark, records) in Vec::from_iter(self.unsynced.drain(..count.min(self.unsynced.len()))) {
            self.journal.extend(records);
            self.event(Event::Durable(mark));
        }
    }

    pub(crate) fn compact(&mut self) {
        self.journal = self.machine.snapshot();
        self.unsynced.iter_mut().for_each(|(_, records)| records.clear());
    }

    pub(crate) fn restart(&mut self) {
        (self.machine, self.now, self.unsynced, self.orders) = (machine(), Duration::ZERO, vec![], vec![]);
        self.machine.restore(self.journal.clone()).unwrap();
        self.link_client();
        // It skips those that it has.
        for (number, ops) in (1..).zip(self.batches.clone()) {
            self.say(FromClient::Batch { number, ops });
        }
        self.say(FromClient::CaughtUp);
        Vec::from_iter(self.workers.keys().copied()).into_iter().for_each(|id| self.link_worker(id));
        for record in self.journal.clone() {
            if let Record::Worker(contact) = record {
                self.event(Event::WorkerDead(contact.id));
            }
        }
    }

    // The client.

    fn link_client(&mut self) {
        self.event(Event::ClientOpened(
            CLIENT,
            ClientHello { id: ClientId(uuid::Uuid::nil()), resumes: None },
        ));
    }

    pub(crate) fn say(&mut self, message: FromClient) {
        self.event(Event::FromClient(CLIENT, vec![message]));
    }

    fn send(&mut self, op: Op) {
        self.batches.push(vec![op.clone()]);
        self.say(FromClient::Batch { number: self.batches.len() as u64, ops: vec![op] });
    }

    pub(crate) fn job_op(&mut self, op: JobOp) {
        self.send(Op::Job(op.into()));
    }

    /// Each version is of the other runtime, and so waits in another queue.
    fn define(&mut self) {
        let runtime = [Runtime::Python, Runtime::Native][self.version as usize % 2];
        let function = Function::new(runtime, "f", self.version.to_le_bytes()[..].into(), Blob::default());
        self.send(Op::Define { id: FunctionId(0), function: Arc::new(function) });
    }

    pub(crate) fn change_function(&mut self) {
        self.version += 1;
        self.define();
        self.job_op(JobOp::Retry(self.job, Some((FunctionId(0), Digest(0, self.version)))));
    }

    pub(crate) fn start(&mut self) {
        let (count, max_fails) = (self.random.u8(..=ROWS), self.pick([None, Some(1)]).flatten());
        self.start_with(count, max_fails);
    }

    pub(crate) fn start_all(&mut self) {
        self.start_with(ROWS, None);
    }

    /// Rows always come in one order, so each has its argument for its number.
    fn start_with(&mut self, count: u8, max_fails: Option<u64>) {
        let (job, function) =
            (JobName { name: NAME.into(), identity: Digest(0, self.version) }, FunctionId(0));
        self.job_op(JobOp::Open { job: job.clone(), function, max_fails, created: std::time::UNIX_EPOCH });
        let row = |argument: u8| NewRow {
            identity: Digest(0, argument.into()),
            task: HoldId(self.fresh()),
            text: "".into(),
            arguments: [argument][..].into(),
            inputs: Default::default(),
        };
        let rows = (0..count).map(row).collect();
        self.job_op(JobOp::Add { job, function, options: Arc::default(), rows });
    }

    fn known_rows(&self) -> u8 {
        self.machine.jobs()[0].rows() as u8
    }

    pub(crate) fn attach(&mut self) {
        let Some(row) = self.pick(0..self.known_rows()) else { return };
        let hold = HoldId(self.fresh());
        self.holds.insert(hold, (row, false));
        self.send(Op::Attach { hold, key: self.job.key(NAME, row.into()) });
    }

    pub(crate) fn release(&mut self) {
        let Some(hold) = self.pick(Vec::from_iter(self.holds.keys().copied())) else { return };
        self.holds.remove(&hold);
        self.send(Op::Release(vec![hold]));
    }

    pub(crate) fn ask_for_rows(&mut self) {
        let ask =
            JobAsk::Rows { job: self.job, rows: (0..self.known_rows().into()).collect(), payloads: true };
        let id = RequestId(self.fresh());
        self.say(FromClient::Request { id, request: Request::Job(ask) });
    }

    fn learn(&mut self, row: u8, value: Blob) {
        assert_eq!(value[0], row, "a row has another's value");
        assert_eq!(*self.told.entry(row).or_insert(value.clone()), value, "the value of row {row} changed");
    }

    fn hear(&mut self, message: ToClient) {
        let mut end = |hold, ended| self.holds.get_mut(&hold).map(|held| (held.1 = ended, held.0).1);
        match message {
            ToClient::Finished { hold, task, worker, .. } => {
                let holder = self.workers.get(&worker.0.as_u64_pair().1);
                if let Some((row, holder)) = end(hold, true).zip(holder) {
                    self.learn(row, holder.results[&task].clone());
                }
            }
            ToClient::Failed { hold, failure } => {
                assert!(
                    !matches!(failure.kind, FailureKind::DataLost | FailureKind::UnknownKey),
                    "{failure}"
                );
                end(hold, true);
            }
            ToClient::Pending(hold) => drop(end(hold, false)),
            ToClient::Reply { reply: Ok(Reply::Job(JobReply::Rows(rows))), .. } => {
                for (info, payload) in rows.into_iter().filter(|(info, _)| info.state == RowState::Finished) {
                    self.learn(info.number as u8, payload.head);
                }
            }
            ToClient::Close { reason } => panic!("{reason}"),
            _ => {}
        }
    }

    // The workers.

    fn add_worker(&mut self) {
        let id = 2000 + self.fresh();
        self.workers.insert(id, Worker::default());
        self.link_worker(id);
    }

    fn link_worker(&mut self, id: u64) {
        let worker = &self.workers[&id];
        let inventory = Inventory {
            results: Vec::from_iter(
                worker
                    .results
                    .iter()
                    .map(|(task, value)| (*task, ResultInfo { inline: None, ..info(value) })),
            ),
            attempts: worker.attempts.iter().map(|(task, run)| (*task, run.0, Booking::default())).collect(),
            unsettled: worker.unsettled.clone(),
            ..Inventory::default()
        };
        let mut hello =
            WorkerHello { resumes: Some(self.machine.cluster()), inventory, ..worker_hello(id, 2, &[]) };
        hello.spec.native_functions.push("f".into());
        self.event(Event::WorkerOpened(LinkId(id), hello.into()));
    }

    pub(crate) fn kill_worker(&mut self) {
        let Some(id) = self.pick(Vec::from_iter(self.workers.keys().copied())) else { return };
        self.workers.remove(&id);
        self.event(Event::Closed(LinkId(id)));
        self.event(Event::WorkerDead(worker_id(id)));
        self.add_worker();
    }

    fn report(&mut self, id: u64, report: FromWorker) {
        self.event(Event::FromWorker(LinkId(id), vec![report]));
    }

    fn obey(&mut self, id: u64, message: ToWorker) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        match message {
            ToWorker::Assign(Assignment { task, attempt, arguments, .. }) => {
                assert!(
                    !self.told.contains_key(&arguments[0]),
                    "row {} ran after it had finished",
                    arguments[0]
                );
                worker.attempts.insert(task, (attempt, arguments[0], false));
            }
            ToWorker::Stop { task, .. } | ToWorker::TakeBack { task, .. } => {
                worker.attempts.entry(task).and_modify(|run| run.2 = true);
            }
            ToWorker::Free(tasks) => worker.results.retain(|task, _| !tasks.contains(task)),
            ToWorker::Settled { task, attempt } => {
                worker.unsettled.retain(|one| (one.0, one.1) != (task, attempt))
            }
            _ => {}
        }
    }

    /// Ends one attempt. One that was told to stop may have ended just before.
    pub(crate) fn work(&mut self) {
        let all =
            self.workers.iter().flat_map(|(id, worker)| worker.attempts.keys().map(|task| (*id, *task)));
        let Some((id, task)) = self.pick(Vec::from_iter(all)) else { return };
        let (fails, obeys, nonce) = (self.one_in(3), !self.one_in(2), self.fresh());
        let worker = self.workers.get_mut(&id).unwrap();
        let (attempt, argument, stopped) = worker.attempts.remove(&task).unwrap();
        let outcome = if stopped && obeys {
            Outcome::Returned
        } else if fails && !worker.results.contains_key(&task) {
            let outcome = Outcome::Failed(Failure::shared(FailureKind::Raised, "bad row"));
            worker.unsettled.push((task, attempt, outcome.clone()));
            outcome
        } else {
            let value =
                worker.results.entry(task).or_insert([&[argument][..], &nonce.to_le_bytes()].concat().into());
            Outcome::Finished { result: info(value), duration_us: 50_000 }
        };
        self.report(id, FromWorker::Ended { task, attempt, outcome });
    }

    // The archive.

    fn save(&mut self, value: Option<Blob>) -> Saving {
        match value.filter(|_| !self.one_in(8)) {
            Some(_) if self.one_in(10) => Saving::Failed(Failure::shared(FailureKind::DiskFull, "full")),
            Some(value) => {
                let offset = self.fresh();
                self.archive.insert(offset, value);
                Saving::Durable(Place { offset, argument_bytes: 0, value_bytes: 9 })
            }
            None => Saving::Missed,
        }
    }

    fn read(&self, saved: Saved) -> Blob {
        self.archive[&saved.place.offset].clone()
    }

    pub(crate) fn serve_archive(&mut self) {
        let Some(at) = self.pick(0..self.orders.len()) else { return };
        let number = |contact: &Contact| contact.id.0.as_u64_pair().1;
        let report = match self.orders.swap_remove(at) {
            Order::Save { job, source, rows } => {
                let rows = rows.into_iter().map(|row| {
                    let holder = source.as_ref().and_then(|source| self.workers.get(&number(source)));
                    (
                        row.ticket,
                        self.save(row.value.or(holder.and_then(|it| it.results.get(&row.task).cloned()))),
                    )
                });
                Report::Saved { job, rows: rows.collect(), source: source.map(|source| source.id) }
            }
            Order::Restore(target, rows) => {
                for (task, saved) in rows {
                    let (value, is_lost) = (self.read(saved), self.one_in(5));
                    let worker = self.workers.get_mut(&number(&target)).filter(|_| !is_lost);
                    if let Some(worker) = worker
                        .filter(|it| !it.results.contains_key(&task) && !it.attempts.contains_key(&task))
                    {
                        worker.results.insert(task, value.clone());
                        self.report(number(&target), FromWorker::Copied { task, result: info(&value) });
                    }
                }
                Report::Restored(Vec::new())
            }
            Order::Read(client, id, Reading::Rows(rows)) => {
                let head = |saved: Option<Saved>| saved.map(|saved| self.read(saved)).unwrap_or_default();
                let rows = rows
                    .into_iter()
                    .map(|(info, payload, saved)| (info, Payload { head: head(saved), ..payload }));
                Report::Read(client, id, Ok(JobReply::Rows(rows.collect())))
            }
            Order::Read(..) => unreachable!("no block was asked for"),
            Order::Delete(_) => return self.archive.clear(),
        };
        self.event(Event::Archive(report));
    }
}
