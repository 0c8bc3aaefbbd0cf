//! A member's certificate and key, and the authorities whose certificates it accepts.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::Resumption,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    version::TLS13,
};
use serde::{Deserialize, Serialize};

use super::verify::{Authorities, Verifier};
use crate::{Error, Secret};

/// PEM text, and what to call it in an error.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pem {
    place: String,
    text: String,
}

impl Pem {
    pub fn new(text: &str) -> Self {
        Self::at("the text given".into(), text)
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let place = path.display().to_string();
        match fs::read(path) {
            Ok(bytes) => Ok(Self::at(place, &String::from_utf8_lossy(&bytes))),
            Err(cause) => Err(Error::BadCertificates(format!("cannot read {place}: {cause}"))),
        }
    }

    /// Byte-order marks and indentation make no difference.
    fn at(place: String, text: &str) -> Self {
        let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
        Self { place, text: lines.flat_map(|line| [line, "\n"]).collect() }
    }

    fn wrong(&self, what: impl fmt::Display) -> Error {
        Error::BadCertificates(format!("{} {what}", self.place))
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        match CertificateDer::pem_slice_iter(self.text.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(all) if all.is_empty() => Err(self.wrong("holds no certificate in PEM form")),
            Ok(all) => Ok(all),
            Err(error) => Err(self.wrong(format_args!("is damaged: {error}"))),
        }
    }

    fn key(&self) -> Result<PrivateKeyDer<'static>, Error> {
        if self.text.contains("ENCRYPTED") {
            return Err(self.wrong("holds a key with a password, which \"openssl pkey\" can take off"));
        }
        PrivateKeyDer::from_pem_slice(self.text.as_bytes())
            .map_err(|_| self.wrong("holds no private key in PEM form"))
    }
}

/// What [`Secret::with_certificates`] takes.
#[derive(Serialize, Deserialize)]
pub struct Certificates {
    authorities: Pem,
    chain: Pem,
    key: Pem,
    #[serde(skip)]
    configs: OnceLock<Configs>,
}

#[derive(Clone)]
pub(super) struct Configs {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl Certificates {
    /// With no `key`, it is beside the certificate in `chain`.
    pub fn new(authorities: Pem, chain: Pem, key: Option<Pem>) -> Result<Self, Error> {
        let key = key.unwrap_or_else(|| chain.clone());
        let certificates = Self { authorities, chain, key, configs: OnceLock::new() };
        certificates.configs()?;
        Ok(certificates)
    }

    /// A new certificate that signs itself, and its key, as PEM text.
    pub fn generate() -> Result<(String, String), Error> {
        let made = rcgen::generate_simple_self_signed(["whimbrel".to_owned()]);
        let made = made.map_err(|error| Error::BadCertificates(format!("cannot make a key: {error}")))?;
        Ok((made.cert.pem(), made.signing_key.serialize_pem()))
    }

    fn configs(&self) -> Result<Configs, Error> {
        cached(&self.configs, || {
            let (certificates, mut roots) = (self.authorities.certificates()?, RootCertStore::empty());
            for certificate in &certificates {
                let added = roots.add(certificate.clone());
                added.map_err(|error| self.authorities.wrong(format_args!("is damaged: {error}")))?;
            }
            let chain = self.chain.certificates()?;
            if let Err(webpki::Error::UnsupportedCertVersion) = webpki::EndEntityCert::try_from(&chain[0]) {
                return Err(self.chain.wrong(
                    "holds a certificate of version 1, and version 3 is needed: \
                     sign it again with an extension, such as basicConstraints=CA:FALSE",
                ));
            }
            build(Some(Authorities { certificates, roots }), chain, self.key.key()?).map_err(|error| {
                match error {
                    rustls::Error::InconsistentKeys(_) => self.key.wrong(format_args!(
                        "holds a key that does not fit the certificate in {}",
                        self.chain.place
                    )),
                    error => self.chain.wrong(format_args!("and its key cannot be used: {error}")),
                }
            })
        })
    }
}

/// With no certificates, a listener shows one that is made for this process and vouches for nothing.
pub(super) fn configs(secret: &Secret) -> Result<Configs, Error> {
    static NAMELESS: OnceLock<Configs> = OnceLock::new();
    match secret.certificates() {
        Some(certificates) => certificates.configs(),
        None => cached(&NAMELESS, || {
            let (chain, key) = Certificates::generate()?;
            build(None, Pem::new(&chain).certificates()?, Pem::new(&key).key()?)
                .map_err(|error| Error::BadCertificates(error.to_string()))
        }),
    }
}

fn cached(cell: &OnceLock<Configs>, make: impl FnOnce() -> Result<Configs, Error>) -> Result<Configs, Error> {
    let configs = cell.get().cloned().map_or_else(make, Ok)?;
    Ok(cell.get_or_init(|| configs).clone())
}

fn build(
    authorities: Option<Authorities>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<Configs, rustls::Error> {
    use ring::cipher_suite::*;
    let fastest_first = [TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256];
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds with no more than a C compiler"
    )]
    let provider =
        Arc::new(CryptoProvider { cipher_suites: fastest_first.into(), ..ring::default_provider() });
    let verifier = Arc::new(Verifier { authorities, algorithms: provider.signature_verification_algorithms });

    let mut server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier.clone())
        .with_single_cert(chain.clone(), key.clone_key())?;
    // A resumed session would skip the check of the certificate's dates.
    server.send_tls13_tickets = 0;

    let shows_certificate = verifier.authorities.is_some();
    let client = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let mut client = if shows_certificate {
        client.with_client_auth_cert(chain, key)?
    } else {
        client.with_no_client_auth()
    };
    (client.resumption, client.enable_sni) = (Resumption::disabled(), false);
    Ok(Configs { client: client.into(), server: server.into() })
}

/// The flags of every command that joins a cluster.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct TlsFlags {
    /// For tls:// with certificates in place of the secret: the authority that signs them
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca_file: Option<PathBuf>,
    /// The certificate to show
    #[arg(long, value_name = "FILE", requires = "tls_ca_file")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key [default: in the certificate's file]
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Stands for Dask's setting of that name
    #[arg(long, hide = true)]
    require_encryption: bool,
}

impl TlsFlags {
    /// [`Secret::load`], with the certificates if the flags name any. Those demand encryption.
    pub fn secret(&self) -> Result<Secret, Error> {
        let mut secret = Secret::load()?;
        if let (Some(authorities), Some(chain)) = (&self.tls_ca_file, &self.tls_cert) {
            let key = self.tls_key.as_deref().map(Pem::read).transpose()?;
            secret =
                secret.with_certificates(Certificates::new(Pem::read(authorities)?, Pem::read(chain)?, key)?);
        }
        Ok(if self.default_scheme() == "tls" { secret.requiring_encryption() } else { secret })
    }

    /// The scheme of an address that names none.
    pub fn default_scheme(&self) -> &'static str {
        if self.tls_cert.is_some() || self.require_encryption { "tls" } else { "tcp" }
    }

    /// The address, with the default scheme if it has none.
    pub fn complete(&self, address: &str) -> String {
        if address.contains("://") {
            address.into()
        } else {
            format!("{}://{}", self.default_scheme(), address.trim())
        }
    }
}
