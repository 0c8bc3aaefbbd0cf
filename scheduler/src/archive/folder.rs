//! Where jobs' files are: `jobs/<id>` in the state directory, or else temporary files with no name.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::PathBuf,
    sync::Arc,
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use whimbrel_protocol::message::JobId;

use super::file::JobFile;

/// So many files with names stay open while they are not in use.
const OPEN_FILES: usize = 16;

pub(super) struct Folder {
    path: Option<PathBuf>,
    /// `None` for a job that was forgotten, whose last orders may still be under way.
    open: Mutex<FxHashMap<JobId, Option<Arc<JobFile>>>>,
}

impl Folder {
    /// Deletes the files of all but these jobs, which a crash may have left.
    pub(super) fn open(path: Option<PathBuf>, jobs: &[JobId]) -> Self {
        let entries = path.iter().flat_map(fs::read_dir).flatten().flatten();
        for entry in entries {
            let id = entry.file_name().to_str().and_then(|name| name.parse().ok()).map(JobId);
            if id.is_some_and(|id| jobs.binary_search(&id).is_err()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Self { path, open: Mutex::default() }
    }

    fn path_of(&self, job: JobId) -> Option<PathBuf> {
        self.path.as_ref().map(|folder| folder.join(job.0.to_string()))
    }

    /// Where the job's results are, for messages.
    pub(super) fn name_of(&self, job: JobId) -> String {
        self.path_of(job).unwrap_or_else(std::env::temp_dir).display().to_string()
    }

    pub(super) fn file(&self, job: JobId) -> io::Result<Arc<JobFile>> {
        let mut open = self.open.lock();
        if let Some(known) = open.get(&job) {
            return known.clone().ok_or_else(|| io::Error::other("the job was forgotten"));
        }
        let file = match self.path.as_ref().zip(self.path_of(job)) {
            Some((folder, path)) => {
                if open.values().flatten().count() >= OPEN_FILES {
                    open.retain(|_, file| file.as_ref().is_none_or(|file| Arc::strong_count(file) > 1));
                }
                fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
                let file = File::options()
                    .read(true)
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .mode(0o600)
                    .open(path)?;
                folder.ancestors().take(2).try_for_each(|folder| File::open(folder.join("."))?.sync_all())?;
                file
            }
            None => tempfile::tempfile()?,
        };
        let file = Arc::new(JobFile::new(file)?);
        open.insert(job, Some(file.clone()));
        Ok(file)
    }

    pub(super) fn delete(&self, job: JobId) {
        self.open.lock().insert(job, None);
        self.path_of(job).into_iter().for_each(|path| drop(fs::remove_file(path)));
    }

    /// Without a state directory nothing outlives the process, so nothing is worth a sync.
    pub(super) fn is_lasting(&self) -> bool {
        self.path.is_some()
    }
}
