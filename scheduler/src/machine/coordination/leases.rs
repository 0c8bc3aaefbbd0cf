//! Leases on locks and semaphores, and their end with the process that holds them.

use std::time::Duration;

use whimbrel_protocol::{
    ClientNumber,
    message::{Answer, Resource},
};

use super::{
    CallId, Change, Effect, Machine, calls_of,
    lines::{Subject, Waiter},
};

/// How long leases outlast their client's link. A client that lives dials again within milliseconds.
pub(super) const AWAY_GRACE: Duration = Duration::from_secs(3);
/// How long they outlast its last word, as when its host has vanished or a forked child keeps its
/// socket open.
pub(super) const SILENT_GRACE: Duration = Duration::from_secs(30);
/// How long a restarted scheduler waits for their holders.
pub(super) const RESTART_GRACE: Duration = Duration::from_secs(10);

impl Machine {
    pub(super) fn leases_on(&self, resource: &Resource) -> usize {
        self.coordination.tables.holders.get(resource).map_or(0, |holders| holders.len())
    }

    pub(super) fn limit_of(&self, resource: &Resource) -> u64 {
        match resource {
            Resource::Semaphore(name) => self.coordination.tables.limits.get(name).copied().unwrap_or(1),
            Resource::Part(_) => 1,
        }
    }

    /// Says so if one of the resources is known to have another number of leases.
    pub(super) fn conflict(&self, resources: &[Resource], leases: u64) -> Option<Effect> {
        let is_known = |resource: &Resource| self.limit_of(resource) != 1 || self.leases_on(resource) > 0;
        let known = resources.iter().filter(|resource| is_known(resource));
        let other = known.map(|resource| self.limit_of(resource)).find(|limit| *limit != leases)?;
        Some(Effect::none(Answer::Conflict(format!("Inconsistent max leases: {leases}, expected: {other}"))))
    }

    /// The first `count` resources that are free, and that nobody ahead in line waits for.
    pub(super) fn choose(&self, place: u64, resources: &[Resource], count: u64) -> Option<Vec<Resource>> {
        let is_free = |resource: &&Resource| {
            (self.leases_on(resource) as u64) < self.limit_of(resource)
                && self.coordination.lines.is_turn_of(place, &Subject::Lease((*resource).clone()))
        };
        let chosen: Vec<_> = resources.iter().filter(is_free).take(count as usize).cloned().collect();
        (chosen.len() as u64 == count).then_some(chosen)
    }

    pub(super) fn limit(&mut self, semaphore: &str, leases: u64) -> Effect {
        let resource = Resource::Semaphore(semaphore.into());
        if let Some(conflict) = self.conflict(std::slice::from_ref(&resource), leases) {
            return conflict;
        }
        if self.limit_of(&resource) != leases {
            self.change(Change::Limit(semaphore.into(), Some(leases)));
            self.coordination.lines.stir(Subject::Lease(resource));
        }
        Effect::none(Answer::Done)
    }

    /// The lease serves as the call's receipt, so one that has ended is never confirmed.
    pub(super) fn acquire(
        &mut self,
        place: u64,
        call: CallId,
        resources: &[Resource],
        count: u64,
        leases: u64,
    ) -> Effect {
        if let Some(conflict) = self.conflict(resources, leases) {
            return conflict;
        }
        let mut chosen = self.choose(place, resources, count).unwrap_or_default();
        chosen.sort_unstable();
        chosen.dedup();
        for resource in &chosen {
            if let Resource::Semaphore(name) = resource {
                self.limit(name, leases);
            }
        }
        self.change(Change::Lease(call, Some(chosen)));
        Effect::none(Answer::Done)
    }

    pub(super) fn dissolve(&mut self, semaphore: &str) -> Effect {
        let resource = Resource::Semaphore(semaphore.into());
        let subject = Subject::Lease(resource.clone());
        let waiting: Vec<_> =
            self.coordination.lines.line(&subject, 0).map(|(_, waiter)| waiter.call).collect();
        for call in waiting {
            if let Some(Waiter { request: Some(id), .. }) = self.coordination.lines.remove(call) {
                self.reply(call.0, id, Err(format!("the semaphore {semaphore} was closed")));
            }
        }
        let holders = self.coordination.tables.holders.get(&resource).cloned().unwrap_or_default();
        holders.iter().for_each(|&call| self.change(Change::Lease(call, None)));
        self.change(Change::Limit(semaphore.into(), None));
        Effect::once(Answer::Count(holders.len() as u64))
    }

    /// Says whether it was held.
    pub(super) fn end_lease(&mut self, call: CallId) -> bool {
        let held = self.coordination.tables.leases.contains_key(&call);
        if held {
            self.change(Change::Lease(call, None));
        }
        held
    }

    pub(super) fn end_leases(&mut self, client: ClientNumber) {
        while let Some((&call, _)) = self.coordination.tables.leases.range(calls_of(client)).next() {
            self.end_lease(call);
        }
    }

    pub(in crate::machine) fn renew_leases(&mut self, client: ClientNumber) {
        self.coordination.deadlines.insert(client, self.now + SILENT_GRACE);
    }

    pub(super) fn shorten_leases(&mut self, client: ClientNumber) {
        if let Some(deadline) = self.coordination.deadlines.get_mut(&client) {
            *deadline = self.now + AWAY_GRACE;
        }
    }

    pub(super) fn expire_leases(&mut self) {
        let coordination = &self.coordination;
        let is_due = |client: &ClientNumber| {
            self.now >= coordination.deadlines.get(client).copied().unwrap_or(RESTART_GRACE)
                && coordination.tables.leases.range(calls_of(*client)).next().is_some()
        };
        let due: Vec<_> = coordination.tables.open_calls.keys().copied().filter(is_due).collect();
        for client in due {
            tracing::info!(client = client.0, "released the locks of a client that is gone or silent");
            self.end_leases(client);
        }
    }
}
