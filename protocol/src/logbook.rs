//! The logs of the schedulers and workers in this process: shown on standard error if wanted, and
//! remembered so that clients can ask for them.

use std::{
    collections::VecDeque,
    fmt::{self, Write},
    io::IsTerminal,
    sync::OnceLock,
    time::SystemTime,
};

use parking_lot::Mutex;
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{
    EnvFilter, Layer, Registry, filter::Targets, layer::Context, prelude::*, reload::Handle,
};

use crate::{WorkerId, message::LogLine};

const KEPT_LINES: usize = 10_000;
const LINE_BYTES: usize = 2_000;
const SCHEDULER: &str = "whimbrel_scheduler";
const WORKER: &str = "whimbrel_worker";

tokio::task_local! {
    /// The worker that this tokio task logs for. A worker's line with none counts for every worker.
    pub static AUTHOR: WorkerId;
}

static LINES: Mutex<VecDeque<(Option<WorkerId>, LogLine)>> = Mutex::new(VecDeque::new());

/// Starts to remember, unless the program has set up its own logging. With `shown`, a filter such
/// as `info`, the lines that pass it go to standard error from now on.
pub fn open(shown: Option<&str>) {
    static SHOWN: OnceLock<Handle<EnvFilter, Registry>> = OnceLock::new();
    let handle = SHOWN.get_or_init(|| {
        let (filter, handle) = tracing_subscriber::reload::Layer::new(EnvFilter::new("off"));
        let stderr = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
        let stderr = stderr.with_ansi(std::io::stderr().is_terminal()).with_filter(filter);
        let ours = Targets::new().with_targets([(SCHEDULER, Level::INFO), (WORKER, Level::INFO)]);
        let _ = tracing_subscriber::registry().with(stderr).with(Remember.with_filter(ours)).try_init();
        handle
    });
    if let Some(default) = shown {
        let _ = handle.reload(EnvFilter::try_from_env("WHIMBREL_LOG").unwrap_or_else(|_| default.into()));
    }
}

/// The lines of one worker, or with [`WorkerId::SCHEDULER`] those of schedulers, oldest first.
pub fn read(author: WorkerId) -> Vec<LogLine> {
    let is_theirs = |of: Option<WorkerId>| of.map_or(author != WorkerId::SCHEDULER, |of| of == author);
    LINES.lock().iter().filter(|(of, _)| is_theirs(*of)).map(|(_, line)| line.clone()).collect()
}

/// Seconds since the Unix epoch.
pub fn now_s() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

struct Remember;

impl<S: Subscriber> Layer<S> for Remember {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        message.truncate(message.floor_char_boundary(LINE_BYTES));
        let author = match event.metadata().target().starts_with(SCHEDULER) {
            true => Some(WorkerId::SCHEDULER),
            false => AUTHOR.try_get().ok(),
        };
        let level = match *event.metadata().level() {
            Level::WARN => "WARNING".into(),
            level => level.to_string(),
        };
        let mut lines = LINES.lock();
        if lines.len() == KEPT_LINES {
            lines.pop_front();
        }
        lines.push_back((author, LogLine { time_s: now_s(), level, message }));
    }
}
