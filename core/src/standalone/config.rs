//! The settings and memory requirement of a standalone table.

use core::fmt;

use fearless_simd::Level;

use crate::dedup::GradientSums;
use crate::memory::{bytes_for, sum_sizes};
use crate::optim::CustomOptimizer;
use crate::store::HostStore;
use crate::table::{Content, RowLayout, ShardPlacement, TableSpec};

/// The number of rows that a save or load copies at a time.
pub(super) const TRANSFER_ROWS: usize = if cfg!(target_pointer_width = "64") { 16 } else { 1 };

/// The number of floats that a save or load copies at a time, for a table of `spec` whose rows have `layout`.
pub(super) const fn count_transfer_floats(spec: &TableSpec, layout: RowLayout) -> usize {
    layout.width(Content::select_record(spec.lifecycle.is_enabled())).saturating_mul(TRANSFER_ROWS)
}

/// The settings of a standalone [`Table`](crate::standalone::Table).
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct TableConfig<'m> {
    /// The table's settings and initial learning rate.
    pub spec: TableSpec,
    /// The capacity of a hashed table, in rows. With `min_count` it can also hold this many counts.
    pub max_rows: usize,
    /// The maximum number of ids in one push, and of distinct ids in one step; from 1 to 2²⁸.
    pub max_ids: usize,
    /// The vector instructions to use, which change no result. The default is `Level::baseline()`.
    pub level: Level,
    /// The optimizers that `Optimizer::Custom` can select. The default is none.
    pub custom_optimizers: &'m [&'m dyn CustomOptimizer],
}

impl<'m> TableConfig<'m> {
    /// The settings of a table of `spec`, with the limits `max_rows` and `max_ids`.
    pub const fn new(spec: TableSpec, max_rows: usize, max_ids: usize) -> Self {
        Self { spec, max_rows, max_ids, level: Level::baseline(), custom_optimizers: &[] }
    }

    /// Sets [`level`](Self::level).
    #[must_use]
    pub const fn with_level(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// Sets [`custom_optimizers`](Self::custom_optimizers).
    #[must_use]
    pub const fn with_custom_optimizers(self, custom_optimizers: &'m [&'m dyn CustomOptimizer]) -> Self {
        Self { custom_optimizers, ..self }
    }

    /// The caller-provided bytes that the table uses with a `HostStore`.
    ///
    /// A custom optimizer needs at most `bytes_for::<f32>(rows * state_len) + bytes_for::<f32>(16 * state_len)` more.
    pub const fn storage_bytes(&self) -> usize {
        sum_sizes([
            HostStore::storage_bytes(&self.spec, self.placement().max_rows),
            GradientSums::storage_bytes(self.max_ids, self.spec.dim),
            bytes_for::<u32>(self.max_ids),
            bytes_for::<f32>(count_transfer_floats(&self.spec, self.spec.layout())),
        ])
    }

    pub(super) const fn placement(&self) -> ShardPlacement {
        ShardPlacement::new(self.spec.keys, 0, 1, self.max_rows)
    }
}

impl fmt::Debug for TableConfig<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut output = f.debug_struct("TableConfig");
        output
            .field("spec", &self.spec)
            .field("max_rows", &self.max_rows)
            .field("max_ids", &self.max_ids)
            .finish_non_exhaustive()
    }
}
