//! The number of steps for which momentum moves an idle row. It determines the history's size, so it is computed with
//! only the arithmetic that a `const fn` supports.

use super::settings::{Adam, Optimizer};

impl Optimizer {
    /// The number of steps for which momentum moves an idle row; 0 if idle rows do not move.
    ///
    /// The total movement after these steps is less than 1e-9 times the learning rate.
    pub const fn horizon(&self) -> u64 {
        // The result must never change: it determines which stored records are finalized.
        let Some((adam, has_second_moment)) = convert_to_adam(self) else { return 0 };
        let (beta1, beta2) = (adam.beta1 as f64, adam.beta2 as f64);
        if !has_second_moment {
            return count_decay_steps(1.0, beta1) as u64;
        }
        // `m / √v` shrinks only if `m` decays faster than `√v`. `m / eps` always does, but starts higher.
        let bound_from_v = count_decay_steps(1.0 / compute_sqrt(1.0 - beta2), beta1 / compute_sqrt(beta2));
        let bound_from_eps = count_decay_steps(2e19 / adam.eps as f64, beta1);
        (if bound_from_v < bound_from_eps { bound_from_v } else { bound_from_eps }) as u64
    }
}

/// The Adam settings that are equivalent to `optimizer`, and whether it has a `v`; `None` if idle rows do not move.
pub(super) const fn convert_to_adam(optimizer: &Optimizer) -> Option<(Adam, bool)> {
    match *optimizer {
        Optimizer::Adam(adam) => Some((adam, true)),
        Optimizer::Sgd(sgd) | Optimizer::NesterovSgd(sgd) if sgd.momentum != 0.0 => {
            let nesterov = matches!(optimizer, Optimizer::NesterovSgd(_));
            Some((Adam { beta1: sgd.momentum, beta2: 1.0, nesterov, ..Adam::DEFAULT }, false))
        }
        _ => None,
    }
}

/// The number of terms after which the tail of the geometric series with `first_term` and `ratio` is less than 1e-9.
/// It saturates at 2²², which no valid settings reach.
const fn count_decay_steps(first_term: f64, ratio: f64) -> u32 {
    const BITS: u32 = 22;
    let (threshold, mut steps, mut decay, mut bit) = (1e-9 * (1.0 - ratio) / first_term, 0, 1.0, BITS);
    while bit > 0 {
        bit -= 1;
        let (mut power, mut squarings) = (ratio, 0);
        while squarings < bit {
            (power, squarings) = (power * power, squarings + 1);
        }
        if threshold.is_nan() || decay * power >= threshold {
            (steps, decay) = (steps + (1 << bit), decay * power);
        }
    }
    steps + 1
}

/// The square root of `square`, which is from 0 to 1, by Newton's method.
const fn compute_sqrt(square: f64) -> f64 {
    let (mut root, mut next) = (2.0, 1.0);
    while next < root {
        (root, next) = (next, 0.5 * (next + square / next));
    }
    root
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::optim::settings::Sgd;

    #[test]
    fn horizon_matches_the_closed_form() {
        let count_decay_steps = |first_term: f64, ratio: f64| match ratio < 1.0 {
            true => (libm::log(1e-9 * (1.0 - ratio) / first_term) / libm::log(ratio)) as u64 + 1,
            false => u64::MAX,
        };
        for beta1 in [0.0, 1e-20, 0.1, 0.5, 0.6, 0.9, 0.95, 0.99, 0.999, 0.9999f32] {
            let beta1_f64 = f64::from(beta1);
            let expected = if beta1 == 0.0 { 0 } else { count_decay_steps(1.0, beta1_f64) };
            assert_eq!(Optimizer::Sgd(Sgd { momentum: beta1 }).horizon(), expected, "{beta1}");
            for beta2 in [0.0, 1e-30, 0.25, 0.81, 0.9, 0.95, 0.999, 0.999_999_9f32] {
                for eps in [1e-30, 1e-8, 1.0, f32::MAX] {
                    let (adam, beta2_f64) = (Adam { beta1, beta2, eps, ..Adam::DEFAULT }, f64::from(beta2));
                    let bound_from_v =
                        count_decay_steps(1.0 / libm::sqrt(1.0 - beta2_f64), beta1_f64 / libm::sqrt(beta2_f64));
                    let expected = bound_from_v.min(count_decay_steps(2e19 / f64::from(eps), beta1_f64));
                    assert_eq!(Optimizer::Adam(adam).horizon(), expected, "{adam:?}");
                }
            }
        }
    }
}
