//! The features of a numeric column, and their fit to a sample of its values.
//!
//! A number has a standardized value and a rank, which a few hundred rows suffice to learn, and is interpolated between
//! two quantiles, so that more rows can fit any curve. An id with a smaller value learns more slowly, which regularizes
//! it. The fit therefore gives small values to the flexible features unless the labels depend on them.

use serde::{Deserialize, Serialize};

use super::id::FieldHasher;

/// Standardized values beyond this magnitude grow logarithmically.
const MAX_LINEAR_MAGNITUDE: f64 = 4.0;
/// The fraction of the values at each end that is clipped for the mean and the standard deviation.
const CLIPPED_FRACTION: f64 = 0.005;
const INTERVAL_COUNT_RANGE: std::ops::RangeInclusive<usize> = 4..=64;
/// The variance of group effects, in squared log-odds, for which their estimator is most accurate.
const TYPICAL_EFFECT_VARIANCE: f64 = 0.1;
/// Groups whose effects have this standard deviation get the value 1. A column's effects appear smaller when it is
/// analyzed alone than they are in the model.
const FULL_VALUE_EFFECT: f64 = 0.65;
const MIN_GROUP_VALUE: f64 = 0.15;
/// The number of standard errors at which the correlation of neighboring values is significant.
const MIN_ORDER_SCORE: f64 = 3.0;
/// The standard deviation of the rank feature.
const RANK_STD: f64 = 0.5;

/// Converts a number to ids and values. Checkpoints store these field names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NumericEncoder {
    mean: f64,
    std: f64,
    /// Strictly increasing quantiles. There is at least one.
    knots: Vec<f64>,
    /// The centered rank of each knot, or empty if the rank is not a feature.
    ranks: Vec<f32>,
    /// The sum of the values of the two knots around a number.
    knot_value: f32,
    /// The value of the cell's token, or 0 if a number has no token.
    pub(super) token_value: f32,
}

/// How the tokens of a numeric column are used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenUse {
    None,
    /// The value depends on how much the labels differ between tokens.
    Fitted,
    /// The value is 1.
    Full,
}

impl NumericEncoder {
    /// Fits the encoder to `samples`: pairs of a number and its label, sorted by number.
    pub(super) fn fit(samples: &[(f64, f32)], token_use: TokenUse, has_rank: bool) -> Self {
        let samples = if samples.is_empty() { &[(0.0, 0.0)] } else { samples };
        let (mean, std) = compute_clipped_moments(samples);
        let knots = select_knots(samples);
        let compute_rank = |knot: &f64| {
            let below_count = samples.partition_point(|sample| sample.0 < *knot);
            let mid_rank = (below_count + samples.partition_point(|sample| sample.0 <= *knot)) as f64 / 2.0;
            ((mid_rank / samples.len() as f64 - 0.5) * 12f64.sqrt() * RANK_STD) as f32
        };
        let ranks = knots.iter().map(compute_rank).collect();
        let mut encoder = Self { mean, std, knots, ranks, knot_value: 1.0, token_value: 0.0 };

        let residuals = encoder.compute_residuals(samples);
        encoder.knot_value = fit_group_value(&residuals, |a, b| encoder.locate(a).0 == encoder.locate(b).0);
        encoder.token_value = match token_use {
            TokenUse::None => 0.0,
            TokenUse::Fitted => fit_group_value(&residuals, |a, b| a == b),
            TokenUse::Full => 1.0,
        };
        if !has_rank {
            encoder.ranks.clear();
        }
        encoder
    }

    /// Calls `emit` with each id of `number` and its value, except for the token.
    #[inline]
    pub(super) fn encode_number(&self, number: f64, hasher: FieldHasher, mut emit: impl FnMut(u64, f32)) {
        // 0xff does not occur in UTF-8, so these tokens differ from every cell.
        let hash_feature = |feature_index: usize| hasher.hash_token(&[0xff, feature_index as u8]);
        let (index, fraction) = self.locate(number);
        emit(hash_feature(0), self.standardize(number));
        if let Some(rank) = self.interpolate_rank(index, fraction) {
            emit(hash_feature(1), rank);
        }
        emit(hash_feature(2 + index), (1.0 - fraction) * self.knot_value);
        if fraction > 0.0 {
            emit(hash_feature(3 + index), fraction * self.knot_value);
        }
    }

