//! Looking into a worker: its tasks' stacks, its profile and its own log.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::Key;

/// The running time that one sample of a profile stands for.
pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);

/// Asked on a worker's own port, and answered whatever its executors are doing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inspection {
    Stacks,
    Profile(ProfileQuery),
    Log,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inspected {
    /// Each running task's frames, outermost first. One that is not Python has none.
    Stacks(Vec<(Key, Vec<Frame>)>),
    Profile(Vec<Sampled>),
    Log(Vec<LogLine>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub function: String,
    pub file: String,
    pub line: u32,
    /// Where the function begins, or 0 if that is unknown.
    pub first_line: u32,
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "File \"{}\", line {}, in {}", self.file, self.line, self.function)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProfileQuery {
    /// Only the tasks of this function name.
    pub function: Option<String>,
    /// In seconds since the Unix epoch.
    pub start_s: Option<f64>,
    pub stop_s: Option<f64>,
}

/// How often one stack was seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampled {
    /// The name of the task's function.
    pub function: String,
    /// Outermost first.
    pub frames: Vec<Frame>,
    pub count: u64,
}

/// A line of a worker's or scheduler's own log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogLine {
    /// In seconds since the Unix epoch.
    pub time_s: f64,
    pub level: String,
    pub message: String,
}
