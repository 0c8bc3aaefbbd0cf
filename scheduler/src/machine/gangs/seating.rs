//! Which rank goes to which worker, and what each is told of the others.

use std::{cmp::Reverse, sync::Arc};

use indexmap::IndexMap;
use rustc_hash::FxHashMap;
use whimbrel_protocol::message::{GangToken, Rank, RankHost, Runtime, Topology};

use super::{Gang, gather::Room};
use crate::machine::{Machine, load::WorkerIndex, task::TaskIndex};

/// A worker with room, as ranks are dealt out.
struct Bench {
    worker: WorkerIndex,
    host: usize,
    free: u32,
    taken: u32,
}

impl Machine {
    fn host_of(&self, worker: WorkerIndex) -> RankHost {
        let spec = &self.workers[worker].spec;
        let host = spec.contact.address.host().unwrap_or("127.0.0.1").into();
        RankHost { host, hostname: spec.hostname.clone() }
    }

    /// A worker for each rank. `rooms` has enough room now.
    ///
    /// Ranks with data of their own go to it, if there is room there. The rest are packed on the
    /// fewest hosts or spread over the most, and those of one host get neighbouring numbers.
    pub(super) fn seat(&self, gang: &Gang, rooms: &[Room]) -> Vec<WorkerIndex> {
        let mut host_room = IndexMap::<RankHost, u32>::new();
        let mut benches = Vec::new();
        for room in rooms.iter().filter(|room| room.now > 0) {
            let entry = host_room.entry(self.host_of(room.worker));
            benches.push(Bench { worker: room.worker, host: entry.index(), free: room.now, taken: 0 });
            *entry.or_default() += room.now;
        }
        let mut on_host = vec![0u32; host_room.len()];
        let take = |bench: &mut Bench, on_host: &mut [u32]| {
            (bench.free, bench.taken) = (bench.free - 1, bench.taken + 1);
            on_host[bench.host] += 1;
            (bench.host, bench.worker)
        };

        let mut seats = vec![None; gang.ranks.len()];
        for (_, rank, holder) in self.pulls(gang) {
            let bench = benches.iter_mut().find(|bench| bench.worker == holder && bench.free > 0);
            if let Some(bench) = bench.filter(|_| seats[rank].is_none()) {
                seats[rank] = Some(take(bench, &mut on_host).1);
            }
        }
        let mut rest = Vec::new();
        for _ in seats.iter().filter(|seat| seat.is_none()) {
            let open = benches.iter_mut().filter(|bench| bench.free > 0);
            let best = match gang.shape.spread {
                true => open.min_by_key(|bench| (on_host[bench.host], bench.taken)),
                false => open.min_by_key(|bench| {
                    (on_host[bench.host] == 0, Reverse(host_room[bench.host]), bench.host, bench.taken)
                }),
            };
            rest.extend(best.map(|bench| take(bench, &mut on_host)));
        }
        rest.sort_unstable();
        let mut rest = rest.into_iter().map(|(_, worker)| worker);
        seats.into_iter().filter_map(|seat| seat.or_else(|| rest.next())).collect()
    }

    /// The bytes that each rank has to itself on each worker, most first.
    fn pulls(&self, gang: &Gang) -> Vec<(Reverse<u64>, usize, WorkerIndex)> {
        let inputs = |rank: &TaskIndex| self.tasks[*rank].inputs.iter().map(|edge| edge.task);
        let mut users = FxHashMap::<TaskIndex, (usize, usize)>::default();
        for (rank, task) in (1..).zip(&gang.ranks) {
            for input in inputs(task) {
                let (count, last) = users.entry(input).or_default();
                *count += usize::from(std::mem::replace(last, rank) != rank);
            }
        }
        let mut bytes = FxHashMap::<(usize, WorkerIndex), u64>::default();
        for (rank, task) in gang.ranks.iter().enumerate() {
            for input in inputs(task).filter(|input| users[input].0 < gang.ranks.len().max(2)) {
                let input = &self.tasks[input];
                let is_argument = self.functions[input.function].function.runtime == Runtime::Constant;
                let Some(stored) = input.stored().filter(|_| !is_argument) else { continue };
                // A resident value may be unable to move.
                let weight = if stored.resident { 1 << 48 } else { stored.size_bytes.max(1) };
                for &holder in &stored.replicas {
                    let sum = bytes.entry((rank, holder)).or_default();
                    *sum = sum.saturating_add(weight);
                }
            }
        }
        let mut pulls: Vec<_> = bytes.into_iter().map(|((rank, at), sum)| (Reverse(sum), rank, at)).collect();
        pulls.sort_unstable();
        pulls
    }

    /// What each rank is told.
    pub(super) fn places(&self, gang: &Gang, token: GangToken, seats: &[WorkerIndex]) -> Vec<Rank> {
        let hosts: Arc<[RankHost]> = seats.iter().map(|worker| self.host_of(*worker)).collect();
        let mut counts = FxHashMap::<&RankHost, u32>::default();
        let mut next_on = |host| {
            let count = counts.entry(host).or_default();
            std::mem::replace(count, *count + 1)
        };
        let local_ranks: Vec<u32> = hosts.iter().map(&mut next_on).collect();
        let known_to = |rank: usize| match gang.shape.topology {
            Topology::Mesh => hosts.clone(),
            Topology::Star => {
                let mut only_own = vec![RankHost::default(); hosts.len()];
                only_own[rank] = hosts[rank].clone();
                only_own.into()
            }
        };
        let place = |(rank, local_rank): (usize, u32)| Rank {
            token,
            rank: rank as u32,
            size: seats.len() as u32,
            local_rank,
            local_size: counts[&hosts[rank]],
            hosts: known_to(rank),
            topology: gang.shape.topology,
            framework: gang.shape.framework.clone(),
        };
        local_ranks.into_iter().enumerate().map(place).collect()
    }
}