    #[inline]
    fn standardize(&self, number: f64) -> f32 {
        compress_outlier((number - self.mean) / self.std)
    }

    /// Returns the index of the last knot that is at most `number`, and the fraction of the distance to the next knot.
    /// A number outside the knots is located at the nearest one.
    #[inline]
    fn locate(&self, number: f64) -> (usize, f32) {
        let index = self.knots.partition_point(|&knot| knot <= number).saturating_sub(1);
        match self.knots.get(index..index + 2) {
            Some(&[low, high]) => (index, ((number - low) / (high - low)).max(0.0) as f32),
            _ => (index, 0.0),
        }
    }

    #[inline]
    fn interpolate_rank(&self, index: usize, fraction: f32) -> Option<f32> {
        let low = *self.ranks.get(index)?;
        Some(self.ranks.get(index + 1).map_or(low, |high| low + fraction * (high - low)))
    }

    /// Returns each number of `samples` with the residual of a least-squares fit of its label to its standardized value
    /// and its rank.
    fn compute_residuals(&self, samples: &[(f64, f32)]) -> Vec<(f64, f64)> {
        let compute_rank = |number| {
            let (index, fraction) = self.locate(number);
            self.interpolate_rank(index, fraction).unwrap_or(0.0)
        };
        let mut vectors = [
            vec![1.0; samples.len()],
            samples.iter().map(|sample| self.standardize(sample.0).into()).collect(),
            samples.iter().map(|sample| compute_rank(sample.0).into()).collect(),
            samples.iter().map(|sample| sample.1.into()).collect(),
        ];
        // Gram-Schmidt orthogonalization leaves the residuals in the last vector.
        let compute_dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let mut remaining = &mut vectors[..];
        while let [basis, later_vectors @ ..] = remaining {
            let squared_norm = compute_dot(basis, basis) + 1e-6;
            for vector in &mut *later_vectors {
                let coefficient = compute_dot(basis, vector) / squared_norm;
                vector.iter_mut().zip(&*basis).for_each(|(value, basis)| *value -= coefficient * basis);
            }
            remaining = later_vectors;
        }
        let [.., residuals] = vectors;
        samples.iter().map(|sample| sample.0).zip(residuals).collect()
    }
}

/// Returns `value`, or beyond [`MAX_LINEAR_MAGNITUDE`] a logarithm that continues it smoothly.
#[inline]
pub(super) fn compress_outlier(value: f64) -> f32 {
    let ratio = value.abs() / MAX_LINEAR_MAGNITUDE;
    (if ratio <= 1.0 { value } else { (MAX_LINEAR_MAGNITUDE * (1.0 + libm::log(ratio))).copysign(value) }) as f32
}

/// Returns whether neighboring numbers in the sorted `samples` have similar labels, as those of a count do. The labels
/// of neighboring ids are independent.
pub(super) fn has_ordered_effects(samples: &[(f64, f32)]) -> bool {
    let sum_labels = |samples: &[(f64, f32)]| samples.iter().map(|sample| f64::from(sample.1)).sum::<f64>();
    let mean = sum_labels(samples) / samples.len() as f64;
    let estimate_effect = |run: &[(f64, f32)]| {
        let row_count = run.len() as f64;
        (sum_labels(run) - row_count * mean) / (1.0 + TYPICAL_EFFECT_VARIANCE * row_count * mean * (1.0 - mean))
    };
    let mut effects = Vec::from_iter(samples.chunk_by(|a, b| a.0 == b.0).map(estimate_effect));
    // A frequent value shifts the mean label, and with it all other effects.
    let mean_effect = effects.iter().sum::<f64>() / effects.len() as f64;
    effects.iter_mut().for_each(|effect| *effect -= mean_effect);
    // The sum of the products of all pairs in a neighborhood, and its variance if their signs are independent.
    let (mut product_sum, mut variance) = (0.0, 0.0);
    for neighbors in effects.chunks((effects.len() / 16).max(4)) {
        let (mut sum, mut square_sum) = (0.0, 0.0);
        for effect in neighbors {
            product_sum += sum * effect;
            variance += square_sum * effect * effect;
            (sum, square_sum) = (sum + effect, square_sum + effect * effect);
        }
    }
    product_sum > MIN_ORDER_SCORE * variance.sqrt()
}

