use std::sync::{
    Arc, Barrier,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use whimbrel_collective::{Communicator, Error, Op};
use whimbrel_protocol::{Secret, message::Topology};

use crate::rig::{Rig, TOPOLOGIES, echo, in_gangs};

#[test]
fn one_odd_call_fails_all_ranks_and_leaves_them_in_step() {
    type Call = fn(&mut Communicator) -> Result<(), Error>;
    let odd_calls: [Call; 6] = [
        |comm| comm.barrier(),
        |comm| comm.broadcast(1, 0).map(drop),
        |comm| comm.allreduce(&[1i64; 3], Op::Max).map(drop),
        |comm| comm.allreduce(&[1u64; 3], Op::Sum).map(drop),
        |comm| comm.allreduce(&[1i64; 100_000], Op::Sum).map(drop),
        |comm| comm.allgather(&1).map(drop),
    ];
    in_gangs(&[2, 7], |comm| {
        for odd in odd_calls {
            let called =
                if comm.rank() == 1 { odd(comm) } else { comm.allreduce(&[1i64; 3], Op::Sum).map(drop) };
            let Err(Error::Mismatch(text)) = called else { panic!("{called:?}") };
            assert!(
                text.starts_with("rank 0 called allreduce(sum) of 3 int64, and rank 1 called "),
                "{text}"
            );
        }
        assert_eq!(comm.allreduce(&[1], Op::Sum).unwrap(), [comm.size()]);
    });
}

#[test]
fn a_call_that_one_rank_cannot_make_fails_all() {
    in_gangs(&[3], |comm| {
        let error = comm.broadcast(0, if comm.rank() == 2 { 3 } else { 0 }).unwrap_err();
        assert_eq!(matches!(error, Error::Invalid(_)), comm.rank() == 2);
        assert!(error.to_string().contains("a gang of 3 has no rank 3"), "{error}");
        assert!(matches!(comm.allreduce(&[1.0], Op::Xor), Err(Error::Invalid(_))));
        comm.barrier().unwrap();
    });
}

#[test]
fn a_rank_that_returns_fails_the_calls_of_all_others() {
    for (topology, calls_before) in TOPOLOGIES.into_iter().flat_map(|topology| [(topology, 0), (topology, 1)])
    {
        // No rank ends before all have failed: they must hear of it through ranks that live on.
        let all_failed = Barrier::new(8);
        Rig::new().gang(9, topology, |comm| {
            (0..calls_before).for_each(|_| comm.barrier().unwrap());
            if comm.rank() != 4 {
                let first = echo(comm.allreduce(&[1; 50_000], Op::Sum));
                assert!(topology == Topology::Star || first.contains("rank 4 has ended"), "{first}");
                assert_eq!(echo(comm.barrier()), first);
                all_failed.wait();
            }
        });
    }
}

#[test]
fn a_cancelled_call_ends_and_so_do_those_of_its_peers() {
    for topology in TOPOLOGIES {
        let cancelled = Barrier::new(2);
        Rig::new().gang(2, topology, |comm| {
            let stop = Arc::new(AtomicBool::new(false));
            let asked = stop.clone();
            comm.stop_when(move || asked.load(SeqCst));
            comm.barrier().unwrap();
            if comm.rank() == 0 {
                stop.store(true, SeqCst);
                assert!(matches!(comm.barrier(), Err(Error::Cancelled)));
            }
            cancelled.wait();
            if comm.rank() == 1 {
                // Rank 0 had answered the first of these before it was cancelled.
                assert!(echo(comm.barrier().and_then(|()| comm.barrier())).contains("rank 0"));
            }
        });
    }
}

#[test]
fn a_mesh_outlives_its_hub_and_a_star_fails_with_it() {
    for topology in TOPOLOGIES {
        let (rig, together) = (Rig::new(), Barrier::new(3));
        rig.gang(3, topology, |comm| {
            comm.barrier().unwrap();
            if together.wait().is_leader() {
                rig.kill_hub();
            }
            together.wait();
            assert_eq!(comm.barrier().is_ok(), topology == Topology::Mesh);
        });
    }
}

#[test]
fn a_first_call_waits_for_a_hub_that_is_away() {
    let (rig, waiting) = (Rig::new(), Arc::new(Barrier::new(2)));
    rig.kill_hub();
    rig.gang(2, Topology::Mesh, |comm| {
        if comm.rank() == 0 {
            let (waiting, first) = (waiting.clone(), AtomicBool::new(true));
            comm.stop_when(move || {
                if first.swap(false, SeqCst) {
                    waiting.wait();
                }
                false
            });
        } else {
            waiting.wait();
            rig.start_hub();
        }
        assert_eq!(comm.allgather(&comm.rank()).unwrap(), [0, 1]);
    });
}

#[test]
fn a_rank_with_another_secret_is_turned_away_at_once() {
    let rig = Rig::new();
    let mut spec = rig.spec(0, 2, Topology::Mesh);
    spec.secret = Secret::new("another");
    let error = Communicator::new(&spec).barrier().unwrap_err();
    assert!(error.to_string().contains("has a different secret"), "{error}");
}
