//! A program as a task's function.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    Blob,
    message::{Function, Runtime},
};

const FORMAT_VERSION: u8 = 1;

/// A program and its arguments, in which each `{}` stands for a task's item. No shell reads them.
///
/// ```
/// # use whimbrel_protocol::Command;
/// let command = Command::new(["gzip", "--keep", "data/{}.csv"]).env("LC_ALL", "C");
/// assert_eq!(command.function().name, "gzip");
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[must_use]
pub struct Command {
    #[doc(hidden)]
    pub words: Vec<OsString>,
    #[doc(hidden)]
    pub directory: Option<OsString>,
    #[doc(hidden)]
    pub environment: Vec<(OsString, OsString)>,
    #[doc(hidden)]
    pub captures: bool,
}

impl Command {
    /// The first word is the program. It runs in this process's working directory.
    pub fn new(words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let directory = std::env::current_dir().ok().map(PathBuf::into_os_string);
        let words = words.into_iter().map(Into::into).collect();
        Self { words, directory, environment: Vec::new(), captures: false }
    }

    /// Where it runs. A relative path counts from the directory that it had.
    pub fn directory(self, path: impl AsRef<Path>) -> Self {
        let base = PathBuf::from(self.directory.unwrap_or_default());
        Self { directory: Some(base.join(path).into()), ..self }
    }

    /// Adds a variable to the environment that it gets from its worker.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Makes its standard output the task's result, in place of its log.
    pub fn capture(self) -> Self {
        Self { captures: true, ..self }
    }

    #[doc(hidden)]
    pub fn function(&self) -> Function {
        let program = self.words.first().and_then(|word| Path::new(word).file_name());
        let name = program.and_then(OsStr::to_str).filter(|name| !name.contains("{}")).unwrap_or("command");
        let mut code = vec![FORMAT_VERSION];
        rmp_serde::encode::write(&mut code, self).expect("a command always serialises");
        Function::new(Runtime::Command, name, code.into(), Blob::default())
    }

    /// The command that [`Self::function`] was made of.
    #[doc(hidden)]
    pub fn of(function: &Function) -> Option<Self> {
        rmp_serde::from_slice(function.code.strip_prefix(&[FORMAT_VERSION])?).ok()
    }
}
