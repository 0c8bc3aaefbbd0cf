//! Which certificates a peer may show. Names are not checked, as in Dask: hosts come and go.

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use webpki::{EndEntityCert, KeyUsage};

#[derive(Debug)]
pub(super) struct Verifier {
    /// With none, any certificate will do, and the peer proves the secret over the session instead.
    pub authorities: Option<Authorities>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
pub(super) struct Authorities {
    pub certificates: Vec<CertificateDer<'static>>,
    pub roots: RootCertStore,
}

impl Verifier {
    fn verify(
        &self,
        shown: &CertificateDer<'_>,
        between: &[CertificateDer<'_>],
        now: UnixTime,
        usage: KeyUsage,
    ) -> Result<(), Error> {
        use webpki::Error::*;
        let Some(Authorities { certificates, roots }) = &self.authorities else { return Ok(()) };
        let verified = EndEntityCert::try_from(shown).and_then(|certificate| {
            certificate
                .verify_for_usage(self.algorithms.all, &roots.roots, between, now, usage, None, None)
                .map(drop)
        });
        Err(Error::InvalidCertificate(match verified {
            Ok(()) => return Ok(()),
            // One certificate from `openssl req -x509` for everybody. Its dates were checked first.
            Err(CaUsedAsEndEntity) if certificates.iter().any(|known| known == shown) => return Ok(()),
            Err(CertExpired { .. } | InvalidCertValidity) => CertificateError::Expired,
            Err(CertNotValidYet { .. }) => CertificateError::NotValidYet,
            // Another authority may have the same name.
            Err(
                UnknownIssuer
                | CaUsedAsEndEntity
                | InvalidSignatureForPublicKey
                | UnsupportedSignatureAlgorithmForPublicKeyContext(_),
            ) => CertificateError::UnknownIssuer,
            Err(RequiredEkuNotFoundContext(_)) => CertificateError::InvalidPurpose,
            Err(other) => CertificateError::Other(rustls::OtherError(std::sync::Arc::new(other))),
        }))
    }
}

/// Both traits check in the same way that the peer has its certificate's key.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            shown: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, shown, signed, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            shown: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, shown, signed, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        between: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(shown, between, now, KeyUsage::server_auth()).map(|()| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for Verifier {
    fn offer_client_auth(&self) -> bool {
        self.authorities.is_some()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        between: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(shown, between, now, KeyUsage::client_auth()).map(|()| ClientCertVerified::assertion())
    }

    signatures!();
}
