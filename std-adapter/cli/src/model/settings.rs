//! The settings that determine the tables and the arithmetic of a model. Checkpoints store them under these names.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::lifecycle::LifecycleOptions;
use super::objective::Objective;
use super::optimizer::OptimizerName;
use crate::data::Task;

/// The values of `--model`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ModelName {
    /// Logistic regression
    Lr,
    /// Factorization machine: logistic regression, plus the dot product of the factors of each pair of ids
    Fm,
    /// Matrix factorization with biases, for ratings or implicit feedback
    Mf,
    /// Wide&Deep: logistic regression, plus dense layers over the embeddings of a row's fields
    WideDeep,
    /// DeepFM: Wide&Deep, plus the dot product of the embeddings of each pair of fields
    Deepfm,
}

impl ModelName {
    pub(crate) fn task(self) -> Task {
        if self == Self::Mf { Task::Rating } else { Task::Classification }
    }

    pub(crate) fn is_deep(self) -> bool {
        matches!(self, Self::WideDeep | Self::Deepfm)
    }

    pub(crate) fn default_optimizer(self) -> OptimizerName {
        if self.is_deep() { OptimizerName::Adam } else { OptimizerName::Adagrad }
    }

    /// Returns the default number of factors per id, or `None` if the model has no factors.
    pub(crate) fn default_dim(self) -> Option<usize> {
        match self {
            Self::Lr => None,
            Self::Fm | Self::WideDeep | Self::Deepfm => Some(8),
            Self::Mf => Some(32),
        }
    }
}

/// Selects one of the two table sets of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Weights {
    /// The tables that training updates.
    Latest,
    /// A copy from the epoch with the lowest validation loss. These tables have no optimizer.
    Best,
}

/// The hyperparameters of a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ModelSettings {
    pub(crate) name: ModelName,
    pub(crate) dim: Option<usize>,
    pub(crate) optimizer: OptimizerName,
    pub(crate) lr: f32,
    pub(crate) seed: u64,
    pub(crate) objective: Objective,
    pub(crate) deep: Option<DeepSettings>,
    #[serde(default, skip_serializing_if = "LifecycleOptions::is_default")]
    pub(crate) lifecycle: LifecycleOptions,
}

/// The additional hyperparameters of a deep model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeepSettings {
    /// The number of embeddings that are concatenated into the input of the first layer.
    pub(super) fields: usize,
    /// The width of each hidden layer.
    pub(super) hidden: Vec<usize>,
    pub(super) batch_norm: bool,
    pub(super) wide_lr: f32,
}

impl DeepSettings {
    /// Returns the total width of the hidden layers.
    pub(crate) fn hidden_unit_count(&self) -> usize {
        self.hidden.iter().sum()
    }
}
