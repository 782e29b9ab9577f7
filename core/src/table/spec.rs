//! A table's settings, and the validation of ids and rows against them.

use fearless_simd::Level;

use super::init::Init;
use super::layout::{Content, RowLayout};
use super::lifecycle::Lifecycle;
use crate::optim::Optimizer;
use crate::simd::dispatch;
use crate::{Result, ensure};

/// The key space of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    /// The ids `0..rows`.
    Ranged {
        /// The number of ids.
        rows: u64,
        /// How the ids are partitioned over servers.
        split: Split,
    },
    /// Every `u64`. Only rows that were written use memory.
    Hashed,
}

impl Keys {
    /// The number of ids of a ranged table; `None` for a hashed one.
    pub const fn rows(&self) -> Option<u64> {
        match self {
            Self::Ranged { rows, .. } => Some(*rows),
            Self::Hashed => None,
        }
    }
}

/// How a ranged table is partitioned over servers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Split {
    /// By id modulo the server count, which balances ids that are sorted by frequency.
    #[default]
    Interleaved,
    /// In contiguous ranges, of which the first `rows mod servers` are one row longer.
    Contiguous,
}

/// The settings of a table, excluding its name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TableSpec {
    /// The number of weights in a row.
    pub dim: usize,
    /// The key space.
    pub keys: Keys,
    /// The distribution of the initial values.
    pub init: Init,
    /// The seed which, with the table's name, an id and a column, determines an initial value.
    pub seed: u64,
    /// The optimizer that a step applies. It can be attached later.
    pub optimizer: Option<Optimizer>,
    /// The declaring worker's initial learning rate. It is the only setting that may differ between declarations.
    pub lr: f32,
    /// The admission, expiry and eviction of a hashed table's rows.
    pub lifecycle: Lifecycle,
}

impl TableSpec {
    /// The maximum `dim`.
    pub const MAX_DIM: usize = 1 << 20;

    /// A table with any `u64` as an id, and rows of `dim` weights that are initially zero.
    pub const fn hashed(dim: usize) -> Self {
        Self {
            dim,
            keys: Keys::Hashed,
            init: Init::Constant(0.0),
            seed: 0,
            optimizer: None,
            lr: 0.0,
            lifecycle: Lifecycle::NONE,
        }
    }

    /// A table with the ids `0..rows`, interleaved over servers, and rows of `dim` weights that are initially zero.
    pub const fn ranged(rows: u64, dim: usize) -> Self {
        Self { keys: Keys::Ranged { rows, split: Split::Interleaved }, ..Self::hashed(dim) }
    }

    /// Sets the distribution of the initial values to `init`.
    #[must_use]
    pub const fn init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// Sets the `seed` of the initial values.
    #[must_use]
    pub const fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets the `optimizer` and its initial learning rate `lr`.
    #[must_use]
    pub fn optimizer(self, optimizer: impl Into<Optimizer>, lr: f32) -> Self {
        self.with_optimizer(optimizer.into(), lr)
    }

    /// The `const` form of [`optimizer`](Self::optimizer).
    #[must_use]
    pub const fn with_optimizer(self, optimizer: Optimizer, lr: f32) -> Self {
        Self { optimizer: Some(optimizer), lr, ..self }
    }

    /// Sets [`Lifecycle::min_count`]: an id gets a row once it has had a gradient in `min_count` steps.
    #[must_use]
    pub const fn min_count(self, min_count: u32) -> Self {
        Self { lifecycle: Lifecycle { min_count, ..self.lifecycle }, ..self }
    }

    /// Sets [`Lifecycle::ttl_steps`]: a row is removed after `ttl_steps` steps without a gradient or assignment.
    #[must_use]
    pub const fn ttl_steps(self, ttl_steps: u64) -> Self {
        Self { lifecycle: Lifecycle { ttl_steps: Some(ttl_steps), ..self.lifecycle }, ..self }
    }

    /// Sets [`Lifecycle::max_rows`]: rows beyond `max_rows` are removed, least recently updated first.
    #[must_use]
    pub const fn max_rows(self, max_rows: u64) -> Self {
        Self { lifecycle: Lifecycle { max_rows: Some(max_rows), ..self.lifecycle }, ..self }
    }

