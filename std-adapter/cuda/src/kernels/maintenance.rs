//! The kernels that copy, remove and reset rows for the host.

use super::array::Array;
use super::block::Block;
use super::table::{DIRTY, TOMBSTONE, TableView, WRITTEN};

/// The arguments of a kernel that works on distinct `slots`, or on all slots.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Maintenance {
    pub(crate) table: TableView,
    pub(crate) slots: Array<u32>,
    /// The stored words of each of `slots`: its weights, state and stamp.
    pub(crate) records: Array<u32>,
}

/// Copies the rows at `slots` to `records`, or with `IS_WRITE` in the other direction.
#[inline(always)]
pub(super) fn copy_records<const IS_WRITE: bool>(block: &Block, Maintenance { table, slots, records }: &Maintenance) {
    let (stamp_offset, stamp_words) = (table.dim + table.state_len, 2 * table.stamp_len);
    let width = stamp_offset + stamp_words;
    block.for_each_chunk::<1>(slots.len(), width, |index, column| {
        let slot = slots.read(index) as usize;
        let (words, offset) = match column {
            _ if column < table.dim => (table.weights.cast::<u32>(), slot * table.dim + column),
            _ if column < stamp_offset => (table.state.cast(), slot * table.state_len + column - table.dim),
            _ => (table.stamps.cast(), slot * stamp_words + column - stamp_offset),
        };
        if IS_WRITE {
            words.write(offset, records.read(index * width + column));
            if column == 0 {
                table.flags.write(slot, WRITTEN | DIRTY);
            }
        } else {
            records.write(index * width + column, words.read(offset));
        }
    });
}

/// Removes the rows at `slots`.
#[inline(always)]
pub(super) fn remove_rows(block: &Block, Maintenance { table, slots, .. }: &Maintenance) {
    block.for_each_item(slots.len(), |index| {
        let slot = slots.read(index);
        table.flags.write(slot as usize, 0);
        if !table.buckets.is_empty() {
            let id = table.ids.read(slot as usize);
            let bucket = table.probe_buckets(id, |bucket| (table.buckets.read(bucket) == slot).then_some(bucket));
            table.buckets.write(bucket, TOMBSTONE);
        }
    });
}

/// Inserts every row into the empty index.
#[inline(always)]
pub(super) fn rebuild_index(block: &Block, Maintenance { table, .. }: &Maintenance) {
    block.for_each_item(table.flags.len(), |slot| {
        if table.flags.read(slot) != 0 {
            table.insert_id(table.ids.read(slot), slot as u32);
        }
    });
}

/// Sets the state of every row to the initial state, and its stamp to zero.
#[inline(always)]
pub(super) fn reset_state(block: &Block, Maintenance { table, .. }: &Maintenance) {
    block.for_each_chunk::<1>(table.flags.len(), table.state_len, |slot, column| {
        if table.flags.read(slot) != 0 {
            table.state.write(slot * table.state_len + column, table.initial_state.read(column));
        }
    });
    block.for_each_item(table.stamps.len(), |index| table.stamps.write(index, 0));
}

/// Marks every row as clean.
#[inline(always)]
pub(super) fn clear_dirty_flags(block: &Block, Maintenance { table, .. }: &Maintenance) {
    block.for_each_item(table.flags.len(), |slot| table.flags.write(slot, table.flags.read(slot) & WRITTEN));
}
