//! The flags of `whimbrel scheduler`, and running one as a process.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use tokio::signal::unix::{SignalKind, signal};
use whimbrel_protocol::{Address, TlsFlags};

use crate::{Config, Error, Scheduler};

const DEFAULT_PORT: u16 = 8786;
const DEFAULT_DASHBOARD: &str = "127.0.0.1:8787";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Host, or whole address, to listen at; 0.0.0.0 takes every interface [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// Port to listen at; 0 takes a free one [default: 8786]
    #[arg(long)]
    port: Option<u16>,
    /// Network interface to listen on, such as eth0
    #[arg(long, conflicts_with = "host")]
    interface: Option<String>,
    /// tcp, tls, ucx, or unix with the socket's path as --host [default: tcp, or tls with certificates]
    #[arg(long)]
    protocol: Option<String>,
    /// Where the dashboard listens [default: 127.0.0.1:8787, or a free port if that is taken]
    #[arg(long, value_name = "ADDRESS")]
    dashboard_address: Option<String>,
    /// A path to serve the dashboard under, for a proxy that passes its prefix on
    #[arg(long, value_name = "PATH")]
    dashboard_prefix: Option<String>,
    /// Serve the dashboard [default]
    #[arg(long, overrides_with = "no_dashboard")]
    dashboard: bool,
    /// Serve no dashboard
    #[arg(long)]
    no_dashboard: bool,
    /// File to write the address to, for workers and clients
    #[arg(long, value_name = "FILE")]
    scheduler_file: Option<PathBuf>,
    /// Folder for the journal that lets the scheduler carry on after it was killed
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// File to write the process id to
    #[arg(long, value_name = "FILE")]
    pid_file: Option<PathBuf>,
    /// How often a task may crash its executor and still be tried again [default: 3]
    #[arg(long, value_name = "N")]
    allowed_failures: Option<u32>,
    /// How long a worker may be silent before its work is redone [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    worker_timeout: Option<Duration>,
    /// How long a client may be away before its tasks are released [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    client_timeout: Option<Duration>,
    /// The most memory that one client's tasks may take here [default: half of the host's]
    #[arg(long, value_name = "SIZE")]
    client_memory: Option<bytesize::ByteSize>,
    /// End once there has been no work for this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    idle_timeout: Option<Duration>,
    /// The Python for run_on_scheduler and scheduler plugins; it needs the whimbrel package
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    #[command(flatten)]
    tls: TlsFlags,
    #[command(flatten)]
    dask_only: DaskOnly,
}

/// Flags of `dask scheduler` that are known so that they can be refused by name.
#[derive(clap::Args, Debug)]
struct DaskOnly {
    #[arg(long, hide = true)]
    preload: Vec<String>,
    #[arg(long, hide = true)]
    use_xheaders: Option<String>,
    #[arg(long, hide = true)]
    jupyter: bool,
    #[arg(long, hide = true)]
    show: bool,
    // These two ask for what is so anyway.
    #[arg(long, hide = true)]
    no_jupyter: bool,
    #[arg(long, hide = true)]
    no_show: bool,
}

impl DaskOnly {
    fn given(&self) -> Option<&'static str> {
        let flags = [
            ("--preload", !self.preload.is_empty()),
            ("--use-xheaders", self.use_xheaders.is_some()),
            ("--jupyter", self.jupyter),
            ("--show", self.show),
        ];
        flags.into_iter().find_map(|(flag, given)| given.then_some(flag))
    }
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, String> {
    match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string()),
        Err(_) => humantime::parse_duration(text).map_err(|error| error.to_string()),
    }
}

impl Args {
    /// Names the interpreter that serves where `--python` is not given.
    pub fn default_python(self, python: Option<PathBuf>) -> Self {
        Self { python: self.python.or(python), ..self }
    }

