//! The share of a machine, and of time, that a batch system has given to this process.

use std::{
    process::Command,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

/// Handing results over may take a tenth of a lifetime, within these bounds.
const MARGIN: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(300)];

/// A number that Slurm has set for this job.
fn slurm(name: &str) -> Option<u64> {
    std::env::var_os("SLURM_JOB_ID")?;
    std::env::var(format!("SLURM_{name}")).ok()?.parse().ok().filter(|number| *number > 0)
}

/// Slurm binds a job to its CPUs and memory only where it is set up to, so its word counts too.
pub(crate) fn cpus() -> Option<u64> {
    slurm("CPUS_PER_TASK").or_else(|| slurm("CPUS_ON_NODE"))
}

pub(crate) fn memory_bytes() -> Option<u64> {
    let mebibytes = slurm("MEM_PER_NODE").or_else(|| slurm("MEM_PER_CPU")?.checked_mul(cpus()?));
    mebibytes?.checked_mul(1 << 20)
}

/// How long a worker may work, if it is to have handed over its results when the allocation ends.
pub(crate) fn working_time() -> Option<Duration> {
    let job = slurm("JOB_ID")?;
    let left = match slurm("JOB_END_TIME") {
        Some(end) => {
            (UNIX_EPOCH + Duration::from_secs(end)).duration_since(SystemTime::now()).unwrap_or_default()
        }
        // Slurm has set that variable since 23.02.
        None => ask_slurm(job)?,
    };
    Some(left.saturating_sub((left / 10).clamp(MARGIN[0], MARGIN[1])))
}

fn ask_slurm(job: u64) -> Option<Duration> {
    let asked = Command::new("squeue").args(["--noheader", "--format=%L", &format!("--jobs={job}")]).output();
    match asked {
        Ok(answer) if answer.status.success() => parse_time_left(&String::from_utf8_lossy(&answer.stdout)),
        _ => {
            tracing::warn!("squeue did not say when job {job} ends; give --lifetime to leave before it does");
            None
        }
    }
}

/// `[DAYS-][HOURS:]MINUTES:SECONDS`. Words, such as `UNLIMITED`, give `None`.
fn parse_time_left(text: &str) -> Option<Duration> {
    let parts = text.split_whitespace().next()?.rsplit([':', '-']).zip([1, 60, 3600, 86400]);
    let seconds = parts.map(|(part, unit)| Some(part.parse::<u64>().ok()? * unit));
    seconds.sum::<Option<u64>>().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_reads_as_squeue_prints_it() {
        let seconds = |text| parse_time_left(text).map(|left| left.as_secs());
        assert_eq!(seconds("0:59\n"), Some(59));
        assert_eq!(seconds("1:02:03\n"), Some(3723));
        assert_eq!(seconds("2-00:00:01\n"), Some(172_801));
        assert_eq!((seconds("UNLIMITED\n"), seconds("")), (None, None));
    }
}
