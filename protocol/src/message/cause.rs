//! Failures, grouped by their cause.
//!
//! Two have one cause if they were raised at one place, with messages that differ only in numbers,
//! quoted text and paths, or else in a single word of a sentence, which is taken for a name.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Failure, FailureKind};
use crate::{Digest, Key};

const EXAMPLES: usize = 5;
const MAX_CAUSES: usize = 1000;
/// In a shorter message, a word that differs is too much of what it says.
const SENTENCE_WORDS: usize = 4;
const MAX_WORDS: usize = 48;
/// The number after one of these says what went wrong, and not to whom.
const CODE_WORDS: [&str; 4] = ["code", "status", "signal", "Errno"];

/// The failures of one cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub count: u64,
    /// The first of them.
    pub failure: Arc<Failure>,
    /// The first five tasks.
    pub examples: Vec<Example>,
}

/// A task that failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Example {
    pub key: Key,
    /// As a short text, which is empty if the task never reached a worker.
    pub arguments: String,
}

impl Example {
    /// The task that failed first, which is `key` unless that failed because an input did.
    pub fn of(failure: &Failure, key: impl FnOnce() -> Key) -> Self {
        Self { key: failure.origin.clone().unwrap_or_else(key), arguments: failure.arguments.clone() }
    }
}

/// Sorts failures into causes. Past 1,000 causes, all further ones count as one.
#[derive(Default)]
pub struct Causes {
    causes: Vec<Cause>,
    by_shape: HashMap<Digest, usize>,
}

impl Causes {
    /// A cancellation is no failure, and is passed over.
    pub fn add(&mut self, failure: &Arc<Failure>, example: impl FnOnce() -> Example) {
        if failure.kind == FailureKind::Cancelled {
            return;
        }
        let index = self.cause_of(failure);
        let cause = &mut self.causes[index];
        cause.count += 1;
        if cause.examples.len() < EXAMPLES {
            let example = example();
            if !cause.examples.contains(&example) {
                cause.examples.push(example);
            }
        }
    }

    /// The most frequent comes first.
    pub fn finish(mut self) -> Vec<Cause> {
        self.causes.sort_by_key(|cause| Reverse(cause.count));
        self.causes
    }

    /// The number of the failure's cause, without counting it. Causes are numbered as they appear.
    pub fn cause_of(&mut self, failure: &Arc<Failure>) -> usize {
        let (place, words) = (place_of(&failure.traceback), words_of(&failure.message));
        let start = Digest(0, failure.kind as u64).then(Digest::of(place.as_bytes()));
        let shape = |without: Option<usize>| {
            let kept = words.iter().enumerate().map(|(at, word)| if Some(at) == without { "" } else { word });
            kept.fold(start, |shape, word| shape.then(Digest::of(word.as_bytes())))
        };
        if let Some(&index) = self.by_shape.get(&shape(None)) {
            return index;
        }
        // The first word is the exception's type.
        let is_sentence = !place.is_empty() && words.len() >= SENTENCE_WORDS;
        let near: Vec<_> = (1..words.len()).filter(|_| is_sentence).map(|at| shape(Some(at))).collect();
        if let Some(&index) = near.iter().find_map(|shape| self.by_shape.get(shape)) {
            return index;
        }
        let index = self.causes.len().min(MAX_CAUSES);
        if index < MAX_CAUSES {
            self.by_shape.extend(near.into_iter().chain([shape(None)]).map(|shape| (shape, index)));
            self.causes.push(Cause { count: 0, failure: failure.clone(), examples: Vec::new() });
        } else if self.causes.len() == MAX_CAUSES {
            let failure = Failure::shared(failure.kind, "all other causes");
            self.causes.push(Cause { count: 0, failure, examples: Vec::new() });
        }
        index
    }
}

/// The innermost frame of a Python traceback.
fn place_of(traceback: &str) -> &str {
    traceback.lines().rev().map(str::trim).find(|line| line.starts_with("File \"")).unwrap_or_default()
}

/// The words of a message's first line, with one `#` for each run of particulars.
fn words_of(message: &str) -> Vec<&str> {
    let is_word = |letter: char| letter.is_alphanumeric() || "_./\\-+@".contains(letter);
    let (mut rest, mut words) = (message.lines().next().unwrap_or_default(), Vec::new());
    while let Some(start) = rest.find(|letter| is_word(letter) || "'\"`".contains(letter))
        && words.len() < MAX_WORDS
    {
        // The apostrophe of "can't" opens no quotation.
        let may_quote = start > 0 || words.is_empty();
        rest = &rest[start..];
        let (length, is_particular) = match rest.find(|letter| !is_word(letter)).unwrap_or(rest.len()) {
            0 => match rest[1..].find(&rest[..1]).filter(|_| may_quote) {
                Some(end) => (end + 2, true),
                None => (1, false),
            },
            length => {
                let (word, after) = (&rest[..length], &rest[length..]);
                let is_type = words.is_empty() && after.starts_with(':');
                let is_code = words.last().is_some_and(|last| CODE_WORDS.contains(last));
                let is_name = word.trim_end_matches('.').contains(|letter: char| !letter.is_alphabetic());
                (length, is_name && !is_type && !is_code)
            }
        };
        if !is_particular {
            words.push(&rest[..length]);
        } else if words.last() != Some(&"#") {
            words.push("#");
        }
        rest = &rest[length..];
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The count of each cause, for messages that were raised at these lines.
    fn counts<'a>(failures: impl IntoIterator<Item = (u32, &'a str)>) -> Vec<u64> {
        let mut causes = Causes::default();
        for (line, message) in failures {
            let traceback = format!("Traceback:\n  File \"fit.py\", line {line}, in fit\n    x\n{message}");
            let failure = Arc::new(Failure { traceback, ..Failure::new(FailureKind::Raised, message) });
            causes.add(&failure, || Example::of(&failure, || "key".into()));
        }
        causes.finish().iter().map(|cause| cause.count).collect()
    }

    #[test]
    fn numbers_and_names_make_no_new_cause() {
        for pair in [
            ["ValueError: row 17 has -1e-05", "ValueError: row 2 has 3.5"],
            ["KeyError: 'adam'", "KeyError: 'two words'"],
            ["OSError: can't read /data/a.csv", "OSError: can't read b_2.csv"],
            ["ValueError: shapes (3,) and (4, 5) differ", "ValueError: shapes (1, 2) and (9,) differ"],
            ["ValueError: unknown solver adam", "ValueError: unknown solver sgd"],
            ["ValueError: größe „1“ é", "ValueError: größe „2“ é\nand a second line"],
        ] {
            assert_eq!(counts(pair.map(|message| (1, message))), [2], "{pair:?}");
        }
    }

    #[test]
    fn another_type_place_wording_or_exit_code_is_another_cause() {
        for pair in [
            [(1, "a.Error: the row is bad"), (1, "b.Error: the row is bad")],
            [(1, "KeyError: 'a'"), (2, "KeyError: 'a'")],
            [(1, "ValueError: bad row"), (1, "ValueError: bad column")],
            [(1, "ValueError: can't read, won't go"), (1, "ValueError: can't see, shan't go")],
            [(1, "exit code 1"), (1, "exit code 2")],
        ] {
            assert_eq!(counts(pair), [1, 1], "{pair:?}");
        }
    }

    #[test]
    fn causes_are_bounded_and_no_failure_goes_uncounted() {
        let counts = counts((0..1500).map(|line| (line, "ValueError")));
        assert_eq!((counts.len(), counts[0]), (MAX_CAUSES + 1, 500));
    }
}
