//! Tells a forked child from its parent without a system call.
//!
//! A child inherits a client's locks in any state, and none of the threads that would open them.

use std::sync::{
    Once,
    atomic::{AtomicU32, Ordering::Relaxed},
};

static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// The process that something was made in.
#[derive(Clone, Copy)]
pub(super) struct Birthplace(u32);

impl Birthplace {
    pub(super) fn here() -> Self {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            // SAFETY: the handler lives as long as the process, and only adds to an atomic, which
            // is allowed between fork and exec.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
        });
        Self(FORKS.load(Relaxed))
    }

    pub(super) fn is_here(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}
