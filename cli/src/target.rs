//! The flags by which a subcommand finds its cluster.

use std::{env, path::PathBuf, time::Duration};

use whimbrel_client::{Client, Settings};
use whimbrel_protocol::{Address, SchedulerFile, TlsFlags};

use crate::error::Error;

/// A person is waiting, and the scheduler is meant to be there already.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Target {
    /// The scheduler's address, such as tcp://127.0.0.1:8786 [default: $WHIMBREL_SCHEDULER]
    #[arg(long, value_name = "ADDRESS")]
    scheduler: Option<String>,
    /// A file that the scheduler wrote, in place of its address
    #[arg(long, value_name = "FILE", conflicts_with = "scheduler")]
    scheduler_file: Option<PathBuf>,
    #[command(flatten)]
    tls: TlsFlags,
}

impl Target {
    /// The scheduler that a flag or `WHIMBREL_SCHEDULER` names, if any does.
    pub(crate) fn address(&self) -> Result<Option<Address>, Error> {
        if let Some(path) = &self.scheduler_file {
            let absent = || {
                let cause = format!("there is no scheduler file {}", path.display());
                Error::hinted(
                    cause,
                    "\"whimbrel scheduler --scheduler-file FILE\" writes it, and removes it at its end",
                )
            };
            return SchedulerFile::read(path)?.ok_or_else(absent).map(Some);
        }
        let inherited = || env::var("WHIMBREL_SCHEDULER").ok().filter(|text| !text.trim().is_empty());
        Ok(self
            .scheduler
            .clone()
            .or_else(inherited)
            .map(|text| self.tls.complete(&text).parse())
            .transpose()?)
    }

    pub(crate) async fn connect(&self) -> Result<Client, Error> {
        let unnamed = || {
            let hint = "give --scheduler ADDRESS or --scheduler-file FILE, or set WHIMBREL_SCHEDULER";
            Error::hinted("no scheduler is named", hint)
        };
        let address = self.address()?.ok_or_else(unnamed)?;
        let settings = Settings { connect_timeout: CONNECT_TIMEOUT, ..Settings::default() };
        Ok(Client::connect_with(address, self.tls.secret()?, settings).await?)
    }

    /// Connects, does the work, and says goodbye whether or not that went well.
    pub(crate) async fn with<T>(
        &self,
        work: impl AsyncFnOnce(&Client) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let client = self.connect().await?;
        let outcome = work(&client).await;
        client.close().await;
        outcome
    }
}
