//! The journal's bytes.
//!
//! A header of 16 bytes of magic and a 4-byte version is followed by commits. A commit has the length
//! of its body in 8 bytes, the CRC-32 of its body, the CRC-32 of those 12 bytes, and the body: a
//! MessagePack array of records. Numbers are little-endian.
//!
//! Once commits are durable, a seal is written after them: a commit with no body. So a bad commit
//! with no seal after it was never acknowledged, and is dropped as a torn tail. One with a seal after
//! it is damage.

use std::{
    io::{self, Read},
    path::Path,
};

use crate::{Error, machine::Record};

const MAGIC: &[u8; 16] = b"whimbrel journal";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 20;
const HEAD_BYTES: usize = 16;

#[derive(Debug)]
pub enum Fault {
    Damaged { offset: u64, reason: String },
    Newer(u32),
    Io(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Fault {
    pub(super) fn at(self, path: &Path) -> Error {
        let path = path.into();
        match self {
            Self::Damaged { offset, reason } => Error::Damaged { path, offset, reason },
            Self::Newer(found) => Error::NewerJournal { path, found, known: VERSION },
            Self::Io(cause) => Error::File { path, cause },
        }
    }
}

pub fn header() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

fn head_of(body: &[u8]) -> [u8; HEAD_BYTES] {
    let mut head = [0; HEAD_BYTES];
    head[..8].copy_from_slice(&(body.len() as u64).to_le_bytes());
    head[8..12].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    let check = crc32fast::hash(&head[..12]);
    head[12..].copy_from_slice(&check.to_le_bytes());
    head
}

pub fn seal() -> [u8; HEAD_BYTES] {
    head_of(&[])
}

/// Appends one commit to `out`.
pub fn encode_commit(records: &[Record], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + HEAD_BYTES, 0);
    rmp_serde::encode::write(out, records).expect("records are plain data, written to memory");
    let head = head_of(&out[start + HEAD_BYTES..]);
    out[start..start + HEAD_BYTES].copy_from_slice(&head);
}

/// Passes each commit of a journal of `length` bytes to `apply`, and returns where the last ends.
pub fn read(
    mut source: impl Read,
    length: u64,
    mut apply: impl FnMut(Vec<Record>) -> Result<(), &'static str>,
) -> Result<u64, Fault> {
    let damaged = |offset, reason: &str| Fault::Damaged { offset, reason: reason.into() };
    let mut bytes = Vec::new();
    source.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
    match bytes.strip_prefix(MAGIC).and_then(|version| version.try_into().ok()).map(u32::from_le_bytes) {
        Some(VERSION) => {}
        Some(newer) if newer > VERSION => return Err(Fault::Newer(newer)),
        _ => return Err(damaged(0, "it does not begin as a journal does")),
    }
    let mut offset = HEADER_BYTES as u64;
    let mut sealed = false;
    while offset < length {
        if !read_commit(&mut source, length - offset, &mut bytes)? {
            source.read_to_end(&mut bytes)?;
            let seal = seal();
            if bytes.windows(HEAD_BYTES).any(|window| window == seal) && !is_cut_short(&bytes) {
                return Err(damaged(offset, "a commit does not match its checksum"));
            }
            break;
        }
        if let body @ [_, ..] = &bytes[HEAD_BYTES..] {
            let records = whimbrel_protocol::frame::decode(body, bytes::Bytes::new());
            apply(records.map_err(|error| damaged(offset, &error.to_string()))?)
                .map_err(|reason| damaged(offset, reason))?;
        } else {
            sealed = true;
        }
        offset += bytes.len() as u64;
    }
    // A journal is put in place with its first snapshot whole.
    if sealed { Ok(offset) } else { Err(damaged(offset, "it ends within its first snapshot")) }
}

/// The length of the body, if `bytes` begin with a sound head.
fn body_length(bytes: &[u8]) -> Option<u64> {
    let (head, _) = bytes.split_first_chunk::<HEAD_BYTES>()?;
    let (length, _) = head.split_first_chunk()?;
    (crc32fast::hash(&head[..12]).to_le_bytes() == head[12..]).then(|| u64::from_le_bytes(*length))
}

/// Whether the file ends within this commit, so that whatever looks like a seal is its own data.
fn is_cut_short(rest: &[u8]) -> bool {
    body_length(rest).is_some_and(|length| length > (rest.len() - HEAD_BYTES) as u64)
}

/// Reads a commit into `bytes`, and says whether it is whole and sound.
fn read_commit(source: &mut impl Read, left: u64, bytes: &mut Vec<u8>) -> io::Result<bool> {
    bytes.clear();
    source.take(HEAD_BYTES as u64).read_to_end(bytes)?;
    let Some(length) = body_length(bytes) else { return Ok(false) };
    source.take(length.min(left)).read_to_end(bytes)?;
    Ok(head_of(&bytes[HEAD_BYTES..]) == bytes[..HEAD_BYTES])
}
