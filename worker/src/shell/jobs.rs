//! Between the machine and the executors: jobs get their inputs here, and outputs become results.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use rustc_hash::FxHashMap;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::AbortHandle,
};
use whimbrel_protocol::{
    Blob,
    message::{Failure, FailureKind, INLINE_RESULT_BYTES, ResultInfo, Runtime},
};

use super::{
    Command, Shell,
    access::{Readable, Unread},
};
use crate::{
    executor::{
        self, Executor, Host, Input, InputValue, Job, Output, Reply, SHARED_VALUE_BYTES, Ticket, Value,
    },
    machine::{Dispatch, Event, Lane, Report, Supply},
    native::Threads,
    store::{Form, Resident, Stored, most_leases_at_once},
};

/// How long a job that may end the whole worker waits for the news of its start to leave.
const ANNOUNCE_FOR: Duration = Duration::from_millis(50);
/// A job that ran for less has not filled much memory.
const LEAKY_FROM: Duration = Duration::from_millis(5);

/// The executor of one lane, and what belongs to its life.
#[derive(Default)]
pub(super) struct Seat {
    executor: Option<Box<dyn Executor>>,
    events: Option<mpsc::UnboundedReceiver<Vec<executor::Event>>>,
    /// Counts the executors of this lane.
    pub(super) life: u64,
    dying: bool,
    /// Says how it died, to calls that it left unanswered.
    death: watch::Sender<Option<String>>,
    /// Jobs that leave at the end of this turn.
    batch: Vec<Job>,
    /// Jobs whose inputs are being read back or serialised.
    staged: FxHashMap<Ticket, AbortHandle>,
    /// The residents that jobs name, which must outlive them.
    pinned: FxHashMap<Ticket, Vec<Arc<Resident>>>,
    jobs: usize,
    /// Calls that wait for the next executor.
    pub(super) calls: Vec<(Blob, Reply<Blob>)>,
    /// What a dedicated executor has yet to run before any job. It is `None` once all have returned.
    pub(super) preparations: Option<std::vec::IntoIter<Blob>>,
}

impl Seat {
    pub(super) fn dedicated(
        executor: Box<dyn Executor>,
        events: mpsc::UnboundedReceiver<Vec<executor::Event>>,
        preparations: Vec<Blob>,
    ) -> Self {
        Self {
            executor: Some(executor),
            events: Some(events),
            preparations: Some(preparations.into_iter()),
            ..Self::default()
        }
    }

    pub(super) async fn next_events(&mut self) -> Vec<executor::Event> {
        poll_fn(|context| self.poll_events(context)).await
    }

    pub(super) fn poll_events(&mut self, context: &mut Context<'_>) -> Poll<Vec<executor::Event>> {
        let Some(events) = &mut self.events else { return Poll::Pending };
        let died = || vec![executor::Event::Died { cause: "went away".into(), started: Vec::new() }];
        events.poll_recv(context).map(|events| events.unwrap_or_else(died))
    }

    pub(super) fn ready_events(&mut self) -> Option<Vec<executor::Event>> {
        self.events.as_mut()?.try_recv().ok()
    }

    pub(super) fn has_events(&self) -> bool {
        self.events.as_ref().is_some_and(|events| !events.is_empty())
    }

    pub(super) fn pid(&self) -> Option<u32> {
        self.executor.as_ref()?.pid()
    }

    pub(super) fn has_work(&self) -> bool {
        self.jobs > 0 || self.death.receiver_count() > 0
    }

    /// Returns once the executor has died.
    pub(super) async fn close(&mut self) {
        self.staged.values().for_each(AbortHandle::abort);
        let Some(executor) = &mut self.executor else { return };
        executor.close();
        while !matches!(self.next_events().await.last(), Some(executor::Event::Died { .. })) {}
    }
}

impl Shell {
    pub(super) fn seat(&mut self, lane: Lane) -> &mut Seat {
        match lane {
            Lane::Python => &mut self.python,
            Lane::Native | Lane::Constant => &mut self.native,
            Lane::Dedicated(_) => self.dedicated.seats.get_mut(&lane).unwrap_or(&mut self.dedicated.vacant),
        }
    }

