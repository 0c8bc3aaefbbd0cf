//! The command line that `whimbrel worker`, `whimbrel-worker` and users' own workers share.

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use clap::Parser;
use whimbrel_protocol::{Address, TlsFlags};

use crate::{
    Builder, Error, Registry, Worker, allocation, available_slots, parse_memory_limit,
    process::PythonProcess,
    quantities::{parse_duration, parse_resources},
    signals::Signals,
};

/// Start workers, and join them to a scheduler
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The scheduler's address, such as tcp://127.0.0.1:8786 [default: $WHIMBREL_SCHEDULER]
    #[arg(value_name = "ADDRESS")]
    scheduler: Option<String>,
    /// A file that the scheduler writes, in place of its address
    #[arg(long, value_name = "FILE", conflicts_with = "scheduler")]
    scheduler_file: Option<PathBuf>,
    /// How many workers to start: a number, "auto", or -N for all but N-1 of the cores
    #[arg(long, value_name = "N", default_value = "1", allow_negative_numbers = true)]
    nworkers: String,
    /// How many tasks each worker runs at once [default: its share of the cores]
    #[arg(long, value_name = "N")]
    nthreads: Option<u32>,
    /// Memory for each worker: a size such as 4GiB, a fraction, "auto", or 0 for no limit
    #[arg(long, value_name = "SIZE", default_value = "auto")]
    memory_limit: String,
    /// Counted resources that each worker offers, such as "GPU=2 licence=1"
    #[arg(long, value_name = "LIST")]
    resources: Option<String>,
    /// The worker's name; several get -0, -1, ... after it [default: its address]
    #[arg(long)]
    name: Option<String>,
    /// Where results are spilled [default: the folder for temporary files]
    #[arg(long, value_name = "DIR")]
    local_directory: Option<PathBuf>,
    /// How long to wait for an absent scheduler before ending; 0 is for ever
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_duration)]
    death_timeout: Duration,
    /// Hand over results and end after this long [default: shortly before a Slurm job's time limit]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    lifetime: Option<Duration>,
    /// Move each worker's lifetime by a random time of up to this much, either way
    #[arg(long, value_name = "TIME", requires = "lifetime", value_parser = parse_duration)]
    lifetime_stagger: Option<Duration>,
    /// The Python that runs tasks; it needs the whimbrel package
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// The host to listen on [default: the one that reaches the scheduler]
    #[arg(long, conflicts_with = "interface")]
    host: Option<String>,
    /// The network interface to listen on, such as eth0 or ib0
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// The transport to listen on: tcp, tls, ucx or unix [default: the scheduler's]
    #[arg(long, value_name = "NAME")]
    protocol: Option<String>,
    /// The port to listen on, or a range such as 9000:9100 [default: any free one]
    #[arg(long, value_name = "PORT", value_parser = parse_ports)]
    worker_port: Option<RangeInclusive<u16>>,
    /// Where to listen, such as tcp://0.0.0.0:9000
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["host", "interface", "worker_port", "protocol"])]
    listen_address: Option<Address>,
    /// Where others reach the worker, if that is not where it listens
    #[arg(long, value_name = "ADDRESS")]
    contact_address: Option<Address>,
    /// A file to write the process id to
    #[arg(long, value_name = "FILE")]
    pid_file: Option<PathBuf>,
    /// Executors are always restarted, as under Dask's nanny
    #[arg(long, hide = true)]
    nanny: bool,
    /// Workers never have a dashboard of their own
    #[arg(long, hide = true)]
    no_dashboard: bool,
    #[command(flatten)]
    tls: TlsFlags,
    #[command(flatten)]
    unsupported: Unsupported,
}

