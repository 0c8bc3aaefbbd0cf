//! `inproc://`: pipes in memory between parts of one process.

use std::{collections::BTreeMap, io};

use parking_lot::Mutex;
use tokio::{
    io::{DuplexStream, duplex},
    sync::mpsc,
};

use super::{Sink, Source, Stream};

const PIPE_BYTES: usize = 1 << 20;
const HATCH_PARCELS: usize = 4;

static LISTENING: Mutex<BTreeMap<String, mpsc::Sender<Stream>>> = Mutex::new(BTreeMap::new());

pub(super) async fn connect(name: &str) -> io::Result<Stream> {
    let listener = LISTENING.lock().get(name).cloned().ok_or(io::ErrorKind::ConnectionRefused)?;
    // A pipe each way, so that dropping either half is seen at the other end.
    let ((our_read, their_write), (our_write, their_read)) = (duplex(PIPE_BYTES), duplex(PIPE_BYTES));
    let ((to_us, for_us), (to_them, for_them)) = (mpsc::channel(HATCH_PARCELS), mpsc::channel(HATCH_PARCELS));
    let stream = |read: DuplexStream, write: DuplexStream, hatch| {
        let (read, write) = (Source::Other(Box::new(read)), Sink::Other(Box::new(write)));
        Stream { read, write, descriptors: None, hatch: Some(hatch), info: Default::default() }
    };
    listener
        .send(stream(their_read, their_write, (for_them, to_us)))
        .await
        .map_err(|_| io::ErrorKind::ConnectionRefused)?;
    Ok(stream(our_read, our_write, (for_us, to_them)))
}

pub(crate) struct Acceptor {
    name: String,
    streams: tokio::sync::Mutex<mpsc::Receiver<Stream>>,
}

impl Acceptor {
    pub(super) fn bind(name: &str) -> io::Result<Self> {
        let mut listening = LISTENING.lock();
        if listening.contains_key(name) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        let (sender, streams) = mpsc::channel(128);
        listening.insert(name.into(), sender);
        Ok(Self { name: name.into(), streams: streams.into() })
    }

    pub(super) async fn accept(&self) -> io::Result<Stream> {
        self.streams.lock().await.recv().await.ok_or(io::ErrorKind::NotConnected.into())
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        LISTENING.lock().remove(&self.name);
    }
}
