//! Programs as tasks.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use whimbrel_protocol::{Blob, Command, Digest, value::MESSAGE_PACK};

use crate::{
    Client, Submitter, TaskFuture,
    raw::{JobRow, NewTask},
};

/// The arguments of a command's task. An item that is no UTF-8 travels as bytes.
fn arguments(item: &OsStr) -> Blob {
    let mut bytes = vec![MESSAGE_PACK];
    let written = rmp::encode::write_array_len(&mut bytes, 1).and_then(|_| match item.to_str() {
        Some(text) => rmp::encode::write_str(&mut bytes, text),
        None => rmp::encode::write_bin(&mut bytes, item.as_bytes()),
    });
    written.expect("a vector takes every write");
    bytes.into()
}

pub(crate) fn row(item: &OsStr) -> JobRow {
    let (identity, text) = (Digest::of(item.as_bytes()), item.to_string_lossy().into_owned());
    JobRow { identity, text, arguments: arguments(item), inputs: Default::default() }
}

impl Submitter {
    /// Like [`Client::command`].
    pub fn command(&self, command: &Command, item: impl AsRef<OsStr>) -> TaskFuture<Vec<u8>> {
        let (core, arguments) = (self.client.raw(), arguments(item.as_ref()));
        let task =
            NewTask { naming: self.naming(None), arguments, inputs: Default::default(), watched: true };
        TaskFuture::new(core, core.submit(&core.define(command.function()), &self.options, task))
    }
}

impl Client {
    /// Runs a program on a worker, with `item` in place of each `{}`. Unless it exits with 0, the
    /// task fails. The result is empty without [`Command::capture`].
    ///
    /// ```
    /// use whimbrel_client::Command;
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let tasks = whimbrel_worker::Registry::new();
    /// # let cluster = whimbrel_cluster::LocalCluster::builder(tasks).secret(whimbrel_client::Secret::new("example")).start().await?;
    /// # let client = cluster.client().await?;
    /// let greet = Command::new(["echo", "hello {}"]);
    /// assert_eq!(client.command(&greet.clone().capture(), "$HOME").await?, b"hello $HOME\n");
    ///
    /// let job = client.job("greetings").commands(&greet, ["Ada", "Grace"]).await?;
    /// job.wait().await?;
    /// assert_eq!(client.logs(&job.futures::<Vec<u8>>()[1]).await?[0].text(), "hello Grace\n");
    /// # Ok(()) }
    /// ```
    pub fn command(&self, command: &Command, item: impl AsRef<OsStr>) -> TaskFuture<Vec<u8>> {
        self.options().command(command, item)
    }
}
