//! Why a launch, or one of its ranks, failed.

use std::{fmt, io, os::unix::process::ExitStatusExt, process::ExitStatus};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Something that was asked for is missing or wrong.
    #[error("{cause}\nhint: {hint}")]
    Refused { cause: String, hint: String },
    /// One of the rank's processes failed. [`exit_code`] finds the code again in this text.
    #[error("{what} with code {code}")]
    Exited { what: String, code: i32 },
    /// Another rank failed first, and has the real cause.
    #[error("{0}")]
    Peer(String),
    #[error("the rank was stopped")]
    Stopped,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(crate) fn refused(cause: impl fmt::Display, hint: impl fmt::Display) -> Self {
        Self::Refused { cause: cause.to_string(), hint: hint.to_string() }
    }

    /// A signal counts as 128 and its number, as it does in a shell.
    pub(crate) fn exited(name: &str, status: ExitStatus) -> Self {
        match status.signal() {
            None => Self::Exited { what: format!("{name} exited"), code: status.code().unwrap_or(1) },
            Some(signal) => {
                let what = format!("{name} was killed by {}, and ends", status.to_string().replace(':', ""));
                Self::Exited { what, code: 128 + signal }
            }
        }
    }
}

/// The exit code for a launch that failed with this message, which is all of a rank's error that
/// reaches its client. It is never 0.
pub fn exit_code(message: &str) -> u8 {
    let code = message.rsplit_once(" with code ").and_then(|(_, code)| code.parse::<i32>().ok());
    code.map_or(1, |code| (code as u8).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_keeps_its_code_and_never_looks_like_success() {
        for (code, expected) in [(7, 7), (0, 1), (256, 1), (-1, 255)] {
            let error = Error::Exited { what: "x with code 9 aborted".into(), code };
            assert_eq!(exit_code(&format!("rank 1 of 2: {error}")), expected);
        }
        assert_eq!(exit_code(&Error::exited("x", ExitStatus::from_raw(11)).to_string()), 139);
        assert_eq!(exit_code("its worker was lost"), 1);
    }
}
