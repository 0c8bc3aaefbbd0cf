//! The scheduler's decisions, as short dialogues in virtual time. The simulator covers the races.

mod dialogue;
mod faults;
mod gangs;
mod job_world;
mod jobs;
mod observed;
mod placement;
mod sharing;
mod why;
