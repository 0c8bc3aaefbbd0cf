//! What can go wrong with a link, in words that name the cause and what to do.

use std::{io, path::PathBuf, time::Duration};

use crate::Address;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{text:?} is not an address: {reason}")]
    BadAddress { text: String, reason: String },
    #[error("nothing answers at {address} ({cause})")]
    NothingAnswers { address: Address, cause: io::Error },
    #[error("{0} is already in use")]
    AddressInUse(Address),
    #[error("cannot listen at {address} ({cause})")]
    CannotListen { address: Address, cause: io::Error },
    #[error("what answers at {0} does not speak Whimbrel's protocol")]
    NotWhimbrel(String),
    #[error("{peer} speaks version {theirs} of the protocol, and this program speaks version {ours}")]
    WrongVersion { peer: String, ours: u16, theirs: u16 },
    #[error("{0} has a different secret")]
    WrongSecret(String),
    #[error("what answers at {peer} is {theirs}")]
    WrongTransport { peer: String, theirs: &'static str },
    #[error("encryption is required, and {0} has none")]
    Unencrypted(Address),
    #[error("no secure link with {peer}: {reason}")]
    Tls { peer: String, reason: String },
    #[error("cannot use the certificates: {0}")]
    BadCertificates(String),
    #[error("ucx:// needs the UCX library, which cannot be loaded ({0})")]
    NoUcx(String),
    #[error("UCX has no way to {peer}: {reason}")]
    Ucx { peer: String, reason: String },
    #[error("cannot use the secret in {place}: {cause}")]
    Secret { place: String, cause: io::Error },
    #[error("cannot use the scheduler file {}: {cause}", path.display())]
    SchedulerFile { path: PathBuf, cause: io::Error },
    #[error("malformed frame: {0}")]
    Malformed(String),
    #[error("a frame of {size_bytes} bytes is over the limit of {limit_bytes}")]
    Oversized { size_bytes: u64, limit_bytes: u64 },
    #[error("cannot reach the worker at {address}: {reason}")]
    WorkerUnreachable { address: Address, reason: String },
    #[error("the other end closed the link")]
    Closed,
    #[error("the other end was silent for {0:?}")]
    Silent(Duration),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        if matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) {
            Self::Closed
        } else {
            Self::Io(error)
        }
    }
}

impl Error {
    /// What the user can do about it.
    pub fn hint(&self) -> Option<&'static str> {
        Some(match self {
            Self::BadAddress { .. } => "an address looks like tcp://127.0.0.1:8786 or unix:///path/to/socket",
            Self::NothingAnswers { .. } => {
                "check the address, or start a scheduler with \"whimbrel scheduler\""
            }
            Self::AddressInUse(_) => "stop what is using it, or choose another port (0 takes a free one)",
            Self::CannotListen { .. } => {
                "give a host that belongs to this machine, and a port that you may use"
            }
            Self::NotWhimbrel(_) => "give the address that the scheduler printed, not that of its dashboard",
            Self::WrongVersion { .. } => "install the same release of Whimbrel on every machine",
            Self::WrongSecret(_) => {
                "set WHIMBREL_SECRET to the same value on both sides, or copy ~/.config/whimbrel/secret"
            }
            Self::Secret { .. } => "set WHIMBREL_SECRET to a long random text, the same on every machine",
            Self::WrongTransport { .. } => "give the address as the scheduler printed it, with its scheme",
            Self::Unencrypted(_) => "use tls://, or leave out the certificates",
            Self::Tls { .. } => {
                "give both ends current certificates from the same authority, or give neither any"
            }
            Self::BadCertificates(_) => "give the authority, the certificate and its key as PEM files",
            Self::NoUcx(_) => {
                "install libucx0 with apt, or ucx with dnf or conda; WHIMBREL_UCX_LIBRARY can name its libucp.so.0"
            }
            Self::Ucx { .. } => {
                "check UCX_TLS and UCX_NET_DEVICES on both hosts; \"ucx_info -d\" lists what each has"
            }
            _ => return None,
        })
    }

    /// Whether dialling again could go better.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::NothingAnswers { .. }
                | Self::WorkerUnreachable { .. }
                | Self::Closed
                | Self::Silent(_)
                | Self::Io(_)
        )
    }
}
