//! Holds the output of commands until each has ended, and prints it on a thread of its own.
//!
//! So a slow reader stops neither the commands nor a local cluster. What does not fit in memory waits
//! in one temporary file, however many commands it is of.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

use tokio::sync::oneshot;
use whimbrel_protocol::Blob;

const MEMORY_BYTES: usize = 32 << 20;

/// Bytes that wait for standard output, or else for standard error.
pub(super) struct Part {
    pub(super) is_error: bool,
    /// A line of Whimbrel's own, which must not go on from one that a command left open.
    is_own: bool,
    place: Place,
}

enum Place {
    Memory(Blob),
    File { file: Arc<File>, offset: u64, size_bytes: usize },
}

pub(super) struct Printer {
    queue: Option<mpsc::Sender<Vec<Part>>>,
    ended: oneshot::Receiver<io::Result<()>>,
    memory_bytes: Arc<AtomicUsize>,
    /// The file, and how far it is filled.
    spool: Option<(Arc<File>, u64)>,
}

impl Printer {
    pub(super) fn start() -> io::Result<Self> {
        let ((queue, queued), (end, ended)) = (mpsc::channel::<Vec<Part>>(), oneshot::channel());
        let memory_bytes = Arc::new(AtomicUsize::new(0));
        let held = memory_bytes.clone();
        let print_all = move || {
            let mut is_in_line = false;
            end.send(queued.into_iter().flatten().try_for_each(|part| part.print(&held, &mut is_in_line)))
        };
        thread::Builder::new().name("whimbrel-print".into()).spawn(print_all)?;
        Ok(Self { queue: Some(queue), ended, memory_bytes, spool: None })
    }

    pub(super) fn hold(&mut self, is_error: bool, bytes: Blob) -> io::Result<Part> {
        if self.memory_bytes.load(Relaxed) + bytes.len() <= MEMORY_BYTES {
            self.memory_bytes.fetch_add(bytes.len(), Relaxed);
            return Ok(Part { is_error, is_own: false, place: Place::Memory(bytes) });
        }
        let place = self.spool(&bytes).map_err(|error| {
            let folder = std::env::temp_dir();
            io::Error::other(format!("cannot keep output in {}: {error}\nhint: set TMPDIR", folder.display()))
        });
        Ok(Part { is_error, is_own: false, place: place? })
    }

    fn spool(&mut self, bytes: &[u8]) -> io::Result<Place> {
        let (file, end) = match &mut self.spool {
            Some(spool) => spool,
            none => none.insert((Arc::new(tempfile::tempfile()?), 0)),
        };
        // Once all in it has been printed, it is filled from the start again.
        let offset = if Arc::strong_count(file) == 1 { 0 } else { *end };
        file.write_all_at(bytes, offset)?;
        *end = offset + bytes.len() as u64;
        Ok(Place::File { file: file.clone(), offset, size_bytes: bytes.len() })
    }

    pub(super) fn print(&self, parts: Vec<Part>) {
        if let Some(queue) = self.queue.as_ref().filter(|_| !parts.is_empty()) {
            // If printing has failed, `ended` says so.
            let _ = queue.send(parts);
        }
    }

    /// Prints a line on standard error, in its turn.
    pub(super) fn say(&mut self, line: String) -> io::Result<()> {
        let part = self.hold(true, (line + "\n").into_bytes().into())?;
        self.print(vec![Part { is_own: true, ..part }]);
        Ok(())
    }

    /// Waits for printing to fail. It is not to be awaited again after that.
    pub(super) async fn ended(&mut self) -> io::Result<()> {
        (&mut self.ended).await.unwrap_or(Ok(()))
    }

    /// Waits until all has been printed.
    pub(super) async fn finish(mut self) -> io::Result<()> {
        self.queue = None;
        self.ended().await
    }
}

impl Part {
    fn print(self, memory_bytes: &AtomicUsize, is_in_line: &mut bool) -> io::Result<()> {
        let bytes = match self.place {
            Place::Memory(bytes) => {
                memory_bytes.fetch_sub(bytes.len(), Relaxed);
                bytes
            }
            Place::File { file, offset, size_bytes } => {
                let mut bytes = vec![0; size_bytes];
                file.read_exact_at(&mut bytes, offset)?;
                bytes.into()
            }
        };
        if self.is_error {
            let was_in_line = std::mem::replace(is_in_line, !bytes.ends_with(b"\n"));
            let start: &[u8] = if was_in_line && self.is_own { b"\n" } else { b"" };
            // The results matter more than a reader of the errors that has gone.
            let _ = io::stderr().write_all(start).and_then(|()| io::stderr().write_all(&bytes));
            return Ok(());
        }
        let written = io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush());
        written.map_err(|error| io::Error::new(error.kind(), format!("cannot write the output: {error}")))
    }
}
