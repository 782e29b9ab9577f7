//! The loss of implicit feedback: a softmax over each row's item and sampled negatives.
//!
//! The negatives of a row are the items of the other rows in its group. They are therefore sampled by popularity, need
//! no further table rows, and make a step three matrix products. The dot products learn by how much a user prefers an
//! item *relative to its popularity*, and a score adds the logarithm of the popularity back.

use super::gemm::Matrix;

/// A batch is divided into equal groups of at most this many rows.
const MAX_GROUP_ROWS: usize = 128;

/// The scratch buffers of the sampled softmax.
#[derive(Default)]
pub(super) struct SampledSoftmax {
    /// The factors of a group's users, and those of its items.
    factors: [Vec<f32>; 2],
    gradients: Vec<f32>,
    /// The logits of a group, and then their gradients, with a row for each item and a column for each user.
    logits: Vec<f32>,
    /// The maximum of each column of `logits`.
    maxima: Vec<f32>,
    /// The softmax denominator of each column.
    sums: Vec<f32>,
}

impl SampledSoftmax {
    /// Overwrites `factors`, which has `dim` values for the user and then for the item of each row, with `scale` times
    /// their gradients. Each use of an id adds the penalty `l2 / 2` times the squared norm of its factors. Overwrites
    /// `log_probabilities` with that of each row's item.
    pub(super) fn compute_gradients(
        &mut self,
        factors: &mut [f32],
        dim: usize,
        (scale, l2): (f32, f32),
        log_probabilities: &mut Vec<f32>,
    ) {
        log_probabilities.clear();
        let row_count = factors.len() / (2 * dim);
        let group_rows = row_count.div_ceil(row_count.div_ceil(MAX_GROUP_ROWS).max(1)).max(1);
        for group in factors.chunks_mut(group_rows * 2 * dim) {
            for (side, side_factors) in self.factors.iter_mut().enumerate() {
                side_factors.clear();
                group.chunks_exact(dim).skip(side).step_by(2).for_each(|row| side_factors.extend_from_slice(row));
            }
            let row_count = group.len() / (2 * dim);
            self.compute_logit_gradients(row_count, dim, log_probabilities);

            let [users, items] = self.factors.each_ref().map(|factors| Matrix::new(factors, dim));
            let logit_gradients = Matrix::new(&self.logits, row_count);
            self.gradients.resize(row_count * dim, 0.0);
            for (side, (left, right)) in
                [(logit_gradients.transposed(), items), (logit_gradients, users)].into_iter().enumerate()
            {
                left.multiply(right, &mut self.gradients);
                for (row, gradient) in
                    group.chunks_exact_mut(dim).skip(side).step_by(2).zip(self.gradients.chunks_exact(dim))
                {
                    row.iter_mut()
                        .zip(gradient)
                        .for_each(|(factor, gradient)| *factor = scale * (gradient + l2 * *factor));
                }
            }
        }
    }

    /// Fills `logits` with the gradients of the logits of `row_count` rows, and appends to `log_probabilities`.
    ///
    /// Each softmax is over a column, so that the loops vectorize without reordering a sum.
    fn compute_logit_gradients(&mut self, row_count: usize, dim: usize, log_probabilities: &mut Vec<f32>) {
        let Self { factors: [users, items], logits, maxima, sums, .. } = self;
        logits.resize(row_count * row_count, 0.0);
        Matrix::new(items, dim).multiply(Matrix::new(users, dim).transposed(), logits);
        maxima.clear();
        maxima.resize(row_count, f32::MIN);
        for item_logits in logits.chunks_exact(row_count) {
            maxima.iter_mut().zip(item_logits).for_each(|(max, &logit)| *max = if logit > *max { logit } else { *max });
        }
        let start = log_probabilities.len();
        log_probabilities.extend(logits.iter().step_by(row_count + 1).zip(&*maxima).map(|(logit, max)| logit - max));
        sums.clear();
        sums.resize(row_count, 0.0);
        for item_logits in logits.chunks_exact_mut(row_count) {
            for ((logit, max), sum) in item_logits.iter_mut().zip(&*maxima).zip(&mut *sums) {
                *logit = compute_exp(*logit - max);
                *sum += *logit;
            }
        }
        for (log_probability, sum) in log_probabilities[start..].iter_mut().zip(&mut *sums) {
            *log_probability -= libm::logf(*sum);
            *sum = sum.recip();
        }
        for (item_index, weights) in logits.chunks_exact_mut(row_count).enumerate() {
            weights.iter_mut().zip(&*sums).for_each(|(weight, reciprocal)| *weight *= reciprocal);
            weights[item_index] -= 1.0;
        }
    }
}

/// Returns `exp(x)` for `x <= 0`, with a relative error under 1e-4, or `exp(-40)` if that is larger. Unlike `libm`'s
/// function it has no branch, so that it vectorizes. The lower bound keeps subnormal numbers out of the gradients.
#[inline(always)]
fn compute_exp(x: f32) -> f32 {
    /// Adding this rounds to an integer, which is then in the low bits of the sum.
    const ROUNDING_BIAS: f32 = 12_582_912.0;
    let exponent = if x < -40.0 { -40.0 } else { x } * std::f32::consts::LOG2_E;
    let biased = exponent + ROUNDING_BIAS;
    let remainder = (exponent - (biased - ROUNDING_BIAS)) * std::f32::consts::LN_2;
    let series = 1.0 + remainder * (1.0 + remainder * (0.5 + remainder * (1.0 / 6.0 + remainder * (1.0 / 24.0))));
    series * f32::from_bits(biased.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate() {
        for x in (0..4000).map(|step| step as f32 * -0.01) {
            assert!((compute_exp(x) / x.exp() - 1.0).abs() < 1e-4, "{x}");
        }
    }

    #[test]
    fn gradients_match_finite_differences_of_the_loss() {
        let factors = Vec::from_iter((0..30).map(|index| (index * 7 % 11) as f32 / 5.0 - 1.0));
        let compute_loss = |factors: &[f32]| {
            let compute_logit = |user: usize, item: usize| {
                (0..3).map(|k| f64::from(factors[6 * user + k]) * f64::from(factors[6 * item + 3 + k])).sum::<f64>()
            };
            let compute_row_loss =
                |row| (0..5).map(|item| compute_logit(row, item).exp()).sum::<f64>().ln() - compute_logit(row, row);
            (0..5).map(compute_row_loss).sum::<f64>()
        };
        let (mut gradients, mut log_probabilities) = (factors.clone(), Vec::new());
        SampledSoftmax::default().compute_gradients(&mut gradients, 3, (2.0, 0.25), &mut log_probabilities);
        assert!((f64::from(log_probabilities.iter().sum::<f32>()) + compute_loss(&factors)).abs() < 1e-3);
        for index in 0..factors.len() {
            let mut perturbed = factors.clone();
            perturbed[index] += 1e-3;
            let slope = ((compute_loss(&perturbed) - compute_loss(&factors)) / 1e-3) as f32;
            assert!((gradients[index] - 2.0 * (slope + 0.25 * factors[index])).abs() < 5e-3, "{index}");
        }
    }
}
