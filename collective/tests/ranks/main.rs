//! Ranks on threads, with the real hub and real sockets.

mod faults;
mod rig;
mod values;
