//! The optimizer configurations that parameterized tests iterate over.

use embersync::{Adagrad, Adam, Ftrl, LazyAdam, NesterovSgd, Optimizer, RowwiseAdagrad, Sgd};

/// Returns all built-in optimizers, plus hyperparameters that select other code paths.
pub fn list_optimizers() -> Vec<Optimizer> {
    let adam = Adam::default();
    vec![
        Sgd::default().into(),
        Sgd { momentum: 0.9 }.into(),
        Adagrad::default().into(),
        RowwiseAdagrad(Adagrad { initial_accumulator: 0.1, ..Adagrad::default() }).into(),
        adam.into(),
        Adam { beta1: 0.6, beta2: 0.9, weight_decay: 0.1, nesterov: true, eps_corrected: true, ..adam }.into(),
        LazyAdam(Adam { weight_decay: 0.1, ..adam }).into(),
        Ftrl { l1: 0.05, l2: 0.1, ..Ftrl::default() }.into(),
        Ftrl { lr_power: -0.3, ..Ftrl::default() }.into(),
        NesterovSgd(Sgd { momentum: 0.8 }).into(),
    ]
}
