//! What is amiss, in plain words: slow tasks, skewed partitions, idle workers and spilling.

use std::{collections::VecDeque, sync::Arc};

use bytesize::ByteSize;
use serde::Serialize;

use super::{Bar, History, SECOND_US, keep, seconds};
use crate::machine::observe::{Backlog, Survey};

/// A task is compared with this many of the latest of its function, and with no fewer than `FEWEST`.
const SIBLINGS: usize = 64;
const FEWEST: usize = 4;
/// A shorter time may be only a first import.
const SLOW_RUNNING_US: u64 = 3 * SECOND_US;
const SLOW_FINISHED_US: u64 = 10 * SECOND_US;
const LARGE_BYTES: u64 = 8 << 20;
/// A shorter backlog may be on its way to the idle workers.
const BACKLOG_US: u64 = 3 * SECOND_US;
/// How long what is over is still told.
pub const REMEMBERED_US: u64 = 600 * SECOND_US;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub text: String,
    pub hint: &'static str,
    pub key: Option<String>,
    pub function: Option<Arc<str>>,
    pub worker: Option<String>,
}

/// The latest results of one function, and those that stood out.
#[derive(Default)]
pub(super) struct Siblings {
    durations_us: VecDeque<u64>,
    sizes_bytes: VecDeque<u64>,
    slowest: Option<Bar>,
    largest: Option<Bar>,
    pub last_us: u64,
}

impl Siblings {
    pub(super) fn add(&mut self, bar: &Bar) {
        keep(&mut self.durations_us, bar.busy_us, SIBLINGS);
        keep(&mut self.sizes_bytes, bar.size_bytes, SIBLINGS);
        self.last_us = bar.end_us;
        let outdo = |record: &mut Option<Bar>, measure: fn(&Bar) -> u64| {
            if record
                .as_ref()
                .is_none_or(|old| measure(old) < measure(bar) || old.end_us + REMEMBERED_US < bar.end_us)
            {
                *record = Some(bar.clone());
            }
        };
        if bar.busy_us >= SLOW_FINISHED_US {
            outdo(&mut self.slowest, |bar| bar.busy_us);
        }
        if bar.size_bytes >= LARGE_BYTES {
            outdo(&mut self.largest, |bar| bar.size_bytes);
        }
    }
}

/// The median of `siblings`, if `value` is far above it and well above most of them.
fn stands_out(value: u64, siblings: &VecDeque<u64>) -> Option<u64> {
    let mut sorted = Vec::from_iter(siblings.iter().copied());
    sorted.sort_unstable();
    let last = sorted.len().checked_sub(1).filter(|_| sorted.len() >= FEWEST)?;
    (value / 8 >= sorted[last / 2] && value / 4 >= sorted[last * 3 / 4]).then_some(sorted[last / 2])
}

/// A moment at which more of the results were on disk than in memory.
#[derive(Clone, Copy)]
pub(super) struct Spill {
    pub at_us: u64,
    pub spilled_bytes: u64,
    stored_bytes: u64,
}

impl Spill {
    pub(super) fn of(survey: &Survey) -> Option<Self> {
        let usages = || survey.workers.iter().map(|worker| &worker.usage);
        let spilled_bytes = usages().fold(0, |sum, usage| usage.spilled_bytes.saturating_add(sum));
        let stored_bytes = usages().fold(0, |sum, usage| usage.stored_bytes.saturating_add(sum));
        (spilled_bytes > stored_bytes.max(LARGE_BYTES)).then_some(Self {
            at_us: survey.now_us,
            spilled_bytes,
            stored_bytes,
        })
    }
}

