//! Rust functions, and the ways that they end.

use whimbrel_protocol::{
    Attempt, TaskId,
    message::{FailureKind, FromWorker, Outcome, Source, ToWorker},
};

use crate::stand_in::{StandIn, call, encode, input};

#[tokio::test]
async fn a_task_reads_stored_and_inline_inputs() {
    let scheduler = StandIn::new().await;
    let (_worker, mut link) = scheduler.start(scheduler.builder()).await;
    link.say(call(1, "add", vec![1.into(), 2.into()], vec![])).await;
    link.say(call(
        2,
        "add",
        vec![input(0), input(1)],
        vec![(1, Source::Local), (9, Source::Inline(encode(4)))],
    ))
    .await;
    assert_eq!(link.finished().await, (1, Some(encode(3))));
    assert_eq!(link.finished().await, (2, Some(encode(7))));
}

#[tokio::test]
async fn each_of_many_quick_tasks_ends_once_with_its_own_value() {
    let scheduler = StandIn::new().await;
    let (_worker, mut link) = scheduler.start(scheduler.builder().slots(3)).await;
    link.say((0..20_000).flat_map(|n| call(n, "add", vec![n.into(), 1.into()], vec![]))).await;
    let mut ended = Vec::new();
    for _ in 0..20_000 {
        let (task, value) = link.finished().await;
        assert_eq!(value, Some(encode(task + 1)));
        ended.push(task);
    }
    ended.sort_unstable();
    assert!(ended.into_iter().eq(0..20_000));
}

#[tokio::test]
async fn a_bad_task_names_its_cause_and_the_worker_goes_on() {
    let scheduler = StandIn::new().await;
    let (_worker, mut link) = scheduler.start(scheduler.builder()).await;
    let cases = [
        ("parse", vec!["x".into()], FailureKind::Raised, "invalid digit"),
        ("parse", vec![1.5.into()], FailureKind::Raised, "the arguments of parse are not"),
        ("panic", vec![], FailureKind::Raised, "panic panicked: on purpose"),
        ("subtract", vec![], FailureKind::UnknownFunction, "\"subtract\"; it has add, "),
    ];
    for (task, (name, arguments, kind, words)) in (0..).zip(cases) {
        link.say(call(task, name, arguments, vec![])).await;
        let failure = link.failure().await;
        assert!(failure.kind == kind && failure.message.contains(words), "{failure:?}");
        assert_eq!(failure.traceback.contains("stand_in.rs"), name == "panic");
    }
    link.say(call(9, "parse", vec!["12".into()], vec![])).await;
    assert_eq!(link.finished().await, (9, Some(encode(12))));
}

#[tokio::test]
async fn a_function_sees_that_it_was_asked_to_stop() {
    let scheduler = StandIn::new().await;
    let (worker, mut link) = scheduler.start(scheduler.builder()).await;
    for task in [1, 2] {
        link.say(call(task, "until_stopped", vec![], vec![])).await;
        link.running().await;
        link.say([ToWorker::Stop { task: TaskId(task), attempt: Attempt(0) }]).await;
        assert_eq!(link.ended().await, (task, Outcome::Returned));
    }
    assert_eq!(worker.stored(), []);
}

#[tokio::test]
async fn a_restart_frees_the_slot_of_a_running_function() {
    let scheduler = StandIn::new().await;
    let (_worker, mut link) = scheduler.start(scheduler.builder()).await;
    link.say(call(1, "until_stopped", vec![], vec![])).await;
    link.running().await;
    link.say([ToWorker::Restart]).await;
    assert_eq!(link.ended().await, (1, Outcome::Returned));
    link.hear(FromWorker::Restarted).await;
    link.say(call(2, "add", vec![1.into(), 1.into()], vec![])).await;
    assert_eq!(link.finished().await, (2, Some(encode(2))));
}
