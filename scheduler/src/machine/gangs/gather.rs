//! How a waiting gang comes by its room.
//!
//! Gangs take turns. One that could never fit holds nothing up. Any other claims its room on every
//! worker that could run it, so that whatever comes free first is its own. A claim yields to all that
//! has an earlier turn and to nothing else, so no two gangs wait for each other, and none starves.
//!
//! Tasks are kept out only while that brings the start nearer. They may use the room while the gang
//! waits for another gang to end, which may itself be waiting for them, and they may use its slots
//! while it waits for memory or a resource.

use rustc_hash::FxHashMap;
use whimbrel_protocol::message::Booking;

use super::{Amounts, Gang, Turn};
use crate::machine::{
    Machine,
    load::WorkerIndex,
    task::{State, TaskIndex},
};

/// Room on one worker that tasks with a later turn must leave free.
#[derive(Debug)]
pub(in crate::machine) struct Reservation {
    turn: Turn,
    amounts: Amounts,
}

/// What earlier gangs have claimed on each worker.
type Claims = FxHashMap<WorkerIndex, Amounts>;

/// How many of a gang's ranks one worker has room for.
pub(super) struct Room {
    pub worker: WorkerIndex,
    each: Amounts,
    /// With nothing else running.
    pub ever: u32,
    /// Once its tasks have ended, though not its ranks.
    pub soon: u32,
    /// If slots were no object.
    pub but_for_slots: u32,
    pub now: u32,
}

pub(super) fn total(rooms: &[Room], count: impl Fn(&Room) -> u32) -> usize {
    rooms.iter().map(|room| count(room) as usize).sum()
}

impl Machine {
    /// Hands out queued tasks and starts gangs, each in its turn.
    pub(in crate::machine) fn dispatch_with_gangs(&mut self) {
        self.review_gangs();
        self.gather(false);
        self.dispatch();
        if self.gather(true) {
            self.dispatch();
        }
    }

    /// Whether the task can go to this worker and leave free what is reserved there.
    pub(in crate::machine) fn passes_reservations(&self, task: TaskIndex, at: WorkerIndex) -> bool {
        let worker = &self.workers[at];
        if worker.reservations.is_empty() {
            return true;
        }
        let turn = self.tasks[task].turn();
        let mut reserved = Amounts::default();
        for earlier in worker.reservations.iter().filter(|reservation| reservation.turn < turn) {
            reserved.add(&earlier.amounts, 1.0);
        }
        let plain = Booking::default();
        let booking = self.tasks[task].options.as_ref().map_or(&plain, |options| &options.booking);
        let needed = Amounts::of(booking, &worker.spec).within(&reserved);
        // A resident value may be unable to move, and its consumer would fail anywhere else.
        let is_tied = || {
            self.tasks.inputs(task).any(|input| {
                !input.is_actor()
                    && matches!(&input.state, State::Done(stored) if stored.resident && stored.replicas[..] == [at])
            })
        };
        Amounts::free(worker).less(&reserved).fits(&needed) > 0 || is_tied()
    }

    /// Makes the reservations anew. With `start`, gangs that have their room start. Says whether any did.
    fn gather(&mut self, start: bool) -> bool {
        if std::mem::take(&mut self.gangs.has_reservations) {
            for worker in self.workers.indices() {
                self.workers[worker].reservations.clear();
            }
        }
        let (mut claims, mut any_started) = (Claims::default(), false);
        // The smallest gang of each kind that could not start. No larger one behind it can.
        let mut smallest_left = FxHashMap::default();
        for (turn, index) in self.gangs.waiting.iter().copied().collect::<Vec<_>>() {
            let Some(gang) = self.gangs.all.get(&index) else { continue };
            let (size, class) = (gang.ranks.len(), self.tasks[gang.ranks[0]].class);
            let smallest = smallest_left.entry((class, gang.shape.spread)).or_insert(usize::MAX);
            if *smallest <= size || self.gangs.touched.contains(&index) {
                continue;
            }
            self.classes[class].refresh(&self.workers);
            let rooms = self.rooms(gang, self.classes[class].eligible(), &claims);
            if start && total(&rooms, |room| room.now) >= size && self.last_attempt_left_on(index).is_none() {
                let seats = self.seat(gang, &rooms);
                self.start_attempt(index, &seats);
                any_started = true;
                continue;
            }
            *smallest = size;
            if total(&rooms, |room| room.ever) >= size {
                for room in &rooms {
                    claims.entry(room.worker).or_default().add(&room.each, room.ever.into());
                }
                if total(&rooms, |room| room.soon) >= size {
                    self.reserve(index, turn, &rooms, total(&rooms, |room| room.but_for_slots) >= size);
                }
            }
        }
        self.place_all();
        any_started
    }

