//! Why a subcommand failed: a cause, and where there is one, a hint of what to do.

use std::{fmt, io, process::ExitCode};

#[derive(Debug)]
pub(crate) enum Error {
    /// The cause, then perhaps a line that begins `hint:`.
    Said(String),
    /// Nobody reads the output any more, as in `whimbrel jobs | head -1`. It is no failure.
    Unread,
}

impl Error {
    pub(crate) fn new(cause: impl fmt::Display) -> Self {
        Self::Said(cause.to_string())
    }

    pub(crate) fn hinted(cause: impl fmt::Display, hint: impl fmt::Display) -> Self {
        Self::Said(format!("{cause}\nhint: {hint}"))
    }

    /// Prints the error, and gives the exit status for it.
    pub(crate) fn report(self) -> ExitCode {
        let Self::Said(text) = self else { return ExitCode::SUCCESS };
        eprintln!("error: {text}");
        ExitCode::FAILURE
    }
}

impl From<whimbrel_client::Error> for Error {
    fn from(error: whimbrel_client::Error) -> Self {
        Self::new(error)
    }
}

impl From<whimbrel_protocol::Error> for Error {
    fn from(error: whimbrel_protocol::Error) -> Self {
        whimbrel_client::Error::from(error).into()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe { Self::Unread } else { Self::new(error) }
    }
}
