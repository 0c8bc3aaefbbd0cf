//! Finding room for a large value: in the pool, in fresh memory, by spilling, or on disk.

use std::{
    io,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use whimbrel_protocol::{
    Blob, Lease, Segment,
    message::{Failure, FailureKind},
};

use super::{Form, Shared, State, Store, budget::Descriptor, disk, off_thread, pool::Counted};
use crate::executor::SHARED_VALUE_BYTES;

/// Room for one value, which is written at the start of its segment. It counts against the memory
/// limit until it is dropped, and its segment is then reused once nobody leases it.
pub struct Room {
    /// Present until the room is dropped.
    segment: Option<Counted>,
    size_bytes: u64,
    on_disk: bool,
    store: Weak<Shared>,
    /// Readers at the same time share one lease, and so one descriptor.
    lent: Mutex<Weak<Lease>>,
}

impl Room {
    pub fn segment(&self) -> &Segment {
        &self.segment.as_ref().expect("only a room that is being dropped has no segment").segment
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// Writes part of the value. It may block.
    pub(crate) fn fill(&self, bytes: &[u8], offset: u64) -> Result<(), Arc<Failure>> {
        self.segment().write_at(bytes, offset).map_err(|error| match self.store.upgrade() {
            Some(store) if self.on_disk => Store(store).no_room(self.size_bytes, &error.to_string()),
            _ => {
                Failure::shared(FailureKind::Memory, format!("cannot put a result in shared memory: {error}"))
            }
        })
    }

    /// The lease that is out, or with `may_open` a new one if a descriptor can be had.
    pub(super) fn lease(&self, may_open: bool) -> Option<Arc<Lease>> {
        let mut lent = self.lent.lock();
        let lease = match lent.upgrade() {
            None if may_open => Arc::new(self.segment().lease(self.size_bytes).ok()?),
            out => out?,
        };
        *lent = Arc::downgrade(&lease);
        Some(lease)
    }

    pub(super) fn is_on_disk(&self) -> bool {
        self.on_disk
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let (Some(store), Some(segment)) = (self.store.upgrade().map(Store), self.segment.take()) else {
            return;
        };
        let mut state = store.0.state.lock();
        if self.on_disk {
            return store.discard(&mut state, Some(segment));
        }
        state.memory_bytes -= self.size_bytes;
        state.pool.put(segment, self.size_bytes);
        if !state.janitor_runs || store.pool_excess_bytes(&state) > 0 {
            store.wake_janitor(&mut state);
        }
    }
}

impl Store {
    pub(crate) async fn room(&self, size_bytes: u64) -> Result<Room, Arc<Failure>> {
        if !Descriptor::are_short()
            && let Some(Ok(room)) = self.room_in_memory(size_bytes, Self::allowance_bytes)
        {
            return Ok(room);
        }
        let store = self.clone();
        off_thread(move || store.room_blocking(size_bytes)).await
    }

    /// The form in which to keep these bytes.
    pub(crate) async fn form_for(&self, bytes: Blob) -> Result<Form, Arc<Failure>> {
        let size_bytes = bytes.len() as u64;
        if size_bytes < SHARED_VALUE_BYTES {
            return self.admit(size_bytes).map(|()| Form::Heap(bytes));
        }
        let room = self.room(size_bytes).await?;
        off_thread(move || room.fill(&bytes, 0).map(|()| Form::Room(Arc::new(room)))).await
    }

    pub(crate) fn room_blocking(&self, size_bytes: u64) -> Result<Room, Arc<Failure>> {
        while Descriptor::are_short() && self.spill_some() {}
        loop {
            match self.room_in_memory(size_bytes, Self::allowance_bytes) {
                Some(Ok(room)) => return Ok(room),
                None if self.spilling_would_fit(size_bytes) && self.spill_some() => {}
                _ => break,
            }
        }
        self.empty_trash();
        match self.room_on_disk(size_bytes) {
            Ok(room) => {
                self.0.state.lock().total_spilled_bytes += size_bytes;
                Ok(room)
            }
            Err(error) => (self.room_in_memory(size_bytes, Self::ceiling_bytes).and_then(Result::ok))
                .ok_or_else(|| self.no_room(size_bytes, &error.to_string())),
        }
    }

    fn spilling_would_fit(&self, size_bytes: u64) -> bool {
        let state = self.0.state.lock();
        let fixed_bytes = state.memory_bytes.saturating_sub(state.spillable_bytes);
        fixed_bytes.saturating_add(size_bytes) <= self.allowance_bytes(&state)
    }

    /// `None` if it would take the store past `most_bytes`.
    fn room_in_memory(
        &self,
        size_bytes: u64,
        most_bytes: fn(&Self, &State) -> u64,
    ) -> Option<io::Result<Room>> {
        let mut state = self.0.state.lock();
        state.memory_bytes =
            state.memory_bytes.checked_add(size_bytes).filter(|sum| *sum <= most_bytes(self, &state))?;
        let pooled = state.pool.take(size_bytes);
        if self.pool_excess_bytes(&state) > 0 {
            self.wake_janitor(&mut state);
        }
        drop(state);

        let sized = || {
            let (counted, old_bytes) = match pooled {
                Some(pooled) => pooled,
                None => (Segment::create()?.into(), 0),
            };
            if old_bytes != size_bytes {
                counted.segment.resize(size_bytes)?;
            }
            Ok(self.wrap(counted, size_bytes, false))
        };
        Some(sized().inspect_err(|_| self.0.state.lock().memory_bytes -= size_bytes))
    }

    pub(super) fn room_on_disk(&self, size_bytes: u64) -> io::Result<Room> {
        let segment = Segment::from(disk::reserved_file(&self.0.directory, size_bytes)?);
        Ok(self.wrap(segment.into(), size_bytes, true))
    }

    fn wrap(&self, segment: Counted, size_bytes: u64, on_disk: bool) -> Room {
        Room {
            segment: Some(segment),
            size_bytes,
            on_disk,
            store: Arc::downgrade(&self.0),
            lent: Mutex::default(),
        }
    }
}
