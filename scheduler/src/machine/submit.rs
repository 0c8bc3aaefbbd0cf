//! The operations in a client's batch: new tasks, and holds on them.

use std::sync::Arc;

use smallvec::SmallVec;
use whimbrel_protocol::{
    Blob, ClientNumber, FunctionId, HoldId, Key, KeySpec, TaskId,
    message::{Failure, FailureKind, Function, Op, Options, Row, Runtime, ToClient},
};

use super::{
    Machine, Record,
    functions::FunctionIndex,
    task::{Hold, State, Task, TaskIndex},
};

/// What only a faulty client sends.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("hold {} is in use, or not its own", .0.0)]
    BadHold(HoldId),
    #[error("it does not have hold {}", .0.0)]
    UnknownHold(HoldId),
    #[error("it has not defined function {}", .0.0)]
    UnknownFunction(FunctionId),
}

/// What makes a task, apart from its inputs.
pub(super) struct Recipe {
    pub id: TaskId,
    pub key: KeySpec,
    pub keyed: bool,
    pub function: FunctionIndex,
    pub options: Option<Arc<Options>>,
    pub arguments: Blob,
    pub depth: u8,
}

impl Machine {
    pub(super) fn apply(&mut self, client: ClientNumber, op: Op) -> Result<(), Fault> {
        match op {
            Op::Define { id, function } => {
                let function = self.intern_function(function);
                self.define(client, id, Some(function));
            }
            Op::Undefine(id) => self.define(client, id, None),
            Op::Submit { options, rows } => {
                let options = (*options != Options::default()).then_some(options);
                self.agenda.steps.allow_for(rows.len());
                for row in rows {
                    self.submit(client, &options, row)?;
                }
            }
            Op::Attach { hold, key } => self.attach(client, hold, key)?,
            Op::Watch(holds) => {
                for (hold, task) in self.resolve(client, &holds) {
                    self.add_hold(hold, task, true);
                }
            }
            Op::Release(holds) => {
                self.agenda.steps.allow_for(holds.len());
                holds.into_iter().filter(|hold| hold.client() == client).for_each(|hold| self.release(hold))
            }
            Op::Cancel { holds, force } => self.cancel(client, &holds, force),
            Op::Keep(holds) => {
                for (_, task) in self.resolve(client, &holds) {
                    if !matches!(
                        self.tasks[task].state,
                        State::Done(_) | State::Failed(_) | State::AwaitingData
                    ) {
                        self.tasks[task].kept = true;
                        self.record(|machine| Record::Kept(machine.tasks[task].id, true));
                    } else {
                        self.record(|machine| Record::Kept(machine.tasks[task].id, false));
                        self.linger(task);
                    }
                }
            }
            Op::Retry(holds) => self.retry(client, &holds),
            Op::Job(op) => self.apply_job_op(client, *op)?,
        }
        Ok(())
    }

    /// Those of the holds that the client has, with their tasks.
    pub(super) fn resolve(&self, client: ClientNumber, holds: &[HoldId]) -> Vec<(HoldId, TaskIndex)> {
        holds.iter().filter_map(|&hold| Some((hold, self.clients.held(client, hold)?))).collect()
    }

    pub(super) fn define(&mut self, client: ClientNumber, id: FunctionId, function: Option<FunctionIndex>) {
        self.record(|machine| {
            Record::Defined(client, id, function.map(|index| machine.functions[index].function.digest))
        });
        let Some(session) = self.clients.get_mut(client) else { return };
        let old = match function {
            Some(function) => {
                self.functions[function].users += 1;
                session.functions.insert(id, function)
            }
            None => session.functions.remove(&id),
        };
        if let Some(old) = old {
            self.release_function(old);
        }
    }

    pub(super) fn check_fresh(&self, client: ClientNumber, hold: HoldId) -> Result<(), Fault> {
        let in_use = self.clients.held(client, hold).is_some() || self.tasks.find(hold.into()).is_some();
        if in_use || hold.client() != client { Err(Fault::BadHold(hold)) } else { Ok(()) }
    }

