//! The built-in optimizers, in a layout that the host and the device share.

use embersync_core::optim::{Adagrad, Adam, Ftrl, Optimizer, Sgd};

// Each rule has its own update kernel, which then needs no registers for the others.
pub(crate) const SGD: u8 = 0;
pub(crate) const MOMENTUM: u8 = 1;
pub(crate) const ADAGRAD: u8 = 2;
pub(crate) const ROWWISE_ADAGRAD: u8 = 3;
pub(crate) const ADAM: u8 = 4;
pub(crate) const LAZY_ADAM: u8 = 5;
pub(crate) const FTRL: u8 = 6;

/// An [`Optimizer`] other than `Custom`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PackedOptimizer {
    values: [f32; 4],
    is_nesterov: bool,
    is_eps_corrected: bool,
    pub(crate) rule: u8,
}

impl PackedOptimizer {
    /// Returns `None` if no kernel implements `optimizer`.
    #[cfg(not(target_arch = "nvptx64"))]
    pub(crate) fn new(optimizer: Optimizer) -> Option<Self> {
        let pack = |rule, values| Self { values, is_nesterov: false, is_eps_corrected: false, rule };
        let pack_adam = |rule, Adam { beta1, beta2, eps, weight_decay, nesterov, eps_corrected }| Self {
            values: [beta1, beta2, eps, weight_decay],
            is_nesterov: nesterov,
            is_eps_corrected: eps_corrected,
            rule,
        };
        let pack_adagrad =
            |rule, Adagrad { eps, initial_accumulator }| pack(rule, [eps, initial_accumulator, 0.0, 0.0]);
        Some(match optimizer {
            Optimizer::Sgd(Sgd { momentum: 0.0 }) => pack(SGD, [0.0; 4]),
            Optimizer::Sgd(Sgd { momentum }) => pack(MOMENTUM, [momentum; 4]),
            Optimizer::NesterovSgd(Sgd { momentum }) => Self { is_nesterov: true, ..pack(MOMENTUM, [momentum; 4]) },
            Optimizer::Adagrad(adagrad) => pack_adagrad(ADAGRAD, adagrad),
            Optimizer::RowwiseAdagrad(adagrad) => pack_adagrad(ROWWISE_ADAGRAD, adagrad),
            Optimizer::Adam(adam) => pack_adam(ADAM, adam),
            Optimizer::LazyAdam(adam) => pack_adam(LAZY_ADAM, adam),
            Optimizer::Ftrl(Ftrl { l1, l2, lr_power, initial_accumulator }) => {
                pack(FTRL, [l1, l2, lr_power, initial_accumulator])
            }
            Optimizer::Custom(_) => return None,
        })
    }

    /// The optimizer, whose rule must be `RULE`.
    #[inline(always)]
    pub(super) fn unpack<const RULE: u8>(&self) -> Optimizer {
        let [first, second, third, fourth] = self.values;
        let (nesterov, eps_corrected) = (self.is_nesterov, self.is_eps_corrected);
        let adagrad = Adagrad { eps: first, initial_accumulator: second };
        let adam = Adam { beta1: first, beta2: second, eps: third, weight_decay: fourth, nesterov, eps_corrected };
        match RULE {
            SGD => Optimizer::Sgd(Sgd { momentum: 0.0 }),
            MOMENTUM if nesterov => Optimizer::NesterovSgd(Sgd { momentum: first }),
            MOMENTUM => Optimizer::Sgd(Sgd { momentum: first }),
            ADAGRAD => Optimizer::Adagrad(adagrad),
            ROWWISE_ADAGRAD => Optimizer::RowwiseAdagrad(adagrad),
            ADAM => Optimizer::Adam(adam),
            LAZY_ADAM => Optimizer::LazyAdam(adam),
            _ => Optimizer::Ftrl(Ftrl { l1: first, l2: second, lr_power: third, initial_accumulator: fourth }),
        }
    }
}

/// The number of state floats that `rule` has for each column.
pub(super) const fn count_state_parts(rule: u8) -> usize {
    match rule {
        SGD | ROWWISE_ADAGRAD => 0,
        MOMENTUM | ADAGRAD => 1,
        _ => 2,
    }
}
