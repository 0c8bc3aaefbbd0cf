//! Values on their way in and out: descriptors on one host, and streams in steps between hosts.

use std::{os::unix::fs::FileExt, sync::Arc, time::Duration};

use whimbrel_protocol::{
    Dialer, Error, Lease, Reader, TaskId, Writer,
    message::{Body, Contact, Failure, Fetched, LENT_STREAM_BYTES},
};

use super::{Access, Command};
use crate::{
    executor::SHARED_VALUE_BYTES,
    machine::{Event, FetchId},
    store::{Form, Store, off_thread},
};

/// One step is on the socket while the next is copied to or from its file.
const STEP_BYTES: u64 = 2 << 20;
const CONGESTED_PAUSE: Duration = Duration::from_millis(2);

/// Carries out one request, and reports each result and then its end.
pub(super) async fn fetch(access: Access, dialer: Dialer, id: FetchId, peer: Contact, tasks: Vec<TaskId>) {
    let fetching = async {
        let mut answers = dialer.dial(&peer).await?.fetch(&tasks).await?;
        for &task in &tasks {
            let received = match answers.next().await? {
                Some(Fetched::Value(body @ Body::Stream { size_bytes })) => {
                    let received = receive(&access.store, answers.reader(), body).await?;
                    answers.confirm(size_bytes).await?;
                    received
                }
                Some(Fetched::Value(body)) => receive(&access.store, answers.reader(), body).await?,
                Some(Fetched::Failed(failure)) => Err(failure),
                Some(Fetched::Absent) | None => continue,
            };
            access.command(match received {
                Ok(form) => Command::Fetched { fetch: id, task, form },
                Err(failure) => Command::Event(Event::Unfetchable { fetch: id, task, failure }),
            });
        }
        answers.finish();
        Ok::<_, Error>(())
    };
    if let Err(error) = fetching.await {
        tracing::info!(peer = %peer.address, %error, "cannot fetch from a peer");
    }
    access.command(Command::Event(Event::FetchEnded(id)));
}

/// Takes a value off the link. The inner error says that it has no room; the link is then still good.
pub(super) async fn receive(
    store: &Store,
    reader: &mut Reader,
    body: Body,
) -> Result<Result<Form, Arc<Failure>>, Error> {
    while store.is_congested() {
        tokio::time::sleep(CONGESTED_PAUSE).await;
    }
    Ok(match body {
        Body::Bytes(bytes) => store.form_for(bytes).await,
        Body::Shared { size_bytes } => {
            let lease = Lease::received(reader.take_descriptor()?, size_bytes)?;
            store.admit(size_bytes).map(|()| Form::borrowed(lease))
        }
        Body::Stream { size_bytes } if size_bytes < SHARED_VALUE_BYTES => {
            store.form_for(reader.read_bytes(size_bytes as usize).await?.into()).await
        }
        Body::Stream { size_bytes } => receive_stream(store, reader, size_bytes).await?,
    })
}

async fn receive_stream(
    store: &Store,
    reader: &mut Reader,
    size_bytes: u64,
) -> Result<Result<Form, Arc<Failure>>, Error> {
    let mut room = store.room(size_bytes).await.map(Arc::new);
    if let Ok(target) = &room
        && reader.try_read_into(target.segment(), size_bytes).await?
    {
        return Ok(room.map(Form::Room));
    }
    let (mut arrived, mut spare) = (Vec::new(), Vec::new());
    let mut stored_bytes = 0;
    while stored_bytes < size_bytes {
        let arrived_bytes = stored_bytes + arrived.len() as u64;
        spare.resize((size_bytes - arrived_bytes).min(STEP_BYTES) as usize, 0);
        let target = room.clone();
        let storing = off_thread(move || {
            let filled = target.and_then(|room| room.fill(&arrived, stored_bytes).map(|()| room));
            (filled, arrived)
        });
        let ((filled, emptied), read) = tokio::join!(storing, reader.read_raw(&mut spare));
        read?;
        (room, arrived, spare, stored_bytes) = (filled, spare, emptied, arrived_bytes);
    }
    Ok(room.map(Form::Room))
}

pub(super) async fn send_stream(
    reader: &mut Reader,
    writer: &mut Writer,
    lease: Arc<Lease>,
) -> Result<(), Error> {
    if lease.size_bytes() < LENT_STREAM_BYTES {
        return copy_stream(writer, &lease).await;
    }
    if !writer.try_lend(&lease).await? {
        copy_stream(writer, &lease).await?;
    }
    reader.recv::<()>().await?;
    writer.send(&()).await
}

async fn copy_stream(writer: &mut Writer, lease: &Arc<Lease>) -> Result<(), Error> {
    let (mut loaded, mut spare) = (Vec::new(), Vec::new());
    let mut sent_bytes = 0;
    while sent_bytes < lease.size_bytes() {
        let loaded_bytes = sent_bytes + loaded.len() as u64;
        let lease = lease.clone();
        let loading = off_thread(move || {
            spare.resize((lease.size_bytes() - loaded_bytes).min(STEP_BYTES) as usize, 0);
            lease.file().read_exact_at(&mut spare, loaded_bytes).map(|()| spare)
        });
        let (next, written) = tokio::join!(loading, writer.write_raw(&loaded));
        written?;
        (loaded, spare, sent_bytes) = (next?, loaded, loaded_bytes);
    }
    Ok(())
}
