//! What a shard records between two incremental saves.

use core::num::NonZeroU64;

use crate::memory::Buffer;

/// A log of up to this many ids is kept even if the shard has fewer rows.
const MIN_LOG_LIMIT: usize = 1 << 12;

/// A shard's mark, and the ids that were removed since it was set. The store tracks the changed rows.
pub(crate) struct ChangeLog<'m> {
    pub(super) mark: Option<NonZeroU64>,
    pub(super) removed_ids: Buffer<'m, u64>,
    /// The learning rates of the first steps after the mark, up to the optimizer's horizon. A row that was saved at the
    /// mark needs them to catch up, also after the table's history has discarded them.
    pub(super) learning_rates: Buffer<'m, f32>,
}

impl ChangeLog<'_> {
    pub(super) const fn new() -> Self {
        Self { mark: None, removed_ids: Buffer::empty(), learning_rates: Buffer::empty() }
    }

    /// The last mark, unless a change since then cannot be listed.
    pub(crate) fn mark(&self) -> Option<NonZeroU64> {
        self.mark
    }

    /// Discards the mark, so that the next save is a full one.
    pub(super) fn discard_mark(&mut self) {
        *self = Self::new();
    }

    /// Logs the learning rate `lr` of a step.
    #[inline]
    pub(super) fn record_step(&mut self, lr: f32) {
        let rates = &mut self.learning_rates;
        if cfg!(feature = "alloc") && rates.len() < rates.limit() && rates.push(lr).is_err() {
            self.discard_mark();
        }
    }

    /// Logs the removal of `ids` from a shard of `row_count` rows. A log with more ids than the shard has rows is
    /// discarded with its mark, which bounds its memory.
    pub(super) fn record_removed(&mut self, ids: &[u64], row_count: usize) {
        if cfg!(feature = "alloc")
            && self.mark.is_some()
            && (self.removed_ids.len() + ids.len() > row_count.max(MIN_LOG_LIMIT)
                || self.removed_ids.extend_from_slice(ids).is_err())
        {
            self.discard_mark();
        }
    }
}
