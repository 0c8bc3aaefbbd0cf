//! Clients that build random graphs, let go of parts of them, and keep the protocol's promises.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use whimbrel_protocol::{
    Blob, ClientId, ClientNumber, ClusterId, Digest, FunctionId, HoldId, KeySpec, RequestId, TaskId,
    WorkerId,
    message::{ClientHello, Failure, FromClient, Function, Op, Reply, Request, Row, Runtime, ToClient},
};
use whimbrel_scheduler::machine::{Event, LinkId};

use super::{
    Action, Check, FAULT_PHASE, WorkerAction, World, executors::number_in, network::End, oracle::NodeId,
};

const RUNTIMES: [(Runtime, &str); 5] = [
    (Runtime::Python, "python"),
    (Runtime::Native, "native"),
    (Runtime::Constant, "constant"),
    (Runtime::Scattered, "data"),
    (Runtime::List, "gang"),
];

#[derive(Clone, Debug)]
enum Standing {
    Unwatched,
    Pending,
    Finished(TaskId, WorkerId),
    Failed(Arc<Failure>),
}

pub(super) struct Client {
    id: ClientId,
    session: Option<(ClusterId, ClientNumber)>,
    link: Option<LinkId>,
    welcomed: bool,
    leaving: bool,
    last_serial: u64,
    last_batch: u64,
    not_durable: VecDeque<(u64, Vec<Op>)>,
    requests: BTreeMap<RequestId, Request>,
    holds: BTreeMap<HoldId, (NodeId, Standing)>,
}

impl World {
    pub(super) fn add_client(&mut self, index: usize) {
        let id = ClientId(uuid::Uuid::from_u128(self.rng.u128(..)));
        let (session, link, welcomed, leaving, last_serial, last_batch, not_durable, requests, holds) =
            Default::default();
        self.clients.push(Client {
            id,
            session,
            link,
            welcomed,
            leaving,
            last_serial,
            last_batch,
            not_durable,
            requests,
            holds,
        });
        self.plan(Duration::ZERO, Action::ClientDial(index));
        self.plan(Duration::ZERO, Action::ClientAct(index));
    }

    pub(super) fn client_dials(&mut self, index: usize) -> Check {
        if self.scheduler.machine.is_none() {
            self.plan(Duration::from_millis(200), Action::ClientDial(index));
            return Ok(());
        }
        let (link, client) = (self.network.open(End::Client(index)), &mut self.clients[index]);
        client.link = Some(link);
        let hello = ClientHello { id: client.id, resumes: client.session.map(|(cluster, _)| cluster) };
        self.send(link, Action::ToScheduler(link, Event::ClientOpened(link, hello)));
        Ok(())
    }

    pub(super) fn client_loses(&mut self, index: usize, link: LinkId) -> Check {
        let client = &mut self.clients[index];
        if client.link == Some(link) && !client.leaving {
            (client.link, client.welcomed) = (None, false);
            self.plan(Duration::from_millis(50), Action::ClientDial(index));
        }
        Ok(())
    }

    fn client_says(&mut self, index: usize, messages: Vec<FromClient>) {
        if let Client { link: Some(link), welcomed: true, .. } = self.clients[index] {
            self.send(link, Action::ToScheduler(link, Event::FromClient(link, messages)));
        }
    }

    fn send_batch(&mut self, index: usize, ops: Vec<Op>) {
        let client = &mut self.clients[index];
        client.last_batch += 1;
        let number = client.last_batch;
        client.not_durable.push_back((number, ops.clone()));
        self.client_says(index, vec![FromClient::Batch { number, ops }]);
    }

    fn request(&mut self, index: usize, request: Request) {
        let id = RequestId(self.rng.u64(..));
        self.clients[index].requests.insert(id, request.clone());
        self.client_says(index, vec![FromClient::Request { id, request }]);
    }

