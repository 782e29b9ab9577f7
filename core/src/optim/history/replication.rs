//! What a store needs to keep a copy of a history on a device, which may reject a step after the host has recorded it.

use core::ops::Range;

use super::{DRIFTING, HistoryView};
#[cfg(feature = "alloc")]
use super::{History, HistoryParameters};

impl HistoryView<'_> {
    /// Whether the row with `stamp` was written in the current step, and so has nothing to catch up.
    #[inline(always)]
    pub fn is_current(self, stamp: &[u64]) -> bool {
        stamp[0] == self.parameters.current_step | DRIFTING
    }

    /// The indexes of the entries that have changed since the history was at the earlier `step`, provided that the
    /// number of entries has not. The second range is empty unless the first ends at the end of the ring.
    pub fn locate_changes(self, step: u64) -> [Range<usize>; 2] {
        let parameters = self.parameters;
        let first_step = step.saturating_sub(parameters.horizon).clamp(parameters.first_step, parameters.current_step);
        let (start, end) = (self.get_index(first_step), self.get_index(parameters.current_step) + 1);
        if start < end { [start..end, 0..0] } else { [start..self.entries.len(), 0..end] }
    }
}

#[cfg(feature = "alloc")]
impl History<'_> {
    /// Reverses the last step, before which the history had `parameters`. The step wrote an entry that was unused.
    pub(crate) fn undo_step(&mut self, parameters: HistoryParameters) {
        self.parameters = parameters;
        self.update_drifts();
    }
}
