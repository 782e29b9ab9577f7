//! The rules by which a hashed table admits, expires and evicts rows.

use bytemuck::{Pod, Zeroable};

use super::layout::{ACTIVITY_WIDTH, Content};
use crate::hash::{mix, unmix};
use crate::{Result, ensure};

/// The settings that decide which ids of a hashed table have a row. They depend only on the pushed ids and the table's
/// step count, so the result is independent of the sharding. A removed id behaves as one that was never written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifecycle {
    /// An id gets a row in the step in which it has a gradient for the `min_count`-th time. Until then it reads as
    /// zeros, and its gradients are discarded. It is from 1, which admits every id, to 65,535.
    pub min_count: u32,
    /// A row or count is removed once it has had no gradient or assignment in this many steps of its table.
    pub ttl_steps: Option<u64>,
    /// Each step removes the rows that exceeded this number before it, oldest first, except those that it updates. The
    /// same limit applies separately to the counts of ids that have no row yet.
    pub max_rows: Option<u64>,
}

impl Lifecycle {
    /// Admits every id, and removes no row.
    pub const NONE: Self = Self { min_count: 1, ttl_steps: None, max_rows: None };

    /// Whether a setting differs from [`NONE`](Self::NONE). It is always false without the feature `lifecycle`.
    #[inline(always)]
    pub const fn is_enabled(&self) -> bool {
        cfg!(feature = "lifecycle") && (self.min_count > 1 || self.ttl_steps.is_some() || self.max_rows.is_some())
    }

    /// Fails if a setting is out of range, or is not the default although the table is not hashed.
    pub(super) fn check(&self, is_hashed: bool) -> Result<()> {
        if *self == Self::NONE {
            return Ok(());
        }
        ensure!(cfg!(feature = "lifecycle"), Invalid, "the feature lifecycle is disabled");
        ensure!(is_hashed, Invalid, "min_count, ttl_steps and max_rows need a hashed table");
        let min_count = self.min_count;
        ensure!(
            (1..=Activity::ROW_COUNT).contains(&min_count),
            Invalid("min_count is out of range"),
            "min_count must be from 1 to 65535, got {min_count}"
        );
        ensure!(self.ttl_steps != Some(0), Invalid, "ttl_steps must be >= 1, got 0");
        ensure!(self.max_rows != Some(0), Invalid, "max_rows must be >= 1, got 0");
        Ok(())
    }

    /// Fails with `Invalid` if a cache cannot hold a table with these settings.
    pub fn check_can_cache(&self) -> Result<()> {
        ensure!(
            self.max_rows.is_none(),
            Invalid,
            "a table with max_rows cannot be cached, because eviction needs the age of every row: use ttl_steps"
        );
        Ok(())
    }

    /// Whether the weights in `content` are zeros, and not the initial values, for an id without a row.
    #[inline(always)]
    pub(crate) fn hides_initial_values(&self, content: Content) -> bool {
        cfg!(feature = "lifecycle")
            && self.min_count > 1
            && matches!(content, Content::Weights | Content::Pretrained | Content::WithState)
    }

    /// The lowest last-update step that has not expired in a table at `step`.
    pub(crate) fn compute_first_live_step(&self, step: u64) -> u64 {
        self.ttl_steps.map_or(0, |ttl_steps| (step + 1).saturating_sub(ttl_steps))
    }

    /// The activity of an id that has a gradient in `step`, given its unexpired `activity` before that step.
    #[inline(always)]
    pub(crate) fn record_gradient(&self, activity: Activity, step: u64) -> Activity {
        match activity.count() + 1 {
            count if count < self.min_count => Activity::new(count, step),
            _ => Activity::new_row(step),
        }
    }
}

impl Default for Lifecycle {
    fn default() -> Self {
        Self::NONE
    }
}

/// An id's last-update step in the low 48 bits. The high 16 bits are 0 for an unknown id, all ones for an id that has a
/// row, and otherwise the number of steps in which it had a gradient. Checkpoints store this word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Activity(pub(crate) u64);

impl Activity {
    pub(crate) const ABSENT: Self = Self(0);
    pub(crate) const MAX_STEP: u64 = (1 << 48) - 1;
    /// The number of floats that hold an activity in a row.
    pub(crate) const WIDTH: usize = ACTIVITY_WIDTH;
    const ROW_COUNT: u32 = 0xffff;

