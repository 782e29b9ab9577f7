//! A row's initial values: a pure function of seed, table name, id and column.

use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::position_mask::PositionMask;
use crate::hash::{mix, mix_text, unmix_text};
use crate::simd::{dispatch, each_span, for_width};
use crate::{Result, ensure};

/// The distribution of a row's initial weights.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub enum Init {
    /// Every weight has this value.
    Constant(f32),
    /// Uniformly distributed between `low` and `high`.
    Uniform {
        /// The lower bound.
        low: f32,
        /// The upper bound.
        high: f32,
    },
    /// Normally distributed, truncated at about 5.3 standard deviations.
    Normal {
        /// The mean.
        mean: f32,
        /// The standard deviation.
        std: f32,
    },
}

impl Init {
    /// Returns the seed with which a table called `to_name` has the initial values that `from_name` has with `seed`.
    pub fn convert_seed(seed: u64, from_name: &str, to_name: &str) -> u64 {
        unmix_text(mix_text(seed, from_name), to_name)
    }

    /// Fails if a parameter is out of range.
    pub(super) fn check(&self) -> Result<()> {
        let (is_valid, requirement) = match *self {
            Self::Constant(value) => (value.is_finite(), "a finite value"),
            Self::Uniform { low, high } => (low <= high && (high - low).is_finite(), "finite bounds with low <= high"),
            Self::Normal { mean, std } => {
                (std >= 0.0 && (mean.abs() + 6.0 * std).is_finite(), "a finite mean and a finite std of 0 or more")
            }
        };
        ensure!(is_valid, Invalid("the initialiser is invalid"), "the initialiser needs {requirement}, got {self:?}");
        Ok(())
    }
}

// These two are macros because a span's value is a vector or a plain `f32`, which share no trait.
/// Evaluates the polynomial with `$coefficients`, highest degree first, at `$x`.
macro_rules! evaluate_polynomial {
    ($coefficients:expr, $x:expr) => {{
        let ([first, second, rest @ ..], x) = (&$coefficients, $x);
        let mut sum = x * *first + *second;
        for coefficient in rest {
            sum = sum * x + *coefficient;
        }
        sum
    }};
}

/// The natural logarithm of a normal number in (0, 1].
macro_rules! compute_ln {
    ($span:ident, $x:expr) => {{
        const SQRT_HALF_BITS: u32 = 0x3f35_04f3;
        // `x` is `2^exponent · fraction`, with the fraction between √½ and √2.
        let shifted = $x.to_bits() + (0x3f80_0000 - SQRT_HALF_BITS);
        let exponent = $span.with_bits((shifted >> 23) | 0x4b00_0000) - (8_388_608.0 + 127.0);
        let fraction = $span.with_bits((shifted & 0x007f_ffff) + SQRT_HALF_BITS);
        let ratio = (fraction - 1.0) / (fraction + 1.0);
        evaluate_polynomial!([2.0f32 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0], ratio * ratio) * ratio
            + exponent * core::f32::consts::LN_2
    }};
}

/// The number of values that are generated at a time for narrow rows, to fill the vectors and overlap their latencies.
const BATCH_LEN: usize = if cfg!(target_pointer_width = "64") { 512 } else { 0 };

/// Generates one table's initial values. Stored tables depend on every bit of them, so the results must never change.
/// It has the same layout on the host and on a device.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RowInitializer {
    init: Init,
    key: u64,
}

impl RowInitializer {
    /// The generator whose values are all zero.
    pub const ZEROS: Self = Self { init: Init::Constant(0.0), key: 0 };

    pub(super) fn new(init: Init, seed: u64, name: &str) -> Self {
        let key = mix_text(seed, name);
        Self { init, key }
    }

    /// Writes the initial values of `ids[position]` to `get_row(rows, position)`, for each of `positions`.
    #[inline(always)]
    pub(super) fn write_scattered_rows<R>(
        &self,
        (level, dim): (Level, usize),
        ids: &[u64],
        mut positions: PositionMask,
        rows: &mut R,
        get_row: impl Fn(&mut R, usize) -> &mut [f32],
    ) {
        if BATCH_LEN == 0 || 4 * dim > BATCH_LEN || matches!(self.init, Init::Constant(_)) {
            return positions
                .for_each(|position| self.write_rows(level, &ids[position..=position], get_row(rows, position)));
        }
        let (mut values, mut batch_ids) = ([0.0; BATCH_LEN], [0; PositionMask::MAX_LEN]);
        while positions.0 != 0 {
            let (batch_positions, id_buffer) = (positions, batch_ids.iter_mut().take(BATCH_LEN / dim));
            let id_count = id_buffer.zip(&mut positions).map(|(id, position)| *id = ids[position]).count();
            self.write_rows(level, &batch_ids[..id_count], &mut values[..id_count * dim]);
            for_width!(dim, [8, 16, 32], |dim| for (values, position) in
                values[..id_count * dim].chunks_exact(dim).zip(batch_positions)
            {
                get_row(rows, position).copy_from_slice(values);
            });
        }
    }

