//! Evens out the parts. METIS only aims at an upper bound, and may miss even that.

use rustc_hash::FxHashMap;

use super::assign::Links;

/// How far a part may be from the mean, so that the largest is within 3% of the smallest.
pub(super) const SLACK_PER_THOUSAND: usize = 14;

/// Moves as few nodes as it must, and first those whose move cuts the fewest edges.
pub(super) fn balance(links: &Links, parts: usize, owner: &mut [u32]) {
    let mut excess = excess(parts, owner);
    let mut moves = Vec::new();
    let mut pull: FxHashMap<usize, i64> = FxHashMap::default();
    for node in (0..owner.len()).filter(|&node| excess[owner[node] as usize] > 0) {
        pull.clear();
        links.of(node).for_each(|(other, weight)| *pull.entry(owner[other] as usize).or_default() += weight);
        let best =
            pull.iter().filter(|(part, _)| excess[**part] < 0).map(|(&part, &weight)| (weight, part)).max();
        let loss = pull.get(&(owner[node] as usize)).unwrap_or(&0) - best.map_or(0, |(weight, _)| weight);
        moves.push((loss, node, best.map(|(_, part)| part)));
    }
    moves.sort_unstable();

    let mut short = 0;
    for (_, node, best) in moves {
        let from = owner[node] as usize;
        if excess[from] > 0 {
            while excess[short] >= 0 {
                short += 1;
            }
            let to = best.filter(|&part| excess[part] < 0).unwrap_or(short);
            (excess[from], excess[to], owner[node]) = (excess[from] - 1, excess[to] + 1, to as u32);
        }
    }
}

/// How many nodes each part must give up, or take if that is negative. They sum to zero.
fn excess(parts: usize, owner: &[u32]) -> Vec<i64> {
    let nodes = owner.len();
    let least = (nodes * (1000 - SLACK_PER_THOUSAND)).div_ceil(1000 * parts).min(nodes / parts) as i64;
    let most = (nodes * (1000 + SLACK_PER_THOUSAND) / (1000 * parts)).max(nodes.div_ceil(parts)) as i64;
    let mut sizes = vec![0_i64; parts];
    owner.iter().for_each(|&part| sizes[part as usize] += 1);

    let mut targets: Vec<_> = sizes.iter().map(|&size| size.clamp(least, most)).collect();
    let mut unplaced = nodes as i64 - targets.iter().sum::<i64>();
    // The smallest parts take what is over, and the largest give what is lacking.
    let mut order: Vec<_> = (0..parts).collect();
    order.sort_by_key(|&part| sizes[part] * unplaced.signum());
    for part in order {
        let change = unplaced.clamp(least - targets[part], most - targets[part]);
        (targets[part], unplaced) = (targets[part] + change, unplaced - change);
    }
    sizes.iter().zip(targets).map(|(size, target)| size - target).collect()
}
