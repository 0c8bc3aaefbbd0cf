//! Ranks on threads, with the real hub and real sockets.

mod cluster;
mod faults;
mod rig;
mod values;
