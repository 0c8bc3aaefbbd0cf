//! What the dashboard is told of a dialogue: the stream, progress, causes and findings.

use std::time::Duration;

use whimbrel_protocol::{message::*, *};
use whimbrel_scheduler::{
    history::{Bar, BarState, Finding, History, Stream, Window},
    machine::{
        Event, LinkId,
        observe::{self, Scan, Sighting, Sightings, Survey, TaskFilter},
    },
};

use crate::{dialogue::Dialogue, placement::booking};

const EPOCH: Duration = Duration::from_secs(1_800_000_000);
const SECOND: Duration = Duration::from_secs(1);
const MIB: u64 = 1 << 20;

struct Watched {
    talk: Dialogue,
    history: History,
}

impl Watched {
    fn new(slots: &[u32]) -> Self {
        let mut this = Self { talk: Dialogue::new(slots), history: History::default() };
        this.look();
        this
    }

    fn sightings(&mut self) -> Sightings {
        let now = self.talk.now;
        self.talk.machine.act(now, |machine| machine.take_sightings(EPOCH + now))
    }

    fn look(&mut self) -> Survey {
        let sightings = self.sightings();
        self.history.digest(sightings);
        let survey = self.talk.machine.survey();
        self.history.note(&survey);
        survey
    }

    fn findings(&mut self) -> Vec<Finding> {
        let survey = self.look();
        self.history.findings(&survey, 0)
    }

    fn said(&mut self) -> Vec<String> {
        self.findings().into_iter().map(|finding| finding.text).collect()
    }

    fn said_after(&mut self, wait: Duration) -> Vec<String> {
        self.look();
        self.talk.now += wait;
        self.said()
    }

    fn stream(&mut self, most_bars: usize) -> Stream {
        let survey = self.look();
        self.history.stream(&survey, &Window { most_bars, most_lanes: 256, ..Window::default() })
    }

    /// Runs tasks one after another on worker 0, each for so many milliseconds and to so many bytes.
    fn run(&mut self, first: u64, tasks: impl IntoIterator<Item = (u64, u64)>) {
        for (task, (duration_ms, size_bytes)) in (first..).zip(tasks) {
            self.talk.now += Duration::from_millis(duration_ms);
            self.talk.run_first(task, duration_ms * 1000, size_bytes);
        }
    }

    fn hang(&mut self, task: u64, elapsed: Duration) {
        self.talk.roots([task]);
        self.talk.assigned(0);
        self.talk.running(0, task, elapsed);
    }

    fn fail(&mut self, task: u64, message: &str) {
        self.talk.assigned(0);
        let failure =
            Failure { arguments: format!("n={task}"), ..Failure::new(FailureKind::Raised, message) };
        self.talk.end(0, task, Outcome::Failed(failure.into()));
    }

    fn uses(&mut self, stored_bytes: u64, spilled_bytes: u64) {
        let usage = Usage { stored_bytes, spilled_bytes, ..Usage::default() };
        self.talk.event(Event::FromWorker(LinkId(0), vec![FromWorker::Heartbeat(usage)]));
    }

    fn events(&mut self, task: u64) -> Vec<&'static str> {
        self.look();
        self.history.stories([TaskId(task)])[&TaskId(task)].events.iter().map(|event| event.event).collect()
    }
}

#[test]
fn a_task_far_slower_than_its_siblings_is_found_while_it_runs_and_after() {
    let mut watched = Watched::new(&[1]);
    watched.run(1, [(200, 8); 6]);
    watched.hang(7, 41 * SECOND);
    assert_eq!(
        watched.said(),
        ["t7 has been running for 41.0 s on worker w0, and other f tasks take 200 ms."]
    );
    watched.talk.finish(0, 7, 41_000_000, 8);
    assert_eq!(watched.said(), ["t7 took 41.0 s on worker w0, and other f tasks take 200 ms."]);
}

#[test]
fn a_task_is_not_slow_among_slow_or_few_siblings_or_for_a_moment() {
    let cases: [(&[u64], u32); 4] = [
        (&[30_000; 6], 41),
        (&[200, 200, 200, 200, 30_000, 30_000, 30_000], 41),
        (&[200; 3], 41),
        (&[1; 6], 2),
    ];
    for (durations_ms, elapsed_s) in cases {
        let mut watched = Watched::new(&[1]);
        watched.run(1, durations_ms.iter().map(|duration_ms| (*duration_ms, 8)));
        watched.hang(99, elapsed_s * SECOND);
        assert_eq!(watched.said(), [""; 0], "{durations_ms:?}");
    }
}

