//! Ranks, GPUs, and the executors that are dedicated to them. The worker has two GPUs.

use whimbrel_protocol::{
    TaskId,
    message::{GPU, Runtime},
};
use whimbrel_worker::machine::{Event, Lane};

use crate::dialogue::{Dialogue, Task, small, task};

const FIRST: Lane = Lane::Dedicated(0);

fn on_gpus(number: u64, amount: f64) -> Task {
    task(number).with(|options| options.booking.resources = vec![(GPU.into(), amount)])
}

#[test]
fn a_device_changes_hands_only_once_its_residents_are_saved_and_its_executor_has_died() {
    let mut d = Dialogue::new(2);
    d.assign([on_gpus(1, 1.0)]).expect(&["launch Dedicated(0) on [0]", "send 1"]);
    d.finish_resident(1).expect(&["finished 1", "keep 1"]);
    d.assign([on_gpus(2, 2.0), task(3)]).expect(&["evacuate 1", "send 3"]);
    d.feed([Event::Evacuated { lane: FIRST, task: TaskId(1), outcome: Ok(small()) }]);
    d.expect(&["keep 1", "close Dedicated(0)"]);
    d.die(FIRST, &[]).expect(&["launch Dedicated(1) on [0, 1]", "send 2"]);
}

#[test]
fn a_rust_task_waits_for_a_python_executor_to_leave_its_devices() {
    let mut d = Dialogue::new(1);
    d.assign([on_gpus(1, 2.0)]).finish(1).take();
    d.assign([on_gpus(2, 1.0).on(Runtime::Native)]).expect(&["close Dedicated(0)"]);
    d.die(FIRST, &[]).expect(&["send 2"]);
}

#[test]
fn a_rank_keeps_its_slot_while_it_fetches_and_its_executor_ends_with_it() {
    let mut d = Dialogue::new(1);
    let peer = d.peer("p");
    d.assign([task(5).in_gang().fetching(9, 8, &[peer]), task(2)]).expect(&["fetch [9] from inproc://p"]);
    d.arrive(9).expect(&["keep 9", "copied 9", "launch Dedicated(0) on []", "send 5"]);
    d.finish(5).expect(&["finished 5", "keep 5", "close Dedicated(0)", "send 2"]);
    assert_eq!(d.machine.inventory().ranks.len(), 1);
}

#[test]
fn a_rank_gives_up_its_slot_to_an_input_that_is_to_be_made_again_here() {
    let mut d = Dialogue::new(1);
    let peer = d.peer("p");
    d.assign([task(5).in_gang().fetching(9, 8, &[peer])]).take();
    d.assign([task(9)]).expect(&["returned 5", "send 9"]);

    let mut d = Dialogue::new(1);
    let peer = d.peer("p");
    d.assign([task(9), task(5).in_gang().fetching(9, 8, &[peer])]).expect(&["returned 5", "send 9"]);
}

#[test]
fn a_rank_runs_again_though_its_last_result_is_here() {
    let mut d = Dialogue::new(1);
    d.assign([task(1).in_gang()]).finish(1).take();
    d.assign([task(1).in_gang()]).expect(&["drop 1", "launch Dedicated(1) on []", "send 1"]);
}

#[test]
fn a_rank_that_will_not_stop_costs_only_its_own_executor() {
    let mut d = Dialogue::new(2);
    d.assign([task(1).in_gang(), task(2)]).start(1).start(2).take();
    d.stop(1).wait_ms(2000).skip_running().expect(&["interrupt 1", "kill Dedicated(0)"]);
    d.die(FIRST, &[1]).expect(&["returned 1"]);
}

#[test]
fn an_executor_that_cannot_start_fails_its_task() {
    let mut d = Dialogue::new(1);
    d.assign([on_gpus(1, 1.0)]).take();
    d.die(FIRST, &[]).expect(&["crashed 1 alone: the executor was killed by SIGSEGV"]);
}

#[test]
fn a_task_is_not_charged_when_an_executor_that_has_served_dies_before_it_starts() {
    let mut d = Dialogue::new(1);
    d.assign([on_gpus(1, 1.0)]).finish(1).assign([on_gpus(2, 1.0)]).take();
    d.die(FIRST, &[]).expect(&["launch Dedicated(1) on [0]", "send 2"]);
}
