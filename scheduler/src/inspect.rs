//! Logs, stacks and profiles, for the scheduler's own HTTP server.

use std::time::Duration;

use tokio::{task::JoinSet, time::timeout};
use whimbrel_protocol::{
    Dialer, Error, Key, Secret,
    message::{
        AttemptLog, Contact, DataReply, DataRequest, Frame, Inspected, Inspection, LogLine, ProfileQuery,
        Sampled,
    },
};

use crate::driver::Inbox;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Inspector {
    inbox: Inbox,
    secret: Secret,
}

impl Inspector {
    pub(crate) fn new(inbox: Inbox, secret: Secret) -> Self {
        Self { inbox, secret }
    }

    /// Oldest attempt first. One that wrote nothing has none.
    pub(crate) async fn logs(&self, key: Key) -> Vec<AttemptLog> {
        self.inbox.inspect(move |machine| machine.logs(&key)).await.unwrap_or_default()
    }

    /// Outermost first, or a sentence on why there is none.
    pub(crate) async fn stack(&self, key: Key) -> Result<Vec<Frame>, String> {
        let (not_running, wanted) = (format!("{key} is not running."), key.clone());
        let runner = self.inbox.inspect(move |machine| machine.runner(&wanted)).await.flatten();
        let Inspected::Stacks(stacks) = self.ask(runner.ok_or(&not_running)?, Inspection::Stacks).await?
        else {
            return Err(not_running);
        };
        match stacks.into_iter().find(|(running, _)| *running == key).ok_or(not_running)? {
            (_, frames) if frames.is_empty() => Err(format!("{key} is running no Python code.")),
            (_, frames) => Ok(frames),
        }
    }

    /// By address, for each of these workers (all, if there are none) that answers.
    pub(crate) async fn profile(
        &self,
        query: ProfileQuery,
        workers: &[String],
    ) -> Vec<(String, Vec<Sampled>)> {
        let mut asking = JoinSet::new();
        for contact in self.contacts(workers.to_vec()).await {
            let (inspector, inspection) = (self.clone(), Inspection::Profile(query.clone()));
            asking.spawn(async move {
                match (contact.address.to_string(), inspector.ask(contact, inspection).await) {
                    (address, Ok(Inspected::Profile(samples))) => Some((address, samples)),
                    _ => None,
                }
            });
        }
        asking.join_all().await.into_iter().flatten().collect()
    }

    /// The log of the worker of that address or name, oldest line first.
    pub(crate) async fn worker_log(&self, worker: &str) -> Result<Vec<LogLine>, String> {
        let contact = self.contacts(vec![worker.into()]).await.pop();
        match self.ask(contact.ok_or_else(|| format!("{worker} is no worker."))?, Inspection::Log).await? {
            Inspected::Log(lines) => Ok(lines),
            _ => Ok(Vec::new()),
        }
    }

    async fn contacts(&self, names: Vec<String>) -> Vec<Contact> {
        self.inbox.inspect(move |machine| machine.contacts(&names)).await.unwrap_or_default()
    }

    async fn ask(&self, worker: Contact, inspection: Inspection) -> Result<Inspected, String> {
        let asking = async {
            let mut link = Dialer::direct(&worker.address, worker.id, &self.secret).await?;
            link.writer.send(&DataRequest::Inspect(inspection)).await?;
            loop {
                if let DataReply::Inspected(answer) = link.reader.recv().await? {
                    return Ok(answer);
                }
            }
        };
        let answer = timeout(PATIENCE, asking).await.unwrap_or(Err(Error::Silent(PATIENCE)));
        answer.map_err(|error| format!("The worker at {} does not answer: {error}", worker.address))
    }
}
