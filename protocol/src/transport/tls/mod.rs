//! `tls://`: TLS 1.3 over TCP, with both ends verified by certificates or by the secret.
//!
//! With no certificates, the handshake's proofs cover a value that is exported from the session. So they
//! are good for that session alone, and nobody can stand between the two ends.

mod certificates;
mod verify;

use std::{
    io,
    net::Shutdown,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use parking_lot::Mutex;
use rustls::{AlertDescription, CertificateError, ConnectionCommon};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

pub use self::certificates::{Certificates, Pem, TlsFlags};
use super::ExtraInfo;
use crate::{
    Error, Secret,
    handshake::{Magic, Side, shake},
};

/// The first byte of a TLS handshake.
const HANDSHAKE_RECORD: u8 = 22;
/// Without a buffer, each record of 16 KiB would cost a system call.
const READ_BYTES: usize = 128 << 10;
const WRITE_BYTES: usize = 256 << 10;

type Session = TlsStream<BufReader<TcpStream>>;

pub(super) async fn open(
    socket: TcpStream,
    secret: &Secret,
    side: Side,
    peer: &str,
) -> Result<(Receiving, Sending, ExtraInfo), Error> {
    let explain = |error| explain(error, secret, peer);
    let (mut session, binding) = encrypt(socket, secret, side, peer).await.map_err(explain)?;
    // A certificate stands in for the secret, which the two ends then need not share.
    let prover = if secret.certificates().is_some() { &Secret::new("") } else { secret };
    shake(&mut session, Magic::TLS, prover, &binding, side, peer).await.map_err(explain)?;

    let state = session.get_ref().1;
    let shown = state.peer_certificates().and_then(<[_]>::first).filter(|_| secret.certificates().is_some());
    let info = ExtraInfo {
        cipher: state.negotiated_cipher_suite().and_then(|cipher| cipher.suite().as_str()),
        peer_certificate: shown.map(|certificate| certificate.to_vec()),
        ..ExtraInfo::default()
    };
    let session = Arc::new(Mutex::new(session));
    Ok((Receiving(session.clone()), Sending(session), info))
}

/// The session, and a value that only its two ends know.
async fn encrypt(
    mut socket: TcpStream,
    secret: &Secret,
    side: Side,
    peer: &str,
) -> Result<(Session, [u8; 32]), Error> {
    fn prepare<T>(connection: &mut ConnectionCommon<T>) -> io::Result<[u8; 32]> {
        connection.set_buffer_limit(Some(WRITE_BYTES));
        connection
            .export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None)
            .map_err(io::Error::other)
    }

    let configs = certificates::configs(secret)?;
    if side == Side::Dialler {
        let name = socket.peer_addr()?.ip().into();
        let socket = BufReader::with_capacity(READ_BYTES, socket);
        let mut session = TlsConnector::from(configs.client).connect(name, socket).await?;
        let binding = prepare(session.get_mut().1)?;
        return Ok((session.into(), binding));
    }
    let mut first = [0];
    if socket.peek(&mut first).await? == 0 {
        return Err(Error::Closed);
    }
    if first != [HANDSHAKE_RECORD] {
        socket.write_all(Magic::TLS.bytes).await?;
        linger(socket).await;
        return Err(Error::WrongTransport { peer: peer.into(), theirs: "not tls://" });
    }
    let socket = BufReader::with_capacity(READ_BYTES, socket);
    match TlsAcceptor::from(configs.server).accept(socket).into_fallible().await {
        Ok(mut session) => {
            let binding = prepare(session.get_mut().1)?;
            Ok((session.into(), binding))
        }
        Err((error, socket)) => {
            linger(socket.into_inner()).await;
            Err(error.into())
        }
    }
}

/// Closing a socket that has unread bytes resets it, and the peer might never read why it was refused.
async fn linger(mut socket: TcpStream) {
    let _ = socket.shutdown().await;
    let _ = tokio::io::copy(&mut socket.take(READ_BYTES as u64), &mut tokio::io::sink()).await;
}

/// Puts what TLS refused into words. Dialling again would not help with any of it.
fn explain(error: Error, secret: &Secret, peer: &str) -> Error {
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage, NoCertificatesPresented};
    let Error::Io(cause) = &error else { return error };
    let Some(refusal) = cause.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()) else {
        return error;
    };
    let reason = match refusal {
        InvalidMessage(_) => return Error::WrongTransport { peer: peer.into(), theirs: "not tls://" },
        InvalidCertificate(CertificateError::Expired) => "its certificate has expired",
        InvalidCertificate(CertificateError::NotValidYet) => "its certificate is not valid yet",
        InvalidCertificate(CertificateError::UnknownIssuer) => "its certificate is from an unknown authority",
        InvalidCertificate(CertificateError::InvalidPurpose) => "its certificate is for another purpose",
        NoCertificatesPresented => "it showed no certificate",
        AlertReceived(AlertDescription::CertificateExpired) => {
            "it refused our certificate, which has expired or is not valid yet"
        }
        AlertReceived(AlertDescription::UnknownCA) if secret.certificates().is_none() => {
            "it wants a certificate, and none was given"
        }
        AlertReceived(AlertDescription::UnknownCA) => {
            "it refused our certificate, whose authority it does not know"
        }
        AlertReceived(AlertDescription::UnsupportedCertificate) => {
            "it refused our certificate, which is for another purpose"
        }
        AlertReceived(AlertDescription::CertificateRequired) => "it wants a certificate, and none was given",
        other => &other.to_string(),
    };
    Error::Tls { peer: peer.into(), reason: reason.into() }
}

pub(super) struct Receiving(Arc<Mutex<Session>>);

impl AsyncRead for Receiving {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(cx, buf)
    }
}

pub(super) struct Sending(Arc<Mutex<Session>>);

impl AsyncWrite for Sending {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // One call would go on for as long as the socket has room, and keep the reader out.
        Pin::new(&mut *self.0.lock()).poll_write(cx, &bytes[..bytes.len().min(WRITE_BYTES)])
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_shutdown(cx)
    }
}

impl Drop for Sending {
    /// The peer sees the end, as on every transport. Frames have lengths, so none can be cut short unseen.
    fn drop(&mut self) {
        let _ = SockRef::from(self.0.lock().get_ref().0.get_ref()).shutdown(Shutdown::Write);
    }
}
