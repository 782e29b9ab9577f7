//! The part of a lookup in a stored table that does not depend on where its rows are.

use fearless_simd::Level;

use super::header::TableHeader;
use crate::Result;
use crate::table::{Content, PositionMask, ShardPlacement, TableContext, check_shape};

/// Validates the ids of a lookup in a stored table, and computes the weights of those that have no row.
#[derive(Debug)]
pub struct MissingRows {
    table: TableContext<'static>,
    /// The factor by which weight decay has scaled a row that was never written.
    total_decay: f32,
}

impl MissingRows {
    /// The missing rows of the table with `header`. Fails if `header` is inconsistent.
    pub fn new(header: &TableHeader, level: Level) -> Result<Self> {
        header.check(&[])?;
        let placement = ShardPlacement::new(header.spec.keys, 0, 1, 0);
        let table = TableContext::new(header.name.clone(), &header.spec, placement, level);
        Ok(Self { table, total_decay: header.compute_total_decay() })
    }

    /// Fails with `OutOfRange` if one of `ids` is outside a ranged table.
    pub fn check_ids(&self, ids: &[u64]) -> Result<()> {
        self.table.spec.check_ids(self.table.level, &self.table.name, ids)
    }

    /// Like [`check_ids`](Self::check_ids), and fails with `Invalid` unless `rows` has the weights of one row per id.
    pub fn check_lookup(&self, ids: &[u64], rows: &[f32]) -> Result<()> {
        check_shape(&self.table.name, rows.len(), ids.len(), self.table.spec.dim)?;
        self.check_ids(ids)
    }

    /// Writes the rows in `rows` of those `ids` for which `is_present` is false: zeros if `or_zero`, and otherwise what
    /// the training job would have pulled.
    ///
    /// # Panics
    /// If `is_present` or `rows` does not have the length that `ids` requires.
    pub fn fill_rows(&self, ids: &[u64], is_present: &[bool], or_zero: bool, rows: &mut [f32]) {
        if !is_present.contains(&false) {
            return;
        }
        let (dim, block_len) = (self.table.spec.dim, PositionMask::MAX_LEN);
        let is_zero = or_zero || self.table.spec.lifecycle.hides_initial_values(Content::Weights);
        let blocks = ids.chunks(block_len).zip(is_present.chunks(block_len));
        for ((ids, is_present), mut rows) in blocks.zip(rows.chunks_mut(block_len * dim)) {
            let missing =
                PositionMask(is_present.iter().rfold(0, |bits, &is_present| bits << 1 | usize::from(!is_present)));
            if is_zero {
                missing.for_each(|position| rows[position * dim..][..dim].fill(0.0));
                continue;
            }
            self.table.initialize_weights(ids, missing, &mut rows, |rows, position| &mut rows[position * dim..][..dim]);
            for position in missing.filter(|_| self.total_decay != 1.0) {
                rows[position * dim..][..dim].iter_mut().for_each(|weight| *weight *= self.total_decay);
            }
        }
    }
}
