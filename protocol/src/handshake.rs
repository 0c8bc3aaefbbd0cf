//! The first bytes on every link: both ends compare versions, and prove the secret.
//!
//! Each sends a greeting with a fresh nonce. The dialler then proves the secret over both greetings,
//! and only a dialler that did gets the listener's proof, so a stranger who dials learns nothing to
//! guess the secret from. Every part has a fixed size, and nothing is allocated for a peer.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Error, Secret, secret::random_bytes};

/// Both ends of a link must have the same.
pub const PROTOCOL_VERSION: u16 = 1;

const GREETING_BYTES: usize = 42;
const REFUSAL: [u8; 32] = [0; 32];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Dialler,
    Listener,
}

/// How a greeting begins, by which a port that was dialled with the wrong scheme is known.
#[derive(Clone, Copy)]
pub(crate) struct Magic {
    pub bytes: &'static [u8; 8],
    scheme: &'static str,
}

impl Magic {
    pub(crate) const PLAIN: Self = Self { bytes: b"WHIMBREL", scheme: "tcp://" };
    pub(crate) const TLS: Self = Self { bytes: b"WHIMBTLS", scheme: "tls://" };
    pub(crate) const UCX: Self = Self { bytes: b"WHIMBUCX", scheme: "ucx://" };
}

/// The proofs also cover `binding`, which both ends must know.
pub(crate) async fn shake(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    magic: Magic,
    secret: &Secret,
    binding: &[u8],
    side: Side,
    peer: &str,
) -> Result<(), Error> {
    let ours = [&magic.bytes[..], &PROTOCOL_VERSION.to_le_bytes(), &random_bytes()?].concat();
    say(stream, &ours).await?;

    let mut theirs = [0; GREETING_BYTES];
    stream.read_exact(&mut theirs[..magic.bytes.len()]).await?;
    if !theirs.starts_with(magic.bytes) {
        let other =
            [Magic::PLAIN, Magic::TLS, Magic::UCX].into_iter().find(|other| theirs.starts_with(other.bytes));
        return Err(match other {
            Some(other) => Error::WrongTransport { peer: peer.into(), theirs: other.scheme },
            None => Error::NotWhimbrel(peer.into()),
        });
    }
    stream.read_exact(&mut theirs[magic.bytes.len()..]).await?;
    let version = u16::from_le_bytes([theirs[8], theirs[9]]);
    if version != PROTOCOL_VERSION {
        return Err(Error::WrongVersion { peer: peer.into(), ours: PROTOCOL_VERSION, theirs: version });
    }

    let (dialler, listener) =
        if side == Side::Dialler { (&ours[..], &theirs[..]) } else { (&theirs[..], &ours[..]) };
    let dialler_proof = secret.sign(&[b"dial", dialler, listener, binding]);
    let listener_proof = secret.sign(&[b"hear", dialler, listener, binding]);
    let mut proof = [0; 32];
    let proved = match side {
        Side::Dialler => {
            say(stream, dialler_proof.as_bytes()).await?;
            stream.read_exact(&mut proof).await?;
            listener_proof == proof
        }
        Side::Listener => {
            stream.read_exact(&mut proof).await?;
            let proved = dialler_proof == proof;
            say(stream, if proved { listener_proof.as_bytes() } else { &REFUSAL }).await?;
            proved
        }
    };
    if proved { Ok(()) } else { Err(Error::WrongSecret(peer.into())) }
}

async fn say(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> std::io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}
