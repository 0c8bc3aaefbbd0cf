//! Copies scattered rows, which is most of the work of a batch.

/// Each row is a miss in the cache, so it is asked for this many rows ahead.
const ROWS_AHEAD: usize = 12;
const LINE_BYTES: usize = 64;
/// Along a longer row the processor fetches ahead by itself.
const PREFETCHED_BYTES: usize = 512;

/// Each move is a row of `from` and the row of `to` that gets it.
pub(crate) fn copy_rows(
    from: &[u8],
    to: &mut [u8],
    row_bytes: usize,
    moves: impl Iterator<Item = (usize, usize)> + Clone,
) {
    let mut ahead = moves.clone().skip(ROWS_AHEAD);
    for (source, target) in moves {
        if let Some((source, target)) = ahead.next() {
            for offset in (0..row_bytes.min(PREFETCHED_BYTES)).step_by(LINE_BYTES) {
                prefetch(&from[source * row_bytes + offset]);
                prefetch(&to[target * row_bytes + offset]);
            }
        }
        to[target * row_bytes..][..row_bytes].copy_from_slice(&from[source * row_bytes..][..row_bytes]);
    }
}

#[cfg(target_arch = "x86_64")]
fn prefetch(byte: &u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: it is only a hint, and every x86-64 processor has the instruction.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).cast()) }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: &u8) {}
