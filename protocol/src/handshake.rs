//! The first bytes on every link: both ends compare versions, and prove the secret.
//!
//! Each sends a greeting with a fresh nonce. The dialler then proves the secret over both greetings,
//! and only a dialler that did gets the listener's proof, so a stranger who dials learns nothing to
//! guess the secret from. Every part has a fixed size, and nothing is allocated for a peer.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Error, Secret, secret::random_bytes, transport::Stream};

/// Both ends of a link must have the same.
pub const PROTOCOL_VERSION: u16 = 1;

const MAGIC: &[u8; 8] = b"WHIMBREL";
const GREETING_BYTES: usize = 42;
const PATIENCE: Duration = Duration::from_secs(10);
const REFUSAL: [u8; 32] = [0; 32];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Dialler,
    Listener,
}

pub(crate) async fn shake(stream: &mut Stream, secret: &Secret, side: Side, peer: &str) -> Result<(), Error> {
    let exchange = exchange(stream, secret, side, peer);
    tokio::time::timeout(PATIENCE, exchange).await.unwrap_or(Err(Error::Silent(PATIENCE)))
}

async fn exchange(stream: &mut Stream, secret: &Secret, side: Side, peer: &str) -> Result<(), Error> {
    let ours = [&MAGIC[..], &PROTOCOL_VERSION.to_le_bytes(), &random_bytes()?].concat();
    stream.write.write_all(&ours).await?;

    let mut theirs = [0; GREETING_BYTES];
    stream.read.read_exact(&mut theirs[..MAGIC.len()]).await?;
    if !theirs.starts_with(MAGIC) {
        return Err(Error::NotWhimbrel(peer.into()));
    }
    stream.read.read_exact(&mut theirs[MAGIC.len()..]).await?;
    let version = u16::from_le_bytes([theirs[8], theirs[9]]);
    if version != PROTOCOL_VERSION {
        return Err(Error::WrongVersion { peer: peer.into(), ours: PROTOCOL_VERSION, theirs: version });
    }

    let (dialler, listener) =
        if side == Side::Dialler { (&ours[..], &theirs[..]) } else { (&theirs[..], &ours[..]) };
    let dialler_proof = secret.sign(&[b"dial", dialler, listener]);
    let listener_proof = secret.sign(&[b"hear", dialler, listener]);
    let mut proof = [0; 32];
    let proved = match side {
        Side::Dialler => {
            stream.write.write_all(dialler_proof.as_bytes()).await?;
            stream.read.read_exact(&mut proof).await?;
            listener_proof == proof
        }
        Side::Listener => {
            stream.read.read_exact(&mut proof).await?;
            let proved = dialler_proof == proof;
            stream.write.write_all(if proved { listener_proof.as_bytes() } else { &REFUSAL }).await?;
            proved
        }
    };
    if proved { Ok(()) } else { Err(Error::WrongSecret(peer.into())) }
}
