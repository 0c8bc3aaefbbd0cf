//! The bytes of one job's file.
//!
//! A header of 16 bytes of magic and a 4-byte version is followed by rows, which only the journal
//! can find. A row is its arguments and then its value, cut into blocks of [`BLOCK_BYTES`]. Each
//! block is followed by a CRC-32 that starts from the row's number, so that another row's bytes
//! never pass for its own. Numbers are little-endian.

use std::{
    fs::File,
    io::{self, ErrorKind::InvalidData},
    os::unix::fs::FileExt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use whimbrel_protocol::message::BLOCK_BYTES;

use super::linux::give_back;
use crate::machine::{Place, Saved};

const MAGIC: &[u8; 16] = b"whimbrel results";
const VERSION: u32 = 1;
const HEADER_BYTES: u64 = 20;
const CHECK_BYTES: u64 = 4;

pub(super) struct JobFile {
    file: File,
    end: AtomicU64,
}

impl JobFile {
    /// An empty file is given its header.
    pub(super) fn new(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        if length < HEADER_BYTES {
            file.write_all_at(&[&MAGIC[..], &VERSION.to_le_bytes()].concat(), 0)?;
            file.sync_data()?;
        }
        let mut header = [0; HEADER_BYTES as usize];
        file.read_exact_at(&mut header, 0)?;
        match header.strip_prefix(MAGIC).and_then(|version| version.try_into().ok()).map(u32::from_le_bytes) {
            Some(VERSION) => Ok(Self { file, end: length.max(HEADER_BYTES).into() }),
            Some(other) => {
                let message =
                    format!("it has format version {other}, and this release reads version {VERSION}");
                Err(io::Error::new(InvalidData, message))
            }
            None => Err(io::Error::new(InvalidData, "it does not begin as a job's results do")),
        }
    }

    /// Writes whole rows, each as its number, arguments and value.
    pub(super) fn append<'a>(
        &self,
        rows: impl Iterator<Item = (u32, &'a [u8], &'a [u8])>,
    ) -> io::Result<Vec<Place>> {
        let (mut bytes, mut places) = (Vec::new(), Vec::new());
        for (row, arguments, value) in rows {
            let (argument_bytes, value_bytes) = (arguments.len() as u64, value.len() as u64);
            places.push(Place { offset: bytes.len() as u64, argument_bytes, value_bytes });
            for block in [arguments, value].concat().chunks(BLOCK_BYTES as usize) {
                bytes.extend_from_slice(block);
                bytes.extend(check(row, block));
            }
        }
        let start = self.end.fetch_add(bytes.len() as u64, Relaxed);
        // What was written of them would keep a full disk full.
        self.file
            .write_all_at(&bytes, start)
            .inspect_err(|_| give_back(&self.file, start, bytes.len() as u64))?;
        Ok(places.into_iter().map(|place| Place { offset: start + place.offset, ..place }).collect())
    }

    /// Room for a row that is written block by block.
    pub(super) fn reserve(&self, argument_bytes: u64, value_bytes: u64) -> Place {
        let offset = self.end.fetch_add(with_checks(argument_bytes + value_bytes), Relaxed);
        Place { offset, argument_bytes, value_bytes }
    }

    /// Frees the room of a row that was not written whole.
    pub(super) fn abandon(&self, saved: Saved) {
        give_back(&self.file, saved.place.offset, with_checks(saved.size_bytes()));
    }

    pub(super) fn write_block(&self, saved: Saved, block: u64, bytes: &[u8]) -> io::Result<()> {
        let (offset, _) = saved.span(block)?;
        self.file.write_all_at(bytes, offset)?;
        self.file.write_all_at(&check(saved.row, bytes), offset + bytes.len() as u64)
    }

    pub(super) fn read_block(&self, saved: Saved, block: u64) -> io::Result<Vec<u8>> {
        let (offset, length) = saved.span(block)?;
        let mut bytes = vec![0; (length + CHECK_BYTES) as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        if bytes.split_off(length as usize) != check(saved.row, &bytes) {
            return Err(io::Error::new(InvalidData, format!("it is damaged at offset {offset}")));
        }
        Ok(bytes)
    }

    pub(super) fn read_value(&self, saved: Saved) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(saved.size_bytes() as usize)?;
        for block in 0..saved.blocks() {
            bytes.extend_from_slice(&self.read_block(saved, block)?);
        }
        bytes.drain(..saved.place.argument_bytes as usize);
        Ok(bytes)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

impl Saved {
    fn size_bytes(self) -> u64 {
        self.place.argument_bytes.saturating_add(self.place.value_bytes)
    }

    pub(super) fn blocks(self) -> u64 {
        self.size_bytes().div_ceil(BLOCK_BYTES)
    }

    /// A block's offset in the file, and its length.
    pub(super) fn span(self, block: u64) -> io::Result<(u64, u64)> {
        if block >= self.blocks() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the row has no such block"));
        }
        let offset = self.place.offset.saturating_add(block.saturating_mul(BLOCK_BYTES + CHECK_BYTES));
        Ok((offset, BLOCK_BYTES.min(self.size_bytes() - block * BLOCK_BYTES)))
    }
}

fn with_checks(size_bytes: u64) -> u64 {
    size_bytes + size_bytes.div_ceil(BLOCK_BYTES) * CHECK_BYTES
}

fn check(row: u32, block: &[u8]) -> [u8; CHECK_BYTES as usize] {
    let mut hasher = crc32fast::Hasher::new_with_initial(row);
    hasher.update(block);
    hasher.finalize().to_le_bytes()
}
