//! `whimbrel launch`: one command as the ranks of a gang, set up for a training framework.

mod follow;
mod labels;
pub(crate) mod rank;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use whimbrel_client::Client;
use whimbrel_cluster::LocalCluster;
use whimbrel_launch::{Launch, Mode};
use whimbrel_protocol::{
    Blob,
    message::{GPU, MAX_GANG_SIZE},
};

use self::follow::Follower;
use crate::{builtins, error::Error, target::Target};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_GANG_SIZE)))]
    ranks: u32,
    /// How the ranks find one another
    #[arg(long, default_value = "plain")]
    mode: Mode,
    /// A folder, archive or s3:// URL to ship to every host and run in [default: run in this folder]
    #[arg(long)]
    source: Option<String>,
    /// A variable for every process; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// A JSON object, whose entries follow the command as --name value
    #[arg(long, value_name = "FILE")]
    hyperparameters: Option<PathBuf>,
    /// What a parameter server's scheduler and servers run [default: python -c 'import mxnet']
    #[arg(long, value_name = "COMMAND")]
    role_command: Option<String>,
    /// How many slots each rank takes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    cpus: u32,
    /// How many GPUs each rank takes
    #[arg(long, value_name = "N", default_value_t = 0)]
    gpus: u32,
    /// Spread the ranks over as many hosts and workers as there are
    #[arg(long)]
    spread: bool,
    /// How many more times to start all ranks after one has failed
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// How long to wait for the names of all hosts to resolve
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    resolve_timeout: Duration,
    #[command(flatten)]
    target: Target,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

impl Args {
    pub(crate) async fn run(self) -> Result<ExitCode, Error> {
        let (launch, is_named) = (self.request()?, self.target.address()?.is_some());
        let source = match &self.source {
            Some(source) => Some(whimbrel_launch::source::pack(source).await.map_err(Error::new)?.into()),
            None => None,
        };
        if is_named {
            return self.target.with(async |client| self.launch(client, launch, source).await).await;
        }
        let cluster = self.local_cluster().await?;
        let end = async {
            let client = cluster.client().await?;
            self.check_local_gpus(&client).await?;
            self.launch(&client, launch, source).await
        };
        let end = end.await;
        cluster.close().await;
        rank::all_ended().await;
        end
    }

    fn request(&self) -> Result<Launch, Error> {
        let mut command = self.command.clone();
        if let Some(path) = &self.hyperparameters {
            command.extend(whimbrel_launch::read_hyperparameters(path).map_err(Error::new)?);
        }
        Ok(Launch {
            mode: self.mode,
            command,
            environment: self.env.iter().cloned().collect(),
            directory: std::env::current_dir()?,
            role_command: self
                .role_command
                .as_deref()
                .map(|line| self.split_role_command(line))
                .transpose()?,
            cpus: self.cpus,
            resolve_timeout: self.resolve_timeout,
        })
    }

    fn split_role_command(&self, line: &str) -> Result<Vec<String>, Error> {
        if self.mode != Mode::ParameterServer {
            let cause = format!("--mode {} has no use for --role-command", self.mode);
            return Err(Error::hinted(cause, "add --mode parameter-server"));
        }
        shlex::split(line).filter(|words| !words.is_empty()).ok_or_else(|| {
            let cause = format!("--role-command {line:?} is empty, or a quote in it is not closed");
            Error::hinted(cause, "write it as for a shell, such as \"python -c 'import mxnet'\"")
        })
    }

    /// One worker with room for every rank, however many cores there are.
    async fn local_cluster(&self) -> Result<LocalCluster, Error> {
        let builder = LocalCluster::builder(builtins()).slots(self.ranks.saturating_mul(self.cpus));
        builder.start().await.map_err(Error::new)
    }

    /// No other worker will ever join, so a gang that does not fit would wait for good.
    async fn check_local_gpus(&self, client: &Client) -> Result<(), Error> {
        let workers = client.workers().await?;
        let resources = workers.iter().flat_map(|worker| &worker.spec.resources);
        let present: f64 = resources.filter(|(name, _)| name == GPU).map(|(_, amount)| amount).sum();
        let needed = u64::from(self.ranks) * u64::from(self.gpus);
        if needed as f64 <= present {
            return Ok(());
        }
        let cause = format!("the ranks need {needed} GPUs, and this machine has {}", present as u64);
        Err(Error::hinted(cause, "name a cluster that has them with --scheduler"))
    }

    async fn launch(&self, client: &Client, launch: Launch, source: Option<Blob>) -> Result<ExitCode, Error> {
        // A parameter server wants a host for each rank, where the cluster has them.
        let spread = self.spread || self.mode == Mode::ParameterServer;
        let may_wait = self.target.address()?.is_some();
        let mut options = client.options().cpus(self.cpus).retries(self.retries).spread(spread);
        if self.gpus > 0 {
            options = options.resource(GPU, self.gpus.into());
        }
        let follower = Follower::new(client, self.ranks > 1 || self.mode != Mode::Plain)?;
        follower.follow(options.gang(rank::RANK, (launch, source), self.ranks as usize), may_wait).await
    }
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("it has no \"=\"; write NAME=VALUE")?;
    if name.is_empty() || name.contains(char::is_whitespace) {
        return Err("a name cannot be empty or hold a space; write NAME=VALUE");
    }
    Ok((name.into(), value.into()))
}
