//! Both ends of the link together, with the test as the runtime.

use std::{
    collections::VecDeque,
    sync::{Arc, mpsc::Receiver},
    time::Duration,
};

use tokio::{runtime::Runtime, sync::mpsc::UnboundedReceiver};
use whimbrel_protocol::{
    Address, Blob, ClusterId, KeySpec, Secret, Segment, TaskId, WorkerId,
    message::{self, Failure, FailureKind, Function},
};

use super::*;
use crate::executor::{Event, Input, InputValue, Job, Output, Ticket, Value};

fn setup(slots: u32) -> Setup {
    Setup {
        rank: None,
        worker: WorkerId::random(),
        name: "test".into(),
        address: Address::fresh_inproc(),
        scheduler: Address::fresh_inproc(),
        secret: Secret::new("test"),
        slots,
        memory_limit_bytes: None,
        resources: Vec::new(),
        local_directory: std::env::temp_dir(),
        environment: Vec::new(),
    }
}

struct Worker {
    executor: Box<dyn Executor>,
    batches: UnboundedReceiver<Vec<Event>>,
    events: VecDeque<Event>,
    runtime: Runtime,
}

impl Worker {
    fn new(launcher: impl Launcher, slots: u32) -> Self {
        let runtime = Runtime::new().unwrap();
        let (executor, batches) = runtime.block_on(async {
            let (host, batches) = Host::detached();
            (launcher.launch(&setup(slots), host), batches)
        });
        Self { executor, batches, events: VecDeque::new(), runtime }
    }

    fn send(&mut self, ticket: u64, inputs: impl IntoIterator<Item = InputValue>) {
        let function = Function::new(message::Runtime::Python, "f", Blob::default(), Blob::default());
        let job = Job {
            grant: None,
            ticket: Ticket(ticket),
            task: TaskId(ticket),
            key: KeySpec::Unique,
            function: Arc::new(function),
            arguments: Blob::default(),
            inputs: inputs
                .into_iter()
                .zip(1000..)
                .map(|(value, id)| Input { task: TaskId(id), value })
                .collect(),
            actor: false,
        };
        self.executor.send(ClusterId::random(), vec![job]);
    }

    fn any_event(&mut self) -> Event {
        while self.events.is_empty() {
            let batch = async { tokio::time::timeout(Duration::from_secs(30), self.batches.recv()).await };
            self.events = self.runtime.block_on(batch).expect("no event came").unwrap().into();
        }
        self.events.pop_front().unwrap()
    }

    /// The next event other than a start.
    fn event(&mut self) -> Event {
        std::iter::repeat_with(|| self.any_event()).find(|event| !matches!(event, Event::Started(_))).unwrap()
    }
}

fn linked(slots: u32) -> (Worker, Arc<Endpoint<()>>, Receiver<Order<()>>) {
    let (sender, sockets) = std::sync::mpsc::channel();
    let worker = Worker::new(InProcess(move |socket| sender.send(socket).unwrap()), slots);
    let (endpoint, orders) = Endpoint::connect(sockets.recv().unwrap(), false).unwrap();
    (worker, endpoint, orders)
}

fn start(endpoint: &Endpoint<()>) -> (u64, Vec<Given<()>>) {
    loop {
        match endpoint.take() {
            Some((job, inputs)) => return (job.ticket, inputs.into_vec()),
            None => assert!(endpoint.wait()),
        }
    }
}

fn finish(endpoint: &Endpoint<()>, ticket: u64, output: &[u8]) {
    endpoint.end(ticket, false, Ok(Product::Written(Written::Bytes(output.into()))), Duration::ZERO);
}

#[test]
fn a_job_can_be_withdrawn_until_it_starts() {
    let (mut worker, endpoint, _orders) = linked(1);
    (1..=3).for_each(|ticket| worker.send(ticket, []));
    assert_eq!(start(&endpoint).0, 1);
    assert!(!worker.executor.withdraw(Ticket(1)));
    assert!(worker.executor.withdraw(Ticket(2)));
    finish(&endpoint, 1, b"");
    assert_eq!(start(&endpoint).0, 3);
}

#[test]
fn a_start_and_an_end_are_heard_while_the_executor_stays_busy() {
    let (mut worker, endpoint, _orders) = linked(1);
    (1..=10).for_each(|ticket| worker.send(ticket, []));
    for ticket in 1..=10 {
        start(&endpoint);
        assert!(matches!(worker.any_event(), Event::Started(Ticket(started)) if started == ticket));
        finish(&endpoint, ticket, b"");
        assert!(
            matches!(worker.any_event(), Event::Finished { ticket: Ticket(ended), .. } if ended == ticket)
        );
    }
}

