//! A slab that grows by chunks, so that growing copies nothing and leaves no doubled buffer behind.

const CHUNK: usize = 1024;
/// How many spare chunks one call gives back.
const CHUNKS_PER_SHRINK: usize = 64;

pub(super) struct Arena<T> {
    chunks: Vec<Vec<Option<T>>>,
    /// Those that were in use when it was last empty. It starts afresh then, so that neighbours are close again.
    spare: Vec<Vec<Option<T>>>,
    vacant: Vec<u32>,
    len: usize,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { chunks: Vec::new(), spare: Vec::new(), vacant: Vec::new(), len: 0 }
    }
}

impl<T> Arena<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Every index is below this.
    pub(super) fn places(&self) -> u32 {
        (self.len + self.vacant.len()) as u32
    }

    pub(super) fn insert(&mut self, value: T) -> u32 {
        self.len += 1;
        if let Some(index) = self.vacant.pop() {
            self.chunks[index as usize / CHUNK][index as usize % CHUNK] = Some(value);
            return index;
        }
        let index = self.len - 1;
        if index / CHUNK == self.chunks.len() {
            let mut chunk = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(CHUNK));
            chunk.clear();
            self.chunks.push(chunk);
        }
        self.chunks[index / CHUNK].push(Some(value));
        index as u32
    }

    pub(super) fn remove(&mut self, index: u32) -> Option<T> {
        let value = self.chunks.get_mut(index as usize / CHUNK)?.get_mut(index as usize % CHUNK)?.take()?;
        self.len -= 1;
        self.vacant.push(index);
        if self.len == 0 && self.chunks.len() > 1 {
            self.spare.append(&mut self.chunks);
            self.vacant = Vec::new();
        }
        Some(value)
    }

    pub(super) fn shrink(&mut self) {
        self.spare.truncate(self.spare.len().saturating_sub(CHUNKS_PER_SHRINK));
    }

    pub(super) fn get(&self, index: u32) -> Option<&T> {
        self.chunks.get(index as usize / CHUNK)?.get(index as usize % CHUNK)?.as_ref()
    }

    pub(super) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.chunks.get_mut(index as usize / CHUNK)?.get_mut(index as usize % CHUNK)?.as_mut()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(self.chunks.iter().flatten()).filter_map(|(index, slot)| Some((index, slot.as_ref()?)))
    }
}