#[test]
fn a_skewed_partition_is_found() {
    let mut watched = Watched::new(&[1]);
    watched.run(1, [MIB, MIB, 300 * MIB, MIB, MIB].map(|size_bytes| (10, size_bytes)));
    assert_eq!(watched.said(), ["t3 made a result of 300.0 MiB, and other f tasks make 1.0 MiB."]);
}

#[test]
fn partitions_that_are_even_or_small_or_half_empty_are_not_skewed() {
    for sizes_kib in
        [[90_000, 100_000, 300_000, 110_000, 95_000], [1, 1, 900, 1, 1], [0, 0, 0, 50_000, 60_000]]
    {
        let mut watched = Watched::new(&[1]);
        watched.run(1, sizes_kib.map(|size_kib| (10, size_kib << 10)));
        assert_eq!(watched.said(), [""; 0], "{sizes_kib:?}");
    }
}

#[test]
fn idle_workers_beside_a_backlog_that_cannot_use_them_are_found() {
    let pinned = Options { workers: vec!["w0".into()], ..Options::default() };
    let cases = [
        (booking("GPU", 1.0), "2 workers are idle while 5 tasks wait: such tasks need GPU=1."),
        (pinned, "1 worker is idle while 4 tasks wait: such tasks are meant for w0."),
    ];
    for (options, text) in cases {
        let mut watched = Watched::new(&[1, 1]);
        watched.talk.submit(options, (1..=5).map(|task| (task, vec![])));
        assert_eq!(watched.said_after(SECOND), [""; 0]);
        assert_eq!(watched.said_after(3 * SECOND), [text]);
    }
}

#[test]
fn tasks_that_stay_with_a_resident_input_are_such_a_backlog() {
    let mut watched = Watched::new(&[1, 1]);
    watched.talk.submit(Options { workers: vec!["w0".into()], ..Options::default() }, [(1, vec![])]);
    watched.talk.assigned(0);
    let result = ResultInfo { size_bytes: MIB, resident: true, inline: None };
    watched.talk.end(0, 1, Outcome::Finished { result, duration_us: 1_000_000 });
    watched.talk.submit(Options::default(), (2..=5).map(|task| (task, vec![1])));
    let text = "1 worker is idle while 3 tasks wait: such tasks stay with their inputs on worker w0.";
    assert_eq!(watched.said_after(4 * SECOND), [text]);
}

#[test]
fn a_backlog_with_no_workers_is_found() {
    let mut watched = Watched::new(&[]);
    watched.talk.roots([1]);
    assert_eq!(watched.said_after(4 * SECOND), ["1 task waits, and the cluster has no workers."]);
}

#[test]
fn a_backlog_on_busy_workers_or_idle_workers_with_no_backlog_is_no_finding() {
    for tasks in [1, 50] {
        let mut watched = Watched::new(&[1, 1]);
        watched.talk.roots(1..=tasks);
        assert_eq!(watched.said_after(10 * SECOND), [""; 0]);
    }
}

#[test]
fn a_cluster_that_mostly_spills_is_found_and_remembered() {
    let mut watched = Watched::new(&[1]);
    watched.uses(100 * MIB, 900 * MIB);
    assert_eq!(watched.said(), ["Most results are spilled: 900.0 MiB on disk, beside 100.0 MiB in memory."]);
    watched.uses(0, 0);
    assert_eq!(watched.said(), ["Most results were spilled: 900.0 MiB on disk, beside 100.0 MiB in memory."]);
}

#[test]
fn a_little_spilling_is_no_finding() {
    let mut watched = Watched::new(&[1]);
    for (stored_bytes, spilled_bytes) in [(900 * MIB, 100 * MIB), (0, MIB)] {
        watched.uses(stored_bytes, spilled_bytes);
        assert_eq!(watched.said(), [""; 0]);
    }
}

