//! Chains, fetches, and inputs that never come.

use whimbrel_protocol::{
    TaskId,
    message::{Failure, FailureKind, ResultInfo, Runtime, ToWorker},
};
use whimbrel_worker::machine::{Event, Report};

use crate::dialogue::{Dialogue, Task, small, task};

fn chain() -> [Task; 3] {
    [task(1), task(2).after(1), task(3).after(2)].map(|task| task.taking_us(10))
}

#[test]
fn a_quick_chain_goes_to_the_executor_in_one_batch() {
    Dialogue::new(1).assign(chain()).expect(&["send 1", "send 2 behind 1", "send 3 behind 2"]);
}

#[test]
fn followers_leave_the_other_slots_to_others() {
    let mut d = Dialogue::new(2);
    d.assign(chain()).take();
    d.assign([task(4)]).expect(&["send 4"]);
}

#[test]
fn few_tasks_are_sent_ahead_when_their_inputs_must_be_copied() {
    let mut d = Dialogue::new(1);
    let result = ResultInfo { size_bytes: 200_000, ..small() };
    d.feed([Event::Arrived { fetch: None, task: TaskId(0), result }]).take();
    assert_eq!(d.assign((1..100).map(|n| task(n).after(0).taking_us(1))).take().len(), 29);
}

#[test]
fn a_rust_task_waits_until_its_input_is_stored() {
    let mut d = Dialogue::new(2);
    d.assign([task(1).taking_us(10), task(2).after(1).on(Runtime::Native).taking_us(10)]).expect(&["send 1"]);
    d.finish_in(1, 10).expect(&["finished 1", "keep 1", "send 2"]);
}

#[test]
fn a_bounced_follower_is_sent_again_with_its_input() {
    let mut d = Dialogue::new(1);
    d.assign(chain()).take();
    d.finish_in(1, 10).report(&[2, 3], Report::Bounced).expect(&["finished 1", "keep 1", "send 2"]);
    d.finish_in(2, 10).expect(&["finished 2", "keep 2", "send 3"]);
}

#[test]
fn the_followers_of_a_failure_are_returned() {
    let mut d = Dialogue::new(1);
    d.assign(chain()).take();
    d.fail(1).expect(&["failed 1 Raised", "withdraw 2"]);
    d.report(&[2], Report::Withdrawn).expect(&["returned 2", "withdraw 3"]);
    d.report(&[3], Report::Bounced).expect(&["returned 3"]);
}

#[test]
fn a_long_chain_is_returned_without_recursion() {
    let mut d = Dialogue::new(1);
    d.assign([task(0)]).assign_unchecked((1..50_000).map(|n| task(n).after(n - 1))).expect(&["send 0"]);
    assert_eq!(d.fail(0).take().len(), 50_000);
}

#[test]
fn a_task_whose_local_input_is_absent_or_freed_is_returned() {
    let mut d = Dialogue::new(1);
    d.assign([task(2).after(1), task(9).after(9)]).expect(&["returned 2", "returned 9"]);
    d.assign([task(1)]).finish(1).assign([task(3), task(4).after(1)]).take();
    d.say(ToWorker::Free(vec![TaskId(1)])).expect(&["drop 1", "returned 4"]);
}

#[test]
fn a_task_whose_result_is_here_finishes_at_once() {
    let mut d = Dialogue::new(1);
    d.feed([Event::Arrived { fetch: None, task: TaskId(1), result: small() }])
        .expect(&["keep 1", "copied 1"]);
    d.feed([Event::Arrived { fetch: None, task: TaskId(1), result: small() }]).expect(&[]);
    d.assign([task(1)]).expect(&["finished 1"]);
}

#[test]
fn inputs_are_fetched_once_in_one_request_for_each_holder() {
    let mut d = Dialogue::new(2);
    let a = d.peer("a");
    d.assign([task(5).fetching(1, 8, &[a]).fetching(2, 8, &[a]), task(6).fetching(1, 8, &[a])]);
    d.expect(&["fetch [1, 2] from inproc://a"]);
    d.arrive(1).expect(&["keep 1", "copied 1", "send 6"]);
    d.arrive(2).end_fetch().expect(&["keep 2", "copied 2", "send 5"]);
}

#[test]
fn large_inputs_are_fetched_one_at_a_time() {
    let mut d = Dialogue::new(1);
    let (a, b) = (d.peer("a"), d.peer("b"));
    d.assign([task(5).fetching(1, 1 << 30, &[a]).fetching(2, 1 << 30, &[b])])
        .expect(&["fetch [1] from inproc://a"]);
    d.arrive(1).end_fetch().expect(&["keep 1", "copied 1", "fetch [2] from inproc://b"]);
}

#[test]
fn every_holder_is_tried_and_the_consumer_is_returned_after_a_pause() {
    let mut d = Dialogue::new(1);
    let (a, b) = (d.peer("a"), d.peer("b"));
    d.assign([task(5).fetching(1, 8, &[a, b])]).expect(&["fetch [1] from inproc://a"]);
    d.say(ToWorker::PeerGone(a)).expect(&["abort", "fetch [1] from inproc://b"]);
    d.end_fetch().wait_ms(99).expect(&[]).wait_ms(1).expect(&["returned 5"]);
    assert!(d.machine.is_empty());
}

#[test]
fn a_value_that_will_not_serialise_fails_those_who_asked() {
    let mut d = Dialogue::new(1);
    let a = d.peer("a");
    d.assign([task(5).fetching(1, 8, &[a]), task(6).after(5)]);
    d.say(ToWorker::Copy { task: TaskId(1), size_bytes: 8, holders: vec![a] }).take();
    let failure = Failure::shared(FailureKind::Raised, "cannot pickle");
    d.feed([Event::Unfetchable { fetch: d.last_fetch, task: TaskId(1), failure }]);
    d.expect(&["not copied 1 true", "failed 5 Raised", "returned 6"]);
}

#[test]
fn a_result_that_is_being_made_here_is_not_taken_from_a_peer() {
    let mut d = Dialogue::new(1);
    let a = d.peer("a");
    d.assign([task(5).fetching(1, 8, &[a])])
        .assign([task(1)])
        .expect(&["fetch [1] from inproc://a", "send 1"]);
    d.arrive(1).end_fetch().expect(&[]);
    d.finish(1).expect(&["finished 1", "keep 1", "send 5"]);
}
