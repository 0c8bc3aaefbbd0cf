//! Attempts from their assignment to their end, and the results that they wait for.
//!
//! An attempt that is not with an executor has every input stored, being made here, or being
//! fetched. When that stops being true it is returned.

use std::sync::Arc;

use smallvec::SmallVec;
use whimbrel_protocol::{
    Attempt, Blob, KeySpec, TaskId, brief,
    message::{
        Assignment, Failure, FailureKind, FromWorker, Function, Input, Options, Outcome, Precedence, Rank,
        ResultInfo, Runtime, Source,
    },
};

use super::{Held, Instruction, Lane, Machine, Out, flights::Flight};

/// An attempt that has not ended.
pub(super) struct Record {
    pub(super) attempt: Attempt,
    pub(super) key: KeySpec,
    pub(super) function: Arc<Function>,
    pub(super) arguments: Blob,
    pub(super) inputs: Vec<Input>,
    pub(super) precedence: Precedence,
    pub(super) options: Option<Arc<Options>>,
    pub(super) alone: bool,
    pub(super) expected_us: Option<u32>,
    pub(super) rank: Option<Arc<Rank>>,
    /// That of its berth, while it is in one.
    pub(super) lane: Lane,
    pub(super) berth: Option<u32>,
    pub(super) slots: u32,
    /// Distinct inputs that are not stored.
    pub(super) missing: u32,
    /// Those of them that no leading job is making.
    pub(super) unled: u32,
    /// Whether it may be sent before its inputs are stored.
    pub(super) may_follow: bool,
    pub(super) stage: Stage,
}

pub(super) enum Stage {
    Waiting,
    /// In [`Machine::followers`].
    Following,
    /// In [`Machine::ready`].
    Ready,
    /// In [`Machine::berthless`].
    Berthless,
    Sent(Flight),
}

impl Record {
    /// The inputs that must be stored here. One may appear more than once.
    pub(super) fn needs(&self) -> impl Iterator<Item = TaskId> {
        needs(&self.inputs)
    }

    pub(super) fn flight(&self) -> Option<&Flight> {
        match &self.stage {
            Stage::Sent(flight) => Some(flight),
            _ => None,
        }
    }

    pub(super) fn is_actor(&self) -> bool {
        self.options.as_ref().is_some_and(|options| options.actor)
    }
}

fn needs(inputs: &[Input]) -> impl Iterator<Item = TaskId> {
    inputs.iter().filter(|input| !matches!(input.source, Source::Inline(_))).map(|input| input.task)
}

impl Held {
    pub(super) fn info(self) -> ResultInfo {
        ResultInfo { size_bytes: self.size_bytes, resident: self.resident, inline: None }
    }
}

impl Machine {
    pub(super) fn assign(&mut self, assignment: Assignment, out: &mut Out) {
        let (task, attempt) = (assignment.task, assignment.attempt);
        if self.attempts.get(&task).is_some_and(|record| record.attempt == attempt) {
            return;
        }
        // A result of an earlier attempt of its gang is no use to this one's other ranks.
        if assignment.rank.is_some() {
            self.free(vec![task], out);
        }
        let (function, lane) = match self.admit(&assignment) {
            Ok(admitted) => admitted,
            Err(outcome) => return self.report_end(task, attempt, outcome, out),
        };
        self.stop_fetching(task, out);
        self.functions.acquire(&function);

        let Assignment { key, arguments, inputs, precedence, options, alone, expected_us, rank, .. } =
            assignment;
        let is_list = function.runtime == Runtime::List;
        // A list takes no slot, and a rank has had its slots kept for it.
        let precedence =
            if is_list || rank.is_some() { Precedence(0, (!is_list).into()) } else { precedence };
        self.ranks.extend(rank.as_ref().map(|rank| (task, rank.token)));
        let (mut missing, mut unled) = (0, 0);
        for input in &inputs {
            if matches!(input.source, Source::Inline(_))
                || !self.edges.insert((input.task, task))
                || self.results.contains_key(&input.task)
            {
                continue;
            }
            let maker = self.attempts.get(&input.task);
            missing += 1;
            unled += u32::from(!maker.and_then(|record| record.flight()).is_some_and(|flight| flight.leads));
            if let (None, Source::Remote { size_bytes, holders }) = (maker, &input.source) {
                self.fetches.want(input.task, *size_bytes, holders, precedence, self.now);
            }
        }
        let slots = options.as_ref().map_or(1, |options| options.booking.slots.clamp(1, self.config.slots));
        let record = Box::new(Record {
            attempt,
            key,
            function,
            arguments,
            inputs,
            precedence,
            options,
            alone,
            expected_us,
            rank,
            lane,
            berth: None,
            slots,
            missing,
            unled,
            may_follow: lane == Lane::Python && slots == 1 && !alone,
            stage: Stage::Waiting,
        });
        self.attempts.insert(task, record);
        if !self.ranks.is_empty() {
            // They keep their slots, which it may need.
            let waits =
                |rank: &TaskId| self.ranks.contains_key(rank) && self.attempts[rank].flight().is_none();
            for rank in self.consumers(task).filter(waits).collect::<Vec<_>>() {
                self.end(rank, Outcome::Returned, out);
            }
        }
        if lane == Lane::Constant && !is_list {
            self.send(task, None, out);
        } else {
            self.restage(task);
        }
    }

