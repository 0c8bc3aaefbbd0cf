//! The thread that writes the journal, off the path that tasks take. All that gathered while it
//! synced goes into its next write.

use std::{
    io,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
        mpsc::{self, RecvTimeoutError},
    },
    thread::JoinHandle,
    time::Duration,
};

use super::{Journal, format};
use crate::{
    driver::{Inbox, Input},
    machine::{Event, Machine, Mark, Record},
};

/// A journal is rewritten once it is this many times the size of what is live, plus the slack.
const GROWTH: u64 = 3;
const SLACK_BYTES: u64 = 256 << 10;
const COMPACT_EVERY: Duration = Duration::from_secs(1);
/// Past these it is rewritten at once. So a rewrite falls between two waves of work, where it copies
/// little, and not on the crest of the next.
const LULL_GROWTH: u64 = 8;
const LULL_SLACK_BYTES: u64 = 4 << 20;
/// While writes keep coming, syncs are this far apart: each costs as much as hundreds of tasks.
const SYNC_EVERY: Duration = Duration::from_millis(5);
const RETRY_EVERY: Duration = Duration::from_millis(250);

enum Job {
    Append(Mark, Vec<Record>),
    /// Covers all that was appended before it.
    Compact(Vec<Record>),
}

#[derive(Default)]
struct Sizes {
    journal_bytes: AtomicU64,
    /// By how much the last snapshot was larger than its estimate.
    excess_bytes: AtomicU64,
    /// The last rewrite is under way, or has failed.
    is_rewrite_owed: AtomicBool,
}

pub(crate) struct JournalThread {
    jobs: mpsc::Sender<(Job, u64)>,
    sizes: Arc<Sizes>,
    next_compaction: Duration,
    thread: JoinHandle<()>,
}

impl JournalThread {
    pub(crate) fn start(journal: Journal, inbox: Inbox) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let sizes = Arc::new(Sizes { journal_bytes: journal.size_bytes.into(), ..Sizes::default() });
        let shared = sizes.clone();
        let thread = std::thread::Builder::new()
            .name("whimbrel-journal".into())
            .spawn(move || write(journal, &queue, &shared, &inbox))?;
        Ok(Self { jobs, sizes, next_compaction: Duration::ZERO, thread })
    }

    pub(crate) fn append(&mut self, mark: Mark, records: Vec<Record>) {
        let _ = self.jobs.send((Job::Append(mark, records), 0));
    }

    pub(crate) fn compact_if_due(&mut self, now: Duration, machine: &Machine) {
        let live_bytes = machine.live_bytes();
        // An estimate that is too low must not bring one rewrite after another, nor stop them for good.
        let excess_bytes =
            self.sizes.excess_bytes.load(Relaxed).min(live_bytes.saturating_mul(1024) + SLACK_BYTES);
        let (growth, slack_bytes) = match now >= self.next_compaction {
            true => (GROWTH, SLACK_BYTES),
            false if self.sizes.is_rewrite_owed.load(Acquire) => return,
            false => (LULL_GROWTH, LULL_SLACK_BYTES),
        };
        if self.sizes.journal_bytes.load(Relaxed) > growth * (live_bytes + excess_bytes) + slack_bytes {
            self.next_compaction = now + COMPACT_EVERY;
            self.sizes.journal_bytes.store(0, Relaxed);
            self.sizes.is_rewrite_owed.store(true, Relaxed);
            let _ = self.jobs.send((Job::Compact(machine.snapshot()), live_bytes));
        }
    }

    /// Waits until all is written, and the state directory is unlocked.
    pub(crate) async fn finish(self) {
        let Self { jobs, thread, .. } = self;
        drop(jobs);
        let _ = tokio::task::spawn_blocking(|| thread.join()).await;
    }
}

fn write(mut journal: Journal, queue: &mpsc::Receiver<(Job, u64)>, sizes: &Sizes, inbox: &Inbox) {
    // Commits that are not durable yet stay here, for as long as the disk is full.
    let (mut pending, mut mark, mut failing) = (Vec::new(), Mark::default(), false);
    loop {
        let first = match queue.recv_timeout(if failing { RETRY_EVERY } else { Duration::MAX }) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        let began = std::time::Instant::now();
        for (job, estimate_bytes) in first.into_iter().chain(queue.try_iter().take(1024)) {
            match job {
                Job::Append(last, records) => {
                    format::encode_commit(&records, &mut pending);
                    mark = last;
                }
                Job::Compact(snapshot) => match journal.compact(&snapshot) {
                    Ok(()) => {
                        pending.clear();
                        sizes.excess_bytes.store(journal.size_bytes.saturating_sub(estimate_bytes), Relaxed);
                        sizes.journal_bytes.store(journal.size_bytes, Relaxed);
                        sizes.is_rewrite_owed.store(false, Release);
                    }
                    Err(error) => tracing::debug!(%error, "cannot compact the journal"),
                },
            }
        }
        let written = if pending.is_empty() { Ok(()) } else { journal.append(&pending) };
        sizes
            .journal_bytes
            .store(journal.size_bytes + if written.is_ok() { 0 } else { pending.len() as u64 }, Relaxed);
        let event = match written {
            Ok(()) => {
                pending.clear();
                pending.shrink_to(4 << 20);
                if std::mem::take(&mut failing) {
                    tracing::info!("the journal can be written again");
                }
                Event::Durable(mark)
            }
            Err(error) => {
                let reason = format!(
                    "the scheduler takes no new work, because it cannot write {}: {error}",
                    journal.path.display()
                );
                if !std::mem::replace(&mut failing, true) {
                    tracing::error!("{reason}");
                }
                Event::JournalFailing(reason)
            }
        };
        let _ = inbox.0.blocking_send(Input::Event(event));
        std::thread::sleep(SYNC_EVERY.saturating_sub(began.elapsed()));
    }
}
