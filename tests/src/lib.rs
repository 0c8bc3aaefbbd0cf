//! The simulator, and tests across processes.

pub mod simulator;
pub mod tasks;
