//! The batches that a client is filling, or keeps until the scheduler has them safe.

use std::{collections::VecDeque, mem, sync::Arc};

use rustc_hash::FxHashSet;
use whimbrel_protocol::{
    Digest, HoldId,
    message::{FromClient, Op, Options, Row},
};

use super::Hold;

const BATCH_BYTES: usize = 1 << 20;
const BATCH_ROWS: usize = 4096;
/// At least what an operation or a row takes beside its payload, in memory or on the wire.
pub(super) const OVERHEAD_BYTES: usize = 128;
pub(super) const ID_BYTES: usize = 9;
/// More would hold the scheduler up.
const BATCH_RELEASES: usize = 4 * BATCH_ROWS;

/// Another client's hold that a batch attaches to. It is kept until that batch is durable.
#[derive(Clone)]
pub(super) struct Borrowed {
    pub(super) hold: Hold,
    /// The other client's batch that the scheduler must have first.
    pub(super) after: u64,
}

#[derive(Clone)]
pub(super) struct Batch {
    pub(super) message: Arc<FromClient>,
    pub(super) borrowed: Vec<Borrowed>,
    pub(super) bytes: usize,
}

#[derive(Default)]
pub(super) struct Outbox {
    ops: Vec<Op>,
    rows: usize,
    bytes: usize,
    borrowed: Vec<Borrowed>,
    /// Releases wait for the end of the batch, so that they do not split its runs of rows.
    releases: Vec<HoldId>,
    /// A row with one of these keys must come after the releases, to be a new task.
    released_keys: FxHashSet<Digest>,
    /// The closed batches after number `durable`.
    kept: VecDeque<Batch>,
    kept_bytes: usize,
    durable: u64,
    sent: u64,
}

impl Outbox {
    pub(super) fn push_row(&mut self, options: &Arc<Options>, row: Row, key: Option<Digest>, bytes: usize) {
        self.make_room(bytes);
        if key.is_some_and(|key| self.released_keys.contains(&key)) {
            self.write_releases();
        }
        self.rows += 1;
        match self.ops.last_mut() {
            Some(Op::Submit { options: last, rows }) if Arc::ptr_eq(last, options) => rows.push(row),
            _ => {
                self.bytes += OVERHEAD_BYTES + options.workers.iter().map(String::len).sum::<usize>();
                self.ops.push(Op::Submit { options: options.clone(), rows: vec![row] });
            }
        }
    }

    /// Makes room for that many more rows after the last.
    pub(super) fn expect_rows(&mut self, count: usize) {
        if let Some(Op::Submit { rows, .. }) = self.ops.last_mut() {
            rows.reserve(count.min(BATCH_ROWS.saturating_sub(self.rows)));
        }
    }

    pub(super) fn push_release(&mut self, hold: HoldId, key: Option<Digest>) {
        self.make_room(ID_BYTES);
        self.releases.push(hold);
        if let Some(key) = key {
            self.released_keys.insert(key);
        }
    }

    pub(super) fn push_watch(&mut self, hold: HoldId) {
        self.make_room(ID_BYTES);
        match self.ops.last_mut() {
            Some(Op::Watch(holds)) => holds.push(hold),
            _ => self.ops.push(Op::Watch(vec![hold])),
        }
    }

    pub(super) fn push(&mut self, op: Op, payload_bytes: usize) {
        self.make_room(OVERHEAD_BYTES + payload_bytes);
        self.write_releases();
        self.ops.push(op);
    }

    pub(super) fn push_for_each(&mut self, holds: &[HoldId], op: impl Fn(Vec<HoldId>) -> Op) {
        for chunk in holds.chunks(BATCH_BYTES / ID_BYTES) {
            self.push(op(chunk.to_vec()), chunk.len() * ID_BYTES);
        }
    }

    /// Makes the operation that was pushed last depend on another client's hold.
    pub(super) fn borrow(&mut self, borrowed: Borrowed) {
        self.borrowed.push(borrowed);
    }

    fn make_room(&mut self, bytes: usize) {
        if self.bytes + bytes > BATCH_BYTES
            || self.rows >= BATCH_ROWS
            || self.releases.len() >= BATCH_RELEASES
        {
            self.cut();
        }
        self.bytes += bytes;
    }

    fn write_releases(&mut self) {
        if !self.releases.is_empty() {
            self.ops.push(Op::Release(mem::take(&mut self.releases)));
            self.released_keys.clear();
        }
    }

    /// Closes the open batch, and returns the number of the last one.
    pub(super) fn cut(&mut self) -> u64 {
        self.write_releases();
        if !self.ops.is_empty() {
            let message =
                Arc::new(FromClient::Batch { number: self.last() + 1, ops: mem::take(&mut self.ops) });
            let bytes = mem::take(&mut self.bytes) + OVERHEAD_BYTES;
            self.kept.push_back(Batch { message, borrowed: mem::take(&mut self.borrowed), bytes });
            self.kept_bytes += bytes;
            self.rows = 0;
        }
        self.last()
    }

