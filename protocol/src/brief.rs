//! A task's arguments as a short text, for people.

use std::fmt::Write;

use rmpv::{ValueRef, decode::read_value_ref_with_max_depth};

use crate::value::MESSAGE_PACK;

/// The most that a text of arguments takes.
pub const BRIEF_BYTES: usize = 200;

/// Longer arguments are not worth decoding for their first few words.
const READ_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;

/// Cuts a text to [`BRIEF_BYTES`], and marks the cut.
pub fn shorten(text: &str) -> String {
    if text.len() <= BRIEF_BYTES {
        return text.into();
    }
    format!("{}...", &text[..text.floor_char_boundary(BRIEF_BYTES - 3)])
}

/// Spells out arguments that are plain MessagePack. Of others it gives the size.
pub fn describe(arguments: &[u8]) -> String {
    let spelled = || {
        let mut rest = arguments.strip_prefix(&[MESSAGE_PACK]).filter(|rest| rest.len() <= READ_BYTES)?;
        let ValueRef::Array(positional) = read_value_ref_with_max_depth(&mut rest, MAX_DEPTH).ok()? else {
            return None;
        };
        let mut text = String::new();
        list(&mut text, &positional, spell);
        if let Ok(ValueRef::Map(keywords)) = read_value_ref_with_max_depth(&mut rest, MAX_DEPTH) {
            text.extend((!positional.is_empty()).then_some(", "));
            list(&mut text, &keywords, |text, (name, value)| {
                let name = if let ValueRef::String(name) = name { name.as_str() } else { None };
                text.extend([name.unwrap_or_default(), "="]);
                spell(text, value);
            });
        }
        Some(shorten(&text))
    };
    spelled().unwrap_or_else(|| format!("<{} bytes>", arguments.len()))
}

fn list<T>(text: &mut String, items: &[T], each: impl Fn(&mut String, &T)) {
    for (position, item) in items.iter().enumerate() {
        if text.len() > BRIEF_BYTES {
            return;
        }
        text.extend((position > 0).then_some(", "));
        each(text, item);
    }
}

fn spell(text: &mut String, value: &ValueRef<'_>) {
    match value {
        ValueRef::Array(items) => {
            text.push('[');
            list(text, items, spell);
            text.push(']');
        }
        ValueRef::Map(pairs) => {
            text.push('{');
            list(text, pairs, |text, (key, value)| {
                spell(text, key);
                text.push_str(": ");
                spell(text, value);
            });
            text.push('}');
        }
        ValueRef::Nil => text.push_str("None"),
        ValueRef::Ext(..) => text.push_str("<input>"),
        ValueRef::Binary(bytes) => _ = write!(text, "<{} bytes>", bytes.len()),
        scalar => _ = write!(text, "{scalar}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(arguments: impl serde::Serialize) -> String {
        describe(&[vec![MESSAGE_PACK], rmp_serde::to_vec(&arguments).unwrap()].concat())
    }

    #[test]
    fn plain_arguments_are_spelled_out_within_the_bound() {
        assert_eq!(of((1, "a", [2.5], None::<u8>)), "1, \"a\", [2.5], None");
        assert_eq!(describe(b"\x00\x91\x01\x81\xa1k\x02"), "1, k=2");
        let long = of(("é".repeat(500),));
        assert!(long.len() <= BRIEF_BYTES && long.ends_with("é..."), "{long}");
        assert_eq!(describe(b"\x01pickle"), "<7 bytes>");
        assert_eq!(describe(b"\x00\xdd\xff\xff\xff\xff"), "<6 bytes>");
    }
}
