//! Real workers on real sockets, with the test in the scheduler's place.

mod links;
mod stand_in;
mod tasks;
mod values;
