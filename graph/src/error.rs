//! What can go wrong with a graph, in words that name the cause and what to do.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::FORMAT_VERSION;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The graph, a file that it is read from, or an argument is wrong.
    #[error("{cause}\nhint: {hint}")]
    Input { cause: String, hint: String },
    #[error("the graph has no node {0}\nhint: nodes go by the ids that the graph was partitioned with")]
    UnknownNode(i64),
    #[error("{} already exists\nhint: {hint}", path.display())]
    Exists { path: PathBuf, hint: &'static str },
    #[error(
        "{} is not a partition folder: it has no graph.json\nhint: give the folder that partitioning wrote",
        .0.display()
    )]
    NotPartitioned(PathBuf),
    #[error("{} is damaged: {cause}\nhint: copy the folder again, or partition the graph again", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error(
        "{} is in version {version} of the format, which is newer than this program's version {FORMAT_VERSION}\n\
         hint: upgrade Whimbrel, or partition the graph again",
        path.display()
    )]
    Newer { path: PathBuf, version: u64 },
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    /// The progress callback said to stop.
    #[error("partitioning was stopped")]
    Stopped,
    #[error("the graph is no longer served\nhint: use it before it, or the client that served it, is closed")]
    Closed,
    /// No worker can serve a part, or one has failed to answer.
    #[error("{0}")]
    Serving(String),
    #[error(transparent)]
    Client(#[from] whimbrel_client::Error),
}

impl Error {
    pub(crate) fn input(cause: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Input { cause: cause.into(), hint: hint.into() }
    }

    pub(crate) fn damaged(path: &Path, cause: impl ToString) -> Self {
        Self::Damaged { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::File { path: path.into(), cause }
    }
}