    pub(super) fn client_hears(&mut self, index: usize, link: LinkId, messages: Vec<ToClient>) -> Check {
        if self.clients[index].link != Some(link) {
            return Ok(());
        }
        for message in messages {
            let client = &mut self.clients[index];
            let (hold, standing, inline) = match message {
                ToClient::Finished { hold, task, worker, result } => {
                    (hold, Standing::Finished(task, worker), result.inline)
                }
                ToClient::Failed { hold, failure } => (hold, Standing::Failed(failure), None),
                ToClient::Pending(hold) => (hold, Standing::Pending, None),
                other => {
                    self.client_notes(index, other)?;
                    continue;
                }
            };
            let Some((node, known)) = client.holds.get_mut(&hold) else { continue };
            if let Some(bytes) = inline {
                self.oracle.check_value(*node, number_in(&bytes)?)?;
            }
            if let Standing::Failed(failure) = &standing {
                self.oracle.check_failure(*node, failure, self.faults.workers_dropped)?;
            }
            *known = standing;
        }
        Ok(())
    }

    fn client_notes(&mut self, index: usize, message: ToClient) -> Check {
        let client = &mut self.clients[index];
        match message {
            ToClient::Welcome { cluster, number, received, .. } => {
                self.client_welcomed(index, (cluster, number), received)?
            }
            ToClient::Durable(number) => client.not_durable.retain(|(other, _)| *other > number),
            ToClient::Reply { id, reply } => {
                if let (Some(Request::Place { holds, .. }), Ok(Reply::Targets(targets))) =
                    (client.requests.remove(&id), reply)
                    && let Some(&(node, _)) = client.holds.get(&holds[0])
                {
                    for contact in &targets[0].workers {
                        let worker = self
                            .workers
                            .iter()
                            .position(|worker| worker.id() == contact.id)
                            .ok_or("a target is unknown")?;
                        let delay = self.up_to(self.faults.longest_delay);
                        self.plan(
                            delay,
                            Action::Worker(
                                worker,
                                WorkerAction::Put(targets[0].task, self.oracle[node].value.number),
                            ),
                        );
                    }
                }
            }
            ToClient::Close { reason } if client.session.is_some() || !self.oracle.refusing => {
                return Err(format!("a client was sent away: {reason}"));
            }
            _ => {}
        }
        Ok(())
    }

    fn client_welcomed(&mut self, index: usize, session: (ClusterId, ClientNumber), received: u64) -> Check {
        let client = &mut self.clients[index];
        let first = client.session.is_none();
        let oldest_kept = client.not_durable.front().map_or(client.last_batch + 1, |(number, _)| *number);
        if *client.session.get_or_insert(session) != session || received + 1 < oldest_kept {
            return Err("the scheduler forgot what it had called durable".into());
        }
        client.welcomed = true;
        let missing = client.not_durable.iter().filter(|(number, _)| *number > received).cloned();
        let requests = client
            .requests
            .iter()
            .map(|(id, request)| FromClient::Request { id: *id, request: request.clone() });
        let again = missing
            .map(|(number, ops)| FromClient::Batch { number, ops })
            .chain([FromClient::CaughtUp])
            .chain(requests)
            .collect();
        self.client_says(index, again);
        if first {
            let function =
                |(runtime, name)| Arc::new(Function::new(runtime, name, Blob::default(), Blob::default()));
            self.send_batch(
                index,
                (0..)
                    .zip(RUNTIMES)
                    .map(|(id, kind)| Op::Define { id: FunctionId(id), function: function(kind) })
                    .collect(),
            );
        }
        Ok(())
    }

