//! What is kept of the output of attempts: the beginning and the end of each, and the newest in all.

use std::collections::{BTreeMap, VecDeque};

use bytesize::ByteSize;
use rustc_hash::FxHashMap;
use whimbrel_protocol::{
    Attempt, Digest, Key, TaskId,
    message::{AttemptLog, JobId, LogPart, Stream, Writer},
};

const HEAD_BYTES: usize = 256 << 10;
const TAIL_BYTES: usize = 768 << 10;
const ALL_BYTES: usize = 128 << 20;
/// What a change of stream costs, and what an attempt does.
const PART_BYTES: usize = 48;
const ATTEMPT_BYTES: usize = 512;
const MOST_ATTEMPTS: usize = 32;

#[derive(Default)]
pub(super) struct Store {
    tasks: FxHashMap<Digest, Entry>,
    /// The tasks by when they last wrote.
    by_age: BTreeMap<u64, Digest>,
    writes: u64,
    size_bytes: usize,
}

struct Entry {
    key: Key,
    last_write: u64,
    attempts: Vec<Kept>,
}

struct Kept {
    task: TaskId,
    attempt: Attempt,
    worker: String,
    head: Parts,
    omitted_bytes: u64,
    tail: Parts,
}

#[derive(Default)]
struct Parts {
    all: VecDeque<(Stream, VecDeque<u8>)>,
    size_bytes: usize,
}

impl Parts {
    fn push(&mut self, stream: Stream, bytes: &[u8]) {
        match self.all.back_mut() {
            _ if bytes.is_empty() => {}
            Some((last, part)) if *last == stream => part.extend(bytes),
            _ => {
                self.all.reserve_exact(usize::from(self.all.is_empty()));
                self.all.push_back((stream, bytes.to_vec().into()));
                self.size_bytes += PART_BYTES;
            }
        }
        self.size_bytes += bytes.len();
    }

    /// Drops from the front, and returns how much output that was.
    fn trim_to(&mut self, size_bytes: usize) -> u64 {
        let mut dropped = 0;
        while self.size_bytes > size_bytes
            && let Some((_, part)) = self.all.front_mut()
        {
            let cut = part.drain(..part.len().min(self.size_bytes - size_bytes)).len();
            (dropped, self.size_bytes) = (dropped + cut as u64, self.size_bytes - cut);
            if part.is_empty() {
                self.all.pop_front();
                self.size_bytes -= PART_BYTES;
            }
        }
        dropped
    }

    fn copies(&self) -> impl Iterator<Item = LogPart> {
        let copy = |part: &VecDeque<u8>| <[&[u8]; 2]>::from(part.as_slices()).concat().into();
        self.all.iter().map(move |(stream, part)| LogPart { stream: *stream, bytes: copy(part) })
    }
}

impl Kept {
    fn push(&mut self, stream: Stream, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(HEAD_BYTES.saturating_sub(self.head.size_bytes)));
        self.head.push(stream, head);
        self.tail.push(stream, tail);
        self.omitted_bytes += self.tail.trim_to(TAIL_BYTES);
    }

    fn size_bytes(&self) -> usize {
        ATTEMPT_BYTES + self.head.size_bytes + self.tail.size_bytes
    }

    fn copy(&self, key: &Key) -> AttemptLog {
        let gap = (self.omitted_bytes > 0).then(|| {
            let (omitted, kept) = (self.omitted_bytes, ByteSize((HEAD_BYTES + TAIL_BYTES) as u64));
            let note = format!("\n[{omitted} bytes are left out: {kept} is kept of an attempt's output]\n");
            LogPart { stream: Stream::Skipped, bytes: note.into_bytes().into() }
        });
        let parts = self.head.copies().chain(gap).chain(self.tail.copies()).collect();
        let (key, worker) = (key.clone(), self.worker.clone());
        AttemptLog { key, task: self.task, attempt: self.attempt, worker, parts }
    }
}

impl Entry {
    fn size_bytes(&self) -> usize {
        self.attempts.iter().map(Kept::size_bytes).sum()
    }
}

