//! The calls that prepare every Python executor: telling the workers, and hearing how they went.

use std::{collections::BTreeMap, sync::Arc};

use whimbrel_protocol::{
    WorkerId,
    message::{Answer, Failure, Preparation, PreparationId, ToWorker},
};

use super::{Change, Effect, Machine, lines::Subject};
use crate::machine::load::{Worker, WorkerIndex};

/// How one set-up call ended on one worker.
type Prepared = (PreparationId, Option<Arc<Failure>>);

/// Each change sends every worker the order of the whole list.
const MAX_PREPARATIONS: usize = 4096;

type Outcomes = Vec<(PreparationId, Option<Arc<Failure>>)>;

/// The list that each worker has last caught up with.
pub(super) type Reports = BTreeMap<WorkerId, Outcomes>;

impl Machine {
    pub(super) fn prepare(&mut self, preparation: Preparation) -> Effect {
        let others =
            self.coordination.tables.preparations.iter().filter(|other| other.name != preparation.name);
        if others.count() >= MAX_PREPARATIONS {
            let reason =
                format!("a cluster may have {MAX_PREPARATIONS} worker plugins and uploads, and no more");
            return Effect::none(Answer::Conflict(reason));
        }
        self.change(Change::Prepared(preparation.clone()));
        for worker in self.workers.indices() {
            self.send_preparations(worker, vec![preparation.clone()]);
        }
        Effect::once(Answer::Done)
    }

    pub(super) fn unprepare(&mut self, name: &str) -> Effect {
        if !self.coordination.tables.preparations.iter().any(|preparation| preparation.name == name) {
            return Effect::none(Answer::Count(0));
        }
        self.change(Change::Unprepared(name.into()));
        for worker in self.workers.indices() {
            self.send_preparations(worker, Vec::new());
        }
        Effect::once(Answer::Count(1))
    }

    /// Follows the welcome on each link, so it comes before any task.
    pub(in crate::machine) fn tell_preparations(&mut self, worker: WorkerIndex) {
        let all = self.coordination.tables.preparations.clone();
        if !all.is_empty() {
            self.send_preparations(worker, all);
        }
    }

    fn send_preparations(&mut self, worker: WorkerIndex, new: Vec<Preparation>) {
        if self.workers[worker].spec.runs_python {
            self.workers
                .send(worker, ToWorker::Preparations { order: self.preparation_order().collect(), new });
        }
    }

    fn preparation_order(&self) -> impl Iterator<Item = PreparationId> {
        self.coordination.tables.preparations.iter().map(|preparation| preparation.id)
    }

    pub(in crate::machine) fn on_prepared(&mut self, worker: WorkerIndex, outcomes: Outcomes) {
        // A welcome says nothing of an empty list, so a worker that missed the last removal is told now.
        if !outcomes.is_empty() && self.coordination.tables.preparations.is_empty() {
            self.send_preparations(worker, Vec::new());
        }
        self.coordination.reports.insert(self.workers[worker].id(), outcomes);
        self.coordination.lines.stir(Subject::Prepared);
    }

    fn reports(&self) -> impl Iterator<Item = (&Worker, &[Prepared])> {
        let reported =
            |worker: &Worker| self.coordination.reports.get(&worker.id()).map_or(&[][..], |all| all);
        let python = self.workers.iter().filter(|(_, worker)| worker.spec.runs_python);
        python.map(move |(_, worker)| (worker, reported(worker)))
    }

    pub(super) fn are_workers_prepared(&self) -> bool {
        self.recovery.is_none()
            && self
                .reports()
                .all(|(_, outcomes)| outcomes.iter().map(|(id, _)| *id).eq(self.preparation_order()))
    }

    pub(super) fn outcomes_of(&self, name: &str) -> Answer {
        let position = self.coordination.tables.preparations.iter().position(|one| one.name == name);
        let failure = |outcomes: &[(_, Option<Arc<Failure>>)]| outcomes.get(position?)?.1.clone();
        Answer::Prepared(
            self.reports().map(|(worker, outcomes)| (worker.address(), failure(outcomes))).collect(),
        )
    }
}
