//! The last-update step of each row, and the reclamation of expired rows.

use core::ops::Range;

use bytemuck::Zeroable;

use super::age_queue::{AgedIds, BLOCK_LEN};
use super::counts::Entry;
use crate::Result;
use crate::memory::{Memory, bytes_for};
use crate::simd::{CAN_PREFETCH, prefetch_line};
use crate::store::row_store::{ABSENT, RowStore, resolve_resident};
use crate::store::slab::Slab;
use crate::table::{Activity, AgeKey, LifecycleCounters, TableContext};

/// The number of consecutive slots whose entries form one row of the slab.
const GROUP_LEN: usize = 8;
/// The slots that a step sweeps for each new row. Expired rows then hold about 1/16 of the slots.
const SWEPT_SLOTS_PER_ROW: usize = 8;
/// The slots that a step sweeps if it has no new rows.
const MIN_SWEPT_SLOTS: usize = 32;

/// The id and last-update step of the row in each slot of a store.
pub(super) struct RowAges<'m> {
    entries: Slab<'m, Entry>,
    /// The number of groups that cover all slots in use.
    group_count: usize,
    /// The lowest last-update step that has not expired.
    pub(super) first_live_step: u64,
    /// A lower bound of the last-update steps of all stored rows.
    pub(super) min_stored_step: u64,
    /// Expired rows are counted when they are reclaimed.
    pub(super) counters: LifecycleCounters,
    /// The groups that the current pass of the sweep has yet to visit, and `first_live_step` at its start.
    unswept_groups: Range<usize>,
    sweep_start_step: u64,
    new_row_count: usize,
}

impl<'m> RowAges<'m> {
    /// Entries for up to `max_rows` slots, which are allocated at once unless it `is_growable`.
    pub(super) fn new(max_rows: usize, is_growable: bool, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self {
            entries: Slab::new(GROUP_LEN, (!is_growable).then_some(max_rows.div_ceil(GROUP_LEN)), memory)?,
            group_count: 0,
            first_live_step: 0,
            min_stored_step: 0,
            counters: LifecycleCounters::default(),
            unswept_groups: 0..0,
            sweep_start_step: 0,
            new_row_count: 0,
        })
    }

    pub(super) const fn storage_bytes(max_rows: usize) -> usize {
        bytes_for::<[Entry; GROUP_LEN]>(max_rows.div_ceil(GROUP_LEN))
    }

    /// Clears all rows and counters, for a table whose rows expire below `first_live_step`.
    pub(super) fn clear(&mut self, first_live_step: u64) {
        (0..self.group_count).for_each(|group| self.entries.get_row_mut(group as u32).fill(Entry::zeroed()));
        (self.group_count, self.unswept_groups, self.counters) = (0, 0..0, LifecycleCounters::default());
        (self.first_live_step, self.min_stored_step, self.sweep_start_step) =
            (first_live_step, first_live_step, first_live_step);
    }

    /// Adds entries for all slots below `slot_count`, into which `new_row_count` rows were inserted.
    pub(super) fn cover_slots(
        &mut self,
        slot_count: usize,
        new_row_count: usize,
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        self.entries.reserve(slot_count.div_ceil(GROUP_LEN), memory)?;
        self.group_count = self.group_count.max(slot_count.div_ceil(GROUP_LEN));
        self.new_row_count = self.new_row_count.saturating_add(new_row_count);
        Ok(())
    }

    /// The entry of `slot`; `None` for [`ABSENT`], or another slot that was never in use.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn get_entry(&self, slot: u32) -> Option<&Entry> {
        let (group, offset) = (slot as usize / GROUP_LEN, slot as usize % GROUP_LEN);
        (slot != ABSENT && group < self.group_count)
            .then(|| &self.entries.get_sized_row(group as u32, GROUP_LEN)[offset])
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn get_entry_mut(&mut self, slot: u32) -> Option<&mut Entry> {
        let (group, offset) = (slot as usize / GROUP_LEN, slot as usize % GROUP_LEN);
        (slot != ABSENT && group < self.group_count)
            .then(|| &mut self.entries.get_sized_row_mut(group as u32, GROUP_LEN)[offset])
    }

    /// The activity of the row in `slot`, even if it has expired.
    #[inline(always)]
    pub(super) fn get_activity(&self, slot: u32) -> Activity {
        self.get_entry(slot).map_or(Activity::ABSENT, |entry| entry.activity)
    }

    #[inline(always)]
    pub(super) fn prefetch_entries(&self, slots: &[u32]) {
        let entries = slots.iter().filter(|_| CAN_PREFETCH).filter_map(|&slot| self.get_entry(slot));
        entries.for_each(|entry| prefetch_line(entry));
    }

    fn count_removed_rows(&mut self, expired: u64, evicted: u64) {
        self.counters = self.counters + LifecycleCounters { admitted: 0, expired, evicted };
    }

    /// Whether the store may hold rows that have expired.
    pub(super) fn may_have_expired_rows(&self) -> bool {
        self.min_stored_step < self.first_live_step
    }

    /// Replaces the slots of expired rows with [`ABSENT`].
    pub(super) fn hide_expired_rows(&self, slots: &mut [u32]) {
        if !self.may_have_expired_rows() {
            return;
        }
        let mut activities = [&Activity::ABSENT; BLOCK_LEN];
        for slots in slots.chunks_mut(BLOCK_LEN) {
            for (&slot, activity) in slots.iter().zip(&mut activities) {
                *activity = self.get_entry(slot).map_or(&Activity::ABSENT, |entry| &entry.activity);
                prefetch_line(*activity);
            }
            for (slot, activity) in slots.iter_mut().zip(&activities) {
                *slot = if activity.step() < self.first_live_step { ABSENT } else { *slot };
            }
        }
    }

    /// The number of expired rows that are still stored. It reads every entry.
    pub(super) fn count_expired_rows(&self) -> usize {
        let entries = self.iter_entries().take_while(|_| self.may_have_expired_rows());
        entries.filter(|entry| entry.activity.has_expired(self.first_live_step)).count()
    }

    fn iter_entries(&self) -> impl Iterator<Item = &Entry> {
        (0..self.group_count).flat_map(|group| self.entries.get_sized_row(group as u32, GROUP_LEN))
    }
}

