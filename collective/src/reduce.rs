//! The numbers that can be reduced, the operations on them, and the loops that apply those.

use std::str::FromStr;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::f16;

use crate::Error;

/// As in NumPy: integers wrap around, a NaN wins `Min` and `Max`, and the sum of booleans is their "or".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Sum,
    Min,
    Max,
    And,
    Or,
    Xor,
}

impl Op {
    pub const ALL: [Self; 6] = [Self::Sum, Self::Min, Self::Max, Self::And, Self::Or, Self::Xor];

    pub fn name(self) -> &'static str {
        ["sum", "min", "max", "and", "or", "xor"][self as usize]
    }
}

impl FromStr for Op {
    type Err = Error;

    /// Takes its name, or NumPy's name for a bitwise one.
    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, among) = match text.strip_prefix("bitwise_") {
            Some(name) => (name, &Self::ALL[Self::And as usize..]),
            None => (text, &Self::ALL[..]),
        };
        among.iter().copied().find(|op| op.name() == name).ok_or_else(|| {
            Error::Invalid(format!("there is no op {text:?}; use one of {:?}", Self::ALL.map(Self::name)))
        })
    }
}

/// Sets the first to the second op the third, element by element. With no second, the first is used.
pub(crate) type Kernel = fn(&mut [u8], Option<&[u8]>, &[u8]);

/// The bytes need no alignment, which costs nothing.
#[inline(always)]
fn apply<T: Pod>(out: &mut [u8], left: Option<&[u8]>, right: &[u8], op: impl Fn(T, T) -> T) {
    let width = size_of::<T>();
    let pairs = out.chunks_exact_mut(width).zip(right.chunks_exact(width));
    let reduce = |left: &[u8], right: &[u8]| op(pod_read_unaligned(left), pod_read_unaligned(right));
    match left {
        Some(left) => {
            for ((out, right), left) in pairs.zip(left.chunks_exact(width)) {
                out.copy_from_slice(bytes_of(&reduce(left, right)));
            }
        }
        None => {
            for (out, right) in pairs {
                let reduced = reduce(out, right);
                out.copy_from_slice(bytes_of(&reduced));
            }
        }
    }
}

macro_rules! kernel {
    ($type:ty, $op:expr) => {
        Some((|out, left, right| apply::<$type>(out, left, right, $op)) as Kernel)
    };
}

macro_rules! integer {
    ($type:ty, $op:expr) => {
        match $op {
            Op::Sum => kernel!($type, <$type>::wrapping_add),
            Op::Min => kernel!($type, Ord::min),
            Op::Max => kernel!($type, Ord::max),
            Op::And => kernel!(u8, |a, b| a & b),
            Op::Or => kernel!(u8, |a, b| a | b),
            Op::Xor => kernel!(u8, |a, b| a ^ b),
        }
    };
}

macro_rules! float {
    ($type:ty, $op:expr) => {
        match $op {
            Op::Sum => kernel!($type, |a, b| a + b),
            Op::Min => kernel!($type, |a, b| if a < b || a.is_nan() { a } else { b }),
            Op::Max => kernel!($type, |a, b| if a > b || a.is_nan() { a } else { b }),
            Op::And | Op::Or | Op::Xor => None,
        }
    };
}

/// A type that [`Communicator::allreduce`](crate::Communicator::allreduce) takes.
pub trait Element: Pod {
    const NUMBER: Number;
}

macro_rules! numbers {
    ($($variant:ident $name:literal $bytes:literal $($type:ty)?,)*) => {
        /// The type of an array's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Number {
            $($variant,)*
        }

        impl Number {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// NumPy's name for it.
            pub fn name(self) -> &'static str {
                [$($name,)*][self as usize]
            }

            pub fn size_bytes(self) -> usize {
                [$($bytes,)*][self as usize]
            }
        }

        $($(impl Element for $type {
            const NUMBER: Number = Number::$variant;
        })?)*
    };
}

numbers! {
    Bool "bool" 1,
    I8 "int8" 1 i8,
    I16 "int16" 2 i16,
    I32 "int32" 4 i32,
    I64 "int64" 8 i64,
    U8 "uint8" 1 u8,
    U16 "uint16" 2 u16,
    U32 "uint32" 4 u32,
    U64 "uint64" 8 u64,
    F16 "float16" 2 f16,
    F32 "float32" 4 f32,
    F64 "float64" 8 f64,
    Complex64 "complex64" 8,
    Complex128 "complex128" 16,
}

impl Number {
    /// `None` where the operation has no meaning.
    pub(crate) fn kernel(self, op: Op) -> Option<Kernel> {
        match (self, op) {
            (Self::Bool, Op::Sum) => Self::U8.kernel(Op::Or),
            (Self::Bool | Self::U8, _) => integer!(u8, op),
            (Self::U16, _) => integer!(u16, op),
            (Self::U32, _) => integer!(u32, op),
            (Self::U64, _) => integer!(u64, op),
            (Self::I8, _) => integer!(i8, op),
            (Self::I16, _) => integer!(i16, op),
            (Self::I32, _) => integer!(i32, op),
            (Self::I64, _) => integer!(i64, op),
            (Self::F16, _) => float!(f16, op),
            (Self::F32, _) | (Self::Complex64, Op::Sum) => float!(f32, op),
            (Self::F64, _) | (Self::Complex128, Op::Sum) => float!(f64, op),
            (Self::Complex64 | Self::Complex128, _) => None,
        }
    }
}
