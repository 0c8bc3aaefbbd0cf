use std::sync::Arc;

use whimbrel_protocol::{message::*, *};
use whimbrel_scheduler::machine::{Event, LinkId};

use crate::rig::{Rig, bytes, offer, put, take};

fn store(shelf: Shelf, path: &str, offer: Offer) -> Ask {
    Ask::Store { shelf, entries: vec![(path.chars().map(String::from).collect(), offer)], replace: true }
}

fn wait_for(shelf: Shelf) -> Ask {
    Ask::Await { shelf, name: "x".into() }
}

fn remove(shelf: Shelf) -> Ask {
    Ask::Remove { shelf, names: vec!["x".into()] }
}

#[test]
fn a_full_queue_holds_back_its_putters_in_order_except_to_fill_a_batch() {
    let mut rig = Rig::new();
    rig.ask(0, Ask::Open { queue: "q".into(), capacity: 1 });
    let puts = [1, 2, 3, 4, 5].map(|item| rig.call(0, put(item)));
    rig.withdraw(puts[1], false);
    assert_eq!(rig.answer(puts[1]), Some(Answer::Withdrawn));
    let batch = rig.call(1, take(2));
    assert_eq!(rig.items(batch).unwrap(), [1, 3]);
    assert!(rig.has_won(puts[3]) && !rig.has_won(puts[4]));
}

#[test]
fn items_that_nobody_used_go_back_to_the_front() {
    let mut rig = Rig::new();
    (1..=5).for_each(|item| drop(rig.ask(0, put(item))));
    let used = rig.call(1, take(1));
    rig.settle(used);
    rig.call(1, take(1));
    let abandoned = rig.call(0, take(2));
    rig.withdraw(abandoned, true);
    rig.say(1, FromClient::Goodbye);
    assert_eq!(rig.drain(), [2, 3, 4, 5]);
}

#[test]
fn nothing_is_confirmed_or_seen_before_it_is_durable() {
    let mut rig = Rig::new();
    rig.commits = false;
    let calls = [rig.call(0, put(1)), rig.call(1, Ask::Length { queue: "q".into() })];
    assert_eq!(calls.map(|call| rig.answer(call)), [None, None]);
    rig.commit();
    assert_eq!(calls.map(|call| rig.answer(call)), [Some(Answer::Done), Some(Answer::Count(1))]);
    rig.event(Event::JournalFailing("the disk is full".into()));
    let refused = rig.call(0, put(2));
    assert_eq!(rig.replies[&refused], Err("the disk is full".into()));
}

#[test]
fn a_waiter_that_was_away_learns_of_an_event_that_was_set_and_cleared() {
    let mut rig = Rig::new();
    let waiting = rig.call(0, wait_for(Shelf::Event));
    rig.unlink(0);
    rig.ask(1, store(Shelf::Event, "x", offer(1)));
    rig.ask(1, remove(Shelf::Event));
    rig.link(0);
    rig.repeat(waiting, wait_for(Shelf::Event));
    assert_eq!(rig.items(waiting).unwrap(), [1]);
}

#[test]
fn a_path_replaces_what_is_below_it_and_is_read_with_what_is_around_it() {
    let mut rig = Rig::new();
    for (item, path) in (1..).zip(["abc", "a", "abd", "ae", "f"]) {
        rig.ask(0, store(Shelf::Metadata, path, offer(item)));
    }
    let read = Ask::Read { shelf: Shelf::Metadata, paths: vec![vec!["a".into(), "b".into()]] };
    assert_eq!(bytes(rig.ask(0, read)), [2, 3]);
}

#[test]
fn a_variable_keeps_its_task_past_its_client_a_restart_and_its_last_reader() {
    for from_snapshot in [false, true] {
        let mut rig = Rig::new();
        let function = Arc::new(Function::new(Runtime::Python, "f", Blob::default(), Blob::default()));
        let (hold, key, id) = (HoldId(1), KeySpec::Given("t".into()), FunctionId(0));
        let row = Row {
            hold,
            key,
            function: id,
            arguments: Blob::default(),
            inputs: [].into_iter().collect(),
            watched: true,
        };
        let ops = vec![Op::Define { id, function }, Op::Submit { options: Arc::default(), rows: vec![row] }];
        rig.say(0, FromClient::Batch { number: 1, ops });
        rig.ask(0, store(Shelf::Variable, "x", Offer { keys: vec!["t".into()], ..offer(1) }));
        rig.say(0, FromClient::Goodbye);
        rig.restart(from_snapshot);
        [1, 2].into_iter().for_each(|client| rig.link(client));
        let reading = rig.call(1, wait_for(Shelf::Variable));
        rig.ask(2, remove(Shelf::Variable));
        assert_eq!(rig.machine.count_tasks(None), 1);
        rig.settle(reading);
        [1, 2].into_iter().for_each(|client| rig.say(client, FromClient::Goodbye));
        rig.machine.validate_empty().unwrap();
    }
}

