//! The scheduler's decisions, as short dialogues in virtual time. The simulator covers the races.

mod dialogue;
mod faults;
mod placement;
mod why;