/// A shard's rows, with their ages.
pub(super) struct AgedRows<'a, 'm> {
    pub(super) ages: &'a mut RowAges<'m>,
    pub(super) table: &'a TableContext<'m>,
    pub(super) store: &'a mut dyn RowStore<'m>,
}

impl AgedRows<'_, '_> {
    /// Sets `slots` to those of `ids`. Their expired rows are reclaimed first.
    pub(super) fn resolve(&mut self, ids: &[u64], slots: &mut [u32]) -> Result<()> {
        resolve_resident(self.store, self.table, ids, slots)?;
        if !self.ages.may_have_expired_rows() {
            return Ok(());
        }
        for (&id, slot) in ids.iter().zip(slots) {
            let activity = self.ages.get_activity(*slot);
            if activity.has_expired(self.ages.first_live_step) {
                self.remove_row(id, *slot)?;
                self.ages.count_removed_rows(1, 0);
            }
            // An earlier occurrence of the id may have removed its row.
            *slot = if activity.apply_expiry(self.ages.first_live_step).is_row() { *slot } else { ABSENT };
        }
        Ok(())
    }

    /// Removes the row of `id`, which is in `slot`.
    pub(super) fn remove_row(&mut self, id: u64, slot: u32) -> Result<()> {
        self.ages.get_entry_mut(slot).into_iter().for_each(|entry| *entry = Entry::zeroed());
        self.store.remove(self.table, &[id])
    }

    /// Reclaims the expired rows in the next slots, in proportion to the rows that were inserted since the last call.
    pub(super) fn advance_sweep(&mut self) -> Result<()> {
        let slot_count = core::mem::take(&mut self.ages.new_row_count).saturating_mul(SWEPT_SLOTS_PER_ROW);
        let mut group_count = (slot_count.max(MIN_SWEPT_SLOTS) / GROUP_LEN).min(self.ages.group_count);
        while group_count > 0 && self.ages.may_have_expired_rows() {
            if self.ages.unswept_groups.is_empty() {
                (self.ages.unswept_groups, self.ages.sweep_start_step) =
                    (0..self.ages.group_count, self.ages.first_live_step);
            }
            let Range { start, end } = self.ages.unswept_groups;
            let next_start = end.min(start + group_count);
            self.reclaim_groups(start..next_start)?;
            (self.ages.unswept_groups.start, group_count) = (next_start, group_count - (next_start - start));
            if next_start == end {
                self.ages.min_stored_step = self.ages.min_stored_step.max(self.ages.sweep_start_step);
            }
        }
        Ok(())
    }

    /// Reclaims every expired row.
    pub(super) fn reclaim_all(&mut self) -> Result<()> {
        self.reclaim_groups(0..self.ages.group_count)?;
        self.ages.min_stored_step = self.ages.first_live_step;
        Ok(())
    }

    fn reclaim_groups(&mut self, groups: Range<usize>) -> Result<()> {
        let (ids, mut id_count, first_live_step) = (&mut [0; BLOCK_LEN], 0, self.ages.first_live_step);
        for group in groups.clone() {
            for entry in self.ages.entries.get_sized_row_mut(group as u32, GROUP_LEN) {
                if entry.activity.has_expired(first_live_step) {
                    (ids[id_count], id_count) = (entry.id, id_count + 1);
                    *entry = Entry::zeroed();
                }
            }
            if id_count > 0 && (id_count + GROUP_LEN > BLOCK_LEN || group + 1 == groups.end) {
                self.ages.count_removed_rows(id_count as u64, 0);
                self.store.remove(self.table, &ids[..core::mem::take(&mut id_count)])?;
            }
        }
        Ok(())
    }
}

impl AgedIds for AgedRows<'_, '_> {
    fn len(&self) -> usize {
        self.store.row_count()
    }

    fn read_activities(&self, ids: &[u64], activities: &mut [Activity]) -> Result<()> {
        let slots = &mut [ABSENT; BLOCK_LEN][..ids.len()];
        resolve_resident(self.store, self.table, ids, slots)?;
        self.ages.prefetch_entries(slots);
        slots.iter().zip(activities).for_each(|(&slot, activity)| *activity = self.ages.get_activity(slot));
        Ok(())
    }

    fn visit_keys(&self, visit: &mut dyn FnMut(AgeKey)) {
        let entries = self.ages.iter_entries().filter(|entry| entry.activity.is_row());
        entries.for_each(|entry| visit(AgeKey::new(entry.id, entry.activity.step())));
    }

    fn evict(&mut self, ids: &[u64]) -> Result<()> {
        let slots = &mut [ABSENT; BLOCK_LEN][..ids.len()];
        resolve_resident(self.store, self.table, ids, slots)?;
        for &slot in &*slots {
            let Some(entry) = self.ages.get_entry_mut(slot) else { continue };
            let activity = core::mem::replace(entry, Entry::zeroed()).activity;
            let has_expired = activity.has_expired(self.ages.first_live_step);
            self.ages.count_removed_rows(has_expired.into(), (activity.is_row() && !has_expired).into());
        }
        self.store.remove(self.table, ids)
    }
}
