//! The arrays of a store, and the allocation of their slots.

use embersync_core::table::{RowLayout, TableContext};
use embersync_core::{ErrorKind, Result, ensure};

use super::history::DeviceHistory;
use crate::buffer::Allocation;
use crate::device::Queue;
use crate::kernels::array::Array;
use crate::kernels::entries::{Kernel, REBUILD_INDEX, REMOVE_ROWS};
use crate::kernels::maintenance::Maintenance;
use crate::kernels::table::TableView;
use crate::launch::{Workspace, count_item_blocks};

/// The maximum number of rows in a shard. The index then has at most 2³² buckets.
const MAX_ROWS: usize = 1 << 31;
/// The number of slots that a hashed table starts with.
const MIN_CAPACITY: usize = 16;

/// The device memory of one shard, and the counts that the host keeps for it.
pub(crate) struct Slabs {
    /// The row layout, and the initial values as of the last call.
    view: TableView,
    weights: Allocation<f32>,
    state: Allocation<f32>,
    stamps: Allocation<u64>,
    flags: Allocation<u8>,
    ids: Allocation<u64>,
    buckets: Allocation<u32>,
    initial_state: Allocation<f32>,
    pub(crate) history: DeviceHistory,
    pub(super) is_hashed: bool,
    /// The number of slots that all arrays have.
    pub(super) capacity: usize,
    pub(crate) row_count: usize,
    pub(crate) slot_count: usize,
    /// The slots below `slot_count` that have no row, in a hashed table. The device has a copy.
    pub(super) free_slots: Vec<u32>,
    device_free_slots: Allocation<u32>,
    tombstone_count: usize,
    pub(super) workspace: Workspace,
}

impl Slabs {
    /// The arrays for `table`, without an optimizer's state.
    pub(super) fn new(queue: &Queue, table: &TableContext<'_>) -> Result<Self> {
        let (is_hashed, max_rows) = (table.spec().keys.rows().is_none(), table.max_rows());
        ensure!(is_hashed || max_rows <= MAX_ROWS, Full, "a shard on a GPU has at most {MAX_ROWS} rows, got {max_rows}");
        let mut slabs = Self {
            view: TableView::without_arrays(table.layout().dim, table.initializer()),
            weights: Allocation::default(),
            state: Allocation::default(),
            stamps: Allocation::default(),
            flags: Allocation::default(),
            ids: Allocation::default(),
            buckets: Allocation::default(),
            initial_state: Allocation::default(),
            history: DeviceHistory::default(),
            is_hashed,
            capacity: 0,
            row_count: 0,
            slot_count: if is_hashed { 0 } else { max_rows },
            free_slots: Vec::new(),
            device_free_slots: Allocation::default(),
            tombstone_count: 0,
            workspace: Workspace::default(),
        };
        slabs.grow(queue, if is_hashed { MIN_CAPACITY } else { max_rows }).map(|()| slabs)
    }

    /// The arrays for a kernel that uses neither the initial values nor the history.
    pub(super) fn get_view(&self) -> TableView {
        let TableView { dim, state_len, stamp_len, .. } = self.view;
        TableView {
            weights: self.weights.array.slice(0, self.capacity * dim),
            state: self.state.array.slice(0, self.capacity * state_len),
            stamps: self.stamps.array.slice(0, self.capacity * stamp_len),
            flags: self.flags.array.slice(0, self.capacity),
            ids: self.ids.array,
            buckets: self.buckets.array,
            initial_state: self.initial_state.array,
            history_parameters: self.history.parameters.array,
            history_entries: self.history.entries.array,
            ..self.view
        }
    }

    /// The arrays for any kernel, after queueing the upload of what has changed in the history of `table`.
    pub(crate) fn prepare_view(&mut self, queue: &Queue, table: &TableContext<'_>) -> Result<TableView> {
        self.view.initializer = table.initializer();
        if let Some(history) = table.history()
            && !self.history.is_current(history, table.step())
        {
            self.history.update(queue, history)?;
            // The history of an empty table may be partly restored, and then changes at a constant step.
            self.history.step = (self.row_count > 0).then_some(table.step());
        }
        Ok(self.get_view())
    }

    /// Runs `kernel` on all slots, or on `slots` if it uses them.
    pub(super) fn run_maintenance(
        &mut self,
        queue: &Queue,
        kernel: &'static Kernel<Maintenance>,
        slots: &[u32],
    ) -> Result<()> {
        let table = self.get_view();
        let block_count = count_item_blocks(if slots.is_empty() { self.capacity } else { slots.len() });
        self.workspace.run_plan(queue, |plan| {
            let slots = plan.add_input(slots);
            plan.add_launch(kernel, Maintenance { table, slots, records: Array::EMPTY }, block_count);
        })?;
        queue.synchronize()
    }

    /// Replaces the state and stamps with uninitialized ones of `layout`. An error changes nothing.
    pub(super) fn replace_state(&mut self, queue: &Queue, layout: RowLayout) -> Result<()> {
        let state = Allocation::new(&queue.device, self.capacity * layout.state)?;
        let stamps = Allocation::new(&queue.device, self.capacity * layout.stamp)?;
        self.initial_state = Allocation::new(&queue.device, layout.state)?;
        (self.state, self.stamps, self.history) = (state, stamps, DeviceHistory::default());
        (self.view.state_len, self.view.stamp_len) = (layout.state, layout.stamp);
        Ok(())
    }

