//! The implementation of `RowStore`.
//!
//! Lookups and updates run in kernels. Assignments and reads of the optimizer's state, which carry whole rows to or from
//! the host anyway, copy the stored rows and apply the table's per-row methods to them.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::task::Poll;

use embersync_core::Result;
use embersync_core::memory::Memory;
use embersync_core::optim::Update;
use embersync_core::store::{ABSENT, RowStore, ScanFilter, ScanPage};
use embersync_core::table::{Content, Partition, Row, RowMut, RowsMut, TableContext};

use super::host_calls::{compute_record_width, with_record};
use super::state::{SharedStore, StoreState, pack_optimizer};
use crate::device::Device;
use crate::kernels::entries::{CLEAR_DIRTY_FLAGS, RESET_STATE};
use crate::kernels::table::{DIRTY, WRITTEN};

/// The number of floats that a read or an assignment copies at a time.
const TRANSFER_FLOATS: usize = 1 << 22;
/// The workspace that a store keeps besides one row, so that it can be saved when the device's memory is exhausted.
const MIN_SCRATCH_BYTES: usize = 32 << 10;
const MIN_STAGING_BYTES: usize = 4 << 10;
/// The minimum number of slots that a page of a scan examines.
const MIN_SCAN_LEN: usize = 1 << 12;

/// A [`RowStore`] that holds all rows of a shard, and their optimizer state, in the memory of a [`Device`].
///
/// A ranged table is allocated in full, and a hashed one grows. Custom optimizers are rejected with `Invalid`.
pub struct CudaStore {
    pub(crate) shared: SharedStore,
    /// Maps the slots of a ranged table to ids.
    partition: Partition,
    shard_index: usize,
}

impl CudaStore {
    /// An empty store for `table` on `device`. Fails with `Full` if the device's memory is insufficient.
    pub fn new(device: &Device, table: &TableContext<'_>) -> Result<Self> {
        let shared = SharedStore::new(device, table)?;
        Ok(Self { shared, partition: table.partition(), shard_index: table.shard_index() })
    }
}

impl fmt::Debug for CudaStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.shared.lock();
        let mut output = f.debug_struct("CudaStore");
        output.field("device", state.device()).field("row_count", &state.slabs.row_count).finish_non_exhaustive()
    }
}

fn count_transfer_rows(table: &TableContext<'_>) -> usize {
    TRANSFER_FLOATS.div_ceil(compute_record_width(table.layout()))
}

/// Uploads the state that `initialize` gives a row, as the one that kernels give new and reset rows.
fn set_initial_state(state: &StoreState, table: &TableContext<'_>, initialize: impl FnOnce(RowMut<'_>)) -> Result<()> {
    let (layout, mut record) = (table.layout(), vec![0.0; compute_record_width(table.layout())]);
    with_record(layout, &mut record, initialize);
    state.queue.upload(state.slabs.get_view().initial_state, &record[layout.dim..][..layout.state])
}

impl<'m> RowStore<'m> for CudaStore {
    fn configure(&mut self, table: &TableContext<'_>, _memory: &mut Memory<'m>) -> Result<()> {
        let state = &mut *self.shared.lock();
        table.spec().optimizer.map(pack_optimizer).transpose()?;
        let scratch_len = MIN_SCRATCH_BYTES + 4 * compute_record_width(table.layout());
        state.slabs.workspace.reserve(&state.queue, scratch_len, MIN_STAGING_BYTES)?;
        state.slabs.replace_state(&state.queue, table.layout())?;
        if state.slabs.row_count > 0 {
            set_initial_state(state, table, |row| table.reset_state(row))?;
            state.slabs.run_maintenance(&state.queue, RESET_STATE, &[])?;
        }
        set_initial_state(state, table, |row| table.initialize_row(0, row))?;
        state.queue.synchronize()
    }

    fn row_count(&self) -> usize {
        self.shared.lock().slabs.row_count
    }

    fn slot_count(&self) -> usize {
        self.shared.lock().slabs.slot_count
    }

    fn reserve(&mut self, table: &TableContext<'_>, additional: usize, _memory: &mut Memory<'m>) -> Result<()> {
        let state = &mut *self.shared.lock();
        state.slabs.reserve(&state.queue, table, additional)
    }