    /// The room for a gang on each of these workers, after the claims of earlier gangs.
    pub(super) fn rooms(&self, gang: &Gang, workers: &[WorkerIndex], claims: &Claims) -> Vec<Room> {
        let (size, nothing) = (gang.ranks.len() as u32, Amounts::default());
        let room = |&at: &WorkerIndex| {
            let (worker, claimed) = (&self.workers[at], claims.get(&at).unwrap_or(&nothing));
            let each = Amounts::of(&gang.options.booking, &worker.spec);
            // A task that has seceded may be waiting for one that a reservation would keep out.
            let whole = Amounts::offered(&worker.spec).less(&worker.load.by_seceded);
            let (ever, free) = (whole.fits(&each), Amounts::free(worker).less(claimed));
            let open = u32::from(worker.takes_work());
            Room {
                worker: at,
                ever: ever.min(size),
                soon: open * whole.less(&worker.load.by_ranks).less(claimed).fits(&each),
                but_for_slots: open * free.fits(&each.clone().without_slots()),
                now: open * free.fits(&each),
                each,
            }
        };
        let mut rooms: Vec<_> = workers.iter().map(room).collect();
        let enough = |most: &u32| total(&rooms, |room| room.ever.min(*most)) >= size as usize;
        let highest = rooms.iter().map(|room| room.ever).max().filter(|_| gang.shape.spread);
        let most = (1..=highest.unwrap_or(0)).find(enough).unwrap_or(size);
        for room in &mut rooms {
            room.ever = room.ever.min(most);
            for count in [&mut room.soon, &mut room.but_for_slots, &mut room.now] {
                *count = room.ever.min(*count);
            }
        }
        rooms
    }

    fn reserve(&mut self, index: TaskIndex, turn: Turn, rooms: &[Room], with_slots: bool) {
        self.gangs.has_reservations = true;
        for room in rooms.iter().filter(|room| room.soon > 0) {
            let mut amounts = Amounts::default();
            amounts.add(&room.each, room.soon.into());
            let amounts = if with_slots { amounts } else { amounts.without_slots() };
            self.workers[room.worker].reservations.push(Reservation { turn, amounts });
        }
        let is_short = with_slots && total(rooms, |room| room.now) < self.gangs.all[&index].ranks.len();
        if let Some(gang) = self.gangs.all.get_mut(&index).filter(|gang| is_short && !gang.has_recalled) {
            gang.has_recalled = true;
            for room in rooms.iter().filter(|room| room.soon > room.now) {
                self.recall_later_than(turn, room.worker);
            }
        }
    }

    /// Takes back the tasks that wait on a worker, and have a later turn.
    fn recall_later_than(&mut self, turn: Turn, worker: WorkerIndex) {
        let runs = self.workers[worker].runs.values().filter(|run| run.started_at.is_none());
        let tasks = runs.filter_map(|run| Some(&self.tasks[run.task?]));
        let later = tasks.filter(|task| task.turn() > turn && !task.is_of_gang());
        for id in later.map(|task| task.id).collect::<Vec<_>>() {
            self.recall(worker, id, None);
        }
    }

    /// A worker on which some part of the gang's last attempt has yet to end.
    pub(super) fn last_attempt_left_on(&self, index: TaskIndex) -> Option<WorkerIndex> {
        let tasks = self.gangs.all.get(&index)?.ranks.iter().chain([&index]);
        let ids: Vec<_> = tasks.map(|task| self.tasks[*task].id).collect();
        let mut busy = self.workers.iter().filter(|(_, worker)| !worker.runs.is_empty());
        busy.find(|(_, worker)| ids.iter().any(|id| worker.runs.contains_key(id))).map(|(at, _)| at)
    }
}
