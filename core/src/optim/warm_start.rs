//! Starting FTRL from pretrained weights.
//!
//! FTRL computes each weight from `A` and `z` alone, so it discards a pretrained weight unless `z` matches it. The
//! matching `z` depends on the learning rate of the row's first update, which is unknown when the weight is loaded.
//! A load therefore stores a marker in `z`, and the first update replaces the marker before it runs the kernel.

use super::settings::{Ftrl, HAS_FTRL, Optimizer};

/// The kernel never produces a negative zero: `z` starts at +0, and a sum is -0 only if both terms are.
const MARKER: f32 = -0.0;

impl Optimizer {
    /// Marks the `state` of a row whose weights are pretrained, so that a zero gradient keeps them.
    pub(crate) fn mark_pretrained(&self, state: &mut [f32]) {
        if let (Self::Ftrl(_), true) = (self, HAS_FTRL) {
            let dim = state.len() / 2;
            state[dim..].fill(MARKER);
        }
    }
}

/// Whether `z` is the marker that [`Optimizer::mark_pretrained`] stores.
#[inline(always)]
pub(super) fn is_marker(z: f32) -> bool {
    z.to_bits() == MARKER.to_bits()
}

/// Replaces each marker in `state` with the `z` for which an update at `lr` with a zero gradient keeps `weights`.
#[cold]
#[inline(never)]
pub(super) fn derive_state(ftrl: &Ftrl, lr: f32, weights: &[f32], state: &mut [f32]) {
    let (accumulators, linear_terms) = state.split_at_mut(weights.len());
    let (power, inverse_lr) = (-ftrl.lr_power, 1.0 / lr);
    let compute_denominator = |accumulator: f32| {
        let scale = if power == 0.5 { libm::sqrtf(accumulator) } else { libm::powf(accumulator, power) };
        scale * inverse_lr + 2.0 * ftrl.l2
    };
    // With a smaller denominator, as for `initial_accumulator` 0, the weight's term in `z` would round away.
    let min_denominator = (ftrl.l1 / 1024.0).max(1e-10);
    for ((&weight, accumulator), z) in weights.iter().zip(accumulators).zip(linear_terms) {
        if !is_marker(*z) {
            continue;
        }
        if power > 0.0 && compute_denominator(*accumulator) < min_denominator {
            *accumulator = libm::powf(min_denominator * lr, 1.0 / power).max(f32::MIN_POSITIVE);
        }
        let magnitude = weight.abs() * compute_denominator(*accumulator) + ftrl.l1;
        *z = if weight == 0.0 { 0.0 } else { 0.0 - magnitude.copysign(weight) };
    }
}