#[test]
fn a_full_scheduler_refuses_more_and_can_be_emptied() {
    let mut rig = Rig::new();
    let large =
        Ask::Put { queue: "q".into(), item: Offer { payload: vec![0; 1 << 20].into(), keys: Vec::new() } };
    // Validating would compare all of those bytes after each event.
    rig.validates = false;
    let huge = Blob::from(vec![0; 255 << 20]);
    for name in ["a", "b", "c", "x"] {
        rig.ask(0, store(Shelf::Dataset, name, Offer { payload: huge.clone(), keys: Vec::new() }));
    }
    let calls = [(); 4].map(|()| rig.call(0, large.clone()));
    assert!(rig.has_won(calls[2]));
    assert!(rig.replies[&calls[3]].as_ref().unwrap_err().contains("are full"));
    rig.ask(0, remove(Shelf::Dataset));
    assert_eq!(rig.ask(0, large), Answer::Done);
}

#[test]
fn the_oldest_events_of_a_topic_make_room_and_numbers_go_on_after_a_restart() {
    let mut rig = Rig::new();
    rig.ask(0, Ask::Log { topics: vec!["rare".into()], payload: Blob::default() });
    rig.ask(0, Ask::Log { topics: vec!["busy".into(); 10_002], payload: Blob::default() });
    rig.restart(true);
    rig.link(0);
    let Answer::Events(events) = rig.ask(0, Ask::History(None)) else { panic!() };
    assert_eq!((events.len(), events[0].0, events[1].0), (10_001, 1, 4));
    let listening = rig.call(0, Ask::Listen { topic: "busy".into(), after: Some(10_003) });
    assert_eq!(rig.answer(listening), None);
    rig.ask(0, Ask::Log { topics: vec!["busy".into()], payload: Blob::default() });
    assert_eq!(rig.answer(listening), Some(Answer::Events(vec![(10_004, "busy".into(), Blob::default())])));
}

#[test]
fn a_late_worker_gets_the_preparations_in_order_and_is_waited_for() {
    let mut rig = Rig::new();
    for (name, call) in [("a", 1), ("b", 2), ("c", 3), ("a", 4)] {
        rig.ask(0, Ask::Prepare { name: name.into(), call: vec![call].into(), undo: None });
    }
    rig.ask(0, Ask::Unprepare { name: "b".into() });
    rig.restart(true);
    (0..crate::rig::CLIENTS).for_each(|client| rig.link(client));
    let spec = WorkerSpec {
        contact: Contact { id: WorkerId::random(), address: Address::tcp("host", 1), local: None },
        name: "w".into(),
        hostname: "host".into(),
        pid: 0,
        slots: 1,
        memory_limit_bytes: None,
        resources: Vec::new(),
        runs_python: true,
        native_functions: Vec::new(),
        local_directory: String::new(),
        time_left: None,
    };
    let link = LinkId(100);
    rig.event(Event::WorkerOpened(
        link,
        WorkerHello { spec, resumes: None, inventory: Inventory::default() }.into(),
    ));
    let [ToWorker::Welcome { .. }, ToWorker::Preparations { order, new }] = &rig.to_workers.clone()[..]
    else {
        panic!("{:?}", rig.to_workers)
    };
    assert_eq!(new.iter().map(|one| one.call[0]).collect::<Vec<_>>(), [4, 3]);
    let waiting = rig.call(0, Ask::Prepared { name: "c".into() });
    assert_eq!(rig.answer(waiting), None);
    let failure = Some(Failure::shared(FailureKind::Raised, "no"));
    let outcomes = vec![(order[0], None), (order[1], failure.clone())];
    rig.event(Event::FromWorker(link, vec![FromWorker::Prepared(outcomes)]));
    assert_eq!(rig.answer(waiting), Some(Answer::Prepared(vec![("tcp://host:1".into(), failure)])));
}
