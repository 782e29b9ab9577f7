//! The values of `--optimizer`, with hyperparameters for gradients that are summed over the rows of a step.

use clap::ValueEnum;
use embersync::{Adagrad, Adam, Ftrl, LazyAdam, Optimizer, RowwiseAdagrad, Sgd};
use serde::{Deserialize, Serialize};

/// Rows with more ids than this get a lower default learning rate, because each step changes their scores more.
const BASE_IDS_PER_ROW: usize = 40;

/// The name of a built-in optimizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum OptimizerName {
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    Adam,
    LazyAdam,
    Ftrl,
}

impl OptimizerName {
    /// Creates the optimizer. `damping` is the gradient magnitude below which an adaptive optimizer shrinks its update.
    /// Without it, the first update of every id would have the full step size, and an id that occurs once would
    /// overfit.
    pub(crate) fn build_optimizer(self, damping: f32) -> Optimizer {
        let adam = Adam { eps: damping * 0.03, ..Adam::default() };
        let adagrad = Adagrad { eps: damping, ..Adagrad::default() };
        match self {
            Self::Sgd => Sgd::default().into(),
            Self::Adagrad => adagrad.into(),
            Self::RowwiseAdagrad => RowwiseAdagrad(adagrad).into(),
            Self::Adam => adam.into(),
            Self::LazyAdam => LazyAdam(adam).into(),
            Self::Ftrl => Ftrl { initial_accumulator: damping * damping, ..Ftrl::default() }.into(),
        }
    }

    /// Returns the default learning rate for steps that sum `batch_size` rows of about `ids_per_row` ids.
    pub(crate) fn default_lr(self, batch_size: usize, ids_per_row: usize) -> f32 {
        let base_lr = match self {
            // Ids that occur in most rows bound the stable learning rate. Rows of two ids have few such ids.
            Self::Sgd if ids_per_row <= 2 => 1.0 / batch_size.max(60) as f32,
            Self::Sgd => 0.3 / batch_size.max(60) as f32,
            Self::Adagrad | Self::RowwiseAdagrad | Self::Ftrl => 0.1,
            Self::Adam | Self::LazyAdam => 0.003,
        };
        base_lr * (BASE_IDS_PER_ROW as f32 / ids_per_row.max(BASE_IDS_PER_ROW) as f32).sqrt()
    }
}