    fn resolve(&self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32]) -> Poll<Result<()>> {
        Poll::Ready(self.shared.lock().resolve(table, ids, slots))
    }

    fn insert(
        &mut self,
        table: &TableContext<'_>,
        ids: &[u64],
        slots: &mut [u32],
        _memory: &mut Memory<'m>,
    ) -> Result<()> {
        // An id whose slot is `ABSENT` may have been inserted since it was resolved.
        let state = &mut *self.shared.lock();
        state.resolve(table, ids, slots)?;
        state.insert(table, ids, slots)
    }

    fn remove(&mut self, table: &TableContext<'_>, ids: &[u64]) -> Result<()> {
        let (state, mut slots) = (&mut *self.shared.lock(), vec![ABSENT; ids.len()]);
        state.resolve(table, ids, &mut slots)?;
        slots.retain(|&slot| slot != ABSENT);
        slots.sort_unstable();
        slots.dedup();
        slots.chunks(state.slabs.count_max_removals()).try_for_each(|slots| state.slabs.remove_slots(&state.queue, slots))
    }

    fn clear(&mut self) -> Result<()> {
        let state = &mut *self.shared.lock();
        state.slabs.clear(&state.queue)
    }

    fn gather(
        &self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        slots: &[u32],
        mut output: RowsMut<'_>,
    ) -> Result<()> {
        let (state, layout, batch_len) = (&mut *self.shared.lock(), table.layout(), count_transfer_rows(table));
        let width = layout.width(content);
        for (start, (ids, slots)) in (0..).step_by(batch_len).zip(ids.chunks(batch_len).zip(slots.chunks(batch_len))) {
            if matches!(content, Content::Weights | Content::WeightsOrZero | Content::Pretrained) {
                for (index, row) in state.read_weights(table, ids, slots)?.chunks_exact(width).enumerate() {
                    let output_row = output.get_row(start + index, width);
                    let is_zero = content == Content::WeightsOrZero && slots[index] == ABSENT;
                    if is_zero { output_row.fill(0.0) } else { output_row.copy_from_slice(row) }
                }
                continue;
            }
            let stored_slots = Vec::from_iter(slots.iter().copied().filter(|&slot| slot != ABSENT));
            let mut records = state.read_records(layout, &stored_slots)?;
            let mut records = records.chunks_exact_mut(compute_record_width(layout));
            for (index, (&id, &slot)) in ids.iter().zip(slots).enumerate() {
                let output_row = output.get_row(start + index, width);
                match (slot != ABSENT).then(|| records.next()).flatten() {
                    Some(record) => with_record(layout, record, |RowMut { weights, state, stamp }| {
                        table.read_row(content, id, Some(Row { weights, state, stamp }), output_row);
                    }),
                    None => table.read_row(content, id, None, output_row),
                }
            }
        }
        Ok(())
    }

    fn update(
        &mut self,
        table: &TableContext<'_>,
        update: &Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Result<Option<usize>> {
        let state = &mut *self.shared.lock();
        match state.recording_queue.clone() {
            Some(queue) => state.record_update(&queue, table, update).map(|()| None),
            None => state.update(table, update, slots, gradients),
        }
    }

    fn assign(
        &mut self,
        table: &TableContext<'_>,
        content: Content,
        ids: &[u64],
        rows: &[f32],
        _memory: &mut Memory<'m>,
    ) -> Result<()> {
        let (state, layout, batch_len) = (&mut *self.shared.lock(), table.layout(), count_transfer_rows(table));
        let (width, record_width) = (layout.width(content), compute_record_width(layout));
        for (ids, rows) in ids.chunks(batch_len).zip(rows.chunks(batch_len * width)) {
            let mut slots = vec![ABSENT; ids.len()];
            state.resolve(table, ids, &mut slots)?;
            state.insert(table, ids, &mut slots)?;
            let (mut record_indexes, mut distinct_slots) = (HashMap::with_capacity(slots.len()), Vec::new());
            for &slot in &slots {
                if *record_indexes.entry(slot).or_insert(distinct_slots.len()) == distinct_slots.len() {
                    distinct_slots.push(slot);
                }
            }
            let mut records = state.read_records(layout, &distinct_slots)?;
            let result = slots.iter().zip(rows.chunks_exact(width)).try_for_each(|(slot, values)| {
                let record = &mut records[record_indexes[slot] * record_width..][..record_width];
                with_record(layout, record, |row| table.assign_row(content, row, values))
            });
            state.write_records(layout, &distinct_slots, &records).and(result)?;
        }
        Ok(())
    }

    fn finalize_drift(&mut self, table: &TableContext<'_>, slots: Range<u32>) -> Result<()> {
        let state = &mut *self.shared.lock();
        if state.recording_queue.is_some() {
            state.record_sweep(table, slots);
            return Ok(());
        }
        if table.history().is_some() { state.finalize_drift(table, slots) } else { Ok(()) }
    }

    fn scan(&self, filter: ScanFilter, cursor: u64, ids: &mut [u64]) -> Result<ScanPage> {
        let state = self.shared.lock();
        let (view, slot_count) = (state.slabs.get_view(), state.slabs.slot_count);
        let start = cursor.min(slot_count as u64) as usize;
        let mut flags = vec![0; ids.len().max(MIN_SCAN_LEN).min(slot_count - start)];
        state.queue.download(&mut flags, view.flags.slice(start, slot_count - start))?;
        let required_flag = if filter == ScanFilter::Dirty { DIRTY } else { WRITTEN };
        let mut matches = (0..flags.len()).filter(|&offset| flags[offset] & required_flag != 0);
        let offsets = Vec::from_iter(matches.by_ref().take(ids.len()));
        let end = start + matches.next().unwrap_or(flags.len());
        let mut stored_ids = vec![0; if state.slabs.is_hashed { end - start } else { 0 }];
        if state.slabs.is_hashed {
            state.queue.download(&mut stored_ids, view.ids.slice(start, end - start))?;
        }
        for (id, &offset) in ids.iter_mut().zip(&offsets) {
            let compute_id = || self.partition.compute_id(self.shard_index, (start + offset) as u64);
            *id = stored_ids.get(offset).copied().unwrap_or_else(compute_id);
        }
        Ok(ScanPage { id_count: offsets.len(), next_cursor: (end < slot_count).then_some(end as u64) })
    }

    fn clear_dirty(&mut self, _memory: &mut Memory<'m>) -> Result<()> {
        let state = &mut *self.shared.lock();
        state.slabs.run_maintenance(&state.queue, CLEAR_DIRTY_FLAGS, &[])
    }
}
