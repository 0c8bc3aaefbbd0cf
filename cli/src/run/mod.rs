//! `whimbrel run`: a command for each of many items, as a job.

mod follow;
mod items;
mod printer;

use std::{
    ffi::OsString,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use bytesize::ByteSize;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use whimbrel_client::{
    Client, Command, FailureKind, Job, Secret,
    raw::{Completions, Hold},
};
use whimbrel_cluster::LocalCluster;
use whimbrel_protocol::{Address, ClientId};
use whimbrel_worker::{Registry, available_memory_bytes, available_slots};

use self::{
    follow::{Follower, Tally},
    items::Array,
};
use crate::{error::Error, target::Target};

/// A command has 2 s after SIGTERM.
const STOPPING_PATIENCE: Duration = Duration::from_secs(3);
/// A person is told after this long why nothing has started.
const EXPLAIN_AFTER: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Run it for each of these numbers, such as 1-1000, 0-90:10 or 3,5,8-12
    #[arg(long, value_name = "RANGE", value_parser = Array::parse)]
    array: Option<Array>,
    /// Run it for each line of this file, or with - of standard input
    #[arg(long, value_name = "FILE", conflicts_with = "array")]
    each_line: Option<PathBuf>,
    /// How many of a worker's slots each command takes
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=65_536))]
    cpus: u32,
    /// How much of a worker's memory each command books, such as 2GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<ByteSize>,
    /// How many more times to run a command that fails
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// Cancel the rest once more than this many have failed
    #[arg(long, value_name = "N")]
    max_fails: Option<u64>,
    /// End a command that runs for longer, such as 10s or 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    time_limit: Option<Duration>,
    /// The job's name. Run again under it, only the items that have not succeeded run
    #[arg(long, value_name = "JOB")]
    name: Option<String>,
    /// Print the job's name and return, leaving it to the cluster
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    target: Target,
    /// The program and its arguments, in which each {} stands for the item
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn parse_size(text: &str) -> Result<ByteSize, &'static str> {
    text.trim().parse().map_err(|_| "give a size, such as 500MB or 2GiB")
}

fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let time = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.filter(|time| !time.is_zero()).ok_or("give seconds above 0, or a time such as 90s or 5m")
}

impl Args {
    pub(crate) async fn run(self) -> Result<ExitCode, Error> {
        let is_local = self.target.address()?.is_none();
        if is_local && self.detach {
            let hint = "give --scheduler ADDRESS or --scheduler-file FILE, or set WHIMBREL_SCHEDULER";
            return Err(Error::hinted("--detach needs a cluster that outlives this command", hint));
        }
        let items = self.items()?;
        if !is_local {
            return self.target.with(async |client| self.run_on(client, items.as_deref(), false).await).await;
        }
        let cluster = self.start_cluster().await?;
        let client = cluster.client().await?;
        let outcome = self.run_on(&client, items.as_deref(), true).await;
        let _ = timeout(STOPPING_PATIENCE, until_idle(&client)).await;
        cluster.close().await;
        outcome
    }

    /// `None` for a command that is run once, as it is.
    fn items(&self) -> Result<Option<Vec<OsString>>, Error> {
        match (&self.array, &self.each_line) {
            (Some(array), _) => Ok(Some(array.items())),
            (_, Some(path)) => items::lines(path).map(Some),
            _ if self.command.iter().any(|word| word.to_string_lossy().contains("{}")) => Err(Error::hinted(
                "the command has a {}, and there are no items for it",
                "give --array or --each-line",
            )),
            _ => Ok(None),
        }
    }

    /// One that nobody else can reach, with room for the command.
    async fn start_cluster(&self) -> Result<LocalCluster, Error> {
        let most = ByteSize(available_memory_bytes());
        if let Some(memory) = self.memory.filter(|memory| *memory > most) {
            return Err(Error::new(format!("--memory is {memory}, and this machine has {most}")));
        }
        let builder =
            LocalCluster::builder(Registry::new()).secret(Secret::new(&ClientId::random().to_string()));
        let builder = builder.scheduler(|config| config.address = Address::fresh_inproc());
        builder.slots(available_slots().max(self.cpus)).start().await.map_err(Error::new)
    }

    async fn start(&self, client: &Client, items: Option<&[OsString]>) -> Result<Job, Error> {
        let command = Command::new(&self.command);
        let mut options = client.options().cpus(self.cpus).retries(self.retries);
        options = options.memory(self.memory.unwrap_or_default().as_u64());
        if let Some(limit) = self.time_limit {
            options = options.time_limit(limit);
        }
        let unique = || format!("run-{:.8}", ClientId::random().to_string());
        let job = options.job(self.name.clone().unwrap_or_else(unique)).max_fails(self.max_fails);
        Ok(job.commands(&command, items.unwrap_or(&[OsString::new()])).await?)
    }

