//! What each call does, and what it waits for.

use whimbrel_protocol::message::{Answer, Ask, Entry, Offer, Preparation, PreparationId, Resource, Shelf};

use super::{CallId, Change, Coordination, Effect, Machine, lines::Subject};

/// How many names a path may have.
const MAX_DEPTH: usize = 64;

impl Effect {
    /// Of a call that is safe to make again.
    pub(super) fn none(answer: Answer) -> Self {
        Self { answer, needs_receipt: false }
    }

    pub(super) fn once(answer: Answer) -> Self {
        Self { answer, needs_receipt: true }
    }

    /// The receipt keeps the entries' tasks until the client has taken its own holds on them.
    fn read<'a>(entries: impl Iterator<Item = &'a Entry>) -> Self {
        let entries: Vec<_> = entries.cloned().collect();
        let needs_receipt = entries.iter().any(|entry| !entry.tasks.is_empty());
        Self { answer: Answer::Entries(entries), needs_receipt }
    }
}

impl Machine {
    /// Whether the call, standing at that place in its lines, has to wait.
    pub(super) fn must_wait(&self, place: u64, ask: &Ask) -> bool {
        let Coordination { tables, lines, .. } = &self.coordination;
        let length = |queue: &String| tables.queues.get(queue).map_or(0, |queue| queue.items.len() as u64);
        match ask {
            Ask::Await { shelf, name } => !tables.shelves.contains_key(&(*shelf, vec![name.clone()])),
            Ask::Take { queue, count: Some(count @ 1..) } => {
                length(queue) < *count || !lines.is_turn_of(place, &Subject::Items(queue.clone()))
            }
            Ask::Put { queue, .. } => {
                let capacity = tables.queues.get(queue).map_or(0, |queue| queue.capacity);
                // A batch that is larger than the queue could otherwise never be filled.
                let wanted = match lines.first(&Subject::Items(queue.clone())).map(|(_, taker)| &taker.ask) {
                    Some(Ask::Take { count: Some(count), .. }) => *count,
                    _ => 0,
                };
                (capacity > 0 && length(queue) >= capacity.max(wanted))
                    || !lines.is_turn_of(place, &Subject::Room(queue.clone()))
            }
            Ask::Acquire { resources, count, leases } => {
                self.conflict(resources, *leases).is_none() && self.choose(place, resources, *count).is_none()
            }
            Ask::Listen { topic, after: Some(after) } => tables.log.since(topic, *after).is_empty(),
            Ask::Prepared { .. } => !self.are_workers_prepared(),
            _ => false,
        }
    }

