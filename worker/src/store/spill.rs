//! Moving the least recently used results to disk, and the thread that does the store's slow work.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::MutexGuard;
use whimbrel_protocol::TaskId;

use super::{
    Form, Packed, State, Store,
    budget::Descriptor,
    disk::{self, Disk},
};

/// Small values are spilled together, about this many bytes at a time.
const CHUNK_BYTES: u64 = 1 << 20;
/// How often a disk that took nothing is tried again.
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// A result that is being spilled. It can be read, used or freed meanwhile.
struct Victim {
    task: TaskId,
    stamp: u64,
    form: Form,
}

impl Store {
    pub(super) fn wake_janitor(&self, state: &mut State) {
        if state.janitor_runs {
            self.0.chores.notify_one();
            return;
        }
        let store = self.clone();
        let spawned =
            std::thread::Builder::new().name("whimbrel-spill".into()).spawn(move || store.do_chores());
        state.janitor_runs =
            spawned.inspect_err(|error| tracing::warn!(%error, "cannot start a thread")).is_ok();
    }

    fn do_chores(&self) {
        let mut state = self.0.state.lock();
        let mut retry_at = Instant::now();
        loop {
            let excess_bytes = self.pool_excess_bytes(&state);
            let dropped = (state.pool.trim(excess_bytes), std::mem::take(&mut state.trash));
            let must_spill =
                self.must_spill(&state) || (Descriptor::are_short() && state.spillable_bytes > 0);
            if !dropped.0.is_empty() || !dropped.1.is_empty() {
                MutexGuard::unlocked(&mut state, || drop(dropped));
            } else if must_spill && retry_at <= Instant::now() {
                if !MutexGuard::unlocked(&mut state, || self.spill_some()) {
                    retry_at = Instant::now() + RETRY_AFTER;
                }
            } else if let Some(until) =
                state.pool.next_expiry().into_iter().chain(must_spill.then_some(retry_at)).min()
            {
                self.0.chores.wait_until(&mut state, until);
            } else {
                state.disk_error = None;
                state.janitor_runs = false;
                return;
            }
        }
    }

    pub(super) fn empty_trash(&self) {
        let trash = std::mem::take(&mut self.0.state.lock().trash);
        drop(trash);
    }

    /// Spills one large result or a chunk of small ones. `false` if none is left, or the disk fails.
    pub(super) fn spill_some(&self) -> bool {
        let mut disk = self.0.disk.lock();
        self.empty_trash();
        let victims = self.0.state.lock().choose_victims();
        if victims.is_empty() {
            return false;
        }
        let written = self.write(&mut disk, &victims);
        // Asked after the write, so that it counts what a failed one gave back.
        let free_bytes = disk::free_bytes(&self.0.directory);

        let mut replaced = Vec::new();
        let mut state = self.0.state.lock();
        let error = match written {
            Ok(forms) => {
                for (victim, form) in victims.iter().zip(forms) {
                    state.total_spilled_bytes += form.size_bytes();
                    let held =
                        state.entries.get(&victim.task).is_some_and(|entry| victim.is_still(&entry.form));
                    replaced.push(if held { state.insert(victim.task, form) } else { Some(form) });
                }
                None
            }
            Err(error) => {
                victims.iter().rev().for_each(|victim| state.by_use.push_front((victim.stamp, victim.task)));
                Some(error.to_string())
            }
        };
        if let (None, Some(error)) = (&state.disk_error, &error) {
            tracing::info!(directory = %self.0.directory.display(), error, "cannot spill");
        }
        (state.disk_error, state.disk_free_bytes) = (error, free_bytes);
        state.spill_capacity_bytes = state.spilled_bytes.saturating_add(free_bytes);
        let spilled = state.disk_error.is_none();
        drop(state);
        drop((victims, replaced));
        spilled
    }

    fn write(&self, disk: &mut Disk, victims: &[Victim]) -> io::Result<Vec<Form>> {
        let size_bytes = victims.iter().map(|victim| victim.form.size_bytes()).sum();
        let source = victims.first().and_then(Victim::file);
        if let Some(source) = source.filter(|_| Descriptor::are_plenty()) {
            let room = self.room_on_disk(size_bytes)?;
            disk::copy(source, room.segment().file(), 0, size_bytes)?;
            return Ok(vec![Form::Room(Arc::new(room))]);
        }
        let chunk = disk.append(&self.0.directory, size_bytes, |pack, offset| match source {
            Some(source) => disk::copy(source, pack, offset, size_bytes),
            None => {
                pack.write_all_at(&victims.iter().map(Victim::bytes).collect::<Vec<_>>().concat(), offset)
            }
        })?;
        let mut end = 0;
        let packed = victims.iter().map(|victim| {
            let (offset, size_bytes) = (end, victim.form.size_bytes());
            end += size_bytes;
            Form::Packed(Packed { chunk: chunk.clone(), offset, size_bytes })
        });
        Ok(packed.collect())
    }
}

impl State {
    /// One result that is in a file, or several that are on the heap.
    fn choose_victims(&mut self) -> Vec<Victim> {
        let (mut victims, mut size_bytes) = (Vec::new(), 0);
        while let Some(&(stamp, task)) = self.by_use.front() {
            if let Some(entry) = self.entries.get(&task).filter(|entry| entry.stamp == stamp) {
                let on_heap = matches!(entry.form, Form::Heap(_));
                if !on_heap && !victims.is_empty() {
                    break;
                }
                size_bytes += if on_heap { entry.form.size_bytes() } else { CHUNK_BYTES };
                victims.push(Victim { task, stamp, form: entry.form.clone() });
            }
            self.by_use.pop_front();
            if size_bytes >= CHUNK_BYTES {
                break;
            }
        }
        victims
    }
}

impl Victim {
    fn file(&self) -> Option<&File> {
        match &self.form {
            Form::Room(room) => Some(room.segment().file()),
            Form::Borrowed(lease, _) => Some(lease.file()),
            _ => None,
        }
    }

    fn bytes(&self) -> &[u8] {
        if let Form::Heap(blob) = &self.form { blob } else { &[] }
    }

    /// Whether the store still holds this very value, and not a later one of the same task.
    fn is_still(&self, stored: &Form) -> bool {
        match (&self.form, stored) {
            (Form::Heap(ours), Form::Heap(theirs)) => std::ptr::eq(&ours[..], &theirs[..]),
            (Form::Room(ours), Form::Room(theirs)) => Arc::ptr_eq(ours, theirs),
            (Form::Borrowed(ours, _), Form::Borrowed(theirs, _)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }
}
