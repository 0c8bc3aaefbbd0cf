//! The sightings that wait to be taken. They lie in small blocks of one size, so that growing copies
//! nothing, and the next ones fit the memory that the last gave back.

use super::Sighting;

const BLOCK: usize = 256;
/// How many sightings may wait. More are missed.
const MOST: usize = 1 << 18;

/// Sightings in order, each with its Unix time in microseconds.
#[derive(Debug, Default)]
pub struct Sightings {
    blocks: Vec<Vec<(u64, Sighting)>>,
    count: usize,
    /// Later ones found no room.
    pub missed: bool,
}

impl Sightings {
    #[inline]
    pub fn push(&mut self, at_us: u64, sighting: Sighting) {
        if self.count == MOST {
            self.missed = true;
            return;
        }
        if self.count.is_multiple_of(BLOCK) {
            self.blocks.push(Vec::with_capacity(BLOCK));
        }
        self.blocks[self.count / BLOCK].push((at_us, sighting));
        self.count += 1;
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn iter(&self) -> impl Iterator<Item = &(u64, Sighting)> {
        self.blocks.iter().flatten()
    }

    /// Gives up its memory as it goes.
    pub fn drain(self) -> impl Iterator<Item = (u64, Sighting)> {
        self.blocks.into_iter().flatten()
    }
}
