//! The tags that let Python and Rust read each other's values. Schedulers never look at them.
//!
//! A value is one run of bytes whose first byte names its format. A task's arguments are laid out
//! the same way.

/// The rest is one MessagePack object. As arguments it is an array of the positional ones, and for
/// Python a map of keyword arguments may follow the array.
pub const MESSAGE_PACK: u8 = 0;

/// The rest is a plain pickle.
pub const PICKLE: u8 = 1;

/// This tag and all above it are Python's own layouts, such as a pickle with buffers beside it.
pub const PYTHON_ONLY: u8 = 2;

/// The MessagePack extension type that stands for an input, at any depth of the arguments. Its data
/// is the input's position, as four big-endian bytes.
pub const INPUT_EXTENSION: i8 = 1;

/// A list of whole values: their count and the length of each, as eight little-endian bytes, then the
/// values. A list that has only MessagePack in it is a MessagePack array instead.
pub const LIST: u8 = u8::MAX;

/// A list of `values`, as a head and the runs of bytes that follow it.
pub fn join_list<'a>(values: &[&'a [u8]]) -> (Vec<u8>, Vec<&'a [u8]>) {
    const ARRAY_32: u8 = 0xdd;
    let plain: Option<Vec<_>> = values.iter().map(|value| value.strip_prefix(&[MESSAGE_PACK])).collect();
    if let (Some(objects), Ok(count)) = (plain, u32::try_from(values.len())) {
        return ([&[MESSAGE_PACK, ARRAY_32][..], &count.to_be_bytes()].concat(), objects);
    }
    let lengths = [values.len()].into_iter().chain(values.iter().map(|value| value.len()));
    ([LIST].into_iter().chain(lengths.flat_map(|len| (len as u64).to_le_bytes())).collect(), values.to_vec())
}

/// The values in what follows the tag [`LIST`], or `None` if that is malformed.
pub fn split_list(bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let length = |word: &[u8; 8]| usize::try_from(u64::from_le_bytes(*word)).ok();
    let (count, rest) = bytes.split_first_chunk()?;
    let (lengths, mut rest) = rest.split_at_checked(length(count)?.checked_mul(8)?)?;
    let values =
        lengths.as_chunks().0.iter().map(|word| rest.split_off(..length(word)?)).collect::<Option<_>>()?;
    rest.is_empty().then_some(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(values: &[&[u8]]) -> Vec<u8> {
        let (head, rest) = join_list(values);
        [head, rest.concat()].concat()
    }

    #[test]
    fn a_list_of_plain_values_is_plain() {
        let list = joined(&[&[MESSAGE_PACK, 7], &[MESSAGE_PACK, 9]]);
        assert_eq!(
            (list[0], rmp_serde::from_slice::<Vec<u8>>(&list[1..]).unwrap()),
            (MESSAGE_PACK, vec![7, 9])
        );
    }

    #[test]
    fn any_other_list_splits_into_its_values_unless_it_is_cut_short() {
        let values: [&[u8]; 2] = [&[MESSAGE_PACK, 7], &[PICKLE, 1, 2]];
        let list = joined(&values);
        assert_eq!((list[0], split_list(&list[1..])), (LIST, Some(values.to_vec())));
        assert!((1..list.len()).all(|len| split_list(&list[1..len]).is_none()));
    }
}

/// One of Python's layouts: MessagePack that has escapes in it.
pub const ESCAPED: u8 = PYTHON_ONLY + 1;

/// The one byte that MessagePack leaves unused. An [`Escape`] follows it.
pub const ESCAPE: u8 = 0xc1;

/// What Python has, and MessagePack has no word for.
#[derive(Clone, Copy)]
pub enum Escape {
    /// An array of its items follows, as for the next two.
    Tuple,
    Set,
    FrozenSet,
    /// The class follows, then an array of its items.
    NamedTuple,
    /// Its start, stop and step follow.
    Slice,
    /// Binary data follows, which is a whole value with its own tag.
    Value,
}

impl Escape {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Tuple, Self::Set, Self::FrozenSet, Self::NamedTuple, Self::Slice, Self::Value]
            .get(usize::from(byte))
            .copied()
    }
}
