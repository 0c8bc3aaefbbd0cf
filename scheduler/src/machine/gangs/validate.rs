//! The invariants of gangs.

use rustc_hash::FxHashMap;

use super::Gang;
use crate::machine::{
    Machine,
    task::{State, TaskIndex},
};

impl Machine {
    pub(in crate::machine) fn validate_gangs(&self) -> Result<(), String> {
        for (&index, gang) in &self.gangs.all {
            self.validate_gang(index, gang)
                .map_err(|fault| format!("gang {}: {fault}", self.tasks[index].id.0))?;
        }
        let mut pins = FxHashMap::default();
        for (token, muster) in &self.gangs.musters {
            muster.pinned.iter().for_each(|input| *pins.entry(*input).or_insert(0) += 1);
            for (rank, seat) in (0..).zip(&muster.seats) {
                let runs = |(worker, id)| {
                    self.workers[worker].runs.get(&id).is_some_and(|run| run.rank == Some((*token, rank)))
                };
                if !seat.is_none_or(runs) {
                    return Err(format!("rank {rank} of attempt {token} has no run"));
                }
            }
        }
        let runs = self.workers.iter().flat_map(|(_, worker)| worker.runs.values());
        let is_abandoned = |run: &&crate::machine::load::Run| {
            !run.stopped && run.rank.is_some_and(|(token, _)| !self.gangs.musters.contains_key(&token))
        };
        if runs.filter(is_abandoned).count() > 0 {
            return Err("a rank runs on though its attempt is over".into());
        }
        if pins == self.gangs.pins { Ok(()) } else { Err("the inputs of gangs are miscounted".into()) }
    }

    fn validate_gang(&self, index: TaskIndex, gang: &Gang) -> Result<(), &'static str> {
        let count = |test: fn(&State) -> bool| {
            gang.ranks.iter().filter(|rank| test(&self.tasks[**rank].state)).count()
        };
        let under_way = count(|state| matches!(state, State::Assigned { .. } | State::Done(_)));
        let queued = count(|state| matches!(state, State::Queued));
        let is_waiting = self.gangs.waiting.contains(&(gang.turn, index));
        let is_settled = self.recovery.is_none()
            && !self.gangs.touched.contains(&index)
            && !matches!(self.tasks[index].state, State::Assigned { .. });
        match gang.attempt.map(|token| self.gangs.musters.get(&token)) {
            Some(None) => Err("its attempt is unknown"),
            Some(Some(muster)) if muster.gang != Some(index) => Err("its attempt is another's"),
            Some(Some(_)) if is_waiting => Err("it waits and runs"),
            Some(Some(_)) if is_settled && queued > 0 => Err("some of its ranks run, and others wait"),
            None if under_way > 0 => Err("a rank runs or has a result, with no attempt"),
            None if is_settled && is_waiting != (queued == gang.ranks.len()) => {
                Err("it is wrongly in or out of line")
            }
            _ => Ok(()),
        }
    }
}