    /// The assignment's function and lane, or how it ends at once.
    fn admit(&self, assignment: &Assignment) -> Result<(Arc<Function>, Lane), Outcome> {
        let failed = |kind, message: String| Outcome::Failed(Failure::shared(kind, message));
        if self.attempts.contains_key(&assignment.task) {
            return Err(Outcome::Returned);
        }
        if let Some(held) = self.results.get(&assignment.task) {
            return Err(Outcome::Finished { result: held.info(), duration_us: 0 });
        }
        let Some(function) = self.functions.get(assignment.function) else {
            let message = "the scheduler assigned a task without defining its function";
            return Err(failed(FailureKind::UnknownFunction, message.into()));
        };
        let name = &function.name;
        let lane = match function.runtime {
            Runtime::Python if self.config.runs_python => Lane::Python,
            Runtime::Native | Runtime::Command => Lane::Native,
            Runtime::Constant if assignment.inputs.is_empty() => Lane::Constant,
            Runtime::Constant => {
                return Err(failed(FailureKind::Refused, "a constant takes no inputs".into()));
            }
            Runtime::Python => {
                let message =
                    format!("this worker cannot run the Python function {name}; start it with --python");
                return Err(failed(FailureKind::UnknownFunction, message));
            }
            Runtime::List => Lane::Constant,
            Runtime::Scattered => {
                return Err(failed(FailureKind::DataLost, "scattered data cannot be computed again".into()));
            }
        };
        let obtainable = |input: &Input| match input.source {
            Source::Inline(_) => true,
            _ if input.task == assignment.task => false,
            // A rank would keep the slot that its input's maker waits for.
            _ if assignment.rank.is_some()
                && self.attempts.get(&input.task).is_some_and(|maker| maker.flight().is_none()) =>
            {
                false
            }
            Source::Local => self.has_source(input.task),
            Source::Remote { .. } => true,
        };
        if assignment.inputs.iter().all(obtainable) {
            Ok((function.clone(), lane))
        } else {
            Err(Outcome::Returned)
        }
    }

    pub(super) fn has_source(&self, task: TaskId) -> bool {
        self.results.contains_key(&task) || self.attempts.contains_key(&task) || self.fetches.covers(task)
    }

    pub(super) fn consumers(&self, input: TaskId) -> impl Iterator<Item = TaskId> {
        self.edges.range((input, TaskId(0))..=(input, TaskId(u64::MAX))).map(|&(_, consumer)| consumer)
    }

    /// Puts an attempt that is not with an executor in the queue that its inputs call for.
    pub(super) fn restage(&mut self, task: TaskId) {
        let Some(record) = self.attempts.get_mut(&task) else { return };
        let entry = (record.precedence, task);
        match record.stage {
            Stage::Sent(_) => return,
            Stage::Following => self.followers.remove(&entry),
            Stage::Ready => self.ready.remove(&entry),
            Stage::Waiting | Stage::Berthless => {}
        }
        record.stage = if record.missing == 0 {
            self.ready.insert(entry);
            Stage::Ready
        } else if record.unled == 0 && record.may_follow {
            self.followers.insert(entry);
            Stage::Following
        } else {
            Stage::Waiting
        };
    }

    /// Adds these amounts to the `missing` and `unled` counts of the input's consumers.
    pub(super) fn recount(&mut self, input: TaskId, missing: i32, unled: i32) {
        if self.edges.is_empty() {
            return;
        }
        for consumer in self.consumers(input).collect::<SmallVec<[_; 4]>>() {
            let Some(record) = self.attempts.get_mut(&consumer) else { continue };
            record.missing = record.missing.saturating_add_signed(missing);
            record.unled = record.unled.saturating_add_signed(unled);
            match record.stage {
                Stage::Sent(_) if record.missing == 0 => {
                    self.update(consumer, |flight| flight.parked = false)
                }
                _ => self.restage(consumer),
            }
        }
    }

