//! The kernels that apply a step to a table. While the error flag is set, they change nothing in it.

use embersync_core::Level;
use embersync_core::optim::{ColumnUpdate, HistoryEntry, HistoryParameters, StepCoefficients};

use super::array::Array;
use super::block::{Block, Strided, THREAD_COUNT};
use super::fault::{Fault, FaultFlag};
use super::row_lists::{Counter, NewRow, RowLists, StepRow};
use super::rule::{self, PackedOptimizer, count_state_parts};
use super::table::{DIRTY, TableView, WRITTEN};

/// The arguments of one step of one table.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Step {
    pub(crate) table: TableView,
    pub(crate) lists: RowLists,
    pub(crate) optimizer: PackedOptimizer,
    pub(crate) coefficients: StepCoefficients,
    pub(crate) step: u64,
    /// Whether every gradient can be read four floats at a time.
    pub(crate) is_vectorized: bool,
    /// The result of [`prepare_rows`] for each row.
    pub(crate) step_sizes: Array<f32>,
    pub(crate) history_change: HistoryChange,
    /// One element, which the host can read after [`finish_step`].
    pub(crate) report: Array<Report>,
    pub(crate) flag: FaultFlag,
}

/// The parts of the history that a step changes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct HistoryChange {
    /// One element, or none if the host copies the history itself.
    pub(crate) parameters: Array<HistoryParameters>,
    /// Consecutive entries of the ring, from `first_index`.
    pub(crate) entries: Array<HistoryEntry>,
    pub(crate) first_index: usize,
}

impl HistoryChange {
    pub(crate) const NONE: Self = Self { parameters: Array::EMPTY, entries: Array::EMPTY, first_index: 0 };
}

/// The outcome of a step for one table.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Report {
    /// If it is set, the step was not applied and the other fields are meaningless.
    pub(crate) fault: Fault,
    pub(crate) new_row_count: u32,
    /// The index and the slot of the first row that is no longer finite, or `u32::MAX`.
    pub(crate) non_finite_row: u32,
    pub(crate) non_finite_slot: u32,
}

/// The arguments of [`insert_rows`].
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Insertion {
    pub(crate) table: TableView,
    pub(crate) lists: RowLists,
    pub(crate) flag: FaultFlag,
}

/// The arguments of [`finalize_drift`].
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Sweep {
    pub(crate) table: TableView,
    pub(crate) first_slot: usize,
    pub(crate) slot_count: usize,
    pub(crate) flag: FaultFlag,
}

/// The value of `counter`, or 0 if the step is rejected.
#[inline(always)]
fn count_accepted(lists: &RowLists, counter: Counter, flag: &FaultFlag) -> usize {
    let row_count = lists.read_counter(counter);
    if flag.is_set() { 0 } else { row_count }
}

/// Gives each new row its initial values, and adds it to the index.
#[inline(always)]
pub(super) fn insert_rows(block: &Block, Insertion { table, lists, flag }: &Insertion) {
    let row_count = count_accepted(lists, Counter::NewRows, flag);
    block.for_each_item(row_count, |index| {
        let NewRow { id, slot } = lists.new_rows.read(index);
        table.flags.write(slot as usize, WRITTEN | DIRTY);
        if table.stamp_len > 0 {
            table.write_stamp(slot as usize, [0; 2]);
        }
        if !table.buckets.is_empty() {
            table.ids.write(slot as usize, id);
            table.insert_id(id, slot);
        }
    });
    block.for_each_chunk::<1>(row_count, table.dim, |index, column| {
        let (NewRow { id, slot }, mut weight) = (lists.new_rows.read(index), [0.0]);
        table.initializer.write_columns(id, column, &mut weight);
        table.weights.write_chunk(slot as usize * table.dim + column, weight);
        for offset in (Strided { next: column, end: table.state_len, stride: table.dim }) {
            table.state.write(slot as usize * table.state_len + offset, table.initial_state.read(offset));
        }
    });
}

/// Runs the part of the optimizer that needs a whole row, with one thread for each row.
#[inline(always)]
pub(super) fn prepare_rows<const RULE: u8>(block: &Block, step: &Step) {
    let Step { table, lists, flag, .. } = step;
    let update = ColumnUpdate::new(step.optimizer.unpack::<RULE>(), step.step, step.coefficients);
    block.for_each_item(count_accepted(lists, Counter::Rows, flag), |index| {
        let StepRow { gradient_address, slot, .. } = lists.rows.read(index);
        let weights = table.weights.slice(slot as usize * table.dim, table.dim);
        let state = table.state.slice(slot as usize * table.state_len, table.state_len);
        // SAFETY: the slots of a step are distinct, and this kernel writes only the state.
        let (weights, state, gradient) =
            unsafe { (weights.as_slice(), state.as_mut_slice(), Array::new(gradient_address, table.dim).as_slice()) };
        step.step_sizes.write(index, update.prepare_row(weights, state, gradient));
    });
}

