//! Mean losses and the area under the ROC curve.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::model::Objective;

/// The AUC is exact up to this many distinct scores. Beyond it, scores are quantized, so the closest become ties.
const MAX_DISTINCT_SCORES: usize = 1 << 19;
/// A gain of this many standard errors has a probability of 5% if the model is only as good as the baseline.
const MIN_STANDARD_ERRORS: f64 = 1.645;

/// A loss sum and the number of rows that it covers. Checkpoints store these field names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct MeanLoss {
    pub(crate) sum: f64,
    pub(crate) rows: u64,
}

impl MeanLoss {
    pub(crate) fn from_scores(objective: Objective, scores: &[f32], labels: &[f32]) -> Self {
        let sum = scores.iter().zip(labels).map(|(&score, &label)| objective.compute_loss(score, label)).sum();
        Self { sum, rows: labels.len() as u64 }
    }

    pub(crate) fn mean(self) -> f64 {
        self.sum / self.rows.max(1) as f64
    }
}

impl AddAssign for MeanLoss {
    fn add_assign(&mut self, other: Self) {
        self.sum += other.sum;
        self.rows += other.rows;
    }
}

/// Accumulates the loss and the AUC of scores in bounded memory.
#[derive(Default)]
pub(crate) struct Evaluation {
    pub(crate) loss: MeanLoss,
    /// The summed loss of predicting the mean label for the same rows.
    pub(crate) baseline_loss_sum: f64,
    /// The sum of the squared differences between each row's loss and its baseline loss.
    squared_gain_sum: f64,
    /// Order-preserving integer keys of the scores, each with its counts of negative and positive rows.
    histogram: Vec<(u32, [u64; 2])>,
    /// The number of low bits that quantization has removed from each key.
    dropped_bits: u32,
}

impl Evaluation {
    pub(crate) fn add_batch(&mut self, objective: Objective, scores: &[f32], labels: &[f32]) {
        let mut loss = MeanLoss { sum: 0.0, rows: labels.len() as u64 };
        for (&score, &label) in scores.iter().zip(labels) {
            let (row_loss, baseline_loss) = (objective.compute_loss(score, label), objective.compute_loss(0.0, label));
            loss.sum += row_loss;
            self.baseline_loss_sum += baseline_loss;
            self.squared_gain_sum += (baseline_loss - row_loss) * (baseline_loss - row_loss);
        }
        self.loss += loss;
        if let Objective::Logistic { .. } = objective {
            let to_counts = |label| if label == 1.0 { [0, 1] } else { [1, 0] };
            let to_key = |score| to_ordered_bits(score) >> self.dropped_bits;
            self.histogram.extend(scores.iter().zip(labels).map(|(&score, &label)| (to_key(score), to_counts(label))));
        }
        if self.histogram.len() >= 2 * MAX_DISTINCT_SCORES {
            self.merge_ties();
            while self.histogram.len() > MAX_DISTINCT_SCORES {
                self.dropped_bits += 1;
                self.histogram.iter_mut().for_each(|(key, _)| *key >>= 1);
                self.merge_ties();
            }
        }
    }

    /// Returns whether the loss is lower than that of predicting the mean label, by more than sampling error.
    pub(crate) fn beats_baseline(&self) -> bool {
        let gain_sum = self.baseline_loss_sum - self.loss.sum;
        let variance = (self.squared_gain_sum - gain_sum * gain_sum / self.loss.rows as f64).max(0.0);
        gain_sum > MIN_STANDARD_ERRORS * variance.sqrt()
    }

    /// Returns the probability that a positive row scores higher than a negative one, counting a tie as half.
    /// Returns `None` unless both classes occur.
    pub(crate) fn compute_auc(mut self) -> Option<f64> {
        self.merge_ties();
        let (mut total_negatives, mut total_positives, mut concordant_pairs) = (0.0, 0.0, 0.0);
        for [negative_count, positive_count] in
            self.histogram.iter().map(|(_, counts)| counts.map(|count| count as f64))
        {
            concordant_pairs += positive_count * (total_negatives + negative_count / 2.0);
            total_negatives += negative_count;
            total_positives += positive_count;
        }
        (total_negatives * total_positives > 0.0).then(|| concordant_pairs / (total_negatives * total_positives))
    }

    fn merge_ties(&mut self) {
        self.histogram.sort_unstable_by_key(|&(key, _)| key);
        self.histogram.dedup_by(|(key, counts), (previous_key, previous_counts)| {
            let is_tie = key == previous_key;
            if is_tie {
                *previous_counts = [previous_counts[0] + counts[0], previous_counts[1] + counts[1]];
            }
            is_tie
        });
    }
}

/// Maps `score` to an integer with the same ordering.
fn to_ordered_bits(score: f32) -> u32 {
    // Adding zero converts -0 to +0.
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { !bits } else { bits | 1 << 31 }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOGISTIC: Objective = Objective::Logistic { base_log_odds: 0.0 };

    fn compute_auc(scores: &[f32], labels: &[f32]) -> Option<f64> {
        let mut evaluation = Evaluation::default();
        evaluation.add_batch(LOGISTIC, scores, labels);
        evaluation.compute_auc()
    }

    #[test]
    fn auc_counts_pairs_and_halves_ties() {
        assert_eq!(compute_auc(&[-2.0, -1.0, -0.0, 0.0, 3.0, 4.0], &[0.0, 1.0, 0.0, 1.0, 0.0, 1.0]), Some(5.5 / 9.0));
        assert_eq!(compute_auc(&[1.0, 2.0], &[1.0, 1.0]), None);
    }

    #[test]
    fn memory_is_bounded_for_many_distinct_scores() {
        let mut evaluation = Evaluation::default();
        // Negatives are uniform in 0..2 and positives in 1..3, so the AUC is 7/8.
        for row in 0..600_000 {
            let score = row as f32 / 300_000.0;
            evaluation.add_batch(LOGISTIC, &[score, score + 1.000_001], &[0.0, 1.0]);
        }
        assert!(evaluation.dropped_bits > 0 && evaluation.histogram.len() < 2 * MAX_DISTINCT_SCORES);
        assert!((evaluation.compute_auc().unwrap() - 0.875).abs() < 1e-5);
    }
}
