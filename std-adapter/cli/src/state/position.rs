//! The progress of a run, and its stopping criterion.

use serde::{Deserialize, Serialize};

use crate::metrics::MeanLoss;

/// A run without `--epochs` stops after this many epochs without improvement, or after `MAX_EPOCHS`.
const MAX_EPOCHS_WITHOUT_IMPROVEMENT: usize = 3;
const MAX_EPOCHS: usize = 100;
/// The smallest relative decrease of the validation loss that counts as an improvement.
const MIN_IMPROVEMENT: f64 = 1e-4;
const CURVE_POINTS_PER_EPOCH: u64 = 24;

/// The mean losses of a finished epoch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct EpochLosses {
    /// The loss on this worker's rows, each computed before that row's update.
    pub(crate) training: MeanLoss,
    /// The loss on the validation rows, which is identical on every worker.
    pub(crate) validation: Option<MeanLoss>,
}

/// The state, besides the tables and the settings, that a worker needs to resume between two steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) epochs: Vec<EpochLosses>,
    /// The number of steps committed in the current epoch.
    pub(crate) step: u64,
    /// The training loss of the current epoch so far.
    pub(crate) training: MeanLoss,
    /// The training loss of each interval of steps, for the loss curve.
    pub(crate) curve: Vec<MeanLoss>,
}

impl Position {
    /// The current epoch, from 0.
    pub(crate) fn epoch(&self) -> u32 {
        self.epochs.len() as u32
    }

    /// Records a step with `loss`, in an epoch of `step_count` steps.
    pub(crate) fn end_step(&mut self, loss: MeanLoss, step_count: u64) {
        match self.curve.last_mut() {
            Some(point) if !self.step.is_multiple_of(step_count.div_ceil(CURVE_POINTS_PER_EPOCH)) => *point += loss,
            _ => self.curve.push(loss),
        }
        self.training += loss;
        self.step += 1;
    }

    pub(crate) fn end_epoch(&mut self, validation: Option<MeanLoss>) {
        self.epochs.push(EpochLosses { training: std::mem::take(&mut self.training), validation });
        self.step = 0;
    }

    /// The last epoch, counted from 1, that improved the validation loss.
    pub(crate) fn best_epoch(&self) -> Option<usize> {
        let losses = (1..).zip(&self.epochs).filter_map(|(epoch, losses)| Some((epoch, losses.validation?.mean())));
        losses
            .reduce(|best, next| if next.1 < best.1 * (1.0 - MIN_IMPROVEMENT) { next } else { best })
            .map(|best| best.0)
    }

    /// Discards the epochs after the best one. The current epoch must have no steps.
    pub(crate) fn rewind_to_best_epoch(&mut self) {
        let Some(best_epoch) = self.best_epoch() else { return };
        let points_per_epoch = self.curve.len() / self.epochs.len();
        self.curve.truncate(points_per_epoch * best_epoch);
        self.epochs.truncate(best_epoch);
    }

    /// Formats this position in a run of `epochs` for a message.
    pub(crate) fn describe_progress(&self, epochs: Option<u32>) -> String {
        match (self.is_finished(epochs), self.step) {
            (true, _) => format!("the end of training, after epoch {}", self.epoch()),
            (false, 0) => format!("the start of epoch {}", self.epoch() + 1),
            (false, step) => format!("step {step} of epoch {}", self.epoch() + 1),
        }
    }

    /// Whether a run of `epochs` has finished. `None` means early stopping.
    pub(crate) fn is_finished(&self, epochs: Option<u32>) -> bool {
        let epoch_count = self.epochs.len();
        match epochs {
            Some(epochs) => epoch_count >= epochs as usize,
            None => {
                epoch_count >= MAX_EPOCHS
                    || self.best_epoch().is_some_and(|best| epoch_count >= best + MAX_EPOCHS_WITHOUT_IMPROVEMENT)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stops_three_epochs_after_the_last_improvement_and_round_trips_through_json() {
        let mut position = Position::default();
        for sum in [0.5, 0.4, 0.41, 0.1 + 0.2, 0.299_999, 0.31, 0.32] {
            assert!(!position.is_finished(None));
            position.end_step(MeanLoss { sum: sum / 3.0, rows: 1 }, 1);
            position.end_epoch(Some(MeanLoss { sum, rows: 1 }));
        }
        assert!(position.is_finished(None) && !position.is_finished(Some(8)));
        assert_eq!(position.best_epoch(), Some(4));
        assert_eq!(serde_json::from_str::<Position>(&serde_json::to_string(&position).unwrap()).unwrap(), position);
    }
}
