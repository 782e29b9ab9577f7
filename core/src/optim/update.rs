//! The update of the rows that have a gradient in one step.

mod columns;

use core::fmt;

use bytemuck::{Pod, Zeroable};
pub use columns::ColumnUpdate;
use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::custom::CustomOptimizer;
use super::settings::{Adam, Ftrl, HAS_FTRL, Optimizer, Sgd};
use super::warm_start;
use crate::simd::{all_spans, dispatch, each_span, find_max_abs};
use crate::{Result, ensure, error};

/// The exclusive upper bound of a gradient's magnitude: 2⁶⁴, the smallest value whose square is not finite.
pub const MAX_GRADIENT: f32 = 18_446_744_073_709_551_616.0;

/// Fails if a value in `gradients`, which has rows of `dim`, is not finite or has a square that is not.
pub(crate) fn check_gradients(level: Level, dim: usize, gradients: &[f32]) -> Result<()> {
    if find_max_abs(level, gradients) < MAX_GRADIENT {
        return Ok(());
    }
    let row_index = gradients.iter().take_while(|gradient| gradient.abs() < MAX_GRADIENT).count() / dim;
    Err(error!(
        NotFinite("a gradient is not finite, or too large to square"),
        "row {row_index} of the gradients is not finite, or too large to square"
    ))
}

/// The coefficients of one step, which are the same for every row. It is plain data, to be copied to a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct StepCoefficients {
    /// The learning rate, including Adam's bias correction.
    pub step_size: f32,
    /// Adam's `eps`, including its correction if `eps_corrected` is set; 0 for other optimizers.
    pub eps: f32,
    /// `1 - lr · weight_decay`.
    pub weight_factor: f32,
}

impl StepCoefficients {
    pub(super) fn new(optimizer: &Optimizer, step: u64, lr: f32) -> Self {
        let (Optimizer::Adam(adam) | Optimizer::LazyAdam(adam)) = optimizer else {
            return Self { step_size: lr, eps: 0.0, weight_factor: 1.0 };
        };
        let compute_bias = |beta: f32| 1.0 - libm::exp(step as f64 * libm::log(beta.into()));
        let sqrt_bias2 = libm::sqrt(compute_bias(adam.beta2));
        Self {
            step_size: (f64::from(lr) * sqrt_bias2 / compute_bias(adam.beta1)) as f32,
            eps: if adam.eps_corrected { (f64::from(adam.eps) * sqrt_bias2) as f32 } else { adam.eps },
            weight_factor: 1.0 - lr * adam.weight_decay,
        }
    }
}

/// An optimizer at one step and learning rate: everything that a kernel needs besides the rows.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    optimizer: Optimizer,
    custom: Option<&'a dyn CustomOptimizer>,
    dim: usize,
    state_len: usize,
    step: u64,
    lr: f32,
    coefficients: StepCoefficients,
    level: Level,
}

impl<'a> Update<'a> {
    /// Step number `step`, counted from 1, of the built-in `optimizer` at `lr`, for rows of `dim` weights.
    ///
    /// Fails with `Invalid` if `dim` or `step` is 0, if `lr` or a hyper-parameter is out of range, or if `optimizer`
    /// is `Custom`, which needs [`with_custom_optimizer`](Self::with_custom_optimizer).
    pub fn new(optimizer: impl Into<Optimizer>, dim: usize, step: u64, lr: f32) -> Result<Self> {
        let optimizer = optimizer.into();
        ensure!(!matches!(optimizer, Optimizer::Custom(_)), Invalid, "Optimizer::Custom needs with_custom_optimizer");
        Self::from_parts(optimizer, None, dim, step, lr, Level::baseline()).validate()
    }

    /// As [`new`](Self::new), for the user-defined `optimizer`.
    pub fn with_custom_optimizer(optimizer: &'a dyn CustomOptimizer, dim: usize, step: u64, lr: f32) -> Result<Self> {
        Self::from_parts(
            Optimizer::Custom(optimizer.code()),
            Some((optimizer, optimizer.state_len(dim))),
            dim,
            step,
            lr,
            Level::baseline(),
        )
        .validate()
    }

