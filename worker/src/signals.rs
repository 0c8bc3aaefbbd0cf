//! Running workers as a daemon: until they are closed, or a signal or their deadline makes them leave.

use std::time::Duration;

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{Builder, Error, Worker};

/// A batch system sends SIGTERM to each process of a job in turn. When an executor or a command ends by
/// it, the worker waits this long for its own, which excuses that end.
pub(crate) const SIGNAL_SPREAD: Duration = Duration::from_millis(300);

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
        let mut starting: FuturesUnordered<_> = builders.into_iter().map(start).collect();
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

async fn start(builder: Builder) -> Result<Worker, Error> {
    let leaves_at = builder.leaves_at;
    let worker = builder.start().await?;
    if let Some(deadline) = leaves_at {
        let worker = worker.clone();
        tokio::spawn(async move {
            if tokio::time::timeout_at(deadline, worker.closed()).await.is_err() {
                tracing::info!("handing over results, since the worker's time is up");
                let _ = worker.leave().await;
            }
        });
    }
    Ok(worker)
}
