//! The one task that owns the machine: it feeds it events, and carries out its instructions.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc, oneshot},
    time::MissedTickBehavior,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Error,
    archive::Archive,
    journal::{Journal, JournalThread},
    links::{Links, Outbox, Outgoing},
    machine::{Event, Instruction, LinkId, Machine, TICK},
    watch::thread::WatchThread,
};

/// Events are handled for at most this long before their effects are sent.
const TURN: Duration = Duration::from_micros(500);
/// The most time that one step counts for. A scheduler that was itself frozen must not take its
/// workers for silent.
const LONGEST_STEP: Duration = Duration::from_secs(1);

pub(crate) enum Input {
    Opened(LinkId, Outbox, Event),
    Event(Event),
    /// Its link sends no other until this one is taken, so that links take turns.
    Frame(Event, #[expect(dead_code, reason = "it counts while it lives")] OwnedSemaphorePermit),
    Act(Box<dyn FnOnce(&mut Machine) + Send>),
}

#[derive(Clone)]
pub(crate) struct Inbox(pub mpsc::Sender<Input>);

impl Inbox {
    /// Says whether the scheduler is still running.
    pub(crate) async fn send(&self, event: Event) -> bool {
        self.0.send(Input::Event(event)).await.is_ok()
    }

    /// Reads the machine between two events. `None` once the scheduler has ended.
    pub(crate) async fn inspect<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Machine) -> T + Send + 'static,
    ) -> Option<T> {
        self.act(|machine| read(machine)).await
    }

    /// As [`Self::inspect`], for what may change the machine.
    pub(crate) async fn act<T: Send + 'static>(
        &self,
        action: impl FnOnce(&mut Machine) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.0.send(Input::Act(Box::new(move |machine| drop(reply.send(action(machine)))))).await.ok()?;
        answer.await.ok()
    }
}

pub(crate) struct Driver {
    machine: Machine,
    journal: Option<JournalThread>,
    archive: Archive,
    links: Links,
    watch: WatchThread,
    outboxes: FxHashMap<LinkId, Outbox>,
    instructions: Vec<Instruction>,
    now: Duration,
    last_step: Instant,
    shut_down: bool,
}

impl Driver {
    pub(crate) fn new(
        machine: Machine,
        journal: Option<Journal>,
        archive: Archive,
        links: Links,
        watch: WatchThread,
    ) -> Result<Self, Error> {
        let journal =
            journal.map(|journal| JournalThread::start(journal, links.inbox().clone())).transpose()?;
        let (outboxes, instructions, now) = Default::default();
        Ok(Self {
            machine,
            journal,
            archive,
            links,
            watch,
            outboxes,
            instructions,
            now,
            last_step: Instant::now(),
            shut_down: false,
        })
    }

    pub(crate) async fn run(mut self, mut inputs: mpsc::Receiver<Input>, stop: CancellationToken) {
        let _stop_links = stop.clone().drop_guard();
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut stopped = std::pin::pin!(stop.cancelled());
        while !self.shut_down {
            let first = tokio::select! {
                biased;
                () = &mut stopped => break,
                _ = ticks.tick() => Some(Input::Event(Event::Tick)),
                Some(input) = inputs.recv() => Some(input),
                () = std::future::ready(()), if self.machine.is_behind() => None,
            };
            match first {
                Some(input) => self.take(input),
                None => drop(self.step()),
            }
            let turn_ends = self.now + TURN;
            while self.now < turn_ends
                && let Ok(next) = inputs.try_recv()
            {
                self.take(next);
            }
            self.flush();
            if !inputs.is_empty() || self.machine.is_behind() {
                // The links' writers may share this thread.
                tokio::task::yield_now().await;
            }
        }
        let mut watched = std::pin::pin!(self.watch.finish());
        loop {
            tokio::select! {
                () = &mut watched => break,
                Some(input) = inputs.recv() => if let Input::Act(_) = input { self.take(input) },
            }
        }
        drop(inputs);
        if self.shut_down || self.journal.is_none() {
            self.machine.close("the scheduler was shut down");
            self.flush();
        }
        self.outboxes.clear();
        if let Some(journal) = self.journal.take() {
            journal.finish().await;
        }
    }

    fn take(&mut self, input: Input) {
        let event = match input {
            Input::Opened(link, outbox, event) => {
                self.outboxes.insert(link, outbox);
                event
            }
            Input::Event(event) | Input::Frame(event, _) => event,
            Input::Act(action) => {
                let now = self.step();
                return self.machine.act(now, action);
            }
        };
        if let Event::Closed(link) = &event {
            self.outboxes.remove(link);
        }
        let now = self.step();
        self.machine.handle(now, event);
    }

    fn step(&mut self) -> Duration {
        let step = Instant::now();
        self.now += (step - std::mem::replace(&mut self.last_step, step)).min(LONGEST_STEP);
        self.now
    }

    fn flush(&mut self) {
        let mut instructions = std::mem::take(&mut self.instructions);
        self.machine.flush(&mut instructions);
        for instruction in instructions.drain(..) {
            match instruction {
                Instruction::ToClient(link, messages) => self.post(link, Outgoing::Client(messages)),
                Instruction::ToWorker(link, messages) => self.post(link, Outgoing::Worker(messages)),
                Instruction::Disconnect(link) => drop(self.outboxes.remove(&link)),
                Instruction::Probe(contact) => self.links.probe(contact),
                Instruction::Journal(mark, records) => {
                    if let Some(journal) = &mut self.journal {
                        journal.append(mark, records);
                    }
                }
                Instruction::Archive(order) => self.archive.carry_out(order),
                Instruction::Inspect(client, id, target) => {
                    if !self.watch.ask(client, id, target) {
                        self.machine.answer_inspection(
                            client,
                            id,
                            Err("the scheduler has too many questions to answer".into()),
                        );
                    }
                }
                Instruction::Shutdown => self.shut_down = true,
            }
        }
        self.instructions = instructions;
        if let Some(journal) = &mut self.journal {
            journal.compact_if_due(self.now, &self.machine);
        }
    }

    fn post(&mut self, link: LinkId, messages: Outgoing) {
        // A peer that falls too far behind loses its link, and is told everything anew on the next.
        if self.outboxes.get(&link).is_some_and(|outbox| !outbox.post(messages)) {
            self.outboxes.remove(&link);
        }
    }
}
