//! Which worker gets which task.
//!
//! A task that is tied to its inputs goes straight to the worker where it would start soonest. Any
//! other is queued, and workers draw from the queues as they have room, which bounds how far loading
//! can run ahead of consuming.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

use smallvec::SmallVec;
use whimbrel_protocol::message::{
    Assignment, Failure, FailureKind, Input, Precedence, Rank, Runtime, Source, ToWorker,
};

use super::{
    Machine,
    agenda::take_step,
    load::{Run, Worker, WorkerIndex},
    queue::ClassIndex,
    task::{State, Stored, Task, TaskIndex},
};

/// The guess for a function that was never measured: long, so that none of it is sent ahead.
const UNKNOWN_US: u64 = 500_000;
/// What any task costs a worker beside its own duration.
const OVERHEAD_US: u64 = 5;
const TRANSFER_LATENCY_US: u64 = 200;
const TRANSFER_BYTES_PER_US: u64 = 500;
/// Moving a resident value may be impossible, so it is the last resort.
const RESIDENT_US: u64 = 1 << 36;
/// How many workers are compared for one task.
pub(super) const SAMPLE: usize = 8;
/// A task with more inputs than this waits for them in the scheduler.
pub(super) const FOLLOWER_INPUTS: usize = 8;

enum Drained {
    Empty,
    /// Its first task can go nowhere now.
    Blocked,
    /// Another class has the next task.
    Overtaken(Precedence),
}

impl Machine {
    pub(super) fn place_all(&mut self) {
        // Placing a task may add its consumer, to follow it.
        while let Some(task) =
            self.agenda.placeable.pop_front_if(|_| take_step(&mut self.agenda.steps.placements))
        {
            match self.tasks.get(task).map(|task| &task.state) {
                Some(State::Waiting { missing: 0 }) => self.place(task, None),
                Some(State::Waiting { .. }) => self.follow_inputs(task),
                _ => {}
            }
        }
    }

    /// Places a task whose inputs are done. `thief` is an idle worker that it was taken back for.
    pub(super) fn place(&mut self, index: TaskIndex, thief: Option<WorkerIndex>) {
        let class = self.tasks[index].class;
        match self.best_by_data(index, thief) {
            Some(worker) => self.assign(index, worker),
            None => {
                self.transition(index, State::Queued);
                self.classes.push(class, (self.tasks[index].precedence(), index), &self.tasks);
            }
        }
    }

    /// Gives a task that is ready to the least busy other worker. If there is none, it is placed as any is.
    pub(super) fn place_away_from(&mut self, index: TaskIndex, avoided: WorkerIndex) {
        let task = &self.tasks[index];
        if !(matches!(task.state, State::Waiting { missing: 0 }) && task.is_needed()) {
            return;
        }
        self.classes[task.class].refresh(&self.workers);
        let class = &self.classes[task.class];
        let others = self.workers.iter().filter(|&(at, _)| at != avoided && self.admits(index, at));
        // Resources are booked in order of precedence, by the queue.
        let best =
            others.min_by_key(|(_, worker)| worker.wait_us()).filter(|_| class.needs.booking.is_none());
        if let Some((worker, _)) = best {
            self.assign(index, worker);
        }
    }

    /// Whether the worker could take the task now, if it had room. The task's class must be fresh.
    pub(super) fn admits(&self, task: TaskIndex, at: WorkerIndex) -> bool {
        self.classes[self.tasks[task].class].admits(at, &self.workers[at])
            && self.passes_reservations(task, at)
    }

