use std::time::Duration;

use whimbrel_protocol::message::*;

use crate::{dialogue::Dialogue, placement::booking};

#[test]
fn why_follows_a_task_from_the_queue_to_its_failure() {
    let mut talk = Dialogue::new(&[1]);
    talk.roots(1..=3);
    talk.submit(Options::default(), [(4, vec![2, 3])]);
    talk.assigned(0);
    talk.running(0, 1, Duration::from_millis(2500));
    assert_eq!(talk.why(1), "t1 has been running for 2.5 s on tcp://host:0.");
    assert_eq!(talk.why(3), "t3 is number 2 of 2 in the queue; every slot that can run it is busy.");
    assert!(talk.why(4).starts_with("t4 waits for its input t2 (and 1 more), which is number 1 of 2"));
    talk.finish(0, 1, 2_500_000, 2048);
    assert_eq!(talk.why(1), "t1 has finished, and its result of 2.0 KiB is on tcp://host:0.");
    talk.assigned(0);
    talk.end(0, 2, Outcome::Failed(Failure::shared(FailureKind::Raised, "ValueError: no")));
    assert_eq!(talk.why(4), "t4 failed because its input t2 did: ValueError: no.");
    assert!(talk.why(5).starts_with("t5 is not known"));
}

#[test]
fn why_names_what_no_worker_has() {
    let mut talk = Dialogue::new(&[]);
    talk.join(0, 2, &[("GPU", 1.0)]);
    let room = |slots, memory_bytes| Options {
        booking: Booking { slots, memory_bytes, resources: vec![] },
        ..Options::default()
    };
    let cases = [
        (booking("GPU", 4.0), "needs GPU=4, and the most that any worker offers is GPU=1"),
        (booking("TPU", 1.0), "needs TPU=1, and the most that any worker offers is TPU=0"),
        (room(8, 0), "needs 8 cpus, and the most that any worker offers is 2"),
        (room(1, 2 << 30), "needs 2.0 GiB of memory, and the most that any worker offers is 1.0 GiB"),
        (
            Options { workers: vec!["far".into()], ..Options::default() },
            "may run only on far, and no such worker is present",
        ),
    ];
    for (task, (options, reason)) in (1..).zip(cases) {
        talk.submit(options, [(task, vec![])]);
        assert_eq!(talk.why(task), format!("t{task} {reason}."));
    }
}
