//! The settings of a training run.

use serde::{Deserialize, Serialize};

use crate::data::Schema;
use crate::model::{ModelSettings, Weights};

/// The settings that, with the input rows, determine the trained weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) schema: Schema,
    pub(crate) model: ModelSettings,
    /// The number of epochs, or `None` for early stopping.
    pub(crate) epochs: Option<u32>,
    /// Whether `--epochs` continues a run that began with early stopping, and so keeps its validation rows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) inherits_validation: bool,
    /// Whether the weights have the L2 penalty of small files.
    #[serde(default)]
    pub(crate) has_weight_penalty: bool,
    /// The number of rows per step, over all workers.
    pub(crate) batch: usize,
    pub(crate) workers: usize,
    pub(crate) holdout: f64,
    pub(crate) seed: u64,
}

impl Settings {
    /// The weights that are the run's result.
    pub(crate) fn result_weights(&self) -> Weights {
        if self.epochs.is_none() || self.inherits_validation { Weights::Best } else { Weights::Latest }
    }
}
