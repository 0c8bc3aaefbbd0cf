//! Running groups of workers as Slurm jobs, through `sbatch`, `squeue` and `scancel`.

use std::{
    collections::HashSet,
    io::{Seek, Write},
    path::PathBuf,
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use tokio::{process::Command, sync::Mutex, time::sleep};
use tokio_util::sync::CancellationToken;
use whimbrel_protocol::Secret;

use super::Provider;

/// Slurm's controller is shared, and asked no more often than this, however many jobs there are.
const POLL: Duration = Duration::from_secs(5);
const LINES_SHOWN: usize = 10;

pub struct Slurm {
    /// The job script, whose last line is a `whimbrel worker` command that lacks `--name`.
    script: String,
    slots: u64,
    /// Where a job's standard error goes, with `%J` for its id.
    log: PathBuf,
    /// When the user's jobs were asked for, and the answer if there was one.
    listing: Mutex<Option<(Instant, Option<HashSet<String>>)>>,
}

/// The command's output, or what it said when it failed.
async fn ask(command: &mut Command) -> Result<String, String> {
    let program = command.as_std().get_program().display().to_string();
    // Ctrl-C must not end it between a submission and its answer.
    let output =
        command.process_group(0).output().await.map_err(|error| format!("cannot run {program}: {error}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    match output.status.success() {
        true => Ok(text(&output.stdout)),
        false => Err(format!("{program} ended with {}\n  {}", output.status, text(&output.stderr))),
    }
}

impl Slurm {
    pub fn new(script: String, slots: u64, log: PathBuf) -> Self {
        Self { script, slots, log, listing: Mutex::default() }
    }

    /// Gives the job's id. The secret goes in the job's environment, which Slurm shows to nobody else.
    async fn submit(&self, name: &str) -> Result<String, String> {
        let secret = Secret::load_text().map_err(|error| error.to_string())?;
        let name = shlex::try_quote(name).map_err(|error| error.to_string())?;
        let script = tempfile::tempfile().and_then(|mut file| {
            writeln!(file, "{} --name={name}", self.script.trim_end())?;
            file.rewind().map(|()| file)
        });
        let script = script.map_err(|error| format!("cannot write the job script: {error}"))?;
        let answer =
            ask(Command::new("sbatch").arg("--parsable").env("WHIMBREL_SECRET", secret).stdin(script))
                .await?;
        // A site's filter may print before it, and a cluster's name may follow.
        let job = answer.lines().last().and_then(|line| line.split(';').next());
        job.filter(|job| job.parse::<u64>().is_ok())
            .map(Into::into)
            .ok_or(format!("sbatch gave no job id: {answer}"))
    }

    /// Whether a listing that was made after `since` lacks the job. While `squeue` fails, none does.
    async fn has_ended(&self, job: &str, since: Instant) -> bool {
        let mut listing = self.listing.lock().await;
        if listing.as_ref().is_none_or(|(at, _)| at.elapsed() >= POLL) {
            let mut squeue = Command::new("squeue");
            squeue
                .args(["--me", "--all", "--noheader", "--format=%A"])
                .stdin(Stdio::null())
                .kill_on_drop(true);
            // These would hide jobs.
            for (name, _) in
                std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_"))
            {
                squeue.env_remove(name);
            }
            let at = Instant::now();
            let jobs = ask(&mut squeue).await.ok();
            *listing = Some((at, jobs.map(|jobs| jobs.split_whitespace().map(Into::into).collect())));
        }
        matches!(&*listing, Some((at, Some(jobs))) if *at > since && !jobs.contains(job))
    }

    async fn describe_end(&self, job: &str) -> String {
        let path = self.log.to_string_lossy().replace("%J", job);
        let Ok(log) = tokio::fs::read(&path).await else { return format!("Slurm job {job} ended") };
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        let last = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n  ");
        format!("Slurm job {job} ended, and {path} ends with\n  {last}")
    }
}

impl Provider for Slurm {
    fn slots(&self) -> u64 {
        self.slots
    }

    fn run(
        self: Arc<Self>,
        name: String,
        stop: CancellationToken,
    ) -> BoxFuture<'static, Result<String, String>> {
        Box::pin(async move {
            let job = self.submit(&name).await?;
            let submitted = Instant::now();
            let watching = async {
                while !self.has_ended(&job, submitted).await {
                    sleep(POLL / 2).await;
                }
            };
            if stop.run_until_cancelled(watching).await.is_some() {
                return Ok(self.describe_end(&job).await);
            }
            // With `--quiet`, a job that has ended already is no error.
            let cancelled = ask(Command::new("scancel").args(["--quiet", &job]).stdin(Stdio::null())).await;
            cancelled.map_err(|how| format!("Slurm job {job} may still be running: {how}"))
        })
    }
}