    async fn run_on(
        &self,
        client: &Client,
        items: Option<&[OsString]>,
        is_local: bool,
    ) -> Result<ExitCode, Error> {
        if self.detach {
            writeln!(io::stdout(), "{}", self.start(client, items).await?.name())?;
            return Ok(ExitCode::SUCCESS);
        }
        let count = items.map_or(1, <[_]>::len);
        let is_first_run = match &self.name {
            Some(name) => Job::find(client.raw().clone(), name.clone()).await?.is_none(),
            None => true,
        };
        let mut follower =
            Follower::new(client.output(), count, count == 1 && self.retries == 0, is_first_run)?;
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut signalled = async || {
            tokio::select! { _ = interrupt.recv() => 130, _ = terminate.recv() => 143 }
        };
        let job = self.start(client, items).await?;
        let rows = job.holds();
        let stopped = tokio::select! {
            followed = follow(client, &job, &rows, items, &mut follower) => followed.map(|()| None),
            code = signalled() => Ok(Some(code)),
        };
        if !matches!(stopped, Ok(None)) {
            let _ = timeout(STOPPING_PATIENCE, job.cancel()).await;
        }
        let is_wanted = self.name.is_some() || (follower.tally.failed > 0 && matches!(stopped, Ok(None)));
        if !is_wanted && !is_local {
            let _ = timeout(STOPPING_PATIENCE, job.forget()).await;
        }
        let stopped = match stopped {
            Err(Error::Unread) if follower.tally.failed > 0 => return Ok(ExitCode::FAILURE),
            stopped => stopped?,
        };
        let tally = tokio::select! {
            tally = follower.finish(&rows) => tally?,
            code = signalled() => return Ok(ExitCode::from(code)),
        };
        match stopped {
            Some(code) => Ok(ExitCode::from(code)),
            None => self.conclude(&tally, (is_wanted && !is_local).then(|| job.name())),
        }
    }

    fn conclude(&self, tally: &Tally, job: Option<&str>) -> Result<ExitCode, Error> {
        let &Tally { ended, failed, cancelled, incomplete, output_was_skipped } = tally;
        let mut cause = match (failed, cancelled) {
            (0, 0) if incomplete > 0 => {
                format!("the output of {incomplete} of {ended} commands is incomplete")
            }
            (0, 0) if output_was_skipped => "some of the output was left out".into(),
            (0, 0) => return Ok(ExitCode::SUCCESS),
            (1, 0) if ended == 1 => return Ok(ExitCode::FAILURE),
            (0, _) => format!("{cancelled} of {ended} commands were cancelled"),
            (_, 0) => format!("{failed} of {ended} commands failed"),
            _ => format!("{failed} of {ended} commands failed, and {cancelled} were cancelled"),
        };
        if let Some(job) = job.filter(|_| failed > 0).map(as_typed) {
            cause += &format!(
                "\nhint: \"whimbrel errors {job}\" groups the failures, and \"whimbrel retry {job}\" runs them again"
            );
        }
        Err(Error::new(cause))
    }
}

/// A name as a shell would need it.
fn as_typed(name: &str) -> String {
    match name.chars().all(|letter| letter.is_alphanumeric() || "-_./@".contains(letter)) {
        true => name.into(),
        false => format!("'{}'", name.replace('\'', r"'\''")),
    }
}

async fn follow(
    client: &Client,
    job: &Job,
    rows: &[Hold],
    items: Option<&[OsString]>,
    follower: &mut Follower,
) -> Result<(), Error> {
    let completions = Completions::default();
    (0..).zip(rows).for_each(|(position, row)| completions.add(row, position));
    let mut explaining = std::pin::pin!(explain_wait(client, job));
    while follower.tally.ended < rows.len() {
        let ended = tokio::select! {
            biased;
            ended = completions.next() => ended,
            true = follower.output.arrival() => Vec::new(),
            failed = follower.printer.ended() => return Ok(failed?),
            () = &mut explaining => unreachable!("it never ends"),
        };
        follower.read()?;
        for position in ended.into_iter().map(|position| position as usize) {
            if let Some(lost) = rows[position].failure().filter(|it| it.kind == FailureKind::Disconnected) {
                return Err(Error::new(lost));
            }
            follower.end(position, &rows[position], items.map(|items| &items[position]))?;
        }
    }
    Ok(())
}

/// Tells a person why nothing runs, if that is so, and then waits for ever.
async fn explain_wait(client: &Client, job: &Job) {
    sleep(EXPLAIN_AFTER).await;
    if io::stderr().is_terminal()
        && let Ok(info) = job.info().await
        && info.pending == info.rows()
        && let Ok(why) = client.raw().why(info.id.key(&info.name, 0)).await
    {
        eprintln!("waiting: {why}");
    }
    std::future::pending().await
}

/// Commands that were told to stop get their time to do so.
async fn until_idle(client: &Client) {
    while client.workers().await.is_ok_and(|workers| workers.iter().any(|worker| worker.attempts > 0)) {
        sleep(Duration::from_millis(5)).await;
    }
}
