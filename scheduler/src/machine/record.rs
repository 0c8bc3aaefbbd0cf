//! What the journal holds, and how a machine is rebuilt from it.
//!
//! Records state effects and not requests, so replaying them takes no decision. They never say where
//! a task ran or that it finished: the workers know that. This is a stored format: a change to it,
//! or to a protocol type in it, needs a new journal version and a way to read the old.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use whimbrel_protocol::{
    Blob, ClientId, ClientNumber, ClusterId, Digest, FunctionId, HoldId, KeySpec, TaskId, WorkerId,
    message::{Contact, Failure, Function, Options},
};

use super::{
    Machine,
    agenda::{Agenda, Steps},
    coordination::{Change, KEEPER},
    recovery::Recovery,
    submit::Recipe,
    task::{State, TaskIndex},
};

/// About what a task takes in a snapshot, beside its arguments.
const TASK_BYTES: u64 = 80;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// The cluster, and the next number for a client.
    Cluster(ClusterId, u32),
    Worker(Box<Contact>),
    WorkerGone(WorkerId),
    Client(ClientNumber, ClientId),
    ClientGone(ClientNumber),
    Received(ClientNumber, u64),
    Function(Arc<Function>),
    Defined(ClientNumber, FunctionId, Option<Digest>),
    Task(Box<TaskRecord>),
    /// With whether the hold is watched.
    Held(HoldId, TaskId, bool),
    Released(HoldId),
    Kept(TaskId, bool),
    Unkeyed(TaskId),
    /// A scattered value is no longer awaited.
    Arrived(TaskId),
    Failed(TaskId, Arc<Failure>),
    Reset(TaskId),
    Forgotten(TaskId),
    Coordination(Box<Change>),
    Job(Box<super::JobChange>),
}

// Releasing a large map queues two records a task for the journal's thread, all at once.
const _: () = assert!(size_of::<Record>() <= 40);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskRecord {
    id: TaskId,
    key: KeySpec,
    keyed: bool,
    function: Digest,
    options: Option<Arc<Options>>,
    arguments: Blob,
    inputs: SmallVec<[TaskId; 2]>,
    depth: u8,
    /// Whether the hold that created it is watched, while it has that hold.
    held: Option<bool>,
}

impl Machine {
    pub(super) fn task_record(&self, index: TaskIndex) -> Record {
        let task = &self.tasks[index];
        Record::Task(Box::new(TaskRecord {
            id: task.id,
            key: task.key.clone(),
            keyed: task.keyed,
            function: self.functions[task.function].function.digest,
            options: task.options.clone(),
            arguments: task.arguments.clone(),
            inputs: self.tasks.inputs(index).map(|input| input.id).collect(),
            depth: task.depth,
            held: task.holds.iter().find(|hold| task.id == hold.id.into()).map(|hold| hold.watched),
        }))
    }

    /// About the size of [`Self::snapshot`] on disk.
    pub fn live_bytes(&self) -> u64 {
        self.tasks.len() as u64 * TASK_BYTES
            + self.tasks.argument_bytes
            + self.functions.code_bytes
            + self.coordination_bytes()
            + self.jobs.snapshot_bytes
    }

    /// The fewest records that say all that the journal does. Take it right after a flush.
    pub fn snapshot(&self) -> Vec<Record> {
        let mut records = Vec::with_capacity(self.tasks.len() + 64);
        records.push(Record::Cluster(self.cluster, self.clients.next_number));
        let awaited = self.recovery.iter().flat_map(|recovery| recovery.workers.values());
        records.extend(
            self.workers
                .iter()
                .map(|(_, worker)| &worker.spec.contact)
                .chain(awaited)
                .map(|contact| Record::Worker(contact.clone().into())),
        );
        records.extend(self.functions.iter().map(|(_, entry)| Record::Function(entry.function.clone())));
        for (number, client) in self.clients.iter() {
            records.extend([Record::Client(number, client.id), Record::Received(number, client.received)]);
            let defined = |(id, function): (&FunctionId, &_)| {
                Record::Defined(number, *id, Some(self.functions[*function].function.digest))
            };
            records.extend(client.functions.iter().map(defined));
        }
        let mut tasks: Vec<_> = self.tasks.iter().map(|(index, task)| (task.order, index)).collect();
        tasks.sort_unstable();
        for (_, index) in tasks {
            let task = &self.tasks[index];
            records.push(self.task_record(index));
            let others =
                task.holds.iter().filter(|hold| task.id != hold.id.into() && hold.id.client() != KEEPER);
            records.extend(others.map(|hold| Record::Held(hold.id, task.id, hold.watched)));
            records.extend(task.kept.then_some(Record::Kept(task.id, true)));
            match &task.state {
                // A failure that came from an input is passed on again.
                State::Failed(failure) if failure.origin == Some(self.key_of(index)) => {
                    records.push(Record::Failed(task.id, failure.clone()));
                }
                State::AwaitingData => {}
                _ => records.extend(self.is_scattered(index).then_some(Record::Arrived(task.id))),
            }
        }
        records.extend(self.coordination_records());
        records.extend(self.job_records());
        records
    }

