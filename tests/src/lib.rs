//! The simulator, and tests across processes.

pub mod tasks;
