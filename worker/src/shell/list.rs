//! Joins results into a list without reading them, which is how a gang's result is made.

use std::sync::Arc;

use whimbrel_protocol::{TaskId, value::join_list};

use super::{
    Access, Command, Shell,
    access::{Readable, Unread},
};
use crate::{
    executor::{SHARED_VALUE_BYTES, Ticket},
    machine::{Event, Lane, Report, Supply},
    store::{Form, Store, Stored, most_leases_at_once, off_thread},
};

impl Shell {
    pub(super) fn store_list(&mut self, ticket: Ticket, inputs: impl IntoIterator<Item = (TaskId, Supply)>) {
        let access = self.access.clone();
        // The values are taken now, since they may be freed before they are read.
        let take = |(position, (task, supply))| match supply {
            Supply::Inline(bytes) => Some((task, Stored::Bytes(bytes))),
            Supply::Stored | Supply::Prior(_) => {
                let stored = access.store.get(task, position < most_leases_at_once());
                stored.is_none().then(|| access.command(Command::Event(Event::Unreadable(task))));
                Some((task, stored?))
            }
        };
        let stored: Option<Vec<_>> = (0..).zip(inputs).map(take).collect();
        tokio::spawn(async move {
            access.command(match list(&access, stored).await {
                Ok(form) => Command::Constant { ticket, form: Ok(form) },
                Err(Unread::Failed(failure)) => Command::Constant { ticket, form: Err(failure) },
                Err(Unread::Gone) => Command::Event(Event::Executor(Lane::Constant, Report::Bounced(ticket))),
            });
        });
    }
}

async fn list(access: &Access, stored: Option<Vec<(TaskId, Stored)>>) -> Result<Form, Unread> {
    let mut values = Vec::new();
    for (task, stored) in stored.ok_or(Unread::Gone)? {
        values.push(access.read(task, stored).await?);
    }
    let store = access.store.clone();
    off_thread(move || join(&store, values)).await
}

/// It blocks.
fn join(store: &Store, values: Vec<Readable>) -> Result<Form, Unread> {
    let open = |value| -> std::io::Result<Box<dyn std::ops::Deref<Target = [u8]>>> {
        Ok(match value {
            Readable::Bytes(bytes) => Box::new(bytes),
            Readable::Lease(lease) => Box::new(lease.map()?),
        })
    };
    let values = values.into_iter().map(open).collect::<Result<Vec<_>, _>>()?;
    let (head, rest) = join_list(&values.iter().map(|value| &***value).collect::<Vec<_>>());
    let parts = [&[&head[..]], &rest[..]].concat();
    let size_bytes = parts.iter().map(|part| part.len() as u64).sum();
    if size_bytes < SHARED_VALUE_BYTES {
        store.admit(size_bytes).map_err(Unread::Failed)?;
        return Ok(Form::Heap(parts.concat().into()));
    }
    let (room, mut offset) = (store.room_blocking(size_bytes).map_err(Unread::Failed)?, 0);
    for part in parts {
        room.fill(part, offset).map_err(Unread::Failed)?;
        offset += part.len() as u64;
    }
    Ok(Form::Room(Arc::new(room)))
}
