//! The worker's standing with its scheduler across links: greeting, heartbeats, redialling, ending.

use std::time::Duration;

use tokio::{task::AbortHandle, time::Instant};
use whimbrel_protocol::{
    Address, Link,
    message::{FromWorker, Hello, ToWorker, WorkerHello},
};

use super::{Command, Route, Shell, access::Put, jobs::describe, uplink::Uplink};
use crate::{Error, machine::Event};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// The pause after a link that broke before its welcome.
const REDIAL_PAUSE: Duration = Duration::from_millis(200);
/// How long a worker that has been asked to leave waits for an absent scheduler to take its results.
const LEAVING_PATIENCE: Duration = Duration::from_secs(10);

type Frame = Result<Vec<ToWorker>, whimbrel_protocol::Error>;

pub(super) struct Session {
    route: Route,
    /// The moment from which the worker's `time_left` counts.
    began: Instant,
    scheduler: Option<Address>,
    uplink: Option<Uplink>,
    dialling: Option<AbortHandle>,
    /// `None` while it has a welcomed link.
    pub(super) away_since: Option<Instant>,
    leaving: bool,
    outbox: Vec<FromWorker>,
    next_heartbeat: Instant,
    /// Scattered values that came between a hello and its welcome, which may change the cluster.
    puts: Vec<Put>,
}

impl Session {
    pub(super) fn new(route: Route, began: Instant) -> Self {
        Self {
            route,
            began,
            scheduler: None,
            uplink: None,
            dialling: None,
            away_since: Some(began),
            leaving: false,
            outbox: Vec::new(),
            next_heartbeat: began,
            puts: Vec::new(),
        }
    }

    pub(super) async fn next_frame(&mut self) -> Frame {
        let Some(uplink) = &mut self.uplink else { return std::future::pending().await };
        uplink.incoming.recv().await.unwrap_or(Err(whimbrel_protocol::Error::Closed))
    }

    pub(super) fn ready_frame(&mut self) -> Option<Frame> {
        self.uplink.as_mut()?.incoming.try_recv().ok()
    }

    pub(super) fn next_heartbeat(&self) -> Instant {
        self.next_heartbeat
    }

    pub(super) fn tell(&mut self, message: FromWorker) {
        self.outbox.push(message);
    }

    pub(super) fn flush(&mut self) {
        if let Some(uplink) = self.uplink.as_ref().filter(|_| !self.outbox.is_empty()) {
            let room = Vec::with_capacity(self.outbox.len().min(4096));
            uplink.send(std::mem::replace(&mut self.outbox, room));
        }
    }

    pub(super) async fn close(&mut self) {
        self.dialling.take().iter().for_each(AbortHandle::abort);
        self.puts.clear();
        if let Some(uplink) = self.uplink.take() {
            uplink.finish().await;
        }
    }
}

impl Shell {
    pub(super) fn greet(&mut self, scheduler: Address, link: Link) {
        if self.session.scheduler.replace(scheduler.clone()).is_some_and(|old| old == self.setup.scheduler) {
            self.setup.scheduler = scheduler.clone();
        }
        self.dialer.set_scheduler(scheduler);
        let (resumes, mut inventory) = (self.machine.cluster(), self.machine.inventory());
        inventory.output = self.outlet.repeat();
        let mut spec = self.spec.clone();
        spec.time_left = spec.time_left.map(|left| left.saturating_sub(self.session.began.elapsed()));
        let hello = Hello::Worker(Box::new(WorkerHello { spec, resumes, inventory }));
        self.session.uplink = Some(Uplink::open(link, hello));
        self.feed(Event::Dialled);
    }

    pub(super) fn read(&mut self, frame: Frame) {
        let messages = match frame {
            Ok(messages) => messages,
            Err(error) => return self.redial(&error),
        };
        for message in messages {
            let welcome = if let ToWorker::Welcome { cluster } = message { Some(cluster) } else { None };
            match message {
                ToWorker::PeerGone(peer) => self.dialer.forget(peer),
                ToWorker::OutputTaken(number) => self.outlet.taken(number),
                ToWorker::Welcome { cluster } => self.resume_output(cluster),
                _ => {}
            }
            self.feed(Event::Scheduler(message));
            if let Some(cluster) = welcome {
                // By now the results of any other cluster are dropped.
                *self.access.cluster.lock() = cluster;
                self.dialer.set_cluster(cluster);
                self.welcomed();
            }
        }
    }

