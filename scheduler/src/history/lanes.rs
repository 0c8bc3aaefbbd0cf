//! The rows of one worker in the task stream. A worker does not say which thread ran an attempt, so
//! each is given a lane in which it overlaps no other.

use super::fold::Bar;

/// However many slots a worker claims to have.
const MOST_LANES: usize = 4096;

#[derive(Default)]
struct Lane {
    free_from_us: u64,
    /// With the code of its function.
    running: Option<(Bar, u64)>,
}

#[derive(Default)]
pub(super) struct Lanes(Vec<Lane>);

impl Lanes {
    pub(super) fn running(&self) -> impl Iterator<Item = &(Bar, u64)> {
        self.0.iter().filter_map(|lane| lane.running.as_ref())
    }

    /// A lane for what would start then, and when it can start there.
    pub(super) fn choose(&mut self, start_us: u64, slots: u32) -> (u32, u64) {
        let free = self.0.iter().enumerate().filter(|(_, lane)| lane.running.is_none());
        let best = free.map(|(number, lane)| (lane.free_from_us.max(start_us), number)).min();
        match best {
            Some((from_us, number))
                if from_us == start_us || self.0.len() >= (slots as usize).min(MOST_LANES) =>
            {
                (number as u32, from_us)
            }
            _ => {
                self.0.push(Lane::default());
                (self.0.len() as u32 - 1, start_us)
            }
        }
    }

    pub(super) fn start(&mut self, bar: Bar, code: u64) {
        let lane = bar.lane as usize;
        self.0[lane].running = Some((bar, code));
    }

    pub(super) fn stop(&mut self, id: whimbrel_protocol::TaskId) -> Option<(Bar, u64)> {
        self.0.iter_mut().find_map(|lane| lane.running.take_if(|(bar, _)| bar.task.id == id))
    }

    pub(super) fn fill(&mut self, bar: &Bar) {
        self.0[bar.lane as usize].free_from_us = bar.end_us;
    }

    pub(super) fn forget_running(&mut self) {
        self.0.iter_mut().for_each(|lane| lane.running = None);
    }
}
