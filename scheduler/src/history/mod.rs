//! What has happened, digested from the machine's sightings. Every table here has a bound, and none is
//! read or written on the machine's thread.

mod findings;
mod fold;
mod lanes;
mod pace;
mod story;
mod stream;

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::FxHashMap;
use whimbrel_protocol::{
    TaskId,
    message::{JobId, TaskStatus},
};

pub use self::{
    findings::{Finding, REMEMBERED_US},
    fold::{Bar, BarState},
    pace::{Pace, Sample, Samples},
    story::{Happening, Story},
    stream::{Stream, Window, natural},
};
use self::{
    findings::{Siblings, Spill},
    fold::Fold,
    lanes::Lanes,
};
use crate::machine::observe::{
    Ending, Incident, Sighting, Sightings, Survey, TaskLabel, WorkerLabel, shorten,
};

pub const SECOND_US: u64 = 1_000_000;
/// The latest attempts are kept one by one. They take 12 MB.
const RECENT: usize = 100_000;
/// Older ones are folded into this many bars, of about a minute at most.
const FOLDED: usize = 20_000;
const WIDEST_CELL_US: u64 = 1 << 26;
/// Of the older ones, this many that failed or were slow are still kept one by one.
const NOTABLE: usize = 10_000;
const NOTABLE_US: u64 = SECOND_US / 10;
/// The length of each of the other logs.
const EVENTS: usize = 10_000;
const FUNCTIONS: usize = 4096;
const ERROR_BYTES: usize = 200;
/// After a pause this long, the stream starts afresh.
const PAUSE_US: u64 = 60 * SECOND_US;

pub fn seconds(us: u64) -> f64 {
    us as f64 / 1e6
}

/// Adds to a log, and gives what fell out of it.
fn keep<T>(log: &mut VecDeque<T>, entry: T, most: usize) -> Option<T> {
    let oldest = if log.len() >= most { log.pop_front() } else { None };
    log.push_back(entry);
    oldest
}

pub struct Transfer {
    pub at_us: u64,
    pub task: TaskLabel,
    pub from: Option<Arc<WorkerLabel>>,
    pub to: Arc<WorkerLabel>,
    pub size_bytes: u64,
}

#[derive(Default)]
pub struct WorkerPast {
    lanes: Lanes,
    pub received_bytes: u64,
    pub samples: Samples,
}

impl WorkerPast {
    pub fn running(&self) -> usize {
        self.lanes.running().count()
    }
}

#[derive(Default)]
pub struct FunctionPast {
    durations_us: VecDeque<u64>,
    pub compute_us: u64,
    pub last_us: u64,
    pub pace: Pace,
}

impl FunctionPast {
    pub fn median_us(&self) -> Option<u64> {
        let mut durations_us = Vec::from_iter(self.durations_us.iter().copied());
        let middle = durations_us.len().checked_sub(1)? / 2;
        Some(*durations_us.select_nth_unstable(middle).1)
    }
}

pub struct History {
    pub recent: VecDeque<Bar>,
    /// How many attempts have ended.
    pub attempts: u64,
    folded: Fold,
    notable: VecDeque<Bar>,
    first_us: Option<u64>,
    /// From the first attempt after the last pause, to the last end.
    activity_us: Option<(u64, u64)>,
    submissions: VecDeque<(u64, TaskId)>,
    incidents: VecDeque<(u64, TaskLabel, Incident)>,
    pub transfers: VecDeque<Transfer>,
    pub transfer_count: u64,
    pub transferred_bytes: u64,
    pub workers: FxHashMap<String, WorkerPast>,
    pub functions: FxHashMap<Arc<str>, FunctionPast>,
    pub jobs: FxHashMap<JobId, Pace>,
    /// By the code of their function.
    siblings: FxHashMap<u64, Siblings>,
    pub samples: Samples,
    backlog_since_us: Option<u64>,
    worst_spill: Option<Spill>,
}

impl Default for History {
    fn default() -> Self {
        let (recent, notable, submissions, incidents, transfers) = Default::default();
        let (workers, functions, jobs, siblings, samples) = Default::default();
        Self {
            recent,
            attempts: 0,
            folded: Fold::new(FOLDED, WIDEST_CELL_US),
            notable,
            first_us: None,
            activity_us: None,
            submissions,
            incidents,
            transfers,
            transfer_count: 0,
            transferred_bytes: 0,
            workers,
            functions,
            jobs,
            siblings,
            samples,
            backlog_since_us: None,
            worst_spill: None,
        }
    }
}

fn entry<'a, T: Default>(table: &'a mut FxHashMap<String, T>, name: &str) -> &'a mut T {
    if !table.contains_key(name) {
        table.insert(name.into(), T::default());
    }
    table.get_mut(name).expect("it was just put there")
}

