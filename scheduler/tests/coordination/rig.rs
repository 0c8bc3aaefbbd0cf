//! A scheduler with a journal and three clients, played by the test. It validates after each event.

use std::{collections::BTreeMap, time::Duration};

use whimbrel_protocol::{message::*, *};
use whimbrel_scheduler::machine::{Event, Instruction, LinkId, Machine, Mark, Record, Settings};

pub(crate) const CLIENTS: u64 = 3;

/// A call's client, and the number of both its ticket and its request.
pub(crate) type Call = (u64, u64);

pub(crate) struct Rig {
    pub machine: Machine,
    pub to_workers: Vec<ToWorker>,
    /// Whether the journal is made durable as soon as it is written.
    pub commits: bool,
    pub validates: bool,
    pub replies: BTreeMap<Call, Result<Reply, String>>,
    now: Duration,
    journal: Vec<Record>,
    unsynced: Vec<(Mark, Vec<Record>)>,
    next_id: u64,
}

fn machine() -> Machine {
    let settings = Settings { journalled: true, ..Settings::default() };
    Machine::new(settings, ClusterId(uuid::Uuid::nil()))
}

impl Rig {
    pub(crate) fn new() -> Self {
        let (to_workers, replies, now, unsynced, next_id) = Default::default();
        let (machine, commits) = (machine(), true);
        let journal = machine.snapshot();
        let mut rig =
            Self { machine, to_workers, commits, validates: true, replies, now, journal, unsynced, next_id };
        (0..CLIENTS).for_each(|client| rig.link(client));
        rig
    }

    pub(crate) fn event(&mut self, event: Event) {
        let mut out = Vec::new();
        self.machine.handle(self.now, event);
        self.machine.flush(&mut out);
        if self.validates {
            self.machine.validate().unwrap();
        }
        for instruction in out {
            match instruction {
                Instruction::ToClient(link, messages) => {
                    for message in messages {
                        if let ToClient::Reply { id, reply } = message {
                            self.replies.insert((link.0, id.0), reply);
                        }
                    }
                }
                Instruction::ToWorker(_, messages) => self.to_workers.extend(messages),
                Instruction::Journal(mark, records) => self.unsynced.push((mark, records)),
                _ => {}
            }
        }
        if self.commits {
            self.commit();
        }
    }

    pub(crate) fn commit(&mut self) {
        for (mark, records) in std::mem::take(&mut self.unsynced) {
            self.journal.extend(records);
            self.event(Event::Durable(mark));
        }
    }

    pub(crate) fn link(&mut self, client: u64) {
        let id = ClientId(uuid::Uuid::from_u64_pair(0, client));
        self.event(Event::ClientOpened(LinkId(client), ClientHello { id, resumes: None }));
        self.say(client, FromClient::CaughtUp);
    }

    pub(crate) fn unlink(&mut self, client: u64) {
        self.event(Event::Closed(LinkId(client)));
    }

    /// Starts again from what is durable, with no client linked.
    pub(crate) fn restart(&mut self, from_snapshot: bool) {
        self.unsynced.clear();
        (self.machine, self.now) = (machine(), Duration::ZERO);
        self.machine.restore(self.journal.clone()).unwrap();
        if from_snapshot {
            self.journal = self.machine.snapshot();
            self.restart(false);
        }
    }

    pub(crate) fn pass(&mut self, seconds: f64) {
        self.now += Duration::from_secs_f64(seconds);
        self.event(Event::Tick);
    }

    pub(crate) fn say(&mut self, client: u64, message: FromClient) {
        self.event(Event::FromClient(LinkId(client), vec![message]));
    }

    pub(crate) fn fresh(&mut self, client: u64) -> Call {
        self.next_id += 1;
        (client, self.next_id)
    }

    pub(crate) fn send(&mut self, (client, id): Call, message: Coordinate) {
        self.say(client, FromClient::Request { id: RequestId(id), request: Request::Coordinate(message) });
    }

    pub(crate) fn post(&mut self, client: u64, message: Coordinate) {
        let call = self.fresh(client);
        self.send(call, message);
    }

    pub(crate) fn call(&mut self, client: u64, ask: Ask) -> Call {
        let call = self.fresh(client);
        self.repeat(call, ask);
        call
    }

    /// Sends the call as if no reply to it had arrived.
    pub(crate) fn repeat(&mut self, call: Call, ask: Ask) {
        self.replies.remove(&call);
        self.send(call, Coordinate::Call(Ticket(call.1), ask));
    }

    pub(crate) fn withdraw(&mut self, call: Call, undo: bool) {
        self.post(call.0, Coordinate::Withdraw { ticket: Ticket(call.1), undo });
    }

    pub(crate) fn settle(&mut self, call: Call) {
        self.post(call.0, Coordinate::Settle(Ticket(call.1)));
    }

    pub(crate) fn answer(&self, call: Call) -> Option<Answer> {
        match self.replies.get(&call)? {
            Ok(Reply::Answer { answer, .. }) => Some(answer.clone()),
            other => panic!("{call:?} got {other:?}"),
        }
    }

    /// Makes a call that does not wait, and settles it.
    pub(crate) fn ask(&mut self, client: u64, ask: Ask) -> Answer {
        let call = self.call(client, ask);
        self.settle(call);
        self.answer(call).expect("the call waits")
    }

    pub(crate) fn items(&self, call: Call) -> Option<Vec<u8>> {
        self.answer(call).map(bytes)
    }

    /// Empties the queue.
    pub(crate) fn drain(&mut self) -> Vec<u8> {
        bytes(self.ask(2, Ask::Take { queue: "q".into(), count: None }))
    }

    pub(crate) fn has_won(&self, call: Call) -> bool {
        self.answer(call) == Some(Answer::Done)
    }

    /// Says whether the lease was still held.
    pub(crate) fn release(&mut self, call: Call) -> bool {
        self.ask(call.0, Ask::Release(Ticket(call.1))) == Answer::Count(1)
    }
}

/// The payloads of the entries, end to end.
pub(crate) fn bytes(answer: Answer) -> Vec<u8> {
    let Answer::Entries(entries) = answer else { panic!("{answer:?} has no entries") };
    entries.iter().flat_map(|entry| entry.payload.to_vec()).collect()
}

pub(crate) fn offer(item: u8) -> Offer {
    Offer { payload: vec![item].into(), keys: Vec::new() }
}

pub(crate) fn put(item: u8) -> Ask {
    Ask::Put { queue: "q".into(), item: offer(item) }
}

pub(crate) fn take(count: u64) -> Ask {
    Ask::Take { queue: "q".into(), count: Some(count) }
}

pub(crate) fn lock() -> Ask {
    semaphore(1)
}

pub(crate) fn semaphore(leases: u64) -> Ask {
    Ask::Acquire { resources: vec![Resource::Semaphore("s".into())], count: 1, leases }
}
