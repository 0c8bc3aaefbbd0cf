//! Locks, queues, variables and preparations, as dialogues with a journalled machine in virtual time.

mod faults;
mod leases;
mod rig;
mod values;