#[test]
fn a_follower_waits_for_its_prior_without_holding_up_the_queue() {
    let (mut worker, endpoint, _orders) = linked(2);
    worker.send(1, []);
    worker.send(2, [InputValue::Prior(Ticket(1))]);
    worker.send(3, []);
    assert_eq!([start(&endpoint).0, start(&endpoint).0], [1, 3]);
    finish(&endpoint, 1, b"one");
    let (ticket, inputs) = start(&endpoint);
    assert!(ticket == 2 && matches!(&inputs[..], [Given::Bytes(bytes)] if **bytes == *b"one"));
}

#[test]
fn the_whole_chain_behind_a_failure_is_bounced() {
    let (mut worker, endpoint, _orders) = linked(2);
    worker.send(1, []);
    (2..=3).for_each(|ticket| worker.send(ticket, [InputValue::Prior(Ticket(ticket - 1))]));
    worker.send(4, []);
    assert_eq!([start(&endpoint).0, start(&endpoint).0], [1, 4]);
    endpoint.end(1, false, Err(Failure::shared(FailureKind::Raised, "no")), Duration::ZERO);
    assert!(endpoint.take().is_none());
    assert!(matches!(
        [worker.event(), worker.event(), worker.event()],
        [Event::Failed { ticket: Ticket(1), .. }, Event::Bounced(Ticket(2)), Event::Bounced(Ticket(3))]
    ));
}

#[test]
fn a_death_names_only_the_jobs_that_had_started_and_not_ended() {
    let (mut worker, endpoint, _orders) = linked(1);
    (1..=3).for_each(|ticket| worker.send(ticket, []));
    start(&endpoint);
    finish(&endpoint, 1, b"");
    start(&endpoint);
    worker.executor.kill();
    assert!(matches!(worker.event(), Event::Finished { ticket: Ticket(1), .. }));
    assert!(matches!(worker.event(), Event::Died { started, .. } if started == [Ticket(2)]));
    finish(&endpoint, 2, b"");
    assert!(endpoint.take().is_none());
}

#[test]
fn a_job_gets_more_leases_than_one_message_carries() {
    let (mut worker, endpoint, _orders) = linked(1);
    let leased = |number: u32| {
        let segment = Segment::create().unwrap();
        segment.write_at(&number.to_le_bytes(), 0).unwrap();
        InputValue::Lease { lease: Arc::new(segment.lease(4).unwrap()), size_bytes: 4 }
    };
    worker.send(1, (0..300).map(leased));
    let inputs = start(&endpoint).1;
    assert_eq!(inputs.len(), 300);
    for (input, number) in inputs.iter().zip(0u32..) {
        assert!(matches!(input, Given::Mapped(Ok(mapping)) if **mapping == number.to_le_bytes()));
    }
}

#[test]
fn a_large_result_is_written_into_the_workers_room() {
    let (mut worker, endpoint, _orders) = linked(1);
    worker.send(1, []);
    start(&endpoint);
    let half = vec![7; 1 << 20];
    let written = endpoint.share(2 << 20, [(0, &half[..]), (1 << 20, &half[..])].into_iter());
    endpoint.end(1, false, written.map(Product::Written), Duration::ZERO);
    let Event::Finished { output: Output::Value(Value::Shared(room)), .. } = worker.event() else {
        panic!("the result is not in a room");
    };
    assert!(room.segment().lease(2 << 20).unwrap().map().unwrap().iter().all(|&byte| byte == 7));
}

#[test]
fn a_call_and_its_answer_may_outgrow_the_socket_and_the_ring() {
    let (mut worker, endpoint, orders) = linked(1);
    let sent = Blob::from((0..5 * region::RING_BYTES).map(|i| (i % 251) as u8).collect::<Vec<_>>());
    let (reply, answer) = tokio::sync::oneshot::channel();
    worker.executor.call(sent.clone(), reply);
    let Ok(Order::Call { request, payload }) = orders.recv() else { panic!("no call came") };
    endpoint.answer(request, Ok(Written::Bytes(payload)));
    assert_eq!(answer.blocking_recv().unwrap().unwrap(), sent);
}

#[test]
fn a_job_that_secedes_lends_its_slot_until_that_is_free_again() {
    let (mut worker, endpoint, _orders) = linked(1);
    (1..=2).for_each(|ticket| worker.send(ticket, []));
    start(&endpoint);
    endpoint.secede(1);
    assert_eq!(start(&endpoint).0, 2);
    assert!(!endpoint.rejoin(1, || true));
    finish(&endpoint, 2, b"");
    assert!(endpoint.rejoin(1, || false));
    assert!(matches!(
        [worker.event(), worker.event(), worker.event()],
        [Event::Seceded { seceded: true, .. }, Event::Finished { .. }, Event::Seceded { seceded: false, .. }]
    ));
}

#[test]
fn an_interpreter_that_is_missing_or_exits_is_named_as_the_cause() {
    for (python, expected) in [("/no/python", "could not start: /no/python"), ("false", "exited with code 1")]
    {
        let mut worker = Worker::new(PythonProcess::new(python), 1);
        assert!(matches!(worker.event(), Event::Died { cause, .. } if cause.starts_with(expected)));
    }
}
