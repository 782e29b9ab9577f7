//! The lifecycle's three parts of a step: admission, the update of admitted rows, and removal.

use super::age_queue::{AgedIds, BLOCK_LEN};
use super::counts::Entry;
use super::row_ages::AgedRows;
use super::tracker::Tracker;
use crate::Result;
use crate::memory::{Accounting, Memory};
use crate::optim::Update;
use crate::simd::{copy_row, dispatch, for_width};
use crate::store::row_store::{ABSENT, ID_BLOCK_LEN, RowStore};
use crate::table::{Activity, AgeKey, Population, TableContext};

/// Up to [`BLOCK_LEN`] of a block's ids, with their positions in the block.
struct Selection {
    ids: [u64; BLOCK_LEN],
    positions: [u16; BLOCK_LEN],
    len: usize,
}

impl Selection {
    const EMPTY: Self = Self { ids: [0; BLOCK_LEN], positions: [0; BLOCK_LEN], len: 0 };

    /// Appends `id` if it `is_selected`, without a branch.
    #[inline(always)]
    fn push_if(&mut self, is_selected: bool, id: u64, position: usize) {
        (self.ids[self.len], self.positions[self.len]) = (id, position as u16);
        self.len += usize::from(is_selected);
    }

    fn ids(&self) -> &[u64] {
        &self.ids[..self.len]
    }

    fn iter(&self) -> impl Iterator<Item = (u64, usize)> {
        self.ids().iter().zip(&self.positions).map(|(&id, &position)| (id, position.into()))
    }
}

impl<'m> Tracker<'m> {
    /// Records that the distinct `ids` have a gradient in the next step, and inserts the rows of those that it admits.
    /// `slots` may be outdated on entry, and is [`ABSENT`] afterwards for exactly the ids that are not admitted.
    pub(crate) fn admit_ids(
        &mut self,
        table: &TableContext<'m>,
        store: &mut dyn RowStore<'m>,
        ids: &[u64],
        slots: &mut [u32],
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        if table.placement.shard_count == 1 {
            self.select_cutoffs(table, store)?;
        }
        let (first_live_step, activity) = (self.ages.first_live_step, Activity::new_row(table.step + 1));
        let mut unknown = Selection::EMPTY;
        memory.with_accounting(Accounting::Overcommit, |memory| {
            ids.chunks(BLOCK_LEN).zip(slots.chunks_mut(BLOCK_LEN)).try_for_each(|(ids, slots)| {
                // Hiding the expired rows has loaded these entries already.
                if !self.ages.may_have_expired_rows() {
                    self.ages.prefetch_entries(slots);
                }
                unknown.len = 0;
                for (position, (&id, &slot)) in ids.iter().zip(&*slots).enumerate() {
                    let is_live =
                        |entry: &&mut Entry| entry.id == id && entry.activity.apply_expiry(first_live_step).is_row();
                    let entry = self.ages.get_entry_mut(slot).filter(is_live);
                    unknown.push_if(entry.map(|entry| entry.activity = activity).is_none(), id, position);
                }
                if unknown.len == 0 { Ok(()) } else { self.admit_unknown_ids(table, store, &unknown, slots, memory) }
            })
        })
    }

    /// [`Self::admit_ids`] for the `unknown` ids of a block, whose `slots` are absent or outdated.
    fn admit_unknown_ids(
        &mut self,
        table: &TableContext<'m>,
        store: &mut dyn RowStore<'m>,
        unknown: &Selection,
        slots: &mut [u32],
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        let (settings, step) = (self.settings, table.step + 1);
        let (mut admitted, found_slots) = (Selection::EMPTY, &mut [ABSENT; BLOCK_LEN][..unknown.len]);
        unknown.ids().iter().for_each(|&id| self.counts.prefetch_id(id));
        AgedRows { ages: &mut self.ages, table, store }.resolve(unknown.ids(), found_slots)?;
        for ((id, position), &slot) in unknown.iter().zip(&*found_slots) {
            slots[position] = slot;
            if let Some(entry) = self.ages.get_entry_mut(slot) {
                entry.activity = Activity::new_row(step);
                continue;
            }
            let (previous, activity) = self.counts.update(id, |count| settings.record_gradient(count, step), memory)?;
            admitted.push_if(activity.is_row(), id, position);
            if previous.is_absent() && !activity.is_row() {
                self.enqueue_id(Population::Counts, (id, activity), self.counts.len(), memory)?;
            }
        }
        if admitted.len == 0 {
            return Ok(());
        }
        let (new_slots, activity) = (&mut found_slots[..admitted.len], Activity::new_row(step));
        new_slots.fill(ABSENT);
        store.insert(table, admitted.ids(), new_slots, memory)?;
        self.ages.cover_slots(store.slot_count(), admitted.len, memory)?;
        self.ages.counters.admitted = self.ages.counters.admitted.saturating_add(admitted.len as u64);
        let row_count = store.row_count();
        admitted.iter().zip(&*new_slots).try_for_each(|((id, position), &slot)| {
            slots[position] = slot;
            self.ages.get_entry_mut(slot).into_iter().for_each(|entry| *entry = Entry { id, activity });
            self.enqueue_id(Population::Rows, (id, activity), row_count, memory)
        })
    }

