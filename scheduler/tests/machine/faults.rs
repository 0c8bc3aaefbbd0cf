use std::time::Duration;

use whimbrel_protocol::{Attempt, FunctionId, HoldId, RequestId, TaskId, message::*};
use whimbrel_scheduler::machine::{Event, LinkId, Mark, Settings};

use crate::dialogue::{CLIENT, Dialogue};

fn crash(alone: bool) -> Outcome {
    Outcome::Crashed { failure: Failure::shared(FailureKind::Crashed, "SIGSEGV"), alone }
}

#[test]
fn a_lost_result_is_made_again_from_its_lineage() {
    let mut talk = Dialogue::new(&[1]);
    talk.run_first(1, 10, 1000);
    talk.submit(Options::default(), [(2, vec![1])]);
    talk.assigned(0);
    talk.finish(0, 2, 10, 1000);
    talk.ops(vec![Op::Release(vec![HoldId(1)])]);
    talk.kill(0);
    assert!(talk.to_client.contains(&ToClient::Pending(HoldId(2))));
    talk.join(0, 1, &[]);
    assert_eq!(talk.assigned(0), [1, 2]);
}

#[test]
fn only_a_task_that_ran_alone_is_charged_with_a_crash() {
    let mut talk = Dialogue::new(&[2]);
    talk.roots([1]);
    assert!(!talk.assignments(0)[0].alone);
    for alone in [false, true, true, true] {
        talk.end(0, 1, crash(alone));
        assert!(talk.assignments(0)[0].alone && talk.failure(1).is_none());
    }
    talk.end(0, 1, crash(true));
    assert_eq!(talk.failure(1).unwrap().message, "SIGSEGV (t1 was tried 4 times; allowed-failures is 3)");
}

#[test]
fn a_task_that_ends_every_worker_that_it_reaches_fails_in_the_end() {
    let mut talk = Dialogue::new(&[]);
    talk.roots([1]);
    for worker in 0..6 {
        assert!(talk.failure(1).is_none());
        talk.join(worker, 1, &[]);
        talk.kill(worker);
    }
    assert_eq!(talk.failure(1).unwrap().kind, FailureKind::Crashed);
}

#[test]
fn retries_are_used_up_and_then_the_failure_reaches_the_consumers() {
    let mut talk = Dialogue::new(&[1]);
    talk.submit(Options { retries: 1, ..Options::default() }, [(1, vec![])]);
    talk.submit(Options { workers: vec!["elsewhere".into()], ..Options::default() }, [(2, vec![1])]);
    for _ in 0..2 {
        assert_eq!((talk.failure(2).is_none(), talk.assigned(0)), (true, vec![1]));
        talk.end(0, 1, Outcome::Failed(Failure::shared(FailureKind::Raised, "ValueError")));
    }
    assert_eq!(talk.failure(2).unwrap().origin, Some("t1".into()));
}

#[test]
fn a_silent_worker_is_dropped_after_thirty_seconds() {
    let mut talk = Dialogue::new(&[1]);
    for (seconds, workers) in [(29, 1), (31, 0)] {
        talk.now = Duration::from_secs(seconds);
        talk.event(Event::Tick);
        assert_eq!(talk.machine.describe_workers().len(), workers);
    }
}

#[test]
fn a_stale_report_is_ignored_and_its_result_freed() {
    let mut talk = Dialogue::new(&[1]);
    talk.roots([1]);
    let result = ResultInfo { size_bytes: 8, resident: false, inline: None };
    let outcome = Outcome::Finished { result, duration_us: 1 };
    talk.event(Event::FromWorker(
        LinkId(0),
        vec![FromWorker::Ended { task: TaskId(1), attempt: Attempt(77), outcome }],
    ));
    assert_eq!(talk.freed(0), [1]);
    assert!(!talk.to_client.iter().any(|message| matches!(message, ToClient::Finished { .. })));
}

#[test]
fn cancelling_a_waiting_task_ends_it_and_leaves_its_input_running() {
    let mut talk = Dialogue::new(&[1]);
    talk.roots([1]);
    talk.submit(
        Options { workers: vec!["elsewhere".into()], ..Options::default() },
        [(2, vec![1]), (3, vec![2])],
    );
    talk.ops(vec![Op::Cancel { holds: vec![HoldId(2)], force: false }]);
    assert_eq!(talk.failure(3).unwrap().kind, FailureKind::Cancelled);
    assert!(
        talk.take(0, |message| matches!(message, ToWorker::Stop { .. } | ToWorker::TakeBack { .. })
            .then_some(()))
            .is_empty()
    );
}

