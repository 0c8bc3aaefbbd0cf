//! Stops, crashes, memory, and links that break.

use std::time::Duration;

use whimbrel_protocol::{
    Attempt, ClusterId, FunctionId, TaskId,
    message::{Failure, FailureKind, Runtime, ToWorker},
};
use whimbrel_worker::machine::{Event, Lane, Report};

use crate::dialogue::{Dialogue, Task, task};

fn limited(number: u64) -> Task {
    task(number).with(|options| options.time_limit = Some(Duration::from_secs(1)))
}

#[test]
fn only_a_task_that_had_started_is_charged_with_a_crash() {
    let mut d = Dialogue::new(1);
    d.assign([1, 2].map(|n| task(n).taking_us(10))).take();
    d.die(Lane::Python, &[1]);
    d.expect(&["crashed 1 alone: the executor was killed by SIGSEGV", "launch Python", "send 2"]);
}

#[test]
fn tasks_that_crash_together_are_not_alone() {
    let mut d = Dialogue::new(2);
    d.assign([1, 2].map(task)).take();
    d.die(Lane::Python, &[1, 2]).expect(&["crashed 1", "crashed 2", "launch Python"]);
}

#[test]
fn residents_are_lost_with_their_executor_and_other_results_are_not() {
    let mut d = Dialogue::new(1);
    d.assign([task(1)]).finish(1).assign([task(2)]).finish_resident(2).assign([task(3).after(2)]).take();
    d.die(Lane::Python, &[]).expect(&["lost [2]", "drop 2", "returned 3", "launch Python"]);
    assert_eq!(d.machine.inventory().results.len(), 1);
}

#[test]
fn what_interrupted_code_returns_reaches_nobody() {
    let mut d = Dialogue::new(1);
    d.assign([task(1), task(2).after(1)].map(|task| task.taking_us(10))).start(1).take();
    d.stop(1).expect(&["withdraw 2", "interrupt 1"]).report(&[2], Report::Withdrawn).expect(&[]);
    d.finish(1).expect(&["returned 1", "returned 2"]);
}

#[test]
fn a_stop_that_races_with_the_start_interrupts() {
    let mut d = Dialogue::new(1);
    d.assign([task(1)]).stop(1).expect(&["send 1", "withdraw 1"]);
    d.start(1).expect(&["interrupt 1"]).fail(1).expect(&["returned 1"]);
}

#[test]
fn code_that_ignores_a_stop_costs_its_executor_and_no_bystander_is_charged() {
    let mut d = Dialogue::new(2);
    d.assign([1, 2, 3].map(task)).start(1).start(2).stop(1).expect(&["send 1", "send 2", "interrupt 1"]);
    d.wait_ms(1999).skip_running().expect(&[]).wait_ms(1).expect(&["kill Python"]);
    d.die(Lane::Python, &[1, 2]).expect(&["returned 1", "returned 2", "launch Python", "send 3"]);
}

#[test]
fn a_time_limit_counts_from_the_start() {
    let mut d = Dialogue::new(1);
    d.assign([limited(1)]).wait_ms(5000).expect(&["send 1"]);
    d.start(1).wait_ms(999).skip_running().expect(&[]).wait_ms(1).expect(&["interrupt 1"]);
    d.finish(1).expect(&["failed 1 TimeLimit"]);
}

#[test]
fn an_executor_with_actors_is_killed_only_for_a_time_limit() {
    let mut d = Dialogue::new(2);
    d.assign([task(1).with(|options| options.actor = true)]).finish_resident(1).take();
    d.assign([task(2)]).start(2).stop(2).wait_ms(60_000).skip_running().expect(&["send 2", "interrupt 2"]);
    d.assign([limited(3)]).start(3).wait_ms(3000).skip_running().expect(&[
        "send 3",
        "interrupt 3",
        "kill Python",
    ]);
    d.die(Lane::Python, &[2, 3]);
    d.expect(&["lost [1]", "drop 1", "returned 2", "failed 3 TimeLimit", "launch Python"]);
}

#[test]
fn a_rust_function_is_only_asked_to_stop() {
    let mut d = Dialogue::new(1);
    d.assign([task(1).on(Runtime::Native)]).start(1).stop(1).wait_ms(60_000);
    d.skip_running().expect(&["send 1", "interrupt 1"]);
}

