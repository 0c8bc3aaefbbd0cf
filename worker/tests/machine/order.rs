//! What starts when.

use whimbrel_protocol::message::Runtime;
use whimbrel_worker::{
    executor::MAX_JOBS,
    machine::{Event, Report},
};

use crate::dialogue::{Dialogue, task};

#[test]
fn slow_tasks_fill_the_slots_in_order_of_precedence() {
    let mut d = Dialogue::new(2);
    d.assign([4, 2, 3].map(task)).expect(&["send 2", "send 3"]);
    d.assign([task(1)]).expect(&[]);
    d.finish(3).expect(&["finished 3", "keep 3", "send 1"]);
}

#[test]
fn a_wide_task_is_not_overtaken_while_it_waits_for_its_slots() {
    let mut d = Dialogue::new(2);
    d.assign([task(1), task(2).with(|options| options.booking.slots = 2), task(3)]).expect(&["send 1"]);
    d.finish(1).expect(&["finished 1", "keep 1", "send 2"]);
    d.finish(2).expect(&["finished 2", "keep 2", "send 3"]);
}

#[test]
fn a_suspect_runs_with_nothing_beside_it_and_says_when_it_starts() {
    let mut d = Dialogue::new(4);
    d.assign([task(1), task(2).alone(), task(3)]).expect(&["send 1"]);
    d.finish(1).expect(&["finished 1", "keep 1", "send 2"]);
    d.start(2).expect(&["running 2 0ns"]);
    d.finish(2).expect(&["finished 2", "keep 2", "send 3"]);
}

#[test]
fn a_suspect_that_could_end_the_worker_is_announced_before_it_is_sent() {
    Dialogue::new(1).assign([task(1).on(Runtime::Native).alone()]).expect(&["running 1 0ns", "send 1"]);
}

#[test]
fn quick_tasks_are_sent_ahead_and_refilled_in_batches() {
    let mut d = Dialogue::new(1);
    d.assign((1..=9).map(|n| task(n).taking_us(1500))).expect(&["send 1", "send 2", "send 3", "send 4"]);
    d.finish_in(1, 1500).expect(&["finished 1", "keep 1"]);
    d.finish_in(2, 1500).expect(&["finished 2", "keep 2", "send 5", "send 6"]);
}

#[test]
fn an_executor_is_never_sent_more_than_its_table_holds() {
    let mut d = Dialogue::new(64);
    assert_eq!(d.assign_unchecked((0..5000).map(|n| task(n).taking_us(1))).take().len(), MAX_JOBS);
}

#[test]
fn nothing_is_sent_ahead_across_runtimes_or_behind_a_slow_task() {
    let mut d = Dialogue::new(1);
    d.assign([task(1).taking_us(10), task(2).on(Runtime::Native).taking_us(10)]).expect(&["send 1"]);
    let mut d = Dialogue::new(1);
    d.assign([task(1), task(2).taking_us(10)]).expect(&["send 1"]);
}

#[test]
fn what_waits_behind_a_task_that_turns_slow_is_withdrawn_and_reordered() {
    let mut d = Dialogue::new(1);
    d.assign([5, 6].map(|n| task(n).taking_us(10))).expect(&["send 5", "send 6"]);
    d.start(5).wait_ms(20).expect(&["running 5 20ms", "withdraw 6"]);
    d.report(&[6], Report::Withdrawn).assign([task(1).taking_us(10)]).expect(&[]);
    d.wait_ms(70).expect(&["running 5 40ms", "running 5 80ms"]);
    d.finish_in(5, 90_000).expect(&["finished 5", "keep 5", "send 1"]);
}

#[test]
fn a_queue_sized_by_a_wrong_estimate_is_withdrawn() {
    let mut d = Dialogue::new(1);
    d.assign([1, 2, 3].map(|n| task(n).taking_us(10))).take();
    d.finish_in(1, 15_000).expect(&["finished 1", "keep 1", "withdraw 3", "withdraw 2"]);
}

#[test]
fn a_task_is_taken_back_only_if_it_has_not_started() {
    let mut d = Dialogue::new(1);
    d.assign([task(1).taking_us(10), task(2).taking_us(10), task(3)]).expect(&["send 1", "send 2"]);
    d.take_back(3).expect(&["returned 3"]);
    d.take_back(2).expect(&["withdraw 2"]).report(&[2], Report::Withdrawn).expect(&["returned 2"]);
    d.take_back(1).expect(&["withdraw 1"]).start(1).take_back(1).expect(&[]);
    d.finish(1).expect(&["finished 1", "keep 1"]);
}

#[test]
fn a_task_that_secedes_gives_up_its_slot() {
    let mut d = Dialogue::new(1);
    d.assign([1, 2, 3].map(task)).expect(&["send 1"]);
    d.report(&[1], |ticket| Report::Seceded { ticket, seceded: true }).expect(&["seceded 1 true", "send 2"]);
    d.report(&[1], |ticket| Report::Seceded { ticket, seceded: false }).expect(&["seceded 1 false"]);
    d.finish(2).expect(&["finished 2", "keep 2"]);
    d.finish(1).expect(&["finished 1", "keep 1", "send 3"]);
}

#[test]
fn a_constant_takes_no_slot() {
    let mut d = Dialogue::new(1);
    d.assign([task(1)]).assign([task(2).on(Runtime::Constant)]).expect(&["send 1", "send 2"]);
    d.finish(2).expect(&["finished 2", "keep 2"]);
}

#[test]
fn nothing_starts_while_the_store_is_congested() {
    let mut d = Dialogue::new(1);
    d.feed([Event::Congested(true)]).assign([task(1)]).expect(&[]);
    d.feed([Event::Congested(false)]).expect(&["send 1"]);
}