    /// Returns an error of kind `Invalid` if a setting is out of range.
    pub fn check(&self) -> Result<()> {
        let (dim, max_dim) = (self.dim, Self::MAX_DIM);
        ensure!(
            (1..=max_dim).contains(&dim),
            Invalid("dim is out of range"),
            "dim must be from 1 to {max_dim}, not {dim}"
        );
        self.init.check()?;
        self.lifecycle.check(self.keys == Keys::Hashed)?;
        self.optimizer.map_or(Ok(()), |optimizer| optimizer.check().and_then(|()| optimizer.check_lr(self.lr)))
    }

    /// The name of the first setting, other than `lr`, in which `other` differs. A missing optimizer matches any.
    pub fn find_difference(&self, other: &Self) -> Option<&'static str> {
        let optimizers_differ = self.optimizer.zip(other.optimizer).is_some_and(|(first, second)| first != second);
        [
            (self.dim != other.dim, "width"),
            (self.keys != other.keys, "key space"),
            (self.init != other.init, "initialiser"),
            (self.seed != other.seed, "seed"),
            (optimizers_differ, "optimizer"),
            (cfg!(feature = "lifecycle") && self.lifecycle != other.lifecycle, "min_count, ttl_steps or max_rows"),
        ]
        .into_iter()
        .find_map(|(differs, setting)| differs.then_some(setting))
    }

    /// The lengths of a row's parts. For a custom optimizer, the state length is reported as 0.
    pub const fn layout(&self) -> RowLayout {
        match &self.optimizer {
            None => RowLayout { dim: self.dim, state: 0, stamp: 0 },
            Some(optimizer) => {
                RowLayout { dim: self.dim, state: optimizer.state_len(self.dim), stamp: optimizer.stamp_len() }
            }
        }
    }

    /// Fails if one of `ids` is outside the key space.
    pub(crate) fn check_ids(&self, level: Level, table_name: &str, ids: &[u64]) -> Result<()> {
        let Some(row_count) = self.keys.rows() else { return Ok(()) };
        let max_id = dispatch!(level, _ => ids.iter().fold(0, |max_id, &id| id.max(max_id)));
        let is_in_range = max_id < row_count || ids.is_empty();
        ensure!(
            is_in_range,
            OutOfRange("id out of range"),
            "id {max_id} is outside table {table_name}, which has {row_count} rows"
        );
        Ok(())
    }

    /// Fails if `rows`, which each have `width` floats and start with `content`, contain a value that is not finite or a
    /// negative accumulator.
    pub(crate) fn check_values(
        &self,
        level: Level,
        table_name: &str,
        layout: RowLayout,
        (content, width): (Content, usize),
        rows: &[f32],
    ) -> Result<()> {
        if content == Content::Activity {
            return Ok(());
        }
        let value_count = layout.width(content).min(layout.width(Content::WithState));
        let optimizer = self.optimizer.filter(|_| value_count > layout.dim);
        let accumulator = optimizer.map_or(0..0, |optimizer| optimizer.locate_accumulator(layout.dim).0);
        // With no stamp to skip and no accumulator to check, the array is treated as one row.
        let is_uniform = value_count == width && accumulator.is_empty();
        let (width, value_count) = if is_uniform { (rows.len().max(1), rows.len()) } else { (width, value_count) };
        // Non-negative floats are ordered like their bits, and negative floats have the largest bits.
        let (mut max_abs_bits, mut max_accumulator_bits) = (0, 0);
        dispatch!(level, _ => for row in rows.chunks_exact(width) {
            max_abs_bits = row[..value_count].iter().fold(max_abs_bits, |max, x| max.max(x.abs().to_bits()));
            let accumulators = row[layout.dim..][accumulator.clone()].iter();
            max_accumulator_bits = accumulators.fold(max_accumulator_bits, |max, x| max.max(x.to_bits()));
        });
        ensure!(
            f32::from_bits(max_abs_bits).is_finite(),
            NotFinite("an assigned value is not finite"),
            "table {table_name}: an assigned value is not finite"
        );
        let is_non_negative = f32::from_bits(max_accumulator_bits) >= 0.0;
        ensure!(
            is_non_negative,
            Invalid("a sum of squares is negative"),
            "table {table_name}: a sum of squares in a row's state is negative"
        );
        Ok(())
    }
}
