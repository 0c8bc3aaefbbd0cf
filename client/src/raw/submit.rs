//! Turns tasks into rows and holds, under one short lock.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use smallvec::SmallVec;
use whimbrel_protocol::{
    Blob, Digest, Key, KeySpec, TaskId, frame,
    message::{Failure, FailureKind, Op, Options, Row, Runtime},
};

use super::{
    Core, Event, FunctionHandle, Hold, Status,
    hold::Origin,
    outbox::{Borrowed, ID_BYTES, OVERHEAD_BYTES},
    shared::{Keyed, Shared, State, cancellation},
};

/// The most that one row or function may take, leaving room for what surrounds it in a frame.
pub(super) const MAX_PAYLOAD_BYTES: usize = frame::MAX_PAYLOAD_BYTES as usize - (2 << 20);

/// How many rows are added before the link gets its turn at the lock.
const ROWS_PER_LOCK: usize = 1024;

/// How a task gets its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Naming {
    Unique,
    /// From a hash of the function, the arguments and the keys of the inputs.
    Pure,
    Given(Key),
}

/// One call of a function.
pub struct NewTask {
    pub naming: Naming,
    pub arguments: Blob,
    /// What the arguments refer to by position. They may be cancelled, or another client's.
    pub inputs: SmallVec<[Hold; 2]>,
    /// Whether notices are wanted from the start. Waiting for a hold asks for them in any case.
    pub watched: bool,
}

/// A task with all worked out that needs no lock.
struct Prepared {
    key: KeySpec,
    shared_key: Option<Digest>,
    /// For a given key, the hash of what it is given to.
    content: Option<Digest>,
    arguments: Blob,
    inputs: SmallVec<[Hold; 2]>,
    watched: bool,
}

impl Core {
    /// Never blocks and never fails: a refusal is the failure of the hold.
    pub fn submit(&self, function: &FunctionHandle, options: &Arc<Options>, task: NewTask) -> Hold {
        self.shared().submit(function, options, task)
    }

    pub fn submit_many(
        &self,
        function: &FunctionHandle,
        options: &Arc<Options>,
        tasks: Vec<NewTask>,
    ) -> Vec<Hold> {
        let shared = self.shared();
        if !Arc::ptr_eq(&function.0.origin.shared, shared) {
            return self.submit_many(&shared.define(function.0.function.clone()), options, tasks);
        }
        let mut holds = Vec::with_capacity(tasks.len());
        let mut chunk = Vec::with_capacity(tasks.len().min(ROWS_PER_LOCK));
        let mut tasks = tasks.into_iter();
        while tasks.len() > 0 {
            chunk.extend(tasks.by_ref().take(ROWS_PER_LOCK).map(|task| shared.prepare(function, task)));
            shared.add_rows(function, options, &mut chunk, |hold| holds.push(hold));
            chunk.clear();
        }
        holds
    }

    /// A hold that has failed before it could be submitted. Its consumers fail in the same way.
    pub fn failed(&self, name: &str, naming: Naming, failure: Arc<Failure>) -> Hold {
        let origin = Arc::new(Origin { shared: self.shared().clone(), name: name.into() });
        let key = if let Naming::Given(key) = naming { KeySpec::Given(key) } else { KeySpec::Unique };
        Hold::refused(key, &origin, failure)
    }

    /// A hold on the task of that key, which fails if the scheduler knows none.
    pub fn attach(&self, key: Key) -> Hold {
        self.shared().attach(key, None)
    }

    /// This client's hold on a pure, named or attached task, unless a cancel may be about to end it.
    pub fn lookup(&self, key: &Key) -> Option<Hold> {
        let digest = key.digest();
        let state = self.shared().open().ok()?;
        let keyed = state.keyed.get(&digest)?;
        let (hold, in_doubt) = (Hold(keyed.hold.upgrade()?), keyed.cancels != state.cancels);
        drop(state);
        (!in_doubt || hold.status() == Status::Finished).then_some(hold)
    }
}

impl Shared {
    pub(super) fn submit(
        self: &Arc<Self>,
        function: &FunctionHandle,
        options: &Arc<Options>,
        task: NewTask,
    ) -> Hold {
        if !Arc::ptr_eq(&function.0.origin.shared, self) {
            return self.submit(&self.define(function.0.function.clone()), options, task);
        }
        self.add_one(function, options, self.prepare(function, task))
    }

