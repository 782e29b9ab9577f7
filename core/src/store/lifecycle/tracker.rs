//! A shard's lifecycle state, and the queries that read it.

use super::age_queue::{AgeQueue, AgedIds, BLOCK_LEN};
use super::counts::CountTable;
use super::row_ages::{AgedRows, RowAges};
use crate::memory::{Accounting, Buffer, Memory, bytes_for, sum_sizes};
use crate::store::row_store::{ABSENT, ID_BLOCK_LEN, RowStore, ScanPage, resolve_resident};
use crate::table::{
    Activity, AgeKey, Lifecycle, LifecycleCounters, LifecycleState, Population, TableContext, TableSpec,
};
use crate::{ErrorKind, Result};

/// The approximate number of gradients that are copied for one call of the store, so that they stay in the CPU cache.
const MAX_COPIED_FLOATS: usize = 16 * ID_BLOCK_LEN;

/// A [`Tracker`] in the table's memory, so that a shard without one does not pay for its size.
pub(crate) struct OptionalTracker<'m>(Buffer<'m, Tracker<'m>>);

impl<'m> OptionalTracker<'m> {
    pub(crate) const fn none() -> Self {
        Self(Buffer::empty())
    }

    /// A tracker for the empty `table`, if its lifecycle is enabled. Its memory may exceed a budget, which the store
    /// checks when it reserves rows.
    pub(crate) fn new(table: &TableContext<'_>, memory: &mut Memory<'m>) -> Result<Self> {
        if !table.spec.lifecycle.is_enabled() {
            return Ok(Self::none());
        }
        memory.with_accounting(Accounting::Overcommit, |memory| {
            let mut tracker = memory.buffer(1)?;
            tracker.push(Tracker::new(table, memory)?).map(|()| Self(tracker))
        })
    }

    /// The caller-provided bytes that a shard of `spec` with `max_rows` rows uses.
    pub(crate) const fn storage_bytes(spec: &TableSpec, max_rows: usize) -> usize {
        if !spec.lifecycle.is_enabled() {
            return 0;
        }
        let sizes = Sizes::new(spec, max_rows);
        sum_sizes([
            bytes_for::<Tracker<'_>>(1),
            RowAges::storage_bytes(max_rows),
            CountTable::storage_bytes(sizes.counts),
            AgeQueue::storage_bytes(sizes.queued_rows),
            AgeQueue::storage_bytes(sizes.queued_counts),
            bytes_for::<f32>(sizes.copied_floats),
        ])
    }

    // Without the feature, both accessors return the constant `None`, which removes the code that they guard.

    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&Tracker<'m>> {
        if cfg!(feature = "lifecycle") { self.0.first() } else { None }
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self) -> Option<&mut Tracker<'m>> {
        if cfg!(feature = "lifecycle") { self.0.first_mut() } else { None }
    }
}

/// The capacities of a tracker's parts; 0 for those that its settings do not need.
struct Sizes {
    counts: usize,
    queued_rows: usize,
    queued_counts: usize,
    copied_floats: usize,
}

impl Sizes {
    const fn new(spec: &TableSpec, max_rows: usize) -> Self {
        let (has_counts, has_queues) = (spec.lifecycle.min_count > 1, spec.lifecycle.max_rows.is_some());
        let copied_rows = MAX_COPIED_FLOATS / spec.dim.saturating_add(16) + 1;
        Self {
            counts: if has_counts { max_rows } else { 0 },
            queued_rows: if has_queues { max_rows } else { 0 },
            queued_counts: if has_counts && has_queues { max_rows } else { 0 },
            copied_floats: if has_counts { copied_rows.saturating_mul(spec.dim) } else { 0 },
        }
    }
}

/// The lifecycle state of a shard that holds all of its rows. Methods take that shard's `table` and `store`.
pub(crate) struct Tracker<'m> {
    pub(super) settings: Lifecycle,
    pub(super) ages: RowAges<'m>,
    pub(super) counts: CountTable<'m>,
    /// Indexed by [`Population`]. They are used only with `max_rows`.
    pub(super) queues: [AgeQueue<'m>; 2],
    /// The next step evicts the ids below these keys that it does not update. Indexed by [`Population`].
    pub(super) next_cutoffs: [AgeKey; 2],
    /// Every row with a lower key was removed.
    pub(super) cutoff: AgeKey,
    /// The gradients of a block of admitted ids.
    pub(super) copied_gradients: Buffer<'m, f32>,
}

impl<'m> Tracker<'m> {
    fn new(table: &TableContext<'_>, memory: &mut Memory<'m>) -> Result<Self> {
        let (sizes, is_growable) = (Sizes::new(&table.spec, table.max_rows()), memory.is_growable());
        Ok(Self {
            settings: table.spec.lifecycle,
            ages: RowAges::new(table.max_rows(), is_growable, memory)?,
            counts: CountTable::new(sizes.counts, is_growable, memory)?,
            queues: [
                AgeQueue::new(sizes.queued_rows, is_growable, memory)?,
                AgeQueue::new(sizes.queued_counts, is_growable, memory)?,
            ],
            next_cutoffs: Default::default(),
            cutoff: AgeKey::default(),
            copied_gradients: memory.filled(sizes.copied_floats, 0.0)?,
        })
    }

