//! Removing rows, and listing what has changed in a shard since a mark, for incremental saves.

use core::num::NonZeroU64;

#[cfg(feature = "alloc")]
use super::change_log::ChangeLog;
use super::row_store::{RowStore, ScanFilter, ScanPage};
use super::shard::Shard;
use crate::Result;
use crate::memory::Memory;
use crate::optim::{Rates, Timeline};

/// The ids that a listing returns. The discriminants are part of the protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum ListFilter {
    /// The ids of all written rows.
    #[default]
    All = 0,
    /// The ids of the rows that were inserted, updated or assigned since the mark.
    Changed = 1,
    /// The ids that were removed since the mark. They may repeat, and may have rows again, which are then `Changed`.
    Removed = 2,
    /// The ids that have a count below the table's `min_count`, and no row. No step may be applied during the listing.
    Counted = 3,
}

impl<'m, S: RowStore<'m>> Shard<'m, S> {
    /// Removes the rows of `ids`, ignoring ids that have none. Slots that were resolved earlier become invalid.
    pub(crate) fn remove(&mut self, ids: &[u64]) -> Result<()> {
        self.changes.record_removed(ids, self.store.row_count());
        match self.tracker.get_mut() {
            Some(tracker) => tracker.remove(&self.table, &mut self.store, ids),
            None => self.store.remove(&self.table, ids),
        }
    }

    /// Sets `mark`, from which changes are listed. The shard keeps no mark if `memory` is not a heap, or if its store
    /// cannot track changes.
    pub(crate) fn set_mark(&mut self, _mark: NonZeroU64, _memory: &mut Memory<'m>) {
        self.changes.discard_mark();
        #[cfg(feature = "alloc")]
        if _memory.heap().is_some() {
            // Tracking must not make a step fail that would otherwise fit in the budget.
            let changes = _memory.with_accounting(crate::memory::Accounting::Overcommit, |memory| -> Result<_> {
                self.store.clear_dirty(memory)?;
                let horizon = self.table.spec.optimizer.map_or(0, |optimizer| optimizer.horizon() as usize);
                let (removed_ids, mut learning_rates) = (memory.buffer(usize::MAX)?, memory.buffer(horizon)?);
                learning_rates.reserve(horizon)?;
                Ok(ChangeLog { mark: Some(_mark), removed_ids, learning_rates })
            });
            self.changes = changes.unwrap_or(ChangeLog::new());
        }
    }

    /// Up to `max_rates` logged learning rates from index `skip`, with the table's step and the number of logged rates.
    pub(crate) fn read_rates_since_mark(&self, skip: u32, max_rates: usize) -> Rates<'_> {
        let logged_rates = &*self.changes.learning_rates;
        let timeline = Timeline { step: self.table.step, rates: logged_rates.len() as u32, ..Timeline::default() };
        let remaining = logged_rates.get(skip as usize..).unwrap_or_default();
        Rates { timeline, skip, rates: &remaining[..remaining.len().min(max_rates)] }
    }

    /// An upper bound of the number of ids that match `filter`.
    pub(crate) fn bound_id_count(&self, filter: ListFilter) -> usize {
        match filter {
            ListFilter::Removed => self.changes.removed_ids.len(),
            ListFilter::Counted => self.tracker.get().map_or(0, |tracker| tracker.bound_counted_ids()),
            _ => self.store.row_count(),
        }
    }

    /// Writes the next ids that match `filter` to the start of `ids`, as [`RowStore::scan`] does. Without a mark, every
    /// row is changed and none is removed.
    pub(crate) fn scan(&self, filter: ListFilter, cursor: u64, ids: &mut [u64]) -> Result<ScanPage> {
        match (filter, self.changes.mark) {
            (ListFilter::Removed, _) => {
                let start = usize::try_from(cursor).unwrap_or(usize::MAX);
                let remaining = self.changes.removed_ids.get(start..).unwrap_or_default();
                let id_count = remaining.len().min(ids.len());
                ids[..id_count].copy_from_slice(&remaining[..id_count]);
                Ok(ScanPage { id_count, next_cursor: (id_count < remaining.len()).then(|| cursor + id_count as u64) })
            }
            (ListFilter::Counted, _) => Ok(match self.tracker.get() {
                Some(tracker) => tracker.scan_counts(cursor, ids),
                None => ScanPage { id_count: 0, next_cursor: None },
            }),
            (ListFilter::Changed, Some(_)) => self.scan_live_rows(ScanFilter::Dirty, cursor, ids),
            _ => self.scan_live_rows(ScanFilter::All, cursor, ids),
        }
    }

    fn scan_live_rows(&self, filter: ScanFilter, cursor: u64, ids: &mut [u64]) -> Result<ScanPage> {
        let mut page = self.store.scan(filter, cursor, ids)?;
        if let Some(tracker) = self.tracker.get() {
            page.id_count = tracker.retain_live_ids(&self.table, &self.store, &mut ids[..page.id_count])?;
        }
        Ok(page)
    }
}
