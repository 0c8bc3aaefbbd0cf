//! What a daemon has given its executor and not had back, and the reading of reports against that.
//!
//! A report of something that the ledger does not list is ignored.

use std::{io, os::fd::AsFd, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use whimbrel_protocol::{
    Blob, ClusterId, Digest, SerialMap,
    message::{Failure, FailureKind, Function, Stream},
};

use crate::{
    executor::{Event, Input, InputValue, Job, MAX_JOBS, Output, Reply, Room, Ticket, Value, Wrote},
    process::{
        region::Region,
        socket::Outbox,
        wire::{Control, Frames, MAX_REPORT_BYTES, Made, Report, Sent, SentInput, Work},
    },
};

pub(super) enum Request {
    Serialise(Reply<Value>),
    Call(Reply<Blob>),
}

/// What one read of the ring brought.
#[derive(Default)]
pub(super) struct News {
    pub(super) events: Vec<Event>,
    /// The number and size of each room that the executor asks for.
    pub(super) needs: Vec<(u64, u64)>,
    pub(super) any: bool,
}

pub(super) struct Ledger {
    pub(super) region: Region,
    pub(super) work: Outbox,
    pub(super) control: Outbox,
    reports: Frames,
    ring_position: u64,
    /// The claim word of each job that has not ended.
    jobs: SerialMap<u64, u32>,
    free_claims: Vec<u32>,
    cluster: Option<ClusterId>,
    functions: FxHashMap<Digest, (u64, Arc<Function>)>,
    requests: FxHashMap<u64, Request>,
    pub(super) rooms: FxHashMap<u64, Room>,
    last_number: u64,
}

impl Ledger {
    pub(super) fn new(region: Region, work: Outbox, control: Outbox) -> Self {
        Self {
            region,
            work,
            control,
            reports: Frames::default(),
            ring_position: 0,
            jobs: SerialMap::default(),
            free_claims: (0..MAX_JOBS as u32).rev().collect(),
            cluster: None,
            functions: FxHashMap::default(),
            requests: FxHashMap::default(),
            rooms: FxHashMap::default(),
            last_number: 0,
        }
    }

    /// Queues the jobs, and returns those beyond [`MAX_JOBS`].
    pub(super) fn send(&mut self, cluster: ClusterId, jobs: Vec<Job>) -> Vec<Ticket> {
        if self.cluster.replace(cluster) != Some(cluster) {
            self.work.push(&Work::Cluster(cluster));
        }
        let mut excess = Vec::new();
        for Job { ticket: Ticket(ticket), task, key, function, arguments, inputs, actor, .. } in jobs {
            let Some(claim) = self.free_claims.pop() else {
                excess.push(Ticket(ticket));
                continue;
            };
            self.jobs.insert(ticket, claim);
            self.region.queue(claim, ticket);
            let (function, inputs) = (self.define(function), self.attach(inputs));
            self.work.push(&Work::Job(Sent { ticket, claim, task, key, function, arguments, inputs, actor }));
        }
        self.ask_to_hear_at_half();
        excess
    }

    /// The other half of the queue keeps the executor busy while the worker refills it.
    fn ask_to_hear_at_half(&self) {
        self.region.set_countdown(self.jobs.len().div_ceil(2) as u64);
    }

    fn define(&mut self, function: Arc<Function>) -> u64 {
        // Another client's context may be what lets the same code load.
        if let Some((number, known)) = self.functions.get(&function.digest)
            && (Arc::ptr_eq(known, &function) || known.context == function.context)
        {
            return *number;
        }
        self.forget(function.digest);
        self.last_number += 1;
        self.work.push(&Work::Define(self.last_number, function.clone()));
        self.functions.insert(function.digest, (self.last_number, function));
        self.last_number
    }

    pub(super) fn forget(&mut self, function: Digest) {
        if let Some((number, _)) = self.functions.remove(&function) {
            self.work.push(&Work::Forget(number));
        }
    }

    fn attach(&mut self, inputs: SmallVec<[Input; 2]>) -> SmallVec<[SentInput; 2]> {
        let (several, mut first_places) = (inputs.len() > 1, FxHashMap::default());
        let sent = inputs.into_iter().enumerate().map(|(place, Input { task, value })| {
            let first = if several { *first_places.entry(task).or_insert(place) } else { place };
            match value {
                _ if first != place => SentInput::Repeat(first),
                InputValue::Bytes(bytes) => SentInput::Bytes(bytes),
                InputValue::Lease { lease, size_bytes } => {
                    self.work.attach(lease);
                    SentInput::Lease { size_bytes }
                }
                InputValue::Resident(ticket) => SentInput::Resident(ticket.0),
                InputValue::Prior(ticket) => SentInput::Prior(ticket.0),
            }
        });
        sent.collect()
    }

    pub(super) fn withdraw(&mut self, ticket: u64) -> bool {
        self.jobs.get(&ticket).is_some_and(|&claim| self.region.withdraw(claim, ticket)) && self.end(ticket)
    }

    /// The jobs that have started, and whose end has not been read.
    pub(super) fn running(&self) -> Vec<Ticket> {
        let started = self.jobs.iter().filter(|(ticket, claim)| !self.region.is_queued(**claim, **ticket));
        let mut started: Vec<_> = started.map(|(ticket, _)| Ticket(*ticket)).collect();
        started.sort_unstable();
        started
    }

    fn end(&mut self, ticket: u64) -> bool {
        self.jobs.remove(&ticket).map(|claim| self.free_claims.push(claim)).is_some()
    }

    pub(super) fn request(&mut self, request: Request) -> u64 {
        self.last_number += 1;
        self.requests.insert(self.last_number, request);
        self.last_number
    }

    pub(super) fn grant(&mut self, number: u64, room: Result<Room, Arc<Failure>>) {
        let granted = room.and_then(|room| {
            let descriptor = room.segment().as_fd().try_clone_to_owned().map_err(|error| {
                Failure::shared(FailureKind::Memory, format!("cannot share memory for a result: {error}"))
            })?;
            self.control.attach(Arc::new(descriptor));
            self.rooms.insert(number, room);
            Ok(())
        });
        self.control.push(&Control::Grant { room: number, granted });
    }

    /// Reads all that the executor has reported. After an error the ring is of no more use.
    pub(super) fn read(&mut self, news: &mut News) -> io::Result<()> {
        if self.region.read(&mut self.ring_position, &mut self.reports.bytes)? == 0 {
            return Ok(());
        }
        news.any = true;
        while let Some(report) = self.reports.next(MAX_REPORT_BYTES)? {
            let event = self.hear(report, news)?;
            news.events.extend(event);
        }
        self.ask_to_hear_at_half();
        Ok(())
    }

    fn hear(&mut self, report: Report, news: &mut News) -> io::Result<Option<Event>> {
        Ok(match report {
            Report::Ready(versions) => Some(Event::Ready { versions }),
            Report::Started(ticket) => {
                self.jobs.contains_key(&ticket).then_some(Event::Started(Ticket(ticket)))
            }
            Report::Finished { ticket, made, duration_ns } => {
                let (output, duration) = (self.output(made)?, Duration::from_nanos(duration_ns));
                news.events.pop_if(|last| matches!(last, Event::Started(started) if started.0 == ticket));
                self.end(ticket).then_some(Event::Finished { ticket: Ticket(ticket), output, duration })
            }
            Report::Failed { ticket, failure } => {
                self.end(ticket).then_some(Event::Failed { ticket: Ticket(ticket), failure })
            }
            Report::Bounced(ticket) => self.end(ticket).then_some(Event::Bounced(Ticket(ticket))),
            Report::Seceded { ticket, seceded } => {
                self.jobs.contains_key(&ticket).then_some(Event::Seceded { ticket: Ticket(ticket), seceded })
            }
            Report::Wrote { ticket, stream, bytes, to_everyone } => {
                let tickets = ticket.into_iter().map(Ticket).collect();
                // A line is often written in several parts.
                match news.events.last_mut() {
                    Some(Event::Wrote(last))
                        if (&last.tickets, last.stream, last.to_everyone)
                            == (&tickets, stream, to_everyone)
                            && stream != Stream::Event =>
                    {
                        last.bytes.extend_from_slice(&bytes);
                        None
                    }
                    _ => Some(Event::Wrote(Box::new(Wrote {
                        tickets,
                        stream,
                        bytes: bytes.to_vec(),
                        to_everyone,
                    }))),
                }
            }
            Report::Sampled(samples) => Some(Event::Sampled(samples)),
            Report::NeedRoom { room, size_bytes } => {
                news.needs.push((room, size_bytes));
                None
            }
            Report::AbandonRoom(room) => {
                self.rooms.remove(&room);
                None
            }
            Report::Answer { request, answer } => {
                self.answer(request, answer)?;
                None
            }
        })
    }

    fn output(&mut self, made: Made) -> io::Result<Output> {
        Ok(match made {
            Made::Bytes(bytes) => Output::Value(Value::Bytes(bytes)),
            Made::Room(room) => Output::Value(Value::Shared(
                self.rooms.remove(&room).ok_or_else(|| io::Error::other("a result is in no known room"))?,
            )),
            Made::Resident { size_bytes } => Output::Resident { size_bytes },
        })
    }

    fn answer(&mut self, request: u64, answer: Result<Made, Arc<Failure>>) -> io::Result<()> {
        let answer = match answer {
            Ok(made) => Ok(self.output(made)?),
            Err(failure) => Err(failure),
        };
        // Whoever asked may have stopped waiting.
        match (self.requests.remove(&request), answer) {
            (Some(Request::Serialise(reply)), Ok(Output::Value(value))) => drop(reply.send(Ok(value))),
            (Some(Request::Serialise(reply)), Err(failure)) => drop(reply.send(Err(failure))),
            (Some(Request::Call(reply)), Ok(Output::Value(Value::Bytes(bytes)))) => {
                drop(reply.send(Ok(bytes)))
            }
            (Some(Request::Call(reply)), Err(failure)) => drop(reply.send(Err(failure))),
            _ => return Err(io::Error::other("an answer fits no request")),
        }
        Ok(())
    }

    /// Makes sure that nothing more starts, reads the last reports, and returns the jobs that had
    /// started and not ended.
    pub(super) fn close(&mut self, news: &mut News) -> Vec<Ticket> {
        self.jobs.retain(|&ticket, &mut claim| !self.region.withdraw(claim, ticket));
        // What cannot be read leaves its job among those that started.
        let _ = self.read(news);
        let mut started: Vec<_> = self.jobs.drain().map(|(ticket, _)| Ticket(ticket)).collect();
        started.sort_unstable();
        started
    }
}
