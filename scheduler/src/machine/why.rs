//! A sentence on what a task waits for, or how it ended.

use bytesize::ByteSize;
use whimbrel_protocol::{Key, message::Booking};

use super::{
    Machine,
    load::{Worker, WorkerIndex, amount_of},
    queue::Needs,
    task::{State, TaskIndex},
};

/// How many inputs, steps back or places in a queue are looked at, so that asking is always quick.
const FARTHEST: usize = 4096;

impl Machine {
    pub fn why(&self, key: &Key) -> String {
        if let Some(sentence) = self.why_row(key) {
            return sentence;
        }
        let Some(task) = self.find_by_digest(key.digest()) else {
            return format!(
                "{key} is not known to the scheduler: it was released or cancelled, or never submitted."
            );
        };
        self.why_task(task)
    }

    pub(super) fn why_task(&self, task: TaskIndex) -> String {
        let key = self.key_of(task);
        let Some(input) = self.awaited_input(task) else { return format!("{key} {}.", self.standing(task)) };
        let missing = match self.tasks[task].state {
            State::Waiting { missing } => missing as usize,
            _ => self.tasks.inputs(task).filter(|input| input.stored().is_none()).count(),
        };
        let more = if missing > 1 { format!(" (and {} more)", missing - 1) } else { String::new() };
        let opening = format!("{key} waits for its input {}{more}", self.key_of(input));
        let mut looked_at = 0;
        let (steps, last) = std::iter::successors(Some(input), |&task| self.awaited_input(task))
            .take(FARTHEST)
            .take_while(|task| {
                looked_at += self.tasks[*task].inputs.len().min(FARTHEST);
                looked_at <= 4 * FARTHEST
            })
            .enumerate()
            .last()
            .unwrap_or((0, input));
        match steps {
            0 => format!("{opening}, which {}.", self.standing(last)),
            1 => format!("{opening}, which waits for {}, which {}.", self.key_of(last), self.standing(last)),
            _ => format!(
                "{opening}, which waits, {steps} steps back, for {}, which {}.",
                self.key_of(last),
                self.standing(last)
            ),
        }
    }

    /// The unfinished input that is furthest from running, which is the one that explains a wait.
    fn awaited_input(&self, index: TaskIndex) -> Option<TaskIndex> {
        let task = &self.tasks[index];
        let waits = match task.state {
            State::Waiting { .. } => !task.is_of_gang() || self.gang_standing(index).is_none(),
            State::Assigned { worker } => {
                self.workers[worker].runs.get(&task.id).is_some_and(|run| run.follows)
            }
            _ => false,
        };
        let unfinished = task.inputs[task.inputs.len().saturating_sub(FARTHEST)..]
            .iter()
            .map(|edge| edge.task)
            .filter(|input| waits && self.tasks[*input].stored().is_none());
        unfinished.min_by_key(|input| matches!(self.tasks[*input].state, State::Assigned { .. }))
    }

    fn standing(&self, index: TaskIndex) -> String {
        if let Some(standing) = self.gang_standing(index) {
            return standing;
        }
        let task = &self.tasks[index];
        match &task.state {
            State::Released => "is not needed by anything, and has no result".into(),
            State::AwaitingData => "is being scattered, and has not reached a worker yet".into(),
            State::Waiting { missing: 0 } => "is about to be placed".into(),
            State::Waiting { missing } => format!("waits for {missing} of its inputs"),
            State::Queued => self.why_queued(index),
            State::Assigned { worker } => self.why_assigned(index, *worker),
            State::Done(stored) => {
                let holders: Vec<_> =
                    stored.replicas.iter().map(|&worker| self.workers[worker].address()).collect();
                format!(
                    "has finished, and its result of {} is on {}",
                    ByteSize(stored.size_bytes),
                    holders.join(" and ")
                )
            }
            State::Failed(failure) => match &failure.origin {
                Some(origin) if *origin != self.key_of(index) && !self.failed_as_gang(index, failure) => {
                    format!("failed because its input {origin} did: {failure}")
                }
                _ => format!("failed: {failure}"),
            },
        }
    }

    pub(super) fn why_assigned(&self, index: TaskIndex, worker: WorkerIndex) -> String {
        let (task, worker) = (&self.tasks[index], &self.workers[worker]);
        let address = worker.address();
        let run = worker.runs.get(&task.id);
        let place = match run.and_then(|run| run.started_at) {
            Some(start) => format!(
                "has been running for {:.1} s on {address}",
                self.now.saturating_sub(start).as_secs_f64()
            ),
            None if worker.load.running >= worker.slots() => {
                format!("is on {address}, and waits there for one of its {} slots", worker.slots())
            }
            None if run.is_some_and(|run| run.fetches) => {
                format!("is on {address}, which is fetching its inputs")
            }
            None => format!("is on {address}, and is starting there"),
        };
        let silent_s = self.now.saturating_sub(worker.last_heard).as_secs();
        let mut notes = Vec::new();
        if worker.link.is_none() || silent_s >= 3 {
            let timeout_s = self.settings.worker_timeout.as_secs();
            notes.push(format!(
                "that worker has been silent for {silent_s} s, and its work is redone after {timeout_s} s"
            ));
        }
        if task.retries_used > 0 {
            notes.push(format!("this is retry {}", task.retries_used));
        }
        if task.suspect {
            notes.push("it runs alone, since it may have caused a crash".into());
        }
        [place].into_iter().chain(notes).collect::<Vec<_>>().join("; ")
    }

