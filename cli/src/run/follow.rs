//! Follows a job of commands to its end: each one's output as a whole, and each failure.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    io,
};

use whimbrel_client::{Failure, FailureKind, Key, Output, Piece, Stream, raw::Hold};
use whimbrel_protocol::{Attempt, WorkerId, brief::shorten};

use super::printer::{Part, Printer};

/// What one command has written so far.
#[derive(Default)]
struct Written {
    parts: Vec<Part>,
    attempt: Option<(WorkerId, Attempt)>,
    attempt_failed: bool,
}

impl Written {
    /// Standard output is for the attempt that counts.
    fn set_aside(&mut self) {
        self.parts.iter_mut().for_each(|part| part.is_error = true);
        self.attempt_failed = false;
    }
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) ended: usize,
    pub(super) failed: usize,
    pub(super) cancelled: usize,
    pub(super) output_is_incomplete: bool,
}

pub(super) struct Follower {
    pub(super) output: Output,
    pub(super) printer: Printer,
    pub(super) tally: Tally,
    /// A lone command's output mixes with no other's, and need not wait.
    is_live: bool,
    written: HashMap<Key, Written>,
    hints: HashSet<String>,
}

impl Follower {
    pub(super) fn new(output: Output, is_live: bool) -> io::Result<Self> {
        let (tally, written, hints) = Default::default();
        Ok(Self { output, printer: Printer::start()?, tally, is_live, written, hints })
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
        let written = self.written.entry(writer.key.clone()).or_default();
        let attempt = (piece.id.worker, writer.attempt);
        if written.attempt.replace(attempt) != Some(attempt) {
            written.set_aside();
        }
        self.tally.output_is_incomplete |= piece.stream == Stream::Skipped;
        match piece.stream {
            Stream::Event => written.attempt_failed = true,
            stream => written.parts.push(self.printer.hold(stream != Stream::Stdout, piece.bytes)?),
        }
        if self.is_live {
            self.printer.print(std::mem::take(&mut written.parts));
        }
        Ok(())
    }

    /// Comes after a [`Self::read`] that followed the row's end.
    pub(super) fn end(&mut self, row: &Hold, item: Option<&OsString>) -> io::Result<()> {
        let failure = row.failure();
        if let Some(mut written) =
            (!self.written.is_empty()).then(|| self.written.remove(&row.key())).flatten()
        {
            if written.attempt_failed && failure.is_none() {
                written.set_aside();
            }
            self.printer.print(written.parts);
        }
        self.tally.ended += 1;
        match failure {
            None => {}
            Some(failure) if failure.kind == FailureKind::Cancelled => self.tally.cancelled += 1,
            Some(failure) => self.report(&failure, item)?,
        }
        Ok(())
    }

    fn report(&mut self, failure: &Failure, item: Option<&OsString>) -> io::Result<()> {
        self.tally.failed += 1;
        let (cause, hint) = failure.message.split_once('\n').unwrap_or((&failure.message, ""));
        let item =
            item.map(|item| format!("item {:?}: ", shorten(&item.to_string_lossy()))).unwrap_or_default();
        self.printer.say(format!("error: {item}{cause}"))?;
        if !hint.is_empty() && self.hints.insert(hint.into()) {
            self.printer.say(hint.into())?;
        }
        Ok(())
    }

    /// Prints what commands wrote that did not end, or wrote after they were cancelled.
    pub(super) async fn finish(mut self) -> io::Result<Tally> {
        self.read()?;
        self.written.into_values().for_each(|written| self.printer.print(written.parts));
        self.printer.finish().await.map(|()| self.tally)
    }
}