#[test]
fn a_client_that_names_a_hold_it_lacks_is_closed_and_the_rest_goes_on() {
    let mut talk = Dialogue::new(&[1]);
    talk.submit(Options::default(), [(1, vec![]), (2, vec![99])]);
    assert!(matches!(talk.to_client.last(), Some(ToClient::Close { reason }) if reason.contains("hold 99")));
    assert_eq!((talk.machine.task_count(), talk.machine.describe_workers().len()), (0, 1));
}

#[test]
fn a_leaving_worker_tries_another_heir_when_one_has_no_room() {
    let mut talk = Dialogue::new(&[1, 1, 1]);
    talk.run_first(1, 10, 1000);
    talk.event(Event::FromWorker(LinkId(0), vec![FromWorker::Leaving]));
    let copies = |talk: &mut Dialogue, worker| {
        talk.take(worker, |message| matches!(message, ToWorker::Copy { .. }).then_some(())).len()
    };
    assert_eq!(copies(&mut talk, 1), 1);
    talk.event(Event::FromWorker(
        LinkId(1),
        vec![FromWorker::CopyFailed { task: TaskId(1), lasting: false }],
    ));
    talk.event(Event::Tick);
    assert_eq!((copies(&mut talk, 1), copies(&mut talk, 2)), (0, 1));
}

#[test]
fn a_restart_that_is_sent_again_spares_newer_work() {
    let mut talk = Dialogue::new(&[]);
    let restart = || {
        Event::FromClient(CLIENT, vec![FromClient::Request { id: RequestId(1), request: Request::Restart }])
    };
    talk.roots([1]);
    talk.event(restart());
    talk.roots([2]);
    talk.event(restart());
    assert!(talk.failure(1).is_some() && talk.failure(2).is_none());
}

#[test]
fn a_dropped_worker_that_comes_back_stops_what_has_moved_on() {
    let mut talk = Dialogue::new(&[1]);
    talk.roots([1]);
    let attempts = vec![(TaskId(1), talk.assignments(0)[0].attempt, Booking::default())];
    let spec = talk.machine.describe_workers().remove(0).spec;
    talk.kill(0);
    talk.join(1, 1, &[]);
    assert_eq!(talk.assigned(1), [1]);
    let hello = WorkerHello {
        spec,
        resumes: Some(talk.machine.cluster()),
        inventory: Inventory { attempts, ..Inventory::default() },
    };
    talk.event(Event::WorkerOpened(LinkId(0), hello.into()));
    assert_eq!(talk.take(0, |message| matches!(message, ToWorker::Stop { .. }).then_some(())).len(), 1);
}

#[test]
fn a_refused_task_is_never_run_even_after_a_restart_and_a_retry() {
    let mut talk = Dialogue::new(&[]);
    talk.event(Event::JournalFailing("the disk is full".into()));
    talk.roots([1]);
    talk.event(Event::Durable(Default::default()));
    talk.event(Event::FromClient(
        CLIENT,
        vec![FromClient::Request { id: RequestId(1), request: Request::Restart }],
    ));
    talk.ops(vec![Op::Retry(vec![HoldId(1)])]);
    talk.join(0, 1, &[]);
    assert_eq!((talk.assigned(0), talk.failure(1).unwrap().kind), (vec![], FailureKind::Refused));
}

#[test]
fn a_restart_is_answered_only_once_no_crash_can_undo_it() {
    let mut talk = Dialogue::with(Settings { journalled: true, ..Settings::default() }, &[]);
    talk.roots([1]);
    talk.event(Event::Durable(Mark(3)));
    let restart = FromClient::Request { id: RequestId(1), request: Request::Restart };
    talk.event(Event::FromClient(CLIENT, vec![restart]));
    let is_answered =
        |talk: &Dialogue| talk.to_client.iter().any(|one| matches!(one, ToClient::Reply { .. }));
    talk.event(Event::Tick);
    assert!(!is_answered(&talk));
    talk.event(Event::Durable(Mark(4)));
    assert!(is_answered(&talk));
}

#[test]
fn scattered_data_that_nobody_is_bringing_any_more_is_lost_to_its_other_holders() {
    let mut talk = Dialogue::new(&[1]);
    let function = Function::new(Runtime::Scattered, "int", Default::default(), Default::default()).into();
    talk.ops(vec![Op::Define { id: FunctionId(0), function }]);
    talk.roots([1]);
    talk.ops(vec![Op::Attach { hold: HoldId(2), key: "t1".into() }]);
    assert!(talk.failure(2).is_none());
    talk.ops(vec![Op::Release(vec![HoldId(1)])]);
    assert_eq!(talk.failure(2).unwrap().kind, FailureKind::DataLost);
}
