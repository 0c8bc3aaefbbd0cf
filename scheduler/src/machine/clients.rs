//! Clients' sessions, and the notices that they get.

use std::{collections::BTreeMap, time::Duration};

use rustc_hash::{FxHashMap, FxHashSet};
use whimbrel_protocol::{
    ClientId, ClientNumber, FunctionId, HoldId, RequestId, WorkerId,
    message::{ClientHello, FromClient, Op, ResultInfo, ToClient},
};

use super::{
    AfterCommit, Instruction, LinkId, Machine, Peer, Record,
    functions::FunctionIndex,
    id_map::IdMap,
    load::WorkerIndex,
    task::{State, TaskIndex},
};

pub(super) struct Client {
    pub id: ClientId,
    pub holds: IdMap,
    pub functions: FxHashMap<FunctionId, FunctionIndex>,
    /// The last batch that was applied, and the last that is durable.
    pub received: u64,
    pub durable: u64,
    pub last_restart: Option<RequestId>,
    /// The order of the last task that it created.
    pub last_order: u64,
    pub over_allowance: bool,
    link: Option<LinkId>,
    /// Its number is durable, so no later scheduler will give it to another.
    pub registered: bool,
    away_since: Duration,
    known_peers: FxHashSet<WorkerIndex>,
    outbox: Vec<ToClient>,
}

#[derive(Default)]
pub(super) struct Clients {
    all: BTreeMap<ClientNumber, Client>,
    by_id: FxHashMap<ClientId, ClientNumber>,
    pub next_number: u32,
    unsent: Vec<ClientNumber>,
}

impl Clients {
    pub(super) fn get(&self, number: ClientNumber) -> Option<&Client> {
        self.all.get(&number)
    }

    pub(super) fn get_mut(&mut self, number: ClientNumber) -> Option<&mut Client> {
        self.all.get_mut(&number)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (ClientNumber, &Client)> {
        self.all.iter().map(|(number, client)| (*number, client))
    }

    pub(super) fn numbers(&self) -> Vec<ClientNumber> {
        self.all.keys().copied().collect()
    }

    /// The task behind a hold, if `client` has that hold.
    pub(super) fn held(&self, client: ClientNumber, hold: HoldId) -> Option<TaskIndex> {
        self.get(client)?.holds.get(hold.0)
    }

    pub(super) fn insert(&mut self, number: ClientNumber, id: ClientId, registered: bool) {
        let (holds, functions, known_peers, outbox, away_since) = Default::default();
        let client = Client {
            id,
            holds,
            functions,
            received: 0,
            durable: 0,
            last_restart: None,
            last_order: 0,
            over_allowance: false,
            link: None,
            registered,
            away_since,
            known_peers,
            outbox,
        };
        self.next_number = self.next_number.max(number.0.saturating_add(1));
        self.all.insert(number, client);
        self.by_id.insert(id, number);
    }

    /// A message for a client that is away is dropped: it is told everything anew when it is back.
    pub(super) fn send(&mut self, number: ClientNumber, message: ToClient) {
        if let Some(client) =
            self.all.get_mut(&number).filter(|client| client.link.is_some() && client.registered)
        {
            if client.outbox.is_empty() {
                self.unsent.push(number);
            }
            client.outbox.push(message);
        }
    }

    pub(super) fn peer_gone(&mut self, worker: WorkerIndex, id: WorkerId) {
        for number in self.numbers() {
            if self.all.get_mut(&number).is_some_and(|client| client.known_peers.remove(&worker)) {
                self.send(number, ToClient::PeerGone(id));
            }
        }
    }

    pub(super) fn drain_outboxes(&mut self, out: &mut Vec<Instruction>) {
        for number in self.unsent.drain(..) {
            if let Some(Client { link: Some(link), outbox, .. }) = self.all.get_mut(&number)
                && !outbox.is_empty()
            {
                let room = Vec::with_capacity(outbox.len().min(4096));
                out.push(Instruction::ToClient(*link, std::mem::replace(outbox, room)));
            }
        }
    }
}

impl Machine {
    pub(super) fn open_client(&mut self, link: LinkId, hello: ClientHello) {
        let known = self.clients.by_id.get(&hello.id).copied();
        let refusal = match (known, hello.resumes) {
            (_, Some(cluster)) if cluster != self.cluster => {
                Some("the scheduler was restarted with no state directory, or another one, and has none of this client's tasks".into())
            }
            (None, Some(_)) => Some(format!(
                "this client was away for over {}, and the scheduler has released its tasks",
                humantime::format_duration(self.settings.client_timeout)
            )),
            (None, None) if self.clients.next_number >= super::coordination::KEEPER.0 => {
                Some(format!("this cluster has had its limit of {} clients", ClientNumber::MAX.0))
            }
            _ => None,
        };
        if let Some(reason) = refusal {
            return self.hang_up(link, Some(Instruction::ToClient(link, vec![ToClient::Close { reason }])));
        }
        let number = known.unwrap_or_else(|| {
            let number = ClientNumber(self.clients.next_number);
            self.clients.insert(number, hello.id, false);
            self.record(|_| Record::Client(number, hello.id));
            self.after_commit(AfterCommit::Welcome(number));
            number
        });
        self.unlink_client(number, None);
        self.links.insert(link, Peer::Client(number));
        self.renew_leases(number);
        let Some(client) = self.clients.get_mut(number) else { return };
        client.link = Some(link);
        if client.registered {
            self.welcome_client(number);
        }
    }

