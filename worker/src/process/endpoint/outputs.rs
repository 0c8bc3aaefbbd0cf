//! The outputs of an executor's recent jobs, for those that follow them. A job that names one that is
//! no longer here is bounced, and sent again with the stored result.

use std::collections::VecDeque;

use whimbrel_protocol::Blob;

use crate::executor::MAX_JOBS;

/// When a job is sent, the worker may not have heard of `MAX_JOBS` ends, and as many jobs may run before it.
const PLACES: usize = 2 * MAX_JOBS;
/// Beyond this, the oldest outputs of over `SMALL_BYTES` go early.
const MOST_BYTES: usize = 4 << 20;
const SMALL_BYTES: usize = 64;

#[derive(Default)]
pub(super) struct Outputs {
    /// Each at its ticket's remainder.
    places: Vec<Option<(u64, Blob)>>,
    /// The tickets and sizes of those that are not small, oldest first.
    large: VecDeque<(u64, usize)>,
    large_bytes: usize,
}

impl Outputs {
    pub(super) fn get(&self, ticket: u64) -> Option<&Blob> {
        let (held, output) = self.places.get(ticket as usize % PLACES)?.as_ref()?;
        (*held == ticket).then_some(output)
    }

    pub(super) fn insert(&mut self, ticket: u64, output: Blob) {
        if output.len() > SMALL_BYTES {
            self.large.push_back((ticket, output.len()));
            self.large_bytes += output.len();
        }
        let place = ticket as usize % PLACES;
        self.places.resize(self.places.len().max(place + 1), None);
        self.places[place] = Some((ticket, output));
        while let Some((oldest, bytes)) = self.large.pop_front_if(|_| self.large_bytes > MOST_BYTES) {
            self.large_bytes -= bytes;
            self.places[oldest as usize % PLACES].take_if(|(held, _)| *held == oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_output_gives_way_to_newer_ones_and_is_never_taken_for_another() {
        let mut outputs = Outputs::default();
        let later = 7 + PLACES as u64;
        outputs.insert(7, vec![1; MOST_BYTES / 2].into());
        outputs.insert(later, vec![2].into());
        outputs.insert(8, vec![3; MOST_BYTES / 2].into());
        outputs.insert(9, vec![4; MOST_BYTES / 2 + 1].into());
        let first_bytes = [7, later, 8, 9].map(|ticket| outputs.get(ticket).map(|output| output[0]));
        assert_eq!(first_bytes, [None, Some(2), None, Some(4)]);
    }
}