macro_rules! unsupported {
    (values: $($value:ident)*; switches: $($switch:ident)*;) => {
        #[derive(Clone, Debug, clap::Args)]
        #[group(skip)]
        struct Unsupported {
            $(#[arg(long, hide = true)] $value: Vec<String>,)*
            $(#[arg(long, hide = true)] $switch: bool,)*
        }

        impl Unsupported {
            fn first_given(&self) -> Option<String> {
                let flags = [$((stringify!($value), !self.$value.is_empty()),)* $((stringify!($switch), self.$switch),)*];
                flags.into_iter().find(|(_, given)| *given).map(|(name, _)| name.replace('_', "-"))
            }
        }
    };
}

// The other flags of `dask worker`, which are refused by name.
unsupported! {
    values: scheduler_sni nanny_port dashboard_address
        worker_class preload preload_nanny;
    switches: dashboard no_nanny lifetime_restart;
}

/// The whole of a worker program that offers these functions, with the flags of `whimbrel worker`.
///
/// ```no_run
/// use whimbrel_worker::{Registry, Task};
///
/// const ADD: Task<(i64, i64), i64> = Task::new("add");
///
/// fn main() -> std::process::ExitCode {
///     whimbrel_worker::main(Registry::new().register(ADD, |(a, b)| Ok(a + b)))
/// }
/// ```
pub fn main(registry: Registry) -> ExitCode {
    /// Start workers, and join them to a scheduler
    #[derive(Parser)]
    #[command(version)]
    struct Program {
        #[command(flatten)]
        args: Args,
    }
    Program::parse().args.run(registry, None)
}

impl Args {
    /// Runs the workers on a runtime of their own until they end, with logs and errors on standard
    /// error. `WHIMBREL_LOG` sets what is logged. `default_python` serves where `--python` is not given.
    pub fn run(self, registry: Registry, default_python: Option<PathBuf>) -> ExitCode {
        whimbrel_protocol::logbook::open(Some("info"));

        let Err(error) = self.serve(registry, default_python) else { return ExitCode::SUCCESS };
        eprintln!("error: {error}");
        if let Some(hint) = error.hint() {
            eprintln!("hint: {hint}");
        }
        ExitCode::FAILURE
    }

    fn serve(&self, registry: Registry, default_python: Option<PathBuf>) -> Result<(), Error> {
        let (builders, secret) = (self.builders(registry, default_python)?, self.tls.secret()?);
        let builders: Vec<_> = builders.into_iter().map(|builder| builder.secret(secret.clone())).collect();
        let runtime = match builders.len() {
            1 => &mut tokio::runtime::Builder::new_current_thread(),
            count => &mut threads(count.min(available_slots() as usize)),
        };
        let runtime = runtime.enable_all().build().map_err(whimbrel_protocol::Error::Io)?;
        let end = runtime.block_on(async {
            let signals = Signals::listen()?;
            let _pid_file = self.pid_file.as_deref().map(PidFile::write).transpose()?;
            signals.run(builders).await
        });
        runtime.shutdown_background();
        end
    }

    fn builders(&self, registry: Registry, default_python: Option<PathBuf>) -> Result<Vec<Builder>, Error> {
        if let Some(flag) = self.unsupported.first_given() {
            return Err(Error::Setting(format!("--{flag} is not supported")));
        }
        let (count, slots) = self.shape(available_slots())?;
        if count > 1 && (self.listen_address.is_some() || self.contact_address.is_some()) {
            return wrong("several workers cannot share --listen-address or --contact-address");
        }
        if self.worker_port.as_ref().is_some_and(|ports| *ports != (0..=0) && ports.len() < count as usize) {
            return wrong("--worker-port needs a range with a port for each worker, such as 9000:9100");
        }
        let mut builder = (self.place(self.destination()?)?)
            .slots(slots)
            .gpu_sharers(count)
            .memory_limit(parse_memory_limit(&self.memory_limit, slots)?)
            .death_timeout(Some(self.death_timeout).filter(|timeout| !timeout.is_zero()))
            .registry(registry);
        for (name, amount) in parse_resources(self.resources.as_deref().unwrap_or_default())? {
            builder = builder.resource(name, amount);
        }
        if let Some(path) = &self.local_directory {
            builder = builder.local_directory(path);
        }
        if let Some(python) = self.python.as_ref().filter(|python| !is_program(python)) {
            return Err(Error::Setting(format!("--python {}: there is no such program", python.display())));
        }
        if let Some(python) = self.python.clone().or(default_python) {
            builder = builder.python(PythonProcess::new(python));
        }
        let named = |index| match &self.name {
            Some(name) if count > 1 => builder.clone().name(format!("{name}-{index}")),
            Some(name) => builder.clone().name(name),
            None => builder.clone(),
        };
        let working_time = allocation::working_time();
        let timed = |mut builder: Builder| {
            let time = self.staggered_lifetime().into_iter().chain(working_time).min();
            builder.leaves_at = time.and_then(|time| tokio::time::Instant::now().checked_add(time));
            builder
        };
        Ok((0..count).map(named).map(timed).collect())
    }

    fn staggered_lifetime(&self) -> Option<Duration> {
        let stagger = self.lifetime_stagger.unwrap_or_default().mul_f64(fastrand::f64());
        let shift = if fastrand::bool() { Duration::saturating_add } else { Duration::saturating_sub };
        Some(shift(self.lifetime?, stagger))
    }

    fn destination(&self) -> Result<Builder, Error> {
        let address = self.scheduler.clone().or_else(|| std::env::var("WHIMBREL_SCHEDULER").ok());
        match (&self.scheduler_file, address) {
            (Some(file), _) => Ok(Worker::builder_from_file(file)),
            (None, Some(address)) => Ok(Worker::builder(self.tls.complete(&address))),
            (None, None) => wrong(
                "no scheduler is named; give its address, such as tcp://127.0.0.1:8786, or --scheduler-file",
            ),
        }
    }

    /// How many workers to start, and the slots of each.
    fn shape(&self, cores: u32) -> Result<(u32, u32), Error> {
        let count = match (self.nworkers.as_str(), self.nworkers.parse::<i32>()) {
            ("auto", _) if self.nthreads.is_some_and(|slots| slots > 0) => {
                (cores / self.nthreads.unwrap_or(1)).max(1)
            }
            ("auto", _) if cores <= 4 => cores,
            ("auto", _) => {
                (1..=cores).find(|count| cores.is_multiple_of(*count) && count * count >= cores).unwrap_or(1)
            }
            (_, Ok(count @ 1..)) => count.unsigned_abs(),
            (_, Ok(count @ ..=-1)) => (cores + 1).saturating_add_signed(count),
            _ => 0,
        };
        if count == 0 {
            return Err(Error::Setting(format!(
                "--nworkers {} starts no worker; give a number, or auto",
                self.nworkers
            )));
        }
        Ok((count, self.nthreads.filter(|slots| *slots > 0).unwrap_or((cores / count).max(1))))
    }

    /// Applies the flags that say where to listen.
    fn place(&self, mut builder: Builder) -> Result<Builder, Error> {
        if let Some(address) = &self.listen_address {
            builder = builder.listen_address(address.clone());
        }
        if let Some(address) = &self.contact_address {
            builder = builder.contact_address(address.clone());
        }
        let mut protocol = self.protocol.as_deref().map(|protocol| protocol.trim_end_matches("://"));
        if let Some(given) = &self.host {
            let (scheme, host) = given.split_once("://").map_or((None, &**given), |(a, b)| (Some(a), b));
            if scheme.is_some_and(|scheme| *protocol.get_or_insert(scheme) != scheme) {
                return wrong("--host and --protocol name different protocols");
            }
            builder = builder.host(host);
        }
        if let Some(interface) = &self.interface {
            builder = builder.host(interface_host(interface)?);
        }
        if let Some(ports) = &self.worker_port {
            builder = builder.ports(ports.clone());
        }
        match protocol {
            None => Ok(builder),
            Some(scheme @ ("tcp" | "tls" | "ucx")) => Ok(builder.protocol(scheme)),
            Some("unix") => Ok(builder.listen_address(Address::Unix(PathBuf::new()))),
            Some(other) => Err(Error::Setting(format!(
                "--protocol {other} is not supported; tcp, tls, ucx and unix are"
            ))),
        }
    }
}

fn wrong<T>(message: &str) -> Result<T, Error> {
    Err(Error::Setting(message.into()))
}

fn threads(count: usize) -> tokio::runtime::Builder {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(count);
    runtime
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once(':').unwrap_or((text, text));
    let ports = first.parse().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
    ports.filter(|ports| !ports.is_empty()).ok_or("give a port, or a range such as 9000:9100")
}

fn is_program(path: &Path) -> bool {
    let search_path = std::env::var_os("PATH").filter(|_| path.components().count() == 1).unwrap_or_default();
    path.is_file() || std::env::split_paths(&search_path).any(|folder| folder.join(path).is_file())
}

/// The interface's IPv4 address, or else its first.
#[doc(hidden)]
pub fn interface_host(interface: &str) -> Result<String, Error> {
    let all = if_addrs::get_if_addrs().map_err(whimbrel_protocol::Error::Io)?;
    let own = all.iter().filter(|candidate| candidate.name == interface).map(|own| own.ip());
    own.min_by_key(|ip| ip.is_ipv6()).map(|ip| ip.to_string()).ok_or_else(|| {
        let names: std::collections::BTreeSet<_> = all.iter().map(|other| other.name.as_str()).collect();
        let names = Vec::from_iter(names).join(", ");
        Error::Setting(format!("no interface named {interface} has an address; these do: {names}"))
    })
}

/// Removed when dropped.
struct PidFile<'a>(&'a Path);

impl<'a> PidFile<'a> {
    fn write(path: &'a Path) -> Result<Self, Error> {
        let written = std::fs::write(path, std::process::id().to_string());
        written
            .map(|()| Self(path))
            .map_err(|error| Error::Setting(format!("cannot write {}: {error}", path.display())))
    }
}

impl Drop for PidFile<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(flags: &str) -> Args {
        #[derive(Parser)]
        struct Program {
            #[command(flatten)]
            args: Args,
        }
        Program::parse_from(["worker", "tcp://127.0.0.1:1"].into_iter().chain(flags.split_whitespace())).args
    }

    fn refusal(flags: &str) -> String {
        parse(flags).builders(Registry::new(), None).err().expect("the flags were accepted").to_string()
    }

    #[test]
    fn the_cores_are_shared_out_among_the_workers() {
        let shape = |flags| parse(flags).shape(12).unwrap();
        assert_eq!(shape(""), (1, 12));
        assert_eq!(shape("--nworkers 5"), (5, 2));
        assert_eq!(shape("--nworkers 20"), (20, 1));
        assert_eq!(shape("--nworkers auto"), (4, 3));
        assert_eq!(shape("--nworkers auto --nthreads 2"), (6, 2));
        assert_eq!(shape("--nworkers -2"), (11, 1));
    }

    #[test]
    fn flags_that_cannot_be_honoured_are_refused_by_name() {
        assert_eq!(refusal("--preload setup.py"), "--preload is not supported");
        assert_eq!(refusal("--no-nanny"), "--no-nanny is not supported");
        assert!(refusal("--nworkers 0").contains("--nworkers"));
        assert!(refusal("--nworkers 3 --worker-port 9000:9001").contains("--worker-port"));
        assert!(refusal("--protocol ws").contains("ws"));
        assert!(refusal("--python /nowhere/python").contains("/nowhere/python"));
        assert!(refusal("--interface nothing0").contains("nothing0"));
    }
}
