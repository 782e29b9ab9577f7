//! Changes to a tracked shard outside a step: assignments, removals, and restoring activities.

use super::age_queue::{AgeQueue, AgedIds, BLOCK_LEN};
use super::counts::Entry;
use super::row_ages::AgedRows;
use super::tracker::Tracker;
use crate::Result;
use crate::memory::{Accounting, Memory};
use crate::store::row_store::{ABSENT, RowStore, resolve_resident};
use crate::table::{Activity, AgeKey, Content, Population, TableContext};

impl<'m> Tracker<'m> {
    /// [`RowStore::assign`], which admits `ids` and counts as their update. It also accepts the contents that hold an
    /// activity.
    pub(crate) fn assign(
        &mut self,
        table: &TableContext<'m>,
        store: &mut dyn RowStore<'m>,
        content: Content,
        (ids, rows): (&[u64], &[f32]),
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        self.discard_selection();
        let width = table.layout.width(content);
        if !content.has_activity() {
            return ids
                .chunks(BLOCK_LEN)
                .zip(rows.chunks(BLOCK_LEN * width))
                .try_for_each(|block| self.assign_block(table, store, content, block, memory).map(drop));
        }
        for (ids, rows) in ids.chunks(BLOCK_LEN).zip(rows.chunks(BLOCK_LEN * width)) {
            for (id, row) in ids.chunks(1).zip(rows.chunks(width)).filter(|_| content == Content::TrackedRecord) {
                if Activity::read_from(row).apply_expiry(self.ages.first_live_step).is_row() {
                    let record = &row[..width - Activity::WIDTH];
                    let new_row_count = self.assign_block(table, store, Content::Record, (id, record), memory)?;
                    self.ages.counters.admitted = self.ages.counters.admitted.saturating_add(new_row_count as u64);
                }
            }
            let activities = rows.chunks(width).map(Activity::read_from);
            memory.with_accounting(Accounting::Overcommit, |memory| {
                self.restore_activities(table, store, ids, activities, memory)
            })?;
        }
        Ok(())
    }

    /// Assigns up to [`BLOCK_LEN`] rows, and returns how many of them are new.
    fn assign_block(
        &mut self,
        table: &TableContext<'m>,
        store: &mut dyn RowStore<'m>,
        content: Content,
        (ids, rows): (&[u64], &[f32]),
        memory: &mut Memory<'m>,
    ) -> Result<usize> {
        let (slots, activity) = (&mut [ABSENT; BLOCK_LEN][..ids.len()], Activity::new_row(table.step));
        if self.ages.may_have_expired_rows() {
            AgedRows { ages: &mut self.ages, table, store }.resolve(ids, slots)?;
        }
        let old_row_count = store.row_count();
        // The rows that were inserted before an error are tracked too.
        let result = store.assign(table, content, ids, rows, memory);
        let row_count = store.row_count();
        resolve_resident(store, table, ids, slots)?;
        memory.with_accounting(Accounting::Overcommit, |memory| {
            self.ages.cover_slots(store.slot_count(), row_count - old_row_count, memory)?;
            for (&id, &slot) in ids.iter().zip(&*slots) {
                let Some(entry) = self.ages.get_entry_mut(slot) else { continue };
                if core::mem::replace(entry, Entry { id, activity }).activity.is_absent() {
                    self.counts.remove(id);
                    self.enqueue_id(Population::Rows, (id, activity), row_count, memory)?;
                }
            }
            result.map(|()| row_count - old_row_count)
        })
    }

    /// Sets the `activities` of up to [`BLOCK_LEN`] `ids`. A row's activity creates no row, and any other removes one.
    fn restore_activities(
        &mut self,
        table: &TableContext<'m>,
        store: &mut dyn RowStore<'m>,
        ids: &[u64],
        activities: impl Iterator<Item = Activity>,
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        let slots = &mut [ABSENT; BLOCK_LEN][..ids.len()];
        ids.iter().for_each(|&id| self.counts.prefetch_id(id));
        AgedRows { ages: &mut self.ages, table, store }.resolve(ids, slots)?;
        for ((&id, &slot), saved) in ids.iter().zip(&*slots).zip(activities) {
            // A reader's snapshot can have rows from after its header's step.
            let step = saved.step().min(table.step);
            let is_live = !saved.is_row() || AgeKey::new(id, step) >= self.cutoff;
            let activity = if is_live { Activity::new(saved.count(), step) } else { Activity::ABSENT };
            let activity = activity.apply_expiry(self.ages.first_live_step);
            let entry = self.ages.get_entry_mut(slot).filter(|entry| entry.activity.is_row());
            let (population, previous) = match (entry, activity.is_row()) {
                (Some(entry), true) => (Population::Rows, core::mem::replace(&mut entry.activity, activity)),
                (None, true) => continue,
                (entry, false) => {
                    if entry.is_some() {
                        AgedRows { ages: &mut self.ages, table, store }.remove_row(id, slot)?;
                    }
                    (Population::Counts, self.counts.update(id, |_| activity, memory)?.0)
                }
            };
            if activity.is_absent() || (population == Population::Counts && self.settings.min_count == 1) {
                continue;
            }
            if previous.is_absent() {
                self.enqueue_id(population, (id, activity), self.counts.len(), memory)?;
            } else if step < previous.step() {
                self.queues[population as usize].invalidate();
            }
        }
        Ok(())
    }

    /// Removes the rows and counts of `ids`.
    pub(crate) fn remove(&mut self, table: &TableContext<'m>, store: &mut dyn RowStore<'m>, ids: &[u64]) -> Result<()> {
        self.discard_selection();
        for ids in ids.chunks(BLOCK_LEN) {
            let (mut rows, slots) = (AgedRows { ages: &mut self.ages, table, store }, &mut [ABSENT; BLOCK_LEN]);
            rows.resolve(ids, &mut slots[..ids.len()])?;
            for (&id, &slot) in ids.iter().zip(&*slots) {
                if slot == ABSENT { self.counts.remove(id) } else { rows.remove_row(id, slot)? }
            }
        }
        Ok(())
    }

    /// Clears the eviction selection, because the table is about to change.
    fn discard_selection(&mut self) {
        self.next_cutoffs = Default::default();
        self.queues.iter_mut().for_each(AgeQueue::discard_listing);
    }
}