    /// The number of rows that can be inserted into `table` without growing.
    pub(crate) fn count_available_rows(&self, table: &TableContext<'_>) -> usize {
        self.capacity.min(table.max_rows()) - self.row_count
    }

    /// Makes capacity for `additional` more rows of a hashed table.
    pub(crate) fn reserve(&mut self, queue: &Queue, table: &TableContext<'_>, additional: usize) -> Result<()> {
        let (required_rows, max_rows) = (self.row_count.saturating_add(additional), table.max_rows().min(MAX_ROWS));
        if !self.is_hashed {
            return Ok(());
        }
        ensure!(required_rows <= max_rows, Full, "the shard would have {required_rows} rows, and its limit is {max_rows}");
        if required_rows <= self.capacity {
            return Ok(());
        }
        match self.grow(queue, (self.capacity + self.capacity / 2).clamp(required_rows, max_rows)) {
            Err(cause) if cause.kind() == ErrorKind::Full => self.grow(queue, required_rows),
            result => result,
        }
    }

    /// Raises the capacity. The arrays move one at a time, and after an error the rows are unchanged.
    fn grow(&mut self, queue: &Queue, capacity: usize) -> Result<()> {
        let TableView { dim, state_len, stamp_len, .. } = self.view;
        self.state.grow(queue, capacity * state_len)?;
        self.weights.grow(queue, capacity * dim)?;
        self.stamps.grow(queue, capacity * stamp_len)?;
        self.flags.grow(queue, capacity)?;
        queue.fill(self.flags.array.slice(self.capacity, capacity - self.capacity), 0)?;
        if self.is_hashed {
            self.ids.grow(queue, capacity)?;
            if 2 * capacity > self.buckets.array.len() {
                self.rebuild_index(queue, (2 * capacity).next_power_of_two())?;
            }
        }
        queue.synchronize().map(|()| self.capacity = capacity)
    }

    /// Replaces the index with one of `bucket_count` buckets and no tombstones. An error changes nothing.
    fn rebuild_index(&mut self, queue: &Queue, bucket_count: usize) -> Result<()> {
        let buckets = Allocation::new(&queue.device, bucket_count)?;
        queue.fill(buckets.array, u8::MAX)?;
        let old_buckets = std::mem::replace(&mut self.buckets, buckets);
        let result = self.run_maintenance(queue, REBUILD_INDEX, &[]);
        result.inspect_err(|_| self.buckets = old_buckets).map(|()| self.tombstone_count = 0)
    }

    /// The free slots on the device. The last is used first.
    pub(crate) fn get_free_slots(&self) -> Array<u32> {
        self.device_free_slots.array.slice(0, self.free_slots.len())
    }

    /// The slot of new row number `index` of a hashed table, which the kernels select in the same way.
    pub(super) fn select_new_slot(&self, index: usize) -> u32 {
        match self.free_slots.len().checked_sub(index + 1) {
            Some(free_index) => self.free_slots[free_index],
            None => (self.slot_count + index - self.free_slots.len()) as u32,
        }
    }

    /// Records that `new_row_count` rows were inserted.
    pub(crate) fn record_insertions(&mut self, new_row_count: usize) {
        self.row_count += new_row_count;
        self.free_slots.truncate(self.free_slots.len().saturating_sub(new_row_count));
        self.slot_count = self.slot_count.max(self.row_count);
    }

    /// Removes the rows at the distinct `slots`, of which there is at least one.
    pub(super) fn remove_slots(&mut self, queue: &Queue, slots: &[u32]) -> Result<()> {
        if self.is_hashed {
            // Rows occupy at most half of the buckets and tombstones a quarter, so every probe ends.
            if self.tombstone_count + slots.len() > self.count_max_removals() {
                self.rebuild_index(queue, self.buckets.array.len())?;
            }
            self.device_free_slots.grow(queue, (self.free_slots.len() + slots.len()).next_power_of_two())?;
            queue.upload(self.device_free_slots.array.slice(self.free_slots.len(), slots.len()), slots)?;
        }
        self.run_maintenance(queue, REMOVE_ROWS, slots)?;
        self.row_count -= slots.len();
        if self.is_hashed {
            self.free_slots.extend(slots);
            self.tombstone_count += slots.len();
        }
        Ok(())
    }

    /// The maximum number of slots that one call of [`Self::remove_slots`] accepts.
    pub(super) fn count_max_removals(&self) -> usize {
        if self.is_hashed { self.buckets.array.len() / 4 } else { usize::MAX }
    }

    pub(super) fn clear(&mut self, queue: &Queue) -> Result<()> {
        queue.fill(self.flags.array, 0)?;
        queue.fill(self.buckets.array, u8::MAX)?;
        self.free_slots.clear();
        (self.row_count, self.tombstone_count, self.history.step) = (0, 0, None);
        if self.is_hashed {
            self.slot_count = 0;
        }
        queue.synchronize()
    }
}
