use whimbrel_protocol::message::*;
use whimbrel_scheduler::machine::Event;

use crate::rig::{Rig, lock, semaphore};

fn parts(names: &str, count: u64) -> Ask {
    Ask::Acquire {
        resources: names.chars().map(|name| Resource::Part(name.into())).collect(),
        count,
        leases: 1,
    }
}

#[test]
fn a_semaphore_admits_its_number_and_then_its_waiters_in_order() {
    let mut rig = Rig::new();
    let calls = [0, 0, 2, 1].map(|client| rig.call(client, semaphore(2)));
    assert_eq!(calls.map(|call| rig.has_won(call)), [true, true, false, false]);
    assert!(rig.release(calls[1]));
    assert_eq!(calls.map(|call| rig.has_won(call)), [true, true, true, false]);
    assert!(matches!(rig.ask(0, semaphore(3)), Answer::Conflict(_)));
    assert_eq!(rig.ask(0, Ask::Dissolve { semaphore: "s".into() }), Answer::Count(2));
    assert!(rig.replies[&calls[3]].is_err());
    assert_eq!(rig.ask(0, semaphore(3)), Answer::Done);
}

#[test]
fn a_multi_lock_takes_all_or_none_and_is_not_starved() {
    let mut rig = Rig::new();
    let [first, both, later, other] =
        [("a", 1), ("ab", 2), ("b", 1), ("abc", 1)].map(|(names, count)| rig.call(0, parts(names, count)));
    assert_eq!([first, both, later, other].map(|call| rig.has_won(call)), [true, false, false, true]);
    rig.release(first);
    assert!(rig.has_won(both) && !rig.has_won(later));
    rig.release(both);
    assert!(rig.has_won(later));
}

#[test]
fn a_lock_outlasts_a_short_break_and_ends_after_a_long_one() {
    let mut rig = Rig::new();
    let [held, waiting] = [0, 1].map(|client| rig.call(client, lock()));
    rig.unlink(0);
    rig.pass(2.9);
    rig.link(0);
    rig.pass(5.0);
    assert!(!rig.has_won(waiting));
    rig.unlink(0);
    rig.pass(3.0);
    assert!(rig.has_won(waiting));
    rig.link(0);
    // Had the first reply been lost, the call would now wait like any other.
    rig.repeat(held, lock());
    assert!(!rig.has_won(held) && !rig.release(held));
}

#[test]
fn a_lock_ends_when_its_holder_falls_silent() {
    let mut rig = Rig::new();
    let [_, waiting] = [0, 1].map(|client| rig.call(client, lock()));
    rig.pass(20.0);
    rig.post(0, Coordinate::Renew);
    rig.pass(29.0);
    rig.post(1, Coordinate::Renew);
    assert!(!rig.has_won(waiting));
    rig.pass(1.0);
    assert!(rig.has_won(waiting));
}

#[test]
fn a_waiter_that_is_away_is_passed_and_keeps_its_place() {
    let mut rig = Rig::new();
    let [held, away, next, last] = [0, 1, 2, 0].map(|client| rig.call(client, lock()));
    rig.unlink(1);
    rig.release(held);
    rig.link(1);
    rig.repeat(away, lock());
    assert!(rig.release(next));
    assert!(rig.has_won(away) && !rig.has_won(last));
}

#[test]
fn a_release_waits_for_a_full_disk_and_is_not_refused() {
    let mut rig = Rig::new();
    let [held, waiting] = [0, 1].map(|client| rig.call(client, lock()));
    rig.commits = false;
    rig.event(Event::JournalFailing("the disk is full".into()));
    rig.call(0, Ask::Release(Ticket(held.1)));
    assert!(!rig.has_won(waiting));
    rig.commit();
    assert!(rig.has_won(waiting));
}

#[test]
fn a_lock_that_was_won_too_late_passes_on() {
    let mut rig = Rig::new();
    let [late, next, last] = [0, 1, 2].map(|client| rig.call(client, lock()));
    rig.withdraw(late, true);
    assert!(rig.has_won(next));
    rig.say(1, FromClient::Goodbye);
    assert!(rig.has_won(last));
}

#[test]
fn a_restarted_scheduler_keeps_a_lock_for_a_holder_that_comes_back() {
    for (from_snapshot, comes_back) in [(false, true), (true, true), (true, false)] {
        let mut rig = Rig::new();
        rig.call(0, lock());
        rig.restart(from_snapshot);
        rig.link(1);
        let waiting = rig.call(1, lock());
        rig.pass(9.0);
        assert!(!rig.has_won(waiting));
        if comes_back {
            rig.link(0);
        }
        rig.pass(2.0);
        assert_eq!(rig.has_won(waiting), !comes_back);
    }
}
