//! A slab that grows by chunks, so that growing copies nothing and leaves no doubled buffer behind.

const CHUNK: usize = 1024;
/// How many spare chunks one call gives back.
const CHUNKS_PER_SHRINK: usize = 64;

type Chunk<T> = Box<[Option<T>; CHUNK]>;

fn empty_chunk<T>() -> Chunk<T> {
    let slots: Box<[_]> = std::iter::repeat_with(|| None).take(CHUNK).collect();
    slots.try_into().ok().expect("it has that length")
}

pub(super) struct Arena<T> {
    chunks: Vec<Chunk<T>>,
    /// Those that were in use when it was last empty. It starts afresh then, so that neighbours are close again.
    spare: Vec<Chunk<T>>,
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

    #[inline]
    pub(super) fn insert(&mut self, value: T) -> u32 {
        let index = self.vacant.pop().map_or(self.len, |index| index as usize);
        if index / CHUNK == self.chunks.len() {
            self.chunks.push(self.spare.pop().unwrap_or_else(empty_chunk));
        }
        self.chunks[index / CHUNK][index % CHUNK] = Some(value);
        self.len += 1;
        index as u32
    }

    pub(super) fn remove(&mut self, index: u32) -> Option<T> {
        let value = self.chunks.get_mut(index as usize / CHUNK)?[index as usize % CHUNK].take()?;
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
        self.chunks.get(index as usize / CHUNK)?[index as usize % CHUNK].as_ref()
    }

    pub(super) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.chunks.get_mut(index as usize / CHUNK)?[index as usize % CHUNK].as_mut()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..)
            .zip(self.chunks.iter().flat_map(|chunk| chunk.iter()))
            .filter_map(|(index, slot)| Some((index, slot.as_ref()?)))
    }
}
