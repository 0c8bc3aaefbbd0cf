//! What can be passed to a task, and how it is laid out.

use serde::Serialize;
use smallvec::SmallVec;
use whimbrel_protocol::{
    Blob,
    value::{INPUT_EXTENSION, MESSAGE_PACK},
};

use crate::{
    TaskFuture,
    raw::{Core, Hold, LARGE_ARGUMENT_BYTES},
    value,
};

/// Writes the arguments of one call after another.
#[doc(hidden)]
pub struct Encoder<'a> {
    core: &'a Core,
    bytes: Vec<u8>,
    inputs: SmallVec<[Hold; 2]>,
}

/// A call's arguments, and the inputs that they refer to.
pub(crate) type Call = (Blob, SmallVec<[Hold; 2]>);

type Written = Result<(), String>;

impl<'a> Encoder<'a> {
    pub(crate) fn new(core: &'a Core) -> Self {
        Self { core, bytes: Vec::with_capacity(128), inputs: SmallVec::new() }
    }

    pub(crate) fn call<A>(&mut self, args: impl Args<A>) -> Result<Call, String> {
        self.bytes.clear();
        self.bytes.push(MESSAGE_PACK);
        let written = args.write(self);
        let inputs = std::mem::take(&mut self.inputs);
        written.map(|()| (self.bytes[..].into(), inputs))
    }

    fn array(&mut self, len: usize) -> Written {
        let len = u32::try_from(len).map_err(|_| format!("a list of {len} futures is too long"))?;
        rmp::encode::write_array_len(&mut self.bytes, len).map(drop).map_err(|error| error.to_string())
    }

    fn value<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        let start = self.bytes.len();
        value::append(value, &mut self.bytes)?;
        if self.bytes.len() - start <= LARGE_ARGUMENT_BYTES {
            return Ok(());
        }
        let constant = self.core.constant([&[MESSAGE_PACK], &self.bytes[start..]].concat().into());
        self.bytes.truncate(start);
        self.input(&constant)
    }

    fn input(&mut self, hold: &Hold) -> Written {
        rmp::encode::write_ext_meta(&mut self.bytes, 4, INPUT_EXTENSION)
            .map_err(|error| error.to_string())?;
        self.bytes.extend((self.inputs.len() as u32).to_be_bytes());
        self.inputs.push(hold.clone());
        Ok(())
    }

    fn futures<'f, T: 'f>(
        &mut self,
        mut futures: impl ExactSizeIterator<Item = &'f TaskFuture<T>>,
    ) -> Written {
        self.array(futures.len())?;
        futures.try_for_each(|future| self.input(future.raw()))
    }
}

/// What can be passed for a parameter of type `T`.
///
/// That is a `T` or a [`TaskFuture<T>`], owned or borrowed. A `String` also takes a `&str`, and a
/// `Vec<T>` takes a slice of `T`, or a vector, slice or array of futures.
///
/// A value of over 64 KiB is sent once, however many calls in a row it is passed to.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed for a parameter of type `{T}`",
    note = "pass a `{T}` that implements `Serialize`, a `TaskFuture<{T}>`, or a reference to either"
)]
pub trait Arg<T> {
    #[doc(hidden)]
    fn write(&self, encoder: &mut Encoder<'_>) -> Written;
}

macro_rules! args {
    ($([$($generics:tt)*] $parameter:ty: $passed:ty => |$this:ident, $encoder:ident| $write:expr;)*) => {$(
        impl<$($generics)*> Arg<$parameter> for $passed {
            fn write(&self, $encoder: &mut Encoder<'_>) -> Written {
                let $this = self;
                $write
            }
        }
    )*};
}

args! {
    [T: Serialize] T: T => |value, encoder| encoder.value(value);
    [T: Serialize] T: &T => |value, encoder| encoder.value(*value);
    [] String: &str => |text, encoder| encoder.value(*text);
    [T: Serialize] Vec<T>: &[T] => |values, encoder| encoder.value(*values);
    [T] T: TaskFuture<T> => |future, encoder| encoder.input(future.raw());
    [T] T: &TaskFuture<T> => |future, encoder| encoder.input(future.raw());
    [T] Vec<T>: Vec<TaskFuture<T>> => |futures, encoder| encoder.futures(futures.iter());
    [T] Vec<T>: &Vec<TaskFuture<T>> => |futures, encoder| encoder.futures(futures.iter());
    [T] Vec<T>: &[TaskFuture<T>] => |futures, encoder| encoder.futures(futures.iter());
    [T] Vec<T>: Vec<&TaskFuture<T>> => |futures, encoder| encoder.futures(futures.iter().copied());
    [T, const N: usize] Vec<T>: [&TaskFuture<T>; N] => |futures, encoder| encoder.futures(futures.iter().copied());
}

/// A tuple with an [`Arg`] for each parameter in the tuple `A`, of which there may be up to eight.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not fit the parameters `{A}`",
    note = "arguments are a tuple, even a single one: `(x,)`"
)]
pub trait Args<A> {
    #[doc(hidden)]
    fn write(&self, encoder: &mut Encoder<'_>) -> Written;
}

macro_rules! tuples {
    ($($len:literal: ($($at:tt $parameter:ident $passed:ident),*))*) => {$(
        impl<$($parameter, $passed: Arg<$parameter>),*> Args<($($parameter,)*)> for ($($passed,)*) {
            fn write(&self, encoder: &mut Encoder<'_>) -> Written {
                encoder.array($len)?;
                $(self.$at.write(encoder)?;)*
                Ok(())
            }
        }
    )*};
}

tuples! {
    0: ()
    1: (0 A P)
    2: (0 A P, 1 B Q)
    3: (0 A P, 1 B Q, 2 C R)
    4: (0 A P, 1 B Q, 2 C R, 3 D S)
    5: (0 A P, 1 B Q, 2 C R, 3 D S, 4 E T)
    6: (0 A P, 1 B Q, 2 C R, 3 D S, 4 E T, 5 F U)
    7: (0 A P, 1 B Q, 2 C R, 3 D S, 4 E T, 5 F U, 6 G V)
    8: (0 A P, 1 B Q, 2 C R, 3 D S, 4 E T, 5 F U, 6 G V, 7 H W)
}
