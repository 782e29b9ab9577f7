//! The lifecycle of the rows in a cache.
//!
//! A resident id always has a slot, and its activity shows whether that slot holds a row. The activity is fetched and
//! written back with the record, so the cache admits and expires rows at the steps at which a server would.

use crate::Result;
use crate::memory::{Buffer, Memory, bytes_for};
use crate::optim::Update;
use crate::store::RowSlabs;
use crate::table::{Activity, TableContext, TableSpec};

/// The activity of the id in each slot. It is empty for a table without a lifecycle.
pub(super) struct SlotActivities<'m>(Buffer<'m, Activity>);

impl<'m> SlotActivities<'m> {
    pub(super) fn new(spec: &TableSpec, slot_count: usize, memory: &mut Memory<'m>) -> Result<Self> {
        memory.filled(if spec.lifecycle.is_enabled() { slot_count } else { 0 }, Activity::ABSENT).map(Self)
    }

    pub(super) const fn storage_bytes(spec: &TableSpec, slot_count: usize) -> usize {
        if spec.lifecycle.is_enabled() { bytes_for::<Activity>(slot_count) } else { 0 }
    }

    #[inline(always)]
    pub(super) fn is_enabled(&self) -> bool {
        cfg!(feature = "lifecycle") && !self.0.is_empty()
    }

    /// The activity in `slot`, unless it has expired at the step of `table`.
    #[inline]
    pub(super) fn get_live(&self, table: &TableContext<'_>, slot: u32) -> Activity {
        self.0[slot as usize].apply_expiry(table.spec.lifecycle.compute_first_live_step(table.step))
    }

    pub(super) fn set(&mut self, slot: u32, activity: Activity) {
        self.0[slot as usize] = activity;
    }

    pub(super) fn swap(&mut self, first_slot: u32, second_slot: u32) {
        if self.is_enabled() {
            self.0.swap(first_slot as usize, second_slot as usize);
        }
    }

    /// Sets the `activity` of `id` in `slot`. If that admits it, its row in `slabs` starts from the initial values.
    #[inline]
    pub(super) fn record_activity(
        &mut self,
        table: &TableContext<'_>,
        slabs: &mut RowSlabs<'m>,
        (id, slot): (u64, u32),
        activity: Activity,
    ) {
        if activity.is_row() && !self.get_live(table, slot).is_row() {
            slabs.initialize_row(table, id, slot);
        }
        self.set(slot, activity);
    }

    /// Counts a gradient for the ids in `slots`, which `get_id` returns, and applies `update` to the admitted rows.
    pub(super) fn update_rows(
        &mut self,
        table: &TableContext<'_>,
        slabs: &mut RowSlabs<'m>,
        get_id: impl Fn(u32) -> u64,
        update: &Update<'_>,
        (slots, gradients): (&[u32], &[f32]),
    ) -> Option<usize> {
        for &slot in slots {
            let activity = table.spec.lifecycle.record_gradient(self.get_live(table, slot), table.step + 1);
            self.record_activity(table, slabs, (get_id(slot), slot), activity);
        }
        let (dim, mut start, mut non_finite_index) = (table.layout.dim, 0, None);
        for run in slots.split(|&slot| !self.0[slot as usize].is_row()) {
            if !run.is_empty() {
                let run_index = slabs.update(table, update, run, &gradients[start * dim..][..run.len() * dim]);
                non_finite_index = non_finite_index.or(run_index.map(|index| start + index));
            }
            start += run.len() + 1;
        }
        non_finite_index
    }
}
