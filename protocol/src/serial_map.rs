//! Hash tables whose keys are counted up, as ids and tickets are.
//!
//! Such keys come and go in runs. Hashing each run to neighbouring buckets makes a large table cost
//! one cache miss for a run, instead of one for each key.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasherDefault, Hasher},
};

pub type SerialMap<K, V> = HashMap<K, V, BuildHasherDefault<SerialHasher>>;
pub type SerialSet<K> = HashSet<K, BuildHasherDefault<SerialHasher>>;

const RUN_BITS: u32 = 3;
/// The standard table tells the keys in a group of buckets apart by this many top bits.
const TAG_BITS: u32 = 7;

#[derive(Default)]
pub struct SerialHasher(u64);

impl Hasher for SerialHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u64((*byte).into()));
    }

    #[inline]
    fn write_u32(&mut self, number: u32) {
        self.write_u64(number.into());
    }

    #[inline]
    fn write_u64(&mut self, number: u64) {
        let mix = |bits: u64| {
            let product = u128::from(bits) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        };
        let (run, place) = (mix(mix(self.0 ^ number >> RUN_BITS)), number % (1 << RUN_BITS));
        self.0 = run.wrapping_add(place) ^ place << (u64::BITS - TAG_BITS);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use super::*;

    #[test]
    fn keys_at_any_stride_spread_over_the_buckets() {
        let hasher = BuildHasherDefault::<SerialHasher>::default();
        for shift in 0..48 {
            let buckets: HashSet<_> = (0..4096u64).map(|key| hasher.hash_one(key << shift) % 8192).collect();
            assert!(buckets.len() > 2048, "a stride of 2^{shift} fills {} buckets", buckets.len());
        }
    }
}
