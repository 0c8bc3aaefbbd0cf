//! Counts the words in a folder on a local cluster, and checks the answer against a serial count.
//!
//!     cargo run --release --example word_count [FOLDER]
//!
//! With no folder, it reads the source of Python's standard library.

use std::{
    cmp::Reverse,
    collections::HashMap,
    error::Error,
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    time::Instant,
};

use whimbrel_client::{Task, progress};
use whimbrel_cluster::LocalCluster;
use whimbrel_worker::Registry;

type Counts = HashMap<String, u64>;

// A file's name need not be text, so it travels as an `OsString`.
const COUNT: Task<(OsString,), Counts> = Task::new("count");
const MERGE: Task<(Vec<Counts>,), Counts> = Task::new("merge");

fn count(file: &Path) -> io::Result<Counts> {
    let bytes = fs::read(file).map_err(|error| unreadable(file, error))?;
    let mut counts = Counts::new();
    for word in bytes.split(|byte| !byte.is_ascii_alphabetic()).filter(|word| !word.is_empty()) {
        *counts.entry(String::from_utf8_lossy(word).to_lowercase()).or_default() += 1;
    }
    Ok(counts)
}

fn merge(mut total: Counts, part: Counts) -> Counts {
    for (word, count) in part {
        *total.entry(word).or_default() += count;
    }
    total
}

async fn run() -> Result<(), Box<dyn Error>> {
    let (folder, files) = match std::env::args_os().nth(1).map(PathBuf::from) {
        Some(folder) => (folder.clone(), files_in(folder, |_| true)?),
        None => python_library()?,
    };
    if files.is_empty() {
        return Err(format!("{} has no files", folder.display()).into());
    }

    let tasks = Registry::new()
        .register(COUNT, |(file,)| Ok(count(file.as_ref())?))
        .register(MERGE, |(parts,)| Ok(parts.into_iter().reduce(merge).unwrap_or_default()));
    let cluster = LocalCluster::start(tasks).await?;
    let client = cluster.client().await?;

    let started = Instant::now();
    let mut level = client.map(COUNT, &files);
    let mut all = level.clone();
    while level.len() > 1 {
        level = client.map(MERGE, level.chunks(8));
        all.extend_from_slice(&level);
    }
    progress(&all).await;
    let counts = level.remove(0).await?;
    let on_cluster = started.elapsed();
    cluster.close().await;

    let started = Instant::now();
    let serial = files
        .iter()
        .try_fold(Counts::new(), |total, file| count(file.as_ref()).map(|part| merge(total, part)))?;
    if counts != serial {
        return Err("the cluster's answer differs from the serial one".into());
    }
    println!("{} words in {} files under {}", counts.values().sum::<u64>(), files.len(), folder.display());
    println!("{on_cluster:.2?} on the cluster, {:.2?} serially, with equal answers", started.elapsed());
    let mut ranked = Vec::from_iter(counts);
    ranked.sort_by(|a, b| (Reverse(a.1), &a.0).cmp(&(Reverse(b.1), &b.0)));
    for (word, count) in ranked.iter().take(10) {
        println!("{count:>10}  {word}");
    }
    Ok(())
}

/// The regular files at any depth. Links are not followed.
fn files_in(folder: PathBuf, wanted: impl Fn(&Path) -> bool) -> io::Result<Vec<OsString>> {
    let (mut folders, mut files) = (vec![folder], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).map_err(|error| unreadable(&folder, error))? {
            let entry = entry?;
            let (kind, path) = (entry.file_type()?, entry.path());
            if kind.is_dir() {
                folders.push(path);
            } else if kind.is_file() && wanted(&path) {
                files.push(path.into());
            }
        }
    }
    Ok(files)
}

fn python_library() -> Result<(PathBuf, Vec<OsString>), Box<dyn Error>> {
    let output = Command::new("python3")
        .args(["-c", "import sysconfig; print(sysconfig.get_path('stdlib'))"])
        .output();
    let output = output
        .map_err(|error| format!("cannot run python3: {error}\nhint: name a folder to read instead"))?;
    let folder = PathBuf::from(String::from_utf8(output.stdout)?.trim_end());
    let installed = folder.join("site-packages");
    let own_source = |path: &Path| path.extension() == Some("py".as_ref()) && !path.starts_with(&installed);
    Ok((folder.clone(), files_in(folder, own_source)?))
}

fn unreadable(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
}

#[tokio::main]
async fn main() -> ExitCode {
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
