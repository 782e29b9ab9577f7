//! Scales the values of sparse entries, feature by feature.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::numeric::compress_outlier;

/// Bounds the size of a checkpoint's record. The most frequent features are listed.
const MAX_LISTED_FEATURES: usize = 1 << 14;
/// A feature is standardized if it has this many sampled values, in this fraction of the rows.
const MIN_STANDARDIZED_COUNT: u32 = 16;
const MIN_STANDARDIZED_FRACTION: f64 = 0.05;
/// Any other feature shares the default scale unless its own differs by this factor.
const MIN_SCALE_RATIO: f32 = 4.0;

/// The transform of one feature's values. Checkpoints store these field names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FeatureScale {
    id: u64,
    center: f32,
    scale: f32,
    /// Whether an entry also has the id `!id` with value 1, which distinguishes `center` from an absent entry.
    has_indicator: bool,
}

/// Calls `emit` with the ids and values of the entry `(id, value)`. `scales` is sorted by id, and a feature that it
/// does not list is divided by `default_scale`.
#[inline]
pub(super) fn encode_entry(
    (scales, default_scale): (&[FeatureScale], f32),
    (id, value): (u64, f32),
    mut emit: impl FnMut(u64, f32),
) {
    let default = FeatureScale { id, center: 0.0, scale: default_scale, has_indicator: false };
    let feature = scales.binary_search_by_key(&id, |feature| feature.id).map_or(default, |index| scales[index]);
    emit(id, compress_outlier((f64::from(value) - f64::from(feature.center)) / f64::from(feature.scale)));
    if feature.has_indicator {
        emit(!id, 1.0);
    }
}

/// The count, mean and sum of squared deviations of a sequence of numbers.
#[derive(Clone, Copy, Default)]
struct Moments {
    count: u32,
    mean: f64,
    squared_deviations: f64,
}

impl Moments {
    fn variance(self) -> f64 {
        self.squared_deviations / f64::from(self.count)
    }

    /// Returns the power of two that is nearest to the root mean square.
    fn compute_magnitude(self) -> f32 {
        let exponent = libm::log2(self.mean * self.mean + self.variance()) / 2.0;
        libm::exp2(exponent.round().clamp(-120.0, 120.0)) as f32
    }
}

/// Accumulates the non-zero values of each feature in a sample of rows.
#[derive(Default)]
pub(super) struct FeatureStatistics(HashMap<u64, Moments>);

impl FeatureStatistics {
    pub(super) fn add_entry(&mut self, id: u64, value: f32) {
        let moments = self.0.entry(id).or_default();
        let deviation = f64::from(value) - moments.mean;
        moments.count += 1;
        moments.mean += deviation / f64::from(moments.count);
        moments.squared_deviations += deviation * (f64::from(value) - moments.mean);
    }

    /// Returns the scales for [`encode_entry`], for a sample of `row_count` rows. The default is the median magnitude.
    pub(super) fn fit_scales(self, row_count: u32) -> (Vec<FeatureScale>, f32) {
        let mut features =
            Vec::from_iter(self.0.into_iter().map(|(id, moments)| (id, moments, moments.compute_magnitude())));
        let median_index = features.len() / 2;
        let default_scale = match features.is_empty() {
            true => 1.0,
            false => features.select_nth_unstable_by(median_index, |a, b| a.2.total_cmp(&b.2)).1.2,
        };
        let min_count = MIN_STANDARDIZED_COUNT.max((MIN_STANDARDIZED_FRACTION * f64::from(row_count)) as u32);
        let fit_scale = |(id, moments, magnitude): (u64, Moments, f32)| {
            let (mean, std, is_dense) =
                (moments.mean as f32, moments.variance().sqrt() as f32, moments.count >= row_count);
            let feature = if moments.count >= min_count && std.is_normal() && (is_dense || mean.abs() > 2.0 * std) {
                FeatureScale { id, center: mean, scale: std, has_indicator: !is_dense }
            } else if magnitude.max(default_scale) >= MIN_SCALE_RATIO * magnitude.min(default_scale) {
                FeatureScale { id, center: 0.0, scale: magnitude, has_indicator: false }
            } else {
                return None;
            };
            Some((moments.count, feature))
        };
        let mut scales = Vec::from_iter(features.into_iter().filter_map(fit_scale));
        scales.sort_unstable_by_key(|(count, feature)| (Reverse(*count), feature.id));
        scales.truncate(MAX_LISTED_FEATURES);
        scales.sort_unstable_by_key(|(_, feature)| feature.id);
        (scales.into_iter().map(|(_, feature)| feature).collect(), default_scale)
    }
}