#[test]
fn a_running_task_is_drawn_up_to_now_and_ends_with_its_worker() {
    let mut watched = Watched::new(&[2]);
    watched.hang(1, SECOND);
    watched.run(2, [(300, 8)]);
    let shape = |stream: Stream| -> Vec<_> {
        stream.bars.iter().map(|bar| (bar.task.id.0, bar.lane, bar.state, bar.span_us() / 1000)).collect()
    };
    assert_eq!(
        shape(watched.stream(100)),
        [(2, 1, BarState::Finished, 300), (1, 0, BarState::Running, 1300)]
    );
    watched.talk.kill(0);
    assert_eq!(
        shape(watched.stream(100)),
        [(2, 1, BarState::Finished, 300), (1, 0, BarState::Stopped, 1300)]
    );
    assert_eq!(watched.events(2), ["submitted", "started", "finished", "lost"]);
}

#[test]
fn attempts_that_are_reported_together_do_not_overlap() {
    let mut watched = Watched::new(&[2]);
    watched.run(1, [(1, 8)]);
    watched.talk.roots(2..=11);
    watched.talk.now += Duration::from_millis(6);
    for task in watched.talk.assigned(0) {
        watched.talk.finish(0, task, 1000, 8);
    }
    let mut bars = watched.stream(100).bars;
    bars.sort_by_key(|bar| (bar.lane, bar.start_us));
    assert_eq!(bars.len(), 11);
    assert!(bars.iter().all(|bar| bar.span_us() == 1000 && bar.lane < 2), "{bars:?}");
    assert!(bars.windows(2).all(|two| two[0].lane != two[1].lane || two[0].end_us <= two[1].start_us));
}

#[test]
fn folding_keeps_every_count_and_leaves_a_long_attempt_whole() {
    let mut watched = Watched::new(&[1]);
    watched.talk.now += 5 * SECOND;
    watched.talk.run_first(1, 5_000_000, 8);
    let Some((first_us, Sighting::Ended { task: Some(task), worker, .. })) =
        watched.sightings().drain().last()
    else {
        panic!("the attempt was not seen");
    };
    // More than are kept one by one.
    let mut quick = Sightings::default();
    for number in 0..=110_000 {
        let (id, worker) = (TaskId(number + 1), worker.clone());
        let ending = match number {
            0 => observe::Ending::Finished { duration_us: 5_000_000, size_bytes: 8 },
            7 => observe::Ending::Failed(Failure::shared(FailureKind::Raised, "no")),
            _ => observe::Ending::Finished { duration_us: 10, size_bytes: 8 },
        };
        let task = Some(observe::TaskLabel { id, key: KeySpec::Unique, ..task.clone() });
        quick.push(first_us + 20 * number, Sighting::Ended { id, task, code: 0, worker, ending });
    }
    watched.history.digest(quick);
    let bars = watched.stream(200).bars;
    let sum = |part: fn(&Bar) -> u64| bars.iter().map(part).sum::<u64>();
    assert!((50..=200).contains(&bars.len()), "{}", bars.len());
    assert_eq!((sum(|bar| bar.count.into()), sum(|bar| bar.failed.into())), (110_001, 1));
    assert_eq!(sum(|bar| bar.busy_us), 5_000_000 + 10 * 109_999);
    assert_eq!((bars[0].count, bars[0].task.id), (1, TaskId(1)));
    assert_eq!((watched.history.recent.len(), watched.events(8)), (100_000, vec!["started", "failed"]));
}

#[test]
fn time_left_is_the_remaining_tasks_at_the_recent_rate() {
    let mut watched = Watched::new(&[1]);
    watched.talk.roots(1..=10);
    watched.look();
    for task in 1..=4 {
        watched.talk.now += 2 * SECOND;
        watched.talk.assigned(0);
        watched.talk.finish(0, task, 2_000_000, 8);
        watched.look();
    }
    assert_eq!(watched.history.functions["f"].pace.seconds_left, Some(12.0));
    watched.talk.assigned(0);
    watched.talk.running(0, 5, 9 * SECOND);
    watched.look();
    assert_eq!(watched.history.functions["f"].pace.seconds_left, Some(25.5));
}

#[test]
fn progress_starts_afresh_once_a_function_has_had_no_tasks() {
    let mut watched = Watched::new(&[1]);
    watched.run(1, [(1, 8); 3]);
    watched.talk.ops(vec![Op::Release((1..=3).map(HoldId).collect())]);
    assert_eq!(watched.look().functions[0].done, 3);
    watched.run(4, [(1, 8)]);
    let function = &watched.look().functions[0];
    assert_eq!((function.done, function.finished), (1, 4));
}

