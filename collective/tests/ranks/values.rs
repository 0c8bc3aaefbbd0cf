use whimbrel_collective::Op;

use crate::rig::{Rig, TOPOLOGIES, in_gangs};

fn noise(seed: u32, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251u32).map(|at| (at * 7 + seed * 13) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

#[test]
fn two_ranks_share_a_text_and_a_sum() {
    in_gangs(&[2], |comm| {
        let text = if comm.rank() == 0 { "test1234" } else { "" };
        assert_eq!(comm.broadcast(text.to_owned(), 0).unwrap(), "test1234");
        assert_eq!(comm.allreduce(&[1, 2, 3], Op::Sum).unwrap(), [2, 4, 6]);
    });
}

#[test]
fn sums_are_right_by_roll_tree_and_ring() {
    in_gangs(&[1, 2, 3, 5, 8], |comm| {
        let (rank, size) = (u64::from(comm.rank()), u64::from(comm.size()));
        for len in [0, 1, 7, 2047, 2048 * size + 3] {
            let values: Vec<_> = (0..len).map(|at| at * 10 + rank).collect();
            let sums = comm.allreduce(&values, Op::Sum).unwrap();
            assert!(sums.into_iter().eq((0..len).map(|at| at * 10 * size + size * (size - 1) / 2)));
        }
    });
}

#[test]
fn a_last_round_of_the_ring_may_have_fewer_numbers_than_ranks() {
    in_gangs(&[3], |comm| {
        let values: Vec<_> = (0..3 * 65536 + 1u64).collect();
        let sums = comm.allreduce(&values, Op::Sum).unwrap();
        assert!(sums.into_iter().eq(values.iter().map(|value| value * 3)));
    });
}

#[test]
fn every_rank_gets_the_same_bits_where_order_matters() {
    for topology in TOPOLOGIES {
        let sums = Rig::new().gang(5, topology, |comm| {
            let scale = [1e16, 0.1, -1e16, 3.3, 1e-3][comm.rank() as usize];
            [3, 1000, 12_000].map(|len| {
                let values: Vec<_> = (0..len).map(|at| scale * (f64::from(at) + 0.7)).collect();
                comm.allreduce(&values, Op::Sum).unwrap().into_iter().map(f64::to_bits).collect::<Vec<_>>()
            })
        });
        assert!(sums.iter().all(|sum| *sum == sums[0]));
    }
}

#[test]
fn any_root_broadcasts_any_length() {
    in_gangs(&[1, 2, 3, 6], |comm| {
        for root in 0..comm.size() {
            for len in [0, 17, 20_001, (comm.size() as usize) << 19 | 5] {
                let bytes = noise(root, len);
                let given = if comm.rank() == root { &bytes[..] } else { b"ignored" };
                let received = comm.broadcast_bytes(given, root).unwrap();
                assert!(received == (comm.rank() != root).then_some(bytes));
            }
        }
    });
}

#[test]
fn allgather_takes_small_and_large_values_together() {
    in_gangs(&[1, 2, 3, 7], |comm| {
        let value = |rank: u32| noise(rank, [1_200_003, 0, 9, 40_000][rank as usize % 4]);
        let all = comm.allgather_bytes(&value(comm.rank())).unwrap();
        assert!(all.into_iter().eq((0..comm.size()).map(value)));
        assert!(comm.allgather(&comm.rank()).unwrap().into_iter().eq(0..comm.size()));
    });
}

#[test]
fn nobody_passes_a_barrier_before_all_have_reached_it() {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
    for topology in TOPOLOGIES {
        let arrivals = AtomicU32::new(0);
        Rig::new().gang(11, topology, |comm| {
            for round in 1..=30 {
                arrivals.fetch_add(1, SeqCst);
                comm.barrier().unwrap();
                assert!(arrivals.load(SeqCst) >= round * 11);
            }
        });
    }
}