/// Brings each row up to date and applies its gradient.
#[inline(always)]
pub(super) fn update_rows<const N: usize, const RULE: u8>(block: &Block, step: &Step) {
    // The compiler would load an argument that is not copied again after every store.
    let step = &{ *step };
    let Step { table, lists, flag, .. } = step;
    let part_count = count_state_parts(RULE);
    block.for_each_chunk::<N>(count_accepted(lists, Counter::Rows, flag), table.dim, |index, column| {
        let StepRow { gradient_address, slot, .. } = lists.rows.read(index);
        let (slot, mut coefficients) = (slot as usize, step.coefficients);
        let gradient: [f32; N] = Array::new(gradient_address, table.dim).read_chunk(column);
        let mut weights: [f32; N] = table.weights.read_chunk(slot * table.dim + column);
        let mut state = table.read_state::<N>(slot, column, part_count);
        let flat_state = &mut state.as_flattened_mut()[..part_count * N];
        if RULE == rule::MOMENTUM || RULE == rule::ADAM {
            let mut stamp = table.read_stamp(slot);
            table.get_history().catch_up(Level::baseline(), table.trim_stamp(&mut stamp), &mut weights, flat_state);
        }
        if RULE == rule::ROWWISE_ADAGRAD {
            coefficients.step_size = step.step_sizes.read(index);
        }
        let update = ColumnUpdate::new(step.optimizer.unpack::<RULE>(), step.step, coefficients);
        if !update.apply_to_columns(&mut weights, flat_state, &gradient) {
            lists.counters.fetch_min(Counter::NonFiniteRow as usize, index as u32);
        }
        table.weights.write_chunk(slot * table.dim + column, weights);
        (0..part_count).for_each(|part| {
            table.state.write_chunk(slot * table.state_len + part * table.dim + column, state[part]);
        });
    });
}

/// Records which rows the step wrote, advances the history, and writes the report.
#[inline(always)]
pub(super) fn finish_step(block: &Block, step: &Step) {
    let Step { table, lists, history_change: change, flag, .. } = step;
    let update = ColumnUpdate::new(step.optimizer.unpack::<{ rule::SGD }>(), step.step, step.coefficients);
    block.for_each_item(count_accepted(lists, Counter::Rows, flag), |index| {
        let (slot, mut stamp) = (lists.rows.read(index).slot as usize, [0; 2]);
        // Reading a byte costs less than writing part of a memory sector, and most rows are already dirty.
        if table.flags.read(slot) & DIRTY == 0 {
            table.flags.write(slot, WRITTEN | DIRTY);
        }
        if table.stamp_len > 0 {
            update.write_stamp(&mut stamp);
            table.write_stamp(slot, stamp);
        }
    });
    block.for_each_item(if flag.is_set() { 0 } else { change.entries.len() }, |offset| {
        let (index, ring_len) = (change.first_index + offset, table.history_entries.len());
        table
            .history_entries
            .write(if index < ring_len { index } else { index - ring_len }, change.entries.read(offset));
        if offset == 0 {
            table.history_parameters.write(0, change.parameters.read(0));
        }
    });
    block.for_each_item(1, |_| {
        let non_finite_row = lists.read_counter(Counter::NonFiniteRow) as u32;
        let report = Report {
            fault: flag.fault.read(0),
            new_row_count: lists.read_counter(Counter::NewRows) as u32,
            non_finite_row,
            non_finite_slot: if non_finite_row == u32::MAX {
                u32::MAX
            } else {
                lists.rows.read(non_finite_row as usize).slot
            },
        };
        step.report.write(0, report);
    });
}

/// Finalizes the drift of the rows in a range of slots, with one block for each.
#[inline(always)]
pub(super) fn finalize_drift(block: &Block, sweep: &Sweep) {
    let (table, level) = (&sweep.table, Level::baseline());
    let history = table.get_history();
    for slot in
        block.iter_tasks(if sweep.flag.is_set() { 0 } else { sweep.slot_count }).map(|index| sweep.first_slot + index)
    {
        let read_due_stamp = || {
            let stamp = (table.flags.read(slot) != 0).then(|| table.read_stamp(slot))?;
            history.is_finalization_due(&stamp).then_some(stamp)
        };
        block.run_phase(|thread| {
            let Some(old_stamp) = read_due_stamp() else { return };
            for column in (Strided { next: thread, end: table.dim, stride: THREAD_COUNT }) {
                let mut weight: [f32; 1] = table.weights.read_chunk(slot * table.dim + column);
                let (mut stamp, mut state) = (old_stamp, table.read_state::<1>(slot, column, table.count_moments()));
                history.finalize_drift_if_due(
                    level,
                    table.trim_stamp(&mut stamp),
                    &mut weight,
                    state.as_flattened_mut(),
                );
                table.weights.write_chunk(slot * table.dim + column, weight);
                table.state.write_chunk(slot * table.state_len + column, state[0]);
            }
        });
        block.run_phase(|thread| {
            if thread == 0
                && let Some(mut stamp) = read_due_stamp()
            {
                history.finalize_drift_if_due(level, table.trim_stamp(&mut stamp), &mut [], &mut []);
                table.write_stamp(slot, stamp);
            }
        });
    }
}
