//! Helpers for the tests and benchmarks that span several crates.

pub mod optimizers;
pub mod random;
pub mod timing;

/// Returns the bit pattern of each of `values`, for exact comparison.
pub fn to_bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}
