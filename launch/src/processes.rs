//! The processes of one rank: its command, and the helpers that its framework needs beside it.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::{Error, Mode, Process, Program, Worker, watch::Watch};

/// How often a rank that waits for one thing looks at the others.
pub(crate) const TICK: Duration = Duration::from_millis(20);

/// A helper often fails because a command has, whose own end says more and names the right rank.
const HELPER_FAILURE_DELAY: Duration = Duration::from_secs(1);

/// How long a program that has failed may take to exit. It may be waiting for ranks that wait for it.
const EXIT_PATIENCE: Duration = Duration::from_secs(3);

struct Command {
    name: String,
    process: Box<dyn Process>,
    watch: Option<Watch>,
    failed_at: Option<Instant>,
}

/// Dropping it ends those that still run.
pub(crate) struct Processes<'a> {
    pub(crate) worker: &'a dyn Worker,
    command: Option<Command>,
    helpers: Vec<(&'static str, Box<dyn Process>)>,
    helper_failure: Option<(Instant, Error)>,
}

impl<'a> Processes<'a> {
    pub(crate) fn new(worker: &'a dyn Worker) -> Self {
        Self { worker, command: None, helpers: Vec::new(), helper_failure: None }
    }

    pub(crate) fn start_command(&mut self, mut program: Program, mode: Mode) -> Result<(), Error> {
        let watch = if mode == Mode::Plain { None } else { Watch::over(&mut program)? };
        let (name, process) = (program.command[0].clone(), self.worker.start(program)?);
        self.command = Some(Command { name, process, watch, failed_at: None });
        Ok(())
    }

    pub(crate) fn start_helper(&mut self, name: &'static str, program: Program) -> Result<(), Error> {
        self.helpers.push((name, self.worker.start(Program { helper: Some(name), ..program })?));
        Ok(())
    }

    pub(crate) fn command_runs(&self) -> bool {
        self.command.is_some()
    }

    /// Fails if the rank is to stop, or one of its processes has failed.
    pub(crate) fn check(&mut self) -> Result<(), Error> {
        self.look(Duration::ZERO)
    }

    /// Like [`Self::check`], after a tick or the end of the command, whichever is first.
    pub(crate) fn pause(&mut self) -> Result<(), Error> {
        if !self.command_runs() {
            thread::sleep(TICK);
        }
        self.look(TICK)
    }

    pub(crate) fn wait_for_command(&mut self) -> Result<(), Error> {
        while self.command_runs() {
            self.pause()?;
        }
        Ok(())
    }

    pub(crate) fn wait_for_helpers(&mut self) -> Result<(), Error> {
        while !self.helpers.is_empty() || self.helper_failure.is_some() {
            self.pause()?;
        }
        Ok(())
    }

    /// Gives the helpers that long to end by themselves. One that failed while commands ran is a failure,
    /// and how the rest end no longer matters.
    pub(crate) fn end_helpers(&mut self, grace: Duration) -> Result<(), Error> {
        if let Some((_, failure)) = self.helper_failure.take() {
            return Err(failure);
        }
        let deadline = Instant::now() + grace;
        for (_, mut helper) in self.helpers.drain(..) {
            let _ = helper.wait(deadline.saturating_duration_since(Instant::now()));
        }
        Ok(())
    }

    fn look(&mut self, patience: Duration) -> Result<(), Error> {
        if let Some(command) = &mut self.command
            && command.has_succeeded(patience, self.worker)?
        {
            self.command = None;
        }
        if self.worker.stop_requested() {
            return Err(Error::Stopped);
        }
        for index in (0..self.helpers.len()).rev() {
            let Some(status) = self.helpers[index].1.wait(Duration::ZERO)? else { continue };
            let (name, _) = self.helpers.remove(index);
            if !status.success() && self.helper_failure.is_none() {
                self.helper_failure = Some((Instant::now(), Error::exited(&format!("its {name}"), status)));
            }
        }
        let due = self.helper_failure.take_if(|(since, _)| since.elapsed() >= HELPER_FAILURE_DELAY);
        due.map_or(Ok(()), |(_, failure)| Err(failure))
    }
}

impl Command {
    /// False if it still runs after that long.
    fn has_succeeded(&mut self, patience: Duration, worker: &dyn Worker) -> Result<bool, Error> {
        let status = self.process.wait(patience)?;
        if status.is_some_and(|status| status.success()) {
            return Ok(true);
        }
        let Some(code) = self.watch.as_ref().and_then(Watch::failure) else {
            return status.map_or(Ok(false), |status| Err(Error::exited(&self.name, status)));
        };
        let failure = Error::Exited { what: format!("{} exited", self.name), code };
        let since = self.failed_at.get_or_insert_with(|| {
            worker.failing(&failure);
            Instant::now()
        });
        if status.is_some() || since.elapsed() >= EXIT_PATIENCE { Err(failure) } else { Ok(false) }
    }
}
