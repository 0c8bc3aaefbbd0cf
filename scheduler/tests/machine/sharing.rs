//! One client, or one large event, does not keep the scheduler from the rest.

use std::sync::Arc;

use whimbrel_protocol::{message::*, *};
use whimbrel_scheduler::machine::{Event, LinkId, Settings};

use crate::{
    dialogue::{CLIENT, Dialogue},
    placement::booking,
};

const OTHER: LinkId = LinkId(2000);

/// A second client submits a task for each key. Gives their numbers.
fn other_submits(talk: &mut Dialogue, keys: &[&str]) -> Vec<u64> {
    talk.event(Event::ClientOpened(OTHER, ClientHello { id: ClientId::random(), resumes: None }));
    let row = |(serial, key): (u64, &&str)| Row {
        hold: HoldId::new(ClientNumber(1), serial),
        key: KeySpec::Given((*key).into()),
        function: FunctionId(0),
        arguments: b"other"[..].into(),
        inputs: Default::default(),
        watched: true,
    };
    let rows: Vec<_> = (1..).zip(keys).map(row).collect();
    let numbers = rows.iter().map(|row| row.hold.0).collect();
    let function = Arc::new(Function::new(Runtime::Python, "f", Blob::default(), Blob::default()));
    let ops = vec![Op::Define { id: FunctionId(0), function }, Op::Submit { options: Arc::default(), rows }];
    talk.event(Event::FromClient(OTHER, vec![FromClient::Batch { number: 1, ops }]));
    numbers
}

fn in_small_steps(slots: &[u32]) -> Dialogue {
    Dialogue::with(Settings { steps_per_turn: 8, ..Settings::default() }, slots)
}

/// Gives how many turns that took.
fn catch_up(talk: &mut Dialogue) -> usize {
    std::iter::from_fn(|| talk.machine.is_behind().then(|| talk.event(Event::Tick))).count()
}

fn tasks(talk: &Dialogue) -> u64 {
    talk.machine.survey().counts.iter().sum()
}

#[test]
fn clients_take_turns_however_much_the_first_has_submitted() {
    let mut talk = Dialogue::new(&[1]);
    talk.roots(1..=1000);
    let others = other_submits(&mut talk, &["a", "b", "c"]);
    let mut started = Vec::new();
    for _ in 0..8 {
        let [task] = talk.assigned(0)[..] else { panic!("one slot takes one slow task") };
        talk.finish(0, task, 1_000_000, 8);
        started.push(task);
    }
    let (second, first): (Vec<_>, Vec<_>) = started.into_iter().partition(|task| others.contains(task));
    assert_eq!((first, second), (vec![1, 2, 3, 4, 5], others));
}

#[test]
fn a_client_is_refused_while_its_tasks_fill_its_share_of_memory() {
    let mut talk = Dialogue::with(Settings { client_memory_bytes: 35_000, ..Settings::default() }, &[]);
    let refusals = |talk: &mut Dialogue| -> Vec<_> {
        let refusal = |message| if let ToClient::Refusing(reason) = message { Some(reason) } else { None };
        talk.to_client.drain(..).filter_map(refusal).collect()
    };
    talk.roots(1..=100);
    other_submits(&mut talk, &["a"]);
    assert_eq!(refusals(&mut talk), []);
    talk.roots(101..=110);
    assert!(matches!(&refusals(&mut talk)[..], [Some(reason)] if reason.contains("--client-memory")));
    assert!(talk.failure(110).is_none(), "a row that was under way is still taken");
    talk.ops(vec![Op::Release((1..=50).map(HoldId).collect())]);
    talk.event(Event::Tick);
    assert_eq!(refusals(&mut talk), [None]);
}

#[test]
fn a_large_release_takes_many_turns_and_holds_up_no_other_task() {
    let mut talk = in_small_steps(&[]);
    talk.submit(
        Options::default(),
        (1..=1000).map(|task| (task, Vec::from_iter((task > 1).then_some(task - 1)))),
    );
    catch_up(&mut talk);
    talk.event(Event::FromClient(CLIENT, vec![FromClient::Goodbye]));
    let others = other_submits(&mut talk, &["a"]);
    talk.join(0, 2, &[]);
    assert!(talk.assigned(0).contains(&others[0]) && tasks(&talk) > 900);
    assert!(catch_up(&mut talk) > 100);
    assert_eq!(tasks(&talk), 1);
}

