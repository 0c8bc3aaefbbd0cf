//! Where the scheduler and the workers of a measurement run.

use std::{
    env,
    process::{Child, Command, Stdio},
    time::Duration,
};

use clap::ValueEnum;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};
use whimbrel_client::{Client, Secret, Settings};
use whimbrel_cluster::LocalCluster;
use whimbrel_protocol::{ClusterId, SchedulerFile};

use crate::{Outcome, workload::registry};

const WORKERS: u32 = 2;
const START_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Layout {
    /// On the client's own runtime
    InProcess,
    /// As separate processes, over TCP on loopback
    Daemons,
    /// The same, with a state directory under TMPDIR
    Journal,
}

pub(crate) enum Running {
    InProcess { client: Client, cluster: Box<LocalCluster> },
    Daemons { client: Client, _daemons: Vec<Daemon>, _folder: TempDir },
}

pub(crate) struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Layout {
    pub(crate) async fn start(self) -> Outcome<Running> {
        let secret = ClusterId::random().to_string();
        if self == Self::InProcess {
            let builder = LocalCluster::builder(registry()).workers(WORKERS as usize).slots(1);
            let cluster = Box::new(builder.secret(Secret::new(&secret)).start().await?);
            return Ok(Running::InProcess { client: cluster.client().await?, cluster });
        }
        timeout(START_PATIENCE, self.start_daemons(&secret)).await.map_err(|_| "the daemons did not start")?
    }

    async fn start_daemons(self, secret: &str) -> Outcome<Running> {
        let (folder, program) = (tempfile::tempdir()?, env::current_exe()?);
        let file = folder.path().join("scheduler.json");
        let command = |args: &[&str]| {
            let mut command = Command::new(&program);
            command.args(args).arg("--scheduler-file").arg(&file);
            command.env("WHIMBREL_SECRET", secret).stdout(Stdio::null()).stderr(Stdio::null());
            command
        };
        let mut scheduler = command(&["scheduler", "--port=0", "--no-dashboard"]);
        if self == Self::Journal {
            scheduler.arg("--state-dir").arg(folder.path().join("state"));
        }
        let mut daemons = vec![Daemon(scheduler.spawn()?)];
        let address = loop {
            match SchedulerFile::read(&file)? {
                Some(address) => break address,
                None => sleep(Duration::from_millis(5)).await,
            }
        };
        for _ in 0..WORKERS {
            daemons.push(Daemon(command(&["worker", "--nthreads=1"]).spawn()?));
        }
        let client = Client::connect_with(address, Secret::new(secret), Settings::default()).await?;
        client.wait_for_workers(WORKERS).await?;
        Ok(Running::Daemons { client, _daemons: daemons, _folder: folder })
    }
}

impl Running {
    pub(crate) fn client(&self) -> &Client {
        let (Self::InProcess { client, .. } | Self::Daemons { client, .. }) = self;
        client
    }

    pub(crate) async fn close(self) {
        self.client().close().await;
        if let Self::InProcess { cluster, .. } = self {
            cluster.close().await;
        }
    }
}