    /// `None` says that the call has to wait, and that nothing has changed.
    pub(super) fn carry_out(&mut self, place: u64, call: CallId, ask: &Ask) -> Option<Effect> {
        if self.must_wait(place, ask) {
            return None;
        }
        let tables = &self.coordination.tables;
        let count = |count: usize| Effect::none(Answer::Count(count as u64));
        Some(match ask {
            Ask::Store { shelf, entries, replace } => self.store(*shelf, entries, *replace),
            Ask::Remove { shelf, names } => {
                names.iter().for_each(|name| self.clear_below(*shelf, std::slice::from_ref(name)));
                Effect::once(Answer::Done)
            }
            Ask::Read { shelf, paths } => {
                let mut paths: Vec<_> =
                    paths.iter().map(|path| &path[..path.len().min(MAX_DEPTH + 1)]).collect();
                paths.sort_unstable();
                paths.dedup_by(|path, earlier| path.starts_with(earlier));
                let around = |path| tables.above(*shelf, path).chain(tables.below(*shelf, path));
                Effect::read(paths.into_iter().flat_map(around))
            }
            Ask::Await { shelf, name } => {
                Effect::read(tables.shelves.get(&(*shelf, vec![name.clone()])).into_iter())
            }
            Ask::List(shelf) => {
                let names = tables.below(*shelf, &[]).filter_map(|entry| entry.path.first().cloned());
                Effect::none(Answer::Names(names.collect()))
            }

            Ask::Open { queue, capacity } => {
                let opened = tables.queues.get(queue).filter(|queue| queue.users > 0);
                let (capacity, users) =
                    opened.map_or((*capacity, 1), |queue| (queue.capacity, queue.users + 1));
                self.change(Change::Queue { queue: queue.clone(), capacity, users });
                Effect::once(Answer::Done)
            }
            Ask::Close { queue } => {
                match tables.queues.get(queue).map(|queue| (queue.capacity, queue.users)) {
                    Some((capacity, users @ 2..)) => {
                        self.change(Change::Queue { queue: queue.clone(), capacity, users: users - 1 });
                    }
                    Some(_) => self.change(Change::QueueDropped(queue.clone())),
                    None => {}
                }
                Effect::once(Answer::Done)
            }
            Ask::Put { queue, item } => {
                if !tables.queues.contains_key(queue) {
                    self.change(Change::Queue { queue: queue.clone(), capacity: 0, users: 0 });
                }
                self.change(Change::Pushed {
                    queue: queue.clone(),
                    item: self.entry(&[], item),
                    front: false,
                });
                Effect::once(Answer::Done)
            }
            Ask::Take { queue, count } => self.take(place, queue, *count),
            Ask::Length { queue } => count(tables.queues.get(queue).map_or(0, |queue| queue.items.len())),

            Ask::Limit { semaphore, leases } => self.limit(semaphore, *leases),
            Ask::Acquire { resources, count, leases } => {
                self.acquire(place, call, resources, *count, *leases)
            }
            Ask::Release(lease) => Effect::once(Answer::Count(self.end_lease((call.0, *lease)).into())),
            Ask::Leases { semaphore } => count(self.leases_on(&Resource::Semaphore(semaphore.clone()))),
            Ask::Dissolve { semaphore } => self.dissolve(semaphore),

            Ask::Log { topics, payload } => {
                for topic in topics {
                    let number = self.coordination.tables.log.latest() + 1;
                    self.change(Change::Logged { number, topic: topic.clone(), payload: payload.clone() });
                }
                Effect::once(Answer::Done)
            }
            Ask::History(None) => Effect::none(Answer::Events(tables.log.all().collect())),
            Ask::History(Some(topic)) => Effect::none(Answer::Events(tables.log.since(topic, 0))),
            Ask::Listen { topic, after: Some(after) } => {
                Effect::none(Answer::Events(tables.log.since(topic, *after)))
            }
            Ask::Listen { after: None, .. } => Effect::once(Answer::Count(tables.log.latest())),

            Ask::Prepare { name, call: payload, undo } => {
                let id = PreparationId(call.0, call.1);
                self.prepare(Preparation {
                    id,
                    name: name.clone(),
                    call: payload.clone(),
                    undo: undo.clone(),
                })
            }
            Ask::Unprepare { name } => self.unprepare(name),
            Ask::Preparations => {
                Effect::none(Answer::Names(tables.preparations.iter().map(|one| one.name.clone()).collect()))
            }
            Ask::Prepared { name } => Effect::none(self.outcomes_of(name)),
        })
    }

    /// A key that no task has is left out: whoever asks for it later is told so.
    fn entry(&self, path: &[String], Offer { payload, keys }: &Offer) -> Entry {
        let tasks = keys.iter().filter_map(|key| self.find_by_digest(key.digest()));
        Entry {
            path: path.into(),
            payload: payload.clone(),
            tasks: tasks.map(|task| self.tasks[task].id).collect(),
        }
    }

    fn store(&mut self, shelf: Shelf, entries: &[(Vec<String>, Offer)], replace: bool) -> Effect {
        for (path, _) in entries {
            if !(1..=MAX_DEPTH).contains(&path.len()) {
                return Effect::none(Answer::Conflict(format!("a path has from 1 to {MAX_DEPTH} keys")));
            }
            if !replace && self.coordination.tables.below(shelf, path).next().is_some() {
                return Effect::none(Answer::Conflict(format!("{} already exists", path.join("."))));
            }
        }
        for (path, offer) in entries {
            self.clear_below(shelf, path);
            self.change(Change::Stored(shelf, self.entry(path, offer)));
        }
        Effect::once(Answer::Done)
    }

    fn clear_below(&mut self, shelf: Shelf, path: &[String]) {
        let paths: Vec<_> =
            self.coordination.tables.below(shelf, path).map(|entry| entry.path.clone()).collect();
        paths.into_iter().for_each(|path| self.change(Change::Removed(shelf, path)));
    }

    fn take(&mut self, place: u64, queue: &str, count: Option<u64>) -> Effect {
        let Coordination { tables, lines, .. } = &self.coordination;
        let present =
            tables.queues.get(queue).filter(|_| lines.is_turn_of(place, &Subject::Items(queue.into())));
        let items = present.into_iter().flat_map(|queue| &queue.items);
        let items: Vec<_> = items.take(count.map_or(usize::MAX, |count| count as usize)).cloned().collect();
        if items.is_empty() {
            return Effect::none(Answer::Entries(items));
        }
        self.change(Change::Popped { queue: queue.into(), count: items.len() as u64 });
        Effect::once(Answer::Entries(items))
    }
}
