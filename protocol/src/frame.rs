//! How one message becomes bytes.
//!
//! A frame is a head, a MessagePack message, and the message's large payloads end to end. The head
//! is the message's length in four bytes and the payloads' in eight, both little-endian.

use std::io::Read;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use crate::{Blob, Error, blob};

pub const HEAD_BYTES: usize = 12;
pub const MAX_MESSAGE_BYTES: u64 = 1 << 30;
/// The most that one frame carries beside its message. Results are streamed, and have no limit.
pub const MAX_PAYLOAD_BYTES: u64 = 4 << 30;

/// Appends a frame's head and message to `out`, and returns the payloads that must follow them.
pub fn encode_parts<T: Serialize + ?Sized>(message: &T, out: &mut Vec<u8>) -> Result<Vec<Blob>, Error> {
    let start = out.len();
    out.resize(start + HEAD_BYTES, 0);
    let (encoded, payloads) = blob::collecting(|| rmp_serde::encode::write(out, message));
    let message_bytes = (out.len() - start - HEAD_BYTES) as u64;
    let payload_bytes: u64 = payloads.iter().map(|payload| payload.len() as u64).sum();
    let checked = encoded
        .map_err(|error| Error::Malformed(error.to_string()))
        .and_then(|()| within_limits(message_bytes, payload_bytes));
    if let Err(error) = checked {
        out.truncate(start);
        return Err(error);
    }
    out[start..start + 4].copy_from_slice(&(message_bytes as u32).to_le_bytes());
    out[start + 4..start + HEAD_BYTES].copy_from_slice(&payload_bytes.to_le_bytes());
    Ok(payloads)
}

/// Appends a whole frame to `out`.
pub fn encode<T: Serialize + ?Sized>(message: &T, out: &mut Vec<u8>) -> Result<(), Error> {
    for payload in encode_parts(message, out)? {
        out.extend_from_slice(&payload);
    }
    Ok(())
}

/// The lengths of a frame's message and payloads.
pub fn decode_head(head: &[u8; HEAD_BYTES]) -> Result<(usize, usize), Error> {
    let [a, b, c, d, payload @ ..] = *head;
    let (message_bytes, payload_bytes) = (u32::from_le_bytes([a, b, c, d]), u64::from_le_bytes(payload));
    within_limits(message_bytes.into(), payload_bytes)?;
    Ok((message_bytes as usize, payload_bytes as usize))
}

pub fn decode<T: DeserializeOwned>(message: &[u8], payload: Bytes) -> Result<T, Error> {
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(message);
    // No message nests deeply, and skipping an unknown field recurses.
    deserializer.set_max_depth(32);
    match blob::supplying(payload, || T::deserialize(&mut deserializer)) {
        (Ok(message), 0) => Ok(message),
        (Ok(_), spare) => Err(Error::Malformed(format!("{spare} bytes of payload belong to nothing"))),
        (Err(error), _) => Err(Error::Malformed(error.to_string())),
    }
}

/// Reads one frame from a blocking source.
pub fn read_blocking<T: DeserializeOwned>(source: &mut impl Read) -> Result<T, Error> {
    let mut head = [0; HEAD_BYTES];
    source.read_exact(&mut head)?;
    let (message_bytes, payload_bytes) = decode_head(&head)?;
    let mut read = |len: usize| {
        let mut bytes = Vec::with_capacity(len.min(16 << 20));
        source.by_ref().take(len as u64).read_to_end(&mut bytes)?;
        if bytes.len() == len { Ok(bytes) } else { Err(Error::Closed) }
    };
    decode(&read(message_bytes)?, read(payload_bytes)?.into())
}

fn within_limits(message_bytes: u64, payload_bytes: u64) -> Result<(), Error> {
    [(message_bytes, MAX_MESSAGE_BYTES), (payload_bytes, MAX_PAYLOAD_BYTES)]
        .into_iter()
        .find(|(size, limit)| size > limit)
        .map_or(Ok(()), |(size_bytes, limit_bytes)| Err(Error::Oversized { size_bytes, limit_bytes }))
}
