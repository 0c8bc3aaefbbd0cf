//! The secret that every member of a cluster shares.

use std::{
    fmt, fs,
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::Arc,
};

use crate::{Address, Certificates, Error};

const VARIABLE: &str = "WHIMBREL_SECRET";

/// Whoever has it can run code on the cluster. It is never sent, only proved.
///
/// It may carry certificates, which then take its place on `tls://`.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Secret {
    key: [u8; 32],
    certificates: Option<Arc<Certificates>>,
    requires_encryption: bool,
}

impl Secret {
    /// Space around the text, and a byte-order mark before it, make no difference.
    pub fn new(text: &str) -> Self {
        let key = blake3::derive_key("whimbrel cluster secret 1", bare(text).as_bytes());
        Self { key, certificates: None, requires_encryption: false }
    }

    #[must_use]
    pub fn with_certificates(self, certificates: impl Into<Arc<Certificates>>) -> Self {
        Self { certificates: Some(certificates.into()), ..self }
    }

    /// Makes links on `tcp://` and `ucx://` fail.
    #[must_use]
    pub fn requiring_encryption(self) -> Self {
        Self { requires_encryption: true, ..self }
    }

    /// Fails if encryption is required, and a link there would cross a network without it.
    #[doc(hidden)]
    pub fn allows(&self, address: &Address) -> Result<(), Error> {
        match address {
            Address::Tcp { .. } | Address::Ucx { .. } if self.requires_encryption => {
                Err(Error::Unencrypted(address.clone()))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn certificates(&self) -> Option<&Certificates> {
        self.certificates.as_deref()
    }

    /// The secret in `WHIMBREL_SECRET`, or else in `whimbrel/secret` in the user's config folder,
    /// which is made on first use.
    pub fn load() -> Result<Self, Error> {
        Ok(Self::new(&Self::load_text()?))
    }

    /// The text behind [`Self::load`], to pass on to processes on other hosts.
    #[doc(hidden)]
    pub fn load_text() -> Result<String, Error> {
        let (place, text) = match (std::env::var_os(VARIABLE), dirs::config_dir()) {
            (Some(text), _) => (VARIABLE.into(), Ok(text.to_string_lossy().into_owned())),
            (None, Some(config)) => {
                let folder = config.join("whimbrel");
                (folder.join("secret").display().to_string(), read_or_create(&folder))
            }
            (None, None) => ("the config folder".into(), Err(io::Error::other("there is no home folder"))),
        };
        match text {
            Ok(text) if !bare(&text).is_empty() => Ok(bare(&text).into()),
            Ok(_) => Err(Error::Secret { place, cause: io::Error::other("it is empty") }),
            Err(cause) => Err(Error::Secret { place, cause }),
        }
    }

    /// A keyed hash of `parts`, which compares in constant time.
    pub(crate) fn sign(&self, parts: &[&[u8]]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        for part in parts {
            hasher.update(part);
        }
        hasher.finalize()
    }

    /// A token for `purpose`, as hex digits, that tells nothing of the secret.
    #[doc(hidden)]
    pub fn derive_token(&self, purpose: &str) -> String {
        self.sign(&[b"token ", purpose.as_bytes()]).to_hex()[..32].into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

fn bare(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

fn read_or_create(folder: &Path) -> io::Result<String> {
    let path = folder.join("secret");
    if !path.exists() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        // A temporary file has mode 0600. Of several processes that start at once, the first wins.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "{}", blake3::Hash::from_bytes(random_bytes()?))?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(&path) {
            Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => return Err(lost.error),
            _ => {}
        }
    }
    fs::read_to_string(path)
}

pub(crate) fn random_bytes() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn processes_that_start_together_agree_on_one_private_secret() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("whimbrel");
        let texts: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..8).map(|_| scope.spawn(|| read_or_create(&folder).unwrap())).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert!(texts.iter().all(|text| *text == texts[0] && text.len() == 65));
        assert_eq!(fs::metadata(folder.join("secret")).unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_secret_saved_by_another_editor_is_the_same_secret() {
        assert_eq!(Secret::new("\u{feff}abc \r\n").key, Secret::new("abc").key);
        assert_ne!(Secret::new("abd").key, Secret::new("abc").key);
    }
}
