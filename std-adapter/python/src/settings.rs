//! The dataclasses of `embersync/_settings.py`, as the adapter's types.

use embersync::{Adagrad, Adam, Ftrl, Init, Optimizer, Sgd};
use pyo3::exceptions::{PyNotImplementedError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyList;

/// Returns the `kind` attribute of `settings`, or an empty string if it has none.
fn get_kind(settings: &Bound<'_, PyAny>) -> String {
    settings.getattr("kind").and_then(|kind| kind.extract()).unwrap_or_default()
}

fn get_float(settings: &Bound<'_, PyAny>, name: &str) -> PyResult<f32> {
    let value = settings.getattr(name)?;
    value.extract().map_err(|_| PyTypeError::new_err(format!("{name} must be a number, not {value:?}")))
}

pub(crate) fn extract_init(settings: &Bound<'_, PyAny>) -> PyResult<Init> {
    let get_setting = |name| get_float(settings, name);
    Ok(match &*get_kind(settings) {
        "constant" => Init::Constant(get_setting("value")?),
        "uniform" => Init::Uniform { low: get_setting("low")?, high: get_setting("high")? },
        "normal" => Init::Normal { mean: get_setting("mean")?, std: get_setting("std")? },
        _ => return Err(PyTypeError::new_err(format!("init must be a Constant, Uniform or Normal, not {settings:?}"))),
    })
}

/// Returns the dataclass that describes `optimizer` with the learning rate `lr`.
pub(crate) fn create_optimizer_settings(py: Python<'_>, optimizer: Optimizer, lr: f32) -> PyResult<Bound<'_, PyAny>> {
    let list_adagrad = |adagrad: Adagrad| vec![adagrad.eps, adagrad.initial_accumulator];
    let list_adam = |adam: Adam| vec![adam.beta1, adam.beta2, adam.eps, adam.weight_decay];
    let (class_name, floats, flags) = match optimizer {
        Optimizer::Sgd(sgd) => ("Sgd", vec![sgd.momentum], vec![false]),
        Optimizer::NesterovSgd(sgd) => ("Sgd", vec![sgd.momentum], vec![true]),
        Optimizer::Adagrad(adagrad) => ("Adagrad", list_adagrad(adagrad), vec![]),
        Optimizer::RowwiseAdagrad(adagrad) => ("RowwiseAdagrad", list_adagrad(adagrad), vec![]),
        Optimizer::Adam(adam) => ("Adam", list_adam(adam), vec![adam.nesterov, adam.eps_corrected]),
        Optimizer::LazyAdam(adam) => ("LazyAdam", list_adam(adam), vec![adam.nesterov, adam.eps_corrected]),
        Optimizer::Ftrl(ftrl) => ("Ftrl", vec![ftrl.l1, ftrl.l2, ftrl.lr_power, ftrl.initial_accumulator], vec![]),
        Optimizer::Custom(code) => {
            return Err(PyNotImplementedError::new_err(format!("the custom optimizer {code} has no Python class")));
        }
    };
    let arguments = PyList::new(py, std::iter::once(lr).chain(floats).map(widen_float).collect::<Vec<_>>())?;
    flags.into_iter().try_for_each(|flag| arguments.append(flag))?;
    py.import("embersync._settings")?.call_method1(class_name, arguments.to_tuple())
}

/// Returns the shortest decimal that rounds to `value`, so that 1e-4 reads back as 1e-4.
pub(crate) fn widen_float(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}

/// Returns the seed with which a table called `to_name` has the initial values of `from_name` with `seed`.
#[pyfunction]
pub(crate) fn convert_seed(seed: u64, from_name: &str, to_name: &str) -> u64 {
    Init::convert_seed(seed, from_name, to_name)
}

/// Returns the optimizer that `settings` describes, and its learning rate.
pub(crate) fn extract_optimizer(settings: &Bound<'_, PyAny>) -> PyResult<(Optimizer, f32)> {
    let get_setting = |name| get_float(settings, name);
    let get_flag = |name| settings.getattr(name)?.is_truthy();
    let extract_adagrad =
        || PyResult::Ok(Adagrad { eps: get_setting("eps")?, initial_accumulator: get_setting("initial_accumulator")? });
    let extract_adam = || {
        PyResult::Ok(Adam {
            beta1: get_setting("beta1")?,
            beta2: get_setting("beta2")?,
            eps: get_setting("eps")?,
            weight_decay: get_setting("weight_decay")?,
            nesterov: get_flag("nesterov")?,
            eps_corrected: get_flag("eps_corrected")?,
        })
    };
    let optimizer = match &*get_kind(settings) {
        "sgd" if get_flag("nesterov")? => Optimizer::NesterovSgd(Sgd { momentum: get_setting("momentum")? }),
        "sgd" => Optimizer::Sgd(Sgd { momentum: get_setting("momentum")? }),
        "adagrad" => Optimizer::Adagrad(extract_adagrad()?),
        "rowwise-adagrad" => Optimizer::RowwiseAdagrad(extract_adagrad()?),
        "adam" => Optimizer::Adam(extract_adam()?),
        "lazy-adam" => Optimizer::LazyAdam(extract_adam()?),
        "ftrl" => Optimizer::Ftrl(Ftrl {
            l1: get_setting("l1")?,
            l2: get_setting("l2")?,
            lr_power: get_setting("lr_power")?,
            initial_accumulator: get_setting("initial_accumulator")?,
        }),
        _ => {
            return Err(PyTypeError::new_err(format!(
                "expected an optimizer such as embersync.Adam(lr=1e-3), got {settings:?}"
            )));
        }
    };
    Ok((optimizer, get_setting("lr")?))
}
