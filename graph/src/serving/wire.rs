//! What is said on a link to the graph service. Arrays follow their message as raw bytes.

use std::{io, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use whimbrel_protocol::{Blob, Error as LinkError, Link};

use crate::{Error, sampling::Draw};

pub(super) const SERVICE: &str = "graph";
/// Rows travel in pieces of about this size, so that a server's buffers stay small.
pub(super) const PIECE_BYTES: usize = 48 << 10;
/// For the same reason, edges are drawn and sent for this many nodes at a time.
pub(super) const PIECE_NODES: usize = 384;
/// How long a server may be silent before its part counts as lost.
pub(super) const SERVER_PATIENCE: Duration = Duration::from_secs(10);
/// How long a client may be silent before what it holds is freed.
pub(super) const CLIENT_PATIENCE: Duration = Duration::from_secs(60);
const BEAT_EVERY: Duration = Duration::from_secs(1);

/// One part of one serving of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct PartId {
    pub(super) session: Uuid,
    pub(super) part: usize,
}

/// The first message, which says what the link is for.
#[derive(Serialize, Deserialize)]
pub(super) enum Purpose {
    /// Keeps the part open for as long as the link has a [`pulse`]. Answered with the manifest.
    Hold { id: PartId, folder: PathBuf, fingerprint: Option<String> },
    /// Answered with [`Presence`]. The link then has a pulse for as long as the part is there.
    Watch(PartId),
    /// Answered with [`Presence`]. Then come requests, one at a time.
    Read(PartId),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Presence {
    Here,
    Absent,
    /// It was here until its client closed the graph.
    Closed,
}

/// Each is answered with `Result<usize, Refusal>`, a count of what follows. Blobs are arrays of `u32`.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Book,
    Draw { draw: Draw, positions: Blob, places: Blob },
    Rows { table: usize, positions: Blob },
}

pub(super) fn to_blob(numbers: &[u32]) -> Blob {
    bytemuck::cast_slice::<u32, u8>(numbers).into()
}

/// Its numbers, that many at a time.
pub(super) fn pieces_of(blob: &Blob, count: usize) -> impl Iterator<Item = Vec<u32>> {
    blob.as_chunks().0.chunks(count).map(|piece| piece.iter().copied().map(u32::from_le_bytes).collect())
}

/// A server's error, which its client reports as if it had met it itself.
#[derive(Serialize, Deserialize)]
pub(super) enum Refusal {
    Input { cause: String, hint: String },
    NotPartitioned(PathBuf),
    Damaged { path: PathBuf, cause: String },
    Newer { path: PathBuf, version: u64 },
    Missing(PathBuf),
    Other(String),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Input { cause, hint } => Self::Input { cause, hint },
            Error::NotPartitioned(path) => Self::NotPartitioned(path),
            Error::Damaged { path, cause } => Self::Damaged { path, cause },
            Error::Newer { path, version } => Self::Newer { path, version },
            Error::File { path, cause } if cause.kind() == io::ErrorKind::NotFound => Self::Missing(path),
            other => Self::Other(other.to_string()),
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Input { cause, hint } => Self::Input { cause, hint },
            Refusal::NotPartitioned(path) => Self::NotPartitioned(path),
            Refusal::Damaged { path, cause } => Self::Damaged { path, cause },
            Refusal::Newer { path, version } => Self::Newer { path, version },
            Refusal::Missing(path) => {
                let cause = "no worker finds it\nhint: put the folder where the workers see it, at that path";
                Self::File { path, cause: io::Error::new(io::ErrorKind::NotFound, cause) }
            }
            Refusal::Other(message) => Self::Serving(message),
        }
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
enum Beat {
    Alive,
    Goodbye,
}

/// Shows the other end each second that this one lives. It returns when that end says goodbye, and
/// fails when it is silent or gone. Once `leaving` is ready this end says goodbye, and goes on listening.
pub(super) async fn pulse(
    link: &mut Link,
    patience: Duration,
    leaving: impl Future<Output = ()>,
) -> Result<(), LinkError> {
    let Link { reader, writer, .. } = link;
    reader.set_patience(Some(patience));
    let speak = async {
        let mut leaving = std::pin::pin!(leaving);
        while tokio::time::timeout(BEAT_EVERY, &mut leaving).await.is_err() {
            writer.send(&Beat::Alive).await?;
        }
        writer.send(&Beat::Goodbye).await?;
        std::future::pending().await
    };
    let listen = async {
        while reader.recv::<Beat>().await? == Beat::Alive {}
        Ok(())
    };
    tokio::select! {
        biased;
        ended = listen => ended,
        ended = speak => ended,
    }
}
