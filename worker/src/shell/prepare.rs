//! Gives the Python executor its preparations, and then the calls that waited for them.

use std::sync::Arc;

use tokio::sync::oneshot;
use whimbrel_protocol::message::Failure;

use super::{Command, Shell};
use crate::machine::{Event, Lane};

impl Shell {
    pub(super) fn prepare(&mut self) {
        if let Some(payload) = self.machine.next_preparation() {
            let (reply, answer) = oneshot::channel();
            if let Some(executor) = self.executor(Lane::Python) {
                executor.call(payload, reply);
            }
            let (access, life) = (self.access.clone(), self.python.life);
            tokio::spawn(async move {
                if let Ok(outcome) = answer.await {
                    access.command(Command::Prepared { life, failure: outcome.err() });
                }
            });
        } else if !self.python.calls.is_empty() && !self.machine.is_preparing() {
            for (payload, reply) in std::mem::take(&mut self.python.calls) {
                self.call(payload, reply);
            }
        }
    }

    pub(super) fn prepared(&mut self, life: u64, failure: Option<Arc<Failure>>) {
        if life == self.python.life {
            if let Some(failure) = &failure {
                tracing::warn!("a worker plugin or an upload failed: {failure}");
            }
            self.feed(Event::Prepared(failure));
        }
    }
}