    /// Selects the vector instructions, which change no result. The default is `Level::baseline()`.
    #[must_use]
    pub fn with_level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// An update from arguments that the caller has validated. `custom` has a custom optimizer and its state length.
    pub(crate) fn from_parts(
        optimizer: Optimizer,
        custom: Option<(&'a dyn CustomOptimizer, usize)>,
        dim: usize,
        step: u64,
        lr: f32,
        level: Level,
    ) -> Self {
        let state_len = custom.map_or(optimizer.state_len(dim.min(usize::MAX / 2)), |(_, state_len)| state_len);
        let coefficients = StepCoefficients::new(&optimizer, step, lr);
        Self { optimizer, custom: custom.map(|(custom, _)| custom), dim, state_len, step, lr, coefficients, level }
    }

    fn validate(self) -> Result<Self> {
        let Self { optimizer, dim, step, lr, .. } = self;
        ensure!(
            dim > 0 && step > 0,
            Invalid("dim and step must be at least 1"),
            "dim and step must be at least 1, got {dim} and {step}"
        );
        optimizer.check()?;
        optimizer.check_lr(lr).map(|()| self)
    }

    /// The optimizer and its hyper-parameters.
    pub fn optimizer(&self) -> Optimizer {
        self.optimizer
    }

    /// The number of weights in a row.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The number of state floats in a row.
    pub fn state_len(&self) -> usize {
        self.state_len
    }

    /// The number of this step, counted from 1.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The learning rate, without bias correction.
    pub fn lr(&self) -> f32 {
        self.lr
    }

    /// The coefficients that the kernels of this step use.
    pub fn coefficients(&self) -> StepCoefficients {
        self.coefficients
    }

    pub(super) fn level(&self) -> Level {
        self.level
    }

    /// Applies `gradient` to the `weights` and `state` of one row, and returns whether they are still finite. The row
    /// must be up to date as of the previous step.
    ///
    /// # Panics
    /// If `weights` or `state` is too short for a row of `gradient.len()` columns.
    pub fn apply_to_row(&self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) -> bool {
        dispatch!(self.level, simd => self.apply_to_block(simd, &mut SingleRow::<true> { weights, state, gradient }))
            .is_none()
    }

    /// Updates `rows`, and returns the index of the first one that is no longer finite.
    #[inline(always)]
    pub(crate) fn apply_to_block<S: Simd, B: RowBlock>(&self, simd: S, rows: &mut B) -> Option<usize> {
        let (row_count, dim, coefficients) = (rows.row_count(), rows.dim(), self.coefficients);
        let lr = coefficients.step_size;
        // Each optimizer gets its own loop, in which the state length is known at compile time.
        macro_rules! for_each_row {
            ($state_len:expr, |$w:ident, $state:ident, $g:ident| $is_finite:expr) => {{
                let mut non_finite_index = None;
                for index in 0..row_count {
                    let ($w, $state, $g) = rows.get_row(index, $state_len);
                    if !$is_finite {
                        core::hint::cold_path();
                        non_finite_index = non_finite_index.or(Some(index));
                    }
                }
                non_finite_index
            }};
        }
        match self.optimizer {
            Optimizer::Sgd(Sgd { momentum: 0.0 }) => for_each_row!(0, |w, _state, g| apply_sgd(simd, lr, w, g)),
            Optimizer::Sgd(sgd) | Optimizer::NesterovSgd(sgd) => {
                let is_nesterov = matches!(self.optimizer, Optimizer::NesterovSgd(_));
                for_each_row!(dim, |w, m, g| apply_momentum(simd, sgd.momentum, is_nesterov, lr, w, m, g))
            }
            Optimizer::Adagrad(adagrad) => {
                for_each_row!(dim, |w, state, g| apply_adagrad(simd, adagrad.eps, lr, w, state, g))
            }
            Optimizer::RowwiseAdagrad(adagrad) => for_each_row!(1, |w, state, g| {
                apply_sgd(simd, update_rowwise_lr(simd, adagrad.eps, lr, state, g), w, g) & state[0].is_finite()
            }),
            Optimizer::Adam(adam) | Optimizer::LazyAdam(adam) => {
                for_each_row!(2 * dim, |w, state, g| apply_adam(simd, &adam, coefficients, w, state, g))
            }
            Optimizer::Ftrl(_) if lr == 0.0 || !HAS_FTRL => None,
            Optimizer::Ftrl(ftrl) => for_each_row!(2 * dim, |w, state, g| {
                if B::HAS_WHOLE_ROWS && warm_start::is_marker(state[dim]) {
                    warm_start::derive_state(&ftrl, lr, w, state);
                }
                apply_ftrl(simd, &ftrl, lr, w, state, g)
            }),
            Optimizer::Custom(_) => {
                let custom = self.custom?;
                for_each_row!(self.state_len, |w, state, g| {
                    custom.update(self.step, lr, w, state, g);
                    w.iter().chain(&*state).all(|value| value.is_finite())
                })
            }
        }
    }
}

impl fmt::Debug for Update<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { optimizer, dim, step, lr, .. } = self;
        let mut output = f.debug_struct("Update");
        output
            .field("optimizer", optimizer)
            .field("dim", dim)
            .field("step", step)
            .field("lr", lr)
            .finish_non_exhaustive()
    }
}

