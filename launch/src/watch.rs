//! Learns that a Python program has failed before its process ends.
//!
//! mpi4py, JAX and MXNet wait for the other ranks as Python exits, even after an exception, while those
//! wait for this one. So the program runs inside `watch.py`, which writes its exit code to a file.

use std::{fs, io};

use tempfile::NamedTempFile;

use crate::{
    Program,
    interpreter::{Entry, Invocation},
};

/// The text travels in a variable, so that a list of processes still shows the user's command.
const START: &str = "exec(__import__('os').environ.pop('WHIMBREL_WATCH'), {})";

pub(crate) struct Watch(NamedTempFile);

impl Watch {
    /// Rewrites the program, if it is a Python that runs a source file, a module or a text.
    pub(crate) fn over(program: &mut Program) -> io::Result<Option<Self>> {
        let Some(Invocation { options, entry, arguments }) = Invocation::of(&program.command) else {
            return Ok(None);
        };
        let entry = match entry {
            Entry::Script(script) if script.ends_with(".py") => vec![script],
            Entry::Script(_) => return Ok(None),
            Entry::Module(module) => vec!["-m", module],
            Entry::Code(code) => vec!["-c", code],
        };
        let words = [&[program.command[0].as_str()][..], &options, &["-c", START], &entry].concat();
        program.command = words.into_iter().map(String::from).chain(arguments.iter().cloned()).collect();

        let notice = tempfile::Builder::new().prefix("whimbrel-").tempfile()?;
        program.environment.insert("WHIMBREL_WATCH".into(), include_str!("watch.py").into());
        program.environment.insert("WHIMBREL_WATCH_NOTICE".into(), notice.path().display().to_string());
        Ok(Some(Self(notice)))
    }

    /// The code with which the program has begun to exit, unless that is 0.
    pub(crate) fn failure(&self) -> Option<i32> {
        fs::read_to_string(&self.0).ok()?.parse().ok()
    }
}
