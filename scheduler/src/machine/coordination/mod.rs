//! What clients share through the scheduler: locks, queues, variables, datasets, events and the
//! executors' preparations.
//!
//! This file takes each call to its one effect and its reply. `tables` holds what is durable, `asks`
//! says what each call does, and `lines` keeps those that wait in order.

mod asks;
mod leases;
mod lines;
mod log;
mod pins;
mod preparations;
mod tables;
mod validate;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use whimbrel_protocol::{
    ClientNumber, RequestId,
    message::{Answer, Ask, Coordinate, Reply, Ticket, ToClient},
};

pub(super) use self::pins::KEEPER;
pub use self::tables::Change;
use self::{
    lines::{Lines, Subject, Waiter},
    preparations::Reports,
    tables::{Receipt, Tables},
};
use super::{Machine, Mark, Record};

/// The most that is kept in all, beside the log of events.
const MAX_KEPT_BYTES: usize = 1 << 30;
/// The most calls that one client may have waiting, unsettled or holding a lease.
const MAX_OPEN_CALLS: usize = 100_000;

/// One call of one client.
type CallId = (ClientNumber, Ticket);

fn calls_of(client: ClientNumber) -> std::ops::RangeInclusive<CallId> {
    (client, Ticket(0))..=(client, Ticket(u64::MAX))
}

#[derive(Default)]
pub(super) struct Coordination {
    tables: Tables,
    lines: Lines,
    reports: Reports,
    /// When the leases of each client that has coordinated end, unless it is heard from.
    deadlines: BTreeMap<ClientNumber, Duration>,
    /// Replies, in order, each waiting for its mark to be durable.
    replies: VecDeque<(Mark, ClientNumber, RequestId, Result<Reply, String>)>,
}

/// What a call did.
struct Effect {
    answer: Answer,
    /// Whether making the call again could do or say something else.
    needs_receipt: bool,
}

impl Machine {
    pub(super) fn on_coordinate(&mut self, client: ClientNumber, id: RequestId, message: Coordinate) {
        self.renew_leases(client);
        match message {
            Coordinate::Call(ticket, ask) => {
                self.on_call((client, ticket), id, ask);
                return self.serve_waiters();
            }
            Coordinate::Withdraw { ticket, undo } => {
                if let Some(Waiter { request: Some(id), .. }) =
                    self.coordination.lines.remove((client, ticket))
                {
                    self.answer(client, id, Answer::Withdrawn, false);
                }
                if undo {
                    self.give_back((client, ticket));
                    self.end_lease((client, ticket));
                }
            }
            Coordinate::Settle(ticket) => self.drop_receipt((client, ticket)),
            Coordinate::Renew => {}
        }
        self.reply(client, id, Ok(Reply::Done));
        self.serve_waiters();
    }

    fn on_call(&mut self, call: CallId, id: RequestId, ask: Ask) {
        let Coordination { tables, lines, .. } = &mut self.coordination;
        if let Some(receipt) = tables.receipts.get(&call) {
            let answer = receipt.answer.clone();
            return self.answer(call.0, id, answer, true);
        }
        if tables.leases.contains_key(&call) {
            return self.answer(call.0, id, Answer::Done, false);
        }
        if lines.resume(call, id) {
            return;
        }
        let waiter = Waiter { call, request: Some(id), ask };
        match self.admit(&waiter) {
            Ok(()) => {
                let place = self.coordination.lines.next_place();
                if !self.try_to_serve(place, &waiter) {
                    self.coordination.lines.insert(place, waiter);
                }
            }
            Err(reason) => self.reply(call.0, id, Err(reason)),
        }
    }

    /// Refuses a call that would pass a limit. What frees room is never refused for the want of it.
    fn admit(&self, Waiter { call, ask, .. }: &Waiter) -> Result<(), String> {
        let Coordination { tables, lines, .. } = &self.coordination;
        ask.check_size()?;
        // Nobody would make these again, so their replies wait for the disk instead.
        if let Some(fault) = &self.journal_fault
            && !matches!(ask, Ask::Release(_) | Ask::Listen { .. })
        {
            return Err(fault.clone());
        }
        let frees = matches!(
            ask,
            Ask::Release(_)
                | Ask::Remove { .. }
                | Ask::Close { .. }
                | Ask::Dissolve { .. }
                | Ask::Unprepare { .. }
        );
        let unsettled = tables.open_calls.get(&call.0).copied().unwrap_or(0);
        let open = if frees { unsettled / 2 } else { unsettled + lines.count_of(call.0) };
        if open >= MAX_OPEN_CALLS {
            return Err(format!("a client may have {MAX_OPEN_CALLS} leases and waiting calls, and no more"));
        }
        let adds = matches!(
            ask,
            Ask::Store { .. } | Ask::Put { .. } | Ask::Open { .. } | Ask::Limit { .. } | Ask::Prepare { .. }
        );
        // The rest may use a reserve, so that a full scheduler can be emptied.
        let limit = if adds { MAX_KEPT_BYTES } else { MAX_KEPT_BYTES + MAX_KEPT_BYTES / 4 };
        if !frees && tables.bytes + lines.bytes + ask.size_bytes() > limit {
            return Err(format!(
                "the scheduler's {} MiB for queues, variables, datasets, metadata and uploads are full\n\
                 hint: delete some, and share large values as futures",
                MAX_KEPT_BYTES >> 20
            ));
        }
        Ok(())
    }

