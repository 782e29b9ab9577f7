//! Spans of one `f32`, for processors without vector instructions. Emulated vectors would need a quarter of a small
//! microcontroller's flash.

/// One column of a row, with the methods of a vector's span.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) offset: usize,
}

impl Span {
    pub(crate) fn splat(self, value: f32) -> f32 {
        value
    }

    #[inline(always)]
    pub(crate) fn load(self, row: &[f32]) -> f32 {
        row[self.offset]
    }

    #[inline(always)]
    pub(crate) fn store(self, row: &mut [f32], value: f32) {
        row[self.offset] = value;
    }

    pub(crate) fn column_indexes(self) -> u32 {
        self.offset as u32
    }

    pub(crate) fn wrapping_mul_add(self, bits: u32, factor: u32, addend: u32) -> u32 {
        bits.wrapping_mul(factor).wrapping_add(addend)
    }

    pub(crate) fn with_bits(self, bits: u32) -> f32 {
        f32::from_bits(bits)
    }

    pub(crate) fn map(self, value: f32, function: impl Fn(f32) -> f32) -> f32 {
        function(value)
    }

    /// The instruction `sqrt.rn` rounds exactly as `libm` does in software.
    #[cfg(target_arch = "nvptx64")]
    pub(crate) fn sqrt(self, value: f32) -> f32 {
        core::f32::math::sqrt(value)
    }

    #[cfg(not(any(target_abi = "eabihf", target_arch = "nvptx64")))]
    pub(crate) fn sqrt(self, value: f32) -> f32 {
        libm::sqrtf(value)
    }

    /// The hardware instruction rounds exactly as `libm` does in software.
    #[cfg(target_abi = "eabihf")]
    #[allow(unsafe_code)]
    #[inline(always)]
    pub(crate) fn sqrt(self, mut value: f32) -> f32 {
        // SAFETY: a hard-float target has these instructions, which access no memory.
        unsafe {
            core::arch::asm!(
                "vmov s0, {0}", "vsqrt.f32 s0, s0", "vmov {0}, s0",
                inout(reg) value, out("s0") _, options(pure, nomem, nostack),
            );
        }
        value
    }

    pub(crate) fn flush_subnormals(self, value: f32) -> f32 {
        if value.abs() < f32::MIN_POSITIVE { 0.0 } else { value }
    }
}

/// The comparison methods of a vector, for a scalar.
pub(crate) trait Lane: PartialOrd + Sized {
    fn simd_lt(self, other: Self) -> bool {
        self < other
    }

    fn simd_gt(self, other: Self) -> bool {
        self > other
    }

    fn simd_ge(self, other: Self) -> bool {
        self >= other
    }

    fn simd_ne(self, other: Self) -> bool {
        self != other
    }
}

impl Lane for f32 {}

/// The methods of a vector mask, for a `bool`.
pub(crate) trait Mask {
    fn any_true(&self) -> bool;

    fn select(&self, if_true: f32, if_false: f32) -> f32 {
        if self.any_true() { if_true } else { if_false }
    }
}

impl Mask for bool {
    fn any_true(&self) -> bool {
        *self
    }
}

macro_rules! each_span {
    ($simd:ident: $S:ty, $len:expr, |$span:ident| $body:expr) => {{
        #[allow(unused_imports, reason = "not every kernel compares")]
        use $crate::simd::spans::{Lane, Mask};
        let _: $S = $simd;
        for offset in 0..$len {
            let $span = $crate::simd::spans::Span { offset };
            $body;
        }
    }};
}
pub(crate) use each_span;

macro_rules! all_spans {
    ($simd:ident: $S:ty, $len:expr, |$span:ident| $body:expr) => {{
        let mut are_all_true = true;
        $crate::simd::each_span!($simd: $S, $len, |$span| are_all_true &= $body);
        are_all_true
    }};
}
pub(crate) use all_spans;
