//! Turns a job's arguments and inputs into the one MessagePack array that a Rust function reads.

use std::borrow::Cow;

use rmp::Marker;
use whimbrel_protocol::value::{INPUT_EXTENSION, MESSAGE_PACK, PICKLE};

use crate::executor::{Input, InputValue};

/// The positional arguments, with each input in the place of its marker.
pub(super) fn assemble<'a>(arguments: &'a [u8], inputs: &[Input]) -> Result<Cow<'a, [u8]>, String> {
    let arguments = match message_pack(arguments).map_err(|error| format!("its arguments {error}"))? {
        Cow::Borrowed(arguments) => arguments,
        transcoded => return Ok(transcoded),
    };
    let malformed = || String::from("its arguments are malformed");
    let (mut spliced, mut copied, mut at, mut objects) = (Vec::new(), 0, 0, 1u64);
    while objects > 0 {
        let token = Token::read(&arguments[at..]).ok_or_else(malformed)?;
        if let Some(position) = token.input {
            spliced.extend_from_slice(&arguments[copied..at]);
            append_input(inputs.get(position).ok_or_else(malformed)?, &mut spliced)
                .map_err(|error| format!("the result given as its input {position} {error}"))?;
            copied = at + token.len;
        }
        at += token.len;
        objects = (objects - 1).saturating_add(token.children);
    }
    if Token::read(&arguments[at..]).is_some_and(|keywords| keywords.children > 0) {
        return Err("it is a Rust function, and takes no keyword arguments".into());
    }
    if copied == 0 {
        return Ok(Cow::Borrowed(&arguments[..at]));
    }
    spliced.extend_from_slice(&arguments[copied..at]);
    Ok(Cow::Owned(spliced))
}

fn append_input(input: &Input, into: &mut Vec<u8>) -> Result<(), String> {
    match &input.value {
        InputValue::Bytes(bytes) => into.extend_from_slice(&message_pack(bytes)?),
        InputValue::Lease { lease, .. } => {
            let mapping = lease.map().map_err(|error| format!("cannot be mapped: {error}"))?;
            into.extend_from_slice(&message_pack(&mapping)?);
        }
        InputValue::Resident(_) | InputValue::Prior(_) => return Err("is in another executor".into()),
    }
    Ok(())
}

/// An error completes a sentence about the value.
fn message_pack(value: &[u8]) -> Result<Cow<'_, [u8]>, String> {
    const HINT: &str = "pass numbers, text, bytes, and lists, tuples and dicts of them";
    match value {
        [MESSAGE_PACK, object @ ..] => Ok(Cow::Borrowed(object)),
        [PICKLE, pickle @ ..] => {
            let unreadable =
                |error: &dyn std::fmt::Display| format!("cannot be read from Rust ({error}); {HINT}");
            let object: rmpv::Value =
                serde_pickle::from_slice(pickle, Default::default()).map_err(|error| unreadable(&error))?;
            let mut bytes = Vec::new();
            rmpv::encode::write_value(&mut bytes, &object).map_err(|error| unreadable(&error))?;
            Ok(Cow::Owned(bytes))
        }
        _ => Err(format!("can be read only from Python; {HINT}")),
    }
}

/// A scalar with its data, or the head of an array or a map.
struct Token {
    len: usize,
    children: u64,
    input: Option<usize>,
}

