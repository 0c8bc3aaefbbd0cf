//! The code that `--source` ships: a folder, an archive, or either of them in S3.
//!
//! Whatever it is, the caller makes a folder of it and packs that as one tar, so a bad source is named
//! before any slot is taken and the hosts need no credentials.

mod archive;
mod s3;

use std::{
    fs::{self, File},
    io,
    path::{Component, Path},
};

use tempfile::TempDir;

use crate::Error;

/// Each rank's worker holds the packed source in memory.
const MAX_BYTES: u64 = 512 << 20;

/// Packs the folder, archive or `s3://` URL for [`crate::run_rank`].
pub async fn pack(source: &str) -> Result<Vec<u8>, Error> {
    let packed = async {
        let scratch = scratch()?;
        match source.split_once("://") {
            Some(("s3", location)) => s3::fetch(location, scratch.path()).await?,
            Some((scheme, _)) => return Err(io::Error::other(format!("{scheme}:// is not supported"))),
            None if Path::new(source).is_dir() => return pack_folder(Path::new(source)),
            None => archive::extract(File::open(source)?, scratch.path())?,
        }
        pack_folder(scratch.path())
    };
    packed.await.map_err(|error| {
        let hint = match error.kind() {
            io::ErrorKind::FileTooLarge => "ship only code, and leave data where the ranks can read it",
            io::ErrorKind::InvalidFilename => "a source may hold only what lies inside its own folder",
            _ if source.starts_with("s3://") => s3::HINT,
            _ => "give a folder, a .tar, .tar.gz, .tgz or .zip file, or an s3:// URL",
        };
        Error::refused(format!("--source {source}: {error}"), hint)
    })
}

/// A new folder with what [`pack`] packed.
pub(crate) fn unpack(packed: &[u8]) -> Result<TempDir, Error> {
    let unpacked = scratch().and_then(|folder| archive::extract_tar(packed, folder.path()).map(|()| folder));
    unpacked.map_err(|error| {
        let cause = format!("cannot unpack the source in {}: {error}", std::env::temp_dir().display());
        Error::refused(cause, "start the worker with a TMPDIR that has room")
    })
}

fn scratch() -> io::Result<TempDir> {
    use std::os::unix::fs::PermissionsExt;
    tempfile::Builder::new()
        .prefix("whimbrel-source-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir()
}

fn pack_folder(root: &Path) -> io::Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    tar.follow_symlinks(false);
    tar.sparse(false);
    let mut folders = vec![std::path::PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder)).map_err(|error| about(&folder, error))? {
            let entry = entry?;
            let (name, metadata) = (folder.join(entry.file_name()), entry.metadata()?);
            if metadata.is_dir() {
                folders.push(name.clone());
            } else if metadata.is_symlink() {
                check_link(&name, &fs::read_link(entry.path())?)?;
            } else if !metadata.is_file() {
                // A socket or a pipe would mean nothing on another host.
                continue;
            }
            check_size(tar.get_ref().len() as u64 + metadata.len())?;
            tar.append_path_with_name(entry.path(), &name).map_err(|error| about(&name, error))?;
        }
    }
    tar.into_inner()
}

/// A link that climbs out of the folder would lead somewhere else on each host.
fn check_link(name: &Path, target: &Path) -> io::Result<()> {
    let mut steps = name.parent().into_iter().flat_map(Path::components).chain(target.components());
    let depth = steps.try_fold(0usize, |depth, step| match step {
        Component::ParentDir => depth.checked_sub(1),
        Component::Normal(_) => Some(depth + 1),
        _ => Some(depth),
    });
    if depth.is_none() && target.is_relative() { Err(outside(name)) } else { Ok(()) }
}

/// The name, if it can only mean something inside the folder.
fn inside(name: &Path) -> io::Result<&Path> {
    let plain = name.components().all(|step| matches!(step, Component::Normal(_) | Component::CurDir));
    if plain { Ok(name) } else { Err(outside(name)) }
}

fn outside(name: &Path) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidFilename, format!("{} leads outside its folder", name.display()))
}

fn check_size(bytes: u64) -> io::Result<()> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it holds more than {} MiB", MAX_BYTES >> 20)))
}

fn about(name: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", name.display()))
}
