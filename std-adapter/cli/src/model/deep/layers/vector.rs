//! Vector arithmetic for the layers.

/// Adds `values` to `sums`, element by element.
pub(super) fn add_elementwise(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}