    /// The lane's executor, which has by now been sent all of its jobs.
    pub(super) fn executor(&mut self, lane: Lane) -> Option<&mut Box<dyn Executor>> {
        let cluster = self.machine.cluster();
        let seat = self.seat(lane);
        let executor = seat.executor.as_mut()?;
        if let Some(cluster) = cluster.filter(|_| !seat.batch.is_empty() && seat.preparations.is_none()) {
            executor.send(cluster, std::mem::take(&mut seat.batch));
        }
        Some(executor)
    }

    pub(super) fn launch(&mut self, lane: Lane) {
        let (host, events) = Host::new(self.access.store.clone(), self.outlet.hushed.clone());
        let executor = match &self.launcher {
            Some(launcher) if lane == Lane::Python => launcher.launch(&self.setup, host),
            _ => Box::new(Threads::launch(self.registry.clone(), self.setup.slots, host)),
        };
        if lane == Lane::Python {
            self.watch.executor_changed(executor.pid());
        }
        let seat = self.seat(lane);
        (seat.executor, seat.events) = (Some(executor), Some(events));
        for (payload, reply) in std::mem::take(&mut seat.calls) {
            self.call(payload, reply);
        }
    }

    pub(super) fn kill(&mut self, lane: Lane) {
        self.seat(lane).dying = true;
        if let Some(executor) = self.executor(lane) {
            executor.kill();
        }
    }

    pub(super) fn close(&mut self, lane: Lane) {
        self.seat(lane).dying = true;
        self.executor(lane).into_iter().for_each(|executor| executor.close());
    }

    pub(super) fn withdraw(&mut self, lane: Lane, ticket: Ticket) {
        let seat = self.seat(lane);
        if seat.preparations.is_some() && seat.batch.extract_if(.., |job| job.ticket == ticket).count() > 0 {
            return self.report_later(lane, Report::Withdrawn(ticket));
        }
        let staged = self.seat(lane).staged.remove(&ticket).inspect(AbortHandle::abort);
        if staged.is_some() || self.executor(lane).is_some_and(|executor| executor.withdraw(ticket)) {
            self.report_later(lane, Report::Withdrawn(ticket));
        }
    }

    pub(super) fn dispatch(&mut self, dispatch: Dispatch) {
        let Dispatch { lane, ticket, task, key, function, arguments, inputs, actor, grant, announced } =
            dispatch;
        if function.runtime == Runtime::List {
            return self.store_list(ticket, inputs);
        }
        if lane == Lane::Constant {
            return self.store_constant(ticket, arguments);
        }
        self.watch.busy |= lane != Lane::Native;
        let grant = grant.map(|grant| Box::new(self.spell_out(*grant)));
        self.seat(lane).jobs += 1;
        let mut job =
            Job { ticket, task, key, function, arguments, inputs: Default::default(), actor, grant };
        let mut unread = Vec::new();
        for (task, supply) in inputs {
            let value = match supply {
                Supply::Inline(bytes) => InputValue::Bytes(bytes),
                Supply::Prior(ticket) => InputValue::Prior(ticket),
                Supply::Stored => match self.access.store.get(task, self.leases < most_leases_at_once()) {
                    Some(Stored::Bytes(bytes)) => InputValue::Bytes(bytes),
                    Some(Stored::Lease(lease)) => {
                        self.leases += u64::from(Arc::strong_count(&lease) == 1);
                        Readable::Lease(lease).into()
                    }
                    Some(Stored::Resident(resident)) if resident.lane == lane => {
                        let value = InputValue::Resident(resident.ticket);
                        self.seat(lane).pinned.entry(ticket).or_default().push(resident);
                        value
                    }
                    Some(stored) => {
                        unread.push((job.inputs.len(), stored));
                        InputValue::Bytes(Blob::default())
                    }
                    None => {
                        self.echoes.push_back(Event::Unreadable(task));
                        return self.report_later(lane, Report::Bounced(ticket));
                    }
                },
            };
            job.inputs.push(Input { task, value });
        }
        if unread.is_empty() && !announced {
            return self.seat(lane).batch.push(job);
        }

        let access = self.access.clone();
        let staging = tokio::spawn(async move {
            let reading = async {
                for (position, stored) in unread {
                    let input = &mut job.inputs[position];
                    input.value = access.read(input.task, stored).await?.into();
                }
                if announced {
                    tokio::time::sleep(ANNOUNCE_FOR).await;
                }
                Ok(Box::new(job))
            };
            access.command(Command::Staged { lane, ticket, job: reading.await });
        });
        self.seat(lane).staged.insert(ticket, staging.abort_handle());
    }

