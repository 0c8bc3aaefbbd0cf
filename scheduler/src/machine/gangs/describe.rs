//! Gangs, as `why` and the dashboard tell of them.

use whimbrel_protocol::{Key, message::Failure};

use super::{
    Gang,
    gather::{Room, total},
};
use crate::machine::{
    Machine,
    task::{State, TaskIndex},
    why::amounts,
};

/// One gang. Its ranks are the tasks `<key>-rank-<number>`.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct GangInfo {
    pub key: Key,
    pub function: String,
    pub size: u32,
    pub status: GangStatus,
    pub priority: i32,
    /// How often this scheduler has started or resumed it.
    pub attempts: u32,
    /// By rank, the address of the worker on which it runs, or `None`.
    pub workers: Vec<Option<String>>,
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum GangStatus {
    /// For its inputs.
    Waiting,
    /// For room.
    Queued,
    Running,
    Finished,
    Failed,
    /// Nothing needs its result.
    Released,
}

impl Machine {
    /// The newest gangs, newest first.
    pub fn describe_gangs(&self, limit: usize) -> Vec<GangInfo> {
        let mut gangs: Vec<_> = self.gangs.all.iter().collect();
        gangs.sort_unstable_by_key(|(_, gang)| std::cmp::Reverse(gang.turn.1));
        gangs.into_iter().take(limit).map(|(index, gang)| self.describe_gang(*index, gang)).collect()
    }

    /// The slots of the largest gang that waits for room or runs. A smaller cluster is of no use to it.
    pub(in crate::machine) fn largest_gang_slots(&self) -> u64 {
        let waiting = self.gangs.waiting.iter().map(|(_, index)| *index);
        let running = self.gangs.musters.values().filter_map(|muster| muster.gang);
        let slots = |gang: &Gang| gang.ranks.len() as u64 * u64::from(gang.options.booking.slots);
        waiting.chain(running).filter_map(|index| self.gangs.all.get(&index)).map(slots).max().unwrap_or(0)
    }

    fn describe_gang(&self, index: TaskIndex, gang: &Gang) -> GangInfo {
        let worker_of = |rank: &TaskIndex| match self.tasks[*rank].state {
            State::Assigned { worker } => Some(self.workers[worker].address()),
            _ => None,
        };
        GangInfo {
            key: self.key_of(index),
            function: self.functions[self.tasks[gang.ranks[0]].function].function.name.clone(),
            size: gang.ranks.len() as u32,
            status: match self.tasks[index].state {
                State::Done(_) => GangStatus::Finished,
                State::Failed(_) => GangStatus::Failed,
                _ if gang.attempt.is_some() => GangStatus::Running,
                State::Released => GangStatus::Released,
                _ if self.gangs.waiting.contains(&(gang.turn, index)) => GangStatus::Queued,
                _ => GangStatus::Waiting,
            },
            priority: gang.options.priority,
            attempts: gang.attempts,
            workers: gang.ranks.iter().map(worker_of).collect(),
            why: self.why_task(index),
        }
    }

    /// How a gang stands, or a rank that waits for room. It is `None` where what holds for any task
    /// says it all.
    pub(in crate::machine) fn gang_standing(&self, task: TaskIndex) -> Option<String> {
        let state = &self.tasks[task].state;
        let Some(index) = self.gangs.find(task) else {
            let is_stray = self.tasks[task].is_of_gang() && matches!(state, State::Queued);
            return is_stray.then(|| "is part of a gang that the scheduler does not have".into());
        };
        let gang = &self.gangs.all[&index];
        let is_ready = |rank: &TaskIndex| matches!(self.tasks[*rank].state, State::Queued);
        let standing = match (state, gang.attempt) {
            (State::Queued, _) if task == index => {
                return Some("waits for a worker to list its results".into());
            }
            (State::Waiting { .. }, Some(_)) if task == index => self.why_running(gang)?,
            (State::Waiting { .. } | State::Queued, None) if gang.ranks.iter().all(is_ready) => {
                self.why_not_started(index, gang)
            }
            (State::Queued, _) => "waits until all of its ranks can start".into(),
            _ => return None,
        };
        let retry = (gang.attempts > u32::from(gang.attempt.is_some()))
            .then(|| format!("; this is attempt {}", gang.attempts + u32::from(gang.attempt.is_none())));
        let what = if task == index { "a gang" } else { "in a gang" };
        Some(format!("is {what} of {} that {standing}{}", gang.ranks.len(), retry.unwrap_or_default()))
    }

