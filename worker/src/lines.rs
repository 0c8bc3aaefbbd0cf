//! Cuts output at the ends of lines, so that the lines of different writers do not mix.

use std::time::{Duration, Instant};

/// How long the start of a line waits for its end, and how long it may grow meanwhile.
const PATIENCE: Duration = Duration::from_millis(100);
const LONGEST_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Lines {
    rest: Vec<u8>,
    since: Option<Instant>,
}

impl Lines {
    /// Adds bytes, and returns what is ready to be passed on.
    pub(crate) fn push(&mut self, mut bytes: Vec<u8>, now: Instant) -> Option<Vec<u8>> {
        let line_end = bytes.iter().rposition(|byte| *byte == b'\n').map(|at| self.rest.len() + at + 1);
        if self.rest.is_empty() {
            self.rest = bytes
        } else {
            self.rest.append(&mut bytes)
        }
        let Some(end) = line_end.or_else(|| (self.rest.len() >= LONGEST_BYTES).then(|| self.last_letter()))
        else {
            self.since.get_or_insert(now);
            return None;
        };
        let rest = self.rest.split_off(end);
        self.since = (!rest.is_empty()).then_some(now);
        Some(std::mem::replace(&mut self.rest, rest))
    }

    /// Where the last character begins, which may not be all there yet.
    fn last_letter(&self) -> usize {
        let continuations = self.rest.iter().rev().take(3).take_while(|byte| *byte & 0xc0 == 0x80).count();
        self.rest.len() - continuations - 1
    }

    /// When [`Self::take`] is due.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.since.map(|since| since + PATIENCE)
    }

    /// Takes the start of a line that has not ended.
    pub(crate) fn take(&mut self) -> Option<Vec<u8>> {
        Some(std::mem::take(self).rest).filter(|rest| !rest.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_is_cut_between_characters() {
        let (text, mut lines) = ("é€𝄞".repeat(50_000), Lines::default());
        let pushed =
            text.as_bytes().chunks(4099).filter_map(|bytes| lines.push(bytes.into(), Instant::now()));
        let mut pieces: Vec<_> = pushed.collect();
        pieces.extend(lines.take());
        assert!(pieces.len() > 5);
        assert_eq!(
            pieces.into_iter().map(|piece| String::from_utf8(piece).unwrap()).collect::<String>(),
            text
        );
    }
}