#[test]
fn a_key_is_free_as_soon_as_its_client_has_gone() {
    let mut talk = in_small_steps(&[]);
    talk.roots(1..=1000);
    talk.event(Event::FromClient(CLIENT, vec![FromClient::Goodbye]));
    let others = other_submits(&mut talk, &["t1", "t500", "t1000"]);
    assert!(talk.machine.is_behind());
    catch_up(&mut talk);
    talk.join(0, 4, &[]);
    assert_eq!(talk.assigned(0), others);
}

#[test]
fn the_results_of_a_lost_worker_are_written_off_over_many_turns_and_all_made_again() {
    let mut talk = in_small_steps(&[200]);
    talk.roots(1..=200);
    talk.assigned(0).into_iter().for_each(|task| talk.finish(0, task, 10, 8));
    talk.join(1, 200, &[]);
    talk.kill(0);
    assert!(catch_up(&mut talk) > 10);
    let mut again = talk.assigned(1);
    again.sort_unstable();
    assert_eq!(again, Vec::from_iter(1..=200));
    assert_eq!(talk.machine.survey().workers.len(), 1);
}

#[test]
fn a_task_that_waits_for_long_lets_no_new_client_jump_the_line() {
    let mut talk = Dialogue::new(&[1]);
    talk.join(1, 1, &[("licence", 1.0)]);
    talk.submit(booking("licence", 1.0), [(1, vec![]), (2, vec![])]);
    talk.roots(3..=100);
    for _ in 3..=50 {
        let [task] = talk.assigned(0)[..] else { panic!("one slot takes one slow task") };
        talk.finish(0, task, 1_000_000, 8);
    }
    let others = other_submits(&mut talk, &["a", "b", "c", "d", "e"]);
    let mut started = Vec::new();
    for _ in 0..5 {
        started.extend(talk.assigned(0));
        talk.finish(0, started[started.len() - 1], 1_000_000, 8);
    }
    assert_eq!(started.iter().filter(|task| others.contains(task)).count(), 2);
}

#[test]
fn a_cancel_stops_a_task_whose_other_holder_has_just_gone() {
    let mut talk = in_small_steps(&[1]);
    talk.roots(1..=1000);
    assert_eq!(talk.assigned(0), [1]);
    other_submits(&mut talk, &[]);
    let hold = HoldId::new(ClientNumber(1), 1);
    let batch = |number, op| Event::FromClient(OTHER, vec![FromClient::Batch { number, ops: vec![op] }]);
    talk.event(batch(2, Op::Attach { hold, key: "t1".into() }));
    talk.machine.handle(talk.now, Event::FromClient(CLIENT, vec![FromClient::Goodbye]));
    talk.event(batch(3, Op::Cancel { holds: vec![hold], force: false }));
    assert_eq!(talk.take(0, |message| matches!(message, ToWorker::Stop { .. }).then_some(())).len(), 1);
}

#[test]
fn a_result_that_a_lost_one_needs_again_is_not_freed_for_a_row_of_its_key() {
    let mut talk = in_small_steps(&[200]);
    talk.roots([1]);
    talk.assigned(0);
    talk.finish(0, 1, 1_000_000, 1000);
    talk.submit(Options::default(), [(2, vec![1])]);
    talk.roots(3..=100);
    catch_up(&mut talk);
    talk.assigned(0).into_iter().for_each(|task| talk.finish(0, task, 1_000_000, 1000));
    // The first is released just as its consumer is lost, whose wake waits behind the others'.
    let lost = FromWorker::Lost((2..=100).map(TaskId).collect());
    talk.machine.handle(talk.now, Event::FromWorker(LinkId(0), vec![lost]));
    talk.ops(vec![Op::Release(vec![HoldId(1)])]);
    other_submits(&mut talk, &["t1"]);
    catch_up(&mut talk);
    assert_eq!(talk.freed(0), [0; 0]);
}