#[test]
fn an_executor_that_cannot_start_fails_its_tasks_and_is_tried_again_later() {
    let mut d = Dialogue::new(1);
    d.wait_ms(10_000).die(Lane::Python, &[]).assign([1, 2].map(task)).expect(&["launch Python", "send 1"]);
    d.die(Lane::Python, &[]).die(Lane::Python, &[]).expect(&["launch Python", "send 1"].repeat(2));
    d.die(Lane::Python, &[]).expect(&["failed 1 Crashed", "failed 2 Crashed"]);
    d.wait_ms(60_000).expect(&[]).assign([task(3)]).expect(&["launch Python", "send 3"]);
}

#[test]
fn a_task_that_outgrows_the_limit_crashes_with_that_cause() {
    let mut d = Dialogue::new(1);
    d.assign([task(1)]).feed([Event::OverLimit(Failure::shared(FailureKind::Memory, "memory"))]);
    d.die(Lane::Python, &[1]).expect(&["send 1", "kill Python", "crashed 1 alone: memory", "launch Python"]);
}

#[test]
fn an_executor_that_leaked_is_replaced_between_tasks() {
    let mut d = Dialogue::new(1);
    d.assign([1, 2].map(task)).start(1).feed([Event::Heavy(true)]).wait_ms(5000);
    d.skip_running().expect(&["send 1"]);
    d.finish(1).expect(&["finished 1", "keep 1"]).wait_ms(200).expect(&["kill Python"]);
    d.die(Lane::Python, &[]).expect(&["launch Python", "send 2"]);
}

#[test]
fn an_executor_that_lets_go_of_its_memory_is_kept() {
    let mut d = Dialogue::new(1);
    d.assign([1, 2].map(task)).start(1).feed([Event::Heavy(true)]).finish(1).take();
    d.wait_ms(10).feed([Event::Heavy(false)]).wait_ms(1000).expect(&["send 2"]);
}

#[test]
fn an_executor_that_is_heavy_from_its_start_is_not_replaced_again_and_again() {
    let mut d = Dialogue::new(1);
    d.feed([Event::Heavy(true)]).wait_ms(60_000).expect(&[]);
    d.assign([task(1)]).expect(&["send 1"]);
}

#[test]
fn a_restart_returns_everything_and_replaces_both_executors() {
    let mut d = Dialogue::new(1);
    d.assign([1, 2].map(task)).start(1).take();
    d.say(ToWorker::Restart).expect(&["kill Python", "kill Native", "returned 1", "returned 2"]);
    d.finish(1).die(Lane::Python, &[]).expect(&["launch Python"]);
    d.die(Lane::Native, &[]).expect(&["launch Native", "restarted"]);
}

#[test]
fn the_inventory_and_the_reports_after_it_cover_a_broken_link_exactly() {
    let mut d = Dialogue::new(4);
    d.assign([1, 2, 3, 4].map(task)).start(4).take();
    d.feed([Event::LinkLost]).finish(1).fail(2).feed([Event::Leave]).wait_ms(30).expect(&["keep 1"]);
    let inventory = d.machine.inventory();
    assert_eq!((inventory.results.len(), inventory.attempts.len(), inventory.unsettled.len()), (1, 2, 1));

    d.feed([Event::Dialled]).finish(3).expect(&["keep 3"]);
    d.welcome(d.cluster).expect(&["finished 3", "versions", "running 4 30ms", "leaving", "heartbeat"]);
    d.say(ToWorker::Settled { task: TaskId(2), attempt: Attempt(0) });
    assert_eq!(d.machine.inventory().unsettled, []);
}

#[test]
fn nothing_of_one_cluster_reaches_the_next() {
    let mut d = Dialogue::new(2);
    let a = d.peer("a");
    d.assign([task(1), task(2), task(3).fetching(9, 8, &[a])]).feed([Event::LinkLost, Event::Dialled]);
    d.finish(1).take();
    d.welcome(ClusterId::random());
    d.expect(&["kill Python", "kill Native", "abort", "drop 1", "forget", "versions", "heartbeat"]);
    d.arrive(9).assign([task(2)]).finish(2).expect(&[]);
    d.die(Lane::Python, &[]).die(Lane::Native, &[]).expect(&["launch Python", "launch Native", "send 2"]);
}

#[test]
fn a_function_is_forgotten_after_its_last_attempt() {
    let mut d = Dialogue::new(1);
    d.assign([task(1)]).say(ToWorker::Undefine(FunctionId(0))).expect(&["send 1"]);
    d.finish(1).expect(&["forget", "finished 1", "keep 1"]);
    d.assign([task(2)]).expect(&["failed 2 UnknownFunction"]);
}
