//! A table's settings as JSON. These types define the file format, so they are separate from the API's types.

use embersync_core::optim::OptimizerSignature;
use serde::{Deserialize, Serialize};

use crate::{Adagrad, Adam, Ftrl, Init, Keys, Lifecycle, Optimizer, Sgd, Split, TableSpec};

#[derive(Serialize, Deserialize)]
pub(crate) struct Settings {
    dim: usize,
    #[serde(with = "StoredKeys")]
    keys: Keys,
    init: StoredInit,
    /// Stored as a string, because many JSON parsers round large integers.
    #[serde(with = "decimal")]
    seed: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    optimizer: Option<StoredOptimizer>,
    #[serde(default, skip_serializing_if = "is_disabled", with = "StoredLifecycle")]
    lifecycle: Lifecycle,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Lifecycle")]
struct StoredLifecycle {
    min_count: u32,
    ttl_steps: Option<u64>,
    max_rows: Option<u64>,
}

fn is_disabled(lifecycle: &Lifecycle) -> bool {
    !lifecycle.is_enabled()
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Keys", tag = "kind", rename_all = "kebab-case")]
enum StoredKeys {
    Ranged {
        rows: u64,
        #[serde(with = "StoredSplit")]
        split: Split,
    },
    Hashed,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Split", rename_all = "kebab-case")]
enum StoredSplit {
    Interleaved,
    Contiguous,
}

// In an internally tagged enum, serde parses a float as `f64` and rounds twice, so these two are externally tagged.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredInit {
    Constant { value: f32 },
    Uniform { low: f32, high: f32 },
    Normal { mean: f32, std: f32 },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredOptimizer {
    Sgd { momentum: f32 },
    NesterovSgd { momentum: f32 },
    Adagrad(#[serde(with = "StoredAdagrad")] Adagrad),
    RowwiseAdagrad(#[serde(with = "StoredAdagrad")] Adagrad),
    Adam(#[serde(with = "StoredAdam")] Adam),
    LazyAdam(#[serde(with = "StoredAdam")] Adam),
    Ftrl { l1: f32, l2: f32, lr_power: f32, initial_accumulator: f32 },
    Custom { code: u32 },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Adagrad")]
struct StoredAdagrad {
    eps: f32,
    initial_accumulator: f32,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Adam")]
struct StoredAdam {
    beta1: f32,
    beta2: f32,
    eps: f32,
    weight_decay: f32,
    nesterov: bool,
    eps_corrected: bool,
}

/// The name and parameters of a custom optimizer.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredSignature {
    text: String,
    #[serde(with = "decimal")]
    hash: u64,
}

impl From<OptimizerSignature> for StoredSignature {
    fn from(signature: OptimizerSignature) -> Self {
        Self { text: signature.text().into(), hash: signature.hash() }
    }
}

impl StoredSignature {
    pub(super) fn into_signature(self) -> Option<OptimizerSignature> {
        OptimizerSignature::from_parts(self.hash, &self.text)
    }
}

pub(super) mod decimal {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(number: &u64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(number)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}

impl Settings {
    pub(crate) fn new(&TableSpec { dim, keys, init, seed, optimizer, lr: _, lifecycle }: &TableSpec) -> Self {
        let init = match init {
            Init::Constant(value) => StoredInit::Constant { value },
            Init::Uniform { low, high } => StoredInit::Uniform { low, high },
            Init::Normal { mean, std } => StoredInit::Normal { mean, std },
        };
        let optimizer = optimizer.map(|optimizer| match optimizer {
            Optimizer::Sgd(Sgd { momentum }) => StoredOptimizer::Sgd { momentum },
            Optimizer::NesterovSgd(Sgd { momentum }) => StoredOptimizer::NesterovSgd { momentum },
            Optimizer::Adagrad(adagrad) => StoredOptimizer::Adagrad(adagrad),
            Optimizer::RowwiseAdagrad(adagrad) => StoredOptimizer::RowwiseAdagrad(adagrad),
            Optimizer::Adam(adam) => StoredOptimizer::Adam(adam),
            Optimizer::LazyAdam(adam) => StoredOptimizer::LazyAdam(adam),
            Optimizer::Ftrl(Ftrl { l1, l2, lr_power, initial_accumulator }) => {
                StoredOptimizer::Ftrl { l1, l2, lr_power, initial_accumulator }
            }
            Optimizer::Custom(code) => StoredOptimizer::Custom { code },
        });
        Self { dim, keys, init, seed, optimizer, lifecycle }
    }

    pub(crate) fn into_spec(self, lr: f32) -> TableSpec {
        let init = match self.init {
            StoredInit::Constant { value } => Init::Constant(value),
            StoredInit::Uniform { low, high } => Init::Uniform { low, high },
            StoredInit::Normal { mean, std } => Init::Normal { mean, std },
        };
        let optimizer = self.optimizer.map(|optimizer| match optimizer {
            StoredOptimizer::Sgd { momentum } => Sgd { momentum }.into(),
            StoredOptimizer::NesterovSgd { momentum } => Optimizer::NesterovSgd(Sgd { momentum }),
            StoredOptimizer::Adagrad(adagrad) => Optimizer::Adagrad(adagrad),
            StoredOptimizer::RowwiseAdagrad(adagrad) => Optimizer::RowwiseAdagrad(adagrad),
            StoredOptimizer::Adam(adam) => Optimizer::Adam(adam),
            StoredOptimizer::LazyAdam(adam) => Optimizer::LazyAdam(adam),
            StoredOptimizer::Ftrl { l1, l2, lr_power, initial_accumulator } => {
                Ftrl { l1, l2, lr_power, initial_accumulator }.into()
            }
            StoredOptimizer::Custom { code } => Optimizer::Custom(code),
        });
        TableSpec { dim: self.dim, keys: self.keys, init, seed: self.seed, optimizer, lr, lifecycle: self.lifecycle }
    }
}
