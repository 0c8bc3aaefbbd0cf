//! The simulator, and tests across processes.
