//! The arrays of a table, its index, and the reading of one row's weights.

use embersync_core::Level;
use embersync_core::optim::{HistoryEntry, HistoryParameters, HistoryView};
use embersync_core::store::ABSENT;
use embersync_core::table::RowInitializer;

use super::array::Array;

/// The slot of an id that is outside a ranged table. Every other slot but `ABSENT` is smaller.
pub(super) const OUT_OF_RANGE: u32 = ABSENT - 1;
/// A bucket of the index whose row was removed. An empty bucket is `ABSENT`.
pub(super) const TOMBSTONE: u32 = ABSENT - 1;

/// The flag of a slot that has a row.
pub(crate) const WRITTEN: u8 = 1;
/// The flag of a row that has changed since the dirty flags were cleared.
pub(crate) const DIRTY: u8 = 2;

/// One shard of a table in device memory. Each array has one row for each slot.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct TableView {
    pub(crate) weights: Array<f32>,
    pub(crate) state: Array<f32>,
    pub(crate) stamps: Array<u64>,
    pub(crate) flags: Array<u8>,
    /// The id of each row of a hashed table.
    pub(crate) ids: Array<u64>,
    /// The index of a hashed table: slots, with linear probing. The length is a power of two; 0 in a ranged table.
    pub(crate) buckets: Array<u32>,
    /// The state of a row that is inserted or reset.
    pub(crate) initial_state: Array<f32>,
    /// One element if idle rows move.
    pub(crate) history_parameters: Array<HistoryParameters>,
    pub(crate) history_entries: Array<HistoryEntry>,
    pub(crate) dim: usize,
    pub(crate) state_len: usize,
    pub(crate) stamp_len: usize,
    pub(crate) initializer: RowInitializer,
}

/// A hash whose high bits are independent of those that assign ids to shards.
#[inline(always)]
pub(super) fn hash_id(id: u64) -> u32 {
    const MULTIPLIER: u64 = 0x9fb2_1c65_1e98_df25;
    let product = id.wrapping_mul(MULTIPLIER);
    ((product ^ (product >> 32)).wrapping_mul(MULTIPLIER) >> 32) as u32
}

impl TableView {
    /// A table of no slots and no optimizer.
    pub(crate) fn without_arrays(dim: usize, initializer: RowInitializer) -> Self {
        Self {
            weights: Array::EMPTY,
            state: Array::EMPTY,
            stamps: Array::EMPTY,
            flags: Array::EMPTY,
            ids: Array::EMPTY,
            buckets: Array::EMPTY,
            initial_state: Array::EMPTY,
            history_parameters: Array::EMPTY,
            history_entries: Array::EMPTY,
            dim,
            state_len: 0,
            stamp_len: 0,
            initializer,
        }
    }

    /// Calls `visit` with the indexes of the buckets in the probe sequence of `id`, until it returns a value.
    #[inline(always)]
    pub(super) fn probe_buckets<T>(&self, id: u64, mut visit: impl FnMut(usize) -> Option<T>) -> T {
        let mut index = (hash_id(id) as usize * self.buckets.len()) >> 32;
        loop {
            if let Some(result) = visit(index) {
                return result;
            }
            index = (index + 1) & (self.buckets.len() - 1);
        }
    }

    /// The slot of `key`, which is an id of a hashed table or a local index of a ranged one.
    #[inline(always)]
    pub(super) fn find_slot(&self, key: u64) -> u32 {
        if self.buckets.is_empty() {
            return match key < self.flags.len() as u64 {
                true if self.flags.read(key as usize) != 0 => key as u32,
                true => ABSENT,
                false => OUT_OF_RANGE,
            };
        }
        self.probe_buckets(key, |index| {
            let slot = self.buckets.read(index);
            (slot == ABSENT || (slot != TOMBSTONE && self.ids.read(slot as usize) == key)).then_some(slot)
        })
    }

    /// Adds `id`, which the index does not contain, with `slot`.
    #[inline(always)]
    pub(super) fn insert_id(&self, id: u64, slot: u32) {
        self.probe_buckets(id, |index| (self.buckets.compare_and_swap(index, ABSENT, slot) == ABSENT).then_some(()));
    }

    /// The history of a table whose idle rows move.
    #[inline(always)]
    pub(super) fn get_history(&self) -> HistoryView<'_> {
        // SAFETY: the only kernel that writes the history does not call this.
        let (parameters, entries) =
            unsafe { (self.history_parameters.slice(0, 1).as_slice(), self.history_entries.as_slice()) };
        HistoryView { parameters: &parameters[0], entries }
    }

    /// The stamp of `slot`, of which [`Self::trim_stamp`] selects the words that the table has.
    #[inline(always)]
    pub(super) fn read_stamp(&self, slot: usize) -> [u64; 2] {
        let stamp = self.stamps.slice(slot * self.stamp_len, self.stamp_len);
        [stamp.read(0), if self.stamp_len > 1 { stamp.read(1) } else { 0 }]
    }

    #[inline(always)]
    pub(super) fn trim_stamp<'a>(&self, stamp: &'a mut [u64; 2]) -> &'a mut [u64] {
        &mut stamp[..if self.stamp_len > 1 { 2 } else { 1 }]
    }

    #[inline(always)]
    pub(super) fn write_stamp(&self, slot: usize, stamp: [u64; 2]) {
        self.stamps.write(slot * self.stamp_len, stamp[0]);
        if self.stamp_len > 1 {
            self.stamps.write(slot * self.stamp_len + 1, stamp[1]);
        }
    }

    /// The state of `N` columns from `column`: `part_count` chunks, such as Adam's `m` and `v`, followed by zeros.
    #[inline(always)]
    pub(super) fn read_state<const N: usize>(&self, slot: usize, column: usize, part_count: usize) -> [[f32; N]; 2] {
        let offset = slot * self.state_len + column;
        let first_part = if part_count > 0 { self.state.read_chunk(offset) } else { [0.0; N] };
        [first_part, if part_count > 1 { self.state.read_chunk(offset + self.dim) } else { [0.0; N] }]
    }

    /// The number of chunks in [`Self::read_state`] of a table that has a history.
    #[inline(always)]
    pub(super) fn count_moments(&self) -> usize {
        1 + usize::from(self.state_len > self.dim)
    }

    /// The current weights in `N` columns from `column`, of the row at `slot`. `get_id` is called if there is none. An
    /// id that is out of range reads as NaN.
    #[inline(always)]
    pub(super) fn read_weights<const N: usize, const HAS_HISTORY: bool>(
        &self,
        slot: u32,
        column: usize,
        get_id: impl FnOnce() -> u64,
    ) -> [f32; N] {
        let (mut weights, mut stamp, mut state) = ([f32::NAN; N], [0; 2], [[0.0; N]; 2]);
        if slot < OUT_OF_RANGE {
            weights = self.weights.read_chunk(slot as usize * self.dim + column);
            if HAS_HISTORY {
                stamp = self.read_stamp(slot as usize);
                if self.get_history().is_current(&stamp) {
                    return weights;
                }
                state = self.read_state(slot as usize, column, self.count_moments());
            }
        } else if slot == ABSENT {
            self.initializer.write_columns(get_id(), column, &mut weights);
        }
        if HAS_HISTORY {
            let stamp = self.trim_stamp(&mut stamp);
            self.get_history().catch_up_weights(Level::baseline(), stamp, &mut weights, state.as_flattened());
        }
        weights
    }
}
