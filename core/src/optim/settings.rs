//! The built-in optimizers' hyper-parameters, and their validation.

use core::ops::Range;

use crate::{Result, ensure, error};

/// `m = momentum·m + g`; `w -= lr·m`. With momentum, every row moves in every step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sgd {
    /// From 0, the default, to 0.9999. The state is `m`; at 0 there is no state.
    pub momentum: f32,
}

/// [`Sgd`] with Nesterov momentum, as in PyTorch: `m = momentum·m + g`; `w -= lr·(g + momentum·m)`.
///
/// `momentum` must be greater than 0. Every row moves in every step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NesterovSgd(pub Sgd);

/// `A += g²`; `w -= lr·g / (√A + eps)`, on touched rows. The state is `A`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adagrad {
    /// The term added to the denominator; 1e-10 by default.
    pub eps: f32,
    /// The initial value of `A`; 0 by default.
    pub initial_accumulator: f32,
}

/// [`Adagrad`] with one `A += mean(g²)` for the whole row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RowwiseAdagrad(pub Adagrad);

/// Dense Adam: every row moves in every step, but a step costs only as much as the rows that have a gradient.
///
/// `m = β1·m + (1-β1)·g`; `v = β2·v + (1-β2)·g²`; `w = w·(1 - lr·weight_decay) - a·m / (√v + eps)`,
/// with `a = lr·√(1-β2^t) / (1-β1^t)`. The state is `m`, then `v`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adam {
    /// From 0 to 0.9999; 0.9 by default.
    pub beta1: f32,
    /// At least 0 and less than 1; 0.999 by default.
    pub beta2: f32,
    /// At least 1e-30; 1e-8 by default.
    pub eps: f32,
    /// Decoupled, as in AdamW; 0 by default.
    pub weight_decay: f32,
    /// Uses `β1·m + (1-β1)·g` instead of `m` in the weight update.
    pub nesterov: bool,
    /// Multiplies `eps` by `√(1-β2^t)`, as `torch.optim.Adam` does.
    pub eps_corrected: bool,
}

/// [`Adam`] on touched rows only.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LazyAdam(pub Adam);

/// FTRL-Proximal, on touched rows. The state is the accumulator `A`, then `z`.
///
/// With `p = -lr_power`: `A' = A + g²`; `z += g - (A'^p - A^p)/lr·w`;
/// `w = (sign(z)·l1 - z) / (A'^p/lr + 2·l2)` where `|z| > l1`, else 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ftrl {
    /// The strength of the L1 regularisation; 0 by default.
    pub l1: f32,
    /// The strength of the L2 regularisation; 0 by default.
    pub l2: f32,
    /// Zero or negative; -0.5 by default, which is much faster than any other value.
    pub lr_power: f32,
    /// The initial value of `A`; 0.1 by default.
    pub initial_accumulator: f32,
}

impl Adagrad {
    /// The default settings, for use in constants.
    pub const DEFAULT: Self = Self { eps: 1e-10, initial_accumulator: 0.0 };
}

impl Default for Adagrad {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Adam {
    /// The default settings, for use in constants.
    pub const DEFAULT: Self =
        Self { beta1: 0.9, beta2: 0.999, eps: 1e-8, weight_decay: 0.0, nesterov: false, eps_corrected: false };
}

impl Default for Adam {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Ftrl {
    /// The default settings, for use in constants.
    pub const DEFAULT: Self = Self { l1: 0.0, l2: 0.0, lr_power: -0.5, initial_accumulator: 0.1 };
}

impl Default for Ftrl {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// Any optimizer, with all its settings but the learning rate.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant is the type that it holds")]
pub enum Optimizer {
    Sgd(Sgd),
    NesterovSgd(Sgd),
    Adagrad(Adagrad),
    RowwiseAdagrad(Adagrad),
    Adam(Adam),
    LazyAdam(Adam),
    Ftrl(Ftrl),
    /// The registered [`CustomOptimizer`](crate::optim::CustomOptimizer) that has this code.
    Custom(u32),
}

macro_rules! impl_into_optimizer {
    ($($name:ident $(.$inner:tt)?),+) => {$(
        impl From<$name> for Optimizer {
            fn from(settings: $name) -> Self {
                Self::$name(settings$(.$inner)?)
            }
        }
    )+};
}
impl_into_optimizer!(Sgd, NesterovSgd.0, Adagrad, RowwiseAdagrad.0, Adam, LazyAdam.0, Ftrl);

/// The upper bound of `momentum` and `beta1`: the history's length grows as `1 / (1 - beta1)`.
const MAX_MOMENTUM: f32 = 0.9999;
/// The lower bound of `eps`. Below it, `0 / eps` and the catch-up of idle rows leave the range of `f32`.
const MIN_EPS: f32 = 1e-30;
pub(super) const HAS_FTRL: bool = cfg!(feature = "ftrl");

impl Optimizer {
    /// The name of the variant, as the command line spells it.
    pub const fn name(&self) -> &'static str {
        match self {
            Self::Sgd(_) => "sgd",
            Self::NesterovSgd(_) => "nesterov-sgd",
            Self::Adagrad(_) => "adagrad",
            Self::RowwiseAdagrad(_) => "rowwise-adagrad",
            Self::Adam(_) => "adam",
            Self::LazyAdam(_) => "lazy-adam",
            Self::Ftrl(_) => "ftrl",
            Self::Custom(_) => "custom",
        }
    }

