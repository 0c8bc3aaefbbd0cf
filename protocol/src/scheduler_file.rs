//! The JSON file through which a scheduler tells others its address. It holds no secret.

use std::{fs, io, path::Path};

use serde::{Deserialize, Serialize};

use crate::{Address, Error};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchedulerFile {
    pub address: String,
    /// With its token, which is why the file has mode 0600.
    #[serde(default)]
    pub dashboard_link: Option<String>,
}

impl SchedulerFile {
    /// The file appears whole or not at all.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        let write = || -> io::Result<()> {
            let path = std::path::absolute(path)?;
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
            serde_json::to_writer_pretty(&mut file, self)?;
            file.persist(&path)?;
            Ok(())
        };
        write().map_err(|cause| Error::SchedulerFile { path: path.into(), cause })
    }

    /// The scheduler's address, or `None` while the file does not exist.
    pub fn read(path: &Path) -> Result<Option<Address>, Error> {
        let parse = |text: String| Ok(serde_json::from_str::<Self>(text.trim_start_matches('\u{feff}'))?);
        match fs::read_to_string(path).and_then(parse) {
            Ok(file) => file.address.parse().map(Some),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::SchedulerFile { path: path.into(), cause }),
        }
    }
}
