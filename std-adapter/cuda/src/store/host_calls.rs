//! The operations of a store on ids and rows in host memory. Each copies them, runs kernels, and waits.

use std::collections::HashMap;
use std::ops::Range;

use embersync_core::optim::Update;
use embersync_core::store::ABSENT;
use embersync_core::table::{RowLayout, RowMut, TableContext};
use embersync_core::{ErrorKind, Result};

use super::state::{StoreState, pack_optimizer};
use crate::kernels::array::{Array, Matrix};
use crate::kernels::bags::BagArrays;
use crate::kernels::entries::{READ_RECORDS, WRITE_RECORDS};
use crate::kernels::fault::{Fault, FaultFlag};
use crate::kernels::lookup::Lookup;
use crate::kernels::maintenance::Maintenance;
use crate::kernels::row_lists::{Counter, INITIAL_COUNTERS, NewRow, RowLists, StepRow};
use crate::kernels::update::{HistoryChange, Insertion, Report, Step, Sweep};
use crate::launch::{Plan, count_chunk_blocks};
use crate::sequences::{add_insertions, add_resolution, add_sweeps, add_updates, select_read_kernel};

/// A flag that no kernel sets, since the table has validated the call.
fn create_flag(plan: &mut Plan<'_, '_>) -> FaultFlag {
    FaultFlag { fault: plan.stage_values(&[Fault::default()]), table: 0 }
}

/// Counters that are 0, except that `counter` is `value`.
fn create_counters(plan: &mut Plan<'_, '_>, counter: Counter, value: usize) -> Array<u32> {
    let mut counters = INITIAL_COUNTERS;
    counters[counter as usize] = value as u32;
    plan.stage_values(&counters)
}