    pub(super) fn client_acts(&mut self, index: usize) -> Check {
        let client = &self.clients[index];
        if client.leaving {
            return Ok(());
        }
        let busy = self.now < FAULT_PHASE && client.session.is_some();
        // Scattered values are put again until the scheduler has heard of them.
        let is_placing = |hold: &HoldId| {
            client
                .requests
                .values()
                .any(|request| matches!(request, Request::Place { holds, .. } if holds[0] == *hold))
        };
        let unplaced = client.holds.iter().filter(|(hold, (node, standing))| {
            self.oracle[*node].runtime == Runtime::Scattered
                && matches!(standing, Standing::Pending)
                && !is_placing(hold)
        });
        for hold in unplaced.map(|(hold, _)| *hold).collect::<Vec<_>>() {
            let broadcast = self.rng.u8(..4) == 0;
            self.request(index, Request::Place { holds: vec![hold], workers: Vec::new(), broadcast });
        }
        if busy {
            let ops = (0..self.rng.usize(1..10)).filter_map(|_| self.invent_op(index)).collect();
            self.send_batch(index, ops);
            if let Some(mut ranks) = (self.rng.u8(..3) == 0).then(|| self.invent_gang(index)).flatten() {
                // A batch may end anywhere.
                let rest = ranks.split_off(self.rng.usize(..ranks.len()));
                self.send_batch(index, ranks);
                self.send_batch(index, rest);
            }
            self.invent_request(index);
        }
        let pause = Duration::from_millis(self.rng.u64(..1200));
        self.plan(pause, Action::ClientAct(index));
        Ok(())
    }

    /// One of the client's holds, most often a recent one.
    pub(super) fn pick_hold(&mut self, index: usize) -> Option<(HoldId, NodeId)> {
        let holds = &self.clients[index].holds;
        let among = if self.rng.bool() { holds.len().min(2) } else { holds.len() };
        let back = self.rng.choice(0..among)?;
        holds.iter().nth_back(back).map(|(hold, (node, _))| (*hold, *node))
    }

    fn invent_op(&mut self, index: usize) -> Option<Op> {
        let choice = self.rng.u8(..40);
        if choice >= 14 {
            return self.invent_row(index, choice < 17);
        }
        let (hold, node) = self.pick_hold(index)?;
        let holds = &mut self.clients[index].holds;
        Some(match choice {
            0 => {
                holds.remove(&hold);
                (self.oracle[node].cancelled, self.oracle[node].let_go) = (true, true);
                // Its consumers are cancelled with it, and may be submitted anew.
                self.oracle.nodes[node.0..].iter_mut().for_each(|later| later.let_go = true);
                Op::Cancel { holds: vec![hold], force: self.rng.bool() }
            }
            1 => {
                self.oracle[node].kept = !self.oracle[node].let_go;
                Op::Keep(vec![hold])
            }
            2 if matches!(holds[&hold].1, Standing::Failed(_)) => {
                self.oracle.nodes.iter_mut().for_each(|any| any.let_go = true);
                Op::Retry(vec![hold])
            }
            2..=4 => {
                let standing = &mut holds.get_mut(&hold)?.1;
                *standing = if matches!(standing, Standing::Unwatched) {
                    Standing::Pending
                } else {
                    standing.clone()
                };
                Op::Watch(vec![hold])
            }
            _ => {
                holds.remove(&hold);
                // Nothing brings back a task that is kept, has no key to be found by and no consumer.
                let is_input = self.oracle.nodes.iter().any(|other| other.inputs.contains(&node));
                let released = &mut self.oracle[node];
                released.let_go |=
                    !released.kept || released.pure || is_input || released.runtime == Runtime::Scattered;
                Op::Release(vec![hold])
            }
        })
    }

    /// A new computation, or with `again` one that some client has submitted before.
    fn invent_row(&mut self, index: usize, again: bool) -> Option<Op> {
        let (node, inputs): (_, Vec<HoldId>) = if again {
            let node = NodeId(self.rng.choice(0..self.oracle.nodes.len())?);
            if self.oracle[node].options.gang.is_some() {
                return None;
            }
            let hold_of = |input: &NodeId| {
                self.clients[index].holds.iter().find(|(_, (held, _))| held == input).map(|(hold, _)| *hold)
            };
            (node, self.oracle[node].inputs.iter().map(hold_of).collect::<Option<_>>()?)
        } else {
            let count = [0, 0, 1, 1, 1, 2, 2, 5][self.rng.usize(..8)];
            let (holds, nodes) = (0..count).filter_map(|_| self.pick_hold(index)).unzip();
            (self.oracle.invent(&mut self.rng, nodes, self.faults.unruly_tasks), holds)
        };
        Some(self.submission(index, node, inputs)?.1)
    }