impl History {
    pub fn digest(&mut self, sightings: Sightings) {
        // Quick attempts are reported many at a time, and are spread over the time before their report.
        let mut reports: Vec<(u64, usize, u64)> = Vec::new();
        for (at_us, sighting) in sightings.iter() {
            let duration_us = match sighting {
                Sighting::Ended { ending: Ending::Finished { duration_us, .. }, .. } => *duration_us,
                _ => 0,
            };
            match reports.last_mut() {
                Some((report_us, count, busy_us)) if report_us == at_us => {
                    (*count, *busy_us) = (*count + 1, *busy_us + duration_us);
                }
                _ => reports.push((*at_us, 1, duration_us)),
            }
        }
        let (missed, mut seen) = (sightings.missed, sightings.drain());
        for (_, count, busy_us) in reports {
            seen.by_ref().take(count).for_each(|(at_us, sighting)| self.see(at_us, sighting, busy_us));
        }
        // Their ends may be among the missed. Those that still run are reported again.
        if missed {
            self.workers.values_mut().for_each(|worker| worker.lanes.forget_running());
        }
        if self.siblings.len() > FUNCTIONS {
            let mut times_us: Vec<_> = self.siblings.values().map(|siblings| siblings.last_us).collect();
            let cut = times_us.len() - FUNCTIONS / 2;
            let cut_us = *times_us.select_nth_unstable(cut).1;
            self.siblings.retain(|_, siblings| siblings.last_us > cut_us);
        }
    }

    fn see(&mut self, at_us: u64, sighting: Sighting, report_busy_us: u64) {
        match sighting {
            Sighting::Submitted(id) => drop(keep(&mut self.submissions, (at_us, id), EVENTS)),
            Sighting::Incident(task, incident) => {
                drop(keep(&mut self.incidents, (at_us, task, incident), EVENTS))
            }
            Sighting::Copied { task, from, to, size_bytes } => {
                entry(&mut self.workers, &to.name).received_bytes += size_bytes;
                self.transfer_count += 1;
                self.transferred_bytes = self.transferred_bytes.saturating_add(size_bytes);
                keep(&mut self.transfers, Transfer { at_us, task, from, to, size_bytes }, EVENTS);
            }
            Sighting::Running { task, code, worker, elapsed_us } => {
                self.note_activity(at_us.saturating_sub(elapsed_us), at_us);
                let lanes = &mut entry(&mut self.workers, &worker.name).lanes;
                if lanes.running().all(|(bar, _)| bar.task.id != task.id) {
                    let (lane, start_us) = lanes.choose(at_us.saturating_sub(elapsed_us), worker.slots);
                    lanes.start(Bar::running(task, worker, lane, start_us), code);
                }
            }
            Sighting::Ended { id, task, code, worker, ending } => {
                let lanes = &mut entry(&mut self.workers, &worker.name).lanes;
                let (mut bar, code) = match (lanes.stop(id), task) {
                    (Some((bar, code)), _) => (Bar { end_us: at_us.max(bar.start_us), ..bar }, code),
                    (None, Some(task)) => {
                        let own_us =
                            if let Ending::Finished { duration_us, .. } = ending { duration_us } else { 0 };
                        let back_us = own_us.max(report_busy_us / u64::from(worker.slots.max(1)));
                        let (lane, start_us) = lanes.choose(at_us.saturating_sub(back_us), worker.slots);
                        let end_us = (start_us + own_us).min(at_us).max(start_us);
                        (Bar { end_us, ..Bar::running(task, worker, lane, start_us) }, code)
                    }
                    (None, None) => return,
                };
                lanes.fill(&bar);
                (bar.state, bar.busy_us) = (BarState::Stopped, bar.span_us());
                match ending {
                    Ending::Finished { duration_us, size_bytes } => {
                        (bar.state, bar.busy_us, bar.size_bytes) =
                            (BarState::Finished, duration_us, size_bytes);
                    }
                    Ending::Failed(failure) => {
                        (bar.state, bar.failed) = (BarState::Failed, 1);
                        bar.error = Some(shorten(&failure.message, ERROR_BYTES).into());
                    }
                    Ending::Stopped => {}
                }
                self.add_attempt(bar, code);
            }
        }
    }

    fn add_attempt(&mut self, bar: Bar, code: u64) {
        self.attempts += 1;
        self.note_activity(bar.start_us, bar.end_us);
        let function = match self.functions.get_mut(&bar.task.function) {
            Some(function) => function,
            None => self.functions.entry(bar.task.function.clone()).or_default(),
        };
        (function.compute_us, function.last_us) =
            (function.compute_us.saturating_add(bar.busy_us), bar.end_us);
        if bar.state == BarState::Finished {
            keep(&mut function.durations_us, bar.busy_us, 64);
            self.siblings.entry(code).or_default().add(&bar);
        }
        if let Some(old) = keep(&mut self.recent, bar, RECENT) {
            self.folded.add(&old);
            if old.state != BarState::Finished || old.busy_us >= NOTABLE_US {
                keep(&mut self.notable, old, NOTABLE);
            }
        }
    }

