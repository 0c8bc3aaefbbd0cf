//! Answers questions about what runs here: stacks, the profile and the worker's own log.

use std::{collections::BTreeMap, time::Duration};

use tokio::{sync::oneshot, time::timeout};
use whimbrel_protocol::{
    logbook,
    message::{Inspected, Inspection},
};

use super::Shell;
use crate::executor::Stacks;

/// An executor answers without its interpreter lock, so one that takes longer is stopped.
const STACK_PATIENCE: Duration = Duration::from_millis(1500);

impl Shell {
    pub(super) fn inspect(&mut self, inspection: Inspection, reply: oneshot::Sender<Inspected>) {
        let answer = match inspection {
            Inspection::Stacks => return self.gather_stacks(reply),
            Inspection::Profile(query) => Inspected::Profile(self.profile.read(&query)),
            Inspection::Log => Inspected::Log(logbook::read(self.setup.worker)),
        };
        let _ = reply.send(answer);
    }

    fn gather_stacks(&mut self, reply: oneshot::Sender<Inspected>) {
        let (running, mut asked) = (self.machine.running_jobs(), BTreeMap::new());
        for (lane, ..) in &running {
            asked.entry(*lane).or_insert_with(|| {
                let (reply, answer) = oneshot::channel();
                self.executor(*lane)
                    .into_iter()
                    .zip([reply])
                    .for_each(|(executor, reply)| executor.stacks(reply));
                timeout(STACK_PATIENCE, answer)
            });
        }
        tokio::spawn(async move {
            let mut stacks = Stacks::new();
            for answer in asked.into_values() {
                if let Ok(Ok(Ok(bytes))) = answer.await {
                    stacks.extend(rmp_serde::from_slice::<Stacks>(&bytes).unwrap_or_default());
                }
            }
            let found = running
                .into_iter()
                .map(|(_, ticket, key)| (key, stacks.remove(&ticket.0).unwrap_or_default()));
            let _ = reply.send(Inspected::Stacks(found.collect()));
        });
    }
}
