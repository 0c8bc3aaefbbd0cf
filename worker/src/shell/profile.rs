//! The stacks that executors have sampled, counted by the second in which they arrived.
//!
//! Past a bound the two oldest periods become one, so that old samples lose their time and not
//! their count.

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use whimbrel_protocol::message::{Frame, ProfileQuery, Sampled};

const MOST_PERIODS: usize = 3600;
const MOST_COUNTS: usize = 100_000;
/// Past this many frames in all, the stacks of the oldest period are forgotten.
const MOST_FRAMES: usize = 100_000;

type Stack = Arc<(String, Vec<Frame>)>;

#[derive(Default)]
pub(super) struct Profile {
    periods: VecDeque<Period>,
    stacks: FxHashSet<Stack>,
    frames: usize,
}

struct Period {
    start_s: f64,
    stop_s: f64,
    counts: FxHashMap<Stack, u64>,
}

impl Profile {
    pub(super) fn add(&mut self, samples: Vec<Sampled>, now_s: f64) {
        let recent = self.periods.pop_back_if(|period| now_s < period.start_s + 1.0);
        let mut period =
            recent.unwrap_or(Period { start_s: now_s, stop_s: now_s, counts: Default::default() });
        period.stop_s = now_s;
        for Sampled { function, frames, count } in samples {
            let stack = Arc::new((function, frames));
            let stack = self.stacks.get(&stack).cloned().unwrap_or(stack);
            if self.stacks.insert(stack.clone()) {
                self.frames += stack.1.len() + 1;
            }
            *period.counts.entry(stack).or_default() += count;
        }
        self.periods.push_back(period);
        self.shrink();
    }

    fn shrink(&mut self) {
        while self.frames > MOST_FRAMES && self.periods.drain(..self.periods.len().div_ceil(8)).len() > 0 {
            self.stacks.retain(|stack| Arc::strong_count(stack) > 1);
            self.frames = self.stacks.iter().map(|stack| stack.1.len() + 1).sum();
        }
        let counts =
            |periods: &VecDeque<Period>| periods.iter().map(|period| period.counts.len()).sum::<usize>();
        while (self.periods.len() > MOST_PERIODS || counts(&self.periods) > MOST_COUNTS)
            && let Some(next) = self.periods.remove(1)
        {
            let oldest = &mut self.periods[0];
            oldest.stop_s = next.stop_s;
            next.counts
                .into_iter()
                .for_each(|(stack, count)| *oldest.counts.entry(stack).or_default() += count);
        }
    }

    pub(super) fn read(&self, query: &ProfileQuery) -> Vec<Sampled> {
        let overlaps = |period: &&Period| {
            query.start_s.is_none_or(|start_s| start_s <= period.stop_s)
                && query.stop_s.is_none_or(|stop_s| period.start_s <= stop_s)
        };
        let mut sums = FxHashMap::<&Stack, u64>::default();
        for (stack, count) in self.periods.iter().filter(overlaps).flat_map(|period| &period.counts) {
            if query.function.as_ref().is_none_or(|function| *function == stack.0) {
                *sums.entry(stack).or_default() += count;
            }
        }
        let sampled = |(stack, count): (&Stack, _)| Sampled {
            function: stack.0.clone(),
            frames: stack.1.clone(),
            count,
        };
        sums.into_iter().map(sampled).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(function: &str, line: u32) -> Sampled {
        let frame = Frame { function: "f".into(), file: "f.py".into(), line, first_line: 1 };
        Sampled { function: function.into(), frames: vec![frame], count: 1 }
    }

    fn count(profile: &Profile, query: ProfileQuery) -> u64 {
        profile.read(&query).iter().map(|sampled| sampled.count).sum()
    }

    #[test]
    fn old_samples_lose_their_time_and_keep_their_count() {
        let mut profile = Profile::default();
        (0..4000).for_each(|second| profile.add(vec![sample("a", 1), sample("b", 1)], second.into()));
        assert_eq!(profile.periods.len(), MOST_PERIODS);
        assert_eq!(count(&profile, ProfileQuery { function: Some("a".into()), ..Default::default() }), 4000);
        assert_eq!(count(&profile, ProfileQuery { start_s: Some(3990.0), ..Default::default() }), 20);
    }

    #[test]
    fn ever_new_stacks_push_out_the_oldest() {
        let mut profile = Profile::default();
        for second in 0..100 {
            profile.add((0..1000).map(|line| sample("a", second * 1000 + line)).collect(), second.into());
        }
        assert!((MOST_FRAMES / 2..=MOST_FRAMES).contains(&profile.frames));
        assert_eq!(count(&profile, ProfileQuery { start_s: Some(99.0), ..Default::default() }), 1000);
    }
}
