//! The output of tasks: logged, and passed to their clients at the pace that those read it.
//!
//! A worker is told that a piece was taken only once its clients have read it. So it can repeat to
//! the next scheduler what this one had not passed on, and its tasks wait for a client that is behind.
//! One that reads nothing for long is passed over instead.

mod logs;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use smallvec::SmallVec;
use whimbrel_protocol::{
    ClientNumber, HoldId, Key, WorkerId,
    message::{
        AttemptLog, JobId, LogLine, LogSubject, Logs, OutputRequest, Piece, PieceId, Reply, Stream, ToClient,
        ToWorker,
    },
};

use super::{Machine, load::WorkerIndex};

/// A client that has stopped reading is kept this much.
const UNREAD_BYTES: usize = 16 << 20;
const READER_PATIENCE: Duration = Duration::from_secs(10);
/// A worker hears at once that this much was taken, and of less at the next tick.
const CONFIRM_BYTES: usize = 512 << 10;
/// Workers that have gone are remembered up to this many, since they may come back and repeat.
const MOST_SOURCES: usize = 4096;

#[derive(Default)]
pub(super) struct Output {
    logs: logs::Store,
    sources: BTreeMap<WorkerId, Source>,
    readers: BTreeMap<ClientNumber, Reader>,
    followers: BTreeMap<ClientNumber, LogSubject>,
    own_log: Option<fn() -> Vec<LogLine>>,
}

#[derive(Default)]
struct Source {
    last: u64,
    confirmed: u64,
    /// What has come since all was last confirmed.
    unconfirmed_bytes: usize,
}

#[derive(Default)]
struct Reader {
    unread: VecDeque<Piece>,
    unread_bytes: usize,
    /// For each worker with unread pieces, the last number that is not among them, and how many they are.
    owed: BTreeMap<WorkerId, (u64, usize)>,
    /// When it last read, or had nothing to read.
    kept_up_at: Duration,
    /// It has been told that pieces are skipped.
    skipping: bool,
}

impl Reader {
    fn is_reading(&self, now: Duration) -> bool {
        now < self.kept_up_at + READER_PATIENCE
    }

    fn is_stalled(&self, now: Duration) -> bool {
        self.unread_bytes >= UNREAD_BYTES && !self.is_reading(now)
    }

    fn read_up_to(&mut self, id: PieceId, now: Duration) {
        let Some(last) = self.unread.iter().position(|piece| piece.id == id) else { return };
        for piece in self.unread.drain(..=last) {
            self.unread_bytes -= piece.cost_bytes();
            match self.owed.get_mut(&piece.id.worker) {
                Some((read, count @ 2..)) => (*read, *count) = (piece.id.number, *count - 1),
                _ => _ = self.owed.remove(&piece.id.worker),
            }
        }
        self.kept_up_at = now;
    }

    /// Queues the piece, and returns what is to be sent for it.
    fn offer(&mut self, piece: &Piece, now: Duration) -> Option<Piece> {
        let (mut piece, stalled) = (piece.clone(), self.is_stalled(now));
        if std::mem::replace(&mut self.skipping, stalled) && stalled {
            return None;
        }
        if stalled {
            let note = "[output of tasks is left out here: this client read none of it for 10 s]\n";
            (piece.stream, piece.bytes) = (Stream::Skipped, note.as_bytes().into());
        } else if self.unread.is_empty() {
            self.kept_up_at = now;
        }
        self.owed.entry(piece.id.worker).or_insert((piece.id.number - 1, 0)).1 += 1;
        self.unread_bytes += piece.cost_bytes();
        self.unread.push_back(piece.clone());
        Some(piece)
    }
}

impl Machine {
    /// Where the scheduler's own log is read, which the machine does not keep.
    pub fn set_own_log(&mut self, read: fn() -> Vec<LogLine>) {
        self.output.own_log = Some(read);
    }

    /// What is kept of the attempts of the task of that key, or if there is none, of the last.
    /// A gang has those of its ranks.
    pub fn logs(&self, key: &Key) -> Vec<AttemptLog> {
        let task = self.find_by_digest(key.digest());
        let ranks = task.map_or(&[][..], |task| self.gangs.ranks_of(task));
        if !ranks.is_empty() {
            return ranks.iter().flat_map(|rank| self.logs(&self.key_of(*rank))).collect();
        }
        let task = task.map(|task| self.tasks[task].id);
        // A job's row has a new task for each retry, and for its saved result.
        self.output.logs.read(key.digest(), task.filter(|_| JobId::of(key).is_none())).collect()
    }

