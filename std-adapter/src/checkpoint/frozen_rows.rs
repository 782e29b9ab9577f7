//! Lookups in one table of one save, whether it is memory-mapped or was read into memory.

use std::sync::Arc;

use embersync_core::checkpoint::{Frozen, MissingRows, TableHeader};
use embersync_core::memory::Memory;

use super::directory::ReadLock;
use super::mapped::MappedRows;
use super::reader::Checkpoint;
use super::repeats::{BLOCK_LEN, look_up_skipping_repeats};
use super::saved::SavedTable;
use crate::{Level, Result, error, huge_pages};

/// The immutable rows of one saved table.
pub(crate) struct FrozenRows {
    pub(crate) header: TableHeader,
    pub(crate) row_count: u64,
    storage: Storage,
}

#[allow(clippy::large_enum_variant, reason = "a table has one value of this type")]
enum Storage {
    Memory(Frozen<'static>),
    Mapped {
        mapped_rows: MappedRows,
        missing_rows: MissingRows,
        /// Prevents pruning: a mapped file that another host deletes from a network file system cannot be read.
        _lock: Arc<ReadLock>,
    },
}

impl FrozenRows {
    /// Maps `table`, which belongs to `checkpoint`, or reads it into memory if its format has no index.
    pub(crate) fn open(checkpoint: &Checkpoint, table: &SavedTable<'_>) -> Result<Self> {
        let Some(mapped_rows) = table.map_rows()? else { return Self::read_into_memory(table) };
        let missing_rows = MissingRows::new(&table.header, Level::new())?;
        let storage = Storage::Mapped { mapped_rows, missing_rows, _lock: Arc::clone(&checkpoint.lock) };
        Ok(Self { header: table.header.clone(), row_count: table.len(), storage })
    }

    pub(super) fn read_into_memory(table: &SavedTable<'_>) -> Result<Self> {
        let mut memory = Memory::growable(huge_pages::create_inheritable_heap());
        let max_rows = table.len().try_into().unwrap_or(usize::MAX);
        let mut frozen = Frozen::new(&table.header, max_rows, Level::new(), &mut memory)?;
        table.read_weights(|ids, weights| frozen.insert(ids, weights, &mut memory))?;
        Ok(Self { header: table.header.clone(), row_count: table.len(), storage: Storage::Memory(frozen) })
    }

    /// Reads the weights of `ids` into `rows`. An id without a row reads as zeros if `or_zero`.
    pub(crate) fn pull(&self, ids: &[u64], or_zero: bool, rows: &mut [f32]) -> Result<()> {
        let (mapped_rows, missing_rows) = match &self.storage {
            Storage::Memory(frozen) => return frozen.pull(ids, or_zero, rows),
            Storage::Mapped { mapped_rows, missing_rows, .. } => (mapped_rows, missing_rows),
        };
        missing_rows.check_lookup(ids, rows)?;
        look_up_skipping_repeats(ids, self.header.spec.dim, rows, |ids, rows| {
            let is_present = &mut [false; BLOCK_LEN][..ids.len()];
            mapped_rows.gather_weights(ids, rows, is_present)?;
            missing_rows.fill_rows(ids, is_present, or_zero, rows);
            Ok(())
        })
    }

    /// Returns whether each of `ids` has a row.
    pub(crate) fn contains(&self, ids: &[u64]) -> Result<Vec<bool>> {
        let mut is_present = vec![false; ids.len()];
        match &self.storage {
            Storage::Memory(frozen) => frozen.find_ids(ids, &mut is_present)?,
            Storage::Mapped { mapped_rows, missing_rows, .. } => {
                missing_rows.check_ids(ids)?;
                mapped_rows.find_ids(ids, &mut is_present)?;
            }
        }
        Ok(is_present)
    }

    /// Returns the ids of all rows, in unspecified order.
    pub(crate) fn list_ids(&self) -> Result<Vec<u64>> {
        let (mut all_ids, row_count) = (Vec::new(), self.row_count);
        all_ids
            .try_reserve_exact(row_count.try_into().unwrap_or(usize::MAX))
            .map_err(|_| error!(Full, "out of memory: cannot list {row_count} ids of table {}", self.header.name))?;
        let append_ids = &mut |ids: &[u64]| {
            all_ids.extend_from_slice(ids);
            Ok(())
        };
        match &self.storage {
            Storage::Memory(frozen) => frozen.scan_ids(append_ids)?,
            Storage::Mapped { mapped_rows, .. } => mapped_rows.scan_ids(append_ids)?,
        }
        Ok(all_ids)
    }
}