    /// The number of state floats in a row of `dim` weights. It is 0 for `Custom`, whose state length is known only
    /// where the optimizer is registered.
    pub const fn state_len(&self, dim: usize) -> usize {
        match self {
            Self::Sgd(sgd) if sgd.momentum == 0.0 => 0,
            Self::Custom(_) => 0,
            Self::RowwiseAdagrad(_) => 1,
            Self::Sgd(_) | Self::NesterovSgd(_) | Self::Adagrad(_) => dim,
            Self::Adam(_) | Self::LazyAdam(_) | Self::Ftrl(_) => 2 * dim,
        }
    }

    /// The number of 64-bit words in a row's stamp, which records its last write; 0 if idle rows do not move.
    pub const fn stamp_len(&self) -> usize {
        match self {
            Self::Adam(adam) if adam.weight_decay != 0.0 => 2,
            Self::Adam(_) | Self::NesterovSgd(_) => 1,
            Self::Sgd(sgd) if sgd.momentum != 0.0 => 1,
            _ => 0,
        }
    }

    /// Returns an error of kind `Invalid` if a hyper-parameter is out of range.
    pub fn check(&self) -> Result<()> {
        let check_range = |parameter: &str, value: f32, is_valid: bool, range: &str| -> Result<()> {
            ensure!(
                is_valid && value.is_finite(),
                Invalid("an optimizer setting is out of range"),
                "{}: {parameter} must be {range}, got {value}",
                self.name()
            );
            Ok(())
        };
        let check_non_negative = |parameter, value: f32| check_range(parameter, value, value >= 0.0, "0 or more");
        let check_eps = |parameter, value: f32| check_range(parameter, value, value >= MIN_EPS, "at least 1e-30");
        let check_momentum = |parameter, value: f32| {
            check_range(parameter, value, (0.0..=MAX_MOMENTUM).contains(&value), "from 0 to 0.9999")
        };
        match *self {
            Self::NesterovSgd(Sgd { momentum: 0.0 }) => check_range("momentum", 0.0, false, "greater than 0"),
            Self::Sgd(sgd) | Self::NesterovSgd(sgd) => check_momentum("momentum", sgd.momentum),
            Self::Adagrad(Adagrad { eps, initial_accumulator })
            | Self::RowwiseAdagrad(Adagrad { eps, initial_accumulator }) => {
                check_non_negative("eps", eps)?;
                check_non_negative("initial_accumulator", initial_accumulator)?;
                check_eps("eps or initial_accumulator", (eps + initial_accumulator).min(f32::MAX))
            }
            Self::Adam(adam) | Self::LazyAdam(adam) => {
                check_momentum("beta1", adam.beta1)?;
                check_range("beta2", adam.beta2, (0.0..1.0).contains(&adam.beta2), "at least 0 and less than 1")?;
                check_eps("eps", adam.eps)?;
                check_non_negative("weight_decay", adam.weight_decay)
            }
            Self::Ftrl(_) if !HAS_FTRL => Err(error!(Invalid, "Ftrl needs the feature ftrl")),
            Self::Ftrl(Ftrl { l1, l2, lr_power, initial_accumulator }) => {
                check_non_negative("l1", l1)?;
                check_non_negative("l2", l2)?;
                check_non_negative("initial_accumulator", initial_accumulator)?;
                check_range("lr_power", lr_power, lr_power <= 0.0, "0 or less")
            }
            Self::Custom(_) => Ok(()),
        }
    }

    /// Returns an error of kind `Invalid` if `lr` is negative or not finite, or if `lr · weight_decay` is 1 or more.
    pub fn check_lr(&self, lr: f32) -> Result<()> {
        ensure!(
            lr >= 0.0 && lr.is_finite(),
            Invalid("the learning rate is out of range"),
            "the learning rate must be finite and 0 or more, got {lr}"
        );
        if let Self::Adam(Adam { weight_decay, .. }) | Self::LazyAdam(Adam { weight_decay, .. }) = self {
            ensure!(
                lr * weight_decay < 1.0,
                Invalid("the learning rate is too large for weight_decay"),
                "the learning rate times weight_decay must be less than 1, got {lr} and {weight_decay}"
            );
        }
        Ok(())
    }

    /// The range of a row's state that accumulates squared gradients, and its initial value.
    pub(crate) fn locate_accumulator(&self, dim: usize) -> (Range<usize>, f32) {
        match self {
            Self::Adagrad(adagrad) => (0..dim, adagrad.initial_accumulator),
            Self::RowwiseAdagrad(adagrad) => (0..1, adagrad.initial_accumulator),
            Self::Ftrl(ftrl) => (0..dim, ftrl.initial_accumulator),
            Self::Adam(_) | Self::LazyAdam(_) => (dim..2 * dim, 0.0),
            Self::Sgd(_) | Self::NesterovSgd(_) | Self::Custom(_) => (0..0, 0.0),
        }
    }

    /// Sets `state` to the initial state of consecutive rows of `dim` weights, for
    /// [`apply_gradients`](crate::optim::apply_gradients). For `Custom`, call its own `init_state` instead.
    pub fn initialize_state(&self, dim: usize, state: &mut [f32]) {
        let (accumulator, initial_value) = self.locate_accumulator(dim);
        state.fill(0.0);
        for row_state in state.chunks_exact_mut(self.state_len(dim).max(1)) {
            row_state[accumulator.clone()].fill(initial_value);
        }
    }
}
