//! The arithmetic of all-reduce. Each rule is bitwise commutative, but not associative.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fearless_simd::{Level, dispatch};

use super::integer_mean::IntegerMean;

/// How an all-reduce combines the members' values, in rank order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduce {
    /// Their sum. Integers wrap.
    Sum,
    /// Their sum divided by the group's size. An integer mean cannot overflow, and rounds towards zero.
    Mean,
    /// The largest, or NaN if any is NaN.
    Max,
}

impl Reduce {
    pub(super) const NAMES: [&str; 3] = ["sum", "mean", "max"];
}

/// A number that can be reduced: `f32`, `f64`, `i32`, `u32`, `i64` or `u64`.
pub trait Element: Pod + sealed::Arithmetic {}

pub(super) const ELEMENT_NAMES: [&str; 6] = ["f32", "f64", "i32", "u32", "i64", "u64"];

mod sealed {
    pub trait Arithmetic {
        /// The type's index in `ELEMENT_NAMES`.
        const CODE: u8;
        /// `None` for a floating-point type.
        const INTEGER_MEAN: Option<super::IntegerMean>;
        fn sum(self, other: Self) -> Self;
        fn maximum(self, other: Self) -> Self;
        fn divide_by(self, divisor: usize) -> Self;
    }
}

macro_rules! impl_element {
    ($($type:ident = $code:literal),+; $integer_mean:expr; |$a:ident, $b:ident| $sum:expr, $maximum:expr) => {$(
        impl Element for $type {}

        impl sealed::Arithmetic for $type {
            const CODE: u8 = $code;
            const INTEGER_MEAN: Option<IntegerMean> = $integer_mean;

            #[inline(always)]
            fn sum(self, $b: Self) -> Self {
                let $a = self;
                $sum
            }

            #[inline(always)]
            fn maximum(self, $b: Self) -> Self {
                let $a = self;
                $maximum
            }

            #[inline(always)]
            fn divide_by(self, divisor: usize) -> Self {
                self / divisor as Self
            }
        }
    )+};
}

impl_element!(i32 = 2, u32 = 3, i64 = 4, u64 = 5; Some(IntegerMean::new::<Self>()); |a, b| a.wrapping_add(b), a.max(b));
impl_element!(f32 = 0, f64 = 1; None; |a, b| a + b, match a.partial_cmp(&b) {
    None => Self::NAN,
    // The maximum of -0.0 and 0.0 is 0.0.
    Some(core::cmp::Ordering::Equal) => Self::from_bits(a.to_bits() & b.to_bits()),
    _ => if a > b { a } else { b },
});

/// A rule for one element type. Its byte slices must be aligned for that type and hold whole elements.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    fold: fn(Level, &mut [u8], &[u8]),
    finish: fn(Level, &mut [u8], usize),
    /// If set, it must be used instead of `fold` and `finish`.
    pub(super) integer_mean: Option<IntegerMean>,
    pub(super) level: Level,
}

impl Kernel {
    pub(super) fn new<T: Element>(rule: Reduce) -> Self {
        let fold = match rule {
            Reduce::Sum | Reduce::Mean => {
                |level, accumulator: &mut [u8], next: &[u8]| fold_values(level, accumulator, next, T::sum)
            }
            Reduce::Max => {
                |level, accumulator: &mut [u8], next: &[u8]| fold_values(level, accumulator, next, T::maximum)
            }
        };
        let finish = if rule == Reduce::Mean { divide_values::<T> } else { |_, _: &mut [u8], _| {} };
        Self { fold, finish, integer_mean: T::INTEGER_MEAN.filter(|_| rule == Reduce::Mean), level: Level::baseline() }
    }

    /// Combines `next` into `accumulator`.
    pub(super) fn fold(&self, accumulator: &mut [u8], next: &[u8]) {
        (self.fold)(self.level, accumulator, next);
    }

    /// Converts `accumulator`, the fold over `member_count` members, into the result.
    pub(super) fn finish(&self, accumulator: &mut [u8], member_count: usize) {
        (self.finish)(self.level, accumulator, member_count);
    }
}

#[inline(always)]
fn fold_values<T: Element>(level: Level, accumulator: &mut [u8], next: &[u8], rule: impl Fn(T, T) -> T) {
    let pairs = cast_slice_mut::<_, T>(accumulator).iter_mut().zip(cast_slice(next));
    dispatch!(level, _ => pairs.for_each(|(accumulator, next)| *accumulator = rule(*accumulator, *next)));
}

fn divide_values<T: Element>(level: Level, accumulator: &mut [u8], divisor: usize) {
    let values = cast_slice_mut::<_, T>(accumulator).iter_mut();
    dispatch!(level, _ => values.for_each(|value| *value = value.divide_by(divisor)));
}
