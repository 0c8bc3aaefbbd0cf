//! What each training framework needs.
