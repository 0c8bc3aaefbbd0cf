//! What the fuzzers in `fuzz/` run. Each takes any bytes, must not panic, and says how far it got.
//!
//! They live here so that the inputs in `fuzz/inputs/` are replayed by the ordinary tests.

use std::time::Duration;

use serde::de::DeserializeOwned;
use whimbrel_protocol::{
    Address, ClientId, ClusterId, WorkerId, frame,
    message::{ClientHello, Contact, DataReply, DataRequest, Hello, ToClient, WorkerHello, WorkerSpec},
};
use whimbrel_scheduler::{
    journal::format,
    machine::{Event, LinkId, Machine, Settings},
};
use whimbrel_worker::machine as worker;

const CLUSTER: ClusterId = ClusterId(uuid::Uuid::nil());
const CLIENT: LinkId = LinkId(0);

/// The next message, with no frame around it: a fuzzer rarely keeps a length right.
fn next<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let mut rest = *bytes;
    let mut skipper = rmp_serde::Deserializer::new(&mut rest);
    skipper.set_max_depth(64);
    <serde::de::IgnoredAny as serde::Deserialize>::deserialize(&mut skipper).ok()?;
    let message = bytes.split_off(..bytes.len() - rest.len())?;
    frame::decode(message, Default::default()).ok()
}

fn worker_opened(number: u64) -> Event {
    let id = WorkerId(uuid::Uuid::from_u64_pair(0, number));
    let spec = WorkerSpec {
        contact: Contact { id, address: Address::tcp("host", number as u16), local: None },
        name: number.to_string(),
        hostname: "host".into(),
        pid: 0,
        slots: number as u32,
        memory_limit_bytes: Some(1000),
        resources: vec![("r".into(), 1.0)],
        runs_python: true,
        native_functions: Vec::new(),
        local_directory: String::new(),
        time_left: None,
    };
    Event::WorkerOpened(
        LinkId(number),
        WorkerHello { spec, resumes: None, inventory: Default::default() }.into(),
    )
}

fn step(machine: &mut Machine, now: Duration, event: Event) {
    machine.handle(now, event);
    machine.flush(&mut Vec::new());
}

/// Decodes the bytes as a frame. Then reads them as a script, in which a byte chooses who speaks and
/// their message follows, and plays it to a scheduler and a worker. Gives the count of messages.
pub fn frames(mut bytes: &[u8]) -> usize {
    drop(frame::read_blocking::<Hello>(&mut &*bytes));
    drop(frame::read_blocking::<DataRequest>(&mut &*bytes));
    drop(frame::read_blocking::<DataReply>(&mut &*bytes));
    drop(frame::read_blocking::<Vec<ToClient>>(&mut &*bytes));

    let mut scheduler = Machine::new(Settings::default(), CLUSTER);
    let mut worker =
        worker::Machine::new(worker::Config { slots: 2, runs_python: true, can_kill: true, gpus: 1 });
    let client = Event::ClientOpened(CLIENT, ClientHello { id: ClientId(uuid::Uuid::nil()), resumes: None });
    for event in [client, worker_opened(1), worker_opened(2)] {
        step(&mut scheduler, Duration::ZERO, event);
    }
    let (mut now, mut played, mut links) = (Duration::ZERO, 0, 3..);
    let mut play = |bytes: &mut &[u8]| {
        let event = match bytes.split_off_first()? % 8 {
            0 => Event::FromClient(CLIENT, next(bytes)?),
            link @ (1 | 2) => Event::FromWorker(LinkId(link.into()), next(bytes)?),
            3 => match next(bytes)? {
                Hello::Client(hello) => Event::ClientOpened(LinkId(links.next()?), hello),
                Hello::Worker(hello) => Event::WorkerOpened(LinkId(links.next()?), hello),
                Hello::Tunnel(id) => Event::WorkerDead(id),
                Hello::Hub(_) => return None,
            },
            4 => Event::Closed(LinkId(1)),
            5 => {
                now += Duration::from_secs(20);
                Event::Tick
            }
            _ => {
                let ready = worker::Event::Executor(
                    worker::Lane::Python,
                    worker::Report::Ready { versions: Default::default() },
                );
                for event in
                    [worker::Event::Scheduler(next(bytes)?), worker::Event::Tick, ready, worker::Event::Tick]
                {
                    worker.handle(now, event, &mut Vec::new());
                }
                return Some(());
            }
        };
        step(&mut scheduler, now, event);
        Some(())
    };
    while play(&mut bytes).is_some() {
        played += 1;
    }
    for task in scheduler.describe_tasks(None, 0, 10) {
        scheduler.why(&task.key);
    }
    played
}

/// Opens the bytes as a journal, and again as the records of one whose checksums are right. A journal
/// that opens is recovered from. Gives the count of tasks restored.
pub fn journal(bytes: &[u8]) -> usize {
    let mut sound = format::header();
    let mut rest = bytes;
    let records: Vec<_> = std::iter::from_fn(|| next(&mut rest)).collect();
    format::encode_commit(&records, &mut sound);
    sound.extend(format::seal());
    let open = |journal: &[u8]| {
        let mut machine = Machine::new(Settings { journalled: true, ..Settings::default() }, CLUSTER);
        format::read(journal, journal.len() as u64, |records| machine.restore(records)).ok()?;
        let restored = machine.task_count();
        step(&mut machine, Duration::ZERO, worker_opened(1));
        for seconds in [31, 100] {
            step(&mut machine, Duration::from_secs(seconds), Event::Tick);
            machine.snapshot();
        }
        Some(restored)
    };
    open(bytes).into_iter().chain(open(&sound)).sum()
}
