//! Values too large for the roll call: trees where latency counts, and rings where bandwidth does.
//!
//! Each element of a reduction is computed by one rank and copied to the rest, so all get the same bits.

use futures::future::try_join;

use crate::{error::Fault, pace::Pace, peers::Peers, reduce::Kernel};

/// What one step of a ring moves. It stays in the cache until the next step passes it on.
const PIECE_BYTES: usize = 512 << 10;
/// A ring takes a step for each rank, which pays from this many bytes for each.
const RING_FROM_BYTES: usize = 16 << 10;
/// No number is wider.
const NUMBER_BYTES: usize = 8;

pub(crate) async fn allreduce(
    peers: &mut Peers,
    input: &[u8],
    output: &mut [u8],
    kernel: Kernel,
    pace: &Pace,
) -> Result<(), Fault> {
    let size = peers.size as usize;
    if input.len() < size * RING_FROM_BYTES {
        output.copy_from_slice(input);
        reduce_up_tree(peers, output, kernel, pace).await?;
        return match peers.rank {
            0 => send_down_tree(peers, 0, output, pace).await,
            _ => receive_from_tree(peers, 0, output, pace).await,
        };
    }
    for (input, output) in input.chunks(size * PIECE_BYTES).zip(output.chunks_mut(size * PIECE_BYTES)) {
        reduce_around_ring(peers, input, output, kernel, pace).await?;
    }
    Ok(())
}

/// Each piece goes round once to be reduced, and once more to be copied.
async fn reduce_around_ring(
    peers: &mut Peers,
    input: &[u8],
    output: &mut [u8],
    kernel: Kernel,
    pace: &Pace,
) -> Result<(), Fault> {
    let (rank, size, len) = (peers.rank as usize, peers.size as usize, input.len());
    let piece_bytes = len.div_ceil(size).next_multiple_of(NUMBER_BYTES);
    let piece = |step: usize| {
        let start = (rank + 2 * size - step) % size * piece_bytes;
        start.min(len)..(start + piece_bytes).min(len)
    };
    let (sender, receiver) = peers.pair(peers.after(1), peers.before(1));
    for step in 0..2 * (size - 1) {
        let [passed, into] =
            output.get_disjoint_mut([piece(step), piece(step + 1)]).expect("two pieces do not overlap");
        let passed = if step == 0 { &input[piece(0)] } else { &*passed };
        let own = (step < size - 1).then(|| (kernel, &input[piece(step + 1)]));
        try_join(sender.send(passed, pace), receiver.fill(into, own, pace)).await?;
    }
    Ok(())
}

/// A binomial tree: a rank's parent lies before it by the lowest bit of its distance from the root.
fn parent_stride(peers: &Peers, root: u32) -> Option<u32> {
    let distance = peers.before(root);
    (distance > 0).then(|| 1 << distance.trailing_zeros())
}

/// The nearest first.
fn children(peers: &Peers, root: u32) -> Vec<u32> {
    let limit = parent_stride(peers, root).unwrap_or(u32::MAX).min(peers.size - peers.before(root));
    peers.strides().filter(|&stride| stride < limit).map(|stride| peers.after(stride)).collect()
}

async fn reduce_up_tree(peers: &mut Peers, sum: &mut [u8], kernel: Kernel, pace: &Pace) -> Result<(), Fault> {
    let mut theirs = Vec::new();
    for child in children(peers, 0) {
        theirs.resize(sum.len(), 0);
        peers.from(child).fill(&mut theirs, None, pace).await?;
        kernel(sum, None, &theirs);
    }
    match parent_stride(peers, 0) {
        Some(stride) => peers.to(peers.before(stride)).send(sum, pace).await,
        None => Ok(()),
    }
}

async fn send_down_tree(peers: &mut Peers, root: u32, bytes: &[u8], pace: &Pace) -> Result<(), Fault> {
    for child in children(peers, root).into_iter().rev() {
        peers.to(child).send(bytes, pace).await?;
    }
    Ok(())
}

async fn receive_from_tree(peers: &mut Peers, root: u32, into: &mut [u8], pace: &Pace) -> Result<(), Fault> {
    let stride = parent_stride(peers, root).expect("only the root has no parent");
    peers.from(peers.before(stride)).fill(into, None, pace).await?;
    send_down_tree(peers, root, into, pace).await
}

/// Along a chain the root sends each byte once, but the last rank waits a step for each rank.
fn goes_by_chain(peers: &Peers, len: usize) -> bool {
    len >= peers.size as usize * PIECE_BYTES
}

pub(crate) async fn send_broadcast(peers: &mut Peers, bytes: &[u8], pace: &Pace) -> Result<(), Fault> {
    if !goes_by_chain(peers, bytes.len()) {
        return send_down_tree(peers, peers.rank, bytes, pace).await;
    }
    for piece in bytes.chunks(PIECE_BYTES) {
        peers.to(peers.after(1)).send(piece, pace).await?;
    }
    Ok(())
}

pub(crate) async fn receive_broadcast(
    peers: &mut Peers,
    root: u32,
    into: &mut [u8],
    pace: &Pace,
) -> Result<(), Fault> {
    if !goes_by_chain(peers, into.len()) {
        return receive_from_tree(peers, root, into, pace).await;
    }
    let is_last = peers.after(1) == root;
    let (sender, receiver) = peers.pair(peers.after(1), peers.before(1));
    for piece in into.chunks_mut(PIECE_BYTES) {
        receiver.fill(piece, None, pace).await?;
        if !is_last {
            sender.send(piece, pace).await?;
        }
    }
    Ok(())
}

/// Passes round the ring those of `values` that are `missing`, each of which its own rank has.
pub(crate) async fn allgather(
    peers: &mut Peers,
    values: &mut [Vec<u8>],
    missing: &[bool],
    pace: &Pace,
) -> Result<(), Fault> {
    for step in 0..peers.size - 1 {
        let [out, back] = [step, step + 1].map(|distance| peers.before(distance) as usize);
        let [passed, into] = values.get_disjoint_mut([out, back]).expect("they are two ranks");
        let (sender, receiver) = peers.pair(peers.after(1), peers.before(1));
        try_join(async { if missing[out] { sender.send(passed, pace).await } else { Ok(()) } }, async {
            if missing[back] { receiver.fill(into, None, pace).await } else { Ok(()) }
        })
        .await?;
    }
    Ok(())
}
