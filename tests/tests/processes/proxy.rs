//! A relay in front of a scheduler, whose connections a test can starve and cut.

use std::{
    io,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixListener},
    task::{JoinHandle, JoinSet},
};
use whimbrel_protocol::Address;

pub(crate) struct Proxy {
    pub(crate) address: Address,
    relay: Arc<Relay>,
    accepting: JoinHandle<()>,
}

#[derive(Default)]
struct Relay {
    target: String,
    connections: Mutex<JoinSet<()>>,
    accepted: AtomicUsize,
    /// Connections up to this number lose what they carry towards the scheduler.
    lossy_up: AtomicUsize,
    lossy_down: AtomicUsize,
    carried_up_bytes: AtomicUsize,
    refusing: AtomicBool,
}

impl Relay {
    fn new(target: &Address) -> Arc<Self> {
        let Address::Tcp { host, port } = target else { panic!("{target} has no port") };
        Arc::new(Self { target: format!("{host}:{port}"), ..Self::default() })
    }

    fn carry(self: &Arc<Self>, near: impl AsyncRead + AsyncWrite + Send + 'static) {
        if self.refusing.load(SeqCst) {
            return;
        }
        let (relay, number) = (self.clone(), self.accepted.fetch_add(1, SeqCst) + 1);
        self.connections.lock().unwrap().spawn(async move {
            let Ok(far) = TcpStream::connect(&relay.target).await else { return };
            far.set_nodelay(true).unwrap();
            let ((near_in, near_out), (far_in, far_out)) = (tokio::io::split(near), far.into_split());
            let up = pour(near_in, far_out, |bytes| {
                relay.carried_up_bytes.fetch_add(bytes, SeqCst);
                number > relay.lossy_up.load(SeqCst)
            });
            let down = pour(far_in, near_out, |_| number > relay.lossy_down.load(SeqCst));
            tokio::select! {
                _ = up => {}
                _ = down => {}
            }
        });
    }
}

async fn pour(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    passes: impl Fn(usize) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let bytes @ 1.. = from.read(&mut buffer).await? {
        if passes(bytes) {
            to.write_all(&buffer[..bytes]).await?;
        }
    }
    Ok(())
}

impl Proxy {
    pub(crate) async fn to(target: &Address) -> Self {
        let (listener, relay) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Relay::new(target));
        let (address, acceptor) =
            (Address::tcp("127.0.0.1", listener.local_addr().unwrap().port()), relay.clone());
        let accepting = tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                near.set_nodelay(true).unwrap();
                acceptor.carry(near);
            }
        });
        Self { address, relay, accepting }
    }

    /// One that listens in the file system, which other network namespaces can reach.
    pub(crate) fn at_path(path: &Path, target: &Address) -> Self {
        let (listener, relay) = (UnixListener::bind(path).unwrap(), Relay::new(target));
        let acceptor = relay.clone();
        let accepting = tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                acceptor.carry(near);
            }
        });
        Self { address: format!("unix://{}", path.display()).parse().unwrap(), relay, accepting }
    }

    pub(crate) fn accepted(&self) -> usize {
        self.relay.accepted.load(SeqCst)
    }

    pub(crate) fn carried_up_bytes(&self) -> usize {
        self.relay.carried_up_bytes.load(SeqCst)
    }

    /// The connections that are open now lose all that is sent to the scheduler.
    pub(crate) fn lose_upward(&self) {
        self.relay.lossy_up.store(self.accepted(), SeqCst);
    }

    /// The connections that are open now lose all that the scheduler sends.
    pub(crate) fn lose_downward(&self) {
        self.relay.lossy_down.store(self.accepted(), SeqCst);
    }

    pub(crate) fn refuse(&self, refusing: bool) {
        self.relay.refusing.store(refusing, SeqCst);
    }

    pub(crate) fn cut(&self) {
        *self.relay.connections.lock().unwrap() = JoinSet::new();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.accepting.abort();
        self.cut();
    }
}
