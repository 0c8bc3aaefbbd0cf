//! Rust values to and from the bytes that workers store.

use std::any::type_name;

use serde::{Serialize, de::DeserializeOwned};
use whimbrel_protocol::{
    Key,
    value::{MESSAGE_PACK, PICKLE},
};

use crate::Error;

/// Appends one MessagePack object. Structs become maps, which Python reads as dictionaries.
pub(crate) fn append<T: Serialize + ?Sized>(value: &T, out: &mut Vec<u8>) -> Result<(), String> {
    rmp_serde::encode::write_named(out, value)
        .map_err(|error| format!("cannot serialise {}: {error}", type_name::<T>()))
}

pub(crate) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![MESSAGE_PACK];
    append(value, &mut bytes).map_err(Error::Encode)?;
    Ok(bytes)
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], key: impl FnOnce() -> Key) -> Result<T, Error> {
    let decoded = match bytes {
        [MESSAGE_PACK, rest @ ..] => rmp_serde::from_slice(rest).map_err(|error| error.to_string()),
        [PICKLE, rest @ ..] => {
            serde_pickle::from_slice(rest, Default::default()).map_err(|error| error.to_string())
        }
        _ => {
            Err("only Python can read it\nhint: return plain numbers, text, bytes, lists and dictionaries"
                .into())
        }
    };
    decoded.map_err(|cause| {
        Error::Decode(format!("cannot read the result of {} as {}: {cause}", key(), type_name::<T>()))
    })
}

#[cfg(test)]
mod tests {
    use whimbrel_protocol::value::PYTHON_ONLY;

    use super::*;

    fn key() -> Key {
        "x".into()
    }

    #[test]
    fn a_plain_pickle_is_read() {
        // pickle.dumps([1, 300], protocol=5)
        let pickle = b"\x01\x80\x05\x95\n\x00\x00\x00\x00\x00\x00\x00]\x94(K\x01M,\x01e.";
        assert_eq!(decode::<Vec<i64>>(pickle, key).unwrap(), [1, 300]);
    }

    #[test]
    fn a_value_that_cannot_be_read_names_its_key_and_type() {
        for bytes in [&encode("text").unwrap()[..], &[PYTHON_ONLY, 0], &[PICKLE], &[]] {
            let error = decode::<i64>(bytes, key).unwrap_err().to_string();
            assert!(error.starts_with("cannot read the result of x as i64: "), "{error}");
        }
    }
}
