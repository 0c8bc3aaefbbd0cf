//! Unpacks an archive into an empty folder, and writes nothing outside it.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use flate2::read::MultiGzDecoder;
use zip::{ZipArchive, read::ExtractOptions};

use super::{MAX_BYTES, check_size, inside, outside};

/// What a tar spends on an entry besides its content. Counting it bounds the number of entries too.
pub(super) const HEADER_BYTES: u64 = 512;

const TAR_MAGIC_AT: usize = 257;

pub(super) fn is_archive(name: &str) -> bool {
    [".tar", ".tar.gz", ".tgz", ".zip"].iter().any(|ending| name.to_ascii_lowercase().ends_with(ending))
}

/// Its first bytes tell its format, since a browser may unzip a download and leave it its name.
pub(super) fn extract(file: File, folder: &Path) -> io::Result<()> {
    let mut file = BufReader::new(file);
    match file.fill_buf()? {
        [0x1f, 0x8b, ..] => {
            let mut tar = MultiGzDecoder::new(file).take(2 * MAX_BYTES);
            extract_tar(&mut tar, folder)?;
            // The checksum comes after the tar's end.
            io::copy(&mut tar, &mut io::sink()).map(drop)
        }
        start if start.get(TAR_MAGIC_AT..).is_some_and(|rest| rest.starts_with(b"ustar")) => {
            extract_tar(file, folder)
        }
        [b'P', b'K', ..] => extract_zip(file, folder),
        _ => Err(io::Error::other("it is neither a folder nor an archive of a known kind")),
    }
}

pub(super) fn extract_tar(tar: impl Read, folder: &Path) -> io::Result<()> {
    let mut total_bytes = 0u64;
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        let name = inside(&entry.path()?)?.to_owned();
        total_bytes = total_bytes.saturating_add(entry.size()).saturating_add(HEADER_BYTES);
        check_size(total_bytes)?;
        let is_folder = entry.header().entry_type().is_dir();
        if name.ancestors().skip(usize::from(!is_folder)).any(|parent| leaves(folder, parent)) {
            return Err(outside(&name));
        }
        if is_folder {
            // With the archive's own mode, a folder might refuse the files that follow.
            std::fs::create_dir_all(folder.join(&name))?;
        } else {
            entry.unpack_in(folder)?;
        }
    }
    Ok(())
}

/// Whether that path exists, and links take it out of the folder.
fn leaves(folder: &Path, path: &Path) -> bool {
    let real = folder.canonicalize().and_then(|folder| Ok((folder.join(path).canonicalize()?, folder)));
    real.is_ok_and(|(path, folder)| !path.starts_with(folder))
}

fn extract_zip(file: BufReader<File>, folder: &Path) -> io::Result<()> {
    let mut zip = ZipArchive::new(file)?;
    for name in zip.file_names() {
        inside(Path::new(&*name?))?;
    }
    check_size(zip.decompressed_size().map_or(0, |bytes| bytes.try_into().unwrap_or(u64::MAX)))?;
    Ok(zip.extract_with_options(folder, ExtractOptions::default().with_size_limit(MAX_BYTES))?)
}