    /// Whether the task is a gang, and this the failure of one of its ranks.
    pub(in crate::machine) fn failed_as_gang(&self, task: TaskIndex, failure: &Failure) -> bool {
        let rank = failure.rank.and_then(|rank| self.gangs.ranks_of(task).get(rank as usize));
        rank.is_some_and(|rank| failure.origin == Some(self.key_of(*rank)))
    }

    fn why_running(&self, gang: &Gang) -> Option<String> {
        let muster = self.gangs.musters.get(&gang.attempt?)?;
        let running =
            || muster.seats.iter().enumerate().filter_map(|(rank, seat)| Some((rank, seat.as_ref()?.0)));
        // The rank whose worker has been silent longest is the likeliest to explain a wait.
        let silence = |worker| self.now.saturating_sub(self.workers[worker].last_heard).as_secs() / 3;
        let (rank, worker) = running().min_by_key(|(_, worker)| std::cmp::Reverse(silence(*worker)))?;
        let failing = if muster.is_failing() { ", and waits to learn why another has failed" } else { "" };
        let first = self.why_assigned(gang.ranks[rank], worker);
        Some(format!("is running {} of its ranks{failing}: rank {rank} {first}", running().count()))
    }

    fn why_not_started(&self, index: TaskIndex, gang: &Gang) -> String {
        let (booking, size) = (&gang.options.booking, gang.ranks.len());
        let slots = |ranks: usize| ranks as u64 * u64::from(booking.slots.max(1));
        let each = amounts(booking);
        let each =
            if each.is_empty() { String::new() } else { format!(" ({} for each rank)", each.join(" and ")) };
        let needs = format!("needs {} slot{}{each}", slots(size), if slots(size) == 1 { "" } else { "s" });

        let class = &self.classes[self.tasks[gang.ranks[0]].class];
        if let Err(reason) = self.able_workers(&class.needs) {
            return format!("{needs}, and has 0 available: each rank {reason}");
        }
        let rooms = self.rooms(gang, &class.needs.eligible(&self.workers), &Default::default());
        let count = |part: fn(&Room) -> u32| total(&rooms, part);
        let (ever, now) = (count(|room| room.ever), count(|room| room.now));
        if ever < size {
            let mut runs = rooms.iter().flat_map(|room| self.workers[room.worker].runs.values());
            let holds = runs.any(|run| run.seceded && run.booked.is_some());
            let aside = if holds {
                ", beside what tasks that have seceded hold"
            } else if self.workers.iter().any(|(_, worker)| !class.needs.has_time(worker)) {
                ", beside workers that have too little time left"
            } else {
                ""
            };
            return format!("{needs}, and has only {} available in the whole cluster{aside}", slots(ever));
        }
        let ahead = self.gangs.waiting.range(..(gang.turn, index)).count();
        let reason = match self.last_attempt_left_on(index) {
            Some(worker) => {
                format!("it waits for its last attempt to stop on {}", self.workers[worker].address())
            }
            None if count(|room| room.soon) < size => {
                "it waits for other gangs to end, or a worker to be back".into()
            }
            None if now < size => "it gathers the rest as tasks end".into(),
            None if ahead > 0 => "they are claimed by a gang that is ahead of it".into(),
            None => "it is about to start".into(),
        };
        format!("{needs}, and has {} available now; {reason}", slots(now.min(size)))
    }
}