    pub(super) fn welcome_client(&mut self, number: ClientNumber) {
        let Some(client) = self.clients.get_mut(number) else { return };
        client.registered = true;
        let (received, durable) = (client.received, client.durable);
        let dashboard_link = self.settings.dashboard_link.clone();
        self.clients
            .send(number, ToClient::Welcome { cluster: self.cluster, number, received, dashboard_link });
        self.clients.send(number, ToClient::Durable(durable));
        if self.refusal(number).is_some() {
            self.tell_refusal(number);
        }
        for worker in self.workers.indices() {
            self.tell_versions(number, worker);
        }
        self.repeat_output(number);
        if self.recovery.is_none() {
            self.retell(number);
        }
    }

    /// Tells a client how each of its watched holds stands.
    pub(super) fn retell(&mut self, number: ClientNumber) {
        let Some(client) = self.clients.get(number).filter(|client| client.link.is_some()) else { return };
        for (id, task) in client.holds.iter().collect::<Vec<_>>() {
            if self.tasks[task].holds.iter().any(|hold| hold.id.0 == id && hold.watched) {
                self.tell(HoldId(id), task);
            }
        }
    }

    pub(super) fn tell_versions(&mut self, client: ClientNumber, worker: WorkerIndex) {
        let worker = &self.workers[worker];
        if !worker.versions.is_empty() {
            self.clients.send(
                client,
                ToClient::Versions { worker: worker.address(), versions: worker.versions.clone() },
            );
        }
    }

    /// Tells all who watch a task how it stands.
    pub(super) fn announce(&mut self, task: TaskIndex) {
        for position in 0..self.tasks[task].holds.len() {
            let hold = self.tasks[task].holds[position];
            if hold.watched {
                self.tell(hold.id, task);
            }
        }
    }

    /// As [`Self::announce`], with an inline value that the scheduler may have had no room to keep.
    pub(super) fn announce_result(&mut self, task: TaskIndex, worker: WorkerIndex, result: &ResultInfo) {
        for position in 0..self.tasks[task].holds.len() {
            let hold = self.tasks[task].holds[position];
            if hold.watched {
                self.tell_result(hold.id, task, worker, result.clone());
            }
        }
    }

    pub(super) fn tell(&mut self, hold: HoldId, task: TaskIndex) {
        match &self.tasks[task].state {
            State::Done(_) if self.tasks[task].unannounced => {}
            State::Done(stored) => {
                self.tell_result(hold, task, stored.replicas[0], self.tasks.result_info(stored))
            }
            State::Failed(failure) => {
                self.clients.send(hold.client(), ToClient::Failed { hold, failure: failure.clone() })
            }
            _ => self.clients.send(hold.client(), ToClient::Pending(hold)),
        }
    }

