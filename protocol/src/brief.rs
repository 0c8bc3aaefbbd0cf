//! A task's arguments as a short text, for people.

use std::fmt::Write;

use rmpv::{ValueRef, decode::read_value_ref};

use crate::value::{ESCAPE, ESCAPED, Escape, MESSAGE_PACK};

/// The most that a text of arguments takes.
pub const BRIEF_BYTES: usize = 200;

/// Cuts a text to [`BRIEF_BYTES`], and marks the cut.
pub fn shorten(text: &str) -> String {
    if text.len() <= BRIEF_BYTES {
        return text.into();
    }
    format!("{}...", &text[..text.floor_char_boundary(BRIEF_BYTES - 3)])
}

/// Spells out what is plain data among the arguments, reading no more of them than it shows.
pub fn describe(arguments: &[u8]) -> String {
    let mut speller = Speller { rest: arguments.get(1..).unwrap_or_default(), text: String::new() };
    let is_whole = matches!(arguments.first(), Some(&(MESSAGE_PACK | ESCAPED))) && speller.call().is_some();
    match is_whole || speller.text.len() > BRIEF_BYTES {
        true => shorten(&speller.text),
        false => format!("<{} bytes>", arguments.len()),
    }
}

/// Each step gives `None` at bytes that make no sense, and once the text is full. Every level of
/// nesting adds to the text, which so bounds the recursion.
struct Speller<'a> {
    rest: &'a [u8],
    text: String,
}

impl Speller<'_> {
    fn call(&mut self) -> Option<()> {
        self.array("", "")?;
        if self.rest.is_empty() {
            return Some(());
        }
        for _ in 0..rmp::decode::read_map_len(&mut self.rest).ok()? {
            let (name, rest) = rmp::decode::read_str_from_slice(self.rest).ok()?;
            self.rest = rest;
            self.text.extend([if self.text.is_empty() { "" } else { ", " }, name, "="]);
            self.value()?;
        }
        Some(())
    }

    fn list(&mut self, open: &str, count: u32, close: &str, each: fn(&mut Self) -> Option<()>) -> Option<()> {
        self.text.push_str(open);
        for position in 0..count {
            self.text.extend((position > 0).then_some(", "));
            each(self)?;
        }
        self.text.push_str(close);
        Some(())
    }

    fn array(&mut self, open: &str, close: &str) -> Option<()> {
        let count = rmp::decode::read_array_len(&mut self.rest).ok()?;
        self.list(open, count, close, Self::value)
    }

    fn pair(&mut self) -> Option<()> {
        self.value()?;
        self.text.push_str(": ");
        self.value()
    }

    fn value(&mut self) -> Option<()> {
        use rmp::Marker::{Array16, Array32, FixArray, FixMap, Map16, Map32};
        let &first = self.rest.first().filter(|_| self.text.len() <= BRIEF_BYTES)?;
        match rmp::Marker::from_u8(first) {
            _ if first == ESCAPE => self.escape(),
            FixArray(_) | Array16 | Array32 => self.array("[", "]"),
            FixMap(_) | Map16 | Map32 => {
                let count = rmp::decode::read_map_len(&mut self.rest).ok()?;
                self.list("{", count, "}", Self::pair)
            }
            _ => match read_value_ref(&mut self.rest).ok()? {
                ValueRef::Nil => write!(self.text, "None"),
                ValueRef::Ext(..) => write!(self.text, "<input>"),
                ValueRef::Binary(bytes) => write!(self.text, "<{} bytes>", bytes.len()),
                ValueRef::String(text) => write!(self.text, "{:?}", shorten(text.as_str()?)),
                ValueRef::F64(number) => write!(self.text, "{number:?}"),
                scalar => write!(self.text, "{scalar}"),
            }
            .ok(),
        }
    }

    fn escape(&mut self) -> Option<()> {
        let escape = Escape::from_byte(*self.rest.get(1)?)?;
        self.rest = &self.rest[2..];
        match escape {
            Escape::Tuple => self.array("(", ")"),
            Escape::Set | Escape::FrozenSet => self.array("{", "}"),
            Escape::Slice => self.list("slice(", 3, ")", Self::value),
            Escape::NamedTuple => {
                self.list("(", 1, ": ", Self::value)?;
                self.array("", ")")
            }
            Escape::Value => {
                let size = rmp::decode::read_bin_len(&mut self.rest).ok()?;
                self.rest = self.rest.get(size as usize..)?;
                write!(self.text, "<object>").ok()
            }
        }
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
        assert_eq!(of((1, "a", [2.0], None::<u8>)), "1, \"a\", [2.0], None");
        assert_eq!(describe(b"\x00\x91\x01\x81\xa1k\x02"), "1, k=2");
        assert_eq!(describe(b"\x03\x92\xc1\x00\x92\x01\x02\xc1\x05\xc4\x01x"), "(1, 2), <object>");
        let long = of(("é".repeat(500), 1));
        assert!(long.len() <= BRIEF_BYTES && long.ends_with("é..."), "{long}");
    }

    #[test]
    fn other_bytes_are_only_counted() {
        assert_eq!(describe(b""), "<0 bytes>");
        assert_eq!(describe(b"\x01pickle"), "<7 bytes>");
        assert_eq!(describe(b"\x00\xdd\xff\xff\xff\xff"), "<6 bytes>");
        assert!(describe(&[vec![MESSAGE_PACK], vec![0x91; 1 << 20]].concat()).ends_with("[[..."));
    }
}
