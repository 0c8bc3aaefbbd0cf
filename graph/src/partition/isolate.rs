//! Keeps METIS from disturbing the process that calls it.
//!
//! It draws from the C library's one generator. It also reports its own failures by signals, so it
//! takes over SIGABRT and SIGTERM, and afterwards puts their handlers back without their flags.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use libc::{SIGABRT, SIGTERM, c_int, sigaction};
use parking_lot::Mutex;

/// METIS takes the signals anew in calls of its own, and has no setting to stop it.
const RECLAIM_EVERY: Duration = Duration::from_millis(1);

/// Runs one call at a time, and takes SIGTERM back while it runs. METIS raises that only for options
/// that it does not know. One from outside it would swallow, or crash on if another thread got it.
pub(super) fn isolated<T>(call: impl FnOnce() -> T) -> T {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let (abort, terminate) = (Action::of(SIGABRT), Action::of(SIGTERM));
    let outcome = thread::scope(|scope| {
        let ((_running, ended), terminate) = (mpsc::channel::<()>(), &terminate);
        scope.spawn(move || {
            while ended.recv_timeout(RECLAIM_EVERY) == Err(RecvTimeoutError::Timeout) {
                terminate.restore();
            }
        });
        call()
    });
    abort.restore();
    terminate.restore();
    outcome
}

/// What the process did on a signal.
struct Action(c_int, sigaction);

impl Action {
    fn of(signal: c_int) -> Self {
        // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only fills it in.
        unsafe {
            let mut action = std::mem::zeroed();
            sigaction(signal, std::ptr::null(), &mut action);
            Self(signal, action)
        }
    }

    fn restore(&self) {
        // SAFETY: it is an action that the process had for this very signal.
        unsafe { sigaction(self.0, &self.1, std::ptr::null_mut()) };
    }
}
