//! Generates the ids of the benchmark steps.

use clap::ValueEnum;
use embersync::{Result, error};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum IdPattern {
    /// Zipf(1.05), permuted over the table
    Zipf,
    /// Uniform over all rows
    Uniform,
    /// One id for the whole step
    Equal,
    /// Consecutive ids
    Sequential,
    /// Ids with a stride of 1,024
    Strided,
    /// Unseen ids, in a table that is initially empty
    New,
}

/// An unbounded sequence of ids in `0..row_count`.
pub(super) struct IdGenerator {
    pattern: IdPattern,
    row_count: u64,
    zipf: Zipf<f64>,
    random: SmallRng,
    generated_count: u64,
}

impl IdGenerator {
    pub(super) fn new(pattern: IdPattern, row_count: u64) -> Result<Self> {
        let zipf = Zipf::new(row_count as f64, 1.05).map_err(|cause| error!(Invalid, "--rows {row_count}: {cause}"))?;
        Ok(Self { pattern, row_count, zipf, random: SmallRng::seed_from_u64(0), generated_count: 0 })
    }

    /// Returns the next `len` ids, for one table in one step.
    pub(super) fn generate_batch(&mut self, len: usize) -> Vec<u64> {
        let (row_count, start) = (self.row_count, self.random.random_range(0..self.row_count));
        // Multiplying by a prime greater than `row_count` permutes the ids.
        let permute_id = |rank: u64| (u128::from(rank) * 0x9e37_79b9_7f4a_7c55 % u128::from(row_count)) as u64;
        let generate_id = |index| match self.pattern {
            IdPattern::Zipf => permute_id(self.random.sample(self.zipf) as u64),
            IdPattern::Uniform => self.random.random_range(0..row_count),
            IdPattern::Equal => start,
            IdPattern::Sequential => (start + index) % row_count,
            IdPattern::Strided => (start + index * 1024) % row_count,
            IdPattern::New => permute_id(self.generated_count + index),
        };
        let ids = (0..len as u64).map(generate_id).collect();
        self.generated_count += len as u64;
        ids
    }
}
