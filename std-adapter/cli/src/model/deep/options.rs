//! The options that apply only to deep models.

use clap::{Args, value_parser};
use embersync::{Result, ensure};

use super::pooling::MAX_POOLED_FIELDS;
use crate::data::Dataset;
use crate::model::optimizer::OptimizerName;
use crate::model::settings::{DeepSettings, ModelName, ModelSettings};

const HEADING: &str = "Deep models (wide-deep, deepfm)";
const DEFAULT_HIDDEN_WIDTHS: [u16; 2] = [64, 32];
const MAX_LAYERS: usize = 32;
/// The number of embedding values per step below which the latency of waking a second thread cancels its speedup.
const MIN_PARALLEL_VALUES: usize = 1 << 16;

/// The deep-model options of `train`.
#[derive(Args, Clone, Debug)]
pub(crate) struct DeepOptions {
    /// The widths of the hidden layers [default: 64,32]
    #[arg(
        long,
        value_name = "N,N",
        help_heading = HEADING,
        value_delimiter = ',',
        value_parser = value_parser!(u16).range(1..=4096)
    )]
    hidden: Option<Vec<u16>>,
    /// Apply batch normalization to each hidden layer, with statistics over all workers
    #[arg(long, help_heading = HEADING)]
    batch_norm: bool,
    /// Threads that run each worker's layers; the result does not depend on it [default: 2 for large steps with
    /// two cores per worker, otherwise 1]
    #[arg(long, value_name = "N", help_heading = HEADING, value_parser = value_parser!(u16).range(1..=64))]
    devices: Option<u16>,
}

impl DeepOptions {
    /// Returns the number of devices per worker, for steps of `batch_size` rows over `worker_count` workers.
    pub(crate) fn choose_device_count(&self, model: &ModelSettings, batch_size: usize, worker_count: usize) -> usize {
        let values_per_row = model.deep.as_ref().zip(model.dim).map_or(0, |(deep, dim)| deep.fields * dim);
        let is_large_step = values_per_row * (batch_size / worker_count) >= MIN_PARALLEL_VALUES;
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        self.devices.map_or(if is_large_step && core_count >= 2 * worker_count { 2 } else { 1 }, usize::from)
    }

    /// Checks the constraints that do not depend on the data: that `model` is deep, and the number of layers.
    pub(crate) fn validate_for_model(&self, model: ModelName) -> Result<()> {
        let flags = [
            ("--hidden", self.hidden.is_some()),
            ("--batch-norm", self.batch_norm),
            ("--devices", self.devices.is_some()),
        ];
        for (flag, is_set) in flags {
            ensure!(model.is_deep() || !is_set, Invalid, "{flag} requires --model wide-deep or deepfm");
        }
        let layer_count = self.hidden.as_ref().map_or(0, Vec::len);
        ensure!(
            layer_count <= MAX_LAYERS,
            Invalid,
            "--hidden lists {layer_count} layers, and the limit is {MAX_LAYERS}"
        );
        Ok(())
    }

    /// Returns the settings for training on `data` with steps of `batch_size` rows.
    pub(crate) fn build_settings(&self, data: &Dataset, batch_size: usize) -> Result<DeepSettings> {
        ensure!(
            !self.batch_norm || batch_size > 1,
            Invalid,
            "--batch-norm requires a --batch of at least 2, got {batch_size}"
        );
        let field_count = data.schema().fields.len();
        Ok(DeepSettings {
            fields: if field_count > 0 { field_count } else { data.ids_per_row().clamp(1, MAX_POOLED_FIELDS) },
            hidden: self
                .hidden
                .as_deref()
                .unwrap_or(&DEFAULT_HIDDEN_WIDTHS)
                .iter()
                .map(|&width| width.into())
                .collect(),
            batch_norm: self.batch_norm,
            wide_lr: OptimizerName::Ftrl.default_lr(batch_size, data.ids_per_row()),
        })
    }
}
