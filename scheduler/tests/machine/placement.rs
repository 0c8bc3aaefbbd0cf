use std::time::Duration;

use whimbrel_protocol::{HoldId, message::*};
use whimbrel_scheduler::machine::Event;

use crate::dialogue::Dialogue;

pub(crate) fn booking(name: &str, amount: f64) -> Options {
    Options {
        booking: Booking { resources: vec![(name.into(), amount)], ..Booking::default() },
        ..Options::default()
    }
}

#[test]
fn tasks_of_unknown_duration_only_fill_the_slots() {
    let mut talk = Dialogue::new(&[2, 1]);
    talk.roots(1..=10);
    assert_eq!((talk.assigned(0).len(), talk.assigned(1).len()), (2, 1));
}

#[test]
fn quick_tasks_are_sent_ahead_unless_their_results_are_large() {
    for (size_bytes, expected) in [(8, 100), (100 << 20, 1)] {
        let mut talk = Dialogue::new(&[1]);
        talk.run_first(1, 10, size_bytes);
        talk.roots(2..102);
        assert_eq!(talk.assigned(0).len(), expected);
    }
}

#[test]
fn quick_tasks_are_taken_back_from_behind_a_slow_one_and_move_only_once_returned() {
    let mut talk = Dialogue::new(&[1]);
    talk.run_first(1, 10, 8);
    talk.roots(2..=4);
    assert_eq!(talk.assigned(0), [2, 3, 4]);
    talk.running(0, 2, Duration::from_millis(20));
    assert_eq!(talk.taken_back(0), [4, 3]);
    talk.join(1, 2, &[]);
    assert_eq!(talk.assigned(1), [0; 0]);
    talk.end(0, 3, Outcome::Returned);
    assert_eq!((talk.assigned(0), talk.assigned(1)), (vec![], vec![3]));
}

#[test]
fn a_late_worker_gets_about_half_of_what_was_sent_ahead() {
    let mut talk = Dialogue::new(&[1]);
    talk.run_first(1, 100, 8);
    talk.roots(2..102);
    assert_eq!(talk.assigned(0).len(), 100);
    talk.join(1, 1, &[]);
    assert!((40..=50).contains(&talk.taken_back(0).len()));
}

#[test]
fn priority_goes_first_then_consumers_then_the_order_of_submission() {
    let mut talk = Dialogue::new(&[1]);
    talk.run_first(1, 1_000_000, 8);
    talk.roots(2..=4);
    talk.submit(Options::default(), [(5, vec![1])]);
    talk.submit(Options { priority: 1, ..Options::default() }, [(6, vec![])]);
    for task in [2, 6, 5, 3, 4] {
        assert_eq!(talk.assigned(0), [task]);
        talk.finish(0, task, 1_000_000, 8);
    }
}

#[test]
fn a_chain_follows_its_head_to_one_worker() {
    let mut talk = Dialogue::new(&[1, 1]);
    talk.run_first(1, 10, 8);
    talk.submit(Options::default(), (2..50).map(|task| (task, vec![task - 1])));
    let mut counts = [talk.assigned(0).len(), talk.assigned(1).len()];
    counts.sort_unstable();
    assert_eq!(counts, [0, 48]);
}

#[test]
fn a_task_goes_to_its_large_input_but_a_shared_input_does_not_draw_all() {
    let mut talk = Dialogue::new(&[1, 1]);
    talk.run_first(1, 1000, 1 << 30);
    talk.submit(Options::default(), [(2, vec![1]), (3, vec![1])]);
    assert_eq!((talk.assigned(0), talk.assigned(1)), (vec![2, 3], vec![]));
    talk.submit(Options::default(), (4..100).map(|task| (task, vec![1])));
    assert!(matches!(talk.assignments(1)[0].inputs[0].source, Source::Remote { .. }));
}

#[test]
fn resources_are_counted_and_a_request_that_fits_nowhere_blocks_no_other() {
    let mut talk = Dialogue::new(&[]);
    talk.join(0, 8, &[("GPU", 1.0)]);
    talk.submit(Options { priority: 9, ..booking("GPU", 2.0) }, [(1, vec![])]);
    talk.submit(booking("GPU", 0.1), (2..7).map(|task| (task, vec![])));
    talk.submit(booking("GPU", 0.6), [(7, vec![])]);
    talk.roots([8]);
    assert_eq!(talk.assigned(0), [2, 3, 4, 5, 6, 8]);
    talk.finish(0, 2, 1_000_000, 8);
    assert_eq!(talk.assigned(0), [7]);
    talk.join(1, 1, &[("GPU", 2.0)]);
    assert_eq!(talk.assigned(1), [1]);
}

#[test]
fn a_result_is_freed_once_nothing_holds_or_needs_it() {
    let mut talk = Dialogue::new(&[1]);
    talk.run_first(1, 10, 1000);
    talk.submit(Options::default(), [(2, vec![1])]);
    talk.ops(vec![Op::Release(vec![HoldId(1)])]);
    assert_eq!((talk.assigned(0), talk.freed(0)), (vec![2], vec![]));
    talk.finish(0, 2, 10, 1000);
    assert_eq!((talk.freed(0), talk.machine.task_count()), (vec![1], 2));
    talk.ops(vec![Op::Release(vec![HoldId(2)])]);
    assert_eq!((talk.freed(0), talk.machine.task_count()), (vec![2], 0));
}

#[test]
fn a_long_chain_is_failed_explained_and_forgotten_without_recursion() {
    const LENGTH: u64 = 100_000;
    let mut talk = Dialogue::new(&[]);
    talk.roots([1]);
    talk.submit(Options::default(), (2..=LENGTH).map(|task| (task, vec![task - 1])));
    assert!(talk.why(1000).ends_with("for t1, which waits for a worker: the cluster has none."));
    assert!(talk.why(LENGTH).contains("4095 steps back"));
    talk.ops(vec![Op::Cancel { holds: vec![HoldId(1)], force: false }]);
    assert_eq!(talk.failure(LENGTH).unwrap().kind, FailureKind::Cancelled);
    talk.ops(vec![Op::Release((1..=LENGTH).map(HoldId).collect())]);
    while talk.machine.is_behind() {
        talk.event(Event::Tick);
    }
    assert_eq!(talk.machine.task_count(), 0);
}
