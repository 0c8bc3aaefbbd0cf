//! The events that clients log, by topic. The oldest make room for the newest.

use std::collections::{BTreeMap, VecDeque};

use whimbrel_protocol::Blob;

pub(super) const EVENTS_PER_TOPIC: usize = 10_000;
const MAX_BYTES: usize = 64 << 20;
/// About what an event takes, beside its topic and payload.
const EVENT_BYTES: usize = 96;

/// Its number, topic and payload.
type Logged = (u64, String, Blob);

#[derive(Default, PartialEq)]
pub(super) struct Log {
    events: BTreeMap<u64, (String, Blob)>,
    topics: BTreeMap<String, VecDeque<u64>>,
    pub bytes: usize,
}

impl Log {
    /// The latest event is never dropped, so no number is given twice.
    pub(super) fn latest(&self) -> u64 {
        self.events.last_key_value().map_or(0, |(number, _)| *number)
    }

    pub(super) fn push(&mut self, number: u64, topic: String, payload: Blob) -> Result<(), &'static str> {
        if number <= self.latest() {
            return Err("events are out of order");
        }
        self.bytes += EVENT_BYTES + topic.len() + payload.len();
        let numbers = self.topics.entry(topic.clone()).or_default();
        numbers.push_back(number);
        let surplus = numbers.front().copied().filter(|_| numbers.len() > EVENTS_PER_TOPIC);
        self.events.insert(number, (topic, payload));
        surplus.into_iter().for_each(|oldest| self.drop_first_of_its_topic(oldest));
        while let Some(&oldest) = self.events.keys().next()
            && self.bytes > MAX_BYTES
            && oldest != number
        {
            self.drop_first_of_its_topic(oldest);
        }
        Ok(())
    }

    fn drop_first_of_its_topic(&mut self, number: u64) {
        let Some((topic, payload)) = self.events.remove(&number) else { return };
        self.bytes -= EVENT_BYTES + topic.len() + payload.len();
        if self
            .topics
            .get_mut(&topic)
            .is_some_and(|numbers| numbers.pop_front().is_some() && numbers.is_empty())
        {
            self.topics.remove(&topic);
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Logged> {
        self.events.iter().map(|(number, (topic, payload))| (*number, topic.clone(), payload.clone()))
    }

    pub(super) fn since(&self, topic: &str, after: u64) -> Vec<Logged> {
        let Some(numbers) = self.topics.get(topic) else { return Vec::new() };
        let later = numbers.range(numbers.partition_point(|number| *number <= after)..);
        later.map(|number| (*number, topic.into(), self.events[number].1.clone())).collect()
    }
}
