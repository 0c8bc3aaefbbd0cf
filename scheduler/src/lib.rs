//! The scheduler: state machine, server, journal and dashboard.