    fn welcomed(&mut self) {
        self.session.away_since = None;
        self.status.send_modify(|status| status.welcomed = true);
        let (name, address, slots) = (&self.spec.name, &self.spec.contact.address, self.spec.slots);
        let scheduler = self.session.scheduler.as_ref().map(tracing::field::display);
        tracing::info!(%name, %address, slots, scheduler, "joined the cluster");
        for put in std::mem::take(&mut self.session.puts) {
            self.put(put);
        }
    }

    pub(super) fn put(&mut self, put: Put) {
        if self.session.uplink.is_some() && self.session.away_since.is_some() {
            return self.session.puts.push(put);
        }
        let Put { cluster, values, done } = put;
        let is_ours = self.machine.cluster() == Some(cluster);
        for (task, form) in values.into_iter().filter(|_| is_ours) {
            self.feed_with(Event::Arrived { fetch: None, task, result: describe(&form) }, Some(form));
        }
        let _ = done.send(());
    }

    fn redial(&mut self, cause: &whimbrel_protocol::Error) {
        self.session.uplink = None;
        self.session.outbox.clear();
        self.feed(Event::LinkLost);
        if self.end.is_some() {
            return;
        }
        let pause = if self.session.away_since.is_some() { REDIAL_PAUSE } else { Duration::ZERO };
        if pause.is_zero() {
            tracing::info!(%cause, "lost the link to the scheduler");
        }
        let since = *self.session.away_since.get_or_insert(self.now);
        let (route, access) = (self.session.route.clone(), self.access.clone());
        let dialling = tokio::spawn(async move {
            tokio::time::sleep(pause).await;
            access.command(Command::Dialled(route.dial(since).await.map(Box::new)));
        });
        self.session.dialling = Some(dialling.abort_handle());
    }

    pub(super) fn beat(&mut self) {
        self.session.next_heartbeat = self.now + HEARTBEAT_EVERY;
        self.session.tell(FromWorker::Heartbeat(self.access.usage(self.watch.usage())));
    }

    pub(super) fn tend_session(&mut self) {
        let away_since = self.session.away_since;
        if self.session.leaving
            && away_since.is_some_and(|since| self.machine.is_empty() || self.now >= since + LEAVING_PATIENCE)
        {
            return self.say_goodbye();
        }
        if self.now < self.session.next_heartbeat {
            return;
        }
        self.status.send_modify(|status| status.usage = self.watch.usage());
        let Some(since) = away_since else { return self.beat() };
        self.session.next_heartbeat = self.now + HEARTBEAT_EVERY;
        // With no link, whoever dials keeps the time, and knows the cause.
        if self.session.uplink.is_some()
            && self.session.route.deadline(since).is_some_and(|end| end <= self.now)
        {
            self.give_up(self.session.route.gave_up("it does not answer this worker's hello".into()));
        }
    }

    pub(super) fn leave(&mut self) {
        self.session.leaving = true;
        self.feed(Event::Leave);
    }

    pub(super) fn say_goodbye(&mut self) {
        if self.end.is_none() {
            self.session.tell(FromWorker::Goodbye);
            self.end = Some(Ok(()));
        }
    }

    pub(super) fn give_up(&mut self, error: Error) {
        self.session.uplink = None;
        self.end.get_or_insert(if self.session.leaving { Ok(()) } else { Err(error) });
    }

    pub(super) fn closed_by_scheduler(&mut self, reason: String, refused: bool) {
        tracing::info!(name = %self.spec.name, "closed by the scheduler: {reason}");
        self.session.uplink = None;
        self.end.get_or_insert(if refused { Err(Error::Refused(reason)) } else { Ok(()) });
    }
}