impl Store {
    pub(super) fn push(
        &mut self,
        writer: &Writer,
        worker: &dyn Fn() -> String,
        stream: Stream,
        bytes: &[u8],
    ) {
        let (digest, Writer { task, attempt, key }) = (writer.key.digest(), writer);
        let fresh = || Entry { key: key.clone(), last_write: 0, attempts: Vec::with_capacity(1) };
        let entry = self.tasks.entry(digest).or_insert_with(fresh);
        self.writes += 1;
        self.by_age.remove(&std::mem::replace(&mut entry.last_write, self.writes));
        self.by_age.insert(self.writes, digest);

        self.size_bytes -= entry.size_bytes();
        let known = entry.attempts.iter().rposition(|kept| (kept.task, kept.attempt) == (*task, *attempt));
        let position = known.unwrap_or_else(|| {
            if entry.attempts.len() == MOST_ATTEMPTS {
                entry.attempts.remove(0);
            }
            let (task, attempt, (head, tail)) = (*task, *attempt, Default::default());
            entry.attempts.push(Kept { task, attempt, worker: worker(), head, omitted_bytes: 0, tail });
            entry.attempts.len() - 1
        });
        entry.attempts[position].push(stream, bytes);
        self.size_bytes += entry.size_bytes();

        while self.size_bytes > ALL_BYTES
            && let Some((_, oldest)) = self.by_age.pop_first()
        {
            self.size_bytes -= self.tasks.remove(&oldest).map_or(0, |entry| entry.size_bytes());
        }
    }

    /// The logs of a job's rows, in their order.
    pub(super) fn read_job(&self, job: JobId) -> Vec<AttemptLog> {
        let row = |entry: &Entry| JobId::of(&entry.key).filter(|(of, _)| *of == job).map(|(_, row)| row);
        let rows: BTreeMap<_, _> =
            self.tasks.iter().filter_map(|(key, entry)| Some((row(entry)?, *key))).collect();
        rows.into_values().flat_map(|key| self.read(key, None)).collect()
    }

    /// The logs under a key. With `task`, those of earlier tasks of that key are left out.
    pub(super) fn read(&self, key: Digest, task: Option<TaskId>) -> impl Iterator<Item = AttemptLog> {
        self.tasks.get(&key).into_iter().flat_map(move |entry| {
            let wanted = entry.attempts.iter().filter(move |kept| task.is_none_or(|task| task == kept.task));
            wanted.map(|kept| kept.copy(&entry.key))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(store: &mut Store, task: u64, attempt: u32, stream: Stream, bytes: &[u8]) {
        let writer = Writer { task: TaskId(task), attempt: Attempt(attempt), key: key(task) };
        store.push(&writer, &String::new, stream, bytes);
    }

    fn key(task: u64) -> Key {
        task.to_string().as_str().into()
    }

    fn texts(store: &Store, task: u64) -> Vec<String> {
        store.read(key(task).digest(), None).map(|log| log.text()).collect()
    }

    #[test]
    fn a_long_log_keeps_its_two_ends_and_counts_the_rest() {
        let mut store = Store::default();
        let lines: Vec<_> = (0..300_000).map(|line| format!("{line:09}\n")).collect();
        for (number, lines) in lines.chunks(1000).enumerate() {
            write(&mut store, 1, 1, [Stream::Stdout, Stream::Stderr][number % 2], lines.concat().as_bytes());
        }
        let text = texts(&store, 1).concat();
        let (head, rest) = text.split_once("\n[").unwrap();
        let (note, tail) = rest.split_once("]\n").unwrap();
        let (omitted, all): (usize, _) = (note.split(' ').next().unwrap().parse().unwrap(), lines.concat());
        assert!(all.starts_with(head) && all.ends_with(tail));
        assert_eq!(head.len() + omitted + tail.len(), all.len());
        assert!((1_000_000..=1 << 20).contains(&(head.len() + tail.len())));
    }

    #[test]
    fn the_tasks_that_wrote_longest_ago_make_room() {
        let mut store = Store::default();
        for task in 1..=200 {
            write(&mut store, task, 1, Stream::Stdout, &[b'x'; 1_000_000]);
            write(&mut store, 0, 1, Stream::Stdout, b"!");
        }
        assert!(store.size_bytes <= ALL_BYTES);
        assert_eq!(texts(&store, 0), ["!".repeat(200)]);
        assert_eq!((texts(&store, 1).len(), texts(&store, 200).len()), (0, 1));
    }
}
