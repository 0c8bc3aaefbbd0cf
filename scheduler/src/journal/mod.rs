//! The state directory: one journal file, some room in reserve, and a lock that keeps a second scheduler out.

pub mod format;
mod thread;

use std::{
    fs::{self, File, TryLockError},
    io::{self, BufReader, BufWriter, Write},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

pub(crate) use self::thread::JournalThread;
use crate::{
    Error,
    machine::{Machine, Record},
};

/// How many records of a snapshot share one commit.
const SNAPSHOT_COMMIT_RECORDS: usize = 4096;
const RESERVE_BYTES: usize = 256 << 10;

pub(crate) struct Journal {
    path: PathBuf,
    file: File,
    /// Up to the end of the last commit that is durable.
    size_bytes: u64,
    _lock: File,
}

impl Journal {
    /// Replays the folder's journal into `machine`, or starts one. A damaged one is left as it is.
    pub(crate) fn open(folder: &Path, machine: &mut Machine) -> Result<Self, Error> {
        let at = |path: &Path| {
            let path = path.to_owned();
            move |cause| Error::File { path, cause }
        };
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(at(folder))?;
        let lock = private_file().create(true).open(folder.join("lock")).map_err(at(folder))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::StateInUse(folder.into())),
            Err(TryLockError::Error(cause)) => return Err(at(folder)(cause)),
        }
        let path = folder.join("journal");
        let (file, size_bytes) = match private_file().open(&path) {
            Ok(file) => {
                let length = file.metadata().map_err(at(&path))?.len();
                let replayed =
                    format::read(BufReader::new(&file), length, |records| machine.restore(records));
                let size_bytes = replayed.map_err(|fault| fault.at(&path))?;
                file.set_len(size_bytes).and_then(|()| file.sync_all()).map_err(at(&path))?;
                (file, size_bytes)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                replace(&path, &machine.snapshot()).map_err(at(&path))?
            }
            Err(cause) => return Err(at(&path)(cause)),
        };
        let journal = Self { path, file, size_bytes, _lock: lock };
        journal.reserve_room();
        Ok(journal)
    }

    /// Makes encoded commits durable. After an error the journal is as it was.
    fn append(&mut self, commits: &[u8]) -> io::Result<()> {
        if let Err(error) =
            self.file.write_all_at(commits, self.size_bytes).and_then(|()| self.file.sync_data())
        {
            let _ = self.file.set_len(self.size_bytes);
            return Err(error);
        }
        self.size_bytes += commits.len() as u64;
        if self.file.write_all_at(&format::seal(), self.size_bytes).is_ok() {
            self.size_bytes += format::seal().len() as u64;
        }
        Ok(())
    }

    fn compact(&mut self, snapshot: &[Record]) -> io::Result<()> {
        let replaced = replace(&self.path, snapshot).or_else(|error| {
            fs::remove_file(self.reserve_path()).map_err(|_| error)?;
            replace(&self.path, snapshot)
        });
        // The old journal gives up its room as it is closed.
        let replaced = replaced.map(|new| (self.file, self.size_bytes) = new);
        self.reserve_room();
        replaced
    }

    fn reserve_path(&self) -> PathBuf {
        self.path.with_file_name("reserve")
    }

    /// Sets room aside, without which a journal that has filled its disk could never be rewritten.
    fn reserve_room(&self) {
        let path = self.reserve_path();
        if !fs::metadata(&path).is_ok_and(|file| file.len() == RESERVE_BYTES as u64) {
            let _ = private_file()
                .create(true)
                .open(path)
                .and_then(|mut file| file.write_all(&vec![0; RESERVE_BYTES]));
        }
    }
}

fn private_file() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

/// Puts a journal of just these records at `path`, whole or not at all.
fn replace(path: &Path, records: &[Record]) -> io::Result<(File, u64)> {
    let draft = path.with_extension("new");
    let write = || {
        let file = private_file().create(true).truncate(true).open(&draft)?;
        let (mut out, mut commit) = (BufWriter::new(&file), Vec::new());
        out.write_all(&format::header())?;
        for records in records.chunks(SNAPSHOT_COMMIT_RECORDS) {
            commit.clear();
            format::encode_commit(records, &mut commit);
            out.write_all(&commit)?;
        }
        out.write_all(&format::seal())?;
        out.into_inner()?.sync_all()?;
        let (size_bytes, folder) = (file.metadata()?.len(), File::open(path.parent().unwrap_or(path))?);
        fs::rename(&draft, path)?;
        // From here on this is the journal, whatever else goes wrong.
        if let Err(error) = folder.sync_all() {
            tracing::warn!(%error, "cannot sync the state directory");
        }
        Ok((file, size_bytes))
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}
