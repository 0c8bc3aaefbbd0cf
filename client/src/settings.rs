//! What can be chosen about a client when it connects.

use std::time::Duration;

/// A client's timeouts and memory bounds. Start from [`Settings::default`].
#[derive(Clone, Debug)]
pub struct Settings {
    /// How long to keep dialling a scheduler that is not there yet. The default is 30 s.
    pub connect_timeout: Duration,
    /// How long to keep dialling after the link has broken. The default is 60 s. Past it, every
    /// pending future ends with [`crate::FailureKind::Disconnected`].
    pub reconnect_timeout: Duration,
    /// How long the scheduler may be silent before the link counts as broken. The default is 30 s.
    /// A scheduler speaks at least once a second.
    pub silence_timeout: Duration,
    /// The memory that small results may take before they are asked for. The default is 256 MiB.
    /// Past it, they are fetched from their workers on demand, as large ones always are.
    pub inline_budget_bytes: usize,
    /// The memory that submitted tasks may take until the scheduler has them safe. The default is
    /// 64 MiB. Past it, [`crate::Client::ready`] waits.
    pub backlog_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(30),
            reconnect_timeout: Duration::from_secs(60),
            silence_timeout: Duration::from_secs(30),
            inline_budget_bytes: 256 << 20,
            backlog_bytes: 64 << 20,
        }
    }
}