/// A block of rows, each with a gradient.
pub(crate) trait RowBlock {
    /// Whether each row has all columns of its table.
    const HAS_WHOLE_ROWS: bool = true;

    fn row_count(&self) -> usize;

    fn dim(&self) -> usize;

    /// The weights, state and gradient of the row at `index`.
    fn get_row(&mut self, index: usize, state_len: usize) -> (&mut [f32], &mut [f32], &[f32]);
}

struct SingleRow<'a, const IS_WHOLE: bool> {
    weights: &'a mut [f32],
    state: &'a mut [f32],
    gradient: &'a [f32],
}

impl<const IS_WHOLE: bool> RowBlock for SingleRow<'_, IS_WHOLE> {
    const HAS_WHOLE_ROWS: bool = IS_WHOLE;

    #[inline(always)]
    fn row_count(&self) -> usize {
        1
    }

    #[inline(always)]
    fn dim(&self) -> usize {
        self.gradient.len()
    }

    #[inline(always)]
    fn get_row(&mut self, _index: usize, state_len: usize) -> (&mut [f32], &mut [f32], &[f32]) {
        (self.weights, &mut self.state[..state_len], self.gradient)
    }
}

// Each kernel applies the gradient `g` to the weights `w`, and returns whether all results are finite.

#[cfg_attr(target_pointer_width = "64", inline(always))]
fn apply_sgd<S: Simd>(simd: S, lr: f32, w: &mut [f32], g: &[f32]) -> bool {
    all_spans!(simd: S, g.len(), |span| {
        let new_w = span.load(w) - span.load(g) * lr;
        span.store(w, new_w);
        new_w.is_finite()
    })
}

#[inline(always)]
fn apply_momentum<S: Simd>(
    simd: S,
    momentum: f32,
    is_nesterov: bool,
    lr: f32,
    w: &mut [f32],
    state: &mut [f32],
    g: &[f32],
) -> bool {
    all_spans!(simd: S, g.len(), |span| {
        let g = span.load(g);
        let m = span.flush_subnormals(span.load(state) * momentum + g);
        let direction = if is_nesterov { m * momentum + g } else { m };
        let new_w = span.load(w) - direction * lr;
        span.store(state, m);
        span.store(w, new_w);
        new_w.is_finite()
    })
}

#[inline(always)]
fn apply_adagrad<S: Simd>(simd: S, eps: f32, lr: f32, w: &mut [f32], state: &mut [f32], g: &[f32]) -> bool {
    all_spans!(simd: S, g.len(), |span| {
        let g = span.load(g);
        let squares = span.load(state) + g * g;
        let new_w = span.load(w) - g * lr / (span.sqrt(squares) + eps);
        span.store(state, squares);
        span.store(w, new_w);
        new_w.is_finite() & squares.is_finite()
    })
}