    pub(super) fn keep(&mut self, task: TaskId, held: Held, out: &mut Out) {
        self.residents += u32::from(held.resident);
        self.actors += u32::from(held.actor);
        self.results.insert(task, held);
        out.push(Instruction::Keep(task));
        self.recount(task, -1, -1);
    }

    pub(super) fn free(&mut self, tasks: Vec<TaskId>, out: &mut Out) {
        for task in tasks {
            let Some(held) = self.results.remove(&task) else { continue };
            self.residents -= u32::from(held.resident);
            self.actors -= u32::from(held.actor);
            self.ranks.remove(&task);
            for berth in self.berths.values_mut() {
                berth.residents.remove(&task);
            }
            out.push(Instruction::Drop(task));
            self.recount(task, 1, 1);
            self.return_consumers(task, out);
        }
    }

    /// Drops results that nobody freed. The scheduler hears of it before their consumers return.
    pub(super) fn lose(&mut self, mut tasks: Vec<TaskId>, out: &mut Out) {
        tasks.retain(|task| self.results.contains_key(task));
        if !tasks.is_empty() {
            self.tell(FromWorker::Lost(tasks.clone()), out);
            self.free(tasks, out);
        }
    }

    /// Those of the main executor.
    pub(super) fn lose_residents(&mut self, out: &mut Out) {
        if self.main_residents() > 0 {
            let in_main = |task: &TaskId| self.berths.values().all(|berth| !berth.residents.contains(task));
            let residents =
                self.results.iter().filter(|(_, held)| held.resident).map(|(task, _)| *task).filter(in_main);
            self.lose(residents.collect(), out);
        }
    }

    /// Ends an attempt with no result.
    pub(super) fn end(&mut self, task: TaskId, outcome: Outcome, out: &mut Out) {
        self.close(task, outcome, out);
        self.return_consumers(task, out);
    }

    /// Returns whatever needs this input, which is no longer coming, and whatever needs those.
    pub(super) fn return_consumers(&mut self, input: TaskId, out: &mut Out) {
        if self.edges.is_empty() {
            return;
        }
        let mut doomed: Vec<_> = self.consumers(input).collect();
        while let Some(task) = doomed.pop() {
            match self.attempts.get(&task).map(|record| record.flight()) {
                None => {}
                Some(Some(flight)) if flight.parked => self.withdraw(task, out),
                Some(Some(_)) => {}
                Some(None) => {
                    self.close(task, Outcome::Returned, out);
                    doomed.extend(self.consumers(task));
                }
            }
        }
    }

    /// Removes an attempt and reports its end. Its consumers are the caller's concern.
    pub(super) fn close(&mut self, task: TaskId, mut outcome: Outcome, out: &mut Out) {
        self.land(task);
        let Some(record) = self.attempts.remove(&task) else { return };
        match record.stage {
            Stage::Following => self.followers.remove(&(record.precedence, task)),
            Stage::Ready => self.ready.remove(&(record.precedence, task)),
            Stage::Waiting | Stage::Berthless | Stage::Sent(_) => {}
        }
        for input in record.needs() {
            self.edges.remove(&(input, task));
            // Its gang may run again, and what is on its way would then be stale.
            if record.function.runtime == Runtime::List && self.consumers(input).next().is_none() {
                self.stop_fetching(input, out);
            }
        }
        if record.rank.is_some() && !matches!(outcome, Outcome::Finished { .. }) {
            self.ranks.remove(&task);
        }
        // An executor that could has said it better.
        if let Outcome::Failed(failure) | Outcome::Crashed { failure, .. } = &mut outcome
            && failure.arguments.is_empty()
            && !record.arguments.is_empty()
        {
            Arc::make_mut(failure).arguments = brief::describe(&record.arguments);
        }
        self.functions.release(&record.function, out);
        self.report_end(task, record.attempt, outcome, out);
    }

    fn report_end(&mut self, task: TaskId, attempt: Attempt, outcome: Outcome, out: &mut Out) {
        // Whoever ends a worker may signal all of its processes at once, those that tasks started too.
        let may_be_signalled = match &outcome {
            Outcome::Failed(failure) => failure.kind == FailureKind::Raised,
            outcome => matches!(outcome, Outcome::Crashed { .. }),
        };
        let outcome = if self.leaving && may_be_signalled { Outcome::Returned } else { outcome };
        if matches!(outcome, Outcome::Failed(_) | Outcome::Crashed { .. }) {
            self.unsettled.insert((task, attempt), outcome.clone());
        }
        self.tell(FromWorker::Ended { task, attempt, outcome }, out);
    }
}
