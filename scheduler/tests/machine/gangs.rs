//! Whose turn it is, where ranks go, and which of them is blamed.

use std::{sync::Arc, time::Duration};

use whimbrel_protocol::{message::*, *};
use whimbrel_scheduler::machine::{Event, GangStatus, LinkId, Machine, Settings};

use crate::{
    dialogue::{Dialogue, worker_hello},
    placement::booking,
};

const NONE: [u64; 0] = [];

impl Dialogue {
    /// The gang `number`, whose ranks are the tasks that follow it.
    fn gang(&mut self, number: u64, size: u64, options: Options) {
        let (gang, ranks) = (Some(options.gang.clone().unwrap_or_default()), number + 1..=number + size);
        self.submit(Options { gang: gang.clone(), ..options }, ranks.clone().map(|rank| (rank, vec![])));
        let function = Arc::new(Function::new(Runtime::List, "gang", Blob::default(), Blob::default()));
        let row = Row {
            hold: HoldId(number),
            key: KeySpec::Given(format!("t{number}").as_str().into()),
            function: FunctionId(1),
            arguments: Blob::default(),
            inputs: ranks.clone().map(HoldId).collect(),
            watched: true,
        };
        let options =
            Options { gang, booking: Booking { slots: 0, ..Booking::default() }, ..Options::default() };
        self.ops(vec![
            Op::Define { id: FunctionId(1), function },
            Op::Submit { options: options.into(), rows: vec![row] },
            Op::Release(ranks.map(HoldId).collect()),
        ]);
    }

    fn slow(&mut self, worker: u64, task: u64) {
        self.finish(worker, task, 1_000_000, 8);
    }

    fn raise(&mut self, worker: u64, task: u64, kind: FailureKind, message: &str) {
        self.end(worker, task, Outcome::Failed(Failure::shared(kind, message)));
    }

    fn stopped(&mut self, worker: u64) -> Vec<u64> {
        self.take(
            worker,
            |message| if let ToWorker::Stop { task, .. } = message { Some(task.0) } else { None },
        )
    }

    /// With one rank of the gang 100 on each of that many workers.
    fn with_running_gang(size: u64, options: Options) -> Self {
        let mut talk = Self::new(&vec![1; size as usize]);
        talk.gang(100, size, options);
        (0..size).for_each(|worker| assert_eq!(talk.assigned(worker), [101 + worker]));
        talk
    }
}

fn priority(priority: i32) -> Options {
    Options { priority, ..Options::default() }
}

#[test]
fn a_gang_gathers_slots_behind_earlier_and_higher_tasks_and_ahead_of_the_rest() {
    let mut talk = Dialogue::new(&[2]);
    talk.roots(1..=3);
    talk.gang(100, 2, priority(0));
    talk.roots(4..=50);
    assert_eq!(talk.assigned(0), [1, 2]);
    talk.slow(0, 1);
    assert_eq!(talk.assigned(0), [3]);
    talk.slow(0, 2);
    assert_eq!(talk.assigned(0), NONE);
    assert_eq!(
        talk.why(100),
        "t100 is a gang of 2 that needs 2 slots, and has 1 available now; it gathers the rest as tasks end."
    );
    talk.submit(priority(1), [(60, vec![])]);
    assert_eq!(talk.assigned(0), [60]);
    talk.slow(0, 60);
    talk.slow(0, 3);
    assert_eq!(talk.assigned(0), [101, 102]);
    assert_eq!(talk.machine.describe_gangs(9)[0].status, GangStatus::Running);
}

#[test]
fn a_gang_takes_back_the_lower_tasks_that_were_sent_ahead() {
    let mut talk = Dialogue::new(&[1]);
    talk.run_first(1, 1_000, 8);
    talk.roots(2..=5);
    assert_eq!(talk.assigned(0), [2, 3, 4, 5]);
    talk.gang(100, 1, priority(1));
    assert_eq!(talk.taken_back(0), [2, 3, 4, 5]);
    (3..=5).for_each(|task| talk.end(0, task, Outcome::Returned));
    assert_eq!(talk.assigned(0), NONE);
    talk.finish(0, 2, 1_000, 8);
    assert_eq!(talk.assigned(0)[0], 101);
}

