//! The simulator, and tests across processes.

pub mod hostile;
pub mod simulator;
pub mod tasks;