#[test]
fn progress_tells_failures_from_cancels_and_keeps_both_once_they_are_let_go() {
    let mut watched = Watched::new(&[8]);
    watched.talk.roots(1..=4);
    (1..=3).for_each(|task| watched.fail(task, "ValueError"));
    watched.talk.ops(vec![Op::Cancel { holds: vec![HoldId(4)], force: true }]);
    let counts = |watched: &mut Watched| {
        let survey = watched.look();
        (survey.functions[0].errors, survey.functions[0].cancelled)
    };
    assert_eq!(counts(&mut watched), (3, 1));
    let now = watched.talk.now;
    assert_eq!(watched.talk.machine.act(now, |machine| machine.retry_task(TaskId(2))), Ok(1));
    watched.talk.ops(vec![Op::Release((1..=4).map(HoldId).collect())]);
    assert_eq!(counts(&mut watched), (2, 1));
    watched.talk.roots([5]);
    assert_eq!(counts(&mut watched), (0, 0));
}

#[test]
fn a_cause_counts_only_its_own_tasks_and_knows_which_are_still_failed() {
    let mut watched = Watched::new(&[8]);
    watched.talk.roots(1..=4);
    watched.talk.submit(Options::default(), [(5, vec![1, 4])]);
    for (task, text) in [(1, "ValueError: row 1"), (2, "KeyError: 'a'"), (3, "ValueError: row 3")] {
        watched.fail(task, text);
    }
    watched.talk.ops(vec![Op::Cancel { holds: vec![HoldId(4)], force: true }]);
    let counts = |watched: &Watched| -> Vec<_> {
        let causes = watched.talk.machine.counted_causes();
        causes
            .iter()
            .map(|one| (one.count, one.erred, one.examples[0].0.failure.arguments.clone().unwrap()))
            .collect()
    };
    assert_eq!(counts(&watched), [(2, 2, "n=1".into()), (1, 1, "n=2".into())]);
    let now = watched.talk.now;
    assert_eq!(watched.talk.machine.act(now, |machine| machine.retry_task(TaskId(2))), Ok(1));
    assert_eq!(counts(&watched), [(2, 2, "n=1".into()), (1, 0, "n=2".into())]);
    assert_eq!(watched.events(2), ["submitted", "started", "failed", "retried"]);
}

#[test]
fn causes_stay_bounded_and_a_frequent_one_outlasts_the_rare() {
    let mut watched = Watched::new(&[1]);
    for task in 1..=1300 {
        watched.talk.roots([task]);
        watched.fail(task, &if task % 10 == 0 { "ValueError".into() } else { format!("exit code {task}") });
        watched.talk.ops(vec![Op::Release(vec![HoldId(task)])]);
    }
    let causes = watched.talk.machine.counted_causes();
    assert!(causes.len() <= 512);
    assert_eq!((causes[0].count, &*causes[0].examples[0].0.failure.message), (130, "ValueError"));
}

#[test]
fn a_search_and_a_why_take_bounded_steps_over_many_tasks() {
    let mut talk = Dialogue::new(&[]);
    talk.roots(1..=10_000);
    let mut scan = Scan::new(TaskFilter { search: Some("999".into()), ..TaskFilter::default() }, 1, 100);
    let mut steps = 0;
    while !scan.done {
        talk.machine.scan(&mut scan);
        steps += 1;
    }
    assert_eq!((steps, scan.rows.len(), &*scan.rows[0].key, scan.more), (3, 18, "t1999", false));
    talk.join(0, 1, &[]);
    assert!(
        talk.why(5001).starts_with("t5001 is about number 5000 of 9999 in the queue"),
        "{}",
        talk.why(5001)
    );
}

#[test]
fn there_is_no_time_left_to_give_while_the_last_task_hangs() {
    let mut watched = Watched::new(&[1]);
    watched.talk.roots(1..=20);
    watched.look();
    for task in 1..20 {
        watched.talk.now += Duration::from_millis(30);
        watched.talk.assigned(0);
        watched.talk.finish(0, task, 30_000, 8);
    }
    watched.look();
    assert_eq!(watched.history.functions["f"].pace.seconds_left, Some(0.03));
    watched.talk.assigned(0);
    watched.talk.running(0, 20, 10 * SECOND);
    watched.look();
    assert_eq!(watched.history.functions["f"].pace.seconds_left, None);
}
