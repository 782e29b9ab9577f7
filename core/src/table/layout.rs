//! The parts of a row, and summaries of a set of rows.

use crate::hash::{GOLDEN_RATIO, mix};
use crate::{Result, ensure};

/// The number of floats that hold an id's activity.
pub(super) const ACTIVITY_WIDTH: usize = 2;

/// The lengths of a row's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowLayout {
    /// The number of weights.
    pub dim: usize,
    /// The number of floats of optimizer state.
    pub state: usize,
    /// The number of 64-bit words in the stamp, which records the row's last write; at most 2.
    pub stamp: usize,
}

impl RowLayout {
    /// The maximum state length of a custom optimizer, in floats.
    pub const MAX_STATE: usize = 1 << 24;

    /// The number of floats in one row of `content`.
    pub const fn width(&self, content: Content) -> usize {
        match content {
            Content::Weights | Content::WeightsOrZero | Content::Pretrained => self.dim,
            Content::WithState => self.dim + self.state,
            Content::Record => self.dim + self.state + 2 * self.stamp,
            Content::FlaggedRecord => self.width(Content::Record) + 1,
            Content::Slot | Content::Presence => 1,
            Content::Activity => ACTIVITY_WIDTH,
            Content::TrackedRecord => self.width(Content::Record) + ACTIVITY_WIDTH,
        }
    }
}

/// The part of each row that is read or assigned. The discriminants are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum Content {
    /// The weights.
    Weights = 0,
    /// The weights, or zeros for a row that was never written.
    WeightsOrZero = 1,
    /// The weights, then the optimizer state.
    WithState = 2,
    /// The weights and state as last written, then the stamp's words, low half first. Only this content copies a row
    /// that has not caught up so that its later values are bit-identical.
    Record = 3,
    /// The record, then 1 if the row was ever written and otherwise 0. Caches fetch this content.
    FlaggedRecord = 4,
    /// The row's slot in a cache, as the bits of one float. The row stays in that slot until the worker next steps,
    /// assigns or retires a batch.
    Slot = 5,
    /// The weights, as the starting point of training. An assignment also sets FTRL's `z` so that a zero gradient
    /// keeps them, whether the optimizer is attached before or afterwards. A pull treats it as `Weights`.
    Pretrained = 6,
    /// One float: 1 if the id has a row, and otherwise 0. A cache rejects it.
    Presence = 7,
    /// The bits of a `u64` with the id's last-update step and its [`min_count`](super::Lifecycle::min_count) count, which
    /// checkpoints transfer. Only a table with a lifecycle has it, and a cache rejects it.
    Activity = 8,
    /// The record, then the activity. Caches fetch and write back this content if the table has a lifecycle.
    TrackedRecord = 9,
}

impl Content {
    /// The content that copies all that a table stores of an id, given whether it `has_lifecycle`.
    pub(crate) const fn select_record(has_lifecycle: bool) -> Self {
        if has_lifecycle { Self::TrackedRecord } else { Self::Record }
    }

    /// The content that a cache fetches from a table, given whether that `has_lifecycle`.
    #[cfg(feature = "cache")]
    pub(crate) const fn select_fetched(has_lifecycle: bool) -> Self {
        if has_lifecycle { Self::TrackedRecord } else { Self::FlaggedRecord }
    }

    /// Whether the content ends with an activity.
    pub(crate) const fn has_activity(self) -> bool {
        matches!(self, Self::Activity | Self::TrackedRecord)
    }

    /// Fails if the content has an activity, unless the table `has_lifecycle`.
    pub(crate) fn check_is_stored(self, has_lifecycle: bool) -> Result<()> {
        ensure!(has_lifecycle || !self.has_activity(), Invalid, "the table stores no activity");
        Ok(())
    }

    pub(crate) fn check_can_assign(self, has_lifecycle: bool) -> Result<()> {
        self.check_is_stored(has_lifecycle)?;
        let is_read_only = matches!(self, Self::FlaggedRecord | Self::Slot | Self::Presence);
        ensure!(!is_read_only, Invalid, "content FlaggedRecord, Slot and Presence can only be pulled");
        Ok(())
    }
}

/// The counters of a table, or of one shard of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// The number of rows that were written.
    pub rows: u64,
    /// The number of steps applied.
    pub step: u64,
}

/// Fails unless an array of `float_count` floats has `row_count` rows of `width`.
pub(crate) fn check_shape(table_name: &str, float_count: usize, row_count: usize, width: usize) -> Result<()> {
    ensure!(
        row_count.checked_mul(width) == Some(float_count),
        Invalid("an array has the wrong length"),
        "table {table_name}: {row_count} rows of {width} floats were expected, not {float_count} floats"
    );
    Ok(())
}

/// Hashes `ids` and their `rows`, independently of their order. The digest of a table is the wrapping sum of the
/// digests of its batches.
pub fn digest(ids: &[u64], rows: &[f32]) -> u64 {
    let Some(width @ 1..) = rows.len().checked_div(ids.len()) else { return 0 };
    let hash_row = |(&id, row): (&u64, &[f32])| {
        mix(row.iter().fold(mix(id ^ GOLDEN_RATIO), |hash, value| {
            (hash.rotate_left(23) ^ u64::from(value.to_bits())).wrapping_mul(GOLDEN_RATIO)
        }))
    };
    ids.iter().zip(rows.chunks_exact(width)).map(hash_row).fold(0, u64::wrapping_add)
}
