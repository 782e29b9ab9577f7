//! Converts a score to a prediction, a loss and a gradient.

use serde::{Deserialize, Serialize};

use crate::data::{LabelDistribution, SchemaVersion, Task};

/// The link function and the loss of a model. A score of 0 predicts the mean label, and rating scores are in standard
/// deviations, so the default hyperparameters are independent of the class balance and the rating scale.
///
/// Checkpoints store these field names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Objective {
    Logistic {
        base_log_odds: f32,
    },
    Squared {
        mean: f32,
        /// The standard deviation of the ratings.
        spread: f32,
        /// The lowest and the highest rating, which bound the predictions. A version-1 schema has none.
        #[serde(default)]
        range: Option<[f32; 2]>,
    },
    /// Implicit feedback. A prediction is the score, and a training score is the log-probability of the row's item.
    Ranking,
}

impl Objective {
    /// Returns the objective of `task` for `labels`, in a run with a schema of `version`.
    pub(crate) fn new(task: Task, labels: LabelDistribution, version: SchemaVersion) -> Self {
        let LabelDistribution { mean, std, range } = labels;
        match task {
            Task::Classification => {
                Self::Logistic { base_log_odds: libm::log(mean / (1.0 - mean)).clamp(-16.0, 16.0) as f32 }
            }
            Task::Rating => Self::Squared {
                mean: mean as f32,
                spread: Some(std as f32).filter(|value| value.is_normal()).unwrap_or(1.0),
                range: (version != SchemaVersion::V1).then_some(range),
            },
            Task::Ranking => Self::Ranking,
        }
    }

    /// Converts `score` to the probability of the positive class, or to a rating within the range of the labels.
    #[inline]
    pub(crate) fn compute_prediction(self, score: f32) -> f32 {
        match self {
            Self::Squared { range: Some([low, high]), .. } => self.apply_link(score).max(low).min(high),
            _ => self.apply_link(score),
        }
    }

    /// Returns the score whose loss is that of the prediction for `score`.
    pub(crate) fn clamp_score(self, score: f32) -> f32 {
        match self {
            Self::Squared { mean, spread, range: Some([low, high]) } if score.is_finite() => {
                score.max((low - mean) / spread).min((high - mean) / spread)
            }
            _ => score,
        }
    }

    #[inline]
    fn apply_link(self, score: f32) -> f32 {
        match self {
            Self::Logistic { base_log_odds } => 1.0 / (1.0 + libm::expf(-(base_log_odds + score))),
            Self::Squared { mean, spread, .. } => mean + spread * score,
            Self::Ranking => score,
        }
    }

    /// Returns the derivative of one row's training loss with respect to its `score`.
    #[inline]
    pub(crate) fn compute_gradient(self, score: f32, label: f32) -> f32 {
        match self {
            Self::Logistic { .. } => self.apply_link(score) - label,
            Self::Squared { spread, .. } => (self.apply_link(score) - label) / spread,
            Self::Ranking => -1.0,
        }
    }

    /// Returns the log loss or the squared error of one row.
    #[inline]
    pub(crate) fn compute_loss(self, score: f32, label: f32) -> f64 {
        match self {
            Self::Logistic { base_log_odds } => {
                let negative_margin = (base_log_odds + score) * (1.0 - 2.0 * label);
                f64::from(negative_margin.max(0.0) + libm::log1pf(libm::expf(-negative_margin.abs())))
            }
            Self::Squared { .. } => f64::from(self.apply_link(score) - label).powi(2),
            Self::Ranking => f64::from(-score),
        }
    }

    /// Converts `mean_loss` to the metric in the report: the log loss or the RMSE.
    pub(crate) fn to_reported_loss(self, mean_loss: f64) -> f64 {
        match self {
            Self::Logistic { .. } | Self::Ranking => mean_loss,
            Self::Squared { .. } => mean_loss.sqrt(),
        }
    }

    /// Returns the name of the metric that [`Self::to_reported_loss`] computes.
    pub(crate) fn loss_name(self) -> &'static str {
        match self {
            Self::Logistic { .. } => "log loss",
            Self::Squared { .. } => "RMSE",
            Self::Ranking => "softmax loss",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_loss_matches_its_gradient_and_is_finite() {
        let labels = LabelDistribution { mean: 0.25, std: 0.0, range: [0.0, 1.0] };
        let objective = Objective::new(Task::Classification, labels, SchemaVersion::V2);
        assert!((objective.compute_prediction(0.0) - 0.25).abs() < 1e-6);
        assert!((objective.compute_loss(0.0, 1.0) - 4f64.ln()).abs() < 1e-6);
        for label in [0.0, 1.0] {
            let numeric_gradient = (objective.compute_loss(0.51, label) - objective.compute_loss(0.49, label)) / 0.02;
            assert!((numeric_gradient - f64::from(objective.compute_gradient(0.5, label))).abs() < 1e-4);
        }
        assert!((objective.compute_loss(1000.0, 0.0) - 998.9).abs() < 0.1);
    }
}