/// Adds the mean square of `g` to `sum`, and returns the row's effective learning rate.
#[inline(always)]
fn update_rowwise_lr<S: Simd>(simd: S, eps: f32, lr: f32, sum: &mut [f32], g: &[f32]) -> f32 {
    sum[0] += sum_squares(simd, g) / g.len() as f32;
    let mut row_lr = [0.0];
    each_span!(simd: S, 1, |span| span.store(&mut row_lr, span.splat(lr) / (span.sqrt(span.load(sum)) + eps)));
    row_lr[0]
}

#[inline(always)]
fn apply_adam<S: Simd>(
    simd: S,
    adam: &Adam,
    coefficients: StepCoefficients,
    w: &mut [f32],
    state: &mut [f32],
    g: &[f32],
) -> bool {
    let dim = g.len();
    let (first_moments, second_moments) = state[..2 * dim].split_at_mut(dim);
    all_spans!(simd: S, dim, |span| {
        let g = span.load(g);
        let scaled_g = g * (1.0 - adam.beta1);
        let m = span.flush_subnormals(span.load(first_moments) * adam.beta1 + scaled_g);
        let v = span.flush_subnormals(span.load(second_moments) * adam.beta2 + g * g * (1.0 - adam.beta2));
        let direction = if adam.nesterov { m * adam.beta1 + scaled_g } else { m };
        let new_w = span.load(w) * coefficients.weight_factor
            - direction * coefficients.step_size / (span.sqrt(v) + coefficients.eps);
        span.store(first_moments, m);
        span.store(second_moments, v);
        span.store(w, new_w);
        new_w.is_finite() & v.is_finite()
    })
}

#[inline(always)]
fn apply_ftrl<S: Simd>(simd: S, ftrl: &Ftrl, lr: f32, w: &mut [f32], state: &mut [f32], g: &[f32]) -> bool {
    let dim = g.len();
    let (squares, linear_terms) = state[..2 * dim].split_at_mut(dim);
    let (power, inverse_lr) = (-ftrl.lr_power, 1.0 / lr);
    all_spans!(simd: S, dim, |span| {
        let (g, old_squares) = (span.load(g), span.load(squares));
        let new_squares = old_squares + g * g;
        let (old_scale, scale) = if power == 0.5 {
            (span.sqrt(old_squares), span.sqrt(new_squares))
        } else {
            (span.map(old_squares, |x| libm::powf(x, power)), span.map(new_squares, |x| libm::powf(x, power)))
        };
        let z = span.load(linear_terms) + (g - (scale - old_scale) * inverse_lr * span.load(w));
        let (l1, zero) = (span.splat(ftrl.l1), span.splat(0.0));
        let denominator = scale * inverse_lr + 2.0 * ftrl.l2;
        let new_w = (z.abs().simd_gt(l1) & denominator.simd_gt(zero)).select((l1.copysign(z) - z) / denominator, zero);
        span.store(squares, new_squares);
        span.store(linear_terms, z);
        span.store(w, new_w);
        new_w.is_finite() & z.is_finite() & new_squares.is_finite()
    })
}

/// Sums by column modulo 16 and then by halves, an order that no vector width changes.
#[inline(always)]
fn sum_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    let (blocks, remainder) = values.as_chunks::<16>();
    for block in blocks {
        each_span!(simd: S, 16, |span| {
            let sum = span.load(&sums) + span.load(block) * span.load(block);
            span.store(&mut sums, sum)
        });
    }
    let sums_of_8: [f32; 8] = core::array::from_fn(|i| sums[i] + sums[i + 8]);
    let sums_of_4: [f32; 4] = core::array::from_fn(|i| sums_of_8[i] + sums_of_8[i + 4]);
    remainder.iter().fold((sums_of_4[0] + sums_of_4[2]) + (sums_of_4[1] + sums_of_4[3]), |sum, x| sum + x * x)
}