#[test]
fn a_gang_behind_a_running_one_keeps_out_later_gangs_but_no_tasks() {
    let mut talk = Dialogue::new(&[3]);
    talk.gang(100, 2, priority(0));
    talk.gang(200, 3, priority(0));
    talk.gang(300, 1, priority(0));
    talk.roots([1]);
    assert_eq!(talk.assigned(0), [101, 102, 1]);
    talk.slow(0, 1);
    assert!(talk.why(300).ends_with("they are claimed by a gang that is ahead of it."), "{}", talk.why(300));
    talk.slow(0, 101);
    talk.slow(0, 102);
    // Listing the first gang's results takes no slot from the second.
    assert_eq!(talk.assigned(0), [100, 201, 202, 203]);
}

#[test]
fn a_gang_that_waits_for_a_resource_reserves_that_and_leaves_the_slots() {
    let mut talk = Dialogue::new(&[]);
    talk.join(0, 2, &[("GPU", 2.0)]);
    talk.submit(booking("GPU", 1.0), [(1, vec![])]);
    talk.gang(100, 2, booking("GPU", 1.0));
    talk.submit(booking("GPU", 1.0), [(2, vec![])]);
    talk.roots(3..=4);
    assert_eq!(talk.assigned(0), [1, 3]);
    talk.slow(0, 1);
    assert_eq!(talk.assigned(0), NONE);
    talk.slow(0, 3);
    assert_eq!(talk.assigned(0), [101, 102]);
}

#[test]
fn a_gang_reserves_nothing_against_a_task_that_has_seceded_with_what_it_needs() {
    let mut talk = Dialogue::new(&[]);
    talk.join(0, 2, &[("GPU", 2.0)]);
    talk.submit(booking("GPU", 1.0), [(1, vec![])]);
    let attempt = talk.assignments(0)[0].attempt;
    talk.gang(100, 2, booking("GPU", 1.0));
    talk.event(Event::FromWorker(
        LinkId(0),
        vec![FromWorker::Seceded { task: TaskId(1), attempt, seceded: true }],
    ));
    talk.submit(booking("GPU", 1.0), [(2, vec![])]);
    assert_eq!(talk.assigned(0), [2]);
    assert!(talk.why(100).contains("seceded"), "{}", talk.why(100));
}

#[test]
fn ranks_are_packed_on_hosts_or_spread_over_them_and_in_a_star_know_only_their_own() {
    let places = |shape: GangShape| {
        let mut talk = Dialogue::new(&[]);
        for (worker, (host, slots)) in (0..).zip([("a", 2), ("b", 2), ("b", 1)]) {
            let mut hello = worker_hello(worker, slots, &[]);
            hello.spec.contact.address = Address::tcp(host, worker as u16);
            talk.event(Event::WorkerOpened(LinkId(worker), hello.into()));
        }
        talk.gang(100, 3, Options { gang: Some(shape.into()), ..Options::default() });
        let mut ranks: Vec<_> =
            (0..3).flat_map(|worker| talk.assignments(worker)).flat_map(|one| one.rank).collect();
        ranks.sort_by_key(|rank| rank.rank);
        let hosts = |rank: &Rank| rank.hosts.iter().map(|host| host.host.as_str()).collect::<String>();
        Vec::from_iter(
            ranks.iter().map(|rank| format!("{}/{} of {}", rank.local_rank, rank.local_size, hosts(rank))),
        )
    };
    assert_eq!(places(GangShape::default()), ["0/3 of bbb", "1/3 of bbb", "2/3 of bbb"]);
    let spread = GangShape { spread: true, ..GangShape::default() };
    assert_eq!(places(spread.clone()), ["0/1 of abb", "0/2 of abb", "1/2 of abb"]);
    assert_eq!(
        places(GangShape { topology: Topology::Star, ..spread }),
        ["0/1 of a", "0/2 of b", "1/2 of b"]
    );
}

#[test]
fn an_echo_that_comes_first_gives_way_to_the_cause() {
    let mut talk = Dialogue::with_running_gang(3, Options::default());
    talk.raise(0, 101, FailureKind::Echo, "rank 2 has gone");
    assert!(talk.failure(100).is_none() && talk.stopped(1).is_empty());
    talk.raise(2, 103, FailureKind::Raised, "ValueError: no");
    let failure = talk.failure(100).unwrap();
    assert_eq!((failure.rank, failure.message.as_str()), (Some(2), "rank 2 of 3: ValueError: no"));
    assert_eq!(talk.stopped(1), [102]);
    assert_eq!(talk.why(100), "t100 failed: rank 2 of 3: ValueError: no.");
}

