//! Dialogues with the worker's state machine. Each step is followed by a tick and a check of the
//! invariants, and every instruction that it causes must be expected.

mod berths;
mod dialogue;
mod faults;
mod inputs;
mod order;