fn time(us: u64) -> String {
    match us {
        ..1000 => "under 1 ms".into(),
        1000..SECOND_US => format!("{} ms", us / 1000),
        SECOND_US..100_000_000 => format!("{:.1} s", seconds(us)),
        _ => humantime::format_duration(std::time::Duration::from_secs(us / SECOND_US)).to_string(),
    }
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

impl History {
    /// What is so now, then what was so after `since_us`.
    pub fn findings(&self, survey: &Survey, since_us: u64) -> Vec<Finding> {
        let mut findings = self.slow_running(survey);
        let lasting = self.backlog_since_us.is_some_and(|at_us| at_us + BACKLOG_US <= survey.now_us);
        findings.extend(survey.backlog.as_ref().filter(|_| lasting).map(idle));
        findings.extend(match Spill::of(survey) {
            Some(spill) => Some(spilling("are", spill)),
            None => {
                self.worst_spill.filter(|spill| spill.at_us >= since_us).map(|spill| spilling("were", spill))
            }
        });
        let mut siblings: Vec<_> = self.siblings.values().collect();
        siblings.sort_unstable_by_key(|siblings| std::cmp::Reverse(siblings.last_us));
        for Siblings { durations_us, sizes_bytes, slowest, largest, .. } in siblings {
            let recent = |bar: &&Bar| bar.end_us >= since_us;
            if let Some(bar) = largest.as_ref().filter(recent)
                && let Some(usual) = stands_out(bar.size_bytes, sizes_bytes)
            {
                let (size, function) = (ByteSize(bar.size_bytes), &bar.task.function);
                let text =
                    format!("made a result of {size}, and other {function} tasks make {}.", ByteSize(usual));
                let hint = "Repartition, or split the key that most rows share.";
                findings.push(about(survey, bar, "skewed_partition", &text, hint));
            }
            if let Some(bar) = slowest.as_ref().filter(recent)
                && let Some(usual) = stands_out(bar.busy_us, durations_us)
            {
                let (took, worker, function) = (time(bar.busy_us), &bar.worker.name, &bar.task.function);
                let text = format!(
                    "took {took} on worker {worker}, and other {function} tasks take {}.",
                    time(usual)
                );
                findings.push(about(survey, bar, "slow_task", &text, "Compare its inputs with theirs."));
            }
        }
        findings
    }

    /// One finding for each function, on the task that has run longest.
    fn slow_running(&self, survey: &Survey) -> Vec<Finding> {
        let mut slow: indexmap::IndexMap<u64, (&Bar, u64, u64)> = Default::default();
        for (bar, code) in self.running_with_code() {
            let age_us = survey.now_us.saturating_sub(bar.start_us);
            if age_us >= SLOW_RUNNING_US
                && let Some(usual_us) =
                    self.siblings.get(code).and_then(|all| stands_out(age_us, &all.durations_us))
            {
                slow.entry(*code).and_modify(|(.., more)| *more += 1).or_insert((bar, usual_us, 0));
            }
        }
        let finding = |(bar, usual_us, more): (&Bar, u64, u64)| {
            let age = time(survey.now_us.saturating_sub(bar.start_us));
            let (worker, function, usual) = (&bar.worker.name, &bar.task.function, time(usual_us));
            let mut text = format!(
                "has been running for {age} on worker {worker}, and other {function} tasks take {usual}."
            );
            if more > 0 {
                text += &format!(" {} slow too.", counted(more, "more is", "more are"));
            }
            about(survey, bar, "slow_task", &text, "Its stack shows where it is.")
        };
        slow.into_values().map(finding).collect()
    }
}

fn about(survey: &Survey, bar: &Bar, kind: &'static str, text: &str, hint: &'static str) -> Finding {
    let key = bar.task.key(survey.cluster).to_string();
    let (function, worker) = (Some(bar.task.function.clone()), Some(bar.worker.name.clone()));
    Finding { kind, text: format!("{key} {text}"), hint, key: Some(key), function, worker }
}

fn idle(Backlog { idle_workers, tasks, example, reason, worker }: &Backlog) -> Finding {
    let (key, function) = example.clone().unzip();
    let waiting = counted(*tasks, "task waits", "tasks wait");
    let (text, hint) = match *idle_workers as u64 {
        0 => (format!("{waiting}, and the cluster has no workers."), "Start one with \"whimbrel worker\"."),
        idle => (
            format!(
                "{} idle while {waiting}: such tasks {reason}.",
                counted(idle, "worker is", "workers are")
            ),
            "Ask for less, spread the inputs, or add workers that fit.",
        ),
    };
    Finding { kind: "idle_workers", text, hint, key, function, worker: worker.clone() }
}

fn spilling(verb: &str, Spill { spilled_bytes, stored_bytes, .. }: Spill) -> Finding {
    let (disk, memory) = (ByteSize(spilled_bytes), ByteSize(stored_bytes));
    Finding {
        kind: "spilling",
        text: format!("Most results {verb} spilled: {disk} on disk, beside {memory} in memory."),
        hint: "Drop futures that are no longer needed, or add memory.",
        key: None,
        function: None,
        worker: None,
    }
}
