//! Integer hash functions.

/// The SplitMix64 finaliser. It must never change: sharding, initial values and digests depend on it.
#[cfg_attr(target_pointer_width = "64", inline(always))]
pub(crate) const fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The inverse of [`mix`].
pub(crate) const fn unmix(mut x: u64) -> u64 {
    x = (x ^ (x >> 31) ^ (x >> 62)).wrapping_mul(0x3196_42b2_d24d_8ec3);
    x = (x ^ (x >> 27) ^ (x >> 54)).wrapping_mul(0x96de_1b17_3f11_9089);
    x ^ (x >> 30) ^ (x >> 60)
}

pub(crate) const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// A hash for deduplicating a call's ids; use its high bits. It is independent of [`hash_for_index`], in whose order a
/// table lists its ids.
#[inline(always)]
pub(crate) const fn hash_for_dedup(id: u64) -> u64 {
    const MULTIPLIER: u64 = 0xd6e8_feb8_6659_fd93;
    let x = id.wrapping_mul(MULTIPLIER);
    (x ^ (x >> 32)).wrapping_mul(MULTIPLIER)
}

/// Applies [`mix`] over `seed` and the bytes of `text`. It must never change either.
pub(crate) fn mix_text(seed: u64, text: &str) -> u64 {
    text.bytes().fold(mix(seed ^ GOLDEN_RATIO), |key, byte| mix(key.wrapping_add(GOLDEN_RATIO) ^ u64::from(byte)))
}

/// Returns the seed for which [`mix_text`] of `text` is `key`.
pub(crate) fn unmix_text(key: u64, text: &str) -> u64 {
    unmix(text.bytes().rfold(key, |key, byte| (unmix(key) ^ u64::from(byte)).wrapping_sub(GOLDEN_RATIO))) ^ GOLDEN_RATIO
}

/// A cheaper hash for indexes; use its high bits. It is never stored or sent, and it is independent of [`mix`], whose
/// high bits are correlated within one shard.
#[inline(always)]
pub(crate) const fn hash_for_index(id: u64) -> u64 {
    let x = id.wrapping_mul(GOLDEN_RATIO);
    (x ^ (x >> 32)).wrapping_mul(GOLDEN_RATIO)
}

/// The segment of an index with `segment_count` segments that the highest 16 bits of `hash` select. The segments' shares
/// of the ids differ by up to a factor of two, so that they grow at different times.
#[inline(always)]
pub(crate) const fn select_segment(hash: u64, segment_count: usize) -> usize {
    // `x·(4 - x)/3` maps [0, 1) to itself, with twice the slope at 0 that it has at 1.
    let x = hash >> 48;
    ((x * ((4 << 16) - x) * (segment_count as u64 * 0x5555)) >> 48) as usize
}