    fn submit(
        &mut self,
        client: ClientNumber,
        options: &Option<Arc<Options>>,
        row: Row,
    ) -> Result<(), Fault> {
        self.check_fresh(client, row.hold)?;
        let session = self.clients.get(client).ok_or(Fault::BadHold(row.hold))?;
        let function = *session.functions.get(&row.function).ok_or(Fault::UnknownFunction(row.function))?;
        let inputs = row.inputs.iter().map(|&hold| session.holds.get(hold.0).ok_or(Fault::UnknownHold(hold)));
        let inputs: SmallVec<[TaskIndex; 4]> = inputs.collect::<Result<_, _>>()?;
        let scattered = self.functions[function].function.runtime == Runtime::Scattered;

        if let Some(task) = self.task_to_share(client, &row, function, &inputs) {
            if scattered
                && self.is_scattered(task)
                && matches!(self.tasks[task].state, State::Released | State::Failed(_))
            {
                self.reset(task);
            }
            self.add_hold(row.hold, task, row.watched);
            return Ok(());
        }
        self.observe_submission(row.hold);
        let refusal = self.journal_fault.clone();
        let recipe = Recipe {
            id: row.hold.into(),
            key: row.key,
            keyed: refusal.is_none(),
            function,
            options: options.clone(),
            arguments: if refusal.is_none() { row.arguments } else { Blob::default() },
            depth: self.depth_after(&inputs),
        };
        let task = self.create(recipe, &inputs);
        self.hold(row.hold, task, row.watched);
        self.record(|machine| machine.task_record(task));
        match refusal {
            Some(fault) => self.fail(task, Failure::shared(FailureKind::Refused, fault)),
            None if self.recovery.is_none() => self.wake(task),
            None => {}
        }
        Ok(())
    }

    /// The task that already has the row's key, if the row is to share it.
    fn task_to_share(
        &mut self,
        client: ClientNumber,
        row: &Row,
        function: FunctionIndex,
        inputs: &[TaskIndex],
    ) -> Option<TaskIndex> {
        if row.key == KeySpec::Unique {
            return None;
        }
        let digest = row.key.digest(&self.functions[function].function.name, self.cluster, row.hold.into());
        let index = self.find_by_digest(digest)?;
        self.catch_up_on(index);
        let task = self.tasks.get(index)?;
        let same_inputs = task.inputs.iter().map(|edge| edge.task).eq(inputs.iter().copied());
        let same = task.function == function && task.arguments == row.arguments && same_inputs;
        // A name that nobody holds is free again, though its last task may live on as an input.
        // Scattered rows all look alike, so for them only a hash shows that two are the same.
        let named = matches!(row.key, KeySpec::Given(_));
        let spent = matches!(task.state, State::Failed(_)) && !self.is_scattered(index);
        if task.holds.is_empty() && (!same || spent || (named && self.is_scattered(index))) {
            self.record(|machine| Record::Unkeyed(machine.tasks[index].id));
            self.unkey(index);
            return None;
        }
        if !same && named && row.watched {
            let key = self.key_of(index);
            let warning = format!(
                "the key {key} was given to a different task while its first is still held; the first is used"
            );
            self.clients.send(client, ToClient::Warning(warning));
        }
        Some(index)
    }

    pub(super) fn is_scattered(&self, task: TaskIndex) -> bool {
        self.functions[self.tasks[task].function].function.runtime == Runtime::Scattered
    }

    pub(super) fn depth_after(&self, inputs: &[TaskIndex]) -> u8 {
        let depth = |input: &Task| match self.functions[input.function].function.runtime {
            Runtime::Constant => 0,
            // A result that was there before starts a graph afresh, however long its own history.
            _ if input.stored().is_some() && input.holds.iter().any(|hold| hold.watched) => 1,
            _ => input.depth.saturating_add(1),
        };
        inputs.iter().map(|&input| depth(&self.tasks[input])).max().unwrap_or(0)
    }

    /// Adds a task that nothing needs yet.
    pub(super) fn create(&mut self, recipe: Recipe, inputs: &[TaskIndex]) -> TaskIndex {
        let Recipe { id, key, keyed, function, options, arguments, depth } = recipe;
        let entry = &mut self.functions[function];
        entry.users += 1;
        let state =
            if entry.function.runtime == Runtime::Scattered { State::AwaitingData } else { State::Released };
        let class = self.classes.join(&entry.function, options.as_deref());
        let digest =
            (keyed && key != KeySpec::Unique).then(|| key.digest(&entry.function.name, self.cluster, id));
        self.functions.count(function, None, Some(state.status()));
        inputs.iter().for_each(|&input| self.functions.count_input(function, self.tasks[input].function));
        let order = self.next_order(HoldId(id.0).client(), inputs);
        let task = Task {
            id,
            key,
            function,
            class,
            options,
            arguments,
            inputs: SmallVec::with_capacity(inputs.len()),
            consumers: SmallVec::new(),
            holds: SmallVec::new(),
            state,
            order,
            needed_by: 0,
            retries_used: 0,
            crashes: 0,
            losses: 0,
            depth,
            suspect: false,
            kept: false,
            lingering: false,
            keyed,
            unannounced: false,
        };
        let index = self.tasks.insert(task, inputs);
        if let Some(digest) = digest {
            self.tasks.by_key.insert(digest, index);
        }
        if self.tasks[index].is_of_gang() {
            self.form_gang(index);
        }
        index
    }

