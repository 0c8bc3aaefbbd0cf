//! The worker's own port: it serves results, takes scattered values, passes on calls, and hands
//! links to services.
//!
//! Stored results are served straight from the store, so they wait for no executor.

use std::{os::fd::OwnedFd, sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::{sync::oneshot, task::JoinSet};
use whimbrel_protocol::{
    ClusterId, Error, Lease, Link, Listener, MAX_DESCRIPTORS, Reader, Secret, TaskId, WorkerId, Writer,
    message::{Body, DataReply, DataRequest, Failure, FailureKind, Fetched},
};

use super::{
    Access, Command,
    access::{Put, Readable, Unread},
    transfer,
};
use crate::{Registry, executor::SHARED_VALUE_BYTES};

const WAIT_EVERY: Duration = Duration::from_secs(1);
/// How long a peer may stall in the middle of a value. An idle link may last for ever.
const PATIENCE: Duration = Duration::from_secs(300);
const FRAME_BYTES: usize = 1 << 20;
const FRAME_VALUES: usize = 4096;

/// Serves until it is dropped, which closes its links too.
pub(super) async fn serve(
    listener: Listener,
    worker: WorkerId,
    secret: Secret,
    access: Access,
    registry: Registry,
) {
    let registry = Arc::new(registry);
    let mut links = JoinSet::new();
    loop {
        let incoming = tokio::select! {
            incoming = listener.accept() => incoming,
            Some(_) = links.join_next() => continue,
        };
        let (secret, access, registry) = (secret.clone(), access.clone(), registry.clone());
        links.spawn(async move {
            match async { answer(incoming.authenticate(&secret).await?, worker, access, &registry).await }
                .await
            {
                Ok(()) | Err(Error::Closed) => {}
                Err(error) => tracing::info!(%error, "closed a link to the worker's port"),
            }
        });
    }
}

async fn answer(link: Link, worker: WorkerId, access: Access, registry: &Registry) -> Result<(), Error> {
    let Link { mut reader, mut writer, local, peer } = link;
    writer.set_patience(Some(PATIENCE));
    loop {
        reader.set_patience(None);
        let request = reader.recv().await?;
        reader.set_patience(Some(PATIENCE));
        let reply = match request {
            DataRequest::Identify => DataReply::Identity(worker),
            DataRequest::Tunnelled => {
                writer.stop_passing_descriptors();
                continue;
            }
            DataRequest::Get(cluster, tasks) => {
                get(&mut reader, &mut writer, &access, cluster, tasks).await?;
                continue;
            }
            DataRequest::Put(cluster, values) => {
                keeping_alive(&mut writer, put(&mut reader, &access, cluster, values)).await??
            }
            DataRequest::Inspect(inspection) => {
                let (reply, answer) = oneshot::channel();
                access.command(Command::Inspect(inspection, reply));
                DataReply::Inspected(keeping_alive(&mut writer, answer).await?.map_err(|_| Error::Closed)?)
            }
            DataRequest::Call(payload) => {
                let outcome = keeping_alive(&mut writer, access.call(payload)).await?;
                outcome.map_or_else(DataReply::Failed, DataReply::Returned)
            }
            DataRequest::Service(name) => match registry.find_service(&name) {
                Some(service) => {
                    writer.send(&DataReply::Serving).await?;
                    return service(worker, Link { reader, writer, local, peer }).await;
                }
                None => {
                    let message = format!("it has no service named {name:?}");
                    DataReply::Failed(Failure::shared(FailureKind::UnknownFunction, message))
                }
            },
        };
        writer.send(&reply).await?;
    }
}

/// Tells the peer each second that the work goes on.
async fn keeping_alive<T>(writer: &mut Writer, work: impl Future<Output = T>) -> Result<T, Error> {
    let mut work = std::pin::pin!(work);
    if let Some(done) = work.as_mut().now_or_never() {
        return Ok(done);
    }
    loop {
        match tokio::time::timeout(WAIT_EVERY, &mut work).await {
            Ok(done) => return Ok(done),
            Err(_) => writer.send(&DataReply::Wait).await?,
        }
    }
}

async fn put(
    reader: &mut Reader,
    access: &Access,
    cluster: ClusterId,
    bodies: Vec<(TaskId, Body)>,
) -> Result<DataReply, Error> {
    let (mut values, mut held_bytes, mut refusal) = (Vec::new(), 0, None);
    let mut bodies = bodies.into_iter().peekable();
    while let Some((task, body)) = bodies.next() {
        match transfer::receive(&access.store, reader, body).await? {
            Ok(form) => {
                held_bytes += form.size_bytes();
                values.push((task, form));
            }
            Err(failure) => refusal = refusal.or(Some(failure)),
        }
        // Only what is stored can be spilled to make room for the rest.
        if held_bytes >= SHARED_VALUE_BYTES || bodies.peek().is_none() {
            let (done, stored) = oneshot::channel();
            access.command(Command::Put(Put { cluster, values: std::mem::take(&mut values), done }));
            stored.await.map_err(|_| Error::Closed)?;
            held_bytes = 0;
        }
    }
    Ok(refusal.map_or(DataReply::Stored, DataReply::Failed))
}

/// The answers that will leave together.
#[derive(Default)]
struct Frame {
    values: Vec<Fetched>,
    size_bytes: usize,
    descriptors: Vec<OwnedFd>,
    /// A stream ends its frame.
    stream: Option<Arc<Lease>>,
}

async fn get(
    reader: &mut Reader,
    writer: &mut Writer,
    access: &Access,
    cluster: ClusterId,
    tasks: Vec<TaskId>,
) -> Result<(), Error> {
    let mut frame = Frame::default();
    for task in tasks {
        let reading = async { access.read(task, access.find_for(cluster, task)?).await };
        let value = match keeping_alive(writer, reading).await? {
            Ok(readable) => Fetched::Value(frame.carry(readable, writer.passes_descriptors())),
            Err(Unread::Gone) => Fetched::Absent,
            Err(Unread::Failed(failure)) => Fetched::Failed(failure),
        };
        frame.values.push(value);
        if frame.is_full() {
            std::mem::take(&mut frame).send(reader, writer).await?;
        }
    }
    if frame.values.is_empty() { Ok(()) } else { frame.send(reader, writer).await }
}

impl Frame {
    fn carry(&mut self, readable: Readable, passes_descriptors: bool) -> Body {
        let lease = match readable {
            Readable::Bytes(bytes) => {
                self.size_bytes += bytes.len();
                return Body::Bytes(bytes);
            }
            Readable::Lease(lease) => lease,
        };
        let size_bytes = lease.size_bytes();
        match passes_descriptors.then(|| lease.try_clone()) {
            Some(Ok(lease)) => {
                self.descriptors.push(lease.into());
                Body::Shared { size_bytes }
            }
            _ => {
                self.stream = Some(lease);
                Body::Stream { size_bytes }
            }
        }
    }

    fn is_full(&self) -> bool {
        self.stream.is_some()
            || self.size_bytes >= FRAME_BYTES
            || self.values.len() >= FRAME_VALUES
            || self.descriptors.len() >= MAX_DESCRIPTORS
    }

    async fn send(self, reader: &mut Reader, writer: &mut Writer) -> Result<(), Error> {
        writer.send_with_descriptors(&DataReply::Values(self.values), self.descriptors).await?;
        match self.stream {
            Some(lease) => transfer::send_stream(reader, writer, lease).await,
            None => Ok(()),
        }
    }
}
