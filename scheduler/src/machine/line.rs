//! A first-in, first-out queue that grows by chunks, so that growing never copies what is in it.

use std::collections::VecDeque;

const CHUNK: usize = 1 << 15;

/// No chunk is empty, unless it is the only one.
pub(super) struct Line<T> {
    chunks: VecDeque<VecDeque<T>>,
    len: usize,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), len: 0 }
    }
}

impl<T> Line<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn front(&self) -> Option<&T> {
        self.chunks.front()?.front()
    }

    pub(super) fn back(&self) -> Option<&T> {
        self.chunks.back()?.back()
    }

    pub(super) fn push_back(&mut self, item: T) {
        self.len += 1;
        match self.chunks.back_mut() {
            Some(chunk) if chunk.len() < CHUNK => chunk.push_back(item),
            _ => self.chunks.push_back([item].into()),
        }
    }

    pub(super) fn pop_front_if(&mut self, goes: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let item = self.chunks.front_mut()?.pop_front_if(goes)?;
        self.len -= 1;
        if self.len > 0 {
            self.chunks.pop_front_if(|chunk| chunk.is_empty());
        }
        Some(item)
    }

    /// Keeps a little room for the next.
    pub(super) fn clear(&mut self) {
        self.chunks.truncate(1);
        self.chunks.iter_mut().for_each(|chunk| {
            chunk.clear();
            chunk.shrink_to(4096);
        });
        self.len = 0;
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.chunks.iter().flatten()
    }

    /// How many lead the line, if all that do come before all that do not.
    pub(super) fn partition_point(&self, leads: impl Fn(&T) -> bool) -> usize {
        self.chunks.iter().map(|chunk| chunk.partition_point(&leads)).sum()
    }
}