    /// The input's result, if it is worth going to. One that many tasks share is not: it is copied
    /// once to each worker, and must not draw all its consumers to one.
    fn anchor<'a>(&self, input: &'a Task) -> Option<&'a Stored> {
        let shared = u64::from(input.needed_by) > (2 * self.workers.total_slots + 4).max(16);
        // What travels of an actor is only a handle.
        let stored = input.stored().filter(|_| !input.is_actor());
        stored.filter(|stored| stored.resident || (stored.inline.is_none() && !shared))
    }

    pub(super) fn is_anchored(&self, task: TaskIndex) -> bool {
        self.tasks.inputs(task).any(|input| self.anchor(input).is_some())
    }

    /// How long the worker would take to fetch what it lacks.
    pub(super) fn transfer_us(&self, task: TaskIndex, worker: WorkerIndex) -> u64 {
        let lacking = self.tasks.inputs(task).filter_map(|input| self.anchor(input));
        let cost = |stored: &Stored| match stored.resident {
            true => RESIDENT_US,
            false => TRANSFER_LATENCY_US + stored.size_bytes / TRANSFER_BYTES_PER_US,
        };
        lacking.filter(|stored| !stored.replicas.contains(&worker)).map(cost).fold(0, u64::saturating_add)
    }

    fn best_by_data(&mut self, index: TaskIndex, thief: Option<WorkerIndex>) -> Option<WorkerIndex> {
        if !self.is_anchored(index) {
            return None;
        }
        let class = self.tasks[index].class;
        self.classes[class].refresh(&self.workers);
        let class = &self.classes[class];
        // Resources are booked in order of precedence, by the queue.
        if class.needs.booking.is_some() {
            return None;
        }
        let holders = self
            .tasks
            .inputs(index)
            .filter_map(|input| self.anchor(input))
            .flat_map(|stored| &stored.replicas);
        let mut candidates = SmallVec::<[WorkerIndex; SAMPLE + 2]>::new();
        for &holder in holders.take(64 * SAMPLE) {
            if candidates.len() < SAMPLE && !candidates.contains(&holder) {
                candidates.push(holder);
            }
        }
        candidates.extend(thief.into_iter().chain(self.workers.idle.last().copied()));
        candidates.retain(|worker| self.admits(index, *worker));
        candidates.into_iter().min_by_key(|&worker| {
            let start_us = self.workers[worker].wait_us().saturating_add(self.transfer_us(index, worker));
            (start_us, self.workers[worker].replica_bytes)
        })
    }

    /// Sends a waiting task to the worker that is about to make all that it lacks.
    fn follow_inputs(&mut self, index: TaskIndex) {
        let task = &self.tasks[index];
        if task.inputs.len() > FOLLOWER_INPUTS || task.suspect {
            return;
        }
        let assigned =
            |input: &Task| if let State::Assigned { worker } = input.state { Some(worker) } else { None };
        let Some(at) = self.tasks.inputs(index).find_map(assigned) else { return };
        let worker = &self.workers[at];
        // One consumer follows each input, since the others may be better off elsewhere. One that
        // outranks it must follow too, or it would start later.
        let rank = task.precedence().0;
        let leads = |run: &Run| {
            run.followed.is_none_or(|first| rank < first)
                && !run.recalled
                && (!run.follows || worker.has_room())
        };
        let at_hand = |input: &Task| match &input.state {
            State::Done(stored) => stored.inline.is_some() || stored.replicas.contains(&at),
            State::Assigned { worker: other } => {
                *other == at && worker.runs.get(&input.id).is_some_and(leads)
            }
            _ => false,
        };
        if !self.tasks.inputs(index).all(at_hand) {
            return;
        }
        let class = &mut self.classes[task.class];
        class.refresh(&self.workers);
        if class.needs.booking.is_none() && !class.needs.is_pressed(worker) && self.admits(index, at) {
            self.assign(index, at);
        }
    }

    /// Called when an input of an assigned task is done.
    pub(super) fn stop_following(&mut self, task: TaskIndex, worker: WorkerIndex) {
        if self.tasks[task].inputs.len() <= FOLLOWER_INPUTS
            && self.tasks.inputs(task).all(|input| input.stored().is_some())
        {
            self.workers.update_run(worker, self.tasks[task].id, |run| run.follows = false);
        }
    }

    /// Hands queued tasks to workers with room, in order of precedence across all classes.
    pub(super) fn dispatch(&mut self) {
        self.agenda.undrawn = false;
        let mut heads = BinaryHeap::new();
        for class in self.classes.waiting.iter().copied().collect::<SmallVec<[_; 8]>>() {
            self.classes[class].refresh(&self.workers);
            self.refuse_unknown_function(class);
            if self.classes[class].needs.gang {
                continue;
            }
            heads.extend(
                self.classes[class].head(&self.tasks).map(|(precedence, _)| Reverse((precedence, class))),
            );
        }
        while let Some(Reverse((_, class))) = heads.pop() {
            let rival = heads.peek().map(|Reverse((precedence, _))| *precedence);
            match self.drain(class, rival) {
                Drained::Overtaken(precedence) => heads.push(Reverse((precedence, class))),
                Drained::Empty | Drained::Blocked => {}
            }
        }
        if self.classes.waiting.is_empty() && self.agenda.placeable.is_empty() {
            self.tasks.front = self.tasks.last_order;
        }
        self.settle();
    }

    fn drain(&mut self, class: ClassIndex, rival: Option<Precedence>) -> Drained {
        // A worker gets neighbours, whose results are likely to meet in one consumer.
        let mut turn: Option<(WorkerIndex, u64)> = None;
        while let Some((precedence, task)) = self.classes[class].head(&self.tasks) {
            if rival.is_some_and(|rival| rival < precedence) {
                return Drained::Overtaken(precedence);
            }
            let goes_on = |&(worker, share): &(WorkerIndex, u64)| {
                share > 0 && self.workers[worker].has_room() && self.admits(task, worker)
            };
            let Some((worker, share)) = turn.filter(goes_on).or_else(|| self.next_turn(class, task)) else {
                return Drained::Blocked;
            };
            if !take_step(&mut self.agenda.steps.draws) {
                self.agenda.undrawn = true;
                return Drained::Blocked;
            }
            turn = Some((worker, share.saturating_sub(1)));
            if self.tasks[task].inputs.is_empty() {
                self.tasks.front = self.tasks.front.max(self.tasks[task].order);
            }
            self.assign(task, worker);
            self.place_all();
        }
        Drained::Empty
    }

    /// The worker for the head of a queue, and how many tasks are its fair share.
    fn next_turn(&self, class: ClassIndex, task: TaskIndex) -> Option<(WorkerIndex, u64)> {
        let class = &self.classes[class];
        let rank = self.tasks[task].precedence().0;
        // A long backlog must not keep out a task that outranks all of it.
        let outranks = |worker: &Worker| {
            worker.load.occupied > worker.slots()
                && worker.load.priority_ranks.first().is_some_and(|(best, _)| rank < *best)
        };
        let open = |index: &&WorkerIndex| {
            let worker = &self.workers[**index];
            (worker.has_room() || outranks(worker)) && self.admits(task, **index)
        };
        let cost = |index: &&WorkerIndex| {
            let worker = &self.workers[**index];
            let start_us = worker.wait_us().saturating_add(self.transfer_us(task, **index));
            (start_us, 1024 * worker.load.occupied / worker.slots(), worker.replica_bytes >> 20)
        };
        let Self { workers, .. } = self;
        let best = *if class.eligible().len() <= SAMPLE {
            class.eligible().iter().filter(open).min_by_key(cost)
        } else {
            let crowded =
                workers.crowded.iter().take(if rank < workers.worst_priority_rank { SAMPLE } else { 0 });
            workers
                .idle
                .iter()
                .rev()
                .chain(&workers.hungry)
                .chain(crowded)
                .filter(open)
                .take(SAMPLE)
                .min_by_key(cost)
        }?;
        Some((best, class.queued as u64 * workers[best].slots() / workers.total_slots))
    }

    /// Fails the tasks of a Rust function that no worker has ever offered.
    fn refuse_unknown_function(&mut self, class: ClassIndex) {
        let Some(name) = &self.classes[class].needs.native_function else { return };
        if self.workers.len() == 0 || self.workers.native_functions.contains(name) {
            return;
        }
        let known: Vec<_> = self.workers.native_functions.iter().take(20).map(String::as_str).collect();
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        let message = format!("no worker has a Rust task named {name:?} (they have: {known})");
        while let Some((_, task)) = self.classes[class].head(&self.tasks) {
            self.fail(task, Failure::shared(FailureKind::UnknownFunction, message.clone()));
        }
    }

    pub(super) fn assign(&mut self, index: TaskIndex, worker: WorkerIndex) {
        self.assign_as(index, worker, None);
    }

    pub(super) fn assign_as(&mut self, index: TaskIndex, worker: WorkerIndex, rank: Option<Arc<Rank>>) {
        self.transition(index, State::Assigned { worker });
        let Task { id, function, .. } = self.tasks[index];
        if let Some(run) = self.workers[worker].runs.get_mut(&id) {
            // An earlier attempt is still ending there. However it ends counts for the task.
            run.task = Some(index);
            return;
        }
        if self.workers[worker].known_functions.insert(function) {
            let define =
                ToWorker::Define { id: function.into(), function: self.functions[function].function.clone() };
            self.workers.send(worker, define);
        }
        self.last_attempt.0 = self.last_attempt.0.wrapping_add(1);
        let mut run = self.new_run(index, self.last_attempt);
        run.rank = rank.as_ref().map(|rank| (rank.token, rank.rank));
        let inputs = (0..self.tasks[index].inputs.len())
            .map(|position| self.input_for(self.tasks[index].inputs[position].task, worker, &mut run))
            .collect();
        let task = &self.tasks[index];
        let assignment = Assignment {
            task: id,
            attempt: run.attempt,
            key: task.key.clone(),
            function: function.into(),
            arguments: task.arguments.clone(),
            inputs,
            precedence: task.precedence(),
            options: task.options.clone(),
            alone: task.suspect,
            rank,
            expected_us: self.functions[function]
                .measured
                .duration_us
                .map(|us| us.try_into().unwrap_or(u32::MAX)),
        };
        let consumers = task.consumers.iter().take(FOLLOWER_INPUTS).map(|edge| edge.task);
        self.agenda.placeable.extend(consumers.min_by_key(|&consumer| self.tasks[consumer].precedence()));
        self.workers.add_run(worker, id, run);
        self.workers.send(worker, ToWorker::Assign(assignment));
    }

    fn input_for(&mut self, input: TaskIndex, worker: WorkerIndex, consumer: &mut Run) -> Input {
        let task = &self.tasks[input];
        let source = match task.stored() {
            Some(stored) if stored.replicas.contains(&worker) => Source::Local,
            Some(stored) => self.tasks.inline(stored).map(Source::Inline).unwrap_or_else(|| {
                consumer.fetches = true;
                // Different workers ask different holders first.
                let holders =
                    stored.replicas.iter().copied().cycle().skip(worker.0 as usize % stored.replicas.len());
                let holders: SmallVec<[_; 3]> = holders.take(stored.replicas.len().min(3)).collect();
                Source::Remote {
                    size_bytes: stored.size_bytes,
                    holders: self.workers.introduce(worker, &holders),
                }
            }),
            None => {
                consumer.follows = true;
                if let Some(run) = self.workers[worker].runs.get_mut(&task.id) {
                    run.followed.get_or_insert(consumer.priority_rank);
                }
                Source::Local
            }
        };
        Input { task: task.id, source }
    }

    pub(super) fn new_run(&self, index: TaskIndex, attempt: whimbrel_protocol::Attempt) -> Run {
        let task = &self.tasks[index];
        let entry = &self.functions[task.function];
        let requested_us = task
            .options
            .as_ref()
            .and_then(|options| options.time_request)
            .map(|time| time.as_micros() as u64);
        let expected_us = match entry.function.runtime {
            Runtime::Constant | Runtime::List => 0,
            _ if task.suspect => UNKNOWN_US,
            _ => requested_us.or(entry.measured.duration_us).unwrap_or(UNKNOWN_US),
        };
        Run {
            task: Some(index),
            cost_us: expected_us.saturating_add(OVERHEAD_US),
            // Its arguments take memory on the worker too.
            result_bytes: entry.measured.result_bytes + task.arguments.len() as u64,
            priority_rank: task.precedence().0,
            booked: self.classes[task.class].needs.booking.as_ref().and(task.options.clone()),
            alone: task.suspect,
            ..Run::detached(attempt)
        }
    }
}

impl Run {
    pub(super) fn detached(attempt: whimbrel_protocol::Attempt) -> Self {
        Self {
            task: None,
            attempt,
            cost_us: UNKNOWN_US,
            result_bytes: 0,
            priority_rank: u32::MAX,
            booked: None,
            alone: false,
            fetches: false,
            follows: false,
            followed: None,
            seceded: false,
            started_at: None,
            recalled: false,
            stopped: false,
            thief: None,
            rank: None,
        }
    }
}