    /// Writes the initial values of one or more `ids` to consecutive `rows`.
    #[inline(never)]
    pub(super) fn write_rows(&self, level: Level, ids: &[u64], rows: &mut [f32]) {
        match self.init {
            Init::Constant(value) => rows.fill(value),
            _ => dispatch!(level, simd => {
                for_width!(rows.len() / ids.len(), |dim| for (&id, row) in ids.iter().zip(rows.chunks_exact_mut(dim)) {
                    fill_uniform(simd, self.compute_row_key(id), 0, row);
                });
                self.transform_values(simd, rows);
            }),
        }
    }

    /// Writes the initial values of the row of `id`, from `first_column`, to `values`.
    #[inline(always)]
    pub fn write_columns(&self, id: u64, first_column: usize, values: &mut [f32]) {
        dispatch!(Level::baseline(), simd => {
            fill_uniform(simd, self.compute_row_key(id), first_column as u32, values);
            self.transform_values(simd, values);
        });
    }

    #[inline(always)]
    fn compute_row_key(&self, id: u64) -> u64 {
        mix(mix(id) ^ self.key)
    }

    /// Maps `values`, which are uniform in (0, 1), to the table's distribution.
    #[inline(always)]
    fn transform_values<S: Simd>(&self, simd: S, values: &mut [f32]) {
        match self.init {
            Init::Normal { mean, std } => {
                for values in values.chunks_mut(NORMAL_CHUNK_LEN) {
                    transform_to_normal(simd, values, mean, std);
                }
            }
            Init::Uniform { low, high } => {
                each_span!(simd: S, values.len(), |span| span.store(values, span.load(values) * (high - low) + low));
            }
            Init::Constant(value) => values.fill(value),
        }
    }
}

/// The maximum length of the input of [`transform_to_normal`].
const NORMAL_CHUNK_LEN: usize =
    if cfg!(all(target_pointer_width = "64", not(target_arch = "nvptx64"))) { 256 } else { 1 };

/// Applies the normal quantile function, in several passes: a CPU overlaps more iterations of a short loop.
#[inline(always)]
fn transform_to_normal<S: Simd>(simd: S, values: &mut [f32], mean: f32, std: f32) {
    let negative_logs = &mut [0.0; NORMAL_CHUNK_LEN][..values.len()];
    each_span!(simd: S, values.len(), |span| {
        let x = span.load(values) * 2.0 - 1.0;
        span.store(values, x);
        span.store(negative_logs, (-x + 1.0) * (x + 1.0));
    });
    each_span!(simd: S, values.len(), |span| span.store(negative_logs, -compute_ln!(span, span.load(negative_logs))));
    each_span!(simd: S, values.len(), |span| {
        let negative_log = span.load(negative_logs);
        let is_in_tail = negative_log.simd_ge(span.splat(5.0));
        let mut slope = evaluate_polynomial!(CENTRAL_COEFFICIENTS, negative_log - 2.5);
        if is_in_tail.any_true() {
            slope = is_in_tail.select(evaluate_polynomial!(TAIL_COEFFICIENTS, span.sqrt(negative_log) - 3.0), slope);
        }
        span.store(values, slope * span.load(values) * (core::f32::consts::SQRT_2 * std) + mean);
    });
}

/// Fills `row`, which starts at `first_column`, with pseudo-random midpoints of 2²³ equal subintervals of (0, 1).
#[inline(always)]
fn fill_uniform<S: Simd>(simd: S, row_key: u64, first_column: u32, row: &mut [f32]) {
    each_span!(simd: S, row.len(), |span| {
        let mut bits = span.wrapping_mul_add(span.column_indexes() + first_column, 0x9e37_79b9, row_key as u32);
        bits = span.wrapping_mul_add(bits ^ (bits >> 16), 0x7feb_352d, 0) ^ (row_key >> 32) as u32;
        bits = span.wrapping_mul_add(bits ^ (bits >> 15), 0x846c_a68b, 0);
        bits = span.wrapping_mul_add(bits ^ (bits >> 16), 0x7feb_352d, 0);
        span.store(row, span.with_bits((bits >> 9) | 0x3f80_0000) - 1.0 + f32::EPSILON / 2.0);
    });
}

// The inverse error function, from M. Giles, "Approximating the erfinv function". `libm` would cost
// as much for one column as this does for a vector of them.
const CENTRAL_COEFFICIENTS: [f32; 9] = [
    2.810_226_4e-8,
    3.432_739_4e-7,
    -3.523_387_7e-6,
    -4.391_506_5e-6,
    2.185_808_7e-4,
    -1.253_725e-3,
    -4.177_681_6e-3,
    0.246_640_73,
    1.501_409_4,
];
const TAIL_COEFFICIENTS: [f32; 9] = [
    -2.002_142_6e-4,
    1.009_505_6e-4,
    1.349_343_2e-3,
    -3.673_428_4e-3,
    5.739_507_7e-3,
    -7.622_461e-3,
    9.438_870_5e-3,
    1.001_674,
    2.832_976_8,
];
