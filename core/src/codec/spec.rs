//! The 48-byte encoding of a table's settings. Saved streams contain it too, so the layout must not change. The
//! settings of a lifecycle take 24 more bytes.

use bytemuck::{Pod, Zeroable};

use super::frame::{FrameReader, build_malformed_error};
use crate::Result;
use crate::optim::{Adagrad, Adam, Ftrl, Optimizer, OptimizerSignature, Sgd};
use crate::table::{Init, Keys, Lifecycle, Split, TableSpec};

const CUSTOM_OPTIMIZER: u8 = 7;
/// The key space of a hashed table whose settings are followed by a [`PackedLifecycle`].
const HASHED_WITH_LIFECYCLE: u8 = 3;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PackedSpec {
    dim: u32,
    keys: u8,
    init: u8,
    optimizer: u8,
    flags: u8,
    rows: u64,
    seed: u64,
    init_settings: [f32; 2],
    settings: [f32; 4],
}

impl PackedSpec {
    pub(crate) fn pack(spec: &TableSpec) -> Self {
        let (keys, rows) = match spec.keys {
            Keys::Hashed if spec.lifecycle.is_enabled() => (HASHED_WITH_LIFECYCLE, 0),
            Keys::Hashed => (0, 0),
            Keys::Ranged { rows, split: Split::Interleaved } => (1, rows),
            Keys::Ranged { rows, split: Split::Contiguous } => (2, rows),
        };
        let (init, init_settings) = match spec.init {
            Init::Constant(value) => (0, [value, 0.0]),
            Init::Uniform { low, high } => (1, [low, high]),
            Init::Normal { mean, std } => (2, [mean, std]),
        };
        let pack_adagrad = |code, config: Adagrad| (code, 0, [config.eps, config.initial_accumulator, 0.0, 0.0]);
        let pack_adam = |code, config: Adam| {
            (
                code,
                u8::from(config.nesterov) | u8::from(config.eps_corrected) << 1,
                [config.beta1, config.beta2, config.eps, config.weight_decay],
            )
        };
        let (optimizer, flags, settings) = match spec.optimizer {
            None => (0, 0, [0.0; 4]),
            Some(Optimizer::Sgd(sgd)) => (1, 0, [sgd.momentum, 0.0, 0.0, 0.0]),
            Some(Optimizer::NesterovSgd(sgd)) => (8, 0, [sgd.momentum, 0.0, 0.0, 0.0]),
            Some(Optimizer::Adagrad(settings)) => pack_adagrad(2, settings),
            Some(Optimizer::RowwiseAdagrad(settings)) => pack_adagrad(3, settings),
            Some(Optimizer::Adam(settings)) => pack_adam(4, settings),
            Some(Optimizer::LazyAdam(settings)) => pack_adam(5, settings),
            Some(Optimizer::Ftrl(ftrl)) => (6, 0, [ftrl.l1, ftrl.l2, ftrl.lr_power, ftrl.initial_accumulator]),
            Some(Optimizer::Custom(code)) => (CUSTOM_OPTIMIZER, 0, bytemuck::cast([code, 0, 0, 0])),
        };
        Self { dim: spec.dim as u32, keys, init, optimizer, flags, rows, seed: spec.seed, init_settings, settings }
    }

    /// Stores the hash of a custom optimizer's `signature` in the last two settings, which it does not use.
    pub(crate) fn with_signature(mut self, signature: Option<&OptimizerSignature>) -> Self {
        if let Some(signature) = signature {
            [self.settings[2], self.settings[3]] = bytemuck::cast(signature.hash());
        }
        self
    }

    /// The signature with the stored hash and `text`, or `None` if no hash is stored.
    pub(crate) fn unpack_signature(self, text: &str) -> Option<OptimizerSignature> {
        let hash = bytemuck::cast([self.settings[2], self.settings[3]]);
        OptimizerSignature::from_parts(hash, text).filter(|_| self.optimizer == CUSTOM_OPTIMIZER)
    }