    fn last(&self) -> u64 {
        self.durable + self.kept.len() as u64
    }

    /// The number of the batch that holds the operation that was pushed last.
    pub(super) fn newest(&self) -> u64 {
        self.last() + u64::from(!self.ops.is_empty())
    }

    pub(super) fn backlog_bytes(&self) -> usize {
        self.kept_bytes + self.bytes
    }

    pub(super) fn durable(&self) -> u64 {
        self.durable
    }

    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    /// The next batch that this link has not carried, closed now if need be.
    ///
    /// One that waits for another client must be `first` in its frame, or it would hold back what
    /// that client may be waiting for in turn.
    pub(super) fn next_unsent(&mut self, even_releases_alone: bool, first: bool) -> Option<Batch> {
        if self.sent == self.last() && (even_releases_alone || !self.ops.is_empty()) {
            self.cut();
        }
        let batch = self.kept.get((self.sent - self.durable) as usize)?;
        (first || batch.borrowed.is_empty()).then(|| {
            self.sent += 1;
            batch.clone()
        })
    }

    /// Starts a new link after the batch `received`, unless what should follow it is gone.
    pub(super) fn resume(&mut self, received: u64) -> bool {
        let possible = (self.durable..=self.last()).contains(&received);
        if possible {
            self.sent = received;
        }
        possible
    }

    /// Gives up the batches that are durable, to be dropped outside the lock.
    pub(super) fn confirm(&mut self, durable: u64) -> Vec<Batch> {
        let count = durable.min(self.sent).saturating_sub(self.durable);
        self.durable += count;
        let batches: Vec<_> = self.kept.drain(..count as usize).collect();
        self.kept_bytes -= batches.iter().map(|batch| batch.bytes).sum::<usize>();
        batches
    }
}

#[cfg(test)]
mod tests {
    use whimbrel_protocol::{FunctionId, KeySpec};

    use super::*;

    fn push(outbox: &mut Outbox, options: &Arc<Options>, hold: u64, key: Option<Digest>, bytes: usize) {
        let (arguments, inputs) = Default::default();
        let (hold, function) = (HoldId(hold), FunctionId(0));
        let row = Row { hold, key: KeySpec::Unique, function, arguments, inputs, watched: true };
        outbox.push_row(options, row, key, bytes);
    }

    /// Each batch that is still to be sent, as its number and a word for each operation.
    fn send(outbox: &mut Outbox) -> Vec<String> {
        let describe = |op: &Op| match op {
            Op::Submit { rows, .. } => format!(" submit*{}", rows.len()),
            Op::Release(holds) => format!(" release*{}", holds.len()),
            other => format!(" {other:?}"),
        };
        std::iter::from_fn(|| outbox.next_unsent(true, true))
            .map(|batch| match &*batch.message {
                FromClient::Batch { number, ops } => {
                    format!("{number}:{}", String::from_iter(ops.iter().map(describe)))
                }
                other => panic!("{other:?} is no batch"),
            })
            .collect()
    }

    #[test]
    fn releases_do_not_split_a_run_of_rows() {
        let (mut outbox, options) = (Outbox::default(), Arc::default());
        for hold in 0..3 {
            push(&mut outbox, &options, hold, None, 1);
            outbox.push_release(HoldId(hold), None);
        }
        assert_eq!(send(&mut outbox), ["1: submit*3 release*3"]);
    }

    #[test]
    fn a_key_is_released_before_it_is_used_again() {
        let (mut outbox, options, key) = (Outbox::default(), Arc::default(), Some(Digest(1, 2)));
        push(&mut outbox, &options, 0, key, 1);
        outbox.push_release(HoldId(0), key);
        push(&mut outbox, &options, 1, key, 1);
        assert_eq!(send(&mut outbox), ["1: submit*1 release*1 submit*1"]);
    }

    #[test]
    fn batches_are_cut_by_rows_and_by_bytes() {
        let (mut outbox, options) = (Outbox::default(), Arc::default());
        (0..=BATCH_ROWS as u64).for_each(|hold| push(&mut outbox, &options, hold, None, 1));
        push(&mut outbox, &options, 9_000, None, 2 * BATCH_BYTES);
        push(&mut outbox, &options, 9_001, None, 1);
        assert_eq!(send(&mut outbox), ["1: submit*4096", "2: submit*1", "3: submit*1", "4: submit*1"]);
    }

    #[test]
    fn a_new_link_gets_what_the_scheduler_lacks() {
        let (mut outbox, options) = (Outbox::default(), Arc::default());
        for hold in 0..3 {
            push(&mut outbox, &options, hold, None, 1);
            send(&mut outbox);
        }
        outbox.confirm(1);
        assert!(!outbox.resume(0) && !outbox.resume(4));
        assert!(outbox.resume(2));
        assert_eq!(send(&mut outbox), ["3: submit*1"]);
        outbox.confirm(u64::MAX);
        assert_eq!((outbox.durable(), outbox.backlog_bytes()), (3, 0));
    }
}
