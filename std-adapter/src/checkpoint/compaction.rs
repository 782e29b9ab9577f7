//! Which parts of a chain an incremental save keeps. It writes the rows of the others again, in its new part.

/// The maximum number of parts in a chain. A lookup searches the index of each.
pub(crate) const MAX_CHAIN_LEN: usize = 7;

/// Returns how many of a chain's oldest parts to keep, so that a new part of `changed_count` ids fits in the chain.
/// `part_lens` has the number of ids in each part, oldest first.
///
/// A part is merged only into at least as many newer ids, so most saves write nothing but their changes.
pub(crate) fn count_kept_parts(part_lens: &[u64], changed_count: u64) -> usize {
    if part_lens.len() < MAX_CHAIN_LEN || changed_count == 0 {
        return part_lens.len();
    }
    let mut kept_count = MAX_CHAIN_LEN - 1;
    let mut merged_count = changed_count + part_lens[kept_count..].iter().sum::<u64>();
    while kept_count > 0 && part_lens[kept_count - 1] <= merged_count {
        kept_count -= 1;
        merged_count += part_lens[kept_count];
    }
    kept_count
}

/// Whether a reader of a table of `float_count` floats can replay `step_count` steps of an optimizer with `horizon` in
/// a fraction of a second, or else in about the time of reading the table. Only a momentum near 1 exceeds that.
pub(crate) fn is_replay_affordable(step_count: u64, horizon: u64, float_count: u64) -> bool {
    step_count.saturating_mul(horizon) <= (float_count / 16).max(1 << 23)
}

/// Whether a chain with `stored_count` records and tombstones for `live_count` rows must be compacted.
pub(crate) fn needs_compaction(stored_count: u64, live_count: u64) -> bool {
    stored_count > live_count + live_count / 2
}

/// Whether a compaction that keeps the oldest part, and leaves `stored_count` records and tombstones for `live_count`
/// rows, is enough to postpone the next one. That is the case if the same rows change between all saves.
pub(crate) fn is_partial_compaction_enough(stored_count: u64, live_count: u64) -> bool {
    stored_count <= live_count + live_count / 4
}
