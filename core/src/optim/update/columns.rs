//! The update of a row by several threads, each of which has some of its columns.

use super::*;

/// One step of a built-in optimizer, in two passes whose results are bit-identical to [`Update::apply_to_row`].
///
/// A device runs [`prepare_row`](Self::prepare_row) once for each row, and then
/// [`apply_to_columns`](Self::apply_to_columns) on any division of its columns. Only `RowwiseAdagrad` and `Ftrl` need
/// the first pass.
#[derive(Clone, Copy, Debug)]
pub struct ColumnUpdate {
    optimizer: Optimizer,
    step: u64,
    coefficients: StepCoefficients,
}

impl ColumnUpdate {
    /// The update with the `optimizer`, `step` and `coefficients` of an [`Update`].
    #[inline(always)]
    pub fn new(optimizer: Optimizer, step: u64, coefficients: StepCoefficients) -> Self {
        Self { optimizer, step, coefficients }
    }

    /// Updates the part of a row's `state` that depends on all its `weights` or all its `gradient`. Returns the
    /// `step_size` of the coefficients for this row's second pass, which is NaN if the state is no longer finite.
    #[inline(always)]
    pub fn prepare_row(&self, weights: &[f32], state: &mut [f32], gradient: &[f32]) -> f32 {
        let lr = self.coefficients.step_size;
        match self.optimizer {
            Optimizer::RowwiseAdagrad(adagrad) => {
                let lr =
                    dispatch!(Level::baseline(), simd => update_rowwise_lr(simd, adagrad.eps, lr, state, gradient));
                return if state[0].is_finite() { lr } else { f32::NAN };
            }
            Optimizer::Ftrl(ftrl) if lr != 0.0 && warm_start::is_marker(state[weights.len()]) => {
                warm_start::derive_state(&ftrl, lr, weights, state);
            }
            _ => {}
        }
        lr
    }

    /// Applies `gradient` to some columns of a row, and returns whether they are still finite. `state` has each part of
    /// the row's state for those columns, such as `m` and then `v`; it is empty for `RowwiseAdagrad`.
    #[inline(always)]
    pub fn apply_to_columns(&self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) -> bool {
        let Self { mut optimizer, step, coefficients } = *self;
        if let Optimizer::RowwiseAdagrad(_) = optimizer {
            optimizer = Optimizer::Sgd(Sgd { momentum: 0.0 });
        }
        let (dim, state_len, lr, level) = (gradient.len(), state.len(), coefficients.step_size, Level::baseline());
        let update = Update { optimizer, custom: None, dim, state_len, step, lr, coefficients, level };
        let mut row = SingleRow::<false> { weights, state, gradient };
        dispatch!(level, simd => update.apply_to_block(simd, &mut row)).is_none()
    }

    /// Records in a row's `stamp`, which must not be empty, that this update wrote the row.
    #[inline(always)]
    pub fn write_stamp(&self, stamp: &mut [u64]) {
        crate::optim::stamp::write_stamp(stamp, self.step);
    }
}
