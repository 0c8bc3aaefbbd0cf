//! Opaque payloads. Small ones sit inside a message, and large ones travel beside it uncopied.

use std::{cell::RefCell, fmt, ops::Deref};

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const IN_PLACE_BYTES: usize = 30;
const BESIDE_FROM_BYTES: usize = 16 * 1024;

/// Immutable bytes that are cheap to clone, and need no allocation when they are few.
#[derive(Clone)]
pub struct Blob(Repr);

#[derive(Clone)]
enum Repr {
    InPlace { len: u8, bytes: [u8; IN_PLACE_BYTES] },
    Shared(Bytes),
}

impl Default for Blob {
    #[inline]
    fn default() -> Self {
        Self::from(&[][..])
    }
}

impl Deref for Blob {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Repr::InPlace { len, bytes } => &bytes[..usize::from(*len)],
            Repr::Shared(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for Blob {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<&[u8]> for Blob {
    #[inline]
    fn from(slice: &[u8]) -> Self {
        if slice.len() > IN_PLACE_BYTES {
            return Self(Repr::Shared(Bytes::copy_from_slice(slice)));
        }
        let mut bytes = [0; IN_PLACE_BYTES];
        bytes[..slice.len()].copy_from_slice(slice);
        Self(Repr::InPlace { len: slice.len() as u8, bytes })
    }
}

impl From<Bytes> for Blob {
    fn from(bytes: Bytes) -> Self {
        if bytes.len() > IN_PLACE_BYTES { Self(Repr::Shared(bytes)) } else { Self::from(&bytes[..]) }
    }
}

impl From<Vec<u8>> for Blob {
    #[inline]
    fn from(vec: Vec<u8>) -> Self {
        if vec.len() > IN_PLACE_BYTES { Self(Repr::Shared(vec.into())) } else { Self::from(&vec[..]) }
    }
}

impl PartialEq for Blob {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Blob {}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::InPlace { .. } => write!(f, "b\"{}\"", self.escape_ascii()),
            Repr::Shared(bytes) => write!(f, "<{} bytes>", bytes.len()),
        }
    }
}

// Serde gives a field no way to reach the frame around it, so the frame lends it these.
thread_local! {
    static OUTGOING: RefCell<Option<Vec<Blob>>> = const { RefCell::new(None) };
    static INCOMING: RefCell<Bytes> = const { RefCell::new(Bytes::new()) };
}

/// Runs `encode`, and returns the large blobs that it met, in order. Each left only its length.
pub(crate) fn collecting<T>(encode: impl FnOnce() -> T) -> (T, Vec<Blob>) {
    OUTGOING.set(Some(Vec::new()));
    let encoded = encode();
    (encoded, OUTGOING.take().unwrap_or_default())
}

/// Runs `decode` with large blobs taken from `payload`, and returns how many bytes were left over.
pub(crate) fn supplying<T>(payload: Bytes, decode: impl FnOnce() -> T) -> (T, usize) {
    INCOMING.set(payload);
    let decoded = decode();
    (decoded, INCOMING.take().len())
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let set_aside =
            |outgoing: &mut Option<Vec<Blob>>| outgoing.as_mut().map(|all| all.push(self.clone()));
        if self.len() >= BESIDE_FROM_BYTES && OUTGOING.with_borrow_mut(set_aside).is_some() {
            serializer.serialize_u64(self.len() as u64)
        } else {
            serializer.serialize_bytes(self)
        }
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BlobVisitor)
    }
}

struct BlobVisitor;

impl de::Visitor<'_> for BlobVisitor {
    type Value = Blob;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes, or the length of a payload")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Blob, E> {
        Ok(bytes.into())
    }

    fn visit_u64<E: de::Error>(self, len: u64) -> Result<Blob, E> {
        INCOMING.with_borrow_mut(|payload| {
            if len > payload.len() as u64 {
                return Err(E::custom("a payload runs past the end of its frame"));
            }
            // A blob that shares its frame's buffer would keep all of that buffer alive.
            let whole = payload.is_unique() && len == payload.len() as u64 && len >= 1 << 20;
            let bytes = payload.split_to(len as usize);
            Ok(if whole || len >= 64 << 20 { bytes.into() } else { bytes[..].into() })
        })
    }
}
