//! Tests of tables on a device against tables in host memory.
//!
//! They run on the emulator, or on GPU 0 if the variable `EMBERSYNC_TEST_GPU` is set.

mod equivalence;
mod errors;
mod pair;
mod stores;

use embersync::cuda::Device;
use embersync::{Adagrad, Adam, ErrorKind, Ftrl, LazyAdam, NesterovSgd, Optimizer, Result, RowwiseAdagrad, Sgd};

fn open_device() -> Device {
    if std::env::var_os("EMBERSYNC_TEST_GPU").is_some() { Device::open(0).unwrap() } else { Device::emulate(1 << 30) }
}

/// Small betas give a horizon of under 50 steps, and make some columns replay their idle steps.
const ADAM: Adam = Adam { beta1: 0.5, beta2: 0.9, ..Adam::DEFAULT };

/// Every rule, with the hyper-parameters that select another path in its kernel.
fn list_optimizers() -> [Optimizer; 11] {
    [
        Sgd::default().into(),
        Sgd { momentum: 0.5 }.into(),
        NesterovSgd(Sgd { momentum: 0.5 }).into(),
        Adagrad::default().into(),
        RowwiseAdagrad(Adagrad { initial_accumulator: 0.1, ..Adagrad::DEFAULT }).into(),
        ADAM.into(),
        Adam { weight_decay: 0.1, nesterov: true, eps_corrected: true, eps: 1e-2, ..ADAM }.into(),
        LazyAdam(Adam { weight_decay: 0.1, ..Adam::DEFAULT }).into(),
        Ftrl { l1: 0.05, l2: 0.1, ..Ftrl::DEFAULT }.into(),
        Ftrl { lr_power: -0.3, ..Ftrl::DEFAULT }.into(),
        Adam::DEFAULT.into(),
    ]
}

#[track_caller]
fn assert_error<T>(result: Result<T>, kind: ErrorKind, expected_text: &str) {
    let error = result.err().expect("the call should fail");
    assert!(error.kind() == kind && error.message().contains(expected_text), "{error:?}");
}