    pub(super) fn staged(&mut self, lane: Lane, ticket: Ticket, job: Result<Box<Job>, Unread>) {
        if self.seat(lane).staged.remove(&ticket).is_some() {
            match job {
                Ok(job) => self.seat(lane).batch.push(*job),
                Err(Unread::Gone) => self.report(lane, Report::Bounced(ticket), None),
                Err(Unread::Failed(failure)) => self.report(lane, Report::Failed { ticket, failure }, None),
            }
        }
    }

    fn store_constant(&mut self, ticket: Ticket, value: Blob) {
        let (access, size_bytes) = (self.access.clone(), value.len() as u64);
        if size_bytes < SHARED_VALUE_BYTES {
            let form = access.store.admit(size_bytes).map(|()| Form::Heap(value));
            return access.command(Command::Constant { ticket, form });
        }
        tokio::spawn(async move {
            access.command(Command::Constant { ticket, form: access.store.form_for(value).await });
        });
    }

    pub(super) fn made(
        &mut self,
        lane: Lane,
        ticket: Ticket,
        form: Result<Form, Arc<Failure>>,
        took: Duration,
    ) {
        match form {
            Ok(form) => {
                let report = Report::Finished { ticket, result: describe(&form), duration_us: micros(took) };
                self.report(lane, report, Some(form));
            }
            Err(failure) => self.report(lane, Report::Failed { ticket, failure }, None),
        }
    }

    pub(super) fn hear(&mut self, lane: Lane, events: Vec<executor::Event>) {
        use executor::Event as Heard;
        for event in events {
            let report = match event {
                Heard::Finished { ticket, output, duration } => {
                    self.watch.stale |= lane == Lane::Python && duration >= LEAKY_FROM;
                    self.finished(lane, ticket, output, duration);
                    continue;
                }
                Heard::Wrote(wrote) => {
                    self.wrote(*wrote);
                    continue;
                }
                Heard::Sampled(samples) => {
                    self.profile.add(samples, whimbrel_protocol::logbook::now_s());
                    continue;
                }
                Heard::Died { cause, started } => return self.died(lane, cause, started),
                Heard::Ready { versions } => Report::Ready { versions },
                Heard::Started(ticket) => Report::Started(ticket),
                Heard::Failed { ticket, failure } => Report::Failed { ticket, failure },
                Heard::Bounced(ticket) => Report::Bounced(ticket),
                Heard::Seceded { ticket, seceded } => Report::Seceded { ticket, seceded },
            };
            self.report(lane, report, None);
        }
    }

    fn finished(&mut self, lane: Lane, ticket: Ticket, output: Output, took: Duration) {
        let form = match output {
            Output::Value(Value::Bytes(bytes)) => {
                self.access.store.admit(bytes.len() as u64).map(|()| Form::Heap(bytes))
            }
            Output::Value(Value::Shared(room)) => Ok(Form::Room(Arc::new(room))),
            Output::Resident { size_bytes } => {
                let (life, commands) = (self.seat(lane).life, self.access.commands.clone());
                let on_drop =
                    Box::new(move || drop(commands.send(Command::FreeResident { lane, life, ticket })));
                let result = ResultInfo { size_bytes, resident: true, inline: None };
                let form = Form::Resident(Arc::new(Resident { ticket, lane, life, on_drop }));
                return self.report(
                    lane,
                    Report::Finished { ticket, result, duration_us: micros(took) },
                    Some(form),
                );
            }
        };
        self.made(lane, ticket, form, took);
    }