    /// Carries out the call and answers it, unless it has to wait.
    fn try_to_serve(&mut self, place: u64, waiter: &Waiter) -> bool {
        let Some(Effect { answer, needs_receipt }) = self.carry_out(place, waiter.call, &waiter.ask) else {
            return false;
        };
        // What ended a wait may be over by the time that the call is sent again.
        let waited = matches!(waiter.ask, Ask::Await { .. }) && self.coordination.lines.has(place);
        let needs_receipt = needs_receipt || waited;
        if needs_receipt {
            let taken_from = match &waiter.ask {
                Ask::Take { queue, .. } => Some(queue.clone()),
                _ => None,
            };
            self.change(Change::Receipt(waiter.call, Some(Receipt { answer: answer.clone(), taken_from })));
        }
        if let Some(id) = waiter.request {
            self.answer(waiter.call.0, id, answer, needs_receipt);
        }
        true
    }

    fn serve_waiters(&mut self) {
        while let Some(subject) = self.coordination.lines.next_stirred() {
            let mut from = 0;
            while let Some((place, waiter)) = self.coordination.lines.next_to_serve(&subject, from) {
                from = place + 1;
                if self.try_to_serve(place, &waiter) {
                    self.coordination.lines.remove(waiter.call);
                } else if subject.takes_turns() {
                    break;
                }
            }
        }
        self.settle();
    }

    /// Returns to their queue the items of a call whose reply nobody will use.
    fn give_back(&mut self, call: CallId) {
        let Some(Receipt { answer: Answer::Entries(items), taken_from: Some(queue) }) =
            self.coordination.tables.receipts.get(&call).cloned()
        else {
            return;
        };
        if self.coordination.tables.queues.contains_key(&queue) {
            for item in items.into_iter().rev() {
                self.change(Change::Pushed { queue: queue.clone(), item, front: true });
            }
        }
        self.drop_receipt(call);
    }

    fn drop_receipt(&mut self, call: CallId) {
        if self.coordination.tables.receipts.contains_key(&call) {
            self.change(Change::Receipt(call, None));
        }
    }

    fn answer(&mut self, client: ClientNumber, id: RequestId, answer: Answer, receipt: bool) {
        self.reply(client, id, Ok(Reply::Answer { answer, receipt }));
    }

    fn reply(&mut self, client: ClientNumber, id: RequestId, reply: Result<Reply, String>) {
        let mark = Mark(self.last_mark.0 + u64::from(!self.records.is_empty()));
        self.coordination.replies.push_back((mark, client, id, reply));
    }

    /// The one way in which what is durable changes.
    fn change(&mut self, change: Change) {
        self.record(|_| Record::Coordination(change.clone().into()));
        self.coordination.lines.stir_for(&change, &self.coordination.tables);
        let applied = self.apply_change(change);
        debug_assert_eq!(applied, Ok(()));
    }

    /// Makes a change that is in the journal already.
    pub(super) fn apply_change(&mut self, change: Change) -> Result<(), &'static str> {
        self.coordination.tables.apply(change)?;
        self.update_pins()
    }

    pub(super) fn coordination_records(&self) -> impl Iterator<Item = Record> {
        self.coordination.tables.snapshot().into_iter().map(|change| Record::Coordination(change.into()))
    }

    pub(super) fn coordination_bytes(&self) -> u64 {
        (self.coordination.tables.bytes + self.coordination.tables.log.bytes) as u64
    }

    /// Serves those whose turn has come, and sends the replies that are durable.
    pub(super) fn flush_coordination(&mut self) {
        if self.coordination.lines.is_stirred() {
            self.serve_waiters();
        }
        let durable = self.durable;
        while let Some((_, client, id, reply)) =
            self.coordination.replies.pop_front_if(|reply| reply.0 <= durable)
        {
            self.clients.send(client, ToClient::Reply { id, reply });
        }
    }

    pub(super) fn tick_coordination(&mut self) {
        self.expire_leases();
        self.coordination.reports.retain(|worker, _| self.workers.find(*worker).is_some());
        // A worker that was awaited may have gone.
        self.coordination.lines.stir(Subject::Prepared);
    }

    /// The client will send its calls again, and one that was withdrawn may then have another answer.
    pub(super) fn suspend_calls(&mut self, client: ClientNumber) {
        self.coordination.replies.retain(|reply| reply.1 != client);
        self.coordination.lines.suspend(client);
        self.shorten_leases(client);
    }

    /// A client settles all that it has used before it says goodbye, so the rest never reached it.
    pub(super) fn give_back_unused(&mut self, client: ClientNumber) {
        let calls: Vec<_> =
            self.coordination.tables.receipts.range(calls_of(client)).map(|(call, _)| *call).collect();
        calls.into_iter().rev().for_each(|call| self.give_back(call));
    }

    pub(super) fn end_calls(&mut self, client: ClientNumber) {
        self.coordination.lines.remove_all_of(client);
        self.coordination.deadlines.remove(&client);
        self.end_leases(client);
        while let Some((&call, _)) = self.coordination.tables.receipts.range(calls_of(client)).next() {
            self.drop_receipt(call);
        }
    }
}
