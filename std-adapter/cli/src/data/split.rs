//! Assigns rows to the training, validation and test subsets by a seeded hash of their index.

use super::random::Random;

/// The fraction of the training rows that is reserved for validation.
const VALIDATION_FRACTION: f64 = 0.1;
/// Caps the validation subset. This many rows are sufficient to compare two epochs.
const MAX_VALIDATION_ROWS: f64 = 100_000.0;

/// A subset of the rows of a dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subset {
    Training,
    Validation,
    Test,
}

/// Compares a hash of a row's index, in `0..1`, with two thresholds.
#[derive(Clone, Copy)]
pub(super) struct Split {
    random: Random,
    test_threshold: f64,
    validation_threshold: f64,
}

impl Split {
    /// Assigns the fraction `holdout` of the rows to the test subset, and the others to the training subset.
    pub(super) fn new(seed: u64, holdout: f64) -> Self {
        Self { random: Random::new(seed, "split"), test_threshold: holdout, validation_threshold: holdout }
    }

    /// Moves [`VALIDATION_FRACTION`] of the training rows, up to about [`MAX_VALIDATION_ROWS`], to the validation
    /// subset. `row_count` is the number of rows in all subsets.
    pub(super) fn reserve_validation_rows(&mut self, row_count: u64) {
        let fraction = (VALIDATION_FRACTION * (1.0 - self.test_threshold)).min(MAX_VALIDATION_ROWS / row_count as f64);
        self.validation_threshold = self.test_threshold + fraction;
    }

    #[inline]
    pub(super) fn get_subset(&self, row_index: u64) -> Subset {
        match self.random.get_f64(row_index) {
            value if value < self.test_threshold => Subset::Test,
            value if value < self.validation_threshold => Subset::Validation,
            _ => Subset::Training,
        }
    }
}
