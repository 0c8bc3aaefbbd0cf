//! Replays `fuzz/inputs/`: the fuzzers' starting points, and each input that once made one panic.

use std::{fs, path::Path};

use whimbrel_tests::hostile;

fn inputs(name: &str) -> Vec<Vec<u8>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/inputs").join(name);
    let mut all: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect();
    all.sort();
    all
}

/// The sum of what the inputs give.
fn replay(name: &str, target: fn(&[u8]) -> usize) -> usize {
    inputs(name).iter().map(|bytes| target(bytes)).sum()
}

#[test]
fn no_kept_frame_panics_a_machine() {
    assert!(replay("frames", hostile::frames) >= 30, "the inputs no longer decode: the protocol has changed");
}

#[test]
fn no_kept_journal_panics_a_scheduler() {
    assert!(replay("journal", hostile::journal) >= 3, "the inputs no longer open: the format has changed");
}

/// Changes a few bytes of each input, or splices in an extreme number. `FUZZ_ROUNDS` sets how often.
#[test]
fn no_small_change_to_a_kept_input_panics() {
    const EXTREMES: [&[u8]; 4] = [
        &[0xcf, 255, 255, 255, 255, 255, 255, 255, 255],
        &[0xce, 255, 255, 255, 255],
        &[0xcb, 0x7f, 0xf8, 0, 0, 0, 0, 0, 0],
        &[0],
    ];
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(2000, |rounds| rounds.parse().unwrap());
    for (name, target) in [("frames", hostile::frames as fn(&[u8]) -> usize), ("journal", hostile::journal)] {
        let (inputs, mut reached) = (inputs(name), 0);
        for seed in 0..rounds {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut bytes = inputs[rng.usize(..inputs.len())].clone();
            for _ in 0..rng.usize(1..6) {
                // Small numbers are the ids and counts. Letters are mostly names, which only fail to decode.
                let Some(at) = rng.choice((0..bytes.len()).filter(|&at| bytes[at] < 16).collect::<Vec<_>>())
                else {
                    break;
                };
                if rng.u8(..3) == 0 {
                    bytes.splice(at..=at, EXTREMES[rng.usize(..EXTREMES.len())].iter().copied());
                } else {
                    bytes[at] = rng.u8(..10);
                }
            }
            reached +=
                std::panic::catch_unwind(|| target(&bytes)).unwrap_or_else(|_| panic!("{name}, seed {seed}"));
        }
        assert!(reached > 0);
    }
}
