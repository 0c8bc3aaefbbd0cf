//! Values grouped by a small integer key, in one array.

pub(super) struct Grouped<T> {
    /// Where each key's values begin, and then where the last end.
    pub(super) offsets: Vec<usize>,
    pub(super) values: Vec<T>,
}

impl<T: Copy + Default> Grouped<T> {
    /// The values of one key stay in their order.
    pub(super) fn new(keys: usize, pairs: impl Iterator<Item = (u32, T)> + Clone) -> Self {
        let mut offsets = vec![0; keys + 1];
        pairs.clone().for_each(|(key, _)| offsets[key as usize + 1] += 1);
        for key in 0..keys {
            offsets[key + 1] += offsets[key];
        }
        let (mut values, mut next) = (vec![T::default(); offsets[keys]], offsets.clone());
        pairs.for_each(|(key, value)| {
            values[next[key as usize]] = value;
            next[key as usize] += 1;
        });
        Self { offsets, values }
    }

    pub(super) fn of(&self, key: usize) -> &[T] {
        &self.values[self.offsets[key]..self.offsets[key + 1]]
    }
}
