//! The operations on the set of rows, which only a store that holds its whole shard supports.

use core::task::Poll;

use super::harness::Harness;
use super::model::{MAX_BATCH_LEN, MAX_ROWS};
use crate::optim::Rates;
use crate::store::row_store::{ABSENT, RowStore, ScanFilter, UNSTABLE_CURSOR};
use crate::store::shard::Shard;
use crate::table::Keys;
use crate::{ErrorKind, Result, ensure, error};

/// The number of pages after which a scan is considered endless.
const MAX_PAGES: usize = 1 << 16;

impl<'m, S: RowStore<'m>> Harness<'m, S> {
    /// Removes a batch, which may have duplicates and ids without a row.
    pub(super) fn remove_random_rows(&mut self) -> Result<()> {
        let mut batch = self.sample_batch(false);
        self.shard.store.remove(&self.shard.table, &batch.ids)?;
        batch.indices.iter().for_each(|&index| self.model[index].is_written = false);
        self.resolve_batch(&mut batch)?;
        ensure!(batch.slots.iter().all(|&slot| slot == ABSENT), Mismatch, "remove: a removed id still has a slot");
        Ok(())
    }

    pub(super) fn clear_dirty_flags(&mut self) -> Result<()> {
        self.model.iter_mut().for_each(|row| row.is_dirty = false);
        self.shard.store.clear_dirty(&mut self.memory)
    }

    pub(super) fn clear_rows(&mut self) -> Result<()> {
        self.model.iter_mut().for_each(|row| row.is_written = false);
        self.shard.restore_timeline(&Rates { timeline: Default::default(), skip: 0, rates: &[] })
    }

    /// Checks `row_count`, and that a scan with `filter` lists each matching row once. With `inserts_rows`, it inserts
    /// rows between pages.
    pub(super) fn check_scan(&mut self, filter: ScanFilter, inserts_rows: bool) -> Result<()> {
        let (actual, expected) = (self.shard.store.row_count(), self.model.iter().filter(|row| row.is_written).count());
        ensure!(actual == expected, Mismatch, "row_count: got {actual}, expected {expected}");
        let is_match = |row: &super::model::ModelRow| row.is_written && (filter == ScanFilter::All || row.is_dirty);
        let is_required: [bool; MAX_ROWS] = core::array::from_fn(|index| is_match(&self.model[index]));
        let (mut visit_counts, mut next_cursor, mut may_repeat) = ([0; MAX_ROWS], Some(0), false);
        for _ in 0..MAX_PAGES {
            let Some(cursor) = next_cursor else { break };
            if inserts_rows {
                let mut batch = self.sample_batch(false);
                self.insert_batch(&mut batch)?;
                may_repeat |= cursor & UNSTABLE_CURSOR != 0;
            }
            let ids = &mut [0; MAX_BATCH_LEN][..1 + self.sample_below(MAX_BATCH_LEN)];
            let page = self.shard.store.scan(filter, cursor, ids)?;
            for &id in ids.get(..page.id_count).ok_or_else(|| error!(Mismatch, "scan: id_count exceeds the buffer"))? {
                let index = self.model.iter().position(|row| row.id == id && is_match(row));
                visit_counts[index.ok_or_else(|| error!(Mismatch, "scan: id {id} does not match {filter:?}"))?] += 1;
            }
            next_cursor = page.next_cursor;
        }
        ensure!(next_cursor.is_none(), Mismatch, "scan: no end after {MAX_PAGES} pages");
        for ((row, count), is_required) in self.model.iter().zip(visit_counts).zip(is_required) {
            let is_valid = (count > 0 || !is_required) && (count <= 1 || may_repeat);
            ensure!(is_valid, Mismatch, "scan: id {} was listed {count} times for {filter:?}", row.id);
        }
        Ok(())
    }

    /// Fills the store, and checks that it rejects one more id: as `Full` if it is hashed, and otherwise as
    /// `OutOfRange`.
    pub(super) fn check_limits(&mut self) -> Result<()> {
        let is_hashed = self.shard.table.spec.keys == Keys::Hashed;
        let Shard { table, store, .. } = &mut self.shard;
        if is_hashed {
            let free_count = MAX_ROWS - store.row_count();
            check_error_kind("reserve", store.reserve(table, free_count + 1, &mut self.memory), ErrorKind::Full)?;
            store.reserve(table, free_count, &mut self.memory)?;
        }
        (0..MAX_ROWS).try_for_each(|index| self.insert_batch(&mut self.create_batch([index])))?;
        let Shard { table, store, .. } = &mut self.shard;
        if is_hashed {
            return check_error_kind(
                "insert",
                store.insert(table, &[1 << 20], &mut [ABSENT], &mut self.memory),
                ErrorKind::Full,
            );
        }
        // Id 0 belongs to another shard, and the other id is outside the key space.
        [0, u64::MAX].into_iter().try_for_each(|id| match store.resolve(table, &[id], &mut [0]) {
            Poll::Ready(result) => check_error_kind("resolve", result, ErrorKind::OutOfRange),
            Poll::Pending => Err(error!(Mismatch, "resolve: id {id} is pending, expected OutOfRange")),
        })
    }
}

fn check_error_kind(method: &str, result: Result<()>, expected: ErrorKind) -> Result<()> {
    let actual = result.map_err(|error| error.kind());
    ensure!(actual == Err(expected), Mismatch, "{method}: got {actual:?}, expected {expected:?}");
    Ok(())
}
