//! Asking the scheduler for logs, and workers for their stacks, profiles and logs.

use std::time::Duration;

use futures::future::join_all;
use whimbrel_protocol::{
    Error as LinkError, Key,
    message::{
        Contact, Frame, Inspected, Inspection, LogSubject, Logs, OutputRequest, Reply, Request, Selection,
        TaskStatus,
    },
};

use super::Core;
use crate::Error;

/// A worker answers whatever its tasks do, so one that takes longer is itself stuck.
const PATIENCE: Duration = Duration::from_secs(10);
/// `why` has said by then that the worker is silent.
const WHY_PATIENCE: Duration = Duration::from_secs(2);

impl Core {
    pub async fn logs(&self, of: LogSubject, follow: bool) -> Result<Logs, Error> {
        match self.request(Request::Output(OutputRequest::Logs { of, follow })).await? {
            Reply::Logs(logs) => Ok(logs),
            _ => Err(Error::unexpected_reply()),
        }
    }

    pub async fn inspect(&self, worker: Contact, inspection: Inspection) -> Result<Inspected, Error> {
        self.inspect_within(worker, inspection, PATIENCE).await
    }

    async fn inspect_within(
        &self,
        worker: Contact,
        what: Inspection,
        patience: Duration,
    ) -> Result<Inspected, Error> {
        let dialer = self.shared().dialer.clone();
        let asking = async move {
            let answer =
                tokio::time::timeout(patience, async { dialer.dial(&worker).await?.inspect(what).await });
            let reason = format!("it gave no answer in {patience:?}");
            answer
                .await
                .unwrap_or(Err(LinkError::WorkerUnreachable { address: worker.address.clone(), reason }))
        };
        Ok(self
            .shared()
            .run(asking)
            .await
            .map_err(|failure| Error::Disconnected(failure.message.clone()))??)
    }

    /// The frames of each of these tasks (all, for `None`) that runs, outermost first, with the
    /// address of its worker.
    pub async fn stacks(&self, keys: Option<Vec<Key>>) -> Result<Vec<(String, Key, Vec<Frame>)>, Error> {
        self.stacks_within(keys, PATIENCE).await
    }

    async fn stacks_within(
        &self,
        keys: Option<Vec<Key>>,
        patience: Duration,
    ) -> Result<Vec<(String, Key, Vec<Frame>)>, Error> {
        let mut runners = None;
        if let Some(keys) = &keys {
            let Reply::Tasks(tasks) = self.request(Request::Tasks(Selection::Keys(keys.clone()))).await?
            else {
                return Err(Error::unexpected_reply());
            };
            let running = tasks.into_iter().filter(|task| task.status == TaskStatus::Processing);
            if runners.insert(running.flat_map(|task| task.workers).collect::<Vec<_>>()).is_empty() {
                return Ok(Vec::new());
            }
        }
        let Reply::Workers(workers) = self.request(Request::Workers { at_least: 0 }).await? else {
            return Err(Error::unexpected_reply());
        };
        let asked =
            workers.into_iter().map(|info| (info.spec.contact.address.to_string(), info.spec.contact));
        let asked = asked.filter(|(address, _)| runners.as_ref().is_none_or(|all| all.contains(address)));
        let answers = asked.map(|(address, contact)| async move {
            (address, self.inspect_within(contact, Inspection::Stacks, patience).await)
        });
        let mut found = Vec::new();
        for (address, answer) in join_all(answers.collect::<Vec<_>>()).await {
            let Inspected::Stacks(stacks) = answer? else { return Err(Error::unexpected_reply()) };
            let wanted =
                stacks.into_iter().filter(|(key, _)| keys.as_ref().is_none_or(|all| all.contains(key)));
            found.extend(wanted.map(|(key, frames)| (address.clone(), key, frames)));
        }
        Ok(found)
    }

    /// A sentence on what the task waits for or how it ended, and below it the stack of one that runs.
    pub async fn why(&self, key: Key) -> Result<String, Error> {
        let Reply::Text(mut why) = self.request(Request::Why(key.clone())).await? else {
            return Err(Error::unexpected_reply());
        };
        let stack = self.stacks_within(Some(vec![key]), WHY_PATIENCE).await.unwrap_or_default().pop();
        if let Some((_, _, frames)) = stack.filter(|(_, _, frames)| !frames.is_empty()) {
            why.push_str("\nIts stack, innermost call last:");
            why.extend(frames.iter().map(|frame| format!("\n  {frame}")));
        }
        Ok(why)
    }
}
