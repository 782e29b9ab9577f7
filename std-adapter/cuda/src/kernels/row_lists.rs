//! The rows of one table's step: the output of grouping, and the input of the update.

use super::array::Array;

/// A row that has a gradient.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(crate) struct StepRow {
    pub(crate) gradient_address: u64,
    pub(crate) slot: u32,
    /// Whether the gradient is in the caller's array, because its id occurs once, and not in the array of sums.
    pub(crate) is_direct: bool,
}

/// A row that is to be inserted.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(crate) struct NewRow {
    pub(crate) id: u64,
    pub(crate) slot: u32,
}

/// An element of [`RowLists::counters`]. All but the last are the lengths of lists.
#[derive(Clone, Copy)]
pub(crate) enum Counter {
    Rows,
    NewRows,
    ShortSegments,
    LongSegments,
    SegmentEntries,
    /// The index of the first row that is not finite after the update, or `u32::MAX`.
    NonFiniteRow,
}

/// The counters at the start of a step.
pub(crate) const INITIAL_COUNTERS: [u32; 6] = [0, 0, 0, 0, 0, u32::MAX];

/// Lists whose lengths are stored only in device memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RowLists {
    pub(crate) counters: Array<u32>,
    pub(crate) rows: Array<StepRow>,
    pub(crate) new_rows: Array<NewRow>,
}

impl RowLists {
    #[inline(always)]
    pub(super) fn read_counter(&self, counter: Counter) -> usize {
        self.counters.read(counter as usize) as usize
    }
}