    /// Submits a task whose value the client will supply.
    pub(super) fn submit_placeholder(
        &self,
        function: &FunctionHandle,
        options: &Arc<Options>,
        naming: Naming,
        value: &[u8],
    ) -> Hold {
        self.add_one(function, options, self.name(function, naming, value, SmallVec::new(), true))
    }

    fn add_one(&self, function: &FunctionHandle, options: &Arc<Options>, task: Prepared) -> Hold {
        let mut added = None;
        self.add_rows(function, options, &mut [task], |hold| added = Some(hold));
        added.expect("each task gets a hold")
    }

    /// Works out a task's key, and leaves its arguments empty.
    fn name(
        &self,
        function: &FunctionHandle,
        naming: Naming,
        arguments: &[u8],
        inputs: SmallVec<[Hold; 2]>,
        watched: bool,
    ) -> Prepared {
        let token = || {
            let call = function.digest().then(Digest::of(arguments));
            inputs.iter().fold(call, |token, input| token.then(input.key_digest()))
        };
        let (key, content) = match naming {
            Naming::Unique => (KeySpec::Unique, None),
            Naming::Pure => (KeySpec::Token(token()), None),
            Naming::Given(key) => (KeySpec::Given(key), watched.then(token)),
        };
        let shared_key =
            (key != KeySpec::Unique).then(|| key.digest(function.name(), self.cluster, TaskId(0)));
        Prepared { key, shared_key, content, arguments: Blob::default(), inputs, watched }
    }

    /// Objects to a key that this client holds for something else.
    fn check_reuse(
        &self,
        state: &State,
        function: &FunctionHandle,
        task: &Prepared,
    ) -> Result<(), Arc<Failure>> {
        let (KeySpec::Given(key), Some(digest), Some(content)) = (&task.key, task.shared_key, task.content)
        else {
            return Ok(());
        };
        let held =
            state.keyed.get(&digest).filter(|keyed| keyed.cancels == state.cancels || task.inputs.is_empty());
        if held.and_then(|keyed| keyed.content).is_none_or(|first| first == content) {
            return Ok(());
        }
        if function.0.function.runtime == Runtime::Scattered {
            let message =
                format!("the key {key} is still held for another value\nhint: release its future first");
            return Err(Failure::shared(FailureKind::Refused, message));
        }
        let warning = format!(
            "the key {key} was given to a different task while its first is still held; the first is used"
        );
        self.events.push(Event::Warning(warning));
        Ok(())
    }

    fn prepare(self: &Arc<Self>, function: &FunctionHandle, task: NewTask) -> Prepared {
        let NewTask { naming, arguments, mut inputs, watched } = task;
        for input in inputs.iter_mut().filter(|input| !Arc::ptr_eq(input.shared(), self)) {
            *input = self.adopt(input);
        }
        let named = self.name(function, naming, &arguments, inputs, watched);
        Prepared { arguments, ..named }
    }

    /// The tasks are only borrowed, because their inputs must not be dropped under the lock.
    fn add_rows(
        &self,
        function: &FunctionHandle,
        options: &Arc<Options>,
        tasks: &mut [Prepared],
        mut added: impl FnMut(Hold),
    ) {
        let refused = |task: &Prepared, failure| Hold::refused(task.key.clone(), &function.0.origin, failure);
        match self.open() {
            Ok(mut state) => {
                let count = tasks.len();
                for (position, task) in tasks.iter_mut().enumerate() {
                    let hold = self.add_row(&mut state, function, options, task);
                    state.outbox.expect_rows(count - position - 1);
                    added(hold.unwrap_or_else(|failure| refused(task, failure)));
                }
                self.send(state);
            }
            Err(refusal) => tasks.iter().for_each(|task| added(refused(task, refusal.clone()))),
        }
    }

    fn add_row(
        &self,
        state: &mut State,
        function: &FunctionHandle,
        options: &Arc<Options>,
        task: &mut Prepared,
    ) -> Result<Hold, Arc<Failure>> {
        let function_id = function.0.id.clone()?;
        if let Some(ended) = task.inputs.iter().find(|input| !input.is_live()) {
            return Err(ended.failure().unwrap_or_else(|| cancellation(ended)));
        }
        self.check_reuse(state, function, task)?;
        if let Some(hold) =
            task.shared_key.and_then(|key| state.share(key, !task.inputs.is_empty(), task.watched))
        {
            return Ok(hold);
        }
        if let Some(refusal) = &state.refusing {
            return Err(refusal.clone());
        }
        let bytes =
            OVERHEAD_BYTES + task.arguments.len() + task.inputs.len() * ID_BYTES + key_bytes(&task.key);
        if bytes > MAX_PAYLOAD_BYTES {
            return Err(too_large("the arguments of", function.name(), bytes));
        }
        let hold = Hold::new(self.next_hold(), task.key.clone(), &function.0.origin);
        state.register(&hold, task.shared_key, task.content, task.watched);
        let row = Row {
            hold: hold.id(),
            key: std::mem::replace(&mut task.key, KeySpec::Unique),
            function: function_id,
            arguments: std::mem::take(&mut task.arguments),
            inputs: task.inputs.iter().map(Hold::id).collect(),
            watched: task.watched,
        };
        state.outbox.push_row(options, row, task.shared_key, bytes);
        Ok(hold)
    }