/// Returns the mean and a positive standard deviation of the sorted `samples`, which a few outliers do not affect.
fn compute_clipped_moments(samples: &[(f64, f32)]) -> (f64, f64) {
    let compute_moments = |clipped_count: usize| {
        let (low, high) = (samples[clipped_count].0, samples[samples.len() - 1 - clipped_count].0);
        let values = samples.iter().map(|sample| sample.0.clamp(low, high));
        let mean = values.clone().sum::<f64>() / samples.len() as f64;
        let std = (values.map(|value| (value - mean) * (value - mean)).sum::<f64>() / samples.len() as f64).sqrt();
        (low < high && std > 0.0).then_some((mean, std))
    };
    let clipped_count = (samples.len() as f64 * CLIPPED_FRACTION) as usize;
    compute_moments(clipped_count).or_else(|| compute_moments(0)).unwrap_or((samples[0].0, 1.0))
}

/// Returns quantiles of the sorted `samples`, including both extremes. A frequent value, such as 0, counts as one
/// interval at most, so that the other values get the remaining intervals.
fn select_knots(samples: &[(f64, f32)]) -> Vec<f64> {
    let interval_count = (samples.len().isqrt() / 4).clamp(*INTERVAL_COUNT_RANGE.start(), *INTERVAL_COUNT_RANGE.end());
    let max_repeats = samples.len().div_ceil(interval_count);
    let runs = samples.chunk_by(|a, b| a.0 == b.0);
    let values = Vec::from_iter(runs.flat_map(|run| run.iter().take(max_repeats).map(|sample| sample.0)));
    let mut knots =
        Vec::from_iter((0..=interval_count).map(|index| values[index * (values.len() - 1) / interval_count]));
    knots.dedup();
    knots
}

/// Returns the value, up to 1, for ids that identify groups of consecutive `residuals`. It is proportional to an upper
/// estimate of the standard deviation of the groups' effects on the log-odds, so it is 1 without evidence.
fn fit_group_value(residuals: &[(f64, f64)], is_same_group: impl Fn(f64, f64) -> bool) -> f32 {
    let variance = residuals.iter().map(|(_, residual)| residual * residual).sum::<f64>() / residuals.len() as f64;
    // The expected product of two residuals of one group is the effect variance times `variance²`.
    let (mut product_sum, mut weight_sum, mut squared_weight_sum) = (0.0, 0.0, 0.0);
    for group in residuals.chunk_by(|a, b| is_same_group(a.0, b.0)) {
        let (sum, square_sum) = group
            .iter()
            .fold((0.0, 0.0), |(sum, squares), (_, residual)| (sum + residual, squares + residual * residual));
        let row_count = group.len() as f64;
        let information = row_count * (row_count - 1.0) * variance * variance;
        let dispersion = 1.0 + TYPICAL_EFFECT_VARIANCE * row_count * variance;
        let weight = 1.0 / (dispersion * dispersion);
        product_sum += weight * (sum * sum - square_sum);
        weight_sum += weight * information;
        squared_weight_sum += weight * weight * information;
    }
    if weight_sum <= 0.0 {
        return 1.0;
    }
    let upper_variance = (product_sum + (2.0 * squared_weight_sum).sqrt()) / weight_sum;
    (upper_variance.max(0.0).sqrt() / FULL_VALUE_EFFECT).clamp(MIN_GROUP_VALUE, 1.0) as f32
}
