//! Reaching a worker's own port, for clients and workers alike.

use std::{
    collections::{HashSet, VecDeque},
    io,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    Address, Blob, ClusterId, Error, Lease, Link, Mapping, Reader, Secret, TaskId, WorkerId,
    message::{
        Body, Contact, DataReply, DataRequest, Failure, Fetched, Hello, Inspected, Inspection,
        LENT_STREAM_BYTES,
    },
};

const PATIENCE: Duration = Duration::from_secs(30);
/// A firewall may drop packets in silence. After this long a tunnel is tried as well.
const DIRECT_HEAD_START: Duration = Duration::from_secs(1);
const IDLE_LINKS: usize = 32;
const STREAM_FROM_BYTES: usize = 64 * 1024;

/// Opens links to workers by the best route: the local socket, the worker's address, or a tunnel
/// through the scheduler. Clones share their idle links.
#[derive(Clone)]
pub struct Dialer(Arc<Routes>);

struct Routes {
    scheduler: Mutex<Address>,
    cluster: Mutex<ClusterId>,
    secret: Secret,
    idle: Mutex<VecDeque<(WorkerId, Link)>>,
    /// Workers that were last reached only by a tunnel.
    tunnelled: Mutex<HashSet<WorkerId>>,
}

impl Dialer {
    pub fn new(scheduler: Address, cluster: ClusterId, secret: Secret) -> Self {
        let (idle, tunnelled) = Default::default();
        Self(Arc::new(Routes {
            scheduler: scheduler.into(),
            cluster: cluster.into(),
            secret,
            idle,
            tunnelled,
        }))
    }

    /// For a scheduler that came back elsewhere.
    pub fn set_scheduler(&self, scheduler: Address) {
        *self.0.scheduler.lock() = scheduler;
    }

    /// For a worker that has joined another cluster.
    pub fn set_cluster(&self, cluster: ClusterId) {
        *self.0.cluster.lock() = cluster;
    }

    /// Closes idle links to a worker that is gone.
    pub fn forget(&self, worker: WorkerId) {
        self.0.idle.lock().retain(|(id, _)| *id != worker);
        self.0.tunnelled.lock().remove(&worker);
    }

    pub async fn dial(&self, contact: &Contact) -> Result<DataLink, Error> {
        let cluster = *self.0.cluster.lock();
        let link = match self.take_idle(contact.id) {
            Some(link) => link,
            None => self.open(contact).await?,
        };
        Ok(DataLink { link, cluster, worker: contact.id, dialer: self.clone() })
    }

    /// Dials `address`, and checks that this very worker answers.
    pub async fn direct(address: &Address, worker: WorkerId, secret: &Secret) -> Result<Link, Error> {
        identified(Link::connect(address, secret).await?, address, worker).await
    }

    fn take_idle(&self, worker: WorkerId) -> Option<Link> {
        let mut idle = self.0.idle.lock();
        loop {
            let (_, mut link) =
                idle.iter().rposition(|(id, _)| *id == worker).and_then(|at| idle.remove(at))?;
            if link.reader.is_quiet() {
                return Some(link);
            }
        }
    }

    async fn open(&self, contact: &Contact) -> Result<Link, Error> {
        if contact.id == WorkerId::SCHEDULER {
            return self.tunnel(contact).await;
        }
        if let Some(local) = &contact.local
            && let Ok(link) = Self::direct(local, contact.id, &self.0.secret).await
        {
            return Ok(link);
        }
        let head_start =
            if self.0.tunnelled.lock().contains(&contact.id) { Duration::ZERO } else { DIRECT_HEAD_START };
        let mut direct = std::pin::pin!(Self::direct(&contact.address, contact.id, &self.0.secret));
        let tunnel = match tokio::time::timeout(head_start, &mut direct).await {
            Ok(Ok(link)) => return Ok(link),
            Ok(Err(_)) => self.tunnel(contact).await,
            Err(_) => tokio::select! {
                Ok(link) = direct => return Ok(link),
                tunnel = self.tunnel(contact) => tunnel,
            },
        }?;
        self.0.tunnelled.lock().insert(contact.id);
        Ok(tunnel)
    }

    async fn tunnel(&self, contact: &Contact) -> Result<Link, Error> {
        let scheduler = self.0.scheduler.lock().clone();
        let mut link = Link::connect(&scheduler, &self.0.secret).await?;
        link.reader.set_patience(Some(PATIENCE));
        link.writer.send(&Hello::Tunnel(contact.id)).await?;
        let opened: Result<(), String> = link.reader.recv().await?;
        opened.map_err(|reason| Error::WorkerUnreachable { address: contact.address.clone(), reason })?;
        identified(link, &contact.address, contact.id).await
    }
}

async fn identified(mut link: Link, address: &Address, worker: WorkerId) -> Result<Link, Error> {
    link.reader.set_patience(Some(PATIENCE));
    link.writer.set_patience(Some(PATIENCE));
    link.writer.send(&DataRequest::Identify).await?;
    match link.reader.recv().await? {
        DataReply::Identity(id) if id == worker => Ok(link),
        _ => Err(Error::WorkerUnreachable {
            address: address.clone(),
            reason: "another worker answers there".into(),
        }),
    }
}

/// A link to one worker, good for one request. It goes back to its dialer only when that request
/// was answered in full, so a request can be dropped at any point.
pub struct DataLink {
    link: Link,
    cluster: ClusterId,
    worker: WorkerId,
    dialer: Dialer,
}

/// A worker's answer for one result.
#[derive(Debug)]
pub enum Received {
    Bytes(Blob),
    /// A large value that was streamed into private memory.
    Memory(Mapping),
    Shared(Lease),
    Absent,
    Failed(Arc<Failure>),
}

