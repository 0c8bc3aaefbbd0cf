//! The file `trace` in a state directory: the latest answers and task stream, for `whimbrel report`.
//!
//! It is a line `whimbrel trace <version>`, then gzipped JSON. It is replaced whole and never synced,
//! since nothing but a report depends on it.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use whimbrel_protocol::{KeySpec, TaskId};

use super::{
    Refusal, Watch,
    query::MAX_BARS,
    report::Answers,
    stream::{Drawing, DrawnBar, microseconds},
};
use crate::{
    Error,
    history::{Bar, BarState, History, Window},
    machine::observe::{TaskLabel, WorkerLabel},
};

const HEADING: &str = "whimbrel trace ";
const VERSION: u32 = 1;
/// No scheduler writes more.
const MOST_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Trace {
    pub answers: Answers,
    /// As the API gives it, in the most detail.
    pub stream: Drawing,
}

impl Watch {
    pub(super) async fn trace(&self) -> Result<Trace, Refusal> {
        let window = Window { most_bars: MAX_BARS, ..Window::default().whole() };
        Ok(Trace { answers: self.record(None).await?, stream: self.view().await?.stream(&window) })
    }
}

pub(super) fn write(folder: &Path, trace: &Trace) -> io::Result<()> {
    let draft = folder.join("trace.new");
    let write = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        writeln!(file, "{HEADING}{VERSION}")?;
        let mut packed = BufWriter::new(GzEncoder::new(file, Compression::fast()));
        serde_json::to_writer(&mut packed, trace)?;
        packed.into_inner().map_err(|error| error.into_error())?.finish()?;
        fs::rename(&draft, folder.join("trace"))
    };
    // On a full disk, the journal needs the room more.
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}

pub(super) fn read(folder: &Path) -> Result<Trace, Error> {
    let path = folder.join("trace");
    let unreadable = |reason: String| Error::BadTrace { path: path.clone(), reason };
    let mut file = BufReader::new(File::open(&path).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Error::NoTrace(folder.into()),
        _ => Error::File { path: path.clone(), cause },
    })?);
    let mut line = String::new();
    let _ = file.by_ref().take(64).read_line(&mut line);
    match line.strip_prefix(HEADING).and_then(|rest| rest.trim_end().parse().ok()) {
        Some(VERSION) => {}
        Some(found @ VERSION..) => return Err(Error::NewerJournal { path, found, known: VERSION }),
        _ => return Err(unreadable("it does not begin as a trace does".into())),
    }
    let json = BufReader::new(GzDecoder::new(file).take(MOST_BYTES));
    serde_json::from_reader(json).map_err(|error| unreadable(error.to_string()))
}

/// Lets the stream of an earlier scheduler go on. What it saw running is reported anew, or was lost.
pub(super) fn inherit(history: &mut History, trace: Trace) {
    let mut workers = FxHashMap::default();
    for kept in trace.stream.bars {
        let DrawnBar { worker, lane, start, end, function, state, key, count, failed, busy_seconds } = kept;
        let label =
            |name: &String| Arc::new(WorkerLabel { name: name.clone(), address: String::new(), slots: 0 });
        let worker = workers.entry(worker).or_insert_with_key(label).clone();
        let task = TaskLabel {
            id: TaskId(u64::MAX),
            key: KeySpec::Given(key.unwrap_or_default().as_str().into()),
            function,
        };
        history.inherit(&Bar {
            end_us: microseconds(end),
            busy_us: microseconds(busy_seconds),
            state: if state == BarState::Running { BarState::Stopped } else { state },
            count,
            failed,
            ..Bar::running(task, worker, lane.into(), microseconds(start))
        });
    }
}