    fn why_queued(&self, index: TaskIndex) -> String {
        let task = &self.tasks[index];
        let class = &self.classes[task.class];
        let able = match self.able_workers(&class.needs) {
            Ok(able) => able,
            Err(reason) => return reason,
        };
        let place = match class.few_ahead(task.precedence(), &self.tasks, FARTHEST) {
            Ok(ahead) => format!("is number {} of {} in the queue", ahead + 1, class.queued),
            Err(ahead) => format!("is about number {} of {} in the queue", ahead + 1, class.queued),
        };
        match &class.needs.booking {
            Some(booking) if !able.iter().any(|worker| worker.can_book(booking)) => {
                format!("{place} for {}, which other tasks have booked", amounts(booking).join(" and "))
            }
            _ if !able.iter().any(|worker| worker.takes_work()) => {
                format!("{place}, and no worker that can run it is taking work just now")
            }
            _ => format!("{place}; every slot that can run it is busy"),
        }
    }

    /// The workers that could ever run such a task, or why there are none.
    pub(super) fn able_workers(&self, needs: &Needs) -> Result<Vec<&Worker>, String> {
        if self.workers.len() == 0 {
            return Err("waits for a worker: the cluster has none".into());
        }
        let names = if needs.allow_other_workers { &[][..] } else { &needs.workers };
        let mut able: Vec<_> = self.workers.named(names).map(|(_, worker)| worker).collect();
        if able.is_empty() {
            return Err(format!("may run only on {}, and no such worker is present", names.join(" or ")));
        }
        able.retain(|worker| needs.has_runtime(worker));
        if able.is_empty() {
            return Err(match &needs.native_function {
                Some(name) => format!("waits for a worker that has the Rust task {name:?}"),
                None => "waits for a worker that runs Python; a native worker needs --python".into(),
            });
        }
        let most_left = able.iter().filter_map(|worker| worker.spec.time_left).max().unwrap_or_default();
        able.retain(|worker| needs.has_time(worker));
        if able.is_empty() {
            let (request, left) = (needs.time_request.unwrap_or_default().as_secs(), most_left.as_secs());
            return Err(format!("asks for {request} s, and the most that any worker has left is {left} s"));
        }
        let Some(booking) = &needs.booking else { return Ok(able) };
        if able.iter().any(|worker| worker.could_book(booking)) {
            able.retain(|worker| worker.could_book(booking));
            return Ok(able);
        }
        Err(shortage(booking, &able))
    }
}

pub(super) fn amounts(booking: &Booking) -> Vec<String> {
    let cpus = (booking.slots != 1).then(|| format!("{} cpus", booking.slots));
    let memory = (booking.memory_bytes > 0).then(|| format!("{} of memory", ByteSize(booking.memory_bytes)));
    let resources = booking.resources.iter().map(|(name, amount)| format!("{name}={amount}"));
    cpus.into_iter().chain(memory).chain(resources).collect()
}

/// What a booking needs that none of `workers` has, with the most on offer.
fn shortage(booking: &Booking, workers: &[&Worker]) -> String {
    let lacks = |needed: String, most: String| {
        format!("needs {needed}, and the most that any worker offers is {most}")
    };
    let slots = workers.iter().map(|worker| worker.spec.slots).max().unwrap_or(0);
    if slots < booking.slots {
        return lacks(format!("{} cpus", booking.slots), slots.to_string());
    }
    let memory_bytes =
        workers.iter().map(|worker| worker.spec.memory_limit_bytes.unwrap_or(u64::MAX)).max().unwrap_or(0);
    if memory_bytes < booking.memory_bytes {
        return lacks(
            format!("{} of memory", ByteSize(booking.memory_bytes)),
            ByteSize(memory_bytes).to_string(),
        );
    }
    for (name, amount) in &booking.resources {
        let most = workers.iter().map(|worker| amount_of(&worker.spec.resources, name)).fold(0.0, f64::max);
        if most < *amount {
            return lacks(format!("{name}={amount}"), format!("{name}={most}"));
        }
    }
    format!("needs {}, and no one worker offers all of that", amounts(booking).join(" and "))
}
