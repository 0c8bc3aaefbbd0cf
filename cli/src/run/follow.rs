//! Follows a job of commands to its end: each one's output as a whole, and each failure.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    io,
};

use whimbrel_client::{Failure, FailureKind, Key, Output, Piece, Stream, raw::Hold};
use whimbrel_protocol::{Attempt, WorkerId, brief::shorten};

use super::printer::{Part, Printer};

/// What one attempt of a command has written so far.
struct Written {
    attempt: (WorkerId, Attempt),
    parts: Vec<Part>,
    has_succeeded: bool,
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) ended: usize,
    pub(super) failed: usize,
    pub(super) cancelled: usize,
    /// The commands that succeeded, and whose output did not all arrive.
    pub(super) incomplete: usize,
    pub(super) output_was_skipped: bool,
}

pub(super) struct Follower {
    pub(super) output: Output,
    pub(super) printer: Printer,
    pub(super) tally: Tally,
    /// A lone command's output mixes with no other's, and need not wait.
    is_live: bool,
    /// No row is left from an earlier run, so each one's output is to come here.
    is_first_run: bool,
    /// A worker that was given up may still be heard while another attempt runs.
    written: HashMap<Key, Vec<Written>>,
    /// By position, the rows whose success has been printed.
    printed: Vec<bool>,
    hints: HashSet<String>,
}

impl Follower {
    pub(super) fn new(output: Output, rows: usize, is_live: bool, is_first_run: bool) -> io::Result<Self> {
        let ((tally, written, hints), printed) = (Default::default(), vec![false; rows]);
        Ok(Self { output, printer: Printer::start()?, tally, is_live, is_first_run, written, printed, hints })
    }

    /// Takes the output that has arrived.
    pub(super) fn read(&mut self) -> io::Result<()> {
        while let Some(piece) = self.output.try_next() {
            self.keep(piece)?;
        }
        Ok(())
    }

    fn keep(&mut self, piece: Piece) -> io::Result<()> {
        let Some(writer) = piece.writer().filter(|_| !piece.to_everyone) else { return Ok(()) };
        let (attempts, attempt) =
            (self.written.entry(writer.key.clone()).or_default(), (piece.id.worker, writer.attempt));
        let position = attempts.iter().position(|written| written.attempt == attempt).unwrap_or_else(|| {
            attempts.push(Written { attempt, parts: Vec::new(), has_succeeded: false });
            attempts.len() - 1
        });
        let written = &mut attempts[position];
        self.tally.output_was_skipped |= piece.stream == Stream::Skipped;
        match piece.stream {
            Stream::Event => written.has_succeeded = true,
            stream => written.parts.push(self.printer.hold(stream != Stream::Stdout, piece.bytes)?),
        }
        if self.is_live {
            self.printer.print(std::mem::take(&mut written.parts));
        }
        Ok(())
    }

    /// Standard output is for the attempt that counts.
    fn print(&self, attempts: Vec<Written>, counts: Option<usize>) {
        for (position, Written { mut parts, .. }) in attempts.into_iter().enumerate() {
            parts.iter_mut().for_each(|part| part.is_error |= Some(position) != counts);
            self.printer.print(parts);
        }
    }

    /// Comes after a [`Self::read`] that followed the row's end.
    pub(super) fn end(&mut self, position: usize, row: &Hold, item: Option<&OsString>) -> io::Result<()> {
        let attempts = self.written.remove(&row.key()).unwrap_or_default();
        let (success, last) =
            (attempts.iter().position(|written| written.has_succeeded), attempts.len().checked_sub(1));
        self.print(attempts, success.or(last));
        self.tally.ended += 1;
        self.printed[position] = row.failure().is_none();
        match row.failure() {
            None if success.is_none() && self.is_first_run => {
                self.tally.incomplete += 1;
                self.printer
                    .say(format!("error: {}its output was lost, in whole or in part", label(item)))?;
            }
            None => {}
            Some(failure) if failure.kind == FailureKind::Cancelled => self.tally.cancelled += 1,
            Some(failure) => self.report(&failure, item)?,
        }
        Ok(())
    }

    fn report(&mut self, failure: &Failure, item: Option<&OsString>) -> io::Result<()> {
        self.tally.failed += 1;
        let (cause, hint) = failure.message.split_once('\n').unwrap_or((&failure.message, ""));
        self.printer.say(format!("error: {}{cause}", label(item)))?;
        if !hint.is_empty() && self.hints.insert(hint.into()) {
            self.printer.say(hint.into())?;
        }
        Ok(())
    }

    /// Prints what commands wrote that did not end, or wrote after they were cancelled.
    pub(super) async fn finish(mut self, rows: &[Hold]) -> io::Result<Tally> {
        self.read()?;
        for (position, row) in rows.iter().enumerate() {
            if self.written.is_empty() {
                break;
            }
            let attempts = self.written.remove(&row.key()).unwrap_or_default();
            let last = attempts.len().checked_sub(1);
            self.print(attempts, last.filter(|_| !self.printed[position]));
        }
        self.printer.finish().await.map(|()| self.tally)
    }
}

fn label(item: Option<&OsString>) -> String {
    item.map(|item| format!("item {:?}: ", shorten(&item.to_string_lossy()))).unwrap_or_default()
}