    /// Replays records into a machine that has handled no event. It then waits for the workers and
    /// clients that they name. The error says what does not fit the records before it.
    pub fn restore(&mut self, records: Vec<Record>) -> Result<(), &'static str> {
        self.recovery.get_or_insert_with(Recovery::default);
        let journalled = std::mem::take(&mut self.settings.journalled);
        let restored = records.into_iter().try_for_each(|record| self.replay(record));
        self.settings.journalled = journalled;
        self.agenda = Agenda { steps: Steps::each(self.settings.steps_per_turn), ..Agenda::default() };
        restored
    }

    fn replay(&mut self, record: Record) -> Result<(), &'static str> {
        let task = |machine: &Self, id| machine.tasks.find(id).ok_or("a record names an unknown task");
        let function = |machine: &Self, digest| {
            machine.functions.find(digest).ok_or("a record names an unknown function")
        };
        let recovery = self.recovery.get_or_insert_with(Recovery::default);
        match record {
            Record::Cluster(..) if self.tasks.len() > 0 => return Err("the cluster is named twice"),
            Record::Cluster(cluster, next_number) => {
                (self.cluster, self.clients.next_number) = (cluster, next_number)
            }
            Record::Worker(contact) => drop(recovery.workers.insert(contact.id, *contact)),
            Record::WorkerGone(id) => drop(recovery.workers.remove(&id)),
            Record::Client(number, _) if self.clients.get(number).is_some() => {
                return Err("a client is added twice");
            }
            Record::Client(number, id) => {
                recovery.clients.insert(number);
                self.clients.insert(number, id, true);
            }
            Record::ClientGone(number) => {
                recovery.clients.remove(&number);
                self.drop_session(number);
            }
            Record::Received(number, batch) => {
                let client = self.clients.get_mut(number).ok_or("a record names an unknown client")?;
                (client.received, client.durable) = (batch, batch);
            }
            Record::Function(function) => drop(self.intern_function(function)),
            Record::Defined(client, id, digest) => {
                self.define(client, id, digest.map(|digest| function(self, digest)).transpose()?);
            }
            Record::Task(added) if self.tasks.find(added.id).is_some() => {
                return Err("a task is added twice");
            }
            Record::Task(added) => {
                let TaskRecord { id, key, keyed, function: digest, options, arguments, inputs, depth, held } =
                    *added;
                let inputs: SmallVec<[_; 4]> =
                    inputs.into_iter().map(|id| task(self, id)).collect::<Result<_, _>>()?;
                let function = function(self, digest)?;
                let name = &self.functions[function].function.name;
                if keyed
                    && key != KeySpec::Unique
                    && self.tasks.by_key.get(key.digest(name, self.cluster, id)).is_some()
                {
                    return Err("a key is given twice");
                }
                let index =
                    self.create(Recipe { id, key, keyed, function, options, arguments, depth }, &inputs);
                held.map(|watched| self.restore_hold(HoldId(id.0), index, watched)).transpose()?;
            }
            Record::Held(hold, id, watched) => self.restore_hold(hold, task(self, id)?, watched)?,
            Record::Released(hold) => self.release(hold),
            Record::Kept(id, kept) => {
                let index = task(self, id)?;
                self.tasks[index].kept = kept;
            }
            Record::Unkeyed(id) => self.unkey(task(self, id)?),
            Record::Arrived(id) => drop(self.transition(task(self, id)?, State::Released)),
            Record::Failed(id, failure) => drop(self.transition(task(self, id)?, State::Failed(failure))),
            Record::Coordination(change) => self.apply_change(*change)?,
            Record::Job(change) => self.apply_job_change(*change)?,
            Record::Reset(id) => self.reset(task(self, id)?),
            Record::Forgotten(id) => {
                let index = task(self, id)?;
                if !self.tasks[index].holds.is_empty() || !self.tasks[index].consumers.is_empty() {
                    return Err("a task is forgotten while it is in use");
                }
                self.forget(index);
            }
        }
        Ok(())
    }

    fn restore_hold(&mut self, hold: HoldId, task: TaskIndex, watched: bool) -> Result<(), &'static str> {
        if self.clients.held(hold.client(), hold).is_some_and(|other| other != task) {
            return Err("a hold is given twice");
        }
        self.hold(hold, task, watched);
        Ok(())
    }
}
