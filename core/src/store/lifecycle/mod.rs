//! Admission, expiry and eviction for one shard, over any row store.
//!
//! A [`Tracker`] keeps each row's last-update step by slot, and the counts of the ids that have no row. An expired row
//! is hidden when its slot is resolved, and an incremental sweep reclaims it later. With `max_rows`, queues order the
//! rows and counts by age, and each step removes them at once.

mod age_queue;
mod assign;
mod counts;
mod row_ages;
mod step;
mod tracker;

pub(crate) use tracker::OptionalTracker;
