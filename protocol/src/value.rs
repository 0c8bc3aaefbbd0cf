//! The tags that let Python and Rust read each other's values. Schedulers never look at them.
//!
//! A value is one run of bytes whose first byte names its format. A task's arguments are laid out
//! the same way.

/// The rest is one MessagePack object. As arguments it is an array of the positional ones, and for
/// Python a map of keyword arguments may follow the array.
pub const MESSAGE_PACK: u8 = 0;

/// The rest is a plain pickle.
pub const PICKLE: u8 = 1;

/// This tag and all above it are Python's own layouts, such as a pickle with buffers beside it.
pub const PYTHON_ONLY: u8 = 2;

/// The MessagePack extension type that stands for an input, at any depth of the arguments. Its data
/// is the input's position, as four big-endian bytes.
pub const INPUT_EXTENSION: i8 = 1;