    fn tell_result(&mut self, hold: HoldId, task: TaskIndex, worker: WorkerIndex, result: ResultInfo) {
        self.introduce_to_client(hold.client(), worker);
        let (task, worker) = (self.tasks[task].id, self.workers[worker].id());
        self.clients.send(hold.client(), ToClient::Finished { hold, task, worker, result });
    }

    pub(super) fn introduce_to_client(&mut self, number: ClientNumber, worker: WorkerIndex) {
        if self
            .clients
            .get_mut(number)
            .is_some_and(|client| client.link.is_some() && client.known_peers.insert(worker))
        {
            self.clients.send(number, ToClient::Peer(self.workers[worker].spec.contact.clone()));
        }
    }

    pub(super) fn on_client_message(&mut self, client: ClientNumber, message: FromClient) {
        match message {
            FromClient::Batch { number, ops } => {
                let Some(session) = self.clients.get_mut(client).filter(|session| number > session.received)
                else {
                    return;
                };
                let expected = session.received + 1;
                if number != expected || !session.registered {
                    return self.remove_client(
                        client,
                        Some(&format!("batch {number} came where {expected} was due")),
                    );
                }
                session.received = number;
                let has_submitted = ops.iter().any(|op| matches!(op, Op::Submit { .. }));
                for op in ops {
                    let applied = self.apply(client, op);
                    self.settle();
                    if let Err(fault) = applied {
                        return self
                            .remove_client(client, Some(&format!("the client broke the protocol: {fault}")));
                    }
                }
                self.record(|_| Record::Received(client, number));
                self.after_commit(AfterCommit::Acknowledge(client, number));
                self.check_allowance(client, has_submitted);
            }
            FromClient::CaughtUp => self.stop_awaiting_client(client),
            FromClient::Request { id, request } => self.on_request(client, id, request),
            FromClient::Goodbye => {
                self.give_back_unused(client);
                self.remove_client(client, None);
            }
        }
    }

    pub(super) fn acknowledge(&mut self, number: ClientNumber, batch: u64) {
        let Some(client) = self.clients.get_mut(number) else { return };
        client.durable = batch;
        match client.outbox.last_mut() {
            Some(ToClient::Durable(last)) => *last = batch,
            _ => self.clients.send(number, ToClient::Durable(batch)),
        }
    }

    fn unlink_client(&mut self, number: ClientNumber, last: Option<ToClient>) {
        let Some(client) = self.clients.get_mut(number) else { return };
        let Some(link) = client.link.take() else { return };
        client.away_since = self.now;
        client.known_peers.clear();
        let mut outbox = std::mem::take(&mut client.outbox);
        outbox.extend(last);
        // It sends its requests again.
        self.goals.retain(|goal| goal.client != number);
        self.suspend_calls(number);
        self.hang_up(link, Some(Instruction::ToClient(link, outbox)));
    }

    pub(super) fn client_away(&mut self, number: ClientNumber) {
        self.unlink_client(number, None);
    }

    pub(super) fn expire_clients(&mut self) {
        let expired = |client: &Client| {
            client.link.is_none() && self.now.saturating_sub(client.away_since) > self.settings.client_timeout
        };
        for number in self
            .clients
            .iter()
            .filter(|(_, client)| expired(client))
            .map(|(number, _)| number)
            .collect::<Vec<_>>()
        {
            tracing::info!(client = number.0, "released the tasks of a client that did not come back");
            self.remove_client(number, None);
        }
    }

    pub(super) fn remove_client(&mut self, number: ClientNumber, reason: Option<&str>) {
        self.unlink_client(number, reason.map(|reason| ToClient::Close { reason: reason.into() }));
        self.end_calls(number);
        self.drop_session(number);
        self.stop_awaiting_client(number);
        self.settle();
    }

    pub(super) fn drop_session(&mut self, number: ClientNumber) {
        let Some(client) = self.clients.all.remove(&number) else { return };
        self.clients.by_id.remove(&client.id);
        self.record(|_| Record::ClientGone(number));
        self.agenda.orphans.push(client.holds.drain());
        // What the journal says next may take them for gone.
        while self.recovery.is_some() && !self.agenda.orphans.is_empty() {
            self.drop_an_orphan();
        }
        for function in client.functions.into_values() {
            self.release_function(function);
        }
    }
}