/// Calls `operation` with the parts of the stored row in `record`, and keeps its changes.
pub(super) fn with_record<T>(layout: RowLayout, record: &mut [f32], operation: impl FnOnce(RowMut<'_>) -> T) -> T {
    let (weights, rest) = record.split_at_mut(layout.dim);
    let (state, stamp_floats) = rest.split_at_mut(layout.state);
    let stamp = &mut [0u64; 2][..layout.stamp];
    bytemuck::cast_slice_mut(stamp).copy_from_slice(stamp_floats);
    let output = operation(RowMut { weights, state, stamp });
    stamp_floats.copy_from_slice(bytemuck::cast_slice(stamp));
    output
}

/// The number of floats in the stored form of a row.
pub(super) fn compute_record_width(layout: RowLayout) -> usize {
    layout.dim + layout.state + 2 * layout.stamp
}

/// Calls `operation` with consecutive parts of `0..len`. If it fails with `Full`, and so has done nothing, it is called
/// with shorter parts: a table must remain usable when the device has no memory for a large workspace.
fn run_in_batches(len: usize, mut operation: impl FnMut(Range<usize>) -> Result<()>) -> Result<()> {
    let (mut start, mut batch_len) = (0, len);
    while start < len {
        let end = len.min(start + batch_len);
        match operation(start..end) {
            Err(cause) if cause.kind() == ErrorKind::Full && batch_len > 1 => batch_len /= 2,
            result => result.map(|()| start = end)?,
        }
    }
    Ok(())
}

/// The range of floats that the rows in `rows` of `width` floats occupy.
fn scale_range(rows: &Range<usize>, width: usize) -> Range<usize> {
    rows.start * width..rows.end * width
}

impl StoreState {
    pub(super) fn resolve(&mut self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32]) -> Result<()> {
        let local_indexes: Vec<u64>;
        let mut keys = ids;
        if !self.slabs.is_hashed {
            let locate_id = |&id: &u64| table.check_id(id).map(|()| table.partition().locate_id(id).1);
            local_indexes = ids.iter().map(locate_id).collect::<Result<_>>()?;
            keys = &local_indexes;
        }
        let (view, output) = (self.slabs.get_view(), Matrix { values: Array::EMPTY, stride: 0 });
        run_in_batches(keys.len(), |range| {
            let device_slots = self.slabs.workspace.run_plan(&self.queue, |plan| {
                let (ids, slots) = (plan.add_input(&keys[range.clone()]), plan.take_array(range.len()));
                let lookups = [Lookup { table: view, ids, slots, bags: BagArrays::NONE, output, flag: create_flag(plan) }];
                let lookups = plan.stage_arguments(&lookups);
                add_resolution(plan, &lookups);
                slots
            })?;
            self.queue.download(&mut slots[range], device_slots)
        })
    }

    /// Inserts a row for each of `ids` whose slot is `ABSENT`, which must be up to date.
    pub(super) fn insert(&mut self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32]) -> Result<()> {
        let (mut new_slots, mut new_rows) = (HashMap::new(), Vec::new());
        for (&id, _) in ids.iter().zip(&*slots).filter(|&(_, &slot)| slot == ABSENT) {
            new_slots.entry(id).or_insert_with(|| {
                let slot = match self.slabs.is_hashed {
                    true => self.slabs.select_new_slot(new_rows.len()),
                    false => table.partition().locate_id(id).1 as u32,
                };
                new_rows.push(NewRow { id, slot });
                slot
            });
        }
        self.slabs.reserve(&self.queue, table, new_rows.len())?;
        run_in_batches(new_rows.len(), |range| {
            let view = self.slabs.prepare_view(&self.queue, table)?;
            self.slabs.workspace.run_plan(&self.queue, |plan| {
                let counters = create_counters(plan, Counter::NewRows, range.len());
                let lists = RowLists { counters, rows: Array::EMPTY, new_rows: plan.add_input(&new_rows[range.clone()]) };
                let insertion = Insertion { table: view, lists, flag: create_flag(plan) };
                add_insertions(plan, &[insertion]);
            })?;
            self.slabs.record_insertions(range.len());
            self.queue.synchronize()
        })?;
        ids.iter().zip(slots).filter(|(_, slot)| **slot == ABSENT).for_each(|(id, slot)| *slot = new_slots[id]);
        Ok(())
    }

    /// The current weights of the rows with `ids` and `slots`.
    pub(super) fn read_weights(&mut self, table: &TableContext<'_>, ids: &[u64], slots: &[u32]) -> Result<Vec<f32>> {
        let view = self.slabs.prepare_view(&self.queue, table)?;
        let mut rows = vec![0.0; ids.len() * view.dim];
        run_in_batches(ids.len(), |range| {
            let device_rows = self.slabs.workspace.run_plan(&self.queue, |plan| {
                let output = Matrix { values: plan.take_array(range.len() * view.dim), stride: view.dim };
                let (ids, slots) = (plan.add_input(&ids[range.clone()]), plan.add_input(&slots[range.clone()]));
                let lookup = Lookup { table: view, ids, slots, bags: BagArrays::NONE, output, flag: create_flag(plan) };
                let (kernel, block_count) = select_read_kernel(&lookup);
                plan.add_launch(kernel, lookup, block_count);
                output.values
            })?;
            self.queue.download(&mut rows[scale_range(&range, view.dim)], device_rows)
        })?;
        Ok(rows)
    }

    /// The stored form of the rows at `slots`.
    pub(super) fn read_records(&mut self, layout: RowLayout, slots: &[u32]) -> Result<Vec<f32>> {
        let (table, width) = (self.slabs.get_view(), compute_record_width(layout));
        let mut records = vec![0.0; slots.len() * width];
        run_in_batches(slots.len(), |range| {
            let device_records = self.slabs.workspace.run_plan(&self.queue, |plan| {
                let records = plan.take_array(range.len() * width);
                let arguments = Maintenance { table, slots: plan.add_input(&slots[range.clone()]), records };
                plan.add_launch(READ_RECORDS, arguments, count_chunk_blocks(range.len(), width));
                records.cast()
            })?;
            self.queue.download(&mut records[scale_range(&range, width)], device_records)
        })?;
        Ok(records)
    }

    /// Overwrites the rows at the distinct `slots`, and marks them as dirty.
    pub(super) fn write_records(&mut self, layout: RowLayout, slots: &[u32], records: &[f32]) -> Result<()> {
        let (table, width) = (self.slabs.get_view(), compute_record_width(layout));
        run_in_batches(slots.len(), |range| {
            self.slabs.workspace.run_plan(&self.queue, |plan| {
                let records = plan.add_input(&records[scale_range(&range, width)]).cast();
                let arguments = Maintenance { table, slots: plan.add_input(&slots[range.clone()]), records };
                plan.add_launch(WRITE_RECORDS, arguments, count_chunk_blocks(range.len(), width));
            })?;
            self.queue.synchronize()
        })
    }

    pub(super) fn update(
        &mut self,
        table: &TableContext<'_>,
        update: &Update<'_>,
        slots: &[u32],
        gradients: &[f32],
    ) -> Result<Option<usize>> {
        let (view, optimizer) = (self.slabs.prepare_view(&self.queue, table)?, pack_optimizer(update.optimizer())?);
        let mut non_finite_index = None;
        run_in_batches(slots.len(), |range| {
            let device_report = self.slabs.workspace.run_plan(&self.queue, |plan| {
                let gradients = plan.add_input(&gradients[scale_range(&range, view.dim)]);
                let create_row = |(index, &slot): (usize, &u32)| StepRow {
                    gradient_address: gradients.slice(index * view.dim, view.dim).address(),
                    slot,
                    is_direct: true,
                };
                let rows = plan.stage_values(&Vec::from_iter(slots[range.clone()].iter().enumerate().map(create_row)));
                let counters = create_counters(plan, Counter::Rows, range.len());
                let step = Step {
                    table: view,
                    lists: RowLists { counters, rows, new_rows: Array::EMPTY },
                    optimizer,
                    coefficients: update.coefficients(),
                    step: update.step(),
                    is_vectorized: view.dim.is_multiple_of(4),
                    step_sizes: plan.take_array(range.len()),
                    history_change: HistoryChange::NONE,
                    report: plan.take_array(1),
                    flag: create_flag(plan),
                };
                add_updates(plan, &[step]);
                step.report
            })?;
            let mut report = [Report::default()];
            self.queue.download(&mut report, device_report)?;
            if report[0].non_finite_row != u32::MAX {
                non_finite_index.get_or_insert(range.start + report[0].non_finite_row as usize);
            }
            Ok(())
        })?;
        Ok(non_finite_index)
    }

    pub(super) fn finalize_drift(&mut self, table: &TableContext<'_>, slots: Range<u32>) -> Result<()> {
        let view = self.slabs.prepare_view(&self.queue, table)?;
        let (first_slot, end) = (slots.start as usize, self.slabs.slot_count.min(slots.end as usize));
        self.slabs.workspace.run_plan(&self.queue, |plan| {
            let sweep = Sweep { table: view, first_slot, slot_count: end.saturating_sub(first_slot), flag: create_flag(plan) };
            add_sweeps(plan, &[sweep]);
        })?;
        self.queue.synchronize()
    }

    /// The id of the row at `slot`.
    pub(crate) fn read_id(&self, table: &TableContext<'_>, slot: usize) -> Result<u64> {
        let mut id = [table.partition().compute_id(table.shard_index(), slot as u64)];
        if self.slabs.is_hashed {
            self.queue.download(&mut id, self.slabs.get_view().ids.slice(slot, 1))?;
        }
        Ok(id[0])
    }
}