    /// Runs a scheduler until SIGINT, SIGTERM or a client's shutdown, logging to standard error as
    /// `WHIMBREL_LOG` says.
    pub fn run(self) -> ExitCode {
        whimbrel_protocol::logbook::open(Some("info"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let Err(error) = runtime.map_err(Error::from).and_then(|runtime| runtime.block_on(self.serve()))
        else {
            return ExitCode::SUCCESS;
        };
        eprintln!("error: {error}");
        error.hint().into_iter().for_each(|hint| eprintln!("hint: {hint}"));
        ExitCode::FAILURE
    }

    async fn serve(self) -> Result<(), Error> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        whimbrel_protocol::raise_descriptor_limit();
        let config = self.config()?;
        let scheduler = match Scheduler::start(config.clone()).await {
            Err(Error::Dashboard { .. }) if self.dashboard_address.is_none() => {
                Scheduler::start(Config { dashboard_address: Some("0".into()), ..config }).await?
            }
            started => started?,
        };
        if let Some(path) = &self.pid_file {
            std::fs::write(path, std::process::id().to_string())
                .map_err(|cause| Error::File { path: path.clone(), cause })?;
        }
        tracing::info!("scheduler at {}", scheduler.address());
        if let Some(link) = scheduler.dashboard_link() {
            tracing::info!("dashboard at {link}");
        }
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            () = scheduler.closed() => {}
        }
        scheduler.close().await;
        self.pid_file.into_iter().for_each(|path| drop(std::fs::remove_file(path)));
        Ok(())
    }

    fn config(&self) -> Result<Config, Error> {
        if let Some(flag) = self.dask_only.given() {
            return Err(Error::Unsupported(flag.into()));
        }
        let mut config = Config::new(self.address()?, self.tls.secret()?);
        let dashboard_address = self.dashboard_address.as_deref().unwrap_or(DEFAULT_DASHBOARD);
        config.dashboard_address = (!self.no_dashboard).then(|| dashboard_address.into());
        config.dashboard_prefix = self.dashboard_prefix.clone().unwrap_or_default();
        config.state_dir.clone_from(&self.state_dir);
        config.scheduler_file.clone_from(&self.scheduler_file);
        config.allowed_failures = self.allowed_failures.unwrap_or(config.allowed_failures);
        config.worker_timeout = self.worker_timeout.unwrap_or(config.worker_timeout);
        config.client_timeout = self.client_timeout.unwrap_or(config.client_timeout);
        config.client_memory_bytes = self.client_memory.map_or(config.client_memory_bytes, |size| size.0);
        config.idle_timeout = self.idle_timeout;
        config.python.clone_from(&self.python);
        Ok(config)
    }

    fn address(&self) -> Result<Address, Error> {
        let host = match &self.interface {
            Some(name) => {
                let named = if_addrs::get_if_addrs()?.into_iter().filter(|interface| interface.name == *name);
                let ip = named.map(|interface| interface.ip()).min_by_key(|ip| ip.is_ipv6());
                ip.ok_or_else(|| Error::UnknownInterface(name.clone()))?.to_string()
            }
            None => self.host.clone().unwrap_or("127.0.0.1".into()),
        };
        let asked = self.protocol.as_deref().map(|protocol| protocol.trim_end_matches("://"));
        let (scheme, rest) =
            host.split_once("://").unwrap_or((asked.unwrap_or(self.tls.default_scheme()), &host));
        if let Some(asked) = asked.filter(|asked| *asked != scheme) {
            return Err(Error::Unsupported(format!("--protocol {asked} with --host {host}")));
        }
        if scheme == "unix" && self.host.is_none() {
            return Err(Error::Unsupported("--protocol unix with no path as --host".into()));
        }
        let bare = rest.trim_matches(['[', ']']);
        let has_ports = !["unix", "inproc"].contains(&scheme);
        if has_ports && (bare.parse::<std::net::IpAddr>().is_ok() || !rest.contains(':')) {
            let host = if bare.is_empty() { "0.0.0.0" } else { bare };
            return Ok(Address::with_port(scheme, host, self.port.unwrap_or(DEFAULT_PORT))?);
        }
        let address: Address = format!("{scheme}://{rest}").parse()?;
        Ok(address.host().zip(self.port).map_or(address.clone(), |(host, port)| address.at(host, port)))
    }
}
