//! Values between workers, to and from clients, and through the disk.

use whimbrel_protocol::{
    Blob, Received, TaskId,
    message::{Contact, FailureKind, FromWorker, Source, ToWorker},
};

use crate::stand_in::{StandIn, call, encode, input, soon};

fn bytes(received: &Received) -> Option<Vec<u8>> {
    match received {
        Received::Bytes(bytes) => Some(bytes.to_vec()),
        Received::Memory(memory) => Some(memory.to_vec()),
        Received::Shared(lease) => Some(lease.map().unwrap().to_vec()),
        Received::Absent | Received::Failed(_) => None,
    }
}

/// As a worker on another host would know it.
fn distant(contact: &Contact) -> Contact {
    Contact { local: None, ..contact.clone() }
}

fn pattern(task: u64, size_bytes: usize) -> Blob {
    let period: Vec<u8> = (0..251).chain(task.to_le_bytes()).collect();
    period.repeat(size_bytes / period.len() + 1)[..size_bytes].into()
}

#[tokio::test]
async fn a_large_result_passes_between_workers_by_descriptor_or_by_stream() {
    let scheduler = StandIn::new().await;
    let (maker, mut making) = scheduler.start(scheduler.builder()).await;
    making.say(call(1, "repeat", vec!["abc".into(), 3_000_000.into()], vec![])).await;
    assert_eq!(making.finished().await, (1, None));

    let contact = &maker.spec().contact;
    for contact in [contact.clone(), distant(contact)] {
        let (reader, mut reading) = scheduler.start(scheduler.builder()).await;
        let source = Source::Remote { size_bytes: 9_000_000, holders: vec![maker.id()] };
        reading.say([ToWorker::Peer(contact)]).await;
        reading.say(call(2, "length", vec![input(0)], vec![(1, source)])).await;
        reading
            .next(|message| matches!(message, FromWorker::Copied { task: TaskId(1), .. }).then_some(()))
            .await;
        assert_eq!(reading.finished().await, (2, Some(encode(9_000_000))));
        assert!(reader.get(TaskId(1)).await == Some(Ok(encode("abc".repeat(3_000_000)))));
    }
}

#[tokio::test]
async fn scattered_values_of_every_size_come_back_from_a_worker_that_spills() {
    let scheduler = StandIn::new().await;
    let (worker, _link) = scheduler.start(scheduler.builder().memory_limit(Some(4 << 20))).await;
    let sizes = [1, 100, 5_000, 70_000, 300_000].repeat(70).into_iter().chain([2 << 20, (6 << 20) + 1]);
    let values: Vec<_> = (0..).zip(sizes).map(|(task, size)| (TaskId(task), pattern(task, size))).collect();
    let (dialer, contact) = (scheduler.dialer(), &worker.spec().contact);
    soon(dialer.dial(contact).await.unwrap().put(&values)).await.unwrap().unwrap();
    assert!(worker.usage().spilled_bytes > 24 << 20);

    let tasks: Vec<_> = values.iter().map(|(task, _)| *task).chain([TaskId(9999)]).collect();
    for contact in [contact.clone(), distant(contact)] {
        let received = soon(scheduler.dialer().dial(&contact).await.unwrap().get(&tasks)).await.unwrap();
        assert_eq!(matches!(received[values.len() - 1], Received::Shared(_)), contact.local.is_some());
        let expected = values.iter().map(|(_, value)| Some(value.to_vec())).chain([None]);
        assert!(received.iter().map(bytes).eq(expected));
    }
}

#[tokio::test]
async fn tasks_read_small_inputs_back_from_the_disk() {
    let scheduler = StandIn::new().await;
    let (worker, mut link) = scheduler.start(scheduler.builder().memory_limit(Some(1 << 20))).await;
    link.say((0..400).flat_map(|n| call(n, "repeat", vec!["x".into(), (10_000 + n).into()], vec![]))).await;
    for _ in 0..400 {
        link.finished().await;
    }
    link.next(|_| (worker.usage().spilled_bytes > 3 << 20).then_some(())).await;
    link.say((0..400).flat_map(|n| call(1000 + n, "length", vec![input(0)], vec![(n, Source::Local)]))).await;
    for _ in 0..400 {
        let (task, value) = link.finished().await;
        assert_eq!(value, Some(encode(9_000 + task)));
    }
}

#[tokio::test]
async fn a_constant_of_any_size_is_stored_and_freed() {
    let scheduler = StandIn::new().await;
    let (worker, mut link) = scheduler.start(scheduler.builder()).await;
    for (task, size) in [(1, 10), (3, 1_000_000)] {
        link.say(call(task, "constant", vec!["x".repeat(size).into()], vec![])).await;
        link.say(call(task + 1, "length", vec![input(0)], vec![(task, Source::Local)])).await;
        assert_eq!(link.finished().await.0, task);
        assert_eq!(link.finished().await, (task + 1, Some(encode(size))));
    }
    link.say([ToWorker::Free((1..=4).map(TaskId).collect())]).await;
    link.say(call(5, "add", vec![0.into(), 0.into()], vec![])).await;
    link.finished().await;
    assert_eq!((worker.stored(), worker.usage().stored_bytes), (vec![TaskId(5)], 2));
}

#[tokio::test]
async fn a_scattered_value_with_no_room_is_refused_and_the_next_is_taken() {
    let (scheduler, folder) = (StandIn::new().await, tempfile::tempdir().unwrap());
    let spill = folder.path().join("spill");
    let (worker, _link) =
        scheduler.start(scheduler.builder().memory_limit(Some(1 << 20)).local_directory(&spill)).await;
    std::fs::remove_dir(&spill).and_then(|()| std::fs::write(&spill, "")).unwrap();

    let (dialer, contact) = (scheduler.dialer(), &worker.spec().contact);
    let values = [(TaskId(1), pattern(1, 5 << 20)), (TaskId(2), pattern(2, 100_000))];
    let failure = soon(dialer.dial(contact).await.unwrap().put(&values)).await.unwrap().unwrap_err();
    assert!(failure.kind == FailureKind::DiskFull && failure.message.contains(spill.to_str().unwrap()));
    assert_eq!(worker.get(TaskId(2)).await, Some(Ok(values[1].1.clone())));
}
