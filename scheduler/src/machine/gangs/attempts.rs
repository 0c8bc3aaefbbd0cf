//! One attempt of a gang, from its start to its end, and which rank is named when it fails.
//!
//! When one rank fails its peers fail too, and their reports may come first. So a failure that only
//! echoes another's, or that comes while some rank's worker is away or leaving, waits for a better cause.

use std::{sync::Arc, time::Duration};

use whimbrel_protocol::{
    Digest, TaskId,
    message::{Failure, FailureKind, GangToken, Outcome},
};

use crate::machine::{
    Machine,
    load::{Retiring, Run, WorkerIndex},
    task::{State, TaskIndex},
};

/// How long an echo waits for its cause. A rank that is stuck past its time limit is killed in 2 s.
const ECHO_PATIENCE: Duration = Duration::from_secs(3);

/// An attempt whose ranks run or have results. It outlives a gang whose future was dropped.
pub(super) struct Muster {
    pub gang: Option<TaskIndex>,
    /// By rank, until that has ended.
    pub seats: Vec<Option<(WorkerIndex, TaskId)>>,
    /// The ranks' inputs. A rank that has finished needs them again if another fails.
    pub pinned: Vec<TaskIndex>,
    /// An earlier scheduler started it, and its ranks may have failed for want of one.
    resumed: bool,
    setback: Option<Setback>,
}

struct Setback {
    rank: usize,
    cause: Cause,
    at: Duration,
}

pub(super) enum Cause {
    /// It failed because a peer had ended.
    Echo(Arc<Failure>),
    Failed(Arc<Failure>),
    /// Its worker was lost.
    Lost(Arc<Failure>),
    /// It did not run to its end, and nobody is to blame.
    Returned,
}

impl Cause {
    pub(super) fn of(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Failed(failure) if failure.kind == FailureKind::Echo => Self::Echo(failure),
            Outcome::Failed(failure) if failure.kind == FailureKind::Rescheduled => Self::Returned,
            Outcome::Failed(failure) | Outcome::Crashed { failure, .. } => Self::Failed(failure),
            Outcome::Finished { .. } | Outcome::Returned => Self::Returned,
        }
    }

    /// The higher explains the lower.
    fn weight(&self) -> u8 {
        match self {
            Self::Echo(_) => 0,
            Self::Failed(_) => 1,
            Self::Lost(_) | Self::Returned => 2,
        }
    }
}

impl Muster {
    pub(super) fn is_failing(&self) -> bool {
        self.setback.is_some()
    }

    pub(super) fn running(&self) -> impl Iterator<Item = (WorkerIndex, TaskId)> {
        self.seats.iter().flatten().copied()
    }
}

impl Machine {
    /// The ranks of an attempt that have ended, or `None` if the attempt is over. While workers rejoin
    /// a restarted scheduler, none is known to have.
    pub fn ended_ranks(&self, token: GangToken) -> Option<Vec<u32>> {
        let Some(muster) = self.gangs.musters.get(&token) else { return self.is_recovering().then(Vec::new) };
        Some((0..).zip(&muster.seats).filter(|(_, seat)| seat.is_none()).map(|(rank, _)| rank).collect())
    }

    pub(super) fn start_attempt(&mut self, index: TaskIndex, seats: &[WorkerIndex]) {
        self.gangs.last_token = self.gangs.last_token.then(Digest(0, self.tasks[index].id.0));
        let (token, gang) = (GangToken(self.gangs.last_token), &self.gangs.all[&index]);
        let (ranks, places) = (gang.ranks.clone(), self.places(gang, token, seats));
        self.open_attempt(index, token, seats.iter().copied().map(Some), false);
        for ((rank, worker), place) in ranks.into_iter().zip(seats).zip(places) {
            self.assign_as(rank, *worker, Some(Arc::new(place)));
        }
    }

    pub(super) fn open_attempt(
        &mut self,
        index: TaskIndex,
        token: GangToken,
        seats: impl Iterator<Item = Option<WorkerIndex>>,
        resumed: bool,
    ) {
        let Some(gang) = self.gangs.all.get_mut(&index) else { return };
        (gang.attempt, gang.attempts, gang.has_recalled) = (Some(token), gang.attempts + 1, false);
        self.gangs.waiting.remove(&(gang.turn, index));
        let ranks = gang.ranks.iter().map(|rank| &self.tasks[*rank]);
        let seats = seats.zip(ranks.clone()).map(|(worker, rank)| Some((worker?, rank.id))).collect();
        let pinned: Vec<_> = ranks.flat_map(|rank| rank.inputs.iter().map(|edge| edge.task)).collect();
        for &input in &pinned {
            if *self.gangs.pins.entry(input).and_modify(|pins| *pins += 1).or_insert(1) == 1 {
                self.tasks[input].needed_by += 1;
                self.agenda.wanted.push(input);
            }
        }
        self.gangs.musters.insert(token, Muster { gang: Some(index), seats, pinned, resumed, setback: None });
    }

    fn unpin(&mut self, inputs: Vec<TaskIndex>) {
        for input in inputs {
            if *self.gangs.pins.entry(input).and_modify(|pins| *pins -= 1).or_default() == 0 {
                self.gangs.pins.remove(&input);
                self.tasks[input].needed_by -= 1;
                self.agenda.unwanted.push(input);
            }
        }
    }

    /// A rank's run has ended with no result.
    pub(in crate::machine) fn rank_failed(&mut self, run: &Run, outcome: Outcome) {
        self.rank_ended(run, Some(Cause::of(outcome)));
        // A failure is recorded before its worker is told to forget it.
        if let Some((token, _)) = run.rank
            && let Some(index) = self.gangs.musters.get(&token).and_then(|muster| muster.gang)
        {
            self.review_attempt(index, token);
        }
    }

