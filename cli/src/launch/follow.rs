//! Follows a launched gang to its end: its output, why it waits, and the signals that stop it.

use std::{collections::HashMap, io, pin::pin, process::ExitCode, time::Duration};

use tokio::{
    io::{Stderr, Stdout},
    signal::unix::{Signal, SignalKind, signal},
};
use whimbrel_client::{Client, Output, TaskFuture};
use whimbrel_protocol::{
    Attempt,
    message::{FailureKind, Piece, Stream},
};

use super::{labels::Labelled, rank::Event};
use crate::error::Error;

/// A gang that has not started by then says why.
const PATIENCE: Duration = Duration::from_secs(2);

/// Stopping a rank's command, and then each of two helpers, may take 2 s. A lost worker never reports.
const STOP_TIMEOUT: Duration = Duration::from_secs(8);

pub(super) struct Follower<'a> {
    client: &'a Client,
    output: Output,
    stdout: Labelled<Stdout>,
    stderr: Labelled<Stderr>,
    interrupt: Signal,
    terminate: Signal,
    /// The ranks that have begun and not ended, with their attempts.
    running: HashMap<u32, Attempt>,
    /// Of the latest attempt.
    first_cause: Option<String>,
}

impl<'a> Follower<'a> {
    /// To be made before the gang is submitted, so that nothing is missed.
    pub(super) fn new(client: &'a Client, labelled: bool) -> io::Result<Self> {
        Ok(Self {
            client,
            output: client.output(),
            stdout: Labelled::new(tokio::io::stdout(), labelled),
            stderr: Labelled::new(tokio::io::stderr(), labelled),
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            running: HashMap::new(),
            first_cause: None,
        })
    }

    /// `may_wait` says whether the cluster might lack room for it.
    pub(super) async fn follow(
        mut self,
        gang: TaskFuture<Vec<()>>,
        may_wait: bool,
    ) -> Result<ExitCode, Error> {
        let end = self.until_end(&gang, may_wait).await;
        gang.cancel();
        let printed = self.until_stopped().await;
        match end.and_then(|end| printed.map(|()| end)) {
            Ok(Ok(code)) => Ok(code),
            Ok(Err(failure)) => {
                let told = self.first_cause.filter(|_| failure.kind() == Some(FailureKind::Raised));
                let cause = told.unwrap_or_else(|| failure.to_string());
                eprintln!("error: {cause}");
                Ok(whimbrel_launch::exit_code(&cause).into())
            }
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(killed_by(SignalKind::pipe())),
            Err(error) => Err(error.into()),
        }
    }

    async fn until_end(
        &mut self,
        gang: &TaskFuture<Vec<()>>,
        mut may_be_waiting: bool,
    ) -> io::Result<Result<ExitCode, whimbrel_client::Error>> {
        let client = self.client;
        let mut ended = pin!(gang.wait());
        let mut why = pin!(async {
            tokio::time::sleep(PATIENCE).await;
            client.why(gang).await
        });
        loop {
            tokio::select! {
                Some(piece) = self.output.next() => self.print(piece).await?,
                end = &mut ended => return Ok(end.map(|()| ExitCode::SUCCESS)),
                _ = self.interrupt.recv() => return Ok(Ok(killed_by(SignalKind::interrupt()))),
                _ = self.terminate.recv() => return Ok(Ok(killed_by(SignalKind::terminate()))),
                why = &mut why, if may_be_waiting => {
                    may_be_waiting = false;
                    why.into_iter().for_each(|why| eprintln!("{why}"));
                }
            }
            may_be_waiting &= self.running.is_empty();
        }
    }

    /// Prints what is left, until every rank has ended or another signal comes.
    async fn until_stopped(&mut self) -> io::Result<()> {
        let mut timeout = pin!(tokio::time::sleep(STOP_TIMEOUT));
        loop {
            let piece = match self.output.try_next() {
                None if !self.running.is_empty() => tokio::select! {
                    piece = self.output.next() => piece,
                    () = &mut timeout => None,
                    _ = self.interrupt.recv() => None,
                    _ = self.terminate.recv() => None,
                },
                piece => piece,
            };
            let Some(piece) = piece else { break };
            self.print(piece).await?;
        }
        self.stdout.finish().await?;
        self.stderr.finish().await
    }

    async fn print(&mut self, piece: Piece) -> io::Result<()> {
        let Some(writer) = piece.writer() else { return Ok(()) };
        let key = writer.key.to_string();
        let Some(rank) = key.rsplit_once("-rank-").and_then(|(_, rank)| rank.parse().ok()) else {
            return Ok(());
        };
        match piece.stream {
            Stream::Stdout => self.stdout.write(rank, &piece.bytes).await,
            Stream::Stderr | Stream::Skipped => self.stderr.write(rank, &piece.bytes).await,
            Stream::Event => {
                match serde_json::from_slice(&piece.bytes) {
                    Ok(Event::Began) => {
                        self.running.insert(rank, writer.attempt);
                        self.first_cause = None;
                    }
                    _ if self.running.get(&rank) != Some(&writer.attempt) => {}
                    Ok(Event::Failing(cause)) => _ = self.first_cause.get_or_insert(cause),
                    Ok(Event::Ended) => _ = self.running.remove(&rank),
                    Err(_) => {}
                }
                Ok(())
            }
        }
    }
}

/// The status that a shell gives a program that this signal ended.
fn killed_by(signal: SignalKind) -> ExitCode {
    (128 + signal.as_raw_value() as u8).into()
}
