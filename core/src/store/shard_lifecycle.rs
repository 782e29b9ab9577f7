//! The methods of a shard that exist for its lifecycle.

use super::lifecycle::OptionalTracker;
use super::row_store::{ABSENT, RowStore};
use super::shard::Shard;
use crate::memory::Memory;
use crate::table::{Activity, Content, LifecycleState, RowsMut};
use crate::{Result, error};

impl<'m, S: RowStore<'m>> Shard<'m, S> {
    /// Makes a new shard apply its table's lifecycle, if there is one. The store must hold all rows of the shard.
    pub(crate) fn track_lifecycle(&mut self, memory: &mut Memory<'m>) -> Result<()> {
        OptionalTracker::new(&self.table, memory).map(|tracker| self.tracker = tracker)
    }

    /// The shard's cutoff and counters, which are 0 without a lifecycle.
    pub(crate) fn read_lifecycle_state(&self) -> LifecycleState {
        self.tracker.get().map_or_default(|tracker| tracker.read_state())
    }

    /// [`Shard::gather`], for a `content` that ends with an activity.
    pub(super) fn gather_activities(
        &self,
        content: Content,
        ids: &[u64],
        slots: &[u32],
        mut output: RowsMut<'_>,
    ) -> Result<()> {
        let tracker = self.tracker.get().ok_or_else(|| error!(Invalid, "the table stores no activity"))?;
        let width = self.table.layout.width(content);
        for (index, (&id, &slot)) in ids.iter().zip(slots).enumerate() {
            let row = output.get_row(index, width);
            if content == Content::TrackedRecord {
                self.store.gather(
                    &self.table,
                    Content::Record,
                    &[id],
                    &[slot],
                    RowsMut::packed(&mut row[..width - Activity::WIDTH]),
                )?;
            }
            tracker.find_activity(id, slot).write_to(row);
        }
        Ok(())
    }

    /// [`Shard::gather`], for a `content` whose weights are zeros for an id that is not admitted.
    pub(super) fn gather_admitted(
        &self,
        content: Content,
        ids: &[u64],
        slots: &[u32],
        mut output: RowsMut<'_>,
    ) -> Result<()> {
        if content != Content::WithState {
            return self.store.gather(&self.table, Content::WeightsOrZero, ids, slots, output);
        }
        self.store.gather(&self.table, content, ids, slots, output.reborrow())?;
        let (dim, width) = (self.table.layout.dim, self.table.layout.width(content));
        let absent_indices = (0..slots.len()).filter(|&index| slots[index] == ABSENT);
        absent_indices.for_each(|index| output.get_row(index, width)[..dim].fill(0.0));
        Ok(())
    }
}
