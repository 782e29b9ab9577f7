//! The device's copy of a table's history.

use embersync_core::Result;
use embersync_core::optim::{HistoryEntry, HistoryParameters, HistoryView};

use crate::buffer::Allocation;
use crate::device::Queue;

#[derive(Default)]
pub(crate) struct DeviceHistory {
    pub(super) parameters: Allocation<HistoryParameters>,
    pub(super) entries: Allocation<HistoryEntry>,
    /// The step of the host's history that the copy equals once the queued work has run.
    pub(crate) step: Option<u64>,
}

impl DeviceHistory {
    /// Whether the copy equals `history`, which is at `step`. The host rearranges its ring only when it resizes it.
    pub(super) fn is_current(&self, history: HistoryView<'_>, step: u64) -> bool {
        self.step == Some(step) && self.entries.array.len() == history.entries.len()
    }

    /// Queues the uploads that make the copy equal to `history`, and leaves `step` for the caller to set.
    pub(super) fn update(&mut self, queue: &Queue, history: HistoryView<'_>) -> Result<()> {
        let mut copied_step = self.step.take();
        if self.entries.array.len() != history.entries.len() {
            self.parameters.grow(queue, 1)?;
            (self.entries, copied_step) = (Allocation::new(&queue.device, history.entries.len())?, None);
        }
        for range in copied_step.map_or([0..history.entries.len(), 0..0], |step| history.locate_changes(step)) {
            queue.upload(self.entries.array.slice(range.start, range.len()), &history.entries[range])?;
        }
        queue.upload(self.parameters.array, &[*history.parameters])
    }
}
