//! The processes of one rank: its command, and the helpers that its framework needs beside it.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::{Error, Process, Program, Worker};

/// How often a rank that waits for one thing looks at the others.
pub(crate) const TICK: Duration = Duration::from_millis(20);

/// A helper often fails because a command has, whose own end says more and names the right rank.
const HELPER_FAILURE_DELAY: Duration = Duration::from_secs(1);

/// Dropping it ends those that still run.
pub(crate) struct Processes<'a> {
    pub(crate) worker: &'a dyn Worker,
    command: Option<(String, Box<dyn Process>)>,
    helpers: Vec<(&'static str, Box<dyn Process>)>,
    helper_failure: Option<(Instant, Error)>,
}

impl<'a> Processes<'a> {
    pub(crate) fn new(worker: &'a dyn Worker) -> Self {
        Self { worker, command: None, helpers: Vec::new(), helper_failure: None }
    }

    pub(crate) fn start_command(&mut self, program: Program) -> Result<(), Error> {
        self.command = Some((program.command[0].clone(), self.worker.start(program)?));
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
        if let Some((name, process)) = &mut self.command {
            match process.wait(patience)? {
                Some(status) if status.success() => self.command = None,
                Some(status) => return Err(Error::exited(name, status)),
                None => {}
            }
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
