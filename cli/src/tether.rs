//! Ends a daemon with whoever holds the other end of its standard input, such as an SSH session.

use std::{io, thread, time::Duration};

use rustix::process::{Signal, getpid, kill_process};

/// The first signal makes a worker hand over its results, and the second ends it whatever became of them.
const HAND_OVER_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn tether() {
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        for signal in [Signal::TERM, Signal::TERM, Signal::KILL] {
            let _ = kill_process(getpid(), signal);
            thread::sleep(HAND_OVER_PATIENCE);
        }
    });
}
