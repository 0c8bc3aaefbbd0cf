//! Clients that follow the protocol through lost replies, timeouts, interrupts and crashes.

use std::collections::{BTreeMap, BTreeSet};

use whimbrel_protocol::{Digest, message::*};

use crate::rig::{CLIENTS, Call, Rig, bytes, lock, put, take};

#[derive(Default)]
struct Clients {
    unanswered: BTreeMap<Call, Coordinate>,
    abandoned: BTreeSet<u64>,
    put: Vec<u8>,
    taken: Vec<u8>,
    holder: Option<Call>,
}

impl Clients {
    fn send(&mut self, rig: &mut Rig, client: u64, message: impl FnOnce(Ticket) -> Coordinate) {
        let call = rig.fresh(client);
        let message = message(Ticket(call.1));
        self.unanswered.insert(call, message.clone());
        rig.send(call, message);
    }

    fn withdraw(&mut self, rig: &mut Rig, call: Call, undo: bool) {
        self.abandoned.extend(undo.then_some(call.1));
        self.send(rig, call.0, |_| Coordinate::Withdraw { ticket: Ticket(call.1), undo });
    }

    fn relink(&mut self, rig: &mut Rig, client: u64) {
        rig.replies.retain(|call, _| call.0 != client);
        rig.link(client);
        for (call, message) in self.unanswered.range((client, 0)..(client + 1, 0)) {
            rig.send(*call, message.clone());
        }
    }

    fn receive(&mut self, rig: &mut Rig, client: u64) {
        for (call, reply) in rig.replies.extract_if(.., |call, _| call.0 == client).collect::<Vec<_>>() {
            let (Some(Coordinate::Call(ticket, ask)), Reply::Answer { answer, receipt }) =
                (self.unanswered.remove(&call), reply.unwrap())
            else {
                continue;
            };
            let is_used = !self.abandoned.contains(&call.1);
            match (ask, answer) {
                (_, Answer::Withdrawn) => {}
                (Ask::Put { item, .. }, _) => self.put.push(item.payload[0]),
                (Ask::Take { .. }, answer) if is_used => self.taken.extend(bytes(answer)),
                (Ask::Acquire { .. }, _) if is_used => assert_eq!(self.holder.replace(call), None),
                (Ask::Release(_), answer) => assert_eq!(answer, Answer::Count(1)),
                _ => {}
            }
            if receipt {
                self.send(rig, client, |_| Coordinate::Settle(ticket));
            }
        }
    }

    fn calls(&self) -> Vec<Call> {
        let calls = self.unanswered.iter().filter(|(_, message)| matches!(message, Coordinate::Call(..)));
        calls.map(|(call, _)| *call).collect()
    }

    fn release(&mut self, rig: &mut Rig) {
        if let Some((client, lease)) = self.holder.take() {
            self.send(rig, client, |ticket| Coordinate::Call(ticket, Ask::Release(Ticket(lease))));
        }
    }
}

#[test]
fn no_item_is_lost_or_doubled_and_a_lock_has_one_holder() {
    for seed in 0..24 {
        let (mut rig, mut clients) = (Rig::new(), Clients::default());
        rig.ask(0, Ask::Open { queue: "q".into(), capacity: 2 });
        rig.commits = false;
        for step in 0..=u8::MAX {
            let Digest(action, choice) = Digest::of(&[seed, step]);
            let client = choice % CLIENTS;
            let mut call = |ask| clients.send(&mut rig, client, |ticket| Coordinate::Call(ticket, ask));
            match action % 20 {
                0..=2 => call(put(step)),
                3..=4 => call(take(1 + (choice >> 8) % 3)),
                5 => call(lock()),
                6 => clients.release(&mut rig),
                7..=8 => {
                    if let Some(&call) = clients.calls().get((choice >> 8) as usize % 4) {
                        clients.withdraw(&mut rig, call, action % 2 == 0);
                    }
                }
                9..=10 => clients.relink(&mut rig, client),
                11 => {
                    rig.restart(choice % 2 == 0);
                    (0..CLIENTS).for_each(|client| clients.relink(&mut rig, client));
                }
                12..=15 => rig.commit(),
                _ => clients.receive(&mut rig, client),
            }
        }
        clients.calls().into_iter().for_each(|call| clients.withdraw(&mut rig, call, true));
        clients.release(&mut rig);
        for client in (0..CLIENTS).cycle().take(4 * CLIENTS as usize) {
            rig.commit();
            clients.receive(&mut rig, client);
        }
        rig.commits = true;
        assert_eq!(clients.unanswered, BTreeMap::new(), "seed {seed}");
        clients.taken.extend(rig.drain());
        clients.taken.sort_unstable();
        clients.put.sort_unstable();
        assert!(!clients.put.is_empty());
        assert_eq!(clients.taken, clients.put, "seed {seed}");
        assert_eq!(rig.ask(0, lock()), Answer::Done, "seed {seed}");
    }
}