    pub(in crate::machine) fn rank_finished(&mut self, run: &Run) {
        self.rank_ended(run, None);
    }

    /// A rank's worker is gone. `fault` completes "the worker …" if it did not leave in good order.
    pub(in crate::machine) fn rank_lost(&mut self, run: &Run, address: &str, fault: Option<&str>) {
        let lost = |fault| Failure::shared(FailureKind::Crashed, format!("the worker at {address} {fault}"));
        self.rank_ended(run, Some(fault.map(lost).map_or(Cause::Returned, Cause::Lost)));
    }

    fn rank_ended(&mut self, run: &Run, cause: Option<Cause>) {
        if let Some(task) = run.task.filter(|_| cause.is_some()) {
            self.try_again(task);
        }
        let Some((token, rank)) = run.rank.map(|(token, rank)| (token, rank as usize)) else { return };
        let Some(muster) = self.gangs.musters.get_mut(&token) else { return };
        muster.seats[rank] = None;
        let explains =
            |cause: &Cause| muster.setback.as_ref().is_none_or(|first| cause.weight() > first.cause.weight());
        if let Some(cause) = cause.filter(explains) {
            muster.setback = Some(Setback { rank, cause, at: self.now });
        }
        match muster.gang {
            Some(index) => self.gangs.touch(index),
            None => self.orphan_attempt(token),
        }
    }

    /// Lets an attempt run on without its gang, for as long as some rank runs and none has failed.
    pub(super) fn orphan_attempt(&mut self, token: GangToken) {
        let Some(muster) = self.gangs.musters.get_mut(&token) else { return };
        muster.gang = None;
        if muster.is_failing() || muster.running().next().is_none() {
            self.end_attempt(token);
        } else {
            let pinned = std::mem::take(&mut muster.pinned);
            self.unpin(pinned);
        }
    }

    /// Ends the attempt if it cannot succeed, or has no more to do. Says whether that is decided.
    pub(super) fn review_attempt(&mut self, index: TaskIndex, token: GangToken) -> bool {
        let (gang, muster) = (&self.gangs.all[&index], &self.gangs.musters[&token]);
        let Some(setback) = &muster.setback else {
            let states = || gang.ranks.iter().map(|rank| &self.tasks[*rank].state);
            let lacks_result = states().any(|state| matches!(state, State::Waiting { .. } | State::Queued));
            if lacks_result || states().all(|state| matches!(state, State::Released)) {
                self.end_attempt(token);
            }
            return true;
        };
        let any_away = (muster.running().map(|(worker, _)| &self.workers[worker]))
            .any(|worker| worker.link.is_none() || worker.retiring == Some(Retiring::Leaving));
        let may_hear_more = muster.running().next().is_some() && self.now < setback.at + ECHO_PATIENCE;
        match setback.cause {
            Cause::Echo(_) if any_away || may_hear_more => return false,
            Cause::Failed(_) if any_away => return false,
            _ => {}
        }
        match self.end_attempt(token) {
            Some(Muster { resumed: true, setback: Some(Setback { cause: Cause::Echo(_), .. }), .. }) => {}
            Some(Muster { setback: Some(Setback { rank, cause, .. }), .. }) => {
                self.charge(index, rank, cause)
            }
            _ => {}
        }
        true
    }

    /// Called as a gang or a rank fails, for whatever reason.
    pub(in crate::machine) fn stop_gang_of(&mut self, task: TaskIndex) {
        let Some(gang) = self.gangs.find(task).and_then(|index| self.gangs.all.get_mut(&index)) else {
            return;
        };
        // Whoever retries it by hand starts afresh.
        (gang.retries_used, gang.losses) = (0, 0);
        if let Some(token) = gang.attempt {
            self.end_attempt(token);
        }
    }

    /// Stops the ranks that run, and frees the results of those that have finished.
    fn end_attempt(&mut self, token: GangToken) -> Option<Muster> {
        let mut muster = self.gangs.musters.remove(&token)?;
        for (worker, id) in muster.running() {
            // The runs of a worker that is being dropped are gone already.
            let task = self.workers[worker].runs.get(&id).and_then(|run| run.task);
            self.stop(worker, id);
            task.into_iter().for_each(|task| self.try_again(task));
        }
        if let Some(gang) = muster.gang.and_then(|index| self.gangs.all.get_mut(&index)) {
            gang.attempt = None;
            self.gangs.touched.extend(muster.gang);
            for rank in gang.ranks.clone() {
                let holders = self.tasks[rank].stored().map(|stored| stored.replicas.clone());
                for holder in holders.into_iter().flatten().rev() {
                    self.remove_replica(rank, holder);
                    self.workers.free(holder, self.tasks[rank].id);
                }
            }
        }
        self.unpin(std::mem::take(&mut muster.pinned));
        Some(muster)
    }

    /// Counts a failed attempt, and fails the gang through this rank if it has no retry left.
    pub(super) fn charge(&mut self, index: TaskIndex, rank: usize, cause: Cause) {
        let Some(gang) = self.gangs.all.get_mut(&index) else { return };
        let mut failure = match cause {
            Cause::Returned => return,
            Cause::Lost(_) if gang.losses < self.settings.allowed_failures => return gang.losses += 1,
            _ if gang.retries_used < gang.options.retries => return gang.retries_used += 1,
            Cause::Echo(failure) | Cause::Failed(failure) | Cause::Lost(failure) => failure,
        };
        let named = Arc::make_mut(&mut failure);
        named.message = format!("rank {rank} of {}: {}", gang.ranks.len(), named.message);
        named.rank = Some(rank as u32);
        if named.kind == FailureKind::Echo {
            named.kind = FailureKind::Raised;
        }
        let task = gang.ranks[rank];
        self.fail(task, failure);
    }
}