    fn died(&mut self, lane: Lane, cause: String, started: Vec<Ticket>) {
        let seat = self.seat(lane);
        let next = Seat { life: seat.life + 1, calls: std::mem::take(&mut seat.calls), ..Seat::default() };
        let dead = std::mem::replace(seat, next);
        let was_dedicated = self.dedicated.seats.remove(&lane).is_some();
        if !dead.dying {
            tracing::warn!("an executor {cause}");
        } else if !was_dedicated {
            tracing::info!("replacing an executor");
        }
        dead.staged.values().for_each(AbortHandle::abort);
        dead.death.send_replace(Some(cause.clone()));
        if lane == Lane::Python {
            self.watch.executor_changed(None);
            self.access.store.set_executor_bytes(0);
        }
        self.end_output(None);
        self.feed(Event::Executor(lane, Report::Died { cause, started }));
        if !self.python.calls.is_empty() {
            self.feed(Event::PythonWanted);
        }
    }

    fn report(&mut self, lane: Lane, report: Report, form: Option<Form>) {
        self.note_end(lane, &report);
        self.feed_with(Event::Executor(lane, report), form);
    }

    /// For a report that arises while instructions are being carried out.
    fn report_later(&mut self, lane: Lane, report: Report) {
        self.note_end(lane, &report);
        self.echoes.push_back(Event::Executor(lane, report));
    }

    fn note_end(&mut self, lane: Lane, report: &Report) {
        if let Some(ticket) = report.ends().filter(|_| lane != Lane::Constant) {
            self.end_output(Some(ticket));
            let seat = self.seat(lane);
            seat.jobs = seat.jobs.saturating_sub(1);
            if !seat.pinned.is_empty() {
                seat.pinned.remove(&ticket);
            }
        }
    }

    pub(super) fn call(&mut self, payload: Blob, mut reply: Reply<Blob>) {
        if self.launcher.is_none() {
            let message = "this worker runs no Python; start it with --python";
            return drop(reply.send(Err(Failure::shared(FailureKind::Refused, message))));
        }
        let (mut death, dying) = (self.python.death.subscribe(), self.python.dying);
        let takes_calls = !dying && !self.machine.is_preparing();
        let Some(executor) = self.executor(Lane::Python).filter(|_| takes_calls) else {
            self.python.calls.push((payload, reply));
            return self.echoes.push_back(Event::PythonWanted);
        };
        let (inner_reply, answer) = oneshot::channel();
        executor.call(payload, inner_reply);
        self.watch.busy = true;
        tokio::spawn(async move {
            let outcome = tokio::select! {
                outcome = answer => outcome,
                () = reply.closed() => return,
            };
            if let Ok(outcome) = outcome {
                return drop(reply.send(outcome));
            }
            if let Ok(Some(cause)) = death.wait_for(Option::is_some).await.as_deref() {
                let _ =
                    reply.send(Err(Failure::shared(FailureKind::Crashed, format!("the executor {cause}"))));
            }
        });
    }

    /// The lane's executor, if it is still the one of that life.
    pub(super) fn executor_of(&mut self, lane: Lane, life: u64) -> Option<&mut Box<dyn Executor>> {
        let same = self.seat(lane).life == life;
        self.executor(lane).filter(|_| same)
    }
}

impl From<Readable> for InputValue {
    fn from(readable: Readable) -> Self {
        match readable {
            Readable::Bytes(bytes) => Self::Bytes(bytes),
            Readable::Lease(lease) => Self::Lease { size_bytes: lease.size_bytes(), lease },
        }
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

/// What the scheduler hears of a value that is not resident.
pub(super) fn describe(form: &Form) -> ResultInfo {
    let inline = match form {
        Form::Heap(bytes) if bytes.len() <= INLINE_RESULT_BYTES => Some(bytes.clone()),
        _ => None,
    };
    ResultInfo { size_bytes: form.size_bytes(), resident: false, inline }
}