    /// Selects what the next step evicts from a table's only shard. With several shards, the workers select it.
    fn select_cutoffs(&mut self, table: &TableContext<'m>, store: &mut dyn RowStore<'m>) -> Result<()> {
        let Some(max_rows) = self.settings.max_rows else { return Ok(()) };
        for (population, id_count) in [(Population::Rows, store.row_count()), (Population::Counts, self.counts.len())] {
            let excess = (id_count as u64).saturating_sub(max_rows) as usize;
            let (_, oldest) = self.list_oldest(table, store, population, AgeKey::default(), excess)?;
            self.next_cutoffs[population as usize] = oldest.last().map_or_default(|key| key.compute_successor());
        }
        Ok(())
    }

    /// [`RowStore::update`] for those of `slots` that are not [`ABSENT`].
    pub(crate) fn update_admitted_rows(
        &mut self,
        table: &TableContext<'m>,
        store: &mut dyn RowStore<'m>,
        update: &Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Result<Option<usize>> {
        if self.copied_gradients.is_empty() || !slots.contains(&ABSENT) {
            return store.update(table, update, slots, gradients);
        }
        let (dim, mut non_finite_index) = (table.layout.dim, None);
        let block_len = (self.copied_gradients.len() / dim).min(ID_BLOCK_LEN);
        let (indices, block_slots) = (&mut [0; ID_BLOCK_LEN], &mut [0; ID_BLOCK_LEN]);
        let mut next_index = 0;
        while next_index < slots.len() {
            let mut row_count = 0;
            while let (true, Some(&slot)) = (row_count < block_len, slots.get(next_index)) {
                (indices[row_count], block_slots[row_count]) = (next_index, slot);
                (row_count, next_index) = (row_count + usize::from(slot != ABSENT), next_index + 1);
            }
            let copies = &mut self.copied_gradients[..row_count * dim];
            dispatch!(table.level, simd => for_width!(dim, |dim| {
                for (copy, &index) in copies.chunks_exact_mut(dim).zip(&*indices) {
                    copy_row(simd, copy, &gradients[index * dim..][..dim]);
                }
            }));
            let block_index = store.update(table, update, &block_slots[..row_count], copies)?;
            non_finite_index = non_finite_index.or(block_index.map(|index| indices[index]));
        }
        Ok(non_finite_index)
    }

    /// Expires and evicts rows and counts, after `table` has advanced by a step.
    pub(crate) fn finish_step(&mut self, table: &TableContext<'m>, store: &mut dyn RowStore<'m>) -> Result<()> {
        let first_live_step = self.settings.compute_first_live_step(table.step);
        let [row_cutoff, count_cutoff] =
            core::mem::take(&mut self.next_cutoffs).map(|cutoff| cutoff.max(AgeKey::first_of_step(first_live_step)));
        (self.ages.first_live_step, self.counts.first_live_step) = (first_live_step, first_live_step);
        self.cutoff = self.cutoff.max(row_cutoff);
        let mut rows = AgedRows { ages: &mut self.ages, table, store };
        if self.settings.max_rows.is_none() {
            return rows.advance_sweep();
        }
        let [row_queue, count_queue] = &mut self.queues;
        row_queue.evict_below(&mut rows, row_cutoff)?;
        self.ages.min_stored_step = first_live_step;
        count_queue.evict_below(&mut self.counts, count_cutoff)
    }
}
