//! The items that `whimbrel run` runs its command on: an array of numbers, or the lines of a file.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::Error;

const MOST_ITEMS: usize = 20_000_000;
const MOST_FILE_BYTES: u64 = 4 << 30;
/// Linux takes no longer argument.
const LONGEST_ITEM_BYTES: usize = 128 << 10;

/// Such as `1-1000`, `0-90:10` or `3,5,8-12`.
#[derive(Clone, Debug)]
pub(super) struct Array(Vec<Span>);

#[derive(Clone, Debug)]
struct Span {
    first: u64,
    last: u64,
    step: usize,
    /// As in `001-100`.
    width: usize,
}

impl Array {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let spans = text.split(',').map(Span::parse).collect::<Option<Vec<_>>>();
        let spans =
            spans.ok_or("give rising ranges of whole numbers, such as 1-1000, 0-90:10 or 3,5,8-12")?;
        let count: u128 =
            spans.iter().map(|span| u128::from(span.last - span.first) / span.step as u128 + 1).sum();
        if count > MOST_ITEMS as u128 {
            return Err(format!("that is {count} items, and a job takes {MOST_ITEMS}"));
        }
        Ok(Self(spans))
    }

    pub(super) fn items(&self) -> Vec<OsString> {
        let items = self.0.iter().flat_map(|&Span { first, last, step, width }| {
            (first..=last).step_by(step).map(move |number| format!("{number:0width$}").into())
        });
        items.collect()
    }
}

impl Span {
    fn parse(text: &str) -> Option<Self> {
        let (range, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = if first.trim().starts_with('0') { first.trim().len() } else { 0 };
        let (first, last, step) =
            (first.trim().parse().ok()?, last.trim().parse().ok()?, step.trim().parse().ok()?);
        (first <= last && step > 0).then_some(Self { first, last, step, width })
    }
}

/// Each line that is not blank, without its line ending. `-` is standard input.
pub(super) fn lines(path: &Path) -> Result<Vec<OsString>, Error> {
    let is_input = path == Path::new("-");
    let name = if is_input { "standard input".into() } else { path.display().to_string() };
    let mut bytes = Vec::new();
    let mut read = || {
        let source: Box<dyn Read> =
            if is_input { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
        text.take(MOST_FILE_BYTES).read_to_end(&mut bytes)
    };
    let size_bytes = read().map_err(|error| Error::new(format!("cannot read {name}: {error}")))?;
    let too_many = || {
        Error::hinted(
            format!("{name} has more than a job takes"),
            format!("give at most {MOST_ITEMS} lines and 4 GiB"),
        )
    };
    if size_bytes as u64 == MOST_FILE_BYTES {
        return Err(too_many());
    }
    let mut items = Vec::new();
    for (number, line) in (1..).zip(bytes.split(|byte| *byte == b'\n')) {
        for line in line.split(|byte| *byte == b'\r').filter(|line| !line.trim_ascii().is_empty()) {
            if line.contains(&0) {
                let cause = format!("line {number} of {name} holds a NUL byte, which no argument can");
                return Err(Error::hinted(cause, "give one item a line, as UTF-8"));
            }
            if line.len() >= LONGEST_ITEM_BYTES {
                return Err(Error::new(format!(
                    "line {number} of {name} is longer than an argument can be, 128 KiB"
                )));
            }
            if items.len() == MOST_ITEMS {
                return Err(too_many());
            }
            items.push(OsStr::from_bytes(line).to_owned());
        }
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_has_ranges_steps_and_widths() {
        let items = |text| Array::parse(text).unwrap().items().join(OsStr::new(" "));
        assert_eq!(items("1-3"), "1 2 3");
        assert_eq!(items("7, 0-25:10"), "7 0 10 20");
        assert_eq!(items("08-11"), "08 09 10 11");
        for wrong in ["", "3-1", "1-", "-1", "1-5:0", "a-b", "1..5", "1,", "0-18446744073709551615"] {
            assert!(Array::parse(wrong).is_err(), "{wrong}");
        }
    }
}
