//! Clients' requests. One that cannot be answered at once becomes a [`Goal`], and is tried again
//! whenever something that it may wait for has changed.

use whimbrel_protocol::{
    ClientNumber, HoldId, RequestId,
    message::{Reply, Request, Target, ToClient, ToWorker, WorkerInfo},
};

use super::{
    Instruction, Machine, Mark,
    load::{Retiring, WorkerIndex},
    task::{State, TaskIndex},
};

pub(super) struct Goal {
    pub client: ClientNumber,
    id: RequestId,
    step: Step,
}

enum Step {
    Asked(Request),
    Rebalancing,
    Retiring(Vec<WorkerInfo>),
    /// Its cancellations are durable with this.
    Restarting(Mark),
}

impl Goal {
    pub(super) fn awaits_journal(&self) -> bool {
        matches!(self.step, Step::Restarting(_))
    }
}

type Answer = Option<Result<Reply, String>>;

impl Machine {
    pub(super) fn on_request(&mut self, client: ClientNumber, id: RequestId, request: Request) {
        if let Request::Coordinate(message) = request {
            return self.on_coordinate(client, id, message);
        }
        if let Request::Job(ask) = request {
            return self.on_job_request(client, id, ask);
        }
        if let Request::Inspect(target) = request {
            return self.instructions.push(Instruction::Inspect(client, id, target));
        }
        if let Request::Replicate { holds, .. } = &request {
            self.forgive_copies(&Vec::from_iter(
                self.resolve(client, holds).into_iter().map(|(_, task)| task),
            ));
        }
        // A restart that is sent again must not cancel what was submitted since.
        let is_repeat = request == Request::Restart
            && self.recovery.is_none()
            && self.clients.get_mut(client).is_some_and(|client| client.last_restart.replace(id) == Some(id));
        let goal = Goal {
            client,
            id,
            step: if is_repeat { Step::Restarting(self.mark_of_all_so_far()) } else { Step::Asked(request) },
        };
        if self.recovery.is_some() { self.goals.push(goal) } else { self.pursue(goal) }
    }

    pub(super) fn pursue_goals(&mut self) {
        if std::mem::take(&mut self.goals_stale) {
            self.prune_copies();
            self.hand_over();
            for goal in std::mem::take(&mut self.goals) {
                self.pursue(goal);
            }
        }
    }

    fn pursue(&mut self, mut goal: Goal) {
        match self.advance(goal.client, &mut goal.step) {
            Some(reply) => self.clients.send(goal.client, ToClient::Reply { id: goal.id, reply }),
            None => self.goals.push(goal),
        }
        self.settle();
    }

    fn advance(&mut self, client: ClientNumber, step: &mut Step) -> Answer {
        let done = |is_done: bool| is_done.then_some(Ok(Reply::Done));
        let tasks = |machine: &Self, holds: &[HoldId]| {
            machine.resolve(client, holds).into_iter().map(|(_, task)| task)
        };
        *step = match step {
            Step::Asked(Request::Workers { at_least }) => {
                let present = self.workers.iter().filter(|(_, worker)| worker.takes_work()).count();
                return (present >= *at_least as usize).then(|| Ok(Reply::Workers(self.describe_workers())));
            }
            Step::Asked(Request::Demand) => return Some(Ok(Reply::Demand(self.demand()))),
            Step::Asked(Request::Tasks(selection)) => {
                return Some(Ok(Reply::Tasks(self.describe_selection(selection))));
            }
            Step::Asked(Request::Output(request)) => return Some(self.answer_output(client, request)),
            Step::Asked(Request::Why(key)) => return Some(Ok(Reply::Text(self.why(key)))),
            Step::Asked(Request::Place { holds, workers, broadcast }) => {
                return self.targets_for(client, holds, workers, *broadcast);
            }
            Step::Asked(Request::Replicate { holds, replicas, workers, trim }) => {
                let tasks: Vec<TaskIndex> = tasks(self, holds).collect();
                return self
                    .replicate(&tasks, *replicas, workers, *trim)
                    .map_or_else(|reason| Some(Err(reason)), done);
            }
            Step::Asked(Request::Rebalance { holds, workers }) => {
                self.rebalance(holds.as_ref().map(|holds| tasks(self, holds).collect()).as_ref(), workers);
                Step::Rebalancing
            }
            Step::Asked(Request::Retire { workers }) => {
                let named = self.workers.named(workers).filter(|_| !workers.is_empty());
                let named: Vec<WorkerIndex> = named.map(|(index, _)| index).collect();
                named.iter().for_each(|&worker| self.retire(worker, Retiring::Asked));
                Step::Retiring(named.into_iter().map(|worker| self.describe_worker(worker)).collect())
            }
            Step::Asked(Request::Restart) => {
                self.cancel_all("the cluster was restarted");
                for worker in self.workers.indices() {
                    self.workers[worker].restarting = true;
                    self.workers.reclassify(worker);
                    self.workers.send(worker, ToWorker::Restart);
                }
                Step::Restarting(self.mark_of_all_so_far())
            }
            Step::Asked(Request::Shutdown) => {
                self.instructions.push(Instruction::Shutdown);
                return done(true);
            }
            Step::Asked(Request::Job(_) | Request::Inspect(_) | Request::Coordinate(_)) => {
                return Some(Err("a call is no goal".into()));
            }
            Step::Rebalancing => return done(self.copies.is_empty()),
            Step::Retiring(asked) => {
                let present = |info: &WorkerInfo| self.workers.find(info.spec.contact.id);
                if asked.iter().filter_map(present).any(|worker| self.workers[worker].retiring.is_some()) {
                    return None;
                }
                return Some(Ok(Reply::Workers(
                    asked.drain(..).filter(|info| present(info).is_none()).collect(),
                )));
            }
            Step::Restarting(mark) => {
                let is_final = *mark <= self.durable || self.journal_fault.is_some();
                return done(is_final && self.workers.iter().all(|(_, worker)| !worker.restarting));
            }
        };
        self.advance(client, step)
    }

    /// Where a client is to put scattered values: on the emptiest workers first, then in turn.
    fn targets_for(
        &mut self,
        client: ClientNumber,
        holds: &[HoldId],
        names: &[String],
        broadcast: bool,
    ) -> Answer {
        let open = self.workers.named(names).filter(|(_, worker)| worker.takes_work());
        let mut open: Vec<_> = open.map(|(index, worker)| (worker.replica_bytes, index)).collect();
        if open.is_empty() {
            return None;
        }
        open.sort_unstable();
        let mut targets = Vec::with_capacity(holds.len());
        for (position, &hold) in holds.iter().enumerate() {
            let Some(task) = self.clients.held(client, hold) else {
                return Some(Err("a scattered value was released before it was placed".into()));
            };
            let mut chosen: Vec<WorkerIndex> = open.iter().map(|(_, worker)| *worker).collect();
            let has_it = |worker: &WorkerIndex| self.workers[*worker].replicas.contains(&task);
            match self.tasks[task].state {
                State::AwaitingData | State::Done(_) if broadcast => chosen.retain(|worker| !has_it(worker)),
                State::AwaitingData | State::Done(_) if !chosen.iter().any(has_it) => {
                    chosen = vec![chosen[position % chosen.len()]]
                }
                _ => chosen.clear(),
            }
            chosen.iter().for_each(|&worker| self.introduce_to_client(client, worker));
            let workers =
                chosen.into_iter().map(|worker| self.workers[worker].spec.contact.clone()).collect();
            targets.push(Target { task: self.tasks[task].id, workers });
        }
        Some(Ok(Reply::Targets(targets)))
    }
}