impl Token {
    fn read(bytes: &[u8]) -> Option<Self> {
        let number = |width: usize| {
            Some(bytes.get(1..=width)?.iter().fold(0u64, |number, byte| number << 8 | u64::from(*byte)))
        };
        let sized = |width: usize, extra: usize| Some((1 + width + extra + number(width)? as usize, 0));
        let (len, children) = match Marker::from_u8(*bytes.first()?) {
            Marker::Reserved => return None,
            Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null | Marker::True | Marker::False => (1, 0),
            Marker::U8 | Marker::I8 => (2, 0),
            Marker::U16 | Marker::I16 | Marker::FixExt1 => (3, 0),
            Marker::FixExt2 => (4, 0),
            Marker::U32 | Marker::I32 | Marker::F32 => (5, 0),
            Marker::FixExt4 => (6, 0),
            Marker::U64 | Marker::I64 | Marker::F64 => (9, 0),
            Marker::FixExt8 => (10, 0),
            Marker::FixExt16 => (18, 0),
            Marker::FixStr(len) => (1 + usize::from(len), 0),
            Marker::Str8 | Marker::Bin8 => sized(1, 0)?,
            Marker::Str16 | Marker::Bin16 => sized(2, 0)?,
            Marker::Str32 | Marker::Bin32 => sized(4, 0)?,
            Marker::Ext8 => sized(1, 1)?,
            Marker::Ext16 => sized(2, 1)?,
            Marker::Ext32 => sized(4, 1)?,
            Marker::FixArray(count) => (1, count.into()),
            Marker::Array16 => (3, number(2)?),
            Marker::Array32 => (5, number(4)?),
            Marker::FixMap(count) => (1, 2 * u64::from(count)),
            Marker::Map16 => (3, 2 * number(2)?),
            Marker::Map32 => (5, 2 * number(4)?),
        };
        let input = match *bytes.get(..len)? {
            [0xd6, kind, a, b, c, d] if kind as i8 == INPUT_EXTENSION => {
                Some(u32::from_be_bytes([a, b, c, d]) as usize)
            }
            _ => None,
        };
        Some(Self { len, children, input })
    }
}

#[cfg(test)]
mod tests {
    use rmpv::Value;
    use whimbrel_protocol::TaskId;

    use super::*;

    fn tagged(objects: &[Value]) -> Vec<u8> {
        let mut bytes = vec![MESSAGE_PACK];
        objects.iter().for_each(|object| rmpv::encode::write_value(&mut bytes, object).unwrap());
        bytes
    }

    fn marker(position: u32) -> Value {
        Value::Ext(INPUT_EXTENSION, position.to_be_bytes().into())
    }

    fn run(arguments: &[u8], inputs: &[&[u8]]) -> Result<Value, String> {
        let input = |bytes: &&[u8]| Input { task: TaskId(0), value: InputValue::Bytes((*bytes).into()) };
        let assembled = assemble(arguments, &inputs.iter().map(input).collect::<Vec<_>>())?;
        Ok(rmpv::decode::read_value(&mut &assembled[..]).unwrap())
    }

    #[test]
    fn inputs_replace_their_markers_at_any_depth_and_nothing_else() {
        let lookalike = Value::Binary(vec![0xd6, 1, 0, 0, 0, 0]);
        let shape = |a: Value, b: Value| {
            let nested = Value::Map(vec![("k".into(), Value::Array(vec![b, 1.5.into(), a.clone()]))]);
            Value::Array(vec![a, lookalike.clone(), "x".repeat(300).into(), nested, (-70000).into()])
        };
        let inputs = [tagged(&["first".into()]), tagged(&[7.into()])];
        let assembled = run(&tagged(&[shape(marker(0), marker(1))]), &[&inputs[0], &inputs[1]]);
        assert_eq!(assembled, Ok(shape("first".into(), 7.into())));
    }

    #[test]
    fn a_pickle_of_plain_data_is_read() {
        // `pickle.dumps((1, "a"), 5)`
        let pickle = b"\x01\x80\x05\x95\t\x00\x00\x00\x00\x00\x00\x00K\x01\x8c\x01a\x94\x86\x94.";
        let expected = Value::Array(vec![Value::Array(vec![1.into(), "a".into()])]);
        assert_eq!(run(&tagged(&[Value::Array(vec![marker(0)])]), &[pickle]), Ok(expected));
    }

    #[test]
    fn what_rust_cannot_take_is_named() {
        let one_input = Value::Array(vec![marker(0)]);
        assert!(
            run(&tagged(std::slice::from_ref(&one_input)), &[b"\x02"])
                .unwrap_err()
                .contains("only from Python")
        );
        assert!(run(&tagged(&[one_input]), &[]).unwrap_err().contains("malformed"));
        let keywords = Value::Map(vec![("k".into(), 1.into())]);
        assert!(run(&tagged(&[Value::Array(vec![]), keywords]), &[]).unwrap_err().contains("keyword"));
    }

    #[test]
    fn arguments_cut_short_anywhere_are_malformed() {
        let whole = tagged(&[Value::Array(vec![
            "x".repeat(40).into(),
            u64::MAX.into(),
            Value::Array(vec![1.into()]),
        ])]);
        assert!((0..whole.len()).all(|len| run(&whole[..len], &[]).is_err()));
    }
}