    #[inline(always)]
    pub(crate) fn new(count: u32, step: u64) -> Self {
        Self(u64::from(count) << 48 | step)
    }

    #[inline(always)]
    pub(crate) fn new_row(step: u64) -> Self {
        Self::new(Self::ROW_COUNT, step)
    }

    #[inline(always)]
    pub(crate) fn step(self) -> u64 {
        self.0 & Self::MAX_STEP
    }

    #[inline(always)]
    pub(crate) fn count(self) -> u32 {
        (self.0 >> 48) as u32
    }

    #[inline(always)]
    pub(crate) fn is_absent(self) -> bool {
        self.count() == 0
    }

    #[inline(always)]
    pub(crate) fn is_row(self) -> bool {
        self.count() == Self::ROW_COUNT
    }

    /// Whether it is a row or count that was last updated before `first_live_step`.
    #[inline(always)]
    pub(crate) fn has_expired(self, first_live_step: u64) -> bool {
        !self.is_absent() & (self.step() < first_live_step)
    }

    /// This activity, or [`Self::ABSENT`] if it was last updated before `first_live_step`.
    #[inline(always)]
    pub(crate) fn apply_expiry(self, first_live_step: u64) -> Self {
        if self.step() < first_live_step { Self::ABSENT } else { self }
    }

    /// Reads the activity in the last two floats of `row`.
    #[inline(always)]
    pub(crate) fn read_from(row: &[f32]) -> Self {
        row.last_chunk::<{ Self::WIDTH }>().map_or(Self::ABSENT, |&floats| bytemuck::cast(floats))
    }

    /// Writes the activity to the last two floats of `row`.
    #[inline(always)]
    pub(crate) fn write_to(self, row: &mut [f32]) {
        row.last_chunk_mut::<{ Self::WIDTH }>().into_iter().for_each(|floats| *floats = bytemuck::cast(self));
    }
}

/// The order in which rows and counts are evicted: by last-update step, then by a hash of the id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct AgeKey {
    /// The table's step count after the last gradient or assignment.
    pub step: u64,
    /// A bijective hash of the id.
    pub hash: u64,
}

impl AgeKey {
    /// The key of `id`, which was last updated in `step`.
    #[inline(always)]
    pub const fn new(id: u64, step: u64) -> Self {
        // The high half of `mix` selects the shard, so it must not decide which rows of one step are evicted.
        Self { step, hash: mix(id).rotate_left(32) }
    }

    /// The lowest key of `step`.
    pub(crate) const fn first_of_step(step: u64) -> Self {
        Self { step, hash: 0 }
    }

    #[inline(always)]
    pub(crate) const fn compute_id(self) -> u64 {
        unmix(self.hash.rotate_right(32))
    }

    /// The lowest key that is greater than this one.
    pub(crate) const fn compute_successor(self) -> Self {
        let (hash, has_carry) = self.hash.overflowing_add(1);
        Self { step: self.step.saturating_add(has_carry as u64), hash }
    }
}

/// One of the two sets of ids that `max_rows` limits. The discriminants are part of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Population {
    /// The ids that have a row.
    Rows = 0,
    /// The ids that have a count and no row.
    Counts = 1,
}

/// How many rows a table's [`Lifecycle`] has added and removed. Checkpoints keep these numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct LifecycleCounters {
    /// The rows that steps created.
    pub admitted: u64,
    /// The rows that `ttl_steps` removed.
    pub expired: u64,
    /// The rows that `max_rows` removed.
    pub evicted: u64,
}

impl core::ops::Add for LifecycleCounters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            admitted: self.admitted.saturating_add(other.admitted),
            expired: self.expired.saturating_add(other.expired),
            evicted: self.evicted.saturating_add(other.evicted),
        }
    }
}

/// The state of a table's [`Lifecycle`], apart from the last-update steps and the counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct LifecycleState {
    /// Every row with a lower key has expired or was evicted. It never decreases.
    pub cutoff: AgeKey,
    /// The numbers of admitted, expired and evicted rows.
    pub counters: LifecycleCounters,
}

impl LifecycleState {
    /// The cutoff's step and hash, then the admitted, expired and evicted rows.
    pub fn to_words(self) -> [u64; 5] {
        bytemuck::cast(self)
    }

    /// The inverse of [`to_words`](Self::to_words).
    pub fn from_words(words: [u64; 5]) -> Self {
        bytemuck::cast(words)
    }
}
