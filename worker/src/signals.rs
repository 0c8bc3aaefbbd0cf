//! Running workers as a daemon: until they are closed, or a signal asks them to leave.

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{Builder, Error, Worker};

pub(crate) struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub(crate) fn listen() -> Result<Self, Error> {
        let listen = |kind| signal(kind).map_err(whimbrel_protocol::Error::Io);
        Ok(Self { terminate: listen(SignalKind::terminate())?, interrupt: listen(SignalKind::interrupt())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }

    /// Returns once all have ended, with the first error. If one cannot start, none stays.
    pub(crate) async fn run(mut self, builders: Vec<Builder>) -> Result<(), Error> {
        let mut starting: FuturesUnordered<_> = builders.into_iter().map(Builder::start).collect();
        let mut workers = Vec::new();
        let mut signalled = false;
        while !signalled {
            tokio::select! {
                started = starting.next() => match started {
                    Some(Ok(worker)) => workers.push(worker),
                    Some(Err(error)) => {
                        drop(starting);
                        join_all(workers.iter().map(Worker::close)).await;
                        return Err(error);
                    }
                    None => break,
                },
                () = self.next() => signalled = true,
            }
        }
        drop(starting);

        let obey = async {
            if !signalled {
                self.next().await;
            }
            tracing::info!("handing over results; a second signal ends the worker at once");
            tokio::select! {
                _ = join_all(workers.iter().map(Worker::leave)) => {}
                () = self.next() => drop(join_all(workers.iter().map(Worker::close)).await),
            }
            std::future::pending().await
        };
        tokio::select! {
            ends = join_all(workers.iter().map(Worker::closed)) => ends.into_iter().collect(),
            never = obey => never,
        }
    }
}
