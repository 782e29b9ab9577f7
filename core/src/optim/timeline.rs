//! A table's step count and recent learning rates.

use super::settings::Optimizer;
use crate::{Result, ensure};

/// A table's step count and cumulative weight decay. With the recent learning rates and the records, it is the
/// table's complete state.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timeline {
    /// The number of steps applied.
    pub step: u64,
    /// The natural logarithm of the product of all steps' weight decay factors.
    pub log_keep: f64,
    /// The number of recent learning rates that idle rows need to catch up; at most [`Optimizer::horizon`].
    pub rates: u32,
}

/// A timeline and a contiguous range of its recent learning rates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates<'a> {
    /// The timeline.
    pub timeline: Timeline,
    /// The index of `rates[0]` among the timeline's learning rates.
    pub skip: u32,
    /// The learning rates, oldest first.
    pub rates: &'a [f32],
}

impl Rates<'_> {
    /// Fails if the timeline or a learning rate is impossible for a table with `optimizer`.
    pub(crate) fn check(&self, optimizer: Option<Optimizer>) -> Result<()> {
        let Timeline { step, log_keep, rates } = self.timeline;
        let (max_step, horizon) = optimizer.map_or((0, 0), |optimizer| (1 << 62, optimizer.horizon()));
        let is_valid = step <= max_step
            && (f64::MIN..=0.0).contains(&log_keep)
            && u64::from(rates) <= step.min(horizon)
            && u64::from(self.skip) + self.rates.len() as u64 <= rates.into();
        ensure!(
            is_valid,
            Corrupt("invalid timeline"),
            "step {step} with {rates} learning rates is invalid for the optimizer"
        );
        optimizer.map_or(Ok(()), |optimizer| self.rates.iter().try_for_each(|&lr| optimizer.check_lr(lr)))
    }
}
