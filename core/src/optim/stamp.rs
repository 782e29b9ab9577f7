//! A row's stamp, which records the step of its last write.

/// Set in a stamp's first word, beside the step, until the row's drift is finalized. With weight decay, a finalized
/// row's second word is the `log_keep` up to which its weights have decayed.
pub(super) const DRIFTING: u64 = 1 << 63;

/// Records in a row's `stamp` that the row was written in `step`.
#[cfg_attr(target_pointer_width = "64", inline(always))]
pub(crate) fn write_stamp(stamp: &mut [u64], step: u64) {
    stamp[0] = step | DRIFTING;
    if let Some(finalized_log_keep) = stamp.get_mut(1) {
        *finalized_log_keep = 0;
    }
}
