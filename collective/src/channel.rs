//! Messages between two ranks, through shared memory or over a link.
//!
//! In place of any message may come the fault that ended its sender.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use whimbrel_protocol::{self as protocol, Blob, Link};

use crate::{error::Fault, pace::Pace, reduce::Kernel, shared};

/// A longer message follows its frame, and is not copied into it.
const FRAMED_BYTES: usize = 8 << 10;
/// A link whose other host has answered nothing for this long is broken. Large messages go only to a rank
/// that is in the same call, so one that merely computes never refuses any.
pub(crate) const LINK_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
enum Frame {
    Bytes(Blob),
    Raw(usize),
    Fault(Fault),
}

/// In shared memory a message follows its length, and a fault its length with this bit.
const FAULT_BIT: u64 = 1 << 63;

enum Half<S, L> {
    Shared(S),
    Link(L),
}

pub(crate) struct Sender {
    half: Half<shared::Writer, protocol::Writer>,
    peer: u32,
    /// A message was begun and not finished, so a fault would be taken for the rest of it.
    torn: bool,
}

pub(crate) struct Receiver {
    half: Half<shared::Reader, protocol::Reader>,
    peer: u32,
    torn: bool,
}

pub(crate) struct Channel(pub Sender, pub Receiver);

impl Channel {
    pub(crate) fn shared(peer: u32, writer: shared::Writer, reader: shared::Reader) -> Self {
        Self(
            Sender { half: Half::Shared(writer), peer, torn: false },
            Receiver { half: Half::Shared(reader), peer, torn: false },
        )
    }

    pub(crate) fn link(peer: u32, mut link: Link) -> Self {
        // A rank may compute for hours between two calls.
        link.reader.set_patience(None);
        link.writer.give_up_after(LINK_PATIENCE);
        Self(
            Sender { half: Half::Link(link.writer), peer, torn: false },
            Receiver { half: Half::Link(link.reader), peer, torn: false },
        )
    }

    pub(crate) fn is_link(&self) -> bool {
        matches!(self.0.half, Half::Link(_))
    }
}

impl Sender {
    pub(crate) async fn send(&mut self, bytes: &[u8], pace: &Pace) -> Result<(), Fault> {
        self.torn = true;
        let sent = match &mut self.half {
            Half::Shared(pipe) => {
                pipe.write([&(bytes.len() as u64).to_le_bytes(), bytes], pace).await.is_ok()
            }
            Half::Link(writer) if bytes.len() <= FRAMED_BYTES => {
                writer.send(&Frame::Bytes(bytes.into())).await.is_ok()
            }
            Half::Link(writer) => {
                writer.send(&Frame::Raw(bytes.len())).await.is_ok() && writer.write_raw(bytes).await.is_ok()
            }
        };
        pace.note_progress();
        self.torn = !sent;
        if sent { Ok(()) } else { Err(Fault::Lost(self.peer)) }
    }

    /// Tells why nothing more will come, where that can be done.
    pub(crate) async fn close(mut self, fault: &Fault, pace: &Pace) {
        match &mut self.half {
            _ if self.torn => {}
            Half::Shared(pipe) => {
                let bytes = rmp_serde::to_vec(fault).unwrap_or_default();
                let _ = pipe.write([&(bytes.len() as u64 | FAULT_BIT).to_le_bytes(), &bytes], pace).await;
            }
            Half::Link(writer) => drop(writer.send(&Frame::Fault(fault.clone())).await),
        }
    }
}

/// The start of a message.
enum Head {
    Whole(Blob),
    Follows(usize),
}

impl Head {
    fn len(&self) -> usize {
        match self {
            Self::Whole(bytes) => bytes.len(),
            Self::Follows(len) => *len,
        }
    }
}

impl Receiver {
    /// Appends a message of any length.
    pub(crate) async fn append(&mut self, to: &mut Vec<u8>, pace: &Pace) -> Result<(), Fault> {
        let (head, start) = (self.head(pace).await?, to.len());
        to.try_reserve(head.len()).map_err(|_| Fault::out_of_step(self.peer))?;
        to.resize(start + head.len(), 0);
        self.body(head, &mut to[start..], None, pace).await
    }

    /// Fills `into` with a message of that very length, or with its reduction with `own`.
    pub(crate) async fn fill(
        &mut self,
        into: &mut [u8],
        own: Option<(Kernel, &[u8])>,
        pace: &Pace,
    ) -> Result<(), Fault> {
        let head = self.head(pace).await?;
        if head.len() != into.len() {
            return Err(Fault::out_of_step(self.peer));
        }
        self.body(head, into, own, pace).await
    }

    /// Skips what a rank that takes no more messages has left, to find out why.
    pub(crate) async fn last_word(&mut self, pace: &Pace) -> Fault {
        while !self.torn {
            if let Err(fault) = self.append(&mut Vec::new(), pace).await {
                return fault;
            }
        }
        Fault::Lost(self.peer)
    }

    async fn head(&mut self, pace: &Pace) -> Result<Head, Fault> {
        let lost = Fault::Lost(self.peer);
        let head = match &mut self.half {
            Half::Shared(pipe) => {
                let mut word = [0; 8];
                pipe.read(8, pace, |_, bytes| word.copy_from_slice(bytes)).await.map_err(|_| lost.clone())?;
                let word = u64::from_le_bytes(word);
                if word & FAULT_BIT != 0 {
                    let (len, mut bytes) = ((word & !FAULT_BIT) as usize, Vec::new());
                    let _ = pipe.read(len, pace, |_, piece| bytes.extend_from_slice(piece)).await;
                    return Err(rmp_serde::from_slice(&bytes).unwrap_or(lost));
                }
                Head::Follows(word as usize)
            }
            Half::Link(reader) => match reader.recv().await.map_err(|_| lost)? {
                Frame::Bytes(bytes) => Head::Whole(bytes),
                Frame::Raw(len) => Head::Follows(len),
                Frame::Fault(fault) => return Err(fault),
            },
        };
        pace.note_progress();
        self.torn = true;
        Ok(head)
    }

    async fn body(
        &mut self,
        head: Head,
        into: &mut [u8],
        own: Option<(Kernel, &[u8])>,
        pace: &Pace,
    ) -> Result<(), Fault> {
        let lost = Fault::Lost(self.peer);
        let len = into.len();
        let mut take = |offset: usize, piece: &[u8]| {
            let range = offset..offset + piece.len();
            match own {
                Some((kernel, own)) => kernel(&mut into[range.clone()], Some(&own[range]), piece),
                None => into[range].copy_from_slice(piece),
            }
        };
        match (head, &mut self.half) {
            (Head::Whole(bytes), _) => take(0, &bytes),
            (Head::Follows(_), Half::Shared(pipe)) => pipe.read(len, pace, take).await.map_err(|_| lost)?,
            (Head::Follows(_), Half::Link(reader)) => {
                reader.read_raw(into).await.map_err(|_| lost)?;
                if let Some((kernel, own)) = own {
                    kernel(into, None, own);
                }
            }
        }
        pace.note_progress();
        self.torn = false;
        Ok(())
    }
}
