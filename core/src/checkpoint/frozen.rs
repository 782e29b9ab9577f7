//! Reading a stored table's weights without a job.

use core::fmt;

use fearless_simd::Level;

use super::header::TableHeader;
use super::missing_rows::MissingRows;
use crate::memory::Memory;
use crate::optim::{History, Rates};
use crate::simd::dispatch;
use crate::store::{ABSENT, HostStore, ID_BLOCK_LEN, ListFilter, RowStore, Shard};
use crate::table::{Content, RowsMut, ShardPlacement, TableContext, TableSpec};
use crate::{Result, ensure};

/// Converts stored rows to the weights that a pull would have returned.
pub struct Decoder<'m> {
    header: TableHeader,
    history: Option<History<'m>>,
    level: Level,
}

impl<'m> Decoder<'m> {
    /// A decoder for the table with `header` and all of its `learning_rates`. Fails if these are inconsistent.
    pub fn new(header: &TableHeader, learning_rates: &[f32], level: Level, memory: &mut Memory<'m>) -> Result<Self> {
        header.check(learning_rates)?;
        let (count, expected) = (learning_rates.len(), header.timeline.rates as usize);
        ensure!(
            count == expected,
            Corrupt("the checkpoint has the wrong number of learning rates"),
            "table {} has {count} learning rates, expected {expected}",
            header.name
        );
        let mut history = match header.spec.optimizer {
            Some(optimizer) if header.layout.stamp > 0 => History::new(&optimizer, 0, memory)?,
            _ => None,
        };
        let rates = Rates { timeline: header.timeline, skip: 0, rates: learning_rates };
        history.iter_mut().for_each(|history| history.restore(&rates));
        Ok(Self { header: header.clone(), history, level })
    }

    /// Overwrites the start of the stored `rows` with their current weights, and returns that part. Fails with
    /// `Corrupt` if a stamp is invalid.
    pub fn decode_weights<'a>(&self, rows: &'a mut [f32]) -> Result<&'a [f32]> {
        self.header.check_stamps(rows)?;
        let (layout, width) = (self.header.layout, self.header.width());
        let (dim, row_count) = (layout.dim, rows.len() / width);
        if let Some(history) = self.history.as_ref().map(History::view) {
            dispatch!(self.level, simd => for row in rows.chunks_exact_mut(width) {
                let stamp = self.header.read_stamp(row);
                let (weights, rest) = row.split_at_mut(dim);
                history.catch_up_weights_inline(simd, &stamp[..layout.stamp], weights, &rest[..layout.state]);
            });
        }
        if width > dim {
            (1..row_count).for_each(|index| rows.copy_within(index * width..index * width + dim, index * dim));
        }
        Ok(&rows[..row_count * dim])
    }
}

impl fmt::Debug for Decoder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder").field("header", &self.header).finish_non_exhaustive()
    }
}

/// A read-only table of a stored table's weights.
pub struct Frozen<'m> {
    shard: Shard<'m, HostStore<'m>>,
    missing_rows: MissingRows,
}

impl<'m> Frozen<'m> {
    /// An empty table with the settings of `header`, and capacity for `max_rows` rows if it is hashed.
    pub fn new(header: &TableHeader, max_rows: usize, level: Level, memory: &mut Memory<'m>) -> Result<Self> {
        let missing_rows = MissingRows::new(header, level)?;
        let spec = TableSpec { keys: header.spec.keys, ..TableSpec::hashed(header.spec.dim) };
        let table =
            TableContext::new(header.name.clone(), &spec, ShardPlacement::new(spec.keys, 0, 1, max_rows), level);
        let mut store = HostStore::new(&table, memory)?;
        store.presize_index(max_rows);
        Ok(Self { shard: Shard::new(table, store, memory)?, missing_rows })
    }

    /// Inserts the `weights` of `ids`, as a [`Decoder`] returns them. Fails if a length or an id is invalid.
    pub fn insert(&mut self, ids: &[u64], weights: &[f32], memory: &mut Memory<'m>) -> Result<()> {
        self.missing_rows.check_lookup(ids, weights)?;
        self.shard.assign(Content::Weights, ids, weights, memory)
    }

    /// Reads the weights of `ids` into `rows`. A row that was never written reads as zeros if `or_zero`, and otherwise
    /// as it would have in training. Fails if a length or an id is invalid.
    pub fn pull(&self, ids: &[u64], or_zero: bool, rows: &mut [f32]) -> Result<()> {
        self.missing_rows.check_lookup(ids, rows)?;
        for (ids, rows) in ids.chunks(ID_BLOCK_LEN).zip(rows.chunks_mut(ID_BLOCK_LEN * self.shard.table.spec.dim)) {
            let (slots, is_present) = (&mut [0; ID_BLOCK_LEN][..ids.len()], &mut [false; ID_BLOCK_LEN][..ids.len()]);
            self.resolve_ids(ids, slots, is_present)?;
            self.shard.gather(Content::WeightsOrZero, ids, slots, RowsMut::packed(rows))?;
            self.missing_rows.fill_rows(ids, is_present, or_zero, rows);
        }
        Ok(())
    }

    /// Sets each of `is_present` to whether the id at its index in `ids` has a row. Fails if an id is invalid.
    pub fn find_ids(&self, ids: &[u64], is_present: &mut [bool]) -> Result<()> {
        self.missing_rows.check_ids(ids)?;
        let mut blocks = ids.chunks(ID_BLOCK_LEN).zip(is_present.chunks_mut(ID_BLOCK_LEN));
        blocks.try_for_each(|(ids, is_present)| self.resolve_ids(ids, &mut [0; ID_BLOCK_LEN][..ids.len()], is_present))
    }

    fn resolve_ids(&self, ids: &[u64], slots: &mut [u32], is_present: &mut [bool]) -> Result<()> {
        self.shard.resolve(ids, slots)?;
        is_present.iter_mut().zip(slots).for_each(|(is_present, slot)| *is_present = *slot != ABSENT);
        Ok(())
    }

    /// Passes the id of every row to `visit_ids` once, in batches, and returns its first error.
    pub fn scan_ids(&self, visit_ids: &mut dyn FnMut(&[u64]) -> Result<()>) -> Result<()> {
        let (mut next_cursor, ids) = (Some(0), &mut [0; ID_BLOCK_LEN]);
        while let Some(cursor) = next_cursor {
            let page = self.shard.scan(ListFilter::All, cursor, ids)?;
            visit_ids(&ids[..page.id_count])?;
            next_cursor = page.next_cursor;
        }
        Ok(())
    }
}

impl fmt::Debug for Frozen<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frozen").field("table", &self.shard.table).finish_non_exhaustive()
    }
}