impl DataLink {
    /// Fetches results, in order. Each one that is shared takes a descriptor until it is mapped.
    pub async fn get(self, tasks: &[TaskId]) -> Result<Vec<Received>, Error> {
        let mut fetch = self.fetch(tasks).await?;
        let mut all = Vec::with_capacity(tasks.len());
        while let Some(next) = fetch.next().await? {
            all.push(match next {
                Fetched::Value(Body::Bytes(bytes)) => Received::Bytes(bytes),
                Fetched::Value(Body::Stream { size_bytes }) => {
                    let mut memory = Mapping::zeroed(size_bytes as usize)?;
                    fetch.reader().read_raw(&mut memory).await?;
                    fetch.confirm(size_bytes).await?;
                    Received::Memory(memory)
                }
                Fetched::Value(Body::Shared { size_bytes }) => {
                    Received::Shared(Lease::received(fetch.reader().take_descriptor()?, size_bytes)?)
                }
                Fetched::Absent => Received::Absent,
                Fetched::Failed(failure) => Received::Failed(failure),
            });
        }
        fetch.finish();
        Ok(all)
    }

    /// Asks for results, for a caller that takes each stream or descriptor itself.
    pub async fn fetch(mut self, tasks: &[TaskId]) -> Result<Fetch, Error> {
        self.link.writer.send(&DataRequest::Get(self.cluster, tasks.to_vec())).await?;
        Ok(Fetch { link: self, announced: Vec::new().into_iter(), left: tasks.len() })
    }

    /// Stores scattered values. The inner error is the worker's refusal.
    pub async fn put(mut self, values: &[(TaskId, Blob)]) -> Result<Result<(), Arc<Failure>>, Error> {
        let streamed = |value: &Blob| value.len() >= STREAM_FROM_BYTES;
        let body = |value: &Blob| match streamed(value) {
            true => Body::Stream { size_bytes: value.len() as u64 },
            false => Body::Bytes(value.clone()),
        };
        for values in values.chunks(1024) {
            let bodies = values.iter().map(|(task, value)| (*task, body(value))).collect();
            self.link.writer.send(&DataRequest::Put(self.cluster, bodies)).await?;
            for (_, value) in values.iter().filter(|(_, value)| streamed(value)) {
                self.link.writer.write_raw(value).await?;
            }
            match self.reply().await? {
                DataReply::Stored => {}
                DataReply::Failed(failure) => return Ok(Err(failure)),
                _ => return Err(out_of_turn()),
            }
        }
        self.finish();
        Ok(Ok(()))
    }

    /// Runs a call in the worker's main executor. The inner error is the call's own.
    pub async fn call(mut self, call: Blob) -> Result<Result<Blob, Arc<Failure>>, Error> {
        self.link.writer.send(&DataRequest::Call(call)).await?;
        let outcome = match self.reply().await? {
            DataReply::Returned(value) => Ok(value),
            DataReply::Failed(failure) => Err(failure),
            _ => return Err(out_of_turn()),
        };
        self.finish();
        Ok(outcome)
    }

    /// Gives the link over to the worker's service of that name.
    pub async fn into_service(mut self, name: &str) -> Result<Link, Error> {
        self.link.writer.send(&DataRequest::Service(name.into())).await?;
        match self.reply().await? {
            DataReply::Serving => Ok(self.link),
            DataReply::Failed(failure) => Err(io::Error::other(failure).into()),
            _ => Err(out_of_turn()),
        }
    }

    pub async fn inspect(mut self, inspection: Inspection) -> Result<Inspected, Error> {
        self.link.writer.send(&DataRequest::Inspect(inspection)).await?;
        let DataReply::Inspected(answer) = self.reply().await? else { return Err(out_of_turn()) };
        self.finish();
        Ok(answer)
    }

    async fn reply(&mut self) -> Result<DataReply, Error> {
        loop {
            match self.link.reader.recv().await? {
                DataReply::Wait => {}
                reply => return Ok(reply),
            }
        }
    }

    fn finish(self) {
        let mut idle = self.dialer.0.idle.lock();
        if idle.len() == IDLE_LINKS {
            idle.pop_front();
        }
        idle.push_back((self.worker, self.link));
    }
}

/// The answers to one request for results.
pub struct Fetch {
    link: DataLink,
    announced: std::vec::IntoIter<Fetched>,
    left: usize,
}

impl Fetch {
    /// The answer for the next task. Take its stream or descriptor from [`Self::reader`] before
    /// asking again.
    pub async fn next(&mut self) -> Result<Option<Fetched>, Error> {
        while self.left > 0 {
            if let Some(next) = self.announced.next() {
                self.left -= 1;
                return Ok(Some(next));
            }
            match self.link.reply().await? {
                DataReply::Values(values) if values.len() <= self.left => self.announced = values.into_iter(),
                DataReply::Failed(failure) => return Err(io::Error::other(failure).into()),
                _ => return Err(out_of_turn()),
            }
        }
        Ok(None)
    }

    pub fn reader(&mut self) -> &mut Reader {
        &mut self.link.link.reader
    }

    /// Follows the reading of each stream, which is good only if this succeeds.
    pub async fn confirm(&mut self, size_bytes: u64) -> Result<(), Error> {
        if size_bytes < LENT_STREAM_BYTES {
            return Ok(());
        }
        self.link.link.writer.send(&()).await?;
        self.reader().recv().await
    }

    /// Keeps the link for later, if every answer was taken.
    pub fn finish(self) {
        if self.left == 0 {
            self.link.finish();
        }
    }
}

fn out_of_turn() -> Error {
    Error::Malformed("a worker's reply does not fit the request".into())
}