    /// This client's own hold on the task that another client holds.
    pub(super) fn adopt(self: &Arc<Self>, foreign: &Hold) -> Hold {
        let (owner, key) = (foreign.shared(), foreign.key());
        let failure = if owner.cluster != self.cluster {
            let message = format!(
                "{key} belongs to the cluster at {}, not to the one at {}\nhint: pass its result instead",
                owner.address, self.address
            );
            Failure::shared(FailureKind::Refused, message)
        } else if !foreign.is_live() {
            foreign.failure().unwrap_or_else(|| cancellation(foreign))
        } else {
            // The row that makes the task may not have left its own client yet.
            let after = owner.open().map_or(0, |mut state| {
                let last = state.outbox.cut();
                owner.send(state);
                last
            });
            return self.attach(key, Some(Borrowed { hold: foreign.clone(), after }));
        };
        Hold::refused(KeySpec::Given(key), &self.nameless(), failure)
    }

    fn nameless(self: &Arc<Self>) -> Arc<Origin> {
        Arc::new(Origin { shared: self.clone(), name: Box::default() })
    }

    fn attach(self: &Arc<Self>, key: Key, mut borrowed: Option<Borrowed>) -> Hold {
        let (digest, spec, origin) = (key.digest(), KeySpec::Given(key.clone()), self.nameless());
        let bytes = key_bytes(&spec);
        let mut state = match self.open() {
            Ok(_) if bytes > MAX_PAYLOAD_BYTES => {
                return Hold::refused(spec, &origin, too_large("a", "key", bytes));
            }
            Ok(state) => state,
            Err(refusal) => return Hold::refused(spec, &origin, refusal),
        };
        let hold = state.share(digest, true, true).unwrap_or_else(|| {
            let hold = Hold::new(self.next_hold(), spec, &origin);
            state.register(&hold, Some(digest), None, true);
            if borrowed.is_some() {
                // Batches then only ever wait for older ones, so two clients cannot wait for each other.
                state.outbox.cut();
            }
            state.outbox.push(Op::Attach { hold: hold.id(), key }, bytes);
            if let Some(borrowed) = borrowed.take() {
                state.outbox.borrow(borrowed);
            }
            hold
        });
        self.send(state);
        hold
    }
}

impl State {
    /// The hold that this client has on that key already, if it is sure to be good.
    fn share(&mut self, key: Digest, may_have_inputs: bool, watched: bool) -> Option<Hold> {
        let keyed = self.keyed.get(&key)?;
        // A cancel ends consumers too, and their notices may still be under way.
        if may_have_inputs && keyed.cancels != self.cancels {
            return None;
        }
        let hold = Hold(keyed.hold.upgrade()?);
        if watched && !hold.0.watched.load(Relaxed) {
            self.watch(&hold);
            self.outbox.push_watch(hold.id());
        }
        Some(hold)
    }

    fn register(&mut self, hold: &Hold, key: Option<Digest>, content: Option<Digest>, watched: bool) {
        if let Some(key) = key {
            self.keyed.insert(
                key,
                Keyed { id: hold.id(), hold: Arc::downgrade(&hold.0), content, cancels: self.cancels },
            );
        }
        if watched {
            self.watch(hold);
        }
    }
}

fn key_bytes(key: &KeySpec) -> usize {
    match key {
        KeySpec::Given(Key::Text(text) | Key::Literal(text)) => text.len(),
        KeySpec::Unique | KeySpec::Token(_) => 0,
    }
}

pub(super) fn too_large(what: &str, name: &str, bytes: usize) -> Arc<Failure> {
    let message = format!(
        "{what} {name} would take {bytes} bytes, and a message to the scheduler holds at most {MAX_PAYLOAD_BYTES}\n\
         hint: scatter the large value, and pass its future as an argument"
    );
    Failure::shared(FailureKind::Refused, message)
}
