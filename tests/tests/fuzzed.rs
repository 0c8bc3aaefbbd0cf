//! Replays `fuzz/inputs/`: the fuzzers' starting points, and each input that once made one panic.

use std::{fs, path::Path};

use whimbrel_tests::hostile;

/// The sum of what the inputs give.
fn replay(name: &str, target: fn(&[u8]) -> usize) -> usize {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/inputs").join(name);
    fs::read_dir(folder).unwrap().map(|entry| target(&fs::read(entry.unwrap().path()).unwrap())).sum()
}

#[test]
fn no_kept_frame_panics_a_machine() {
    assert!(replay("frames", hostile::frames) >= 30, "the inputs no longer decode: the protocol has changed");
}

#[test]
fn no_kept_journal_panics_a_scheduler() {
    assert!(replay("journal", hostile::journal) >= 3, "the inputs no longer open: the format has changed");
}
