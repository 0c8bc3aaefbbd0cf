//! The Rust tasks that the test worker runs. Some leave traces in files, for a test to wait on.

use std::{
    fs::{self, OpenOptions},
    io::{self, Write},
    path::{Path, PathBuf},
    process, thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use whimbrel_protocol::Task;
use whimbrel_worker::{Registry, current_rank, stop_requested};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bird {
    pub name: String,
    pub wingspan_cm: Option<f64>,
}

pub const INC: Task<(i64,), i64> = Task::new("inc");
pub const ADD: Task<(i64, i64), i64> = Task::new("add");
pub const SUM: Task<(Vec<i64>,), i64> = Task::new("sum");
pub const RENAME: Task<(Bird, String), Bird> = Task::new("rename");
/// The text, that many times.
pub const REPEAT: Task<(String, usize), String> = Task::new("repeat");
pub const LENGTH: Task<(String,), i64> = Task::new("length");
/// The process id of the worker.
pub const PID: Task<(), u32> = Task::new("pid");
pub const FAIL: Task<(String,), i64> = Task::new("fail");
pub const PANIC: Task<(String,), i64> = Task::new("panic");
/// Ends its worker's process.
pub const EXIT: Task<(), i64> = Task::new("exit");
/// Adds a line to the file, and returns the number.
pub const LOGGED: Task<(PathBuf, i64), i64> = Task::new("logged");
/// Adds a line to the file, and fails until it has more lines than the number.
pub const FLAKY: Task<(PathBuf, usize), i64> = Task::new("flaky");
/// Adds a line to the file, and returns the number once the file has a twin that ends in `.open`.
/// If it is asked to stop, it leaves a twin that ends in `.stopped`.
pub const GATED: Task<(PathBuf, i64), i64> = Task::new("gated");
/// A rank's place and argument in words, and its worker's address.
pub const PLACE: Task<(i64,), (String, String)> = Task::new("place");
/// The rank of that number fails, and the others run until they are asked to stop.
pub const DESERT: Task<(u32,), i64> = Task::new("desert");

pub fn registry() -> Registry {
    Registry::new()
        .register(INC, |(x,)| Ok(x + 1))
        .register(ADD, |(a, b)| Ok(a + b))
        .register(SUM, |(all,)| Ok(all.iter().sum()))
        .register(RENAME, |(bird, name)| Ok(Bird { name, ..bird }))
        .register(REPEAT, |(text, times)| Ok(text.repeat(times)))
        .register(LENGTH, |(text,)| Ok(text.len() as i64))
        .register(PID, |()| Ok(process::id()))
        .register(FAIL, |(message,)| Err(message.into()))
        .register(PANIC, |(message,)| panic!("{message}"))
        .register(EXIT, |()| process::exit(3))
        .register(LOGGED, |(log, x)| Ok(record(&log).map(|()| x)?))
        .register(FLAKY, |(log, failures)| {
            record(&log)?;
            match fs::read_to_string(log)?.lines().count() {
                runs if runs > failures => Ok(runs as i64),
                runs => Err(format!("run {runs} failed").into()),
            }
        })
        .register(PLACE, |(x,)| {
            let spec = current_rank().ok_or("it is no rank")?;
            Ok((format!("{} of {} has {x}", spec.place.rank, spec.place.size), spec.worker.to_string()))
        })
        .register(DESERT, |(deserter,)| {
            let rank = current_rank().ok_or("it is no rank")?.place.rank;
            while rank != deserter && !stop_requested() {
                thread::sleep(Duration::from_millis(2));
            }
            Err("it deserts".into())
        })
        .register(GATED, |(log, x)| {
            record(&log)?;
            while !log.with_extension("open").exists() {
                if stop_requested() {
                    fs::write(log.with_extension("stopped"), "")?;
                    return Err("stopped".into());
                }
                thread::sleep(Duration::from_millis(2));
            }
            Ok(x)
        })
}

/// Appends this process's id, in one write.
fn record(log: &Path) -> io::Result<()> {
    OpenOptions::new()
        .create(true)
        .append(true)
        .open(log)?
        .write_all(format!("{}\n", process::id()).as_bytes())
}
