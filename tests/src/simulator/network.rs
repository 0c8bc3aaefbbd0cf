//! Links: ordered, delayed, and losing all that is in flight when they break.

use std::time::Duration;

use whimbrel_scheduler::machine::{Event, LinkId};

use super::{Action, WorkerAction, World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum End {
    Worker(usize),
    Client(usize),
}

struct Link {
    end: End,
    broken_at: Option<Duration>,
    /// When the last message in each direction arrives: to the scheduler, and from it.
    busy_until: [Duration; 2],
}

#[derive(Default)]
pub(super) struct Network(Vec<Link>);

impl Network {
    pub(super) fn open(&mut self, end: End) -> LinkId {
        self.0.push(Link { end, broken_at: None, busy_until: Default::default() });
        LinkId(self.0.len() as u64 - 1)
    }

    pub(super) fn arrives(&self, link: LinkId, now: Duration) -> bool {
        self.0[link.0 as usize].broken_at.is_none_or(|broken_at| now <= broken_at)
    }

    pub(super) fn end(&self, link: LinkId) -> End {
        self.0[link.0 as usize].end
    }

    pub(super) fn open_links(&self) -> Vec<LinkId> {
        (0..).zip(&self.0).filter(|(_, link)| link.broken_at.is_none()).map(|(id, _)| LinkId(id)).collect()
    }
}

impl World {
    pub(super) fn send(&mut self, link: LinkId, action: Action) {
        let direction = usize::from(!matches!(action, Action::ToScheduler(..)));
        let earliest = self.now + self.up_to(self.faults.longest_delay);
        let busy_until = &mut self.network.0[link.0 as usize].busy_until[direction];
        *busy_until = earliest.max(*busy_until);
        let delay = *busy_until - self.now;
        self.plan(delay, action);
    }

    /// Breaks a link now. Each end notices within `noticed`.
    pub(super) fn cut(&mut self, link: LinkId, noticed: Duration) {
        self.break_after(link, Duration::ZERO, noticed);
    }

    /// Closes a link from the scheduler's end, after what it has sent.
    pub(super) fn hang_up(&mut self, link: LinkId) {
        let last = self.network.0[link.0 as usize].busy_until[1];
        self.break_after(link, last.saturating_sub(self.now), Duration::from_millis(1));
    }

    fn break_after(&mut self, link: LinkId, delay: Duration, noticed: Duration) {
        let state = &mut self.network.0[link.0 as usize];
        if state.broken_at.is_some() {
            return;
        }
        state.broken_at = Some(self.now + delay);
        let lost = match state.end {
            End::Worker(worker) => Action::Worker(worker, WorkerAction::LinkLost(link)),
            End::Client(client) => Action::ClientLinkLost(client, link),
        };
        for action in [lost, Action::Scheduler(self.scheduler.life, Event::Closed(link))] {
            let delay = delay + self.up_to(noticed);
            self.plan(delay, action);
        }
    }
}