    pub(super) fn on_output(&mut self, worker: WorkerIndex, pieces: Vec<Piece>) {
        if pieces.is_empty() {
            return;
        }
        let id = self.workers[worker].id();
        let mut source = self.output.sources.remove(&id).unwrap_or_default();
        for piece in pieces {
            source.unconfirmed_bytes += piece.cost_bytes();
            if piece.id.number <= source.last {
                continue;
            }
            source.last = piece.id.number;
            for writer in piece.writers.iter().filter(|_| piece.stream != Stream::Event) {
                self.output.logs.push(writer, &|| self.workers[worker].address(), piece.stream, &piece.bytes);
            }
            for client in self.audience(&piece) {
                if let Some(piece) = self.output.readers.entry(client).or_default().offer(&piece, self.now) {
                    self.clients.send(client, ToClient::Output(Box::new(piece)));
                }
            }
        }
        self.output.sources.insert(id, source);
        self.confirm_output(id, CONFIRM_BYTES);
    }

    fn audience(&self, piece: &Piece) -> SmallVec<[ClientNumber; 4]> {
        let mut clients = SmallVec::<[ClientNumber; 4]>::new();
        if piece.to_everyone {
            clients.extend(self.clients.numbers());
        }
        for writer in &piece.writers {
            clients.push(HoldId(writer.task.0).client());
            if let Some(task) = self.tasks.find(writer.task) {
                clients.extend(self.tasks[task].holds.iter().map(|hold| hold.id.client()));
            }
            let followers = self.output.followers.iter().filter(|(_, of)| of.covers(&writer.key));
            clients.extend(followers.map(|(client, _)| *client));
        }
        clients.sort_unstable();
        clients.dedup();
        clients.retain(|client| self.clients.get(*client).is_some_and(|client| client.registered));
        clients
    }

    fn confirm_output(&mut self, worker: WorkerId, from_bytes: usize) {
        let Output { sources, readers, .. } = &mut self.output;
        let Some(source) = sources.get_mut(&worker) else { return };
        let Some(index) = self.workers.find(worker).filter(|_| source.unconfirmed_bytes >= from_bytes) else {
            return;
        };
        let reading = readers.values().filter(|reader| reader.is_reading(self.now));
        let read = reading.filter_map(|reader| Some(reader.owed.get(&worker)?.0)).min();
        if read.is_none() {
            source.unconfirmed_bytes = 0;
        }
        // With none unread it is told in any case, since a link may have lost the same news.
        if read.is_none_or(|read| read > source.confirmed) {
            source.confirmed = read.unwrap_or(source.last);
            self.workers.send(index, ToWorker::OutputTaken(source.confirmed));
        }
    }

    fn confirm_all_output(&mut self, from_bytes: usize) {
        let due = self.output.sources.iter().filter(|(_, source)| source.unconfirmed_bytes >= from_bytes);
        for worker in due.map(|(worker, _)| *worker).collect::<Vec<_>>() {
            self.confirm_output(worker, from_bytes);
        }
    }

    pub(super) fn tick_output(&mut self) {
        self.output.readers.retain(|client, _| self.clients.get(*client).is_some());
        self.output.followers.retain(|client, _| self.clients.get(*client).is_some());
        if self.output.sources.len() > MOST_SOURCES {
            self.output.sources.retain(|worker, _| self.workers.find(*worker).is_some());
        }
        self.confirm_all_output(1);
    }

    /// Sends a client on a new link all that it has not read.
    pub(super) fn repeat_output(&mut self, client: ClientNumber) {
        for piece in self.output.readers.get(&client).into_iter().flat_map(|reader| &reader.unread) {
            self.clients.send(client, ToClient::Output(Box::new(piece.clone())));
        }
    }

    pub(super) fn answer_output(
        &mut self,
        client: ClientNumber,
        request: &OutputRequest,
    ) -> Result<Reply, String> {
        match request {
            OutputRequest::Read(id) => {
                if let Some(reader) = self.output.readers.get_mut(&client) {
                    reader.read_up_to(*id, self.now);
                }
                self.confirm_all_output(CONFIRM_BYTES);
                Ok(Reply::Done)
            }
            OutputRequest::Logs { of, follow } => {
                let attempts = match of {
                    LogSubject::Task(key) => self.logs(key),
                    LogSubject::Job(job) => self.output.logs.read_job(*job),
                };
                let mut covered = Vec::new();
                if *follow {
                    self.output.followers.insert(client, of.clone());
                    let last =
                        |(worker, source): (&_, &Source)| PieceId { worker: *worker, number: source.last };
                    covered.extend(self.output.sources.iter().map(last));
                }
                Ok(Reply::Logs(Logs { attempts, covered }))
            }
            OutputRequest::SchedulerLog => {
                Ok(Reply::LogLines(self.output.own_log.map(|read| read()).unwrap_or_default()))
            }
        }
    }
}
