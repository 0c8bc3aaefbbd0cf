use std::{
    os::unix::fs::MetadataExt,
    time::{Duration, Instant},
};

use whimbrel_protocol::message::FailureKind;

use super::*;

const MIB: u64 = 1 << 20;

fn store(limit_bytes: u64) -> (Store, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Store::new(Some(limit_bytes), folder.path().join("spill")), folder)
}

/// Makes the spill folder unusable until the returned file is removed.
fn block_disk(folder: &tempfile::TempDir) -> PathBuf {
    let path = folder.path().join("spill");
    std::fs::write(&path, "").unwrap();
    path
}

fn value(task: u64, size_bytes: u64) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| (at * 7 + task) as u8).chain(task.to_le_bytes()).collect();
    period.repeat((size_bytes as usize).div_ceil(period.len()))[..size_bytes as usize].to_vec()
}

fn keep_large(store: &Store, task: u64, size_bytes: u64) {
    let room = store.room_blocking(size_bytes).unwrap();
    room.fill(&value(task, size_bytes), 0).unwrap();
    store.keep(TaskId(task), Form::Room(Arc::new(room)));
}

fn lease(store: &Store, task: u64) -> Arc<Lease> {
    let Stored::Lease(lease) = store.get(TaskId(task), true).unwrap() else { panic!("not in a file") };
    lease
}

fn read(store: &Store, task: u64) -> Vec<u8> {
    match store.get(TaskId(task), true).unwrap() {
        Stored::Bytes(bytes) => bytes.to_vec(),
        Stored::Lease(lease) => lease.map().unwrap().to_vec(),
        Stored::InFile(form) => form.copy().unwrap().to_vec(),
        Stored::Resident(_) => panic!("a resident has no bytes"),
    }
}

fn is_on_disk(store: &Store, task: u64) -> bool {
    store.0.state.lock().entries[&TaskId(task)].form.is_on_disk()
}

#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came about");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn four_times_the_limit_is_held_and_read_back_with_no_file_to_be_seen() {
    let (store, folder) = store(10 * MIB);
    for task in 0..40 {
        keep_large(&store, task, MIB + task);
        assert!(store.figures().stored_bytes <= 6 * MIB);
    }
    assert!((0..40).all(|task| read(&store, task) == value(task, MIB + task)));
    assert!(store.figures().spilled_bytes >= 34 * MIB);
    assert_eq!(std::fs::read_dir(folder.path().join("spill")).unwrap().count(), 0);

    store.clear();
    assert_eq!(Figures { total_spilled_bytes: 0, ..store.figures() }, Figures::default());
    assert_eq!(store.0.state.lock().memory_bytes, 0);
}

#[test]
fn the_least_recently_used_result_is_spilled_first() {
    let (store, _folder) = store(6 * MIB);
    (0..3).for_each(|task| keep_large(&store, task, MIB));
    read(&store, 0);
    keep_large(&store, 3, MIB);
    assert_eq!([0, 1, 2, 3].map(|task| is_on_disk(&store, task)), [false, true, false, false]);
}

#[test]
fn a_result_over_the_limit_goes_straight_to_disk_and_evicts_nothing() {
    let (store, _folder) = store(4 * MIB);
    keep_large(&store, 0, MIB);
    keep_large(&store, 1, 5 * MIB);
    assert_eq!([0, 1].map(|task| is_on_disk(&store, task)), [false, true]);
    assert!(read(&store, 1) == value(1, 5 * MIB));
}

#[test]
fn many_small_results_share_one_file_whose_blocks_come_back() {
    let (store, _folder) = store(2 * MIB);
    (0..8000).for_each(|task| store.keep(TaskId(task), Form::Heap(value(task, 1000).into())));
    eventually(|| store.figures().stored_bytes <= 2 * MIB * 6 / 10);
    assert!((0..8000).all(|task| read(&store, task) == value(task, 1000)));

    let Stored::InFile(Form::Packed(first)) = store.get(TaskId(0), true).unwrap() else {
        panic!("not spilled")
    };
    assert!(first.chunk.file().metadata().unwrap().blocks() * 512 > 6 * MIB);
    (0..8000).for_each(|task| store.remove(TaskId(task)));
    eventually(|| first.chunk.file().metadata().unwrap().blocks() * 512 < 2 * MIB);
    assert_eq!(first.read().unwrap()[..], value(0, 1000));
}

#[test]
fn a_freed_segment_is_reused_but_never_while_it_is_mapped() {
    let (store, _folder) = store(100 * MIB);
    let inode = |task| lease(&store, task).file().metadata().unwrap().ino();
    keep_large(&store, 0, MIB);
    let (first, mapping) = (inode(0), lease(&store, 0).map().unwrap());
    store.remove(TaskId(0));
    keep_large(&store, 1, MIB);
    assert!(mapping[..] == value(0, MIB));
    assert_ne!(inode(1), first);

    // A process that another test is starting may hold the lease for a moment longer.
    drop(mapping);
    eventually(|| {
        let room = store.room_blocking(MIB).unwrap();
        let identity = room.segment().file().metadata().unwrap().ino();
        std::mem::forget(room);
        identity == first
    });
}

#[test]
fn readers_share_one_lease_and_copy_where_none_may_be_opened() {
    let (store, _folder) = store(100 * MIB);
    keep_large(&store, 0, MIB);
    let Some(Stored::InFile(form)) = store.get(TaskId(0), false) else { panic!("a lease was opened") };
    assert!(form.copy().unwrap()[..] == value(0, MIB));
    let first = lease(&store, 0);
    assert!(
        matches!(store.get(TaskId(0), false), Some(Stored::Lease(second)) if Arc::ptr_eq(&first, &second))
    );
}

#[test]
fn a_growing_executor_empties_the_pool_and_then_spills_results() {
    let (store, _folder) = store(10 * MIB);
    (0..4).for_each(|task| keep_large(&store, task, MIB));
    (0..2).for_each(|task| store.remove(TaskId(task)));
    store.set_executor_bytes(7 * MIB);
    eventually(|| store.figures().pooled_bytes == 0 && store.figures().stored_bytes == MIB);
    assert!(read(&store, 2) == value(2, MIB));
}

#[test]
fn a_borrowed_segment_is_let_go_when_it_is_spilled() {
    let ((owner, _one), (borrower, _other)) = (store(100 * MIB), store(MIB));
    let room = owner.room_blocking(MIB).unwrap();
    room.fill(&value(0, MIB), 0).unwrap();
    borrower.keep(TaskId(0), Form::borrowed(room.segment().lease(MIB).unwrap()));
    eventually(|| !room.segment().is_leased());
    assert!(read(&borrower, 0) == value(0, MIB));
}

#[test]
fn with_no_room_anywhere_the_folder_is_named_and_the_store_recovers() {
    let (store, folder) = store(10 * MIB);
    let obstacle = block_disk(&folder);
    (0..8).for_each(|task| keep_large(&store, task, MIB));
    let failure = store.room_blocking(MIB).err().unwrap();
    assert_eq!(failure.kind, FailureKind::DiskFull);
    assert!(failure.message.contains(obstacle.to_str().unwrap()), "{failure}");
    // Whenever another process frees room on this disk, the store hopes again until its next try.
    eventually(|| store.admit(MIB).is_err() && !store.is_congested());
    assert!(store.admit(100).is_ok());

    std::fs::remove_file(obstacle).unwrap();
    keep_large(&store, 8, MIB);
    assert!((0..9).all(|task| read(&store, task) == value(task, MIB)));
}