    fn note_activity(&mut self, start_us: u64, end_us: u64) {
        self.first_us = Some(self.first_us.map_or(start_us, |first_us| first_us.min(start_us)));
        self.activity_us = match self.activity_us {
            Some((first_us, last_us)) if start_us < last_us + PAUSE_US || self.running().next().is_some() => {
                Some((first_us.min(start_us), last_us.max(end_us)))
            }
            _ => Some((start_us, end_us)),
        };
    }

    /// Takes in the bars of an earlier scheduler, in order.
    pub fn inherit(&mut self, bar: &Bar) {
        self.note_activity(bar.start_us, bar.end_us);
        self.folded.add(bar);
    }

    /// Follows what only a survey shows: rates, and how long a condition has lasted.
    pub fn note(&mut self, survey: &Survey) {
        let now_us = survey.now_us;
        self.backlog_since_us = survey.backlog.as_ref().map(|_| self.backlog_since_us.unwrap_or(now_us));
        if let Some(spill) = Spill::of(survey) {
            let worse =
                |old: &Spill| old.spilled_bytes > spill.spilled_bytes && old.at_us + PAUSE_US > now_us;
            let mut worst = self.worst_spill.filter(worse).unwrap_or(spill);
            worst.at_us = now_us;
            self.worst_spill = Some(worst);
        }
        let mut longest_us = FxHashMap::default();
        for bar in self.running() {
            longest_us.entry(bar.task.function.clone()).or_insert(now_us.saturating_sub(bar.start_us));
        }
        // The age of a function's oldest attempt, if that has far outlasted the others.
        let overdue_us = |name: &str, past: &FunctionPast| {
            let age_us = *longest_us.get(name)?;
            (age_us > SECOND_US.max(4 * past.median_us()?)).then_some(age_us)
        };
        // What the survey lacks is gone, so these tables are no longer than its own.
        let mut before = std::mem::take(&mut self.functions);
        for function in &survey.functions {
            let mut past = before.remove(&function.name).unwrap_or_default();
            let count = |status: TaskStatus| function.counts[status as usize];
            let started = count(TaskStatus::Processing);
            let remaining = count(TaskStatus::Waiting) + count(TaskStatus::Queued) + started;
            past.pace.note(now_us, function.finished + function.failed, remaining, started > 0);
            past.pace.doubt(overdue_us(&function.name, &past));
            self.functions.insert(function.name.clone(), past);
        }
        let mut before = std::mem::take(&mut self.jobs);
        for job in &survey.jobs {
            let (mut pace, ended) =
                (before.remove(&job.id).unwrap_or_default(), job.finished + job.failed + job.cancelled);
            pace.note(now_us, ended, job.pending + job.running, job.running > 0);
            pace.doubt(self.functions.get(&*job.function).and_then(|past| overdue_us(&job.function, past)));
            self.jobs.insert(job.id, pace);
        }
        if self.samples.kept.back().is_none_or(|last| (seconds(now_us) - last.at).abs() >= 0.9) {
            self.sample(survey);
        }
    }

    fn sample(&mut self, survey: &Survey) {
        let mut all = Sample { at: seconds(survey.now_us), ..Sample::default() };
        let mut before = std::mem::take(&mut self.workers);
        for worker in &survey.workers {
            let (name, mut past) = before
                .remove_entry(&worker.name)
                .unwrap_or_else(|| (worker.name.clone(), Default::default()));
            let (cpu_percent, spilled_bytes) = (worker.usage.cpu_percent, worker.usage.spilled_bytes);
            let memory_bytes = worker.usage.stored_bytes.saturating_add(worker.usage.executor_bytes);
            past.samples.add(
                Sample { cpu_percent, memory_bytes, spilled_bytes, ..all },
                worker.finished,
                past.received_bytes,
            );
            self.workers.insert(name, past);
            all.cpu_percent += cpu_percent;
            all.memory_bytes = all.memory_bytes.saturating_add(memory_bytes);
            all.spilled_bytes = all.spilled_bytes.saturating_add(spilled_bytes);
        }
        self.samples.add(all, self.attempts, self.transferred_bytes);
    }

    /// The attempts that run now, the oldest first.
    pub fn running(&self) -> impl Iterator<Item = &Bar> {
        self.running_with_code().map(|(bar, _)| bar)
    }

    fn running_with_code(&self) -> impl Iterator<Item = &(Bar, u64)> {
        let mut running: Vec<_> = self.workers.values().flat_map(|worker| worker.lanes.running()).collect();
        running.sort_unstable_by_key(|(bar, _)| (bar.start_us, bar.task.id));
        running.into_iter()
    }
}

impl Bar {
    pub fn running(task: TaskLabel, worker: Arc<WorkerLabel>, lane: u32, start_us: u64) -> Self {
        let (end_us, state) = (start_us, BarState::Running);
        Self {
            task,
            worker,
            lane,
            start_us,
            end_us,
            busy_us: 0,
            size_bytes: 0,
            count: 1,
            failed: 0,
            state,
            error: None,
        }
    }
}