#[test]
fn an_echo_with_no_cause_is_reported_in_the_end() {
    let mut talk = Dialogue::with_running_gang(2, Options::default());
    talk.raise(1, 102, FailureKind::Echo, "rank 0 has gone");
    talk.now += Duration::from_secs(3);
    talk.event(Event::Tick);
    assert_eq!(
        talk.failure(100).map(|failure| (failure.kind, failure.rank)),
        Some((FailureKind::Raised, Some(1)))
    );
    assert_eq!(talk.stopped(0), [101]);
}

#[test]
fn a_retry_waits_for_the_last_attempt_to_stop_and_has_a_new_token() {
    let mut talk = Dialogue::new(&[4]);
    talk.gang(100, 2, Options { retries: 1, ..Options::default() });
    let token = |assigned: Vec<Assignment>| assigned[0].rank.as_ref().unwrap().token;
    let first = token(talk.assignments(0));
    assert_eq!(talk.machine.ended_ranks(first), Some(vec![]));
    talk.raise(0, 101, FailureKind::Raised, "once");
    assert_eq!(
        (talk.stopped(0), talk.assigned(0), talk.machine.ended_ranks(first)),
        (vec![102], vec![], None)
    );
    talk.end(0, 102, Outcome::Returned);
    assert_ne!(token(talk.assignments(0)), first);
    talk.raise(0, 102, FailureKind::Raised, "twice");
    assert_eq!(talk.failure(100).unwrap().message, "rank 1 of 2: twice");
}

#[test]
fn a_lost_worker_explains_its_peers_failures_until_that_has_happened_too_often() {
    let mut talk = Dialogue::with_running_gang(2, Options::default());
    for lost in 1..=4 {
        assert!(talk.failure(100).is_none());
        talk.event(Event::Closed(LinkId(lost)));
        talk.raise(0, 101, FailureKind::Raised, "connection reset");
        talk.kill(lost);
        talk.join(lost + 1, 1, &[]);
        talk.assigned(0);
    }
    assert_eq!(talk.failure(100).unwrap().message, "rank 1 of 2: the worker at tcp://host:4 ended");
}

#[test]
fn a_restarted_scheduler_resumes_a_gang_only_if_all_its_ranks_are_of_one_attempt() {
    let rejoin = |tokens: [u64; 2]| {
        let mut talk = Dialogue::with_running_gang(2, Options::default());
        let (cluster, records) = (talk.machine.cluster(), talk.machine.snapshot());
        talk.machine = Machine::new(Settings::default(), ClusterId::random());
        talk.machine.restore(records).unwrap();
        let ranks = |rank: usize| vec![(TaskId(101 + rank as u64), GangToken(Digest(0, tokens[rank])))];
        let result = ResultInfo { size_bytes: 8, resident: false, inline: None };
        let inventories = [
            Inventory { results: vec![(TaskId(101), result)], ranks: ranks(0), ..Inventory::default() },
            Inventory {
                attempts: vec![(TaskId(102), Attempt(2), Booking::default())],
                ranks: ranks(1),
                ..Inventory::default()
            },
        ];
        for (worker, inventory) in (0..).zip(inventories) {
            let hello = WorkerHello { resumes: Some(cluster), inventory, ..worker_hello(worker, 1, &[]) };
            talk.event(Event::WorkerOpened(LinkId(worker), hello.into()));
        }
        // It waits this long for its client.
        talk.now += Duration::from_secs(10);
        talk.event(Event::Tick);
        (talk.freed(0), talk.stopped(1), talk.machine.ended_ranks(GangToken(Digest(0, tokens[1]))))
    };
    assert_eq!(rejoin([1, 1]), (vec![], vec![], Some(vec![0])));
    assert_eq!(rejoin([1, 2]), (vec![101], vec![102], None));
}

#[test]
fn a_gang_is_not_charged_for_what_fails_while_one_of_its_workers_leaves() {
    let mut talk = Dialogue::new(&[1]);
    talk.roots([1]);
    assert_eq!(talk.assigned(0), [1]);
    talk.finish(0, 1, 10, 1 << 20);
    talk.join(1, 1, &[]);
    talk.gang(100, 2, Options::default());
    let (_, other) = (talk.assigned(0), talk.assigned(1));
    // It stays until its result is handed over, and by then the other rank has missed its peer.
    talk.event(Event::FromWorker(LinkId(0), vec![FromWorker::Leaving]));
    talk.raise(1, other[0], FailureKind::Raised, "connection reset");
    talk.event(Event::FromWorker(LinkId(0), vec![FromWorker::Goodbye]));
    assert_eq!(talk.machine.describe_gangs(1)[0].status, GangStatus::Queued);
}