    /// Clears all rows, counts and counters, for a table that continues from `step`.
    pub(crate) fn reset(&mut self, step: u64) {
        let first_live_step = self.settings.compute_first_live_step(step);
        self.ages.clear(first_live_step);
        self.counts.clear();
        self.counts.first_live_step = first_live_step;
        self.queues.iter_mut().for_each(AgeQueue::invalidate);
        (self.next_cutoffs, self.cutoff) = (Default::default(), AgeKey::first_of_step(first_live_step));
    }

    /// Restores the saved `state` of a table that was just reset to `step`.
    pub(crate) fn restore_state(&mut self, state: LifecycleState, step: u64) {
        self.cutoff = self.cutoff.max(state.cutoff.min(AgeKey::first_of_step(step)));
        self.ages.counters = state.counters;
    }

    /// The cutoff and counters. With expired rows that are not reclaimed yet, it reads every row's age.
    pub(crate) fn read_state(&self) -> LifecycleState {
        let unreclaimed = LifecycleCounters { expired: self.count_expired_rows() as u64, ..Default::default() };
        LifecycleState { cutoff: self.cutoff, counters: self.ages.counters + unreclaimed }
    }

    /// The number of expired rows that the store still holds.
    pub(crate) fn count_expired_rows(&self) -> usize {
        self.ages.count_expired_rows()
    }

    /// Replaces the `slots` of expired rows with [`ABSENT`].
    pub(crate) fn hide_expired_rows(&self, slots: &mut [u32]) {
        self.ages.hide_expired_rows(slots);
    }

    /// Moves those of the stored `ids` that have not expired to the start, and returns their number.
    pub(crate) fn retain_live_ids(
        &self,
        table: &TableContext<'m>,
        store: &dyn RowStore<'m>,
        ids: &mut [u64],
    ) -> Result<usize> {
        if !self.ages.may_have_expired_rows() {
            return Ok(ids.len());
        }
        let mut live_count = 0;
        for start in (0..ids.len()).step_by(BLOCK_LEN) {
            let slots = &mut [ABSENT; BLOCK_LEN][..BLOCK_LEN.min(ids.len() - start)];
            resolve_resident(store, table, &ids[start..start + slots.len()], slots)?;
            self.ages.hide_expired_rows(slots);
            for (index, &slot) in (start..).zip(&*slots) {
                ids[live_count] = ids[index];
                live_count += usize::from(slot != ABSENT);
            }
        }
        Ok(live_count)
    }

    /// An upper bound of the number of ids that have a count.
    pub(crate) fn bound_counted_ids(&self) -> usize {
        self.counts.len()
    }

    /// Writes the next ids that have a count to the start of `ids`. The first `cursor` is 0.
    pub(crate) fn scan_counts(&self, cursor: u64, ids: &mut [u64]) -> ScanPage {
        self.counts.scan(cursor, ids)
    }

    /// The unexpired activity of `id`, whose slot is `slot`.
    pub(crate) fn find_activity(&self, id: u64, slot: u32) -> Activity {
        let activity = if slot == ABSENT { self.counts.find_activity(id) } else { self.ages.get_activity(slot) };
        activity.apply_expiry(self.ages.first_live_step)
    }

    /// Ensures that `additional` unknown ids can each get a row or a count.
    pub(crate) fn reserve(
        &mut self,
        table: &TableContext<'m>,
        store: &mut dyn RowStore<'m>,
        additional: usize,
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        self.counts.check_capacity(additional)?;
        match store.reserve(table, additional, memory) {
            Err(cause) if cause.kind() == ErrorKind::Full && self.ages.may_have_expired_rows() => {
                AgedRows { ages: &mut self.ages, table, store }.reclaim_all()?;
                store.reserve(table, additional, memory)
            }
            result => result,
        }
    }

    /// The number of ids in `population`, and up to `max_keys` of its lowest keys from `start` on, sorted. A table
    /// without `max_rows` has none.
    pub(crate) fn list_oldest(
        &mut self,
        table: &TableContext<'m>,
        store: &mut dyn RowStore<'m>,
        population: Population,
        start: AgeKey,
        max_keys: usize,
    ) -> Result<(usize, &[AgeKey])> {
        let rows = AgedRows { ages: &mut self.ages, table, store };
        let ids: &dyn AgedIds = match population {
            _ if self.settings.max_rows.is_none() => return Ok((0, &[])),
            Population::Rows => &rows,
            Population::Counts => &self.counts,
        };
        Ok((ids.len(), self.queues[population as usize].list_oldest(ids, start, max_keys)?))
    }

    /// Makes the next step evict the ids of `population` below `cutoff`, unless the table changes before it. The
    /// cutoff cannot be later than the table's `step`.
    pub(crate) fn set_next_cutoff(&mut self, population: Population, cutoff: AgeKey, step: u64) {
        if self.settings.max_rows.is_some() {
            self.next_cutoffs[population as usize] = cutoff.min(AgeKey::first_of_step(step + 1));
        }
    }

    /// Queues `id`, which has just joined `population` with `activity`. The population now has `id_count` ids.
    #[inline]
    pub(super) fn enqueue_id(
        &mut self,
        population: Population,
        (id, activity): (u64, Activity),
        id_count: usize,
        memory: &mut Memory<'m>,
    ) -> Result<()> {
        if self.settings.max_rows.is_none() {
            return Ok(());
        }
        self.queues[population as usize].insert(AgeKey::new(id, activity.step()), id_count, memory)
    }
}
