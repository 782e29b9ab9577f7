//! Iteration over a row, one vector at a time.

use core::marker::PhantomData;

use fearless_simd::prelude::*;

/// The columns of a row that one vector `V` covers. With `IS_SCALAR`, every lane holds the same single column.
#[derive(Clone, Copy)]
pub(crate) struct Span<S, V, const IS_SCALAR: bool> {
    simd: S,
    pub(crate) offset: usize,
    vector: PhantomData<V>,
}

impl<S: Simd, V: SimdFloat<S, Element = f32>, const IS_SCALAR: bool> Span<S, V, IS_SCALAR> {
    #[inline(always)]
    pub(crate) fn new(simd: S, offset: usize) -> Self {
        Self { simd, offset, vector: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn splat(self, value: f32) -> V {
        V::splat(self.simd, value)
    }

    #[inline(always)]
    pub(crate) fn load(self, row: &[f32]) -> V {
        if IS_SCALAR {
            self.splat(row[self.offset])
        } else {
            V::from_slice(self.simd, &row[self.offset..self.offset + V::LEN])
        }
    }

    #[inline(always)]
    pub(crate) fn store(self, row: &mut [f32], value: V) {
        if IS_SCALAR {
            row[self.offset] = value[0]
        } else {
            value.store_slice(&mut row[self.offset..self.offset + V::LEN])
        }
    }

    /// Each lane's column index.
    #[inline(always)]
    pub(crate) fn column_indexes(self) -> V::Bits {
        V::Bits::from_fn(self.simd, |lane| if IS_SCALAR { 0 } else { lane as u32 }) + self.offset as u32
    }

    /// `bits * factor + addend`, wrapping.
    #[inline(always)]
    pub(crate) fn wrapping_mul_add(self, bits: V::Bits, factor: u32, addend: u32) -> V::Bits {
        bits * factor + addend
    }

    #[inline(always)]
    pub(crate) fn with_bits(self, bits: V::Bits) -> V {
        V::from_bits(bits)
    }

    /// Applies a scalar function to each lane.
    #[inline(always)]
    pub(crate) fn map(self, value: V, function: impl Fn(f32) -> f32) -> V {
        if IS_SCALAR { self.splat(function(value[0])) } else { V::from_fn(self.simd, |lane| function(value[lane])) }
    }

    #[inline(always)]
    pub(crate) fn sqrt(self, value: V) -> V {
        if IS_SCALAR && self.simd.level().is_fallback() { self.map(value, libm::sqrtf) } else { value.sqrt() }
    }

    /// Replaces subnormals, which are slow on many processors, with zero.
    #[inline(always)]
    pub(crate) fn flush_subnormals(self, value: V) -> V {
        value.abs().simd_lt(self.splat(f32::MIN_POSITIVE)).select(self.splat(0.0), value)
    }
}

/// Runs `$body` for each [`Span`] of `$len` columns: full vectors, then vectors of four lanes, then single columns.
macro_rules! each_span {
    ($simd:ident: $S:ty, $len:expr, |$span:ident| $body:expr) => {
        $crate::simd::each_span!($simd: $S, $len, |$span| $body, $body)
    };
    ($simd:ident: $S:ty, $len:expr, |$span:ident| $wide_body:expr, $narrow_body:expr) => {{
        use fearless_simd::{SimdBase, f32x4};
        use $crate::simd::spans::Span;
        let (len, mut offset): (usize, usize) = ($len, 0);
        if !$simd.level().is_fallback() {
            let lane_count = <<$S as Simd>::f32s as SimdBase<$S>>::LEN;
            while len - offset >= lane_count {
                let $span = Span::<$S, <$S as Simd>::f32s, false>::new($simd, offset);
                $wide_body;
                offset += lane_count;
            }
            while lane_count > 4 && len - offset >= 4 {
                let $span = Span::<$S, f32x4<$S>, false>::new($simd, offset);
                $narrow_body;
                offset += 4;
            }
        }
        while offset < len {
            let $span = Span::<$S, f32x4<$S>, true>::new($simd, offset);
            $narrow_body;
            offset += 1;
        }
    }};
}
pub(crate) use each_span;

/// [`each_span`] for a `$body` that evaluates to a mask. Returns whether every lane of every mask is true.
macro_rules! all_spans {
    ($simd:ident: $S:ty, $len:expr, |$span:ident| $body:expr) => {{
        let mut wide_mask = <<$S as Simd>::mask32s as SimdMask<$S>>::splat($simd, true);
        let mut narrow_mask = fearless_simd::mask32x4::splat($simd, true);
        $crate::simd::each_span!($simd: $S, $len, |$span| wide_mask &= $body, narrow_mask &= $body);
        wide_mask.all_true() & narrow_mask.all_true()
    }};
}
pub(crate) use all_spans;