    /// The hold on a rank is only for naming it to its gang.
    pub(super) fn submission(
        &mut self,
        index: usize,
        node: NodeId,
        inputs: Vec<HoldId>,
    ) -> Option<(HoldId, Op)> {
        let (client, spec) = (&mut self.clients[index], &self.oracle[node]);
        client.last_serial += 1;
        let hold = HoldId::new(client.session?.1, client.last_serial);
        let watched = spec.rank.is_none() && (spec.runtime == Runtime::Scattered || self.rng.u8(..4) > 0);
        if spec.rank.is_none() {
            client.holds.insert(hold, (node, if watched { Standing::Pending } else { Standing::Unwatched }));
        }
        let row = Row {
            hold,
            key: if spec.pure { KeySpec::Token(Digest(1, node.0 as u64)) } else { KeySpec::Unique },
            function: FunctionId(RUNTIMES.iter().position(|(runtime, _)| *runtime == spec.runtime)? as u32),
            arguments: (node.0 as u64).to_le_bytes()[..].into(),
            inputs: inputs.into(),
            watched,
        };
        Some((hold, Op::Submit { options: spec.options.clone(), rows: vec![row] }))
    }

    fn invent_request(&mut self, index: usize) {
        let holds = self.pick_hold(index).into_iter().map(|(hold, _)| hold).collect();
        let request = match self.rng.u8(..24) {
            0..=1 => Request::Replicate {
                holds,
                replicas: Some(self.rng.u32(1..=3)),
                workers: Vec::new(),
                trim: self.rng.bool(),
            },
            2 => {
                self.oracle.rebalanced = true;
                Request::Rebalance { holds: None, workers: Vec::new() }
            }
            3 if self.faults.unruly_tasks => {
                self.oracle.retired = true;
                Request::Retire { workers: vec![format!("worker-{}", self.rng.u8(..4))] }
            }
            4 if self.faults.unruly_tasks && self.rng.u8(..4) == 0 => {
                // It may be carried out at any later time, and cancels whatever exists then.
                self.oracle.restarted = true;
                Request::Restart
            }
            _ => return,
        };
        self.request(index, request);
    }

    /// Whether every request is answered, and every watched future has failed with an excuse or has
    /// its right value on the worker that its client was told of.
    pub(super) fn futures_have_ended(&mut self) -> Check {
        let mut checked = 0;
        for client in &self.clients {
            if !client.welcomed || !client.not_durable.is_empty() || !client.requests.is_empty() {
                return Err(format!("a client has no answer to its batches, or to {:?}", client.requests));
            }
            for (hold, (node, standing)) in &client.holds {
                match standing {
                    Standing::Unwatched => continue,
                    Standing::Pending => return Err(format!("hold {} on {node:?} has not ended", hold.0)),
                    Standing::Failed(_) => {}
                    Standing::Finished(task, worker) => {
                        let holder = self.workers.iter().find(|other| other.id() == *worker);
                        let value = holder.and_then(|holder| holder.store.get(task));
                        self.oracle.check_value(
                            *node,
                            value.ok_or_else(|| format!("task {} is not on {worker}", task.0))?.number,
                        )?;
                    }
                }
                checked += 1;
            }
        }
        if let Some(worker) = self.workers.iter().find(|worker| worker.leaving && worker.machine.is_some()) {
            return Err(format!("{} has not been let go", worker.spec.name));
        }
        self.summary.futures_checked = checked;
        Ok(())
    }

    pub(super) fn say_goodbye(&mut self) {
        for index in 0..self.clients.len() {
            self.client_says(index, vec![FromClient::Goodbye]);
            self.clients[index].leaving = true;
        }
    }
}