    /// While tasks wait for workers, a client's next task joins at the front of the line and not at
    /// its end, so clients take turns however much one of them has submitted.
    fn next_order(&mut self, client: ClientNumber, inputs: &[TaskIndex]) -> u64 {
        let after_inputs =
            inputs.iter().map(|input| self.tasks[*input].order).fold(self.tasks.front, u64::max);
        let order = match self.clients.get_mut(client) {
            Some(client) => {
                client.last_order = client.last_order.max(after_inputs) + 1;
                client.last_order
            }
            None => self.tasks.last_order + 1,
        };
        self.tasks.last_order = self.tasks.last_order.max(order);
        order
    }

    fn attach(&mut self, client: ClientNumber, hold: HoldId, key: Key) -> Result<(), Fault> {
        self.check_fresh(client, hold)?;
        if let Some(task) = self.find_by_digest(key.digest()).or_else(|| self.revive(hold, &key)) {
            self.add_hold(hold, task, true);
            self.tasks[task].holds.iter_mut().for_each(|other| other.brings &= other.id != hold);
            return Ok(());
        }
        // A task that stands for the missing one, so that the hold and its consumers fail like any other.
        let failure =
            Failure::shared(FailureKind::UnknownKey, format!("the cluster has no task with the key {key}"));
        let function = Function::new(Runtime::Constant, "unknown", Blob::default(), Blob::default());
        let function = self.intern_function(function.into());
        let (id, key, arguments) = (hold.into(), KeySpec::Given(key), Blob::default());
        let task =
            self.create(Recipe { id, key, keyed: false, function, options: None, arguments, depth: 0 }, &[]);
        self.hold(hold, task, true);
        self.record(|machine| machine.task_record(task));
        self.fail(task, failure);
        Ok(())
    }

    /// Holds a task that was there before, or starts to watch it.
    fn add_hold(&mut self, hold: HoldId, task: TaskIndex, watched: bool) {
        self.record(|machine| Record::Held(hold, machine.tasks[task].id, watched));
        self.hold(hold, task, watched);
        if watched && matches!(self.tasks[task].state, State::Done(_) | State::Failed(_)) {
            self.tell(hold, task);
        } else if self.recovery.is_none() {
            self.wake(task);
        }
    }

    pub(super) fn hold(&mut self, id: HoldId, task: TaskIndex, watched: bool) {
        let Some(client) = self.clients.get_mut(id.client()) else { return };
        client.holds.insert(id.0, task);
        let holds = &mut self.tasks[task].holds;
        match holds.iter_mut().find(|hold| hold.id == id) {
            Some(hold) => hold.watched = watched,
            None => holds.push(Hold { id, watched, brings: true }),
        }
    }

    pub(super) fn release(&mut self, hold: HoldId) {
        if let Some(task) = self.clients.get_mut(hold.client()).and_then(|client| client.holds.remove(hold.0))
        {
            self.record(|_| Record::Released(hold));
            self.unhold(hold, task);
        }
    }

    pub(super) fn unhold(&mut self, id: HoldId, index: TaskIndex) {
        let task = &mut self.tasks[index];
        task.holds.retain(|hold| hold.id != id);
        let is_held = !task.holds.is_empty();
        if !is_held {
            self.agenda.unwanted.push(index);
        }
        if matches!(task.state, State::AwaitingData) && !task.holds.iter().any(|hold| hold.brings) {
            // Nobody is left to bring the value that others wait for, or are about to.
            self.spread_all();
            let is_awaited = if is_held { !self.is_stand_in(index) } else { self.tasks[index].needed_by > 0 };
            if is_awaited {
                self.fail_as_lost(index);
            }
        }
    }
}
