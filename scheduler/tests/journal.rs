//! What a scheduler makes of a state directory that is torn, damaged, newer or in use.

use std::{fs, path::Path};

use whimbrel_protocol::{Address, ClientId, ClientNumber, ClusterId, Secret, TaskId};
use whimbrel_scheduler::{
    Config, Error, Scheduler,
    journal::format::{self, Fault},
    machine::Record,
};

/// A journal of a snapshot and two more commits, with the offset of each commit.
fn journal() -> (Vec<u8>, [usize; 3]) {
    let client = |number| Record::Client(ClientNumber(number), ClientId::random());
    let mut bytes = format::header();
    let offsets = [Record::Cluster(ClusterId::random(), 0), client(0), client(1)].map(|record| {
        let offset = bytes.len();
        format::encode_commit(&[record], &mut bytes);
        bytes.extend(format::seal());
        offset
    });
    (bytes, offsets)
}

/// How many commits are read.
fn read(bytes: &[u8]) -> Result<usize, Fault> {
    let mut commits = 0;
    format::read(bytes, bytes.len() as u64, |_| {
        commits += 1;
        Ok(())
    })?;
    Ok(commits)
}

async fn start(folder: &Path) -> Result<Scheduler, Error> {
    let mut config = Config::new(Address::fresh_inproc(), Secret::new("ours"));
    config.state_dir = Some(folder.into());
    Scheduler::start(config).await
}

#[test]
fn a_tail_that_is_cut_anywhere_or_zeroed_is_dropped() {
    let (bytes, [.., last]) = journal();
    for end in last..bytes.len() - format::seal().len() {
        assert_eq!(read(&bytes[..end]).unwrap(), 2);
        assert!(read(&[&bytes[..end], &[0; 4096]].concat()).unwrap() >= 2);
    }
    assert_eq!(read(&bytes).unwrap(), 3);
}

#[test]
fn any_changed_byte_of_a_durable_commit_is_reported_with_its_offset() {
    let (bytes, offsets) = journal();
    let seal_bytes = format::seal().len();
    for position in offsets[0]..bytes.len() - seal_bytes {
        let mut damaged = bytes.clone();
        damaged[position] ^= 0x10;
        let starts = offsets.into_iter().chain(offsets[1..].iter().map(|next| next - seal_bytes));
        let expected = starts.filter(|start| *start <= position).max().unwrap() as u64;
        assert!(
            matches!(read(&damaged), Err(Fault::Damaged { offset, .. }) if offset == expected),
            "byte {position}"
        );
    }
}

#[test]
fn an_empty_or_beheaded_file_is_no_journal() {
    let (bytes, [_, second, _]) = journal();
    for end in 0..second {
        assert!(matches!(read(&bytes[..end]), Err(Fault::Damaged { .. })), "{end} bytes");
    }
}

#[tokio::test]
async fn a_bad_journal_is_named_and_left_untouched() {
    let (sound, [_, second, _]) = journal();
    let (mut flipped, mut newer, mut senseless) = (sound.clone(), sound.clone(), sound.clone());
    flipped[second + 20] ^= 1;
    newer[16] = 2;
    format::encode_commit(&[Record::Forgotten(TaskId(5))], &mut senseless);
    for (bytes, cause) in [
        (flipped, format!("is damaged at offset {second}: a commit does not match its checksum")),
        (newer, "has format version 2, and this release reads up to version 1".into()),
        (senseless, format!("is damaged at offset {}: a record names an unknown task", sound.len())),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal");
        fs::write(&path, &bytes).unwrap();
        let error = start(folder.path()).await.err().unwrap();
        assert_eq!(error.to_string(), format!("{} {cause}", path.display()));
        assert!(error.hint().is_some());
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
}

#[tokio::test]
async fn a_second_scheduler_is_refused_until_the_first_has_ended() {
    let folder = tempfile::tempdir().unwrap();
    let first = start(folder.path()).await.unwrap();
    assert!(matches!(start(folder.path()).await, Err(Error::StateInUse(_))));
    first.close().await;
    start(folder.path()).await.unwrap();
}