    pub(crate) fn has_lifecycle(self) -> bool {
        self.keys == HASHED_WITH_LIFECYCLE
    }

    /// The settings, with those of a lifecycle from `reader` if there are any.
    pub(super) fn unpack_with_lifecycle(self, reader: &mut FrameReader<'_>) -> Result<TableSpec> {
        let mut spec = self.unpack()?;
        if self.has_lifecycle() {
            spec.lifecycle = reader.read_value::<PackedLifecycle>()?.unpack();
        }
        Ok(spec)
    }

    /// The settings, without a lifecycle.
    pub(crate) fn unpack(self) -> Result<TableSpec> {
        let keys = match self.keys {
            0 | HASHED_WITH_LIFECYCLE => Keys::Hashed,
            1 => Keys::Ranged { rows: self.rows, split: Split::Interleaved },
            2 => Keys::Ranged { rows: self.rows, split: Split::Contiguous },
            _ => return Err(build_malformed_error()),
        };
        let init = match (self.init, self.init_settings) {
            (0, [value, _]) => Init::Constant(value),
            (1, [low, high]) => Init::Uniform { low, high },
            (2, [mean, std]) => Init::Normal { mean, std },
            _ => return Err(build_malformed_error()),
        };
        let [a, b, c, d] = self.settings;
        let adagrad = Adagrad { eps: a, initial_accumulator: b };
        let (nesterov, eps_corrected) = (self.flags & 1 != 0, self.flags & 2 != 0);
        let adam = Adam { beta1: a, beta2: b, eps: c, weight_decay: d, nesterov, eps_corrected };
        let optimizer = match self.optimizer {
            0 => None,
            1 => Some(Optimizer::Sgd(Sgd { momentum: a })),
            2 => Some(Optimizer::Adagrad(adagrad)),
            3 => Some(Optimizer::RowwiseAdagrad(adagrad)),
            4 => Some(Optimizer::Adam(adam)),
            5 => Some(Optimizer::LazyAdam(adam)),
            6 => Some(Optimizer::Ftrl(Ftrl { l1: a, l2: b, lr_power: c, initial_accumulator: d })),
            CUSTOM_OPTIMIZER => Some(Optimizer::Custom(a.to_bits())),
            8 => Some(Optimizer::NesterovSgd(Sgd { momentum: a })),
            _ => return Err(build_malformed_error()),
        };
        Ok(TableSpec {
            dim: self.dim as usize,
            keys,
            init,
            seed: self.seed,
            optimizer,
            lr: 0.0,
            lifecycle: Lifecycle::NONE,
        })
    }
}

/// `min_count`, `ttl_steps` and `max_rows`, where 0 is no limit.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PackedLifecycle([u64; 3]);

impl PackedLifecycle {
    pub(crate) fn pack(&Lifecycle { min_count, ttl_steps, max_rows }: &Lifecycle) -> Self {
        Self([min_count.into(), ttl_steps.unwrap_or(0), max_rows.unwrap_or(0)])
    }

    pub(crate) fn unpack(self) -> Lifecycle {
        let Self([min_count, ttl_steps, max_rows]) = self;
        let [ttl_steps, max_rows] = [ttl_steps, max_rows].map(|limit| (limit > 0).then_some(limit));
        Lifecycle { min_count: min_count.try_into().unwrap_or(u32::MAX), ttl_steps, max_rows }
    }
}

/// A table's settings in a frame.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct FrameSpec(PackedSpec, PackedLifecycle);

impl FrameSpec {
    pub(super) fn pack(spec: &TableSpec, signature: Option<&OptimizerSignature>) -> Self {
        Self(PackedSpec::pack(spec).with_signature(signature), PackedLifecycle::pack(&spec.lifecycle))
    }

    /// The encoding, which omits the lifecycle of a table that has none.
    pub(super) fn as_bytes(&self) -> &[u8] {
        if self.0.has_lifecycle() { bytemuck::bytes_of(self) } else { bytemuck::bytes_of(&self.0) }
    }
}
