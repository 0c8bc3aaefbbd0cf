//! `whimbrel autoscale`: sizes a Kubernetes Deployment of workers to the backlog.

use std::{io::IsTerminal, path::PathBuf};

use humantime::Duration;
use whimbrel_cluster::managed::{Deployment, Sizing};

use crate::{error::Error, target::Target};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The Deployment, each of whose pods runs one worker with the pod's name
    deployment: String,
    /// The fewest workers
    #[arg(long, value_name = "N", default_value_t = 0)]
    minimum: usize,
    /// The most workers
    #[arg(long, value_name = "N")]
    maximum: usize,
    /// Grow until the work at hand would be done in this time
    #[arg(long, value_name = "TIME", default_value = "30s")]
    target_duration: Duration,
    /// How long a worker must be spare before its pod is deleted
    #[arg(long, value_name = "TIME", default_value = "1m")]
    idle_time: Duration,
    /// The folder with the pod's token, namespace and ca.crt
    #[arg(long, value_name = "DIR", default_value = "/var/run/secrets/kubernetes.io/serviceaccount")]
    service_account: PathBuf,
    #[command(flatten)]
    target: Target,
}

impl Args {
    pub(crate) async fn run(self) -> Result<(), Error> {
        if self.minimum > self.maximum {
            return Err(Error::new(format!(
                "--minimum {} is above --maximum {}",
                self.minimum, self.maximum
            )));
        }
        let logs = tracing_subscriber::fmt().with_target(false).with_writer(std::io::stderr);
        let _ = logs.with_ansi(std::io::stderr().is_terminal()).try_init();
        let sizing = Sizing {
            patience: self.idle_time.into(),
            target_duration: self.target_duration.into(),
            ..Sizing::between(self.minimum, self.maximum)
        };
        let deployment = Deployment::new(self.deployment, &self.service_account).map_err(Error::new)?;
        let Err(cause) = deployment.adapt(self.target.connect().await?.raw(), &sizing).await;
        Err(Error::new(cause))
    }
}
