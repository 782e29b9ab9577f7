//! Helpers for kernels that are written once for every vector width.
//!
//! Kernels use only lane-wise operations that IEEE 754 rounds exactly, so results are bit-identical at every width.
//! Everything here must be inlined into a `dispatch!` to be compiled for its instruction set.

#[allow(unsafe_code)]
mod prefetch;
#[cfg_attr(any(target_arch = "arm", target_arch = "nvptx64", target_arch = "riscv32"), path = "scalar.rs")]
pub(crate) mod spans;

use core::ops::Range;

use fearless_simd::prelude::*;
pub use prefetch::prefetch;
pub(crate) use prefetch::{CAN_PREFETCH, prefetch_line};
pub(crate) use spans::{all_spans, each_span};

/// `fearless_simd::dispatch!` without SSE4.2, which these kernels gain nothing from over SSE2 and
/// which would be a quarter of their size and build time.
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
macro_rules! dispatch {
    ($level:expr, $simd:pat => $body:expr) => {{
        let level: fearless_simd::Level = $level;
        match (level.as_avx512(), level.as_avx2(), fearless_simd::Level::baseline().as_sse2()) {
            (Some(token), _, _) => $crate::simd::dispatch!(@with token, $simd => $body),
            (_, Some(token), _) => $crate::simd::dispatch!(@with token, $simd => $body),
            (_, _, Some(token)) => $crate::simd::dispatch!(@with token, $simd => $body),
            _ => unreachable!("this target has SSE2"),
        }
    }};
    (@with $token:ident, $simd:pat => $body:expr) => {{
        let $simd = $token;
        fearless_simd::Simd::vectorize($token, #[inline(always)] || $body)
    }};
}
#[cfg(all(target_arch = "x86_64", target_feature = "sse2"))]
pub(crate) use dispatch;
#[cfg(not(all(target_arch = "x86_64", target_feature = "sse2")))]
pub(crate) use fearless_simd::dispatch;

/// The number of rows by which a prefetch precedes the use of a row.
pub(crate) const PREFETCH_DISTANCE: usize = 16;

/// Splits `0..len` into blocks, each with the positions to prefetch before processing it.
///
/// A prefetch waits for address translation, and only prefetches that are close in the instruction stream overlap those
/// waits, so they are issued in bursts.
#[inline(always)]
pub(crate) fn iter_prefetch_blocks(len: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    const BURST_LEN: usize = if CAN_PREFETCH { 8 } else { 1 };
    let get_block = move |start: usize| start.min(len)..(start + BURST_LEN).min(len);
    (0..len.div_ceil(BURST_LEN)).map(move |index| {
        let (start, prefetch_range) = (index * BURST_LEN, get_block(index * BURST_LEN + PREFETCH_DISTANCE));
        (get_block(start), if index == 0 { 0..prefetch_range.end } else { prefetch_range })
    })
}

/// Specialises `$body` for the most common row widths, at which loop overhead would dominate.
macro_rules! for_width {
    ($width:expr, |$width_name:ident| $body:expr) => {
        $crate::simd::for_width!($width, [1, 8, 16, 32, 64, 128], |$width_name| $body)
    };
    ($width:expr, [$($common:literal),*], |$width_name:ident| $body:expr) => {
        match $width {
            $(
                #[cfg(target_pointer_width = "64")]
                $common => {
                    let $width_name = $common;
                    $body
                }
            )*
            $width_name => $body,
        }
    };
}
pub(crate) use for_width;

/// Copies a row without the call that `copy_from_slice` makes for an unknown length.
#[inline(always)]
pub(crate) fn copy_row<S: Simd>(simd: S, to: &mut [f32], from: &[f32]) {
    let to = &mut to[..from.len()];
    each_span!(simd: S, from.len(), |span| span.store(to, span.load(from)));
}

/// Adds `from`, times `scale` if there is one, to `to`.
#[inline(always)]
pub(crate) fn add_row<S: Simd>(simd: S, to: &mut [f32], from: &[f32], scale: Option<f32>) {
    let to = &mut to[..from.len()];
    match scale {
        None => each_span!(simd: S, from.len(), |span| span.store(to, span.load(to) + span.load(from))),
        Some(scale) => each_span!(simd: S, from.len(), |span| span.store(to, span.load(to) + span.load(from) * scale)),
    }
}

/// Returns the maximum absolute value in `values`, or a NaN if they contain one.
pub(crate) fn find_max_abs(level: fearless_simd::Level, values: &[f32]) -> f32 {
    // Non-negative floats have the same order as their bit patterns, and NaNs are the greatest.
    dispatch!(level, _ => f32::from_bits(values.iter().fold(0, |max_bits, x| max_bits.max(x.abs().to_bits()))))
}
